"""Redis Cluster's own clients and tools, over three nodes."""

import os
import socket
from contextlib import ExitStack

import pytest
import redis
from redis.cluster import RedisCluster

import programs
from programs import CLIENTS, HOST, run

KEYS = [f"key:{number}" for number in range(300)]


@pytest.fixture
def nodes(start):
    # The probes stay open together, so that their ports differ.
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(3)]
        ports = [probe.getsockname()[1] for probe in probes]
    flags = ["-t", 2, "--cluster-nodes", ",".join(f"{HOST}:{port}" for port in ports)]

    def command(port):
        return [os.environ["OSTIA_BIN"], "-p", port, *flags]

    return [start(programs.serving(command, port)) for port in ports]


def sizes(nodes):
    return [redis.Redis(HOST, node.port).dbsize() for node in nodes]


@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_py(nodes, protocol):
    with RedisCluster(HOST, nodes[0].port, protocol=protocol, decode_responses=True) as client:
        assert len(client.get_primaries()) == 3
        assert all(client.set(key, key) for key in KEYS)
        assert sum(sizes(nodes)) == len(KEYS) and min(sizes(nodes)) > 50
        assert client.mget_nonatomic(KEYS) == KEYS
        assert sorted(client.scan_iter()) == sorted(KEYS)
        with client.pipeline() as pipeline:
            for key in KEYS:
                pipeline.get(key)
            assert pipeline.execute() == KEYS
        with client.pipeline(transaction=True) as transaction:
            assert transaction.incr("{a}1").incr("{a}2").execute() == [1, 1]
        count = client.register_script("return redis.call('incrby', KEYS[1], ARGV[1])")
        assert [count([key], [2]) for key in "lmn"] == [2, 2, 2]
        client.zadd("{z}1", {"a": 1})
        assert client.zunionstore("{z}2", ["{z}1"]) == 1
        assert all(client.cluster_keyslot(key) == client.keyslot(key) for key in KEYS[:9])
        assert client.cluster_get_keys_in_slot(client.keyslot("key:1"), 9) == ["key:1"]
        assert client.cluster_info()["cluster_state"] == "ok"
        assert len(client.cluster_nodes()) == len(client.cluster_shards()) == 3
        assert client.flushall() and sizes(nodes) == [0, 0, 0]


@pytest.mark.parametrize("library", ["ioredis", "node-redis"])
def test_node_clients(nodes, library):
    assert run("node", CLIENTS / "cluster.js", library, nodes[1].port) == "done\n"
    assert min(sizes(nodes)) > 50


@pytest.mark.parametrize("cli", ["valkey-cli", "redis-cli"])
def test_the_command_line_follows_redirections_and_finds_the_cluster_sound(nodes, cli):
    commands = "".join(f"SET {key} 1\n" for key in KEYS).encode()
    run(cli, "-c", "-h", HOST, "-p", nodes[0].port, stdin=commands)
    report = run(cli, "--cluster", "check", nodes[2].address)
    assert "[OK] 300 keys in 3" in report
    assert "[OK] All nodes agree about slots configuration." in report
    assert "[OK] All 16384 slots covered." in report


def test_the_command_line_imports_a_lone_redis(nodes, redis_server):
    redis.Redis(HOST, redis_server.port).mset(dict.fromkeys(KEYS, 1))
    run(
        "redis-cli", "--cluster", "import", nodes[0].address, "--cluster-from", redis_server.address
    )
    assert sum(sizes(nodes)) == len(KEYS)
