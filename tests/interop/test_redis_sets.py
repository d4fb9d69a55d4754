"""Compares sets and sorted sets with Redis's, as test_redis_differential.py does the other types.

Commands that draw at random are asked for nothing or for everything. No score is -0, whose sign
Redis keeps in large sorted sets alone.
"""

import random
import struct

import pytest

import programs
from test_redis_differential import (
    FLOATS,
    SEEDS,
    TRANSACTIONS,
    WORDS,
    Pair,
    Peer,
    expand,
    pair,  # noqa: F401
    templates,
)

COMMANDS = 6000
RESTARTS = 3


def member(rng):
    """Now and then one that is too long to lie among the others."""
    number = rng.randrange(rng.choice([8, 600]))
    return [f"{'m' * [1, 239, 5000][(number % 40 == 1) + (number % 120 == 1)]}{number}"]


def score(rng):
    return [str(rng.choice([rng.randint(-3, 3), rng.randint(-999, 999), rng.uniform(-9, 9)]))]


def many(*parts):
    """Enough to take a collection past its small form."""
    return lambda rng: [
        w for _ in range(rng.randrange(1, 200)) for part in parts for w in part(rng)
    ]


VOCABULARY = WORDS | {
    "s": ["s1", "s2", "s3", "k" * 300] * 5 + ["z1", "text", "none"],
    "z": ["z1", "z2", "z3", ""] * 5 + ["s1", "text", "none"],
    "any": ["<s>", "<z>"],
    "ss": ["1 <s>", "2 <s> <s>", "3 <s> <s> <s>"] * 4 + ["0 s1", "-1 s1", "x s1", "9 s1"],
    "zs": ["1 <z>", "2 <z> <z>", "3 <z> <any> <any>"] * 4 + ["0 z1", "-1 z1", "x z1", "9 z1"],
    "m": [member] * 8 + ["", "\x00\xff", "7"],
    "members": [many(member)],
    "pairs": [many(score, member)],
    "ties": [many(lambda _: ["5"], member)],
    "score": [score] * 20 + [*FLOATS, "-inf", "+inf", "nan", "", "1 ", "9007199254740993"],
    "pair": ["<score> <m>"],
    "rule": ["NX", "xx", "GT", "lt", "CH", "INCR"],
    "bound": ["<score>", "-inf", "+inf", "(", " 1"] + [lambda rng: ["(" + score(rng)[0]]],
    "name": ["-", "+", "[", "m", ""] + [lambda rng: [rng.choice("([") + member(rng)[0]]] * 8,
    "rank": ["<index>", "<small>", lambda rng: [str(rng.randint(-400, 400))]],
    "option": ["WITHSCORES", "withscores", "LIMIT <int> <int>", "LIMIT <rank> 5", "REV", "what"],
    "limit": ["LIMIT <int>", "limit 3", "LIMIT", "what"],
    # Weights that are not positive would make -0.
    "weight": ["1", "2", "0.1", "1e3", "inf", "x"],
    "how": ["WEIGHTS <weight> <weight>", "AGGREGATE <aggregate>", "WITHSCORES", "<limit>"],
    "aggregate": ["SUM", "min", "MAX", "COUNT", "what"],
    "extreme": ["MIN", "max"] * 4 + ["LEFT"],
    "all": ["100000", "0", "x", "-1"],
}

SETS = """
    SADD <s> <m>* | SADD <s> <members> | SADD <s> <m> | SREM <s> <m>* | SREM <s> <members>
    SMOVE <s> <s> <m> | SCARD <s> | SISMEMBER <s> <m> | SMISMEMBER <s> <m>* | SMEMBERS <s>
    SUNION <s>* | SINTER <s>* | SDIFF <s>* | SUNIONSTORE <any> <s> <s>* | SPOP <s> <all> x?
    SINTERSTORE <s> <s> <s>? | SDIFFSTORE <s> <s>* | SINTERCARD <ss> <limit>*
    SRANDMEMBER <s> <everything> x? | SSCAN <s> 0 COUNT 5000 MATCH <glob> NOVALUES?
"""
SORTED_SETS = """
    ZADD <z> <rule>* <pair>* | ZADD <z> <rule>? <pair> | ZADD <z> <rule>? <pairs> | ZADD <z> <pairs>
    ZINCRBY <z> <pair> | ZREM <z> <m>* | ZREM <z> <members> | ZCARD <z> | ZSCORE <z> <m>
    ZMSCORE <z> <m>* | ZRANK <z> <m> WITHSCORE? | ZREVRANK <z> <m> WITHSCORE? <option>?
    ZRANGE <z> <rank> <rank> <option>* | ZREVRANGE <z> <rank> <rank> <option>?
    ZRANGE <z> <bound> <bound> BYSCORE <option>* | ZRANGEBYSCORE <z> <bound> <bound> <option>*
    ZREVRANGEBYSCORE <z> <bound> <bound> <option>* | ZCOUNT <z> <bound> <bound>
    ZRANGESTORE <any> <z> <rank> <rank> <option>? | ZREMRANGEBYRANK <z> <rank> <rank>
    ZRANGESTORE <z> <z> <bound> <bound> BYSCORE <option>* | ZREMRANGEBYSCORE <z> <bound> <bound>
    ZPOPMIN <z> <int>? | ZPOPMAX <z> <int>? x? | ZMPOP <zs> <extreme> <most>?
    ZRANDMEMBER <z> <everything> WITHSCORES? | ZUNION <zs> <how>* | ZINTER <zs> <how>*
    ZDIFF <zs> <how>? | ZUNIONSTORE <z> <zs> <how>* | ZINTERSTORE <any> <zs> <how>?
    ZDIFFSTORE <z> <zs> <how>? | ZINTERCARD <zs> <limit>* | ZRANGE <z> 0 -1 WITHSCORES
"""
# Ranges by name mean something only where all members have one score.
NAMES = """
    ZADD names <ties> | ZADD names 5 <m> | ZLEXCOUNT names <name> <name>
    ZRANGEBYLEX names <name> <name> <option>* | ZREVRANGEBYLEX names <name> <name> <option>*
    ZRANGE names <name> <name> BYLEX <option>* | ZREMRANGEBYLEX names <name> <name>
    ZRANGESTORE <z> names <name> <name> BYLEX <option>* | ZLEXCOUNT missing <name> <name>
"""
KEYS = """
    TYPE <any> | DEL <any> | COPY <any> <any> REPLACE | RENAME <any> <any> | SET text value
    EXPIRE <any> <secs> | TTL <any> | GET <any> | LLEN <any> | SCAN 0 COUNT 1000 TYPE zset
"""
MIXES = {
    "sets": [SETS, SETS, KEYS],
    "sorted": [SORTED_SETS, NAMES],
    "everything": [SETS, SORTED_SETS, KEYS, TRANSACTIONS],
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("mix", MIXES)
def test_random_commands_get_the_same_replies_across_restarts(
    redis_server, tmp_path, mix, protocol, seed
):
    rng = random.Random(f"{mix} {protocol} {seed}")
    choices, largest = templates(*MIXES[mix]), 0
    for _ in range(RESTARTS):
        with programs.ostia("-e", tmp_path / "cache") as ostia:
            both = Pair(ostia, redis_server, protocol)
            for key in [*VOCABULARY["s"], *VOCABULARY["z"], "names"]:
                both.agree("SMEMBERS", key)
                both.agree("ZRANGE", key, 0, -1, "WITHSCORES")
            for _ in range(COMMANDS // RESTARTS):
                words = expand(rng.choice(choices), rng, VOCABULARY)
                both.agree(*words)
                if words[0] in ("SCARD", "ZCARD") and not both.ours.queued:
                    marker, count = both.ours.ask(*words)
                    largest = max(largest, int(count) if marker == ":" else 0)
            both.agree("DISCARD")
            ostia.process.terminate()
            ostia.process.wait()
    assert largest > 128, "no collection took its large form"


@pytest.mark.parametrize("seed", SEEDS)
def test_replies_come_back_through_scripts_the_same(pair, seed):  # noqa: F811
    rng = random.Random(seed)
    choices = templates(SETS, SORTED_SETS, NAMES)
    for _ in range(2000):
        words = expand(rng.choice(choices), rng, VOCABULARY)
        script = f"redis.setresp({rng.choice('23')}) return redis.pcall(unpack(ARGV))"
        pair.agree("EVAL", script, 0, *words, name=words[0])


@pytest.mark.parametrize("seed", SEEDS)
def test_scores_are_written_digit_for_digit_the_same(pair, seed):  # noqa: F811
    rng = random.Random(seed)
    kinds = [
        lambda: struct.unpack("d", rng.randbytes(8))[0],
        lambda: round(rng.uniform(-1e4, 1e4), rng.randrange(9)),
        lambda: float(f"{rng.randrange(1, 10 ** rng.randint(1, 17))}e{rng.randint(-30, 30)}"),
        lambda: 2.0 ** rng.randint(-1074, 1023),
    ]
    for _ in range(20):
        scores = [it for it in (rng.choice(kinds)() for _ in range(2000)) if it == it and it != 0]
        pair.agree("ZADD", "z", *(word for at, it in enumerate(scores) for word in (it, at)))
        pair.agree("ZPOPMIN", "z", len(scores))


SORTING = VOCABULARY | {
    "c": ["list", "set", "zset"] * 3 + ["none", "w1"],
    "e": [lambda rng: [str(rng.randrange(12))]] * 30 + ["-1.5", "1e2", " 3", "", "x", "1e999"],
    "pattern": ["w*", "w*", "h*->f", "h*->", "h*->g", "*", "#", "none"],
    "order": ["DESC", "asc", "ALPHA", "LIMIT <int> <int>", "GET <pattern>", "get <pattern>"] * 3
    + ["STORE <c>", "store w1", "BY", "what"],
    "w": [lambda rng: [f"w{rng.randrange(12)}"]],
    "h": [lambda rng: [f"h{rng.randrange(12)}"]],
    "numeric": ["DESC", "LIMIT <int> <int>", "GET <pattern>", "STORE list"],
    "weighed": ["w*", "h*->f"],
}
# Redis leaves the order of a set open without sorting, and among texts that are equal.
SORTS = """
    RPUSH list <e> <e>* | SADD set <e> <e>* | ZADD zset <small> <e> | DEL <c> | SET <w> <e>
    HSET <h> f <e> | SORT <c> <order>* <order>? | SORT_RO <c> <order>* | LRANGE list 0 -1
    SORT <c> BY <weighed> <numeric>* | SORT list BY <pattern> GET # ALPHA? DESC?
    SORT zset BY none <order>* | SORT list BY # <order>* | SORT set BY none DESC? STORE list
    COMMAND GETKEYS SORT <c> <order>*
"""


@pytest.mark.parametrize("seed", SEEDS)
def test_collections_are_sorted_the_same(pair, seed):  # noqa: F811
    rng = random.Random(seed)
    for _ in range(4000):
        words = expand(rng.choice(templates(SORTS)), rng, SORTING)
        # A pattern with no star, which a stray BY can make of any word, turns sorting off
        # unless the result is stored.
        patterns = [words[at + 1] for at in range(2, len(words) - 1) if words[at] == "BY"]
        is_unsorted = (
            any("*" not in pattern for pattern in patterns) and words[-2].upper() != "STORE"
        )
        if not is_unsorted or pair.ours.ask("TYPE", words[1])[1] != b"set":
            pair.agree(*words)


@pytest.mark.parametrize("seed", SEEDS)
def test_keys_that_are_named_again_count_again(pair, seed):  # noqa: F811
    rng = random.Random(seed)
    for _ in range(300):
        pair.agree(*expand("ZADD <z> <small> <field> <small> <field>", rng, VOCABULARY))
        keys = rng.choices(["z1", "z2", "z3"], k=rng.randrange(1, 9))
        weights = ["WEIGHTS", *(rng.randrange(1, 9) for _ in keys)]
        how = ["AGGREGATE", rng.choice(["SUM", "MIN", "MAX", "COUNT"]), "WITHSCORES"]
        pair.agree(rng.choice(["ZUNION", "ZINTER"]), len(keys), *keys, *weights, *how)
        pair.agree(rng.choice(["ZDIFF", "ZINTERCARD"]), len(keys), *keys)


def test_a_scan_gives_every_member_and_score(ostia):
    peer, expected = Peer(ostia, 2), {b"m%d" % number: number / 8 for number in range(3000)}
    peer.ask("ZADD", "z", *(word for name, it in expected.items() for word in (it, name.decode())))
    cursor, seen = None, []
    while cursor != b"0":
        (_, cursor), (_, page) = peer.ask("ZSCAN", "z", int(cursor or 0))[1]
        seen += [word for _, word in page]
    assert sorted(zip(seen[::2], map(float, seen[1::2]), strict=True)) == sorted(expected.items())
