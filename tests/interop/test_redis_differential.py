"""Sends ostia and Redis the same seeded random commands and compares every reply.

What may differ is normalised: the passing seconds, the order of listings, and the wording of
errors raised inside Lua. The manual's two departures from Redis (SET with EX and PX, BITCOUNT with
a start alone) are left to the transcripts.

OSTIA_DIFFERENTIAL_SEEDS sets how many seeds to run.
"""

import os
import random
import re
import select
import time

import pytest

SEEDS = range(int(os.environ.get("OSTIA_DIFFERENTIAL_SEEDS", 3)))
COMMANDS = 10_000

EXTREMES = ["9223372036854775807", "-9223372036854775808"]
NOT_INTEGERS = ["", "x", "1.5", "+1", "01", "-0", " 1", "9223372036854775808"]
FLOATS = ["0.1", "-0.2", "1e3", "1e-20", "5.", ".5e1", "0x1f", "1e30", "1e4932", "1e5000", "inf"]

# A word in angle brackets is drawn from here, and may itself be a template.
WORDS = {
    "key": ["a", "b", "c", "d", "", "caf\xc3\xa9\r\n", "k" * 300],
    "value": ["", "v", "\xff\xff", "\x00\x01", "<int>", "<float>", "<text>", "<text>", "<long>"],
    "int": ["0", "1", "-1", "2", "-2", "3", "10", "-10", "<small>", "<small>", "<awkward>"],
    "index": ["0", "1", "-1", "2", "-2", "-3", "<small>", "<small>", "4100", "-4100", "<awkward>"],
    # Redis's LSET cuts a 64-bit index down to 32 bits, and then sets the wrong element.
    "nth": ["0", "1", "-1", "-2", "<small>", "x"],
    "awkward": EXTREMES * 4 + NOT_INTEGERS,
    "float": [*FLOATS, "<int>", "<decimal>", "<decimal>", "nan", "1e", "1 "],
    "offset": ["0", "7", "<place>", "<place>", "<place>", "-1", "x", "4294967296"],
    "bit": ["0", "1"] * 6 + ["2", "-1", "x"],
    "unit": ["BYTE", "bit"] * 4 + ["word"],
    "secs": ["<span>"] * 5 + ["0", "-1", "x", *EXTREMES],
    "ms": ["<span>000"] * 5 + ["0", "-1", "x", EXTREMES[0]],
    "unix": ["4102444800", "4102444801", "1", "0", "-1", "x", EXTREMES[0]],
    "unixms": ["4102444800000", "4102444800499", "4102444800500", "1", "0", "-1", "x"],
    "expiry": ["EX <secs>", "EXAT <unix>", "PXAT <unixms>", "KEEPTTL", "PERSIST"],
    # Redis's MSETEX stores a key whose time has passed, and counts it until it is freed.
    "lasting": ["EX <secs>", "PX <ms>", "EXAT 4102444800", "KEEPTTL", "PERSIST"],
    "when": ["NX", "xx", "GET", "what"],
    "compare": ["IFEQ <value>", "ifne <value>"],
    # Of "v" and of "". Redis sends two replies to a SET with GET and a digest of the wrong length.
    "bydigest": ["IFDEQ <digest>", "ifdne <digest>"],
    "digest": ["f7042be43fb80714", "2D06800538D394C2", "not-hexadecimal!"],
    "count": ["1", "2", "2", "2", "3", "0", "x"],
    "only": ["NX", "XX", "gt", "LT"] * 2 + ["what"],
    "db": ["0", "0", "0", "1", "15", "16", "-1", "x"],
    "operator": ["AND", "or", "XOR", "NOT", "DIFF", "DIFF1", "ANDOR", "ONE", "NAND"],
    "type": ["u1", "i1", "u8", "i8", "i13", "u31", "u63", "i64"] * 3 + ["u64", "i0", "x8", ""],
    "at": ["<offset>", "3", "#0", "#2", "#515"],
    "getfield": ["GET <type> <at>"],
    "bitfield": [
        "<getfield>",
        "SET <type> <at> <int>",
        "INCRBY <type> <at> <int>",
        "OVERFLOW <overflow> SET <type> <at> <int>",
        "OVERFLOW <overflow> INCRBY <type> <at> <int>",
    ],
    "overflow": ["WRAP", "sat", "FAIL"] * 3 + ["what"],
    "lcs": ["LEN", "IDX", "idx", "WITHMATCHLEN", "MINMATCHLEN <int>"],
    "glob": ["*", "?", "[a-c]", "[^a]", "c*", "*\\\r?", "k*k", "[c-a", "[]", "\\a", "?*?"],
    "element": ["a", "b", "", "1", "<value>"],
    "field": ["f", "g", "", "1", "n" * 100],
    "end": ["LEFT", "right"] * 4 + ["up"],
    "side": ["BEFORE", "after"] * 4 + ["under"],
    "keys": ["1 <key>", "2 <key> <key>", "3 <key> <key> <key>"] * 3 + ["0", "-1 a", "x a", "9 a"],
    "most": ["COUNT <int>", "count 2", "COUNT 2 <most>", "COUNT 3 <side>"],
    "everything": ["0", "100000", "100000", "x", EXTREMES[0], EXTREMES[1]],
    "lpos": ["RANK <int>", "COUNT <int>", "MAXLEN <int>"],
}

# NX and XX never follow IFEQ or IFNE: Redis lets that order pass, while Valkey and ostia refuse it.
STRINGS = """
    GET <key> | SET <key> <value> | SET <key> <value> <when>? <expiry>? <when>?
    SET <key> <value> <when>? <compare> <expiry>? GET? | SETNX <key> <value>
    SET <key> <value> PX <ms> | SETEX <key> <secs> <value> | PSETEX <key> <ms> <value>
    GETSET <key> <value> | GETDEL <key> | GETEX <key> <expiry>* | GETEX <key> PX <ms>
    DELEX <key> | DELEX <key> IFEQ <value> | DELEX <key> ifne <value>? | STRLEN <key>
    MGET <key> <key>* | MSET <key> <value> <key>? <value>? | MSETNX <key> <value> <key> <value>
    MSETEX <count> <key> <value> <key> <value> <when>? <lasting>? | DIGEST <key>
    SET <key> <value> <bydigest> GET? | DELEX <key> <bydigest> | DELEX <key> IFDEQ <field>
    APPEND <key> <value> | GETRANGE <key> <index> <index> | SUBSTR <key> <index> <index>
    SETRANGE <key> <offset> <value> | INCR <key> | DECR <key> | INCRBY <key> <int>
    DECRBY <key> <int> | INCRBYFLOAT <key> <float> | SET <key> <float> | SET <key> <int>
    GETBIT <key> <offset> | SETBIT <key> <offset> <bit> | BITCOUNT <key>
    BITCOUNT <key> <index> <index> <unit>? | BITPOS <key> <bit> <index>? <index>?
    BITPOS <key> <bit> <index> <index> <unit> | BITOP <operator> <key> <key> <key>*
    BITFIELD <key> <bitfield>* | BITFIELD_RO <key> <getfield>* <bitfield>?
"""
KEYS = """
    DEL <key>* | UNLINK <key> | EXISTS <key>* | TOUCH <key>* | TYPE <key> | RENAME <key> <key>
    RENAMENX <key> <key> | COPY <key> <key> REPLACE? | COPY <key> <key> DB <db> | MOVE <key> <db>
    EXPIRE <key> <secs> <only>* | PEXPIRE <key> <ms> <only>? | EXPIREAT <key> <unix> <only>?
    PEXPIREAT <key> <unixms> <only>? | PERSIST <key> | TTL <key> | PTTL <key> | EXPIRETIME <key>
    PEXPIRETIME <key> | KEYS <glob> | SCAN 0 COUNT 1000 MATCH <glob> | DBSIZE | SELECT <db>
    SCAN 0 COUNT 1000 TYPE string | PING <value>? | ECHO <value>? | FROB <field>*
"""
COLLECTIONS = """
    LPUSH <key> <element>* | RPUSH <key> <element> <element>* | LPUSHX <key> <element>
    RPUSHX <key> <element> | LPOP <key> <int>? | RPOP <key> <int>? | LLEN <key>
    LINDEX <key> <index> | LRANGE <key> <index> <index> | LSET <key> <nth> <element>
    LINSERT <key> <side> <element> <element> | LREM <key> <int> <element>
    LTRIM <key> <index> <index> | LPOS <key> <element> <lpos>* | LMOVE <key> <key> <end> <end>
    RPOPLPUSH <key> <key> | HSET <key> <field> <value> <field>? <value>? | HLEN <key>
    HSETNX <key> <field> <value> | HMSET <key> <field> <value> | HGET <key> <field>
    HMGET <key> <field>* | HGETALL <key> | HDEL <key> <field>* | HSTRLEN <key> <field>
    HEXISTS <key> <field> | HKEYS <key> | HVALS <key> | HINCRBY <key> <field> <int>
    LMPOP <keys> <end> <most>? | HRANDFIELD <key> <everything> WITHVALUES?
    HINCRBYFLOAT <key> <field> <float> | HSCAN <key> 0 COUNT 1000 MATCH <glob> NOVALUES?
    HGETDEL <key> FIELDS <count> <field> <field>
"""
UNORDERED = {"KEYS", "HKEYS", "HVALS", "HRANDFIELD", "ZRANDMEMBER"}
UNORDERED |= {"SMEMBERS", "SUNION", "SINTER", "SDIFF", "SRANDMEMBER", "SPOP"}
TRANSACTIONS = "MULTI | EXEC | EXEC | EXEC | EXEC | DISCARD | WATCH <key> <key>? | UNWATCH"

MIXES = {
    "strings": [STRINGS, STRINGS, KEYS],
    "collections": [COLLECTIONS] * 4 + [KEYS],
    "everything": [STRINGS, KEYS, COLLECTIONS, TRANSACTIONS, TRANSACTIONS],
}


def expand(template, rng, vocabulary=WORDS):
    """Fills a template in. A word that ends in ? is optional, and one that ends in * repeats."""
    drawn = {
        "small": lambda: str(rng.randint(-40, 40)),
        "place": lambda: str(rng.choice([rng.randrange(200), rng.randrange(70_000)])),
        "span": lambda: str(rng.randrange(1000, 10**9) * 100),
        "decimal": lambda: f"{rng.uniform(-1, 1) * 10 ** rng.randint(-5, 20):.9f}",
        "text": lambda: "".join(rng.choices("abc", k=rng.randrange(150))),
        "long": lambda: rng.choice("\x00\xffx") * rng.choice([3000, 4096, 9000]) + "end",
    }
    words = []
    for word in template.split():
        times = {"?": rng.randint(0, 1), "*": rng.randint(0, 3)}.get(word[-1], 1)
        for _ in range(times):
            match re.fullmatch(r"<(\w+)>(\d*)[?*]?", word):
                case None:
                    words.append(word.rstrip("?"))
                case found if found[1] in drawn:
                    words.append(drawn[found[1]]() + found[2])
                case found:
                    choice = rng.choice(vocabulary[found[1]])
                    if callable(choice):
                        words += choice(rng)
                    else:
                        words += expand(choice, rng, vocabulary) if "<" in choice else [choice]
    return words


class Peer:
    def __init__(self, server, protocol):
        self.socket = server.connect()
        self.replies = self.socket.makefile("rb")
        self.queued = []
        self.ask("HELLO", protocol)

    def send(self, *words):
        words = [str(word).encode("latin-1") for word in words]
        bulks = b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)
        self.socket.sendall(b"*%d\r\n%b" % (len(words), bulks))

    def ask(self, *words):
        self.send(*words)
        return self.read()

    def has_reply(self):
        return bool(select.select([self.socket], [], [], 0)[0])

    def read(self):
        """A reply as its type's marker and its contents."""
        line = self.replies.readline()
        assert line.endswith(b"\r\n"), line
        marker, rest = chr(line[0]), line[1:-2]
        if marker in "$=" and rest != b"-1":
            return marker, self.replies.read(int(rest) + 2)[:-2]
        if marker in "*~%>" and rest != b"-1":
            return marker, [self.read() for _ in range(int(rest) * (2 if marker == "%" else 1))]
        return marker, rest

    def ask_normalised(self, words, name):
        reply = self.ask(*words)
        if reply == ("+", b"QUEUED"):
            self.queued.append(name)
        elif name in ("EXEC", "DISCARD"):
            names, self.queued = self.queued, []
            if isinstance(reply[1], list):
                return [normalised(*pair) for pair in zip(names, reply[1], strict=True)]
        return normalised(name, reply)


class Roughly(int):
    """A time in milliseconds, read by two servers at nearly the same moment."""

    def __eq__(self, other):
        return isinstance(other, Roughly) and abs(self - other) <= 5000


def normalised(name, reply):
    marker, contents = reply
    if marker == "-":
        # The manner of naming the failed script, and of quoting a client's word, may differ.
        return marker, re.sub(rb"(?s) script: \w{40}.*|(?<=beginning with: ).*", b"", contents)
    if marker == ":" and name.lstrip("P") in ("TTL", "EXPIRETIME") and int(contents) > 0:
        return Roughly(int(contents) * (1 if name[0] == "P" else 1000))
    if isinstance(contents, list) and name in UNORDERED:
        return marker, sorted(contents, key=repr)
    if isinstance(contents, list) and name == "HGETALL":
        return marker, sorted(zip(contents[::2], contents[1::2], strict=True))
    if isinstance(contents, list) and name in ("SCAN", "HSCAN", "SSCAN"):
        return contents[0], sorted(contents[1][1])
    return reply


class Pair:
    def __init__(self, ostia, redis_server, protocol):
        self.ours, self.theirs = Peer(ostia, protocol), Peer(redis_server, protocol)

    def agree(self, *words, name=None):
        name = name or words[0]
        ours, theirs = (peer.ask_normalised(words, name) for peer in (self.ours, self.theirs))
        assert ours == theirs, [str(word)[:80] for word in words]


@pytest.fixture(params=[2, 3], ids=["resp2", "resp3"])
def pair(request, ostia, redis_server):
    return Pair(ostia, redis_server, request.param)


def templates(*groups):
    return [template for group in groups for template in re.split(r"[|\n]", group.strip())]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mix", MIXES)
def test_random_commands_get_the_same_replies(pair, mix, seed):
    rng = random.Random(f"{mix} {seed}")
    choices = templates(*MIXES[mix])
    for number in range(COMMANDS):
        pair.agree(*expand(rng.choice(choices), rng))
        if number % 100 == 0:
            pair.agree("DISCARD")
            pair.agree(*expand(rng.choice(["PEXPIRE <key> 1"] * 9 + ["FLUSHDB", "FLUSHALL"]), rng))
            time.sleep(0.003)
            pair.agree("KEYS", "*")
            # Each server frees an expired key in its own time, and counts it until then.
            pair.agree("EXISTS", *WORDS["key"])


@pytest.mark.parametrize("seed", SEEDS)
def test_common_subsequences_are_the_same(pair, seed):
    rng = random.Random(seed)
    for _ in range(300):
        pair.agree(*expand("MSET a <text> b <text>", rng))
        pair.agree(*expand("LCS a b <lcs>*", rng))
        pair.agree(*expand("LCS <key> <key> <lcs>?", rng))


@pytest.mark.parametrize("seed", SEEDS)
def test_replies_come_back_through_scripts_the_same(pair, seed):
    rng = random.Random(seed)
    choices = templates(STRINGS, COLLECTIONS, "TYPE <key> | DEL <key> | DBSIZE | SELECT <db>")
    for _ in range(2000):
        words = expand(rng.choice(choices), rng)
        version, function = rng.choice("23"), rng.choice(["call", "pcall"])
        script = f"redis.setresp({version}) return redis.{function}(unpack(ARGV))"
        pair.agree(rng.choice(["EVAL"] * 9 + ["EVAL_RO"]), script, 0, *words, name=words[0])


SCRIPTS = r"""
    return {1, 2.9, -2.9, 'x', true, false, {}, {{3}}, nil, 'unseen'}
    return {1e100, -1e100, 2^53, redis.sha1hex(''), function() end}
    redis.setresp(3) return {true, false, {double = 1.5}, {double = 3}, {big_number = '12'}}
    return {{map = {a = 1}}, {set = {a = true}}, {verbatim_string = {format = 'md', string = 'x'}}}
    return {{ok = 'fine\r\n'}, {err = 'MY fault'}, redis.status_reply('A'), {ok = 1}}
    return {redis.error_reply('one'), redis.error_reply('-TWO words'), redis.error_reply(1)}
    return {#KEYS, KEYS[1], ARGV[1], redis.call('set', KEYS[1], 1).ok, redis.call('get', 'a')}
    local t = {} for i, n in ipairs{0.1, 3, -0.5, 1e15, 1e20, 1e100, 1.5e-7, 1 / 3, 123456.789e3,
        2^63, 1234.5678901234, 1 / 0} do t[i] = redis.call('echo', n) end return t
    return {pcall(redis.call, 'incrby', 'a', 'x')}
    return {select(2, pcall(error, {err = 'MY fault'})), select(2, pcall(error, 'plain'))}
    return {xpcall(function() error('x', 0) end, function(e) return e .. '!' end)}
    return {xpcall(function() error('x', 0) end, function(e) error('y', 0) end)}
    return {redis.pcall('nothing'), redis.pcall('get'), redis.pcall('multi'), redis.pcall()}
    return redis.call('get', {})
    error('boo')
    error({err = 'MY fault'})
    return missing
    created = 1
    redis.call = nil
    return nil + 1
    retur 1
    return cjson.encode({1, 2.5, 'a/"\n\1\255', {}, {a = {true}}, cjson.null, 1e100, {[2] = 1}})
    local v = cjson.decode(' {"a": [1, -2e1, "\\u00e9\\ud83d\\ude00\\n", null, false]} ')
        return {v.a[1], v.a[2], v.a[3], v.a[4] == cjson.null, #v.a}
    local t = {} for i, s in ipairs{'', '[1,]', '{"a"}', '"\\x"', '"\\ud800"', '1 2', 'nul'} do
        t[i] = pcall(cjson.decode, s) end return t
    return {(pcall(cjson.encode, {[99] = 1})), (pcall(cjson.encode, 0 / 0)), cjson.encode(nil)}
    return {bit.band(12, 10), bit.bor(1, 2, 4), bit.bxor(5, 1), bit.bnot(0), bit.lshift(1, 31),
        bit.rshift(-1, 28), bit.arshift(-16, 2), bit.tohex(255, -4), bit.tobit(2^32 + 1)}
    local t = {3, 1, 2} table.insert(t, 0) table.insert(t, 1, 9) table.sort(t)
        return {table.remove(t), table.remove(t, 1), table.concat(t, ','), unpack(t, 2)}
    local t = {1, 2, 3} table.insert(t, '2', 9) table.insert(t, 7, 1) table.insert(t, 1.5, 8)
        return {table.remove(t, '3'), select('#', table.remove(t, 9)), t[7], t[8], t}
    return {('x'):rep('3'), ('aaa'):gsub('a', 7, '2'), redis.call('echo', -#ARGV * 0)}
    return {xpcall(function() redis.call('incrby', 'a', 'x') end, function(e) return e.err end)}
    return {('ab'):rep(2), (''):rep(9), ('x'):rep(-1), string.format('%5.2f %q', 1, 'a')}
"""


def test_scripts_convert_values_and_errors_the_same(pair):
    for script in re.split(r"\n    (?! )", SCRIPTS)[1:]:
        pair.agree("EVAL", script, 1, "a", "argument")


SEARCH = """
    local text, pattern, replacement = unpack(ARGV)
    local function all()
        local found = {}
        for a, b in text:gmatch(pattern) do found[#found + 1] = {a, b} end
        return found
    end
    local function try(...)
        local outcome = {pcall(...)}
        return outcome[1] and outcome
    end
    return {
        try(string.find, text, pattern), try(string.find, text, pattern, -3, true), try(all),
        try(string.match, text, pattern, 2), try(string.gsub, text, pattern, replacement),
        try(string.gsub, text, pattern, {a = 'A', [1] = 7}, 2),
        try(string.gsub, text, pattern, type),
    }
"""
PATTERN_PARTS = [*"ab1.**++--?^$]()", "%a", "%d", "%W", "%s", "%.", "%1", "%b()", "%f[%a]"]
PATTERN_PARTS += ["[ab]", "[^a]", "[%d-]", "[]a]", "[a-c]", "()", "(a)", "(.-)", "((.)%2)"]


@pytest.mark.parametrize("seed", SEEDS)
def test_string_patterns_match_the_same(pair, seed):
    rng = random.Random(seed)
    for _ in range(2000):
        text = "".join(rng.choices("aab1 ().", k=rng.randrange(10)))
        pattern = "".join(rng.choices(PATTERN_PARTS, k=rng.randrange(5)))
        pattern += rng.choice([""] * 20 + ["[", "%", "%b"])
        pair.agree("EVAL", SEARCH, 0, text, pattern, rng.choice(["", "<%0>", "%1%%", "%2", "%"]))
