"""What an operator points at a Redis: its command-line clients' reports, and its exporter."""

import os
import pty
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import redis

import programs

CLIS = ["redis-cli", "valkey-cli"]
SLOW_SCRIPT = "local start = os.clock() repeat until os.clock() > start + 0.03"


def connect(server, **options):
    return redis.Redis(server.host, server.port, socket_timeout=30, **options)


@pytest.fixture(params=["ostia", "redis"])
def loaded(request, start):
    """ostia, then Redis itself, with a key of each type that is the largest."""
    peer = programs.redis("--maxmemory-policy", "allkeys-lfu")
    server = start(programs.ostia() if request.param == "ostia" else peer)
    with connect(server) as client:
        client.mset({f"key:{number}": "v" for number in range(500)})
        client.set("big", "x" * 5000)
        client.rpush("list", *range(300))
        client.hset("hash", mapping={"a": 1, "b": 2})
    return server


@pytest.mark.parametrize("cli", CLIS)
def test_the_largest_keys_are_found(loaded, cli):
    report = programs.run(cli, "-p", loaded.port, "--bigkeys")
    for found in ['"big" has 5000 bytes', '"list" has 300 items', '"hash" has 2 fields']:
        assert re.search(found.replace('"', """['"]+"""), report), report
    report = programs.run(cli, "-p", loaded.port, "--memkeys")
    assert "Sampled 503 keys" in report
    assert 5000 <= int(re.search(r"""string found ['"]+big['"]+ has (\d+)""", report)[1]) < 6500


@pytest.mark.parametrize("cli", CLIS)
def test_the_hottest_key_is_found(loaded, cli):
    programs.run("valkey-benchmark", "-p", loaded.port, "-n", 50_000, "-P", 50, "GET", "key:123")
    report = programs.run(cli, "-p", loaded.port, "--hotkeys")
    assert "key:123" in re.search(r"hot key found with counter: \d+\s+keyname: (.*)", report)[1]


@pytest.mark.parametrize("cli", CLIS)
def test_latency_is_measured(loaded, cli):
    least, most, mean, samples = programs.run(cli, "-p", loaded.port, "--latency").split()
    assert float(least) <= float(mean) <= float(most) and int(samples) >= 1


@pytest.mark.parametrize("cli", CLIS)
def test_stat_shows_keys_clients_and_requests(loaded, cli):
    # It never ends, and holds its lines back unless it has a terminal.
    ours, theirs = pty.openpty()
    command = [cli, "-p", str(loaded.port), "--stat", "-i", "0.05"]
    with subprocess.Popen(command, stdout=theirs) as process, open(ours) as screen:
        os.close(theirs)
        try:
            rows = [screen.readline().split() for _ in range(4)]
        finally:
            process.kill()
    keys, memory, clients, blocked, _, new_requests, *_ = rows[-1]
    assert (keys, blocked, new_requests) == ("503", "0", "(+1)")
    assert re.fullmatch(r"[\d.]+[KM]", memory) and int(clients) >= 1


def scrape_under_load(start, server, log):
    """The exporter's page. The server has had a slow request and an error."""
    client = connect(server)
    client.config_set("latency-monitor-threshold", 10)
    programs.run("valkey-benchmark", "-p", server.port, "-t", "set,get,lpush,hset", "-n", 5000)
    client.eval(SLOW_SCRIPT, 0)
    with pytest.raises(redis.ResponseError):
        client.incr("mylist")
    options = ["-export-client-list", "-include-config-metrics", "-check-keys", "mylist,myhash"]
    command = ["sh", "-c", 'exec "$@" 2>"$0"', log, "prometheus-redis-exporter", *options]
    command += ["-redis.addr", server.address, "-web.listen-address"]
    exporter = start(programs.serving(lambda port: [*command, f"{programs.HOST}:{port}"]))
    with build_opener(ProxyHandler({})).open(f"http://{exporter.address}/metrics") as reply:
        return reply.read().decode()


def test_the_exporter_reads_a_loaded_server_and_logs_no_error(start, tmp_path):
    """Run it with -s to see how many metric families each server gives."""
    servers = {
        "ostia": programs.ostia(),
        "Redis": programs.redis(),
        "Valkey": programs.redis(program="valkey-server"),
    }
    for name, server in servers.items():
        page = scrape_under_load(start, start(server), tmp_path / name)
        pairs = (line.rsplit(" ", 1) for line in page.splitlines() if line.startswith("redis_"))
        found = {series: float(value) for series, value in pairs}
        print(f"{name}: {page.count('# TYPE redis_')} metric families")
        assert found["redis_up"] == 1 and found['redis_exporter_last_scrape_error{err=""}'] == 0
        assert found['redis_errors_total{err="WRONGTYPE"}'] == 1
        assert found['redis_commands_total{cmd="lpush"}'] == 5000
        assert found['redis_key_size{db="db0",key="mylist"}'] == 5000
        assert found["redis_slowlog_length"] >= 1
        assert found['redis_latency_spike_duration_seconds{event_name="command"}'] >= 0.01
        assert any(series.startswith("redis_connected_clients_details") for series in found)
        if name == "ostia":
            assert set(re.findall(r"level=(\w+)", (tmp_path / name).read_text())) == {"info"}


@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_py_reads_settings_and_the_slow_log(like_redis, protocol):
    client = connect(like_redis, protocol=protocol, client_name="web")
    assert client.config_set("maxmemory", "100mb", "slowlog-max-len", 5)
    expected = {"maxmemory": str(100 << 20), "slowlog-max-len": "5"}
    assert client.config_get(*expected) == expected
    client.eval(SLOW_SCRIPT, 0)
    entry = next(entry for entry in client.slowlog_get() if entry["command"].startswith(b"EVAL"))
    assert entry["duration"] >= 25_000 and entry["client_name"] == b"web"
    assert entry["client_address"].decode() == client.client_info()["addr"]
    assert client.slowlog_reset()


def test_redis_py_steers_other_clients(like_redis):
    operator, other = connect(like_redis), connect(like_redis, single_connection_client=True)
    number = other.client_id()
    # Release 4.3 raises unless each of these is there and is a number.
    numbers = "id age idle db sub psub multi qbuf qbuf-free obl argv-mem oll omem tot-mem"
    assert all(isinstance(other.client_info()[name], int) for name in numbers.split())

    def await_blocked():
        programs.wait_for(lambda: operator.info()["blocked_clients"] == 1)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(other.wait, 1, 0)
        await_blocked()
        assert operator.client_unblock(number) and waiting.result() == 0
        assert operator.client_pause(60_000, all=False)
        writing = pool.submit(other.set, "k", "v")
        await_blocked()
        assert operator.get("k") is None
        assert operator.client_unpause() and writing.result()
    assert operator.client_kill_filter(_id=number) == 1
    assert str(number) not in [client["id"] for client in operator.client_list()]


def command_docs(server):
    """Commands and subcommands, by their names as the docs write them."""
    connection = connect(server, protocol=3, decode_responses=True).connection_pool.get_connection()
    connection.send_command("COMMAND", "DOCS")
    docs = connection.read_response()
    for command in list(docs.values()):
        docs |= command.get("subcommands", {})
    return {name.upper().replace("|", " "): command for name, command in docs.items()}


def test_the_docs_list_what_we_lack_of_the_version_that_we_claim(ostia, redis_server):
    def version(text):
        return [int(part) for part in text.split(".")[:2]]

    ours, claimed = command_docs(ostia), version(connect(ostia).info()["redis_version"])
    groups = {command["group"] for command in ours.values()}
    missing = {
        name if command["group"] in groups else f"@{command['group']}"
        for name, command in command_docs(redis_server).items()
        if name not in ours
        and version(command["since"]) <= claimed
        and "syscmd" not in command.get("doc_flags", [])
        and (" " not in name or name.split()[0] in ours)
    }
    page = (Path(__file__).parents[2] / "docs/redis.md").read_text()
    table = page.split("## What is missing")[1].split("\n## ")[0]
    rows = "\n".join(line for line in table.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(.+?)`", rows)) == missing


def test_each_command_that_is_out_of_scope_says_so(ostia, redis_server):
    groups = {"stream": "streams", "geo": "geospatial indexes", "hyperloglog": "HyperLogLog"}
    groups |= {"module": "modules", "hash": "the expiry of hash fields", "scripting": "functions"}
    parts = {name: groups.get(docs["group"]) for name, docs in command_docs(redis_server).items()}
    parts |= {"ACL": "ACLs", "MODULE": "modules", "JSON.SET": "modules", "FT._LIST": "modules"}
    ours, client = command_docs(ostia), connect(ostia)
    refused = [name for name in parts if parts[name] and name not in ours and " " not in name]
    assert len(refused) > 60
    for name in refused:
        error = f"^unknown command '{name}', as ostia does not support {parts[name]}$"
        with pytest.raises(redis.ResponseError, match=error):
            client.execute_command(name, "word")
    assert client.ping()
