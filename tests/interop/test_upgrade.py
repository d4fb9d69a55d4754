"""Upgrade in place under load, as a user who is not root, and as the unit asks for it.

OSTIA_UPGRADES         how many upgrades to make under load (default: 3)
OSTIA_UPGRADE_ITEMS    how many items the server holds (default: 20,000)
OSTIA_UPGRADE_GAP_MS   the longest gap that passes (default: any, as the machine may be busy)
"""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import programs

ROOT = Path(__file__).resolve().parents[2]
UPGRADES = int(os.environ.get("OSTIA_UPGRADES", 3))
ITEMS = int(os.environ.get("OSTIA_UPGRADE_ITEMS", 20_000))
GAP_MS = float(os.environ.get("OSTIA_UPGRADE_GAP_MS", "inf"))
UPGRADE_SECONDS = 60
LOAD_SECONDS = UPGRADE_SECONDS * (UPGRADES + 1)


@pytest.fixture
def program():
    """A copy of the server that any user can run."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        path = Path(directory, "ostia")
        install(path)
        yield path


def install(path):
    """Replaces the file as a package manager does."""
    shutil.copy(os.environ["OSTIA_BIN"], path.with_suffix(".new"))
    path.with_suffix(".new").rename(path)


def connect(server, **options):
    """A client with one connection, which does not hide a break of it."""
    retry = Retry(NoBackoff(), 0)
    fixed = {"single_connection_client": True, "socket_timeout": 60, "retry": retry}
    return redis.Redis(server.host, server.port, **fixed, **options)


@contextmanager
def serving(program, *arguments, **options):
    """As `programs.serving`, with a client. It also ends the process that serves by then."""
    with programs.serving(lambda port: [program, "-p", port, "-t", 2, *arguments]) as server:
        client = connect(server, **options)
        try:
            yield server, client
        finally:
            with suppress(redis.ConnectionError):
                os.kill(connect(server, **options).info("server")["process_id"], signal.SIGKILL)


def upgrade(client, ask=lambda pid: os.kill(pid, signal.SIGUSR2)):
    before = client.info("server")
    ask(before["process_id"])
    deadline = time.monotonic() + UPGRADE_SECONDS
    while (now := client.info("server"))["upgrades"] == before["upgrades"]:
        assert "upgrade_last_error" not in now, now["upgrade_last_error"]
        assert time.monotonic() < deadline, "the upgrade never ended"
        time.sleep(0.02)


@pytest.mark.timeout(LOAD_SECONDS + 100)
def test_upgrades_under_load_lose_nothing(program):
    with serving(program, "-m", 64 + ITEMS // 8000) as (server, client):
        tester = [os.environ["OSTIA_LOADTEST"], "-p", server.port, "--key-maximum", ITEMS, "-q"]
        programs.run(*tester, "--prefill", "-n", 1)
        load = [*tester, "--pipeline", 4, "--test-time", LOAD_SECONDS, "--json", "--no-reconnect"]
        counter, is_over, counts = connect(server), threading.Event(), []
        identity = counter.client_id()

        def count():
            while not is_over.wait(0.001) and len(counts) < 1000 * LOAD_SECONDS:
                counts.append(counter.incr("counter"))

        thread = threading.Thread(target=count)
        thread.start()
        with subprocess.Popen(map(str, load), stdout=subprocess.PIPE) as process:
            try:
                programs.wait_for(lambda: client.info("clients")["connected_clients"] > 50)
                for _ in range(UPGRADES):
                    upgrade(client)
                assert process.poll() is None and thread.is_alive()
            finally:
                is_over.set()
                process.send_signal(signal.SIGINT)
                thread.join()
            report = json.loads(process.communicate(timeout=30)[0])

        total, gap_ms = report["total"], report["longest_gap_ms"]
        print(f"{UPGRADES} upgrades with {ITEMS} items under {total['requests']} requests:")
        print(f"longest gap {gap_ms:.1f} ms, slowest request {total['max_us'] / 1000:.1f} ms")
        assert (total["errors"], total["misses"], report["broken_connections"]) == (0, 0, 0)
        assert total["hits"] > 0 and gap_ms <= GAP_MS
        assert counts == list(range(1, len(counts) + 1)) and counter.client_id() == identity
        assert (client.dbsize(), int(client.get("counter"))) == (ITEMS + 1, len(counts))


def test_a_server_that_has_left_root_keeps_the_passwords_that_only_root_can_read(program, tmp_path):
    passwords = tmp_path / "passwords"
    passwords.write_text("default:hunter2\n")
    passwords.chmod(0o600)
    with serving(program, "-u", "nobody", "-Y", passwords, password="hunter2") as (server, client):
        owner = Path(f"/proc/{server.process.pid}/status").read_text()
        upgrade(client)
        upgrade(client)
        pid = connect(server, password="hunter2").info("server")["process_id"]
        [users] = re.findall(r"^Uid:.*$", owner, re.MULTILINE)
        assert users in Path(f"/proc/{pid}/status").read_text()
        with pytest.raises(redis.AuthenticationError):
            connect(server, password="guess").ping()


def test_the_units_reload_upgrades_only_a_program_that_has_been_replaced(program):
    unit = (ROOT / "packaging/ostia.service").read_text().replace("/usr/bin/ostia", str(program))

    def reload(pid):
        for command in re.findall(r"^ExecReload=(.*)$", unit, re.MULTILINE):
            programs.run("sh", "-c", re.sub(r"\$\{?MAINPID\}?", str(pid), command))

    with serving(program, "-Y", write_passwords(program), password="secret") as (server, client):
        reload(server.process.pid)
        programs.wait_for(lambda: "read the passwords again" in server.log.read_text())
        info = client.info("server")
        assert (info["upgrades"], info["upgrade_in_progress"]) == (0, 0)
        install(program)
        upgrade(client, reload)


def write_passwords(program):
    path = program.with_name("passwords")
    path.write_text("default:secret\n")
    return path
