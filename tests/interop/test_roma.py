"""Ruby reads what ostia writes for ROMA's Ruby client: routing tables, Marshal and list text."""

import json

import programs


def keys_by_node(server) -> dict[str, int]:
    script = programs.CLIENTS / "roma.rb"
    return json.loads(programs.run("ruby", script, server.host, server.port))


def test_a_lone_server_takes_every_key(ostia):
    assert keys_by_node(ostia) == {f"{ostia.host}_{ostia.port}": 300}


def test_keys_spread_over_the_published_nodes(start):
    nodes = [start(programs.ostia()) for _ in range(3)]
    seed = start(programs.ostia("--nodes", ",".join(node.address for node in nodes)))
    counts = keys_by_node(seed)
    assert set(counts) == {f"{node.host}_{node.port}" for node in nodes}
    assert min(counts.values()) > 50
