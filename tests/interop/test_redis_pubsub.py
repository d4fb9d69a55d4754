"""Compares pub/sub, key events and invalidations with Redis's, and runs clients' own caches."""

import random
import time

import pytest
import redis
from redis.cache import CacheConfig

import programs
from test_redis_differential import (
    COLLECTIONS,
    KEYS,
    SEEDS,
    STRINGS,
    WORDS,
    Peer,
    expand,
    normalised,
    templates,
)
from test_redis_sets import SETS, SORTED_SETS, VOCABULARY

CLIENTS = 4
FENCE = b"fence"

NAMES = WORDS | {
    # No name is empty, as Redis matches no pattern with that.
    "c": ["a", "b", "news", "caf\xc3\xa9\r\n"],
    "p": ["*", "?", "n*s", "[a-b]", "a", "[^a]*"],
    "k": ["a", "ab", "b", "c"],
    "mode": ["BCAST", "optin", "OPTOUT", "PREFIX <k>", "bcast PREFIX b", "REDIRECT 999", "what"],
    "answer": ["yes", "NO", "maybe"],
    "version": ["2", "3"],
}
PUBSUB = """
    SUBSCRIBE <c>* | PSUBSCRIBE <p>* | SSUBSCRIBE <c> <c>? | UNSUBSCRIBE <c> <c>* | UNSUBSCRIBE
    PUNSUBSCRIBE <p>* | SUNSUBSCRIBE <c>* | PING <value>? | RESET | HELLO <version> | GET a
    PUBLISH <c> <value> | PUBLISH <c> <value> | SPUBLISH <c> <value> | PUBLISH <c>? | HELLO 3
    PUBSUB CHANNELS <p>* | PUBSUB NUMSUB <c>* | PUBSUB NUMPAT <c>? | PUBSUB SHARDCHANNELS <p>?
    PUBSUB SHARDNUMSUB <c>* | PUBSUB <c>? | EVAL return(redis.call(unpack(ARGV))) 0 PUBLISH <c> x
"""
TRACKING = """
    CLIENT TRACKING on <mode>* | CLIENT TRACKING ON <mode>? | CLIENT TRACKINGINFO | CLIENT GETREDIR
    GET <k> | GET <k> | MGET <k> <k> | EXISTS <k> | TTL <k> | LRANGE <k> 0 -1 | GETDEL <k>
    SET <k> v | SET <k> v | DEL <k> | EXPIRE <k> 1000 | RPUSH <k> x | LPOP <k> | RENAME <k> <k>
    EVAL return(redis.pcall(unpack(ARGV))) 0 GET <k> | MSET <k> v <k> w | SELECT <bit>
"""


def until_fence(peer):
    """All that comes before the answer to a PING, in whatever mode the connection is."""
    peer.send("PING", FENCE.decode())
    fences = [("$", FENCE), ("*", [("$", b"pong"), ("$", FENCE)])]
    return list(iter(lambda: None if (reply := peer.read()) in fences else reply, None))


def in_any_order(name, replies):
    """Redis goes through channels and patterns in the order of its hash tables."""
    if name == "HELLO":
        return [marker for marker, _ in replies]
    if name.endswith("UNSUBSCRIBE") and replies[0][0] != "-":
        kinds, names, counts = zip(*(parts for _, parts in replies), strict=True)
        return [marker for marker, _ in replies], kinds, sorted(names), counts
    return sorted((normalised("KEYS" if name == "PUBSUB" else name, r) for r in replies), key=repr)


@pytest.mark.parametrize("seed", SEEDS)
def test_subscribers_and_publishers_are_sent_the_same(ostia, redis_server, seed):
    rng = random.Random(seed)
    sides = [[Peer(server, 2) for _ in range(CLIENTS)] for server in (ostia, redis_server)]
    messages = 0
    for _ in range(600):
        at, words = rng.randrange(CLIENTS), expand(rng.choice(templates(PUBSUB)), rng, NAMES)
        seen = []
        for peers in sides:
            peers[at].send(*words)
            own = in_any_order(words[0], until_fence(peers[at]))
            seen.append((own, [sorted(until_fence(peer), key=repr) for peer in peers]))
        assert seen[0] == seen[1], words
        messages += sum(map(len, seen[0][1]))
    assert messages > 30


def invalidated(pushes):
    return {key for _, (_, (_, keys)) in pushes for _, key in keys or [("_", None)]}


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_keys_are_invalidated(ostia, redis_server, seed):
    rng = random.Random(seed)
    sides = [(each, [Peer(each, 3) for _ in range(CLIENTS)]) for each in (ostia, redis_server)]
    invalidations = 0
    for _ in range(600):
        at, words = rng.randrange(CLIENTS), expand(rng.choice(templates(TRACKING)), rng, NAMES)
        is_new, asking = rng.randrange(25) == 0, rng.choice([None] * 3 + NAMES["answer"])
        words, seen = ["FLUSHALL"] if rng.randrange(100) == 0 else words, []
        for server, peers in sides:
            # Redis remembers a client's keys through CLIENT TRACKING OFF, so this starts afresh.
            if is_new:
                peers[at].ask("QUIT")
                peers[at] = Peer(server, 3)
            asked = asking and peers[at].ask("CLIENT", "CACHING", asking)
            peers[at].send(*words)
            own = until_fence(peers[at])
            [reply] = [each for each in own if each[0] != ">"]
            # Of several prefixes that overlap, either may name another pair.
            if reply[0] == "-" and reply[1].startswith(b"ERR Prefix"):
                reply = ("-", b"overlap")
            # Redis broadcasts only after the commands that it has read together.
            pushes = [until_fence(peer) + until_fence(peer) for peer in peers]
            pushes[at] += [each for each in own if each[0] == ">"]
            seen.append((asked, normalised(words[0], reply), [*map(invalidated, pushes)]))
        assert seen[0] == seen[1], words
        invalidations += sum(map(len, seen[0][2]))
    assert invalidations > 30


def events(listener):
    return [(parts[2][1], parts[3][1]) for _, parts in until_fence(listener)]


def comparable(words, events, is_unchanged):
    """Leaves out the differences that docs/pubsub.md lists."""
    if words[0] in ("RENAME", "COPY"):
        events = [event for event in events if not event[0].endswith(b":new")]
    # It may make or lengthen a string, and then write nothing there.
    if words[0] == "BITFIELD" and "FAIL" in words:
        return []
    if is_unchanged and words[0] in ("LTRIM", "BITFIELD", "SETBIT"):
        return []
    return sorted(events) if words[0] in ("SMOVE", "MOVE", "RENAMENX", "MSETEX") else events


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "groups",
    [(STRINGS, KEYS), (COLLECTIONS, KEYS), (SETS, SORTED_SETS)],
    ids=["strings", "collections", "sets"],
)
def test_commands_have_the_same_key_events(ostia, redis_server, groups, seed):
    rng, count = random.Random(seed), 0
    sides = [(Peer(server, 2), Peer(server, 2)) for server in (ostia, redis_server)]
    for writer, listener in sides:
        writer.ask("CONFIG", "SET", "notify-keyspace-events", "EAn")
        listener.ask("PSUBSCRIBE", "*")
    vocabulary = VOCABULARY if SETS in groups else WORDS
    for _ in range(1000):
        words, seen = expand(rng.choice(templates(*groups)), rng, vocabulary), []
        for writer, listener in sides:
            before = writer.ask("DUMP", *words[1:2])
            writer.ask(*words)
            is_unchanged = writer.ask("DUMP", *words[1:2]) == before
            seen.append(comparable(words, events(listener), is_unchanged))
        assert seen[0] == seen[1], [word[:80] for word in words]
        count += len(seen[0])
    assert count > 100


def test_redis_py_answers_from_its_cache_until_memcached_writes(ostia):
    client = redis.Redis(programs.HOST, ostia.port, protocol=3, cache_config=CacheConfig())
    client.set("greeting", "hello")
    assert [client.get("greeting") for _ in range(5)] == [b"hello"] * 5
    assert client.info("commandstats")["cmdstat_get"]["calls"] == 1
    with ostia.connect() as text:
        text.sendall(b"set greeting 0 0 3\r\nbye\r\n")
        assert text.recv(100) == b"STORED\r\n"
    deadline = time.monotonic() + 20
    while client.get("greeting") != b"bye":
        assert time.monotonic() < deadline
