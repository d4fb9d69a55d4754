"""Frameworks with their default settings. Each test's mark is a row of docs/frameworks.md."""

import importlib
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import redis
from redis.cache import CacheConfig

import programs
from programs import CLIENTS

framework = pytest.mark.framework


def connect(server, **options):
    return redis.Redis(server.host, server.port, socket_timeout=30, **options)


def finishes(*command):
    return programs.run(*command, timeout=100) == "done\n"


@contextmanager
def worker(*command):
    """Runs a program that has no children until the block ends."""
    with subprocess.Popen(command, cwd=CLIENTS) as process:
        try:
            yield
            assert process.poll() is None, "the worker died"
        finally:
            process.kill()


@framework("Symfony 5.4", "`RedisTagAwareAdapter`, in a full cache too")
@pytest.mark.parametrize("part", ["tags", "tagsInAFullCache"])
def test_symfony_tags(like_valkey, part):
    connect(like_valkey).config_set("maxmemory-policy", "volatile-lru", "maxmemory", "8mb")
    assert finishes("php", CLIENTS / "symfony.php", part, like_valkey.address)


def test_symfony_saves_nothing_where_its_tags_could_be_evicted(ostia):
    assert finishes("php", CLIENTS / "symfony.php", "refusedPolicy", ostia.address)


@framework("Symfony 5.4", "exclusive and shared locks")
def test_symfony_locks(like_valkey):
    assert finishes("php", CLIENTS / "symfony.php", "locks", like_valkey.address)


@framework("Laravel 8", "cache tags and locks")
def test_laravel_tags(like_valkey):
    assert finishes("php", CLIENTS / "laravel.php", "tags", like_valkey.address)


@framework("Laravel 8", "the queue, with delays, retries and `block_for`")
def test_laravel_queue(like_valkey):
    assert finishes("php", CLIENTS / "laravel.php", "queue", like_valkey.address)


@framework("django-cacheops 7", "cached queries and their invalidation, in both modes")
@pytest.mark.parametrize("mode", ["default", "inside-out"])
def test_cacheops(like_valkey, mode):
    assert finishes(sys.executable, CLIENTS / "cacheops_app.py", like_valkey.address, mode)


@framework("Celery 5", "broker and result backend, with chains, chords, retries and remote control")
def test_celery(like_valkey, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", f"redis://{like_valkey.address}/0")
    monkeypatch.setenv("CELERY_RESULT_BACKEND", f"redis://{like_valkey.address}/1")
    with worker("celery", "--app", "celery_app", "worker", "--pool", "solo"):
        assert finishes(sys.executable, CLIENTS / "celery_app.py")


@framework("Sidekiq 6", "queued, scheduled and failed jobs, and statistics")
def test_sidekiq(like_valkey, monkeypatch):
    monkeypatch.setenv("REDIS_URL", f"redis://{like_valkey.address}/0")
    with worker("sidekiq", "--require", CLIENTS / "sidekiq.rb"):
        assert finishes("ruby", CLIENTS / "sidekiq.rb")


@framework("redis-py 8", "client-side caching")
def test_redis_py_caching(like_redis):
    """It caches only from a server that calls itself Redis, so Valkey cannot be the peer."""
    reader = connect(like_redis, protocol=3, cache_config=CacheConfig())
    writer = connect(like_redis)
    writer.set("k", "old")
    assert [reader.get("k") for _ in range(5)] == [b"old"] * 5
    assert writer.info("commandstats")["cmdstat_get"]["calls"] == 1
    for change, value in [
        (lambda: writer.set("k", "new"), b"new"),
        (lambda: writer.pexpire("k", 100), None),
        (lambda: reader.set("k", "own"), b"own"),
        (writer.flushall, None),
    ]:
        change()
        programs.wait_for(lambda value=value: reader.get("k") == value)


@framework("node-redis 6", "client-side caching")
def test_node_redis_caching(like_valkey):
    assert finishes("node", CLIENTS / "node_frameworks.js", "caching", like_valkey.address)


@framework("socket.io 4", "the Redis adapter, plain and sharded")
@pytest.mark.parametrize("part", ["adapter", "sharded-adapter"])
def test_socket_io(like_valkey, part):
    assert finishes("node", CLIENTS / "node_frameworks.js", part, like_valkey.address)


@framework("redis-benchmark 8, valkey-benchmark 9", "the default tests that come before `XADD`")
@pytest.mark.parametrize("program", ["redis-benchmark", "valkey-benchmark"])
def test_benchmarks(ostia, valkey, program):
    def default_run(server):
        command = [program, "-p", str(server.port), "-n", "200", "--csv"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        return re.findall('^"(.+?)"', done.stdout, re.MULTILINE), done.stderr

    (ours, errors), (theirs, _) = default_run(ostia), default_run(valkey)
    assert ours == theirs[: theirs.index("XADD")] and "ZPOPMIN" in ours
    refusal = "Error from server: ERR unknown command 'XADD', as ostia does not support streams"
    assert set(errors.splitlines()) == {refusal}


def test_the_table_in_the_docs_is_made_from_the_tests():
    here = Path(__file__).parent
    marked = [path for path in here.glob("test_*.py") if "mark.framework" in path.read_text()]
    rows = {}
    for path in sorted(marked):
        for test in vars(importlib.import_module(path.stem)).values():
            for mark in getattr(test, "pytestmark", []) if callable(test) else []:
                if mark.name == "framework":
                    name, parts = mark.args
                    rows.setdefault((name, mark.kwargs.get("run", True)), []).append(parts)
    made = [
        f"| {name} | {'; '.join(parts)} | {'run' if is_run else 'not run'} |"
        for (name, is_run), parts in sorted(rows.items(), key=lambda row: row[0][0].lower())
    ]
    page = (here.parents[1] / "docs/frameworks.md").read_text()
    table = page.split("## Tested frameworks")[1].split("\n## ")[0]
    assert [line for line in table.splitlines() if line.startswith("|")][2:] == made, "\n".join(
        made
    )
