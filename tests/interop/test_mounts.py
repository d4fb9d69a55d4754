"""Saves on the mounts that deployments use. Each server has a mount namespace of its own."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest
import redis

import programs

PRIVATE = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
VALUES = {f"k{n}": bytes(10_000) for n in range(1000)}


@contextlib.contextmanager
def on_a_ram_disk(folder, first, starts=1):
    """Gives the server, started `starts` times in a row after `first`, and its view of the disk."""
    script = f"""
        mount -t tmpfs -o size=17m ram "$1"; cd "$1"; {first}
        for start in $(seq {starts}); do "$0" -m 32 -p "$2" -e cache; done
    """
    words = [script, os.environ["OSTIA_BIN"], folder]
    with programs.serving(lambda port: [*PRIVATE, *words, port]) as server:
        yield server, Path(f"/proc/{server.process.pid}/cwd")


@contextlib.contextmanager
def client_of(server):
    """Stops the server afterwards, since a signal would reach only the shell."""
    client = redis.Redis(server.host, server.port)
    pid = client.info()["process_id"]
    try:
        yield client
    finally:
        os.kill(pid, signal.SIGTERM)


def fill(client):
    assert all(client.set(*pair) for pair in VALUES.items())


@pytest.mark.parametrize("first", [":", r"printf 'ostia\0\r\n' > cache; fallocate -l 12m cache"])
def test_a_ram_disk_with_room_for_one_copy_takes_the_save_of_every_stop(tmp_path, first):
    with on_a_ram_disk(tmp_path, first, starts=3) as (server, _):
        for starts in [1, 2, 3]:
            programs.wait_for(lambda n=starts: server.log.read_text().count("listening on") == n)
            with client_of(server) as client:
                assert client.dbsize() == (len(VALUES) if starts > 1 else 0)
                fill(client)
        assert server.process.wait() == 0


def test_a_full_ram_disk_costs_neither_the_last_save_nor_another_programs_file(tmp_path):
    first = "fallocate -l 12m cache"
    with on_a_ram_disk(tmp_path, first) as (server, disk), client_of(server) as client:
        assert client.set("first", 1) and client.save()
        saved = (disk / "cache").read_bytes()
        fill(client)
        with pytest.raises(redis.ResponseError, match=r"No space.*remove .*cache\.set-aside-1"):
            client.save()
        assert (disk / "cache").read_bytes() == saved
        (disk / "cache.set-aside-1").unlink()
        assert client.save()


def test_a_full_disk_does_not_stop_the_start(tmp_path):
    first = "fallocate -l 17m other"
    with on_a_ram_disk(tmp_path, first) as (server, _), client_of(server) as client:
        fill(client)
        assert "a crash may undo a flush" in server.log.read_text()


def test_a_file_that_is_mounted_by_itself_stops_the_start_with_advice(tmp_path):
    for name in ["outside", "cache"]:
        (tmp_path / name).touch()
    script = 'mount --bind outside cache; exec "$0" -p 0 -e cache'
    command = [*PRIVATE, script, os.environ["OSTIA_BIN"]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=20)
    assert done.returncode == 1 and "mount a folder" in done.stderr, done.stderr
