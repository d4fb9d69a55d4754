"""Three nodes behind twemproxy, set up by the files in examples/twemproxy."""

import re
import threading
from pathlib import Path

import pytest
import redis
from pymemcache.client.base import Client
from pymemcache.client.hash import HashClient
from pymemcache.exceptions import MemcacheError

import programs

EXAMPLES = Path(__file__).parents[2] / "examples/twemproxy"
KEYS = [f"user:{number}" for number in range(300)]


@pytest.fixture
def nodes(start):
    return [start(programs.ostia()) for _ in range(3)]


@pytest.fixture
def proxy(start, nodes, tmp_path):
    def command(mode, port):
        text = (EXAMPLES / f"{mode}.yml").read_text()
        text = re.sub(r"listen: \S+", f"listen: {programs.HOST}:{port}", text)
        addresses = (node.address for node in nodes)
        text = re.sub(r"127.0.0.1:1121\d(?=:1)", lambda _: next(addresses), text)
        # The example's timeout suits a machine that is not also running a test suite.
        text = re.sub(r"timeout: \d+", "timeout: 10000", text)
        (tmp_path / "proxy.yml").write_text(text)
        files = ["-c", tmp_path / "proxy.yml", "-o", tmp_path / "log", "-p", tmp_path / "pid"]
        return ["nutcracker", *files, "-a", programs.HOST, "-s", programs.free_port()]

    return lambda mode: start(programs.serving(lambda port: command(mode, port)))


def connect(mode, server):
    if mode == "memcached":
        return Client((server.host, server.port), default_noreply=False, timeout=20)
    # twemproxy hangs up on HELLO and CLIENT.
    return redis.Redis(server.host, server.port, protocol=2, driver_info=None, retry=None)


def keys_of(node):
    return set(connect("memcached", node).get_many(KEYS))


def kill(node):
    node.process.kill()
    node.process.wait()
    node.process.returncode = 0  # This death is intended.


@pytest.mark.parametrize("mode", ["memcached", "redis"])
def test_strings_spread_over_the_nodes(proxy, nodes, mode):
    client = connect(mode, proxy(mode))
    for key in KEYS:
        assert client.set(key, key)
    values = client.mget(KEYS) if mode == "redis" else map(client.get_many(KEYS).get, KEYS)
    assert list(values) == [key.encode() for key in KEYS]
    assert client.set("visits", 41) and client.incr("visits", 1) == 42
    shares = [len(keys_of(node)) for node in nodes]
    assert sum(shares) == len(KEYS) and min(shares) > 50


def test_lists_and_hashes_pass_through_redis_mode(proxy):
    client = connect("redis", proxy("redis"))
    for key in KEYS[:30]:
        assert client.rpush(f"list:{key}", "a", key, "c") == 3
        assert client.lpop(f"list:{key}") == b"a"
        assert client.lrange(f"list:{key}", 0, -1) == [key.encode(), b"c"]
        assert client.hset(f"hash:{key}", "name", key) == 1
        assert client.hincrby(f"hash:{key}", "visits", 2) == 2
        assert client.hgetall(f"hash:{key}") == {b"name": key.encode(), b"visits": b"2"}


@pytest.mark.parametrize("mode", ["memcached", "redis"])
def test_a_node_dying_under_load_costs_only_its_own_keys(proxy, nodes, mode):
    client = connect(mode, proxy(mode))
    for key in KEYS:
        assert client.set(key, f"{key}/0")
    doomed = keys_of(nodes[0])
    killer = threading.Thread(target=kill, args=[nodes[0]])
    failed = set()
    for lap in range(1, 7):
        if lap == 3:
            killer.start()
        if lap == 6:
            killer.join()
        for key in KEYS:
            try:
                assert client.get(key) == f"{key}/{lap - 1}".encode()
                assert client.set(key, f"{key}/{lap}")
            except (MemcacheError, redis.RedisError):
                failed.add(key)
    assert failed == doomed


def test_a_clients_own_hashing_spreads_keys(nodes):
    client = HashClient([(node.host, node.port) for node in nodes], default_noreply=False)
    assert client.set_many({key: key for key in KEYS}) == []
    assert client.get_many(KEYS) == {key: key.encode() for key in KEYS}
    shares = [len(keys_of(node)) for node in nodes]
    assert sum(shares) == len(KEYS) and min(shares) > 50
