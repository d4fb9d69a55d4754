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


@pytest.fixture
def valkey(start):
    return start(programs.redis(program="valkey-server"))


@pytest.fixture(params=["ostia", "memcached"])
def like_memcached(request):
    """ostia, then memcached itself, which proves that the test expects the right things."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["ostia", "redis_server"])
def like_redis(request):
    """ostia, then Redis itself, which proves that the test expects the right things."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["ostia", "valkey"])
def like_valkey(request):
    """ostia, then Valkey, which proves that the test expects the right things."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def secrets(tmp_path_factory):
    """A directory with `passwords`, and one certificate for 127.0.0.1 that either side can use."""
    directory = tmp_path_factory.mktemp("secrets")
    (directory / "passwords").write_text("app:sésame\r\ndefault:hunter2", encoding="utf-8")
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=test"]
    extensions = [f"subjectAltName=IP:{programs.HOST}", "basicConstraints=CA:FALSE"]
    files = ["-keyout", directory / "key.pem", "-out", directory / "cert.pem"]
    programs.run("openssl", *request, "-addext", extensions[0], "-addext", extensions[1], *files)
    return directory


@pytest.fixture
def secure_ostia(start, secrets):
    """Wants TLS, a client certificate and a password. The flags are those of Bitnami's chart."""
    certificate, key = secrets / "cert.pem", secrets / "key.pem"
    options = f"ssl_chain_cert={certificate},ssl_key={key},ssl_ca_cert={certificate}"
    tls = ["-Z", "-o", f"{options},ssl_verify_mode=2"]
    return start(programs.ostia("-u", "nobody", "-v", "-S", "-Y", secrets / "passwords", *tls))
