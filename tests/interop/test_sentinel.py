"""Stock Sentinels and HAProxy, set up as in examples/sentinel, survive a primary's death.

OSTIA_FAILOVERS=20 makes it a measurement: that many fail-overs, with Sentinel's usual periods,
and each client must be writing again within down-after plus three seconds.
"""

import itertools
import os
import re
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pymemcache
import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import programs
from programs import HOST

EXAMPLE = Path(__file__).parents[2] / "examples" / "sentinel"
MEASURED_FAILOVERS = int(os.environ.get("OSTIA_FAILOVERS", "0"))
DOWN_AFTER_SECONDS = 2
NODES, SENTINELS, FRONT, SENTINELS_FRONT = (
    (11221, 11222, 11223),
    (26379, 26380, 26381),
    11211,
    26390,
)
REPLICAS = len(NODES) - 1
PATIENCE_SECONDS = 120


def connect(port):
    return redis.Redis(HOST, port, socket_timeout=1, retry=Retry(NoBackoff(), 0))


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        with suppress(redis.RedisError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)


class Deployment:
    """The example, on free ports."""

    def __init__(self, stack, directory, sentinel_program):
        self.stack, self.directory, self.processes = stack, directory, {}
        self.ports = {}
        for port in (*NODES, *SENTINELS, FRONT, SENTINELS_FRONT):
            self.ports[port] = next(
                free for free in iter(programs.free_port, 0) if free not in self.ports.values()
            )
        self.nodes = [self.ports[port] for port in NODES]
        self.sentinels = [self.ports[port] for port in SENTINELS]
        for port in self.nodes:
            self.start_node(port)
        wait_for(
            lambda: connect(self.nodes[0]).info()["connected_slaves"] == REPLICAS, "the replicas"
        )
        for port in self.sentinels:
            self.start(port, sentinel_program, self.copy("sentinel.conf", port), "--port", port)
            wait_for(connect(port).ping, "a Sentinel")
            if not MEASURED_FAILOVERS:
                connect(port).execute_command(
                    "SENTINEL", "DEBUG", "info-period", 300, "publish-period", 300
                )
        self.start(self.ports[FRONT], "haproxy", "-db", "-f", self.copy("haproxy.cfg", "front"))

    def copy(self, name, owner):
        text = re.sub(
            r"\b\d{5}\b", lambda port: str(self.ports[int(port[0])]), (EXAMPLE / name).read_text()
        )
        path = self.directory / f"{owner}-{name}"
        path.write_text(text)
        return path

    def start(self, port, *command):
        with (self.directory / f"{port}.log").open("ab") as log:
            process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, cwd=self.directory
            )
        self.stack.callback(lambda: (process.kill(), process.wait()))
        self.processes[port] = process

    def start_node(self, port):
        """Always with the flags that it first had, as a service manager would."""
        role = [] if port == self.nodes[0] else ["--replica-of", f"{HOST}:{self.nodes[0]}"]
        self.start(port, os.environ["OSTIA_BIN"], "-p", port, "-t", 2, "-m", 256, *role)

    def settled_primary(self):
        """The primary's port, once all agree on it and all could fail over from it."""
        views = [connect(port).sentinel_master("cache") for port in self.sentinels]
        primary = views[0]["port"]
        if any(
            (view["port"], view["flags"], view["num-other-sentinels"]) != (primary, "master", 2)
            for view in views
        ):
            return None
        for port in self.sentinels:
            replicas = connect(port).sentinel_slaves("cache")
            states = [(it["flags"], it["master-port"], it["master-link-status"]) for it in replicas]
            if states != [("slave", primary, "ok")] * REPLICAS:
                return None
        return primary if connect(primary).wait(REPLICAS, 100) == REPLICAS else None


class Writer(threading.Thread):
    """Keeps the keys that WAIT confirmed, and when each successful write began."""

    def __init__(self, name, writes):
        super().__init__(name=name, daemon=True)
        self.writes, self.confirmed, self.times, self.is_stopping = writes, [], [], False
        self.start()

    def run(self):
        for number, replicas, began in self.writes:
            self.times.append(began)
            if replicas == REPLICAS:
                self.confirmed.append(number)
            if self.is_stopping:
                return

    def first_write_after(self, moment):
        return next((began for began in list(self.times) if began > moment), None)


def persist(open_writer):
    """Writes for ever, on new connections after any failure."""
    write = None
    for number in itertools.count():
        began = time.time()
        try:
            write = write or open_writer()
            yield number, write(number), began
        except (redis.RedisError, pymemcache.MemcacheError, OSError):
            write = None
            time.sleep(0.02)
        time.sleep(0.002)


def redis_py(deployment):
    options = {"socket_timeout": 1, "retry": Retry(NoBackoff(), 0)}
    sentinel = redis.Sentinel(
        [(HOST, port) for port in deployment.sentinels], sentinel_kwargs=options, **options
    )
    primary = sentinel.master_for("cache")

    def write(number):
        pipeline = primary.pipeline(transaction=False)
        pipeline.mset({f"load:{number % 500}:{part}": bytes(200) for part in range(100)})
        return pipeline.set(f"redis-py:{number}", number).wait(REPLICAS, 50).execute()[-1]

    return persist(lambda: write)


def memcached(deployment):
    """WAIT covers every client's writes. Its connection is the older, so it has their primary."""

    def open_writer():
        waiter = redis.Connection(host=HOST, port=deployment.ports[FRONT], socket_timeout=1)
        waiter.connect()
        client = pymemcache.Client(
            (HOST, deployment.ports[FRONT]), timeout=1, default_noreply=False
        )

        def write(number):
            client.set(f"pymemcache:{number}", number)
            waiter.send_command("WAIT", REPLICAS, 50)
            return waiter.read_response()

        return write

    return persist(open_writer)


def ioredis(deployment):
    command = ["node", programs.CLIENTS / "sentinel.js", *map(str, deployment.sentinels)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    deployment.stack.callback(lambda: (process.kill(), process.wait()))
    return (
        (int(number), int(replicas), float(began))
        for number, replicas, began in map(str.split, process.stdout)
    )


def fail_over(deployment, writers):
    """Returns for how many seconds each writer could not write."""
    old = wait_for(deployment.settled_primary, "every node to be in its role")
    for writer in writers:
        wanted = len(writer.confirmed) + 20
        wait_for(
            lambda writer=writer, wanted=wanted: len(writer.confirmed) >= wanted,
            f"{writer.name}'s writes",
        )
    killed = time.time()
    deployment.processes[old].kill()
    deployment.processes[old].wait()
    dead = time.time()
    gaps = [
        wait_for(lambda it=it: it.first_write_after(dead), f"{it.name} to go on") - killed
        for it in writers
    ]
    deployment.start_node(old)
    return gaps


@pytest.mark.timeout(PATIENCE_SECONDS * (2 + MEASURED_FAILOVERS))
@pytest.mark.parametrize(("program", "failovers"), [("valkey-sentinel", 2), ("redis-sentinel", 1)])
def test_no_confirmed_write_is_lost_and_restarted_nodes_find_their_roles(
    tmp_path, program, failovers
):
    with ExitStack() as stack:
        # pytest shows this only for a test that failed.
        stack.callback(
            lambda: [print(log.name, log.read_text()[-3000:]) for log in tmp_path.glob("*.log")]
        )
        deployment = Deployment(stack, tmp_path, program)
        clients = {"redis-py": redis_py, "ioredis": ioredis, "pymemcache": memcached}
        writers = [Writer(name, writes(deployment)) for name, writes in clients.items()]
        gaps = [fail_over(deployment, writers) for _ in range(MEASURED_FAILOVERS or failovers)]

        primary = wait_for(deployment.settled_primary, "every node to be in its role")
        for writer in writers:
            writer.is_stopping = True
            writer.join(PATIENCE_SECONDS)
        for writer, port in itertools.product(writers, deployment.nodes):
            node = redis.Redis(HOST, port)
            assert node.role()[0] == (b"master" if port == primary else b"slave")
            for start in range(0, len(writer.confirmed), 1000):
                numbers = writer.confirmed[start : start + 1000]
                values = node.mget([f"{writer.name}:{number}" for number in numbers])
                assert values == [b"%d" % number for number in numbers], f"{writer.name} on {port}"

    for writer, own in zip(writers, zip(*gaps, strict=True), strict=True):
        print(
            f"{writer.name}: {len(writer.confirmed)} confirmed; gaps of",
            *(f"{gap:.2f}" for gap in own),
        )
    if MEASURED_FAILOVERS:
        assert max(map(max, gaps)) <= DOWN_AFTER_SECONDS + 3
