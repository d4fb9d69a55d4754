"""Real clients log in, with and without TLS."""

import os
import ssl
import subprocess
from contextlib import suppress

import bmemcached
import pytest
import redis
from pymemcache.client.base import Client
from pymemcache.exceptions import MemcacheClientError, MemcacheError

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


def make_certificate(directory, name, curve, issuer=None, version=1):
    """Writes NAME.key and NAME.pem: an authority, or of that X.509 version if it has an issuer."""
    key, certificate = directory / f"{name}.key", directory / f"{name}.pem"
    request = ["openssl", "req", "-newkey", "ec", "-pkeyopt", f"ec_paramgen_curve:{curve}"]
    request += ["-nodes", "-subj", f"/CN={name}", "-keyout", key]
    if issuer:
        signer = ["-CA", directory / f"{issuer}.pem", "-CAkey", directory / f"{issuer}.key"]
        if version == 3:
            (directory / "extensions").write_text(f"subjectAltName=DNS:{name}\n")
            signer += ["-extfile", directory / "extensions"]
        text = programs.run(*request).encode()
        programs.run("openssl", "x509", "-req", *signer, "-out", certificate, stdin=text)
    else:
        programs.run(*request, "-x509", "-out", certificate)
    return certificate, key


def test_a_version_1_certificate_serves_and_is_explained_from_a_client(start, tmp_path):
    authority, _ = make_certificate(tmp_path, "ca", "P-256")
    certificate, key = make_certificate(tmp_path, "old", "P-256", issuer="ca")
    options = f"ssl_chain_cert={certificate},ssl_key={key},ssl_ca_cert={authority}"
    server = start(programs.ostia("-v", "-Z", "-o", f"{options},ssl_verify_mode=1"))
    context = ssl.create_default_context(cafile=authority)
    context.check_hostname = False
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT

    def store():
        return Client((server.host, server.port), tls_context=context).set("k", "v", noreply=False)

    assert store()
    context.load_cert_chain(certificate, key)
    # From OpenSSL 3.2 on, the same commands make version 3.
    if "Version: 1 " not in programs.run("openssl", "x509", "-text", "-in", certificate):
        assert store()
        return
    with suppress(OSError, MemcacheError):
        assert not store()
    programs.wait_for(lambda: "X.509 version 1" in server.log.read_text())
    top = [os.environ["OSTIA_BIN"], "top", server.address, "--tls-ca", authority]
    done = subprocess.run(top, capture_output=True, text=True, timeout=20)
    assert done.returncode == 1 and "X.509 version 1" in done.stderr, done.stderr


def test_p521_serves_as_a_key_and_as_an_authority(start, tmp_path):
    authority, _ = make_certificate(tmp_path, "ca", "P-521")
    certificate, key = make_certificate(tmp_path, "strong", "P-521", issuer="ca", version=3)
    options = f"ssl_chain_cert={certificate},ssl_key={key},ssl_ca_cert={authority}"
    server = start(programs.ostia("-Z", "-o", f"{options},ssl_verify_mode=2"))
    context = ssl.create_default_context(cafile=authority)
    context.check_hostname = False
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain(certificate, key)
    assert Client((server.host, server.port), tls_context=context).set("k", "v", noreply=False)
