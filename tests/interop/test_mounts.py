"""Saves on the mounts that deployments use. Each server has a mount namespace of its own."""

import os
import signal
import subprocess

import pytest
import redis

import programs

PRIVATE = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
VALUES = {f"k{n}": bytes(10_000) for n in range(1000)}


@pytest.mark.parametrize("left_by_memcached", [0, 12_000_000])
def test_a_ram_disk_with_room_for_one_copy_takes_every_save(tmp_path, left_by_memcached):
    script = """
        mount -t tmpfs -o size=17m ram "$1"
        [ "$3" = 0 ] || head -c "$3" /dev/zero > "$1/cache"
        for round in 1 2 3; do "$0" -m 16 -p "$2" -e "$1/cache"; done
    """
    words = [script, os.environ["OSTIA_BIN"], tmp_path]
    with programs.serving(lambda port: [*PRIVATE, *words, port, left_by_memcached]) as server:
        for starts in [1, 2, 3]:
            programs.wait_for(lambda n=starts: server.log.read_text().count("listening on") == n)
            client = redis.Redis(server.host, server.port)
            pid = client.info()["process_id"]
            try:
                assert client.dbsize() == (len(VALUES) if starts > 1 else 0)
                assert all(client.set(*pair) for pair in VALUES.items()) and client.save()
            finally:
                os.kill(pid, signal.SIGTERM)
        assert server.process.wait() == 0


def test_a_file_that_is_mounted_by_itself_stops_the_start_with_advice(tmp_path):
    for name in ["outside", "cache"]:
        (tmp_path / name).touch()
    script = 'mount --bind outside cache; exec "$0" -p 0 -e cache'
    command = [*PRIVATE, script, os.environ["OSTIA_BIN"]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=20)
    assert done.returncode == 1 and "mount a folder" in done.stderr, done.stderr
