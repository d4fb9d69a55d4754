"""Python's memcached clients, and the frameworks built on them, with their default settings."""

import time

import bmemcached
import flask
import flask_caching
import limits
import meta_memcache as meta
import pymemcache
import pytest
from django.core.cache.backends.memcached import PyMemcacheCache

EVERY_BYTE = bytes(range(256))
FORTY_DAYS = 40 * 24 * 3600


def test_pymemcache_stays_in_step_with_noreply_writes(like_memcached):
    client = pymemcache.Client(like_memcached.address)
    values = {f"key{n}": EVERY_BYTE * n for n in range(200)}
    client.set_many(values)
    client.add("key1", b"ignored")
    client.replace("absent", b"ignored")
    client.delete("absent")
    client.touch("absent", 10)
    assert client.get_many([*values, "absent"]) == values

    client.set("word", b"b")
    client.append("word", b"c")
    client.prepend("word", b"a")
    value, token = client.gets("word")
    assert value == b"abc"
    assert client.cas("word", b"10", token) is True
    assert client.cas("word", b"20", token) is False
    assert client.cas("absent", b"20", token) is None
    assert client.incr("word", 5) == 15
    assert client.decr("word", 99) == 0
    assert client.incr("absent", 1) is None

    client.flush_all()
    assert client.get("word") is None
    client.quit()


def test_pymemcache_reads_statistics_and_sets_the_limit(like_memcached):
    client = pymemcache.Client(like_memcached.address)
    assert client.version().startswith(b"1.6.")
    assert client.cache_memlimit(128)
    stats = client.stats()
    assert stats[b"limit_maxbytes"] == 128 << 20
    assert stats[b"pid"] == like_memcached.process.pid
    assert isinstance(stats[b"rusage_user"], float)
    assert client.stats("settings")[b"maxbytes"] == 128 << 20


def test_django_cache(like_memcached):
    cache = PyMemcacheCache(like_memcached.address, {})
    values = {"text": "é", "number": 7, "bytes": EVERY_BYTE, "object": {"a": [1, None]}}
    assert cache.set_many(values) == []
    assert cache.get_many([*values, "absent"]) == values
    assert not cache.add("text", "other")
    assert cache.incr("number", 5) == 12
    assert cache.decr("number", 2) == 10
    with pytest.raises(ValueError):
        cache.incr("absent")

    cache.set("lasting", 1, timeout=FORTY_DAYS)
    cache.set("fleeting", 1, timeout=0)
    assert cache.touch("text", timeout=0)
    assert cache.get_many(["lasting", "fleeting", "text"]) == {"lasting": 1}
    assert cache.delete("lasting")
    assert not cache.delete("lasting")
    cache.clear()
    assert cache.get("number") is None


def test_flask_caching(like_memcached):
    settings = {"CACHE_TYPE": "MemcachedCache", "CACHE_MEMCACHED_SERVERS": [like_memcached.address]}
    cache = flask_caching.Cache(flask.Flask(__name__), config=settings)
    assert cache.set("page", {"title": "x"}, timeout=60)
    assert cache.has("page")
    assert not cache.has("absent")
    assert cache.get_many("page", "absent") == [{"title": "x"}, None]
    assert cache.delete("page")
    assert cache.get("page") is None


def test_limits_counts_a_fixed_window(like_memcached):
    storage = limits.storage.storage_from_string(f"memcached://{like_memcached.address}")
    limiter = limits.strategies.FixedWindowRateLimiter(storage)
    limit = limits.parse("3/hour")
    assert [limiter.hit(limit, "user") for _ in range(5)] == [True, True, True, False, False]
    limiter.clear(limit, "user")
    assert limiter.hit(limit, "user")


def test_python_binary_memcached(like_memcached):
    client = bmemcached.Client([like_memcached.address])
    values = {f"key{n}": EVERY_BYTE * n for n in range(1, 50)} | {"object": {"a": 1}}
    assert client.set_multi(values) == []
    assert client.get_multi([*values, "absent"]) == values
    assert not client.add("key1", "other")
    assert not client.replace("absent", "other")

    _, token = client.gets("object")
    assert client.cas("object", "new", token)
    assert not client.cas("object", "newer", token)
    assert client.incr("counter", 5, default=10) == 10
    assert client.incr("counter", 5) == 15
    assert client.decr("counter", 99) == 0
    assert client.delete("object")
    assert client.get("object") is None
    assert int(client.stats()[like_memcached.address]["pid"]) == like_memcached.process.pid
    assert client.flush_all()
    assert client.get("key1") is None


@pytest.fixture
def meta_client(like_memcached):
    return meta.CacheClient.cache_client_from_servers(
        servers=[meta.ServerAddress(host=like_memcached.host, port=like_memcached.port)],
        connection_pool_factory_fn=meta.connection_pool_factory_builder(recv_timeout=20),
    )


def test_meta_memcache_reads_and_writes(meta_client):
    values = {"plain": {"a": 1}, "with space": EVERY_BYTE, "ünïcode": 7, "k" * 300: "long"}
    for key, value in values.items():
        meta_client.set(key, value, ttl=100, no_reply=True)
    found = meta_client.multi_get([*values, "absent"], touch_ttl=200)
    assert {key.key: value for key, value in found.items()} == values | {"absent": None}

    assert not meta_client.set("plain", 2, ttl=100, set_mode=meta.SetMode.ADD)
    _, token = meta_client.get_cas("plain")
    assert meta_client.set("plain", 3, ttl=100, cas_token=token)
    assert not meta_client.set("plain", 4, ttl=100, cas_token=token)
    assert meta_client.delta_initialize_and_get("n", 5, initial_value=10, initial_ttl=100) == 10
    assert meta_client.delta_and_get("n", -3) == 7
    assert meta_client.delete("n")
    assert not meta_client.touch("n", 100)


def test_meta_memcache_lets_one_client_fill_a_miss(meta_client):
    policy = meta.LeasePolicy(ttl=30, miss_retries=2)
    assert meta_client.get_or_lease("key", policy) is None

    def winner_fills_it(_seconds):
        meta_client.set("key", "filled", ttl=100)

    assert meta_client.get_or_lease("key", policy, lease_wait_fn=winner_fills_it) == "filled"


def test_meta_memcache_serves_stale_data_while_one_client_refreshes(meta_client):
    meta_client.set("key", "old", ttl=100)
    assert meta_client.delete("key", stale_policy=meta.StalePolicy(mark_stale_on_deletion_ttl=30))
    # The client shows the winner a miss, so that it recomputes the value.
    assert [meta_client.get("key") for _ in range(3)] == [None, "old", "old"]


def test_meta_memcache_refreshes_early_once(meta_client):
    meta_client.set("key", "old", ttl=int(time.time()) + 20)
    policy = meta.RecachePolicy(ttl=60)
    assert [meta_client.get("key", recache_policy=policy) for _ in range(3)] == [None, "old", "old"]
