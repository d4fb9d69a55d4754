"""memcached's command line, as packagers and charts write it, starts ostia."""

import os
import pwd
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from pymemcache.client.base import Client

import programs

# Each starts on a free port: the last -p counts.
ACCEPTED = {
    "debian": ["-m", 64, "-p", 11211, "-u", "memcache", "-l", "127.0.0.1", "-P", "{directory}/pid"],
    "red-hat": ["-p", 11211, "-u", "nobody", "-m", 64, "-c", 1024, "-l", "127.0.0.1,::1"],
    "docker": [],
    "bitnami": ["-u", "nobody", "-p", 11211, "-v", "-l", "127.0.0.1", "-m", 128, "-c", 2048],
    "bitnami-tuned": ["-u", "nobody", "-p", 11211, "-v", "-t", 4, "-I", 2097152],
    "bitnami-persistent": ["-u", "nobody", "-p", 11211, "-v", "-e{directory}/memory_file"],
    "loki": ["-m 8192", "--extended=modern,track_sizes", "-I 5m", "-c 16384", "-v", "-u 11211"],
}


def ostia_as_nobody(*arguments):
    """Charts run the server as an ordinary user, who may be unable to read the checkout."""
    drop_root = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    directory = tempfile.TemporaryDirectory()
    os.chmod(directory.name, 0o777)
    arguments = [str(word).format(directory=directory.name) for word in arguments]
    binary = Path(directory.name, "ostia")
    programs.run("cp", os.environ["OSTIA_BIN"], binary)
    prefix = drop_root if os.geteuid() == 0 else []
    return programs.serving(lambda port, _keep=directory: [*prefix, binary, *arguments, "-p", port])


@pytest.mark.parametrize("arguments", ACCEPTED.values(), ids=ACCEPTED)
def test_a_packagers_command_line_serves(start, arguments):
    server = start(ostia_as_nobody(*arguments))
    client = Client((server.host, server.port))
    assert client.set("k", "v", noreply=False)
    assert client.get("k") == b"v"


def test_values_with_a_leading_space_count(start):
    server = start(ostia_as_nobody(*ACCEPTED["loki"]))
    client = Client((server.host, server.port))
    assert client.stats()[b"limit_maxbytes"] == 8192 << 20
    assert client.stats()[b"max_connections"] == 16384
    assert client.set("k", b"x" * (4 << 20), noreply=False)


def test_root_becomes_the_user_with_its_groups():
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    user = pwd.getpwnam("memcache")
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        pid_file, socket_file = Path(directory, "pid"), Path(directory, "socket")
        flags = ["-d", "-u", user.pw_name, "-P", pid_file, "-s", socket_file, "-a", 666]
        programs.run(*as_root, os.environ["OSTIA_BIN"], *flags)
        pid = pid_file.read_text().strip()
        try:
            for task in Path(f"/proc/{pid}/task").iterdir():
                lines = (task / "status").read_text().splitlines()
                status = {line.split(":")[0]: line.split()[1:] for line in lines}
                assert status["Uid"] == [str(user.pw_uid)] * 4
                assert status["Gid"] == [str(user.pw_gid)] * 4
                assert "0" not in status["Groups"]
                assert int(status["CapEff"][0], 16) == 0
            assert pid_file.stat().st_uid == socket_file.stat().st_uid == user.pw_uid
            assert Client(str(socket_file)).set("k", "v", noreply=False)
        finally:
            programs.run(*as_root, "sh", "-c", f"kill -{signal.SIGTERM.value} {int(pid)}")
            programs.wait_for(lambda: not pid_file.exists())


def test_root_does_not_stay_root_if_the_user_is_unknown():
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    command = [*as_root, os.environ["OSTIA_BIN"], "-p", "0", "-u", "no-such-user"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert done.returncode == 1
    assert 'no user "no-such-user"' in done.stderr
