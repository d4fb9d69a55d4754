"""`ostia check` reads real servers, and the flags that it gives start an ostia like them."""

import getpass
import os
import shlex
import subprocess

import pytest
import redis
from pymemcache.client import Client

import programs

PEERS = {"redis-server": "Redis", "valkey-server": "Valkey"}
# memcached opens files as the user that it has become.
AS_US = ["-u", getpass.getuser()]


def check(url, *arguments, password=None):
    """The exit status, and all that it printed."""
    environment = {name: value for name, value in os.environ.items() if name != "OSTIA_PASSWORD"}
    environment |= {"OSTIA_PASSWORD": password} if password else {}
    command = [os.environ["OSTIA_BIN"], "check", url, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, env=environment)
    return done.returncode, done.stdout + done.stderr


def section(text, heading):
    return [line.strip() for line in text.split(f"{heading}:\n")[1].split("\n\n")[0].splitlines()]


def ostia_like(text, **files):
    """Follows the advice, on a port of its own."""
    flags = shlex.split(section(text, "Flags that match this server")[0])[1:]
    assert "-l" not in flags or flags[flags.index("-l") + 1] == programs.HOST
    flags = [files.get(flag, flag) for flag in flags]
    return programs.serving(lambda port: [os.environ["OSTIA_BIN"], *flags, "-p", port])


@pytest.mark.parametrize("program", PEERS)
def test_lacking_commands_are_listed_and_nothing_is_changed(start, program):
    server = start(programs.redis(program=program))
    client = redis.Redis(server.host, server.port, protocol=2)
    client.set("a", 1)
    status, text = check(f"redis://{server.address}/0")
    assert status == 0 and text.startswith(PEERS[program]) and "has everything" in text, text

    client.xadd("events", {"a": 1})
    client.xadd("events", {"a": 2})
    client.eval("return redis.call('pfadd', KEYS[1], 'x')", 1, "visitors")
    client.acl_whoami()
    client.config_set("notify-keyspace-events", "Ex")

    def state():
        return client.info("persistence")["rdb_changes_since_last_save"], client.config_get("*")

    before, calls = state(), client.info("commandstats")
    status, text = check(f"redis://{server.address}")
    lacking = [line.split()[:2] for line in section(text, "Commands in use that ostia lacks")]
    assert status == 1 and lacking == [["xadd", "2"], ["pfadd", "1"]], text
    assert "--notify-keyspace-events='xE'" in text and "Features in use" not in text
    assert "acl|whoami" in text
    sent = {name for name, now in client.info("commandstats").items() if now != calls.get(name)}
    assert sent == {"cmdstat_info", "cmdstat_config|get"} and state() == before


@pytest.mark.parametrize("program", PEERS)
def test_the_flags_give_an_ostia_with_the_same_settings(start, program, secrets, tmp_path):
    settings = {
        "maxmemory": str(100 << 20),
        "maxmemory-policy": "noeviction",
        "maxclients": "77",
        "timeout": "300",
        "slowlog-log-slower-than": "-1",
        "slowlog-max-len": "9",
    }
    arguments = [word for name, value in settings.items() for word in (f"--{name}", value)]
    more = ["--requirepass", "hunter2", "--save", "900 1 300 10"]
    server = start(programs.redis(*arguments, *more, program=program))
    status, text = check(f"redis://{server.address}", password="hunter2")
    assert status == 0 and "--save-every 300" in text, text
    files = {"PASSWORD_FILE": secrets / "passwords", "SAVE_FILE": tmp_path / "cache"}
    ours = start(ostia_like(text, **files))
    assert redis.Redis(ours.host, ours.port, password="hunter2").config_get(*settings) == settings


@pytest.mark.parametrize("program", PEERS)
def test_passwords_and_a_user_who_may_only_run_info(start, program):
    user = ["--user", "watcher", "on", ">p@ss", "+info"]
    server = start(programs.redis("--requirepass", "hunter2", *user, program=program))
    for login, words in {"": "wants a login", ":wrong@": "password is wrong"}.items():
        status, text = check(f"redis://{login}{server.address}")
        assert status == 1 and words in text, text
    status, text = check(f"redis://:hunter2@{server.address}")
    assert status == 0 and "-Y" in text and "hunter2" not in text, text
    status, text = check(f"redis://watcher:p%40ss@{server.address}")
    assert status == 0 and "refuses CONFIG GET" in text and f"-p {server.port}" in text, text


def test_a_redis_with_tls(start, secrets):
    certificate, key = secrets / "cert.pem", secrets / "key.pem"
    tls = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate]
    fixed = ["redis-server", "--bind", programs.HOST, "--save", "", "--port", 0, *tls]
    server = start(programs.serving(lambda port: [*fixed, "--tls-port", port]))
    ours = ["--tls-ca", certificate, "--tls-cert", certificate, "--tls-key", key]
    status, text = check(f"rediss://{server.address}", *ours)
    assert status == 0 and "ssl_verify_mode=2" in text, text
    assert check(f"rediss://{start(ostia_like(text)).address}", *ours)[0] == 0


def test_memcacheds_flags_give_an_ostia_with_the_same_settings(start):
    flags = ["-m", 100, "-c", 77, "-I", "2m", "-M", "-F", "-X", "-A", "-o", "idle_timeout=300"]
    server = start(programs.memcached(*flags))
    theirs = Client((server.host, server.port), default_noreply=False)
    assert theirs.set("a", 1) and theirs.incr("a", 1) == 2
    status, text = check(f"memcached://app:secret@{server.address}")
    assert status == 0 and "writes, incr" in text, text
    assert theirs.stats()[b"cmd_set"] == 1
    like = start(ostia_like(text))
    ours = Client((like.host, like.port))
    names = b"maxbytes maxconns item_size_max evictions flush_enabled dump_enabled".split()
    for name in [*names, b"shutdown_command", b"idle_timeout", b"num_threads"]:
        assert ours.stats("settings")[name] == theirs.stats("settings")[name], name


def test_memcacheds_features_that_ostia_lacks(start):
    features = {
        "UDP": ["-U", programs.free_port()],
        "extstore": ["-o", "ext_page_size=8,ext_path=extstore:64m"],
        "`stats detail`": ["-D", ":"],
    }
    for feature, flags in features.items():
        status, text = check(f"memcached://{start(programs.memcached(*AS_US, *flags)).address}")
        lacking = [line.split(":")[0] for line in section(text, "Features in use that ostia lacks")]
        assert status == 1 and lacking == [feature], text


def test_memcached_with_passwords_or_only_the_binary_protocol(start, tmp_path):
    (tmp_path / "passwords").write_text("app:hunter2\n")
    server = start(programs.memcached(*AS_US, "-Y", tmp_path / "passwords"))
    status, text = check(f"memcached://{server.address}", "-u", "app", password="hunter2")
    assert status == 0 and "-Y PASSWORD_FILE" in text, text
    assert "password is wrong" in check(f"memcached://app:no@{server.address}")[1]
    status, text = check(f"memcached://{start(programs.memcached('-B', 'binary')).address}")
    assert status == 0 and "-B binary" in text, text


def test_memcached_with_sasl(start, tmp_path, monkeypatch):
    users = tmp_path / "users.db"
    (tmp_path / "memcached.conf").write_text(f"mech_list: plain\nsasldb_path: {users}\n")
    programs.run("saslpasswd2", "-p", "-c", "-a", "memcached", "-f", users, "app", stdin=b"hunter2")
    monkeypatch.setenv("SASL_CONF_PATH", str(tmp_path))
    server = start(programs.memcached(*AS_US, "-S"))
    status, text = check(f"memcached://{server.address}", "-u", "app", password="hunter2")
    assert status == 0 and "-Y PASSWORD_FILE" in text, text
    for login, words in {"": "wants a login", "app:wrong@": "password is wrong"}.items():
        status, text = check(f"memcached://{login}{server.address}")
        assert status == 1 and words in text, text
