"""The tools that operators point at memcached: checkers, dumpers, monitors and a proxy."""

import json
import re
import subprocess
import time

import pymemcache
import pytest

import programs
from programs import run

VALUES = {f"user:{n}/%41": b"\r\n" + bytes([n % 256]) * n for n in range(500)}


def client_of(server):
    return pymemcache.Client(server.address, default_noreply=False)


@pytest.fixture
def filled(like_memcached):
    assert client_of(like_memcached).set_many(VALUES, expire=1000) == []
    return like_memcached


def test_memccapable_passes_all_54_checks(like_memcached):
    report = run("memccapable", "-h", like_memcached.host, "-p", like_memcached.port, "-t", 20)
    assert report.count("[pass]") == 54, report


def test_memcping_and_memcstat(filled):
    run("memcping", f"--servers={filled.address}")
    for protocol in [[], ["--binary"]]:
        assert "curr_items: 500\n" in run("memcstat", f"--servers={filled.address}", *protocol)


def test_memcexist_leaves_nothing_behind(like_memcached):
    client = client_of(like_memcached)
    client.set("present", b"x")
    command = ["memcexist", f"--servers={like_memcached.address}"]
    statuses = [subprocess.call([*command, key]) for key in ["present", "absent", "absent"]]
    assert statuses == [0, 1, 1]
    assert client.get_many(["present", "absent"]) == {"present": b"x"}


# memcached lists only the keys that have aged into its cold queue, so it is no reference here.
def test_memcdump_and_php_list_every_key(ostia):
    client_of(ostia).set_many(VALUES)
    assert sorted(run("memcdump", f"--servers={ostia.address}").split()) == sorted(VALUES)
    script = f"""
        $cache = new Memcached();
        $cache->addServer('{ostia.host}', {ostia.port});
        echo json_encode($cache->getAllKeys());
    """
    assert sorted(json.loads(run("php", "-r", script))) == sorted(VALUES)


def test_memcached_tool_shows_statistics(filled):
    assert re.search(r"curr_items +500\b", run("memcached-tool", filled.address, "stats"))
    assert re.search(r"maxbytes +67108864\b", run("memcached-tool", filled.address, "settings"))
    _heading, *classes = run("memcached-tool", filled.address, "display").splitlines()
    assert sum(int(row.split()[4]) for row in classes) == 500


def test_memcached_tool_shows_the_size_and_age_of_large_items(like_memcached):
    client_of(like_memcached).set_many({f"k{n}": bytes(4000) for n in range(50)})

    def rows_of_some_age():
        lines = run("memcached-tool", like_memcached.address, "display").splitlines()[1:]
        return [row for row in map(str.split, lines) if row[4] != "0" and row[2] != "0s"]

    [(_, size, _, _, count, *_)] = programs.wait_for(rows_of_some_age)
    assert 4 <= float(size.removesuffix("K")) <= 5 and count == "50"


def test_node_memcached_reads_the_version(ostia):
    script = """
        const client = new (require("memcached"))(process.argv[1]);
        client.version((error, [it]) => {
            console.log(it.major, it.minor, it.bugfix);
            client.end();
        });
    """
    assert run("node", "-e", script, ostia.address).split() == ["1", "6", "45"]


def test_memcached_tool_dump_restores_into_memcached(ostia, memcached):
    client_of(ostia).set_many(VALUES, expire=1000)
    dump = subprocess.check_output(["memcached-tool", ostia.address, "dump"], timeout=60)
    deadlines = {int(it) for it in re.findall(rb"^add \S+ 0 (\d+) ", dump, re.MULTILINE)}
    assert all(900 < deadline - time.time() <= 1001 for deadline in deadlines)
    with memcached.connect() as connection:
        connection.sendall(dump + b"quit\r\n")
        assert connection.makefile("rb").read() == b"STORED\r\n" * 500
    assert client_of(memcached).get_many(VALUES) == VALUES


def load(server):
    """Fills a server past its limit with values of many sizes, and uses each kind of command."""
    client = client_of(server)
    for n in range(3000):
        client.set(f"k{n}", bytes(2 ** (n % 19)), noreply=True)
    client.set("n", b"1")
    assert client.incr("n", 2) == 3 and client.decr("n", 1) == 2 and client.touch("n", 100)
    token = client.gets("n")[1]
    assert client.cas("n", b"5", token) and not client.cas("n", b"6", token) and client.delete("n")


def test_every_class_has_the_counts_that_the_exporter_insists_on(like_memcached):
    load(like_memcached)
    slabs = {name.decode(): it for name, it in client_of(like_memcached).stats("slabs").items()}
    classes = {name.split(":")[0] for name in slabs if ":" in name}
    once = [f"{it}_hits" for it in ["get", "delete", "incr", "decr", "touch", "cas"]]
    once.append("cas_badval")
    totals = {name: sum(slabs[f"{it}:{name}"] for it in classes) for name in ["cmd_set", *once]}
    assert len(classes) > 10 and totals.pop("cmd_set") > 2000
    assert totals == dict.fromkeys(once, 1)


def test_the_fields_that_the_prometheus_exporter_reads_are_numbers(filled):
    fields = """
        uptime time cmd_set cmd_flush cas_badval get_hits get_misses delete_hits delete_misses
        incr_hits incr_misses decr_hits decr_misses cas_hits cas_misses touch_hits touch_misses
        bytes limit_maxbytes curr_items total_items evictions reclaimed store_too_large
        store_no_memory curr_connections total_connections rejected_connections
        listen_disabled_num accepting_conns conn_yields bytes_read bytes_written
    """
    client = client_of(filled)
    stats = client.stats()
    assert [name for name in fields.split() if type(stats.get(name.encode())) is not int] == []
    assert client.stats("slabs")[b"total_malloced"] >= stats[b"bytes"] > 0
    assert client.stats("settings")[b"maxconns"] == stats[b"max_connections"]
    assert re.search(rb"STAT rusage_user \d+\.\d{6}\r\n", client.raw_command("stats", "END\r\n"))


def test_twemproxy_pipelines_clients_onto_one_connection(like_memcached, start, tmp_path):
    def nutcracker(port):
        (tmp_path / "pool.yml").write_text(
            f"pool:\n  listen: {programs.HOST}:{port}\n  servers:\n  - {like_memcached.address}:1\n"
        )
        statistics = ["-a", programs.HOST, "-s", programs.free_port()]
        return ["nutcracker", "-c", tmp_path / "pool.yml", *statistics]

    proxy = start(programs.serving(nutcracker))
    writer, reader = client_of(proxy), client_of(proxy)
    assert writer.set_many(VALUES) == []
    assert reader.get_many([*VALUES, "absent"]) == VALUES
