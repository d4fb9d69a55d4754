"""Fixtures that give each test fresh servers. Run the tests with tests/interop/run."""

from contextlib import ExitStack

import pytest

import programs


@pytest.fixture
def start():
    """Keeps a server up until the test ends: `start(programs.ostia("-m", 8))`."""
    with ExitStack() as servers:
        yield servers.enter_context


@pytest.fixture
def ostia(start):
    return start(programs.ostia())


@pytest.fixture
def memcached(start):
    return start(programs.memcached())


@pytest.fixture
def redis_server(start):
    return start(programs.redis())


@pytest.fixture(params=["ostia", "memcached"])
def like_memcached(request):
    """ostia, then memcached itself, which proves that the test expects the right things."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["ostia", "redis_server"])
def like_redis(request):
    """ostia, then Redis itself, which proves that the test expects the right things."""
    return request.getfixturevalue(request.param)
