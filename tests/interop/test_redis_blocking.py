"""Compares blocking pops with Redis's: who is served, with what, and what is left."""

import random

import pytest

from test_redis_differential import SEEDS, WORDS, Peer, expand, pair, templates  # noqa: F401

WAITERS = 6

VOCABULARY = WORDS | {
    "k": ["a", "b", "c"],
    "ks": ["1 <k>", "2 <k> <k>"],
    "side": ["LEFT", "right"],
    "extreme": ["MIN", "max"],
    "some": ["COUNT 1", "count 3"],
    "pair": ["<small> <field>"],
    "wait": ["0", "1", "0.5", "1e3", "0x10", "-0.0001", "-1", "x", "", "inf", "1e30", "<awkward>"],
}
POPS = """
    BLPOP <k> <k>? 0 | BRPOP <k> <k>? 0 | BLMPOP 0 <ks> <side> <some>? | BRPOPLPUSH <k> <k> 0
    BLMOVE <k> <k> <side> <side> 0 | BZPOPMIN <k> <k>? 0 | BZPOPMAX <k> 0
    BZMPOP 0 <ks> <extreme> <some>?
"""
# No write here replaces a value of another type in place, as Redis then serves nobody.
WRITES = """
    RPUSH <k> <small> <small>* | LPUSH <k> <small> | ZADD <k> <pair> <pair>* | DEL <k> | DEL <k> <k>
    RENAME <k> <k> | COPY <k> <k> | LMOVE <k> <k> <side> <side> | SET <k> text
    FLUSHDB
"""
WITHOUT_WAITING = """
    BLPOP <k>* <wait> | BRPOP <k> <wait> | BLMPOP <wait> <keys> <end> <most>?
    BLMOVE <k> <k> <end> <end> <wait> | BRPOPLPUSH <k> <k> <wait> | BZPOPMIN <k>* <wait>
    BZPOPMAX <k> <k> <wait> | BZMPOP <wait> <keys> <extreme> <most>?
"""


class Side:
    """One server's writer, and its clients that block."""

    def __init__(self, server, protocol):
        self.writer = Peer(server, protocol)
        self.waiters = [Peer(server, protocol) for _ in range(WAITERS)]
        self.ids = [int(waiter.ask("CLIENT", "ID")[1]) for waiter in self.waiters]
        self.pending = set()

    def is_blocked(self, at):
        return b" flags=b " in self.writer.ask("CLIENT", "LIST", "ID", self.ids[at])[1]

    def pop(self, at, words):
        """Returns once the command has been answered or has blocked."""
        self.waiters[at].send(*words)
        self.pending.add(at)
        while not (self.waiters[at].has_reply() or self.is_blocked(at)):
            pass

    def served(self):
        done = {at for at in self.pending if not self.is_blocked(at)}
        self.pending -= done
        return {at: self.waiters[at].read() for at in done}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("protocol", [2, 3])
def test_the_same_clients_are_served_with_the_same_elements(ostia, redis_server, protocol, seed):
    rng, sides = random.Random(seed), [Side(ostia, protocol), Side(redis_server, protocol)]
    served = 0
    for _ in range(1200):
        at, answers = rng.randrange(WAITERS), []
        is_pop = at not in sides[0].pending
        words = expand(rng.choice(templates(POPS if is_pop else WRITES)), rng, VOCABULARY)
        reason = rng.choice([None] * 8 + ["TIMEOUT", "ERROR"])
        for side in sides:
            if is_pop:
                reply = side.pop(at, words)
            elif reason:
                reply = side.writer.ask("CLIENT", "UNBLOCK", side.ids[at], reason)
                while side.is_blocked(at):
                    pass
            else:
                reply = side.writer.ask(*words)
            left = [side.writer.ask("LRANGE", key, 0, -1) for key in VOCABULARY["k"]]
            answers.append((reply, side.served(), left))
        assert answers[0] == answers[1], words
        served += 0 if is_pop or reason else len(answers[0][1])
    assert served > 50


@pytest.mark.parametrize("seed", SEEDS)
def test_in_transactions_and_scripts_the_replies_are_the_same(pair, seed):  # noqa: F811
    rng = random.Random(seed)
    for _ in range(1500):
        words = expand(rng.choice(templates(WITHOUT_WAITING, WRITES)), rng, VOCABULARY)
        if rng.randrange(2):
            pair.agree("EVAL", "return redis.pcall(unpack(ARGV))", 0, *words, name=words[0])
        else:
            for each in (["MULTI"], words, ["EXEC"]):
                pair.agree(*each)
