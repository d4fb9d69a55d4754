//! Every named command, as data: what it sends on each protocol and how the reply must start.
//!
//! In a request, ` ; ` separates commands that count as one request. `[...]` is repeated for each
//! key of a multi-key request and `{...}` for each element of a collection. The placeholders are
//! those of [`super::template`].

use anyhow::{Context, Result};

use crate::protocol::Protocol::{self, Binary, Meta, Resp, Text};

/// A fixed-window rate limiter. `__limiter__` stands for its SHA-1.
pub const LIMITER_SCRIPT: &str = "local n = redis.call('INCR', KEYS[1]) \
    if n == 1 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end \
    if n > tonumber(ARGV[2]) then return -1 end return n";

/// A kind of stored data. Each has its own keys, so that a mix never meets the wrong type.
#[derive(Debug, PartialEq, Eq)]
pub struct Family {
    pub prefix: &'static str,
    /// The command that creates one key.
    pub fill: &'static str,
}

pub const STRINGS: Family = Family { prefix: "key:", fill: "set" };
const NUMBERS: Family = Family { prefix: "num:", fill: "fill-number" };
const BLOBS: Family = Family { prefix: "blob:", fill: "fill-blob" };
const LISTS: Family = Family { prefix: "list:", fill: "fill-list" };
const MAPS: Family = Family { prefix: "map:", fill: "fill-map" };
const COUNTERS: Family = Family { prefix: "count:", fill: "countup" };
const HASH_COUNTERS: Family = Family { prefix: "tally:", fill: "hincrby" };
const SETS: Family = Family { prefix: "set:", fill: "fill-set" };
const SORTED_SETS: Family = Family { prefix: "zset:", fill: "fill-zset" };
/// In these two the keys are the members of one collection.
const LARGE_SET: Family = Family { prefix: "member:", fill: "large-sadd" };
const LARGE_SORTED_SET: Family = Family { prefix: "member:", fill: "large-zadd" };
const LIMITS: Family = Family { prefix: "limit:", fill: "rate-limit" };

/// What a correct server may answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// For each key, nothing or a value that was written for that key.
    OwnValues,
    /// The expected reply, which is a hit, or a miss.
    HitOrMiss,
    /// The expected reply alone.
    Always,
    /// Anything but an error. Data is a hit and its absence a miss; a status or a count is neither.
    Any,
}

#[derive(Debug)]
pub struct Command {
    pub name: &'static str,
    pub family: &'static Family,
    pub answer: Answer,
    /// The protocol, the request, and how the reply starts.
    pub forms: &'static [(Protocol, &'static str, &'static str)],
}

impl Command {
    pub fn named(name: &str) -> Result<&'static Self> {
        let found = COMMANDS.iter().find(|command| command.name == name);
        found.with_context(|| format!("no command is called {name:?}; `ostia-loadtest list` shows them"))
    }

    /// The request and the start of the reply.
    pub fn form(&self, protocol: Protocol) -> Option<(&'static str, &'static str)> {
        let (_, request, reply) = self.forms.iter().find(|form| form.0 == protocol)?;
        Some((request, reply))
    }

    /// Whether the text form is one of ROMA's, which memcached lacks.
    pub fn is_roma(&self) -> bool {
        [&LISTS, &MAPS, &COUNTERS].contains(&self.family)
    }
}

const SET: &[(Protocol, &str, &str)] = &[
    (Text, "set __key__ 0 __ttl__ __size__ __data__", "STORED"),
    (Meta, "ms __key__ __size__ T__ttl__ __data__", "HD"),
    (Binary, "set __key__ __data__", ""),
    (Resp, "SET __key__ __data__ __ex__", "+OK"),
];

use Answer::{Always, HitOrMiss, OwnValues};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command { name: "set", family: &STRINGS, answer: Always, forms: SET },
    Command { name: "get", family: &STRINGS, answer: OwnValues, forms: &[
        (Text, "get __key__", ""),
        (Meta, "mg __key__ v", ""),
        (Binary, "get __key__", ""),
        (Resp, "GET __key__", ""),
    ] },
    Command { name: "mget", family: &STRINGS, answer: OwnValues, forms: &[
        (Text, "get[ __key__]", ""),
        (Meta, "[mg __key__ v]", ""),
        (Binary, "[get __key__]", ""),
        (Resp, "MGET[ __key__]", ""),
    ] },
    Command { name: "mset", family: &STRINGS, answer: Always, forms: &[
        (Resp, "MSET[ __key__ __data__]", "+OK"),
    ] },
    Command { name: "gets", family: &STRINGS, answer: OwnValues, forms: &[
        (Text, "gets __key__", ""),
        (Meta, "mg __key__ v c", ""),
    ] },
    Command { name: "gat", family: &STRINGS, answer: OwnValues, forms: &[
        (Text, "gat 3600 __key__", ""),
        (Meta, "mg __key__ v T3600", ""),
        (Binary, "gat __key__", ""),
        (Resp, "GETEX __key__ EX 3600", ""),
    ] },
    Command { name: "touch", family: &STRINGS, answer: HitOrMiss, forms: &[
        (Text, "touch __key__ 3600", "TOUCHED"),
        (Meta, "mg __key__ T3600", "HD"),
        (Binary, "touch __key__", ""),
        (Resp, "EXPIRE __key__ 3600", ":1"),
    ] },
    Command { name: "add", family: &STRINGS, answer: HitOrMiss, forms: &[
        (Text, "add __key__ 0 __ttl__ __size__ __data__", "STORED"),
        (Meta, "ms __key__ __size__ ME T__ttl__ __data__", "HD"),
        (Binary, "add __key__ __data__", ""),
        (Resp, "SET __key__ __data__ NX __ex__", "+OK"),
    ] },
    Command { name: "replace", family: &STRINGS, answer: HitOrMiss, forms: &[
        (Text, "replace __key__ 0 __ttl__ __size__ __data__", "STORED"),
        (Meta, "ms __key__ __size__ MR T__ttl__ __data__", "HD"),
        (Binary, "replace __key__ __data__", ""),
        (Resp, "SET __key__ __data__ XX __ex__", "+OK"),
    ] },
    // A request never depends on a reply, so the token is stale and the write is refused.
    Command { name: "stale-cas", family: &STRINGS, answer: HitOrMiss, forms: &[
        (Text, "cas __key__ 0 __ttl__ __size__ 1 __data__", "STORED"),
        (Meta, "ms __key__ __size__ C1 T__ttl__ __data__", "HD"),
        (Resp, "SET __key__ __data__ IFEQ stale __ex__", "+OK"),
    ] },
    Command { name: "delete", family: &STRINGS, answer: HitOrMiss, forms: &[
        (Text, "delete __key__", "DELETED"),
        (Meta, "md __key__", "HD"),
        (Binary, "delete __key__", ""),
        (Resp, "DEL __key__", ":1"),
    ] },
    Command { name: "transaction", family: &STRINGS, answer: Always, forms: &[
        (Resp, "MULTI ; SET __key__ __data__ __ex__ ; GET __key__ ; EXEC", "+OK"),
    ] },

    Command { name: "fill-number", family: &NUMBERS, answer: Always, forms: &[
        (Text, "set __key__ 0 __ttl__ 4\r\n1000", "STORED"),
        (Meta, "ms __key__ 4 T__ttl__\r\n1000", "HD"),
        (Binary, "set __key__ 1000", ""),
        (Resp, "SET __key__ 1000 __ex__", "+OK"),
    ] },
    Command { name: "incr", family: &NUMBERS, answer: HitOrMiss, forms: &[
        (Text, "incr __key__ 1", ""),
        (Meta, "ma __key__ v", "VA"),
        (Binary, "incr __key__", ""),
        (Resp, "INCR __key__", ":"),
    ] },

    Command { name: "fill-blob", family: &BLOBS, answer: Always, forms: SET },
    Command { name: "append", family: &BLOBS, answer: HitOrMiss, forms: &[
        (Text, "append __key__ 0 0 __size__ __data__", "STORED"),
        (Meta, "ms __key__ __size__ MA __data__", "HD"),
        (Binary, "append __key__ __data__", ""),
        (Resp, "APPEND __key__ __data__", ":"),
    ] },
    Command { name: "setbit", family: &BLOBS, answer: Always, forms: &[
        (Resp, "SETBIT __key__ 100 1", ":"),
    ] },
    Command { name: "clearbit", family: &BLOBS, answer: Always, forms: &[
        (Resp, "SETBIT __key__ 100 0", ":"),
    ] },
    Command { name: "bitcount", family: &BLOBS, answer: HitOrMiss, forms: &[
        (Resp, "BITCOUNT __key__", ":"),
    ] },
    Command { name: "bitop", family: &BLOBS, answer: Always, forms: &[
        (Resp, "BITOP XOR __key__:a __key__ __key__:b ; BITOP AND __key__:b __key__ __key__:a", ":"),
    ] },
    // Two connections would rename each other's keys away.
    Command { name: "rename-list", family: &LISTS, answer: Always, forms: &[
        (Resp, "RENAME __key__ __key__:away ; RENAME __key__:away __key__", "+OK"),
    ] },

    Command { name: "fill-list", family: &LISTS, answer: Always, forms: &[
        (Text, "{alist_sized_insert __key__ __elements__ __size__ __data__}", "STORED"),
        (Resp, "LPUSH __key__{ __data__} ; LTRIM __key__ 0 __last__", ":"),
    ] },
    Command { name: "sized-insert", family: &LISTS, answer: Always, forms: &[
        (Text, "alist_sized_insert __key__ __elements__ __size__ __data__", "STORED"),
        (Resp, "LPUSH __key__ __data__ ; LTRIM __key__ 0 __last__", ":"),
    ] },
    Command { name: "lrange", family: &LISTS, answer: HitOrMiss, forms: &[
        (Text, "alist_gets __key__", "VALUE"),
        (Resp, "LRANGE __key__ 0 -1", "*"),
    ] },
    Command { name: "lpush", family: &LISTS, answer: Always, forms: &[
        (Text, "alist_insert __key__ 0 __size__ __data__", "STORED"),
        (Resp, "LPUSH __key__ __data__", ":"),
    ] },
    Command { name: "lpop", family: &LISTS, answer: HitOrMiss, forms: &[
        (Text, "alist_shift __key__", "VALUE"),
        (Resp, "LPOP __key__", "$"),
    ] },

    Command { name: "fill-map", family: &MAPS, answer: Always, forms: &[
        (Text, "{map_set __key__ __field__ 0 0 __size__ __data__}", "STORED"),
        (Resp, "HSET __key__{ __field__ __data__}", ":"),
    ] },
    Command { name: "hset", family: &MAPS, answer: Always, forms: &[
        (Text, "map_set __key__ __field__ 0 0 __size__ __data__", "STORED"),
        (Resp, "HSET __key__ __field__ __data__", ":"),
    ] },
    Command { name: "hget", family: &MAPS, answer: OwnValues, forms: &[
        (Text, "map_get __key__ __field__", ""),
        (Resp, "HGET __key__ __field__", ""),
    ] },
    Command { name: "hincrby", family: &HASH_COUNTERS, answer: Always, forms: &[
        (Resp, "HINCRBY __key__ views 1", ":"),
    ] },
    Command { name: "countup", family: &COUNTERS, answer: Always, forms: &[
        (Text, "mapcount_countup __key__ 0 5\r\na,b,c", "VALUE"),
        (Resp, "HINCRBY __key__ a 1 ; HINCRBY __key__ b 1 ; HINCRBY __key__ c 1 ; HGETALL __key__", ":"),
    ] },

    Command { name: "fill-set", family: &SETS, answer: Always, forms: &[
        (Resp, "SADD __key__{ __member__}", ":"),
    ] },
    Command { name: "sadd", family: &SETS, answer: Always, forms: &[
        (Resp, "SADD __key__ __member__", ":"),
    ] },
    Command { name: "srem", family: &SETS, answer: HitOrMiss, forms: &[
        (Resp, "SREM __key__ __member__", ":1"),
    ] },
    Command { name: "sismember", family: &SETS, answer: HitOrMiss, forms: &[
        (Resp, "SISMEMBER __key__ __member__", ":1"),
    ] },
    Command { name: "srandmember", family: &SETS, answer: HitOrMiss, forms: &[
        (Resp, "SRANDMEMBER __key__", "$"),
    ] },
    Command { name: "spop", family: &SETS, answer: HitOrMiss, forms: &[
        (Resp, "SPOP __key__", "$"),
    ] },

    Command { name: "large-sadd", family: &LARGE_SET, answer: Always, forms: &[
        (Resp, "SADD large:set __key__", ":"),
    ] },
    Command { name: "large-srem", family: &LARGE_SET, answer: HitOrMiss, forms: &[
        (Resp, "SREM large:set __key__", ":1"),
    ] },
    Command { name: "large-sismember", family: &LARGE_SET, answer: HitOrMiss, forms: &[
        (Resp, "SISMEMBER large:set __key__", ":1"),
    ] },
    Command { name: "large-srandmember", family: &LARGE_SET, answer: HitOrMiss, forms: &[
        (Resp, "SRANDMEMBER large:set", "$"),
    ] },
    Command { name: "large-spop", family: &LARGE_SET, answer: HitOrMiss, forms: &[
        (Resp, "SPOP large:set", "$"),
    ] },

    Command { name: "fill-zset", family: &SORTED_SETS, answer: Always, forms: &[
        (Resp, "ZADD __key__{ __score__ __member__}", ":"),
    ] },
    Command { name: "zadd", family: &SORTED_SETS, answer: Always, forms: &[
        (Resp, "ZADD __key__ __score__ __member__", ":"),
    ] },
    Command { name: "zincrby", family: &SORTED_SETS, answer: Always, forms: &[
        (Resp, "ZINCRBY __key__ 1 __member__", "$"),
    ] },
    Command { name: "zrem", family: &SORTED_SETS, answer: HitOrMiss, forms: &[
        (Resp, "ZREM __key__ __member__", ":1"),
    ] },
    Command { name: "zscore", family: &SORTED_SETS, answer: HitOrMiss, forms: &[
        (Resp, "ZSCORE __key__ __member__", "$"),
    ] },
    Command { name: "zrank", family: &SORTED_SETS, answer: HitOrMiss, forms: &[
        (Resp, "ZRANK __key__ __member__", ":"),
    ] },
    Command { name: "zrange", family: &SORTED_SETS, answer: Always, forms: &[
        (Resp, "ZRANGE __key__ 0 49", "*"),
    ] },
    Command { name: "zpopmin", family: &SORTED_SETS, answer: Always, forms: &[
        (Resp, "ZPOPMIN __key__", "*"),
    ] },

    Command { name: "large-zadd", family: &LARGE_SORTED_SET, answer: Always, forms: &[
        (Resp, "ZADD large:zset __score__ __key__", ":"),
    ] },
    Command { name: "large-zincrby", family: &LARGE_SORTED_SET, answer: Always, forms: &[
        (Resp, "ZINCRBY large:zset 1 __key__", "$"),
    ] },
    Command { name: "large-zrem", family: &LARGE_SORTED_SET, answer: HitOrMiss, forms: &[
        (Resp, "ZREM large:zset __key__", ":1"),
    ] },
    Command { name: "large-zscore", family: &LARGE_SORTED_SET, answer: HitOrMiss, forms: &[
        (Resp, "ZSCORE large:zset __key__", "$"),
    ] },
    Command { name: "large-zrank", family: &LARGE_SORTED_SET, answer: HitOrMiss, forms: &[
        (Resp, "ZRANK large:zset __key__", ":"),
    ] },
    Command { name: "large-zrange", family: &LARGE_SORTED_SET, answer: Always, forms: &[
        (Resp, "ZRANGE large:zset __score__ +inf BYSCORE LIMIT 0 50", "*"),
    ] },
    Command { name: "large-zpopmin", family: &LARGE_SORTED_SET, answer: Always, forms: &[
        (Resp, "ZPOPMIN large:zset", "*"),
    ] },

    Command { name: "rate-limit", family: &LIMITS, answer: Always, forms: &[
        (Resp, "EVALSHA __limiter__ 1 __key__ 60 100", ":"),
    ] },
];
