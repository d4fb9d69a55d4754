"""Prometheus's tools read the server, and `ostia top` runs in a real terminal."""

import json
import os
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import redis

import programs

EXAMPLES = Path(__file__).parents[2] / "examples" / "monitoring"


def fetch(port, path="/metrics"):
    with build_opener(ProxyHandler({})).open(f"http://{programs.HOST}:{port}{path}") as reply:
        return reply.read().decode()


def series(page):
    pairs = (line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


def do_known_work(server):
    client = redis.Redis(server.host, server.port)
    assert client.set("a", 1) and client.set("b", 2, ex=1000)
    assert [client.get(key) for key in "aaabz"] == [b"1", b"1", b"1", b"2", None]
    return client


def cause_trouble(client):
    """Leaves a prefix, errors, an unsupported command and a slow request."""
    client.set("user:1:name", "v")
    for command in ["LLEN user:1:name", "XADD events * a 1"]:
        with pytest.raises(redis.ResponseError):
            client.execute_command(*command.split())
    client.config_set("slowlog-log-slower-than", 1000)
    client.eval("for _ = 1, 5e6 do end", 1, "user:2:name")


def test_promtool_accepts_the_metrics(start, tmp_path):
    port = programs.free_port()
    client = do_known_work(start(programs.ostia("--metrics", port, "-e", tmp_path / "cache")))
    assert programs.wait_for(lambda: client.info().get("hit_ratio_recent")) == 0.8
    page = fetch(port)
    assert series(page)['ostia_hits_total{operation="get"}'] == client.info()["keyspace_hits"] == 4
    assert series(page)['ostia_hit_ratio{memory="1"}'] == 0.8
    assert fetch(port, "/health") == "ready\n"
    cause_trouble(client)
    programs.wait_for(lambda: 'prefix="user:*:name"' in fetch(port))
    programs.run("promtool", "check", "metrics", stdin=fetch(port).encode())


def test_the_alerts_fire_when_they_should():
    programs.run("promtool", "check", "rules", "--lint-fatal", EXAMPLES / "alerts.yml")
    programs.run("promtool", "test", "rules", Path(__file__).parent / "alerts_test.yml")


def test_every_panel_of_the_dashboard_gets_data_from_a_real_prometheus(start, tmp_path):
    port = programs.free_port()
    client = do_known_work(start(programs.ostia("--metrics", port, "-e", tmp_path / "cache")))
    cause_trouble(client)
    job = {"job_name": "ostia", "static_configs": [{"targets": [f"{programs.HOST}:{port}"]}]}
    config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    files = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    command = ["prometheus", *files, "--web.listen-address"]
    prometheus = start(programs.serving(lambda port: [*command, f"{programs.HOST}:{port}"]))

    def has_data(expression):
        client.get("user:1:name")
        query = expression.replace("$instance", ".*").replace("$__rate_interval", "1m")
        try:
            reply = fetch(prometheus.port, f"/api/v1/query?{urlencode({'query': query})}")
        except HTTPError as error:
            assert error.code == 503, f"{query}: {error.read()}"
            return False
        return any(row["value"][1] != "NaN" for row in json.loads(reply)["data"]["result"])

    panels = json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    assert len(expressions) > 20
    for expression in expressions:
        programs.wait_for(partial(has_data, expression))


def test_the_redis_exporter_reports_the_server_up_with_its_counts(start, ostia):
    do_known_work(ostia)
    command = ["prometheus-redis-exporter", "-redis.addr", ostia.address, "-web.listen-address"]
    exporter = start(programs.serving(lambda port: [*command, f"{programs.HOST}:{port}"]))
    found = series(fetch(exporter.port))
    expected = {
        "redis_up": 1,
        "redis_keyspace_hits_total": 4,
        "redis_keyspace_misses_total": 1,
        'redis_db_keys{db="db0"}': 2,
        'redis_db_keys_expiring{db="db0"}': 1,
        'redis_commands_total{cmd="get"}': 5,
        "redis_memory_max_bytes": 64 << 20,
    }
    assert {name: found.get(name) for name in expected} == expected


@contextmanager
def terminal(directory, *command):
    """Runs a command at 80x24, in a tmux server of its own. Yields a way to drive that."""

    def tmux(*arguments):
        return programs.run("tmux", "-u", "-f", os.devnull, "-S", directory / "tmux", *arguments)

    script = '"$@"; echo "ended with $?"; read -r _'
    tmux("new-session", "-d", "-x", 80, "-y", 24, "sh", "-c", script, "sh", *command)
    try:
        yield tmux
    finally:
        tmux("kill-server")


def wait_for_screen(tmux, *texts):
    programs.wait_for(lambda: all(text in tmux("capture-pane", "-p") for text in texts))


def test_top_shows_keys_escaped_and_outlives_the_server(ostia, tmp_path):
    do_known_work(ostia).set("\x1b[2Jé\r\n", "v")
    with terminal(tmp_path, os.environ["OSTIA_BIN"], "top", ostia.address) as tmux:
        wait_for_screen(tmux, "3 items", "%1B[2J%C3%A9%0D%0A", "80.0%", "#1")
        ostia.process.terminate()
        wait_for_screen(tmux, "retrying", "3 items")
        tmux("send-keys", "q")
        wait_for_screen(tmux, "ended with 0")


def test_top_shows_prefixes_errors_and_slow_requests_and_explains_them(ostia, tmp_path):
    cause_trouble(redis.Redis(ostia.host, ostia.port))
    with terminal(tmp_path, os.environ["OSTIA_BIN"], "top", ostia.address) as tmux:
        wait_for_screen(tmux, "1 item ")
        tmux("send-keys", "2")
        wait_for_screen(tmux, "user:*:name", "100.0%")
        tmux("send-keys", "3")
        wait_for_screen(tmux, "resp WRONGTYPE", "resp xadd", "eval", "user:2:name", "≤", "of 1.0ms")
        tmux("send-keys", "?")
        wait_for_screen(tmux, "What the figures mean", "locks:")


def test_top_adds_no_errors_to_a_server_that_hides_its_keys(start, tmp_path):
    port = programs.free_port()
    server = start(programs.ostia("-X", "--metrics", port))
    with terminal(tmp_path, os.environ["OSTIA_BIN"], "top", server.address) as tmux:
        wait_for_screen(tmux, "hides its keys", "#1")
    assert not [name for name in series(fetch(port)) if name.startswith("ostia_errors_total")]


def test_top_gets_through_tls_and_a_login(secure_ostia, secrets, tmp_path):
    certificate, key = secrets / "cert.pem", secrets / "key.pem"
    tls = ["--tls-ca", certificate, "--tls-cert", certificate, "--tls-key", key]
    top = [os.environ["OSTIA_BIN"], "top", secure_ostia.address]
    with terminal(tmp_path, "env", "OSTIA_PASSWORD=sésame", *top, "-u", "app", *tls) as tmux:
        wait_for_screen(tmux, "0 items", "1 connection ")
    failures = {
        "give --tls-ca": top,
        "wants a login": [*top, *tls],
        "password is wrong": ["env", "OSTIA_PASSWORD=no", *top, *tls],
    }
    for advice, command in failures.items():
        done = subprocess.run(command, capture_output=True, text=True, timeout=20)
        assert done.returncode == 1 and advice in done.stderr, done.stderr


def test_top_sends_no_password_to_a_server_that_would_store_it(ostia, tmp_path):
    top = ["env", "OSTIA_PASSWORD=secret", os.environ["OSTIA_BIN"], "top", ostia.address]
    with terminal(tmp_path, *top) as tmux:
        wait_for_screen(tmux, "0 items")
    assert redis.Redis(ostia.host, ostia.port).dbsize() == 0
