"""Moving in from a real Redis and a real Valkey: by file, by MIGRATE, and live."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

import programs
from programs import HOST, wait_for

DATABASES = [0, 1, 15]
FAR_MS = 4_102_444_800_000
# On either side of each change in how a number or a length is written.
NUMBERS = [
    sign * 2**bits + step
    for bits in (7, 12, 15, 23, 31, 63)
    for sign in (1, -1)
    for step in (-1, 0)
]
LENGTHS = [0, 1, 63, 64, 125, 126, 4095, 4096, *range(16_377, 16_380), 70_000]
SCORES = ["0", "1.5", "-inf", "inf", "1e-300", "1e300", "9007199254740993", "0.1"]


def connect(server, db=0):
    client = redis.Redis(server.host, server.port, db, socket_timeout=60, protocol=2)
    # Replies are compared as they are sent.
    for name in set(client.response_callbacks) - {"INFO"}:
        del client.response_callbacks[name]
    return client


@pytest.fixture(params=["redis-server", "valkey-server"])
def source(request, start):
    flags = ["--enable-debug-command", "yes", "--repl-diskless-sync-delay", 0]
    return start(programs.redis(*flags, "--repl-backlog-size", "64mb", program=request.param))


def fill(server):
    """Gives the server a key of every encoding, with elements of every form."""
    rng, send = random.Random(1), connect(server).execute_command
    words = NUMBERS + [rng.randbytes(length) for length in LENGTHS] + [b"a" * 5000, b"007"]
    short = [word for word in words if len(str(word)) < 30]
    many = [f"element:{number}" for number in range(3000)]
    for number, word in enumerate(words):
        send("SET", f"string:{number}", word)
        send("SET", word[:60_000] if isinstance(word, bytes) else word, number, "PXAT", FAR_MS)
    for size, elements in [("small", short), ("large", words + many)]:
        send("RPUSH", f"list:{size}", *elements)
        send("SADD", f"set:{size}", *elements)
        send("HSET", f"hash:{size}", *[word for field in elements for word in (field, field)])
        send("ZADD", f"zset:{size}", *[w for it in elements for w in (rng.choice(SCORES), it)])
        send("PEXPIREAT", f"zset:{size}", FAR_MS)
    for bits in (15, 31, 63):
        send("SADD", f"set:{bits}", 0, 2**bits - 1, -(2**bits))
    send("CONFIG", "SET", "list-compress-depth", 1)
    send("DEBUG", "QUICKLIST-PACKED-THRESHOLD", 20_000)
    send("RPUSH", "list:compressed", *many, *words, *many)
    send("GEOADD", "places", 13.36, 38.11, "here")
    for db in DATABASES:
        connect(server, db).execute_command("SET", "where", db)
    found = {send("OBJECT", "ENCODING", key).decode() for key in send("KEYS", "*")}
    assert found >= {"int", "embstr", "raw", "listpack", "quicklist"}
    assert found >= {"intset", "hashtable", "skiplist"}


def contents(server):
    everything = {}
    for db in DATABASES:
        send = connect(server, db).execute_command
        for key in send("KEYS", "*"):
            kind = send("TYPE", key).decode()
            value = None
            if kind == "string":
                value = send("GET", key)
            elif kind == "list":
                value = send("LRANGE", key, 0, -1)
            elif kind == "set":
                value = set(send("SMEMBERS", key))
            elif kind == "hash":
                words = send("HGETALL", key)
                value = dict(zip(words[::2], words[1::2], strict=True))
            elif kind == "zset":
                words = send("ZRANGE", key, 0, -1, "WITHSCORES")
                value = list(zip(words[::2], map(float, words[1::2]), strict=True))
            everything[db, key] = (kind, value, send("PEXPIRETIME", key))
    return everything


def assert_same(ours, theirs):
    different = [key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)]
    shown = [(key, str(ours.get(key))[:300], str(theirs.get(key))[:300]) for key in different[:5]]
    assert not shown and len(theirs) > 2


def test_a_saved_file_leaves_no_key_different(source, start):
    fill(source)
    connect(source).execute_command("SAVE")
    ostia = start(programs.ostia("--import-rdb", source.log.parent / "dump.rdb"))
    assert_same(contents(ostia), contents(source))


def test_migrate_moves_every_key_here_and_dump_takes_it_back(source, ostia):
    fill(source)
    before = contents(source)
    for db in DATABASES:
        theirs, ours = connect(source, db).execute_command, connect(ostia, db).execute_command
        keys = theirs("KEYS", "*")
        assert theirs("MIGRATE", HOST, ostia.port, "", db, 60_000, "KEYS", *keys) == b"OK"
        assert theirs("DBSIZE") == 0
        for key in keys:
            # MIGRATE sends the time that is left, so the deadline slips a little.
            deadline = before[db, key][2]
            assert abs(ours("PEXPIRETIME", key) - deadline) < 60_000
            theirs("RESTORE", key, max(deadline, 0), ours("DUMP", key), "ABSTTL")
    assert_same(contents(source), before)


def test_migrate_leaves_a_key_that_we_cannot_hold_where_it_was(source, ostia):
    send = connect(source).execute_command
    send("XADD", "events", "*", "f", "v")
    with pytest.raises(redis.ResponseError, match='"events" is a stream'):
        send("MIGRATE", HOST, ostia.port, "events", 0, 60_000)
    assert send("EXISTS", "events") == 1


# A letter stands for one of a few keys of a type, `V` for a word, `N` for a small number and `T`
# for a few milliseconds. Many of these reach a replica as some other command.
WRITES = """
    SET s V | SET s N NX | SET s V XX GET | SET s N PX T | SET s V KEEPTTL | SET s V EX 900
    SETEX s 900 V | PSETEX s T N | SETNX s N | GETSET s N | GETDEL s | GETEX s PX T
    GETEX s PERSIST | MSET s N s V | MSETNX s N s N | MSETEX 2 s N s V EX 900 | APPEND s N
    SETRANGE s N V | INCR s | DECRBY s N | INCRBYFLOAT s 0.1 | INCREX s BYINT N PX T | SETBIT s N 1
    SET s V IFEQ N | DELEX s IFNE N | DELIFEQ s N | BITFIELD s INCRBY u8 N N | BITOP XOR s s s
    LPUSH l V V | RPUSH l V V V | LPUSHX l V | LPOP l | RPOP l N | LSET l 0 V | LREM l 0 V
    LINSERT l BEFORE V V | LTRIM l 0 30 | LMOVE l l LEFT RIGHT | RPOPLPUSH l l | LMPOP 2 l l LEFT
    BLPOP l 0.001 | BLMOVE l l RIGHT LEFT 0.001 | BLMPOP 0.001 1 l RIGHT COUNT 2
    HSET h V V V N | HMSET h V N | HSETNX h V N | HDEL h V | HINCRBY h V N | HINCRBYFLOAT h V 0.1
    HGETDEL h FIELDS 1 V | HSETEX h FIELDS 1 V N | HSETEX h FNX KEEPTTL FIELDS 2 V N V N
    SADD e V V N | SREM e V | SPOP e | SPOP e N | SMOVE e e V | SUNIONSTORE e e e
    SINTERSTORE e e e | SDIFFSTORE e e e | ZADD z N V 0.1 V | ZADD z GT CH N V | ZADD z INCR 0.3 V
    ZINCRBY z 0.7 V | ZREM z V | ZPOPMIN z | ZMPOP 2 z z MAX COUNT 2 | BZPOPMAX z 0.001
    ZREMRANGEBYRANK z 0 0 | ZREMRANGEBYSCORE z N N | ZUNIONSTORE z 2 z e WEIGHTS 0.5 0.25
    ZINTERSTORE z 2 z z AGGREGATE MAX | ZDIFFSTORE z 2 z z | ZRANGESTORE z z 0 N | GEOADD z N N V
    PEXPIRE * T | PEXPIRE * T | EXPIRE * 900 GT | EXPIRE * 900 | EXPIRE * -1 | PERSIST * | PERSIST *
    DEL * | UNLINK * * | RENAME l l | RENAMENX h h | COPY z z REPLACE | COPY e e DB 1 | MOVE * 15
    SORT e ALPHA STORE l | PUBLISH news V
"""


def write_until(done, server, seed):
    """Returns the number of writes that the server took."""
    rng, taken = random.Random(seed), 0
    forms = [form.split() for line in WRITES.strip().splitlines() for form in line.split("|")]
    clients = [connect(server, db) for db in DATABASES]

    def word(form):
        form = rng.choice("slhez") if form == "*" else form
        if form in "slhez":
            return f"{form}:{rng.randrange(25)}"
        choices = {"V": f"v{rng.randrange(20)}", "N": rng.randrange(9), "T": rng.randrange(1, 40)}
        return choices.get(form, form)

    while not done.is_set():
        client = rng.choice(clients)
        pipeline = client.pipeline(transaction=rng.random() < 0.2)
        for form in rng.choices(forms, k=10):
            command = [word(part) for part in form]
            if rng.random() < 0.1:
                script = "redis.call('incr', 'scripts') return redis.call(unpack(ARGV))"
                command = ["EVAL", script, 0, *command]
            pipeline.execute_command(*command)
        if payload := client.execute_command("DUMP", key := word("*")):
            pipeline.execute_command("RESTORE", key + "'", 900_000, payload, "REPLACE")
        if rng.random() < 0.002 and client is not clients[0]:
            pipeline.execute_command("FLUSHDB")
        try:
            replies = pipeline.execute(raise_on_error=False)
            taken += sum(not isinstance(reply, Exception) for reply in replies)
        except redis.ResponseError:
            # A transaction with a command that this server lacks.
            continue
    return taken


def link(ostia):
    return connect(ostia).info("replication")


def follow(ostia, source):
    connect(ostia).execute_command("REPLICAOF", HOST, source.port)
    wait_for(lambda: link(ostia)["master_link_status"] == "up")


def catch_up(source):
    client = connect(source).client()
    client.execute_command("INCR", "caught-up")
    assert client.execute_command("WAIT", 1, 20_000) == 1


@pytest.mark.parametrize("diskless", ["yes", "no"])
def test_a_live_import_under_writes_leaves_no_key_different(source, ostia, diskless):
    fill(source)
    theirs, done = connect(source), threading.Event()
    # The copy is slow, so that deadlines in it pass before the writes that extend them arrive.
    settings = ["repl-diskless-sync", diskless, "rdb-key-save-delay", 1000]
    theirs.execute_command("CONFIG", "SET", *settings)

    def let_writes_pass():
        first = theirs.info("stats")["total_commands_processed"]
        wait_for(lambda: theirs.info("stats")["total_commands_processed"] > first + 4000)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write_until, done, source, seed) for seed in range(2)]
        try:
            let_writes_pass()
            follow(ostia, source)
            let_writes_pass()
            catch_up(source)
            assert theirs.execute_command("CLIENT", "KILL", "TYPE", "replica") == 1
            let_writes_pass()
        finally:
            done.set()
        assert sum(writer.result() for writer in writers) > 3000
    # The short deadlines pass, so that no key expires between the two readings.
    time.sleep(0.05)
    catch_up(source)
    stats = theirs.info("stats")
    assert (stats["sync_full"], stats["sync_partial_ok"]) == (1, 1)
    expected = contents(source)
    assert_same(contents(ostia), expected)

    with pytest.raises(redis.ReadOnlyError):
        connect(ostia).execute_command("SET", "k", "v")
    connect(ostia).execute_command("REPLICAOF", "NO", "ONE")
    assert_same(contents(ostia), expected)
    assert connect(ostia).execute_command("SET", "k", "v") == b"OK"


def test_a_live_import_stops_at_what_we_lack_unless_that_is_skipped(source, start):
    send = connect(source).execute_command
    send("MSET", "a", 1, "b", 2, "c", 3)
    send("XADD", "old-events", "*", "f", "v")
    strict, lenient = start(programs.ostia()), start(programs.ostia("--import-skip", "types"))
    connect(strict).execute_command("REPLICAOF", HOST, source.port)
    wait_for(lambda: '"old-events" (a stream)' in strict.log.read_text())
    wait_for(lambda: "--import-skip types" in str(link(strict)))

    follow(lenient, source)
    send("XADD", "events", "*", "f", "v")
    send("RENAME", "old-events", "renamed")
    send("PFADD", "visitors", "x")
    lost = {b"events", b"renamed", b"visitors"}
    if send("COMMAND", "INFO", "HEXPIRE") != [None]:
        send("HSET", "cart", "item", 1, "other", 2)
        send("HEXPIRE", "cart", 900, "FIELDS", 1, "item")
        send("HSET", "cart", "more", 3)
        lost.add(b"cart")
    for step in range(2):
        catch_up(source)
        kept = {name: value for name, value in contents(source).items() if name[1] not in lost}
        assert_same(contents(lenient), kept)
        if step == 0:
            # These leave no doubt what the keys hold, so they are followed again.
            send("DEL", "events")
            send("RPUSH", "events", "x")
            send("SET", "visitors", "none")
            lost -= {b"events", b"visitors"}
    assert '"old-events" (a stream)' in lenient.log.read_text()


def test_swapping_databases_brings_a_new_copy(source, ostia):
    fill(source)
    follow(ostia, source)
    connect(source).execute_command("SWAPDB", 0, 1)
    wait_for(lambda: connect(source).info("stats")["sync_full"] == 2)
    catch_up(source)
    assert_same(contents(ostia), contents(source))
