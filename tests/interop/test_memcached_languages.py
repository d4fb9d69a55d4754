"""The memcached clients of PHP, Ruby, Node and Perl, with their default settings."""

import json

import pytest

from programs import CLIENTS, run


@pytest.mark.parametrize("protocol", ["text", "binary"])
def test_php_memcached(like_memcached, protocol):
    server = like_memcached
    assert json.loads(
        run("php", CLIENTS / "memcached.php", server.host, server.port, protocol)
    ) == {
        "many": {"word": "abc", "list": [1, "two"]},
        "add": [False, True],
        "replace": [False, True],
        "cas": [True, False],
        "count": [15, 13, False],
        "touch": [True, False],
        "delete": [True, False],
        "items": 3,
        "version": "1.6.",
        "flush": [True, False],
    }


def test_php_sessions(like_memcached):
    actions = ["write", "write", "read", "destroy", "read"]
    visits = [run("php", CLIENTS / "session.php", like_memcached.address, it) for it in actions]
    assert visits == ["1", "2", "2", "2", "0"]


def test_dalli(like_memcached):
    assert json.loads(run("ruby", CLIENTS / "dalli.rb", like_memcached.address)) == {
        "many": {"word": "abc", "list": [1, "two"]},
        "add": [False, True],
        "cas": [True, "xy"],
        "count": [10, 15, None],
        "touch": [True, None],
        "items": "4",
        "flush": [[True], None],
    }


def test_memjs(like_memcached):
    assert json.loads(run("node", CLIENTS / "memjs.js", like_memcached.address)) == {
        "set": [True, "abc"],
        "add": False,
        "count": [10, 15],
        "touch": [True, False],
        "delete": [True, False],
        "flushed": None,
    }


def test_perl_cache_memcached_fast(like_memcached):
    assert json.loads(run("perl", CLIENTS / "memcached.pl", like_memcached.address)) == {
        "many": {"word": "abc", "list": ["one", "two"]},
        "version": "1.6.",
        "flushed": None,
    }
