"""Sends ostia and memcached the same seeded random requests and compares every reply.

The peer is the first memcached on PATH. If that is older than 1.6.45, requests keep to what the two
agree on, and the transcripts cover the rest. Three things may differ, and are normalised: CAS
values (but not when they change), the passing seconds, and the spaces with which memcached pads a
number that has shrunk.

OSTIA_DIFFERENTIAL_SEEDS sets how many seeds to run.
"""

import os
import random
import re
import struct
import time
from collections import defaultdict, deque

import pytest

import programs

SEEDS = range(int(os.environ.get("OSTIA_DIFFERENTIAL_SEEDS", 4)))
REQUESTS = 4000

# Only counter keys ever hold numbers. memcached rewrites a number in place or not as its
# background threads allow. That shows in the size, in meta's marks and in whether `ma T` takes
# effect, so none is tried on a counter. From 2**63 up it sometimes calls a number non-numeric.
WORD_KEYS = [b"a", b"b", b"caf\xc3\xa9", b"k" * 250]
COUNTER_KEYS = [b"n1", b"n2"]
NUMBERS = [0, 1, 9, 10, 99, 2**32, 10**15]
FLAGS = [0, 0, 1, 65536, 2**32 - 1]
UNISSUED_CAS = 2**64 - 2


class Peer:
    """A connection to one server, and the CAS values that it has handed out."""

    def __init__(self, server):
        self.socket = server.connect()
        self.replies = self.socket.makefile("rb")
        self.tokens = defaultdict(list)

    def name_token(self, key, token):
        """Names a CAS value by how many others the key has shown before it."""
        if token == 0:
            return "no cas"
        if token not in self.tokens[key]:
            self.tokens[key].append(token)
        return f"cas #{self.tokens[key].index(token)}"

    def token(self, key, age):
        tokens = self.tokens[key]
        return tokens[-1 - age] if age < len(tokens) else UNISSUED_CAS

    def read_value(self, key, length):
        block = self.replies.read(int(length) + 2)
        assert block.endswith(b"\r\n")
        return unpadded(key, block[:-2])

    def ask_text(self, key, request):
        request = re.sub(rb"<cas (\d)>", lambda age: b"%d" % self.token(key, int(age[1])), request)
        self.socket.sendall(request + b"mn\r\n")
        reply = []
        while (line := self.replies.readline()) != b"MN\r\n":
            assert line.endswith(b"\r\n"), f"{line} after {request}"
            match line[:-2].split(b" "):
                case [b"VALUE", name, flags, length, *token]:
                    tokens = [self.name_token(name, int(it)) for it in token]
                    reply.append((name, flags, tokens, self.read_value(name, length)))
                case [b"VA", length, *flags]:
                    reply.append((self.meta_flags(key, flags), self.read_value(key, length)))
                case [b"HD" | b"EN" | b"NS" | b"EX" | b"NF" as code, *flags]:
                    reply.append((code, self.meta_flags(key, flags)))
                case _:
                    reply.append(line)
        return reply

    def meta_flags(self, key, flags):
        def normalised(flag):
            if flag.startswith(b"c"):
                return self.name_token(key, int(flag[1:]))
            if flag.startswith(b"t") and flag != b"t-1":
                return f"about {round(int(flag[1:]), -3)} s"
            return flag

        return [normalised(flag) for flag in flags]

    def ask_binary(self, key, request):
        opcode, extras, value, cas_age = request
        cas = 0 if cas_age is None else self.token(key, cas_age)
        self.socket.sendall(frame(opcode, extras, key, value, cas) + frame(NOOP))
        reply = []
        while True:
            header = HEADER.unpack(self.replies.read(HEADER.size))
            magic, opcode, key_length, extras_length, kind, status, length, opaque, cas = header
            body = self.replies.read(length)
            if opcode == NOOP:
                return reply
            if opcode in BINARY_READS:
                body = unpadded(key, body)
            token = self.name_token(key, cas)
            reply.append((magic, opcode, key_length, extras_length, kind, status, opaque, token))
            reply.append(body)


def unpadded(key, value):
    return value.rstrip(b" ") if key in COUNTER_KEYS else value


HEADER = struct.Struct(">BBHBBHIIQ")
NOOP = 0x0A
BINARY_GETS = [0x00, 0x09, 0x0C, 0x0D]
BINARY_TOUCHES = [0x1C, 0x1D, 0x1E, 0x23, 0x24]
BINARY_READS = BINARY_GETS + BINARY_TOUCHES
BINARY_STORES = [0x01, 0x02, 0x03, 0x11, 0x12, 0x13]
BINARY_JOINS = [0x0E, 0x0F, 0x19, 0x1A]
BINARY_COUNTS = [0x05, 0x06, 0x15, 0x16]
BINARY_DELETES = [0x04, 0x14]
BINARY_FLUSHES = [0x08, 0x18]


def frame(opcode, extras=b"", key=b"", value=b"", cas=0):
    body = extras + key + value
    return HEADER.pack(0x80, opcode, len(key), len(extras), 0, 0, len(body), 0xC0FFEE, cas) + body


class Requests(random.Random):
    """Each of `text`, `meta` and `binary` returns a key and a request that names it."""

    def __init__(self, seed, is_current):
        super().__init__(seed)
        self.is_current = is_current

    def key(self):
        return self.choice(WORD_KEYS + COUNTER_KEYS)

    def value(self, key):
        if key in COUNTER_KEYS:
            odd = [b"", b"x", b"-1", b"007", b"18446744073709551616"]
            return self.choice([b"%d" % number for number in NUMBERS] + odd)
        length = self.choice([0, 1, 5, 30, 300, 20_000])
        return (b"x\r\nEND\r\n" + self.randbytes(length))[:length]

    def lasting_expiry(self):
        return self.choice([0, 0, 2000, 5000, 2592000, int(time.time()) + 8000])

    def expiry(self):
        return self.choice([-1, 2592001]) if self.random() < 0.1 else self.lasting_expiry()

    def cas(self):
        return b"<cas %d>" % self.choice([0, 0, 0, 1, 2])

    def some(self, *flags):
        return [flag for flag in flags if self.random() < 0.35]

    def text(self):
        key = self.key()
        value = self.value(key)
        end = self.choice([b"", b"", b"", b" ", b" noreply"]) + b"\r\n"
        item = b"%s %d %d %d" % (key, self.choice(FLAGS), self.expiry(), len(value))
        keys = b" ".join(self.key() for _ in range(self.choice([1, 1, 3, 40])))
        stores = [b"set", b"add", b"replace"] + [b"append", b"prepend"] * (key in WORD_KEYS)
        delta = self.choice([b"%d" % number for number in NUMBERS] + [b"x", b"-1"])
        choices = {
            b"%s %s%s%s\r\n" % (self.choice(stores), item, end, value): 30,
            b"cas %s %s%s%s\r\n" % (item, self.cas(), end, value): 10,
            b"%s %s\r\n" % (self.choice([b"get", b"gets"]), keys): 20,
            b"%s %d %s\r\n" % (self.choice([b"gat", b"gats"]), self.expiry(), keys): 5,
            b"%s %s %s%s" % (self.choice([b"incr", b"decr"]), key, delta, end): 15,
            b"touch %s %d%s" % (key, self.expiry(), end): 5,
            b"delete %s%s" % (key, end): 5,
            b"delete %s 10%s" % (key, end): 1 * self.is_current,
            b"mg %s t f\r\n" % key: 10,
            b"flush_all%s" % end: 0.5,
            b"frobnicate %s\r\n" % key: 0.5,
        }
        return key, self.choices(list(choices), list(choices.values()))[0]

    def meta(self):
        key = self.key()
        is_word = key in WORD_KEYS
        expiry = b"T%d" % self.lasting_expiry()
        create = b"N%d" % self.lasting_expiry()
        compare = b"C" + self.cas()
        client_flags = b"F%d" % self.choice(FLAGS)
        flags = self.some(b"k", b"q", b"Oopaque", b"Proute")
        command = self.choice([b"mg", b"mg", b"mg", b"ms", b"ms", b"md", b"ma"])
        words, data = [command, key], b""
        if command == b"mg":
            flags += self.some(b"v", b"c", b"f", b"t", b"u", expiry)
            flags += self.some(b"s", b"h", b"R3500", create) * is_word
            flags += self.some(compare) * self.is_current
        elif command == b"ms":
            value = self.value(key)
            words, data = [command, key, b"%d" % len(value)], value + b"\r\n"
            mode = self.choice([b"MS", b"ME", b"MR"] + [b"MA", b"MP"] * is_word)
            if self.is_current:
                mode += self.choice([b"", b"", b"ET"])
                flags += self.some(b"s", create) * is_word
            flags += self.some(b"c", b"T%d" % self.expiry(), mode, client_flags, compare)
            flags += self.some(b"I") * is_word
        elif command == b"md":
            flags += self.some(expiry, compare) + self.some(b"I") * is_word
            flags += self.some(b"x", client_flags) * self.is_current
        else:
            mode = self.choice([b"MI", b"M+", b"MD", b"M-"])
            flags += self.some(b"v", b"t", b"c", b"D%d" % self.choice(NUMBERS), mode)
            flags += self.some(compare, create, b"J%d" % self.choice(NUMBERS)) * (not is_word)
            if b"q" in flags and create in flags and not self.is_current:
                flags.remove(b"q")
        if self.is_current and self.random() < 0.02:
            # One fault a request: of several, the two servers may name different ones.
            bad = self.choice([b"z", b"Tx", b"Cx", b"Fx", b"Jx", b"Dx", b"M", b"MZ"])
            flags = [flag for flag in flags if flag[0] != bad[0]] + [bad]
        self.shuffle(flags)
        return key, b" ".join(words + flags) + b"\r\n" + data

    def binary(self):
        key = self.key()
        opcodes = BINARY_READS + BINARY_STORES * 2 + BINARY_COUNTS + BINARY_DELETES
        opcode = self.choice(opcodes + BINARY_JOINS * (key in WORD_KEYS))
        expiry = struct.pack(">I", max(self.expiry(), 0))
        cas_age = self.choice([None, None, None, 0, 0, 1])
        if self.random() < 0.005:
            return b"", (self.choice(BINARY_FLUSHES), self.choice([b"", bytes(4)]), b"", None)
        if opcode in BINARY_STORES:
            extras = struct.pack(">I", self.choice(FLAGS)) + expiry
            return key, (opcode, extras, self.value(key), cas_age)
        if opcode in BINARY_JOINS:
            return key, (opcode, b"", self.value(key), cas_age)
        if opcode in BINARY_COUNTS:
            create = key in COUNTER_KEYS and self.random() < 0.5
            numbers = struct.pack(">QQ", self.choice(NUMBERS), self.choice(NUMBERS))
            return key, (opcode, numbers + (expiry if create else b"\xff" * 4), b"", cas_age)
        return key, (opcode, expiry if opcode in BINARY_TOUCHES else b"", b"", cas_age)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("protocols", ["text", "meta", "binary", "text meta binary"])
def test_replies_match_memcached(ostia, memcached, protocols, seed):
    version = programs.run("memcached", "--version").split()[1]
    requests = Requests(seed, is_current=[int(it) for it in version.split(".")] >= [1, 6, 45])
    line_peers = [Peer(ostia), Peer(memcached)]
    binary_peers = [Peer(ostia), Peer(memcached)]
    for line_peer, binary_peer in zip(line_peers, binary_peers, strict=True):
        binary_peer.tokens = line_peer.tokens
    history = defaultdict(lambda: deque(maxlen=8))
    for _ in range(REQUESTS):
        protocol = requests.choice(protocols.split())
        key, request = getattr(requests, protocol)()
        if protocol == "binary":
            ours, theirs = (peer.ask_binary(key, request) for peer in binary_peers)
        else:
            ours, theirs = (peer.ask_text(key, request) for peer in line_peers)
        history[key].append(f"{abridged(request)} -> {abridged(theirs)}")
        assert ours == theirs, "\n".join([f"ostia: {abridged(ours)}", *history[key]])
    # memcached counts its other protocols' commands unevenly.
    if protocols == "text":
        assert command_counts(line_peers[0]) == command_counts(line_peers[1])


def command_counts(peer):
    names = rb"cmd_(get|set|touch|flush)|cas_badval|(get|delete|incr|decr|cas|touch)_(hits|misses)"
    lines = peer.ask_text(b"", b"stats\r\n")
    return sorted(line for line in lines if re.match(rb"STAT (%s) " % names, line))


def abridged(message):
    return repr(message).replace("k" * 250, "k*250")[:200]
