"""Real clients log in, with and without TLS."""

import ssl

import bmemcached
import pytest
import redis
from pymemcache.client.base import Client
from pymemcache.exceptions import MemcacheClientError

import programs

LARGE = bytes(range(256)) * 3000


@pytest.fixture
def guarded(start, secrets):
    return start(programs.ostia("-S", "-Y", secrets / "passwords"))


@pytest.fixture
def tls(secrets):
    context = ssl.create_default_context(cafile=secrets / "cert.pem")
    context.load_cert_chain(secrets / "cert.pem", secrets / "key.pem")
    return context


def test_binary_memcached_logs_in_with_sasl(guarded):
    client = bmemcached.Client([guarded.address], "app", "sésame")
    assert client.set("k", "v") and client.get("k") == "v"
    with pytest.raises(bmemcached.exceptions.MemcachedException):
        bmemcached.Client([guarded.address], "app", "wrong").get("k")


def test_dalli_logs_in_with_sasl(guarded):
    script = """
        client = Dalli::Client.new(ARGV[0], username: "default", password: "hunter2")
        client.set("k", "v")
        print client.get("k")
    """
    assert programs.run("ruby", "-rdalli", "-e", script, guarded.address).endswith("v")


def test_php_logs_in_with_sasl(guarded):
    script = """
        $client = new Memcached();
        $client->setOption(Memcached::OPT_BINARY_PROTOCOL, true);
        $client->setSaslAuthData("default", "hunter2");
        $client->addServer($argv[1], (int) $argv[2]);
        $client->set("k", "v");
        echo $client->get("k") ?: $client->getResultMessage();
    """
    assert programs.run("php", "-r", script, guarded.host, guarded.port) == "v"


def test_pymemcache_over_tls(secure_ostia, tls):
    def connect():
        return Client(
            (secure_ostia.host, secure_ostia.port), tls_context=tls, default_noreply=False
        )

    with pytest.raises(MemcacheClientError, match="unauthenticated"):
        connect().get("k")
    client = connect()
    assert client.set("auth", "app sésame".encode())
    assert client.set("k", LARGE) and client.get("k") == LARGE
    assert client.get("auth") is None


def test_binary_memcached_over_tls(secure_ostia, tls):
    client = bmemcached.Client([secure_ostia.address], "default", "hunter2", tls_context=tls)
    assert client.set("k", LARGE) and client.get("k") == LARGE


@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_py_over_tls(secure_ostia, secrets, protocol):
    def connect(**login):
        certificate, key = str(secrets / "cert.pem"), str(secrets / "key.pem")
        tls = {"ssl_ca_certs": certificate, "ssl_certfile": certificate, "ssl_keyfile": key}
        address = secure_ostia.host, secure_ostia.port
        return redis.Redis(*address, ssl=True, protocol=protocol, retry=None, **tls, **login)

    client = connect(username="app", password="sésame")
    assert client.set("k", LARGE * 10) and connect(password="hunter2").get("k") == LARGE * 10
    with pytest.raises(redis.AuthenticationError):
        connect(password="wrong").get("k")
