"""Frameworks that Debian, PyPI and npm do not carry, so they are not run.

Each test sends the kinds of commands and scripts that the framework's source sends. Its mark is a
row of docs/frameworks.md.
"""

import re
import struct
from functools import partial

import pytest

import programs
from test_redis_differential import Peer

framework = partial(pytest.mark.framework, run=False)


def plain(reply):
    marker, contents = reply
    if isinstance(contents, list):
        return [plain(element) for element in contents]
    if marker == "_" or (marker in "$*" and contents == b"-1"):
        return None
    return int(contents) if marker == ":" else contents.decode("latin-1")


class Client(Peer):
    def __init__(self, server, protocol=2):
        super().__init__(server, protocol)

    def __call__(self, line, *words):
        """The reply to a command that must succeed."""
        reply = self.ask(*line.split(), *words)
        assert reply[0] != "-", (line, reply)
        return plain(reply)

    def refusal(self, line):
        marker, text = self.ask(*line.split())
        assert marker == "-", (line, text)
        return text.decode()

    def transaction(self, *lines):
        assert [self(line) for line in ["MULTI", *lines]] == ["OK"] + ["QUEUED"] * len(lines)
        return self("EXEC")

    def message(self):
        return plain(self.read())

    def members(self, key):
        """Scans a sorted set. The caller may change it meanwhile."""
        cursor = None
        while cursor != "0":
            cursor, page = self("ZSCAN", key, cursor or 0)
            yield from page[::2]


@pytest.fixture
def client(like_valkey):
    return Client(like_valkey)


@pytest.fixture
def other(like_valkey):
    return Client(like_valkey)


@framework("rueidis, valkey-go", "connecting, and client-side caching with `OPTIN`")
def test_rueidis(like_valkey, other):
    client = Client(like_valkey, 3)
    for line in ["TRACKING ON OPTIN", "SETINFO LIB-NAME rueidis", "SETINFO LIB-VER 1.0.76"]:
        assert client(f"CLIENT {line}") == "OK"
    # This word in the error is what makes it fall back to a single server.
    assert "CLUSTER" in client.refusal("CLUSTER SHARDS").upper()
    other("MSET cached old uncached old")
    assert client("GET uncached") == "old" and client("CLIENT CACHING YES") == "OK"
    assert client.transaction("PTTL cached", "GET cached") == [-1, "old"]
    other("MSET uncached new cached new")
    assert client.read() == (">", [("$", b"invalidate"), ("*", [("$", b"cached")])])
    assert client("PING") == "PONG"


@framework("Spring Session 4", "the indexed repository, with its events")
def test_spring_session(client, other):
    assert client("CONFIG GET notify-keyspace-events") == ["notify-keyspace-events", ""]
    client("CONFIG SET notify-keyspace-events Egx")
    other("SUBSCRIBE __keyevent@0__:del __keyevent@0__:expired")
    other.message()
    other("PSUBSCRIBE event:0:created:*")
    for session, lifetime_ms in [("leaves", 600_000), ("idles", 50)]:
        client(f"HMSET sessions:{session} creationTime 1")
        client(f"SADD index:ann {session}")
        assert client(f"PUBLISH event:0:created:{session} delta") == 1
        assert other.message()[2:] == [f"event:0:created:{session}", "delta"]
        assert client("APPEND expires:first", "") == 0
        client(f"RENAME expires:first expires:{session}")
        client(f"PEXPIRE expires:{session} {lifetime_ms}")
    assert other.message() == ["message", "__keyevent@0__:expired", "expires:idles"]
    client("DEL expires:leaves")
    assert other.message() == ["message", "__keyevent@0__:del", "expires:leaves"]
    assert client("SREM index:ann idles") == 1 and client("SMEMBERS index:ann") == ["leaves"]


@framework("Redisson 4", "locks, and maps whose entries expire")
def test_redisson(client, other):
    # It tries these as it connects, and before its first lock. It can do without WAITAOF if the
    # error starts as that of an unknown command.
    assert client("PUBSUB NUMPAT") == 0 and client("PUBSUB SHARDNUMSUB 0") == ["0", 0]
    assert client("WAIT 0 0") == 0
    marker, reply = client.ask("WAITAOF", 0, 0, 0)
    assert marker == "*" or re.match(b"ERR unknown command.*WAITAOF", reply)
    assert "connected_slaves:0" in client("INFO all")

    other("SSUBSCRIBE channel:{lock}")
    client.transaction("HINCRBY lock thread 1", "PEXPIRE lock 30000")
    unlock = "redis.call('del', KEYS[1]) return redis.call(ARGV[1], KEYS[2], 0)"
    assert client("EVAL", unlock, 2, "lock", "channel:{lock}", "SPUBLISH") == 1
    assert other.message() == ["smessage", "channel:{lock}", "0"]

    put = """redis.call('hset', KEYS[1], ARGV[1], struct.pack('dLc0', 60, #ARGV[2], ARGV[2]))
             return redis.call('zadd', KEYS[2], 1800000000000, ARGV[1])"""
    assert client("EVAL", put, 2, "map", "timeouts", "k", "value") == 1
    assert client("HGET map k").encode("latin-1") == struct.pack("<dQ", 60, 5) + b"value"
    draw = """local entry = redis.call('hrandfield', KEYS[1], 1, 'withvalues')
              local idle, value = struct.unpack('dLc0', entry[2])
              return {idle, value, redis.call('zscore', KEYS[2], entry[1])}"""
    assert client("EVAL", draw, 2, "map", "timeouts") == [60, "value", "1800000000000"]


@framework("ASP.NET Core", "the output cache and its tags")
def test_asp_net_output_cache(client):
    assert client("CONFIG GET databases") == ["databases", "16"]
    assert "role:master" in client("INFO replication")
    assert "mode:standalone" in client("INFO server")
    assert all(client.refusal(line) for line in ["SENTINEL MASTERS", "CLUSTER NODES"])
    for number in reversed(range(1000)):
        client(f"SETEX value:{number} 600 page")
        client(f"ZADD tags GT {number} news")
        client(f"ZADD tag:news {number} {number}")
    assert client("ZSCAN tags 0") == ["0", ["news", "999"]]
    assert client("ZREMRANGEBYSCORE tag:news 0 9") == 10
    for number in client.members("tag:news"):
        client(f"UNLINK value:{number}")
        client(f"ZREM tag:news {number}")
    assert sorted(client("KEYS *")) == ["tags", *(f"value:{number}" for number in range(10))]


@framework("Laravel 12", "cache tags")
def test_laravel_12_tags(client):
    for number in range(300):
        client(f"SETEX app-cache:{number} 600 value")
        client(f"ZADD tag NX {-1 if number % 2 else 1800000000} {number}")
    client("ZADD tag 5 stale")
    assert client("ZREMRANGEBYSCORE tag 0 1000") == 1
    # The tag's own key is not among the declared ones.
    flush = """local pattern = table.remove(ARGV, 1)
               for _, key in ipairs(KEYS) do
                   redis.call('del', key)
                   redis.call('zrem', ARGV[1], (key:gsub(pattern, '')))
               end"""
    keys = [f"app-cache:{number}" for number in client.members("tag")]
    client("EVAL", flush, len(keys), *keys, "app%-cache:", "tag")
    assert client("DBSIZE") == 0


@framework("Magento 2", "the tags of `Cm_Cache_Backend_Redis`")
def test_magento(client):
    assert client("CONFIG GET maxmemory")[1].isdigit()
    for page, tags in [("home", "a,b"), ("cart", "b"), ("help", "c")]:
        tagging = [f"SADD tag:{tag} {page}" for tag in tags.split(",")]
        client.transaction(f"HMSET entry:{page} d html t {tags}", f"SADD ids {page}", *tagging)
    assert client("SINTER tag:a tag:b") == ["home"] and client("SDIFF ids tag:b") == ["help"]
    clean = """local ids = redis.call('sunion', unpack(ARGV))
               for _, id in ipairs(ids) do redis.call('unlink', 'entry:' .. id) end
               redis.call('srem', 'ids', unpack(ids))
               return redis.call('unlink', unpack(ARGV))"""
    assert client("EVALSHA", client("SCRIPT LOAD", clean), 0, "tag:a", "tag:b") == 2
    assert sorted(client("KEYS *")) == ["entry:help", "ids", "tag:c"]


@framework("Drupal's Redis module", "flood control, and the reliable queue")
def test_drupal(client, other):
    for ends in (1000, 2000, 3000):
        client(f"ZADD flood {ends} {ends}.5")
    assert client("EXPIRE flood 1800003600") == 1 and client("ZCOUNT flood 2000 inf") == 2
    other.socket.sendall(b"BRPOPLPUSH available claimed 60\r\n")
    programs.wait_for(lambda: "blocked_clients:1" in client("INFO clients"))
    adding = ["HSETNX items 1 job", "LLEN available", "LPUSH available 1"]
    assert client.transaction(*adding) == [1, 0, 1] and other.message() == "1"
    assert other.transaction("LREM claimed -1 1", "HDEL items 1") == [1, 1]
