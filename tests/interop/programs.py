"""Starts servers on free loopback ports and runs client programs."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HOST = "127.0.0.1"
CLIENTS = Path(__file__).parent / "clients"
START_SECONDS = 20


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    host: str = HOST
    log: Path | None = None

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def connect(self) -> socket.socket:
        connection = socket.create_connection((self.host, self.port), timeout=20)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command_for_port: Callable[[int], list], port: int | None = None) -> Iterator[Server]:
    """Runs a server until the block ends. One that has died by then fails the test."""
    port = port or free_port()
    command = [str(word) for word in command_for_port(port)]
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "log")
        with log.open("wb") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, cwd=directory)
        server = Server(process, port, log=log)
        try:
            wait_until_listening(server)
            yield server
            assert process.poll() in (None, 0), f"{command[0]} died"
        finally:
            process.kill()
            process.wait()
            # pytest shows this only for a test that failed.
            print(command, log.read_text(errors="replace"), sep="\n")


def wait_until_listening(server: Server) -> None:
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            server.connect().close()
            return
        except ConnectionRefusedError:
            assert server.process.poll() is None, "the server stopped as it started"
            assert time.monotonic() < deadline, "the server is not listening"
            time.sleep(0.01)


def ostia(*arguments):
    """Two loops, so that requests cross partitions. A repeated flag overrides these."""
    binary = os.environ["OSTIA_BIN"]
    return serving(lambda port: [binary, "-p", port, "-t", 2, *arguments])


def memcached(*arguments):
    # memcached refuses to stay root, and ignores -u for anyone else.
    fixed = ["-l", HOST, "-U", 0, "-t", 2, "-u", "nobody"]
    return serving(lambda port: ["memcached", "-p", port, *fixed, *arguments])


def redis(*arguments, program="redis-server"):
    fixed = ["--bind", HOST, "--save", ""]
    return serving(lambda port: [program, "--port", port, *fixed, *arguments])


def run(*command, stdin: bytes = b"", timeout: float = 60) -> str:
    """Runs a program that must succeed, and returns what it printed."""
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, capture_output=True, timeout=timeout)
    output = done.stdout.decode(errors="replace")
    errors = done.stderr.decode(errors="replace")
    assert done.returncode == 0, f"{words} exited with {done.returncode}:\n{output}\n{errors}"
    return output


def wait_for(condition: Callable[[], object]):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + START_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result
