"""The Lua libraries that ostia writes itself, and the flags of a shebang, beside Redis's."""

import json
import os
import random
import re
import select

import pytest
import redis

import programs
from test_redis_differential import SEEDS, Pair, Peer

ROUNDS = 1500

# Defines outcome(), which gives a call's results without loss, or else its error. Redis starts an
# error with its place, and does not know the name of a function that pcall has called.
OUTCOME = """
    local function show(value)
        if type(value) == 'number' then
            return value ~= value and 'nan' or string.format('%.17g', value)
        end
        if type(value) ~= 'table' then return type(value) .. ' ' .. tostring(value) end
        local entries = {}
        for key, entry in pairs(value) do
            entries[#entries + 1] = show(key) .. '=' .. show(entry)
        end
        table.sort(entries)
        return '{' .. table.concat(entries, ',') .. '}'
    end
    local function report(succeeded, ...)
        if not succeeded then
            return (tostring((...)):gsub('^user_script:%d+: ', ''):gsub(" to '.-'", ''))
        end
        local shown = {...}
        for at = 1, select('#', ...) do shown[at] = show(shown[at]) end
        return shown
    end
    local function outcome(...) return report(pcall(...)) end
"""

EDGES = [0, 1, 31, 32, 127, 128, 255, 256, 2**15, 2**16, 2**31, 2**32, 2**53, 2**62]
FRACTIONS = ["0.5", "0.1", "-2.75", "1e-40", "1e-320", "3.4e38", "1e300", "1/0", "-1/0"]
FIELDS = [*"bBhHlLTiIfdxsc <>!", "c0", "c3", "Bc0", "i1", "i3", "I5", "i8", "I9", "i16", "!2", "!4"]
BAD_FIELDS = ["z", " 7", "?", "!3", "!0", "i33", "c99999999999", "\0"]


@pytest.fixture
def pair(ostia, redis_server):
    return Pair(ostia, redis_server, 2)


def whole_number(rng):
    return str(rng.choice([1, -1]) * rng.choice(EDGES) + rng.randint(-1, 1))


def lua_string(rng):
    size = rng.choice([0, 1, 3, 3, 5, 31, 32, 255, 256])
    return f"('{rng.choice(['a', '7', chr(92) + '0', chr(92) + '255'])}'):rep({size})"


def lua_value(rng, depth=0):
    """A table has at most one key outside its array, since the order of several is Lua's own."""
    match rng.randrange(7 if depth < 3 else 4):
        case 0:
            return whole_number(rng)
        case 1:
            return rng.choice([*FRACTIONS, "2^63", "-2^63", "2^64", "-(#ARGV * 0)"])
        case 2:
            return lua_string(rng)
        case 3:
            return rng.choice(["true", "false", "nil", "type", "cjson.null"])
        case 4:
            key = rng.choice(["'k'", 0, 1, 2, -1, 1.5, 2**32 + 1, "true", "{}"])
            return f"{{[{key}] = {lua_value(rng, depth + 1)}}}"
    size = rng.choice([0, 1, 2, 3, 15, 16] if depth == 0 else [0, 1, 2])
    return "{" + ", ".join(lua_value(rng, depth + 1) for _ in range(size)) + "}"


@pytest.mark.parametrize("seed", SEEDS)
def test_struct_packs_and_unpacks_the_same(pair, seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        fields = rng.choices(FIELDS * 6 + BAD_FIELDS, k=rng.randrange(6))
        values = []
        for letter in re.findall("[bBhHlLTiIfdsc]", "".join(fields)):
            fitting = [whole_number(rng), "2.75", "-2.75", "'12'"]
            if letter in "fdsc":
                fitting = FRACTIONS if letter in "fd" else [lua_string(rng), "'abcd'", "1234"]
            values.append(rng.choice(fitting if rng.random() < 0.97 else ["nil", "{}", "'x'"]))
        # Redis names the argument after the one that is too short.
        script = f"""{OUTCOME}
            local packed = outcome(struct.pack, {", ".join(["ARGV[1]", *values])})
            return {{
                type(packed) == 'string' and packed:match('string too short') or packed,
                outcome(struct.unpack, ARGV[1], ARGV[2], ARGV[3]), outcome(struct.size, ARGV[1]),
            }}"""
        data = "".join(rng.choices("\0\0\1\2\x7f\x80\xffa3", k=rng.randrange(40)))
        position = rng.choice([[], [], [rng.randint(0, len(data) + 1)]])
        # What Redis makes of a length of 2^64 or more is up to its C compiler.
        if re.search("[fdLT].*c0", "".join(fields)):
            data = "\0" * len(data)
        pair.agree("EVAL", script, 0, "".join(fields), data, *position)


@pytest.mark.parametrize("seed", SEEDS)
def test_cmsgpack_packs_the_same_and_reads_it_back(pair, seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS):
        values = ", ".join(lua_value(rng) for _ in range(rng.randint(1, 3)))
        script = f"""{OUTCOME}
            local packed = cmsgpack.pack({values})
            return {{packed, outcome(cmsgpack.unpack, packed)}}"""
        pair.agree("EVAL", script, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_cmsgpack_reads_any_bytes_the_same(pair, seed):
    rng = random.Random(seed)
    script = f"""{OUTCOME} return {{
        outcome(cmsgpack.unpack, ARGV[1]), outcome(cmsgpack.unpack_one, ARGV[1], ARGV[3]),
        outcome(cmsgpack.unpack_limit, ARGV[1], ARGV[2], ARGV[3]),
    }}"""
    common = [0, 0, 0, 1, 2, 0x7F, 0x80, 0x81, 0x90, 0x91, 0x92, 0xA0, 0xA2, 0xE0, 0xFF]
    for _ in range(ROUNDS * 2):
        data = bytes(rng.choices(common * 5 + list(range(0xC0, 0xE0)), k=rng.randrange(16)))
        offset = rng.choice([[], [0], [1], [3], [9]])
        pair.agree("EVAL", script, 0, data.decode("latin-1"), rng.randrange(4), *offset)


EDGE_CASES = r"""
    local t = {} t[1] = t return cmsgpack.pack(t)
    local t = {} t.self = t return outcome(cmsgpack.unpack, cmsgpack.pack(t))
    local t = {} for i = 1, 70000 do t[i] = i end return redis.sha1hex(cmsgpack.pack(t))
    local t = {} for i = 1, 70000 do t['k' .. i] = i end
        local packed = cmsgpack.pack(t)
        return {#packed, packed:sub(1, 5), cmsgpack.unpack(packed).k9}
    return {cmsgpack.pack(('x'):rep(65535)):sub(1, 4), cmsgpack.pack(('x'):rep(65536)):sub(1, 6)}
    return outcome(cmsgpack.unpack, cmsgpack.pack({a = 1, b = {2, 3}, [4] = 'c'}, 0 / 0))
    return cmsgpack.pack(setmetatable({}, {__index = function() return 1 end}))
    return {outcome(cmsgpack.pack), outcome(cmsgpack.unpack, {}), outcome(cmsgpack.unpack, 12)}
    return {outcome(cmsgpack.unpack, '\207' .. ('\255'):rep(8)), outcome(cmsgpack.unpack, '')}
    return outcome(cmsgpack.unpack, '\221\255\255\255\255')
    return outcome(cmsgpack.unpack, '\129\192\1')
    return {(pcall(cmsgpack.unpack_one, 'a', -1)), (pcall(cmsgpack.unpack_limit, 'a', -1))}
    return {(pcall(cmsgpack.unpack, ('\144'):rep(9000))), #{cmsgpack.unpack(('\144'):rep(7000))}}
    return (pcall(struct.unpack, ('c'):rep(9000), ('x'):rep(9000)))
    return {(pcall(struct.unpack, 'b', 'x', -1)), outcome(struct.unpack, 'b', 'x', 9)}
    local t = {} for i = 1, 3900 do t[i] = 'v' .. i end
        return {#cmsgpack.pack(unpack(t)), #struct.pack(('s'):rep(3900), unpack(t))}
    return outcome(struct.unpack, 'dLc0', struct.pack('dLc0', 1700000000123, 5, 'value'))
    return {struct.pack('L', 2^63), outcome(struct.unpack, 'sc0', '2\0abc'), struct.size('!bi0c9d')}
    return {cmsgpack._NAME, cmsgpack._VERSION}
"""


def test_edge_cases_of_both_libraries_are_the_same(pair):
    for script in re.split(r"\n    (?! )", EDGE_CASES)[1:]:
        pair.agree("EVAL", OUTCOME + script, 0)


def real_number(rng):
    """Many are near a tie, or near a power of ten."""
    digits = rng.choice([rng.randrange(10 ** rng.randint(1, 17)), 10 ** rng.randint(1, 17) - 1])
    return f"{rng.choice(['', '-'])}{digits}{rng.choice(['', '5'])}e{rng.randint(-22, 4)}"


@pytest.mark.parametrize("seed", SEEDS)
def test_numbers_are_read_and_written_the_same(pair, seed):
    rng = random.Random(seed)
    script = f"""{OUTCOME}
        local json, shown = cjson.new(), {{}}
        json.encode_number_precision(ARGV[1])
        for at = 2, #ARGV do
            local n = tonumber(ARGV[at])
            shown[at - 1] = {{
                show(n), tostring(n), table.concat({{n}}), string.len(n), bit.tohex(n),
                ('%f %.0f %.2f %g %.' .. ARGV[1] .. 'g'):format(n, n, n, n, n),
                json.encode(n), show(cjson.decode(ARGV[at])), show(tonumber(tostring(n))),
            }}
        end
        return shown"""
    for _ in range(ROUNDS // 5):
        numbers = [real_number(rng) for _ in range(50)]
        pair.agree(
            "EVAL", script, 0, rng.randint(1, 14), *numbers, whole_number(rng), "-0", "0.125"
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_string_format_gives_the_same(pair, seed):
    rng = random.Random(seed)
    parts = [["", "", "-", "0", "+", "00", "-0"], ["", "", "1", "7", "20", "100"]]
    parts += [["", "", "", ".", ".0", ".3", ".15", ".20"], "ddissffgxXceq%z"]
    for _ in range(ROUNDS * 2):
        formats = ["%" + "".join(map(rng.choice, parts)) for _ in range(rng.randrange(3))]
        choices = [whole_number(rng), real_number(rng), lua_string(rng), "'12'", "1/0", "nil"]
        values = ", ".join(["ARGV[1]", *rng.choices(choices, [5, 5, 2, 1, 1, 1], k=2)])
        pair.agree(
            "EVAL", f"{OUTCOME} return outcome(string.format, {values})", 0, "|".join(formats)
        )


CALLS = """
    string.sub(S,I,I) string.sub(S,I) string.byte(S,I,I) string.byte(S,I) string.byte(S)
    string.rep(S,I) string.upper(S) string.lower(S) string.reverse(S) string.len(S) string.char(I,I)
    string.find(S,S,I) string.find(S,S,I,true) string.match(S,'.',I) string.gsub(S,S,S,I)
    table.concat(T) table.concat(T,S) table.concat(T,S,I,I) table.getn(T) table.maxn(T)
    table.insert(T,S) table.insert(T,I,S) table.insert(T) table.remove(T) table.remove(T,I)
    table.sort(T) unpack(T) unpack(T,I) unpack(T,I,I) next(T) next(T,I) rawset(T,I,S) rawset(T,S)
    tonumber(S) tonumber(S,16) tonumber() tostring(S) tostring(I) type(S) type(I) type(T) type()
    math.floor(I) math.ceil(I) math.abs(I) math.sqrt(I) math.max(I,I,I) math.min(I,I) math.max()
    bit.band(I,I) bit.bor(I,I,I) bit.bxor(I) bit.bnot(I) bit.bswap(I) bit.tobit(I) bit.tohex(I,3)
    bit.lshift(I,I) bit.rshift(I,I) bit.arshift(I,I) bit.rol(I,I) bit.ror(I,I) bit.tohex(I,-9)
    redis.sha1hex(S) redis.sha1hex() redis.setresp(I) redis.set_repl(I) redis.log(I,S)
"""
ARGUMENTS = {
    "S": [
        "''",
        "'a'",
        "'aBc'",
        "'bab aab'",
        "'12'",
        "' 1.5 '",
        "'0x1f'",
        "'1.'",
        "'1e'",
        "7.5",
        "nil",
    ],
    "I": [*map(str, range(-5, 9)), "65", "256", "2.5", "-1.5", "'2'", "'x'", "nil"],
    "T": ["{}", "{3,1,2}", "{'b','','ab','a'}", "{1,2,3,4,5,[6]=6,[9.5]=1}", "{2,1.5,-1,2}", "nil"],
}


@pytest.mark.parametrize("seed", SEEDS)
def test_library_functions_give_the_same_for_any_arguments(pair, seed):
    rng = random.Random(seed)
    for _ in range(ROUNDS * 3):
        name, kinds = rng.choice(CALLS.split()).removesuffix(")").split("(")
        values = [rng.choice(ARGUMENTS.get(kind, [kind])) for kind in kinds.split(",") if kind]
        words = [name, "first", *values[1:]] if values else [name]
        script = f"""{OUTCOME} local first = {(values or ["nil"])[0]}
            return {{outcome({", ".join(words)}), show(first)}}"""
        pair.agree("EVAL", script, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_patterns_match_the_same_in_long_texts(pair, seed):
    rng = random.Random(seed)
    items = [*"ab .", "%a", "%S", "%d", "%.", "[^ ]", "[a]", "[%w.]", "[^a-b%s]", "ab", "aab"]
    script = f"""{OUTCOME} local text, pattern, found = ARGV[1], ARGV[2], {{}}
        local function nested(capture) return (tostring(capture):gsub('a', {{a = 1}})) end
        for first, second in text:gmatch(pattern) do found[#found + 1] = {{first, second}} end
        return {{
            found, outcome(string.find, text, pattern), outcome(string.gsub, text, pattern, '<%1>'),
            outcome(string.gsub, text, pattern, nested),
            outcome(string.gsub, text, pattern, setmetatable({{}}, {{__index = {{a = 'A'}}}})),
        }}"""
    for _ in range(ROUNDS):
        text = "".join(rng.choice("aab 1.") * rng.choice([1, 1, 1, 2, 20]) for _ in range(12))
        pieces = [
            rng.choice(items) + rng.choice(["", "", *"*+-?"]) for _ in range(rng.randint(1, 3))
        ]
        pattern = "".join(
            rng.choice(["{}", "{}", "({})", "(){}"]).format(piece) for piece in pieces
        )
        pair.agree("EVAL", script, 0, text, rng.choice(["{}", "{}", "^{}", "{}$"]).format(pattern))


def json_value(rng, depth=0):
    match rng.randrange(6 if depth < 3 else 4):
        case 0:
            return float(real_number(rng))
        case 1:
            return rng.choice([True, False, None, 0, -7, 10**13])
        case 2 | 3:
            return "".join(
                rng.choices("a" * 30 + ' "\\/\n\1\x7f\xe9\U0001f600', k=rng.randrange(50))
            )
        case 4:
            return [json_value(rng, depth + 1) for _ in range(rng.randrange(6))]
    keys = ["".join(rng.choices("abcxyz_", k=rng.randint(1, 9))) for _ in range(rng.randrange(20))]
    return {key: json_value(rng, depth + 2) for key in keys}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_document_comes_back_the_same_with_its_keys_in_the_same_order(pair, seed):
    rng = random.Random(seed)
    script = f"""{OUTCOME} local value = cjson.decode(ARGV[1])
        local packed = cmsgpack.pack(value)
        local repacked = cmsgpack.pack(cmsgpack.unpack(packed))
        return {{show(value), cjson.encode(value), packed, repacked}}"""
    for _ in range(ROUNDS):
        pair.agree("EVAL", script, 0, json.dumps(json_value(rng), indent=rng.choice([None, 1])))


WHOLE_SCRIPTS = r"""
    math.randomseed(42) return {math.random(1e6), math.random(-5, 5), show(math.random())}
    return {outcome(math.random, 0), outcome(math.random, 2, 1), outcome(math.random, 1, 2, 3)}
    local t, seen = {1, 2, 3, a = 1, b = 2, c = 3, [7.5] = 4}, {}
        for k in pairs(t) do t[k] = nil collectgarbage() seen[#seen + 1] = tostring(k) end
        return {seen, next(t)}
    local n = 0 for _, v in ipairs({1, 2, nil, 4}) do n = n + v end return n
    return {outcome(pairs), outcome(ipairs, 1), outcome(xpcall, type)}
    return {outcome(pcall, select, 2, 'a', nil, 'c'), outcome(pcall, error, {err = 'x'})}
    return {outcome(xpcall, function() return 1, 2 end, type), outcome(xpcall, error, type)}
    local t = {} for i = 1, 99 do t[i] = {i % 5, i} end
        table.sort(t, function(a, b) return a[1] < b[1] end) return t
    local t = {'b\0b', 'b', 'b\0a', 'B'} table.sort(t) return t
    return (pcall(table.sort, {1, 'a', 2}))
    return ('x'):rep()
    return string.sub({})
    local t = {} t[1] = t return cjson.encode({type})
    return cjson.encode({[true] = 1})
    return ('abc'):gsub('b', function()
        error('inside') end)
    return struct.pack('b')
"""


def test_whole_scripts_give_the_same_results_and_errors(pair):
    for script in re.split(r"\n    (?! )", WHOLE_SCRIPTS)[1:]:
        pair.agree("EVAL", OUTCOME + script, 0)


def test_an_endless_loop_ends_in_the_optimised_build(start):
    """A compiler that took the test of Lua's hook out of its loop would break this."""
    peer = Peer(start(programs.ostia("--script-time-limit", 50)), 2)
    for script in ["while true do end", "for i = 1, 1/0 do end", "local x repeat until x"]:
        assert peer.ask("EVAL", script, 0)[1].startswith(b"ERR Script exceeded the time limit")


FLAGS = ["no-writes", "allow-oom", "allow-stale", "no-cluster", "allow-cross-slot-keys"]
SHEBANGS = [
    "",
    "#!lua\n",
    "#!lua \r\n",
    "#!lua flags=\n",
    *(f"#!lua flags={flag}\n" for flag in FLAGS),
    f"#!lua flags={','.join(FLAGS)}\n",
    "#!lua  flags=allow-oom\tflags=no-writes\n",
    '#!lua "flags=no-writes"\n',
    "#!lua ",
    "#!\n",
    "#!LUA\n",
    "#! lua\n",
    "#!js\n",
    " #!lua\n",
    "#lua\n",
    '#!lua "flags\n',
    "#!lua name=library\n",
    "#!lua flags=No-Writes\n",
    "#!lua flags=no-writes,\n",
    "#!lua flags=no-writes, allow-oom\n",
]
READ, WRITE = "return redis.call('get', KEYS[1])", "return redis.call('incr', KEYS[1])"


@pytest.mark.parametrize("shebang", SHEBANGS)
def test_a_shebang_means_the_same(pair, shebang):
    for body in [READ, WRITE, "return redis.pcall('del', 'other')", "\nerror('here')", ""]:
        script = shebang + body
        sha = redis.commands.core.Script(None, script.encode()).sha
        for command, word in [("EVALSHA", sha), ("EVAL_RO", script), ("EVAL", script)]:
            pair.agree(command, word, 1, "n")
        pair.agree("SCRIPT", "EXISTS", sha)
        pair.agree("SCRIPT", "LOAD", script)
        for words in [["MULTI"], ["EVALSHA", sha, 1, "n"], ["EVALSHA_RO", sha, 1, "n"], ["EXEC"]]:
            pair.agree(*words)


def test_flags_mean_the_same_on_a_replica(start, pair):
    primaries = [programs.ostia(), programs.redis("--repl-diskless-sync-delay", 0)]
    for replica, primary in zip([pair.ours, pair.theirs], primaries, strict=True):
        replica.ask("REPLICAOF", programs.HOST, start(primary).port)
        programs.wait_for(lambda peer=replica: b"link_status:up" in peer.ask("INFO")[1])
    for shebang in SHEBANGS:
        for body in [READ, WRITE]:
            pair.agree("EVAL", shebang + body, 1, "n")
            pair.agree("EVAL_RO", shebang + body, 1, "n")


def test_flags_mean_the_same_on_a_clusters_node(start):
    def lone_node(port):
        return [os.environ["OSTIA_BIN"], "-p", port, "--cluster-nodes", f"{programs.HOST}:{port}"]

    theirs = programs.redis("--cluster-enabled", "yes", "--cluster-port", programs.free_port())
    pair = Pair(start(programs.serving(lone_node)), start(theirs), 2)
    pair.theirs.ask("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    programs.wait_for(lambda: b"cluster_state:ok" in pair.theirs.ask("CLUSTER", "INFO")[1])
    body = "return {redis.pcall('incr', ARGV[1]), redis.pcall('incr', ARGV[2])}"
    for shebang in SHEBANGS:
        for declared in [[0], [1, "a"]]:
            for used in [["a", "{a}2"], ["a", "b"], ["b", "a"]]:
                pair.agree("EVAL", shebang + body, *declared, *used)


@pytest.mark.parametrize("name", ["ostia", "redis"])
def test_flags_decide_which_scripts_start_in_a_full_cache(start, name):
    is_ours = name == "ostia"
    peer = Peer(start(programs.ostia("-m", 4, "-M") if is_ours else programs.redis()), 2)
    peer.ask("MSET", "n", 1, "doomed", 1)
    if is_ours:
        assert any(peer.ask("SET", f"k{at}", "v" * 1000)[0] == "-" for at in range(5000))
    else:
        peer.ask("CONFIG", "SET", "maxmemory", 1)
    full = ("-", b"OOM command not allowed when used memory > 'maxmemory'.")
    delete = "return redis.call('del', 'doomed')"
    cases = [
        (READ, ("$", b"1")),
        ("#!lua\n" + READ, full),
        ("#!lua\n" + delete, full),
        ("#!lua flags=no-writes\n" + READ, ("$", b"1")),
        ("#!lua flags=allow-oom\n" + delete, (":", b"1")),
    ]
    for script, reply in cases:
        assert peer.ask("EVAL", script, 1, "n") == reply, script
    peer.ask("FLUSHALL") if is_ours else peer.ask("CONFIG", "SET", "maxmemory", 0)
    assert peer.ask("EVAL", "#!lua\nreturn 1", 0) == (":", b"1")


def test_a_script_with_no_writes_gets_through_a_pause_of_writes(like_redis):
    operator, reader, writer = (Peer(like_redis, 2) for _ in range(3))
    script = "#!lua flags=no-writes\nreturn 7"
    sha = operator.ask("SCRIPT", "LOAD", script)[1].decode()
    operator.ask("CLIENT", "PAUSE", 60_000, "WRITE")
    writer.socket.sendall(b'EVAL "#!lua\\nreturn 8" 0\r\n')
    programs.wait_for(lambda: b"blocked_clients:1" in operator.ask("INFO", "clients")[1])
    assert reader.ask("EVAL", script, 0) == reader.ask("EVALSHA", sha, 0) == (":", b"7")
    reader.ask("MULTI")
    reader.ask("EVALSHA", sha, 0)
    assert reader.ask("EXEC") == ("*", [(":", b"7")])
    assert not select.select([writer.socket], [], [], 0)[0]
    operator.ask("CLIENT", "UNPAUSE")
    assert writer.read() == (":", b"8")
