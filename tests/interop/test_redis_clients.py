"""Redis's client libraries, the frameworks on them and its own tools, with default settings."""

import time
from concurrent.futures import ThreadPoolExecutor

import limits
import pytest
import redis
from django.conf import settings
from django.core.cache.backends.redis import RedisCache
from django_redis.cache import RedisCache as DjangoRedisCache
from flask_caching.backends import RedisCache as FlaskCache

import programs

WORKERS = 6
ROUNDS = 40


@pytest.fixture
def client(like_redis):
    with redis.Redis(like_redis.host, like_redis.port) as client:
        yield client


@pytest.fixture
def url(like_redis):
    if not settings.configured:
        settings.configure()
    return f"redis://{like_redis.address}/1"


def contend(work):
    """Runs `work` many times on several connections at once, and returns its results."""
    with ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(lambda _: work(), range(WORKERS * ROUNDS)))


def test_redis_py(client):
    assert client.set("k", b"\x00\r\n", ex=100) and client.get("k") == b"\x00\r\n"
    assert client.pipeline().incr("n").mget("n", "none").execute() == [1, [b"1", None]]
    assert client.incrbyfloat("n", 0.5) == 1.5
    assert client.client_setname("web") and client.client_info()["name"] == "web"
    assert "web" in [other["name"] for other in client.client_list()]
    assert client.config_get("databases") == {"databases": "16"}
    assert client.command()["mset"]["step_count"] == 2
    assert client.command_getkeys("MSET", "a", "1", "b", "2") == ["a", "b"]
    assert client.memory_usage("k") > 0 and client.object("idletime", "k") < 5
    assert abs(client.time()[0] - time.time()) < 5
    info = client.info("all")
    assert (info["db0"]["keys"], info["db0"]["expires"], info["loading"]) == (2, 1, 0)
    assert info["cmdstat_get"]["calls"] == 1 and info["keyspace_misses"] == 1


def test_redis_py_transactions_retry_until_no_increment_is_lost(client):
    def increment(pipeline):
        count = int(pipeline.get("n") or 0)
        pipeline.multi()
        pipeline.set("n", count + 1)

    contend(lambda: client.transaction(increment, "n"))
    assert int(client.get("n")) == WORKERS * ROUNDS


def test_redis_py_lock_admits_one_at_a_time(client):
    def increment():
        with client.lock("lock", timeout=30, sleep=0.001) as lock:
            count = int(client.get("n") or 0)
            assert lock.extend(1) and lock.reacquire()
            client.set("n", count + 1)

    contend(increment)
    assert int(client.get("n")) == WORKERS * ROUNDS and not client.exists("lock")


@pytest.mark.framework("Django 5.2", "the built-in cache backend")
@pytest.mark.framework("django-redis 7", "the cache backend")
@pytest.mark.parametrize("backend", [RedisCache, DjangoRedisCache], ids=["django", "django-redis"])
def test_django_caches(url, backend):
    cache = backend(url, {})
    cache.set("k", {"a": 1}, timeout=40 * 86400)
    assert cache.get("k") == {"a": 1} and not cache.add("k", 2) and cache.touch("k", None)
    cache.set_many({"n": 0, "m": "x"})
    assert cache.get_many(["n", "m", "none"]) == {"n": 0, "m": "x"}
    assert sorted(contend(lambda: cache.incr("n"))) == list(range(1, WORKERS * ROUNDS + 1))
    assert cache.delete("m") and not cache.has_key("m")
    cache.clear()
    assert cache.get("k") is None


@pytest.mark.framework("django-redis 7", "locks and key patterns")
def test_django_redis_locks_and_patterns(url):
    cache = DjangoRedisCache(url, {})

    def increment():
        with cache.lock("lock", sleep=0.001):
            cache.set("n", cache.get("n", 0) + 1)

    contend(increment)
    assert cache.get("n") == WORKERS * ROUNDS
    cache.set_many({f"page:{number}": number for number in range(500)})
    assert len(cache.keys("page:*")) == 500 and cache.delete_pattern("page:*") == 500
    assert cache.keys("*") == ["n"]


@pytest.mark.framework("django-redis 7", "sets and sorted sets")
def test_django_redis_sets(url):
    cache = DjangoRedisCache(url, {})
    assert cache.sadd("a", 1, "x", (2, 3)) == 3 and cache.sadd("b", "x") == 1
    assert cache.sdiff("a", "b") == {1, (2, 3)} and cache.sinter("a", "b") == {"x"}
    assert cache.zadd("scores", {"ann": 2, "bob": 1}) == 2
    assert cache.zincrby("scores", 1.5, "bob") == 2.5
    assert cache.zrange("scores", 0, -1, withscores=True) == [("ann", 2), ("bob", 2.5)]


@pytest.mark.framework("Flask-Caching 2", "the Redis backend")
def test_flask_caching(like_redis):
    cache = FlaskCache(like_redis.host, like_redis.port, key_prefix="app:")
    assert cache.set_many({"a": 1, "b": [2]}) and cache.get_many("a", "b") == [1, [2]]
    assert not cache.add("a", 5) and cache.inc("n") == 1
    assert cache.clear() and not cache.has("a")


@pytest.mark.framework("limits 5", "every strategy")
@pytest.mark.parametrize("strategy", limits.strategies.STRATEGIES)
def test_limits_admits_exactly_the_limit(url, strategy):
    limiter = limits.strategies.STRATEGIES[strategy](limits.storage.storage_from_string(url))
    limit = limits.parse("100/day")
    assert sum(contend(lambda: limiter.hit(limit, "user"))) == 100
    assert limiter.get_window_stats(limit, "user").remaining == 0
    assert limiter.storage.reset() > 0 and limiter.hit(limit, "user")


@pytest.mark.parametrize("library", ["ioredis", "node-redis"])
def test_node_clients(like_redis, library):
    assert programs.run("node", programs.CLIENTS / "redis.js", library, like_redis.port) == "done\n"


def test_redis_cli(like_redis):
    def cli(*words, stdin=b""):
        return programs.run("redis-cli", "-p", like_redis.port, *words, stdin=stdin)

    keys = [f"key:{number}" for number in range(3000)]
    inline = "".join(f"SET {key} v\r\n" for key in keys) + 'SET big "0123456789"\nRPUSH list a b\n'
    assert "errors: 0, replies: 3002" in cli("--pipe", stdin=inline.encode())
    assert sorted(cli("--scan", "--pattern", "key:*").split()) == sorted(keys)
    report = cli("--bigkeys")
    assert 'found "big" has 10 bytes' in report and 'found "list" has 2 items' in report
    assert "Sampled 3002 keys" in cli("--memkeys")
    assert "summary:" in cli(stdin=b"help get\n")


def test_valkey_benchmark(like_redis, client):
    tests = ["-t", "ping,set,get,incr,mset", "-n", 2000, "-P", 4, "--csv"]
    table = programs.run("valkey-benchmark", "-p", like_redis.port, *tests)
    assert len(table.splitlines()) == 7
    assert int(client.get("counter:__rand_int__")) >= 2000
