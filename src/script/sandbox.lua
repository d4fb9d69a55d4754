-- Builds the environment that scripts run in, and returns it with the function that starts one.
--
-- Scripts see only what is listed here, through tables that they cannot change. The time limit is
-- checked between Lua instructions, so a library function that could run for long in C is guarded
-- or replaced.

local native = ...
local caught, locate, find, next_match = native.caught, native.locate, native.find, native.next_match
local error, getmetatable, pcall, rawget, rawset, select, setmetatable, tonumber, tostring, type, unpack, xpcall =
    error, getmetatable, pcall, rawget, rawset, select, setmetatable, tonumber, tostring, type, unpack, xpcall
local collectgarbage, modf, len, rep, sub = collectgarbage, math.modf, string.len, string.rep, string.sub
local concat, insert, remove, sort = table.concat, table.insert, table.remove, table.sort

-- Lua 5.1 does not collect when an allocation fails, and its collector takes one small step for an allocation of any
-- size, so garbage of large strings would reach the memory limit. With no bound on a step, each is a whole cycle.
collectgarbage("setstepmul", 0)

-- An argument as Lua's own functions read an integer, which may come as a string.
local function integer(argument, place, name)
    local number = tonumber(argument)
    if number then return (modf(number)) end
    error(("bad argument #%d to '%s' (number expected, got %s)"):format(place, name, type(argument)), 3)
end

-- Read-only tables

local READ_ONLY = "Attempt to modify a readonly table"
local frozen = {}

local function freeze(contents)
    local view = setmetatable({}, {
        __index = contents,
        __newindex = function() error(READ_ONLY, 2) end,
        __metatable = false,
    })
    frozen[view] = true
    return view
end

local function guarded_rawset(target, key, value)
    if frozen[target] then error(READ_ONLY, 2) end
    return rawset(target, key, value)
end

-- Catching errors. `caught` raises again if the script is aborted, and gives a command's error as { err = line }.

local function after_pcall(succeeded, ...)
    if succeeded then return true, ... end
    local thrown = caught((...))
    return false, type(thrown) == "table" and rawget(thrown, "err") or thrown
end

local function guarded_pcall(...)
    return after_pcall(pcall(...))
end

local function after_xpcall(handler, succeeded, ...)
    if succeeded then return true, ... end
    return false, (select(2, guarded_pcall(handler, caught((...)))))
end

-- Lua would call the handler with the time check turned off, so it is called after unwinding.
local function guarded_xpcall(body, handler)
    return after_xpcall(handler, pcall(body))
end

-- Tables

local function check_writable(list)
    if frozen[list] then error(READ_ONLY, 3) end
end

-- Fills each place from `first` to `last` from the next one along. This is not left to C, because a few far-apart
-- keys can give a table any length, and each hole that is copied can rebuild the whole table.
local function shift(list, first, last, step)
    if getmetatable(list) == nil then
        for at = first, last, step do list[at] = list[at + step] end
    else
        for at = first, last, step do rawset(list, at, rawget(list, at + step)) end
    end
end

local function less(a, b) return a < b end

local tables = { concat = concat, getn = table.getn, maxn = table.maxn }

function tables.insert(list, ...)
    check_writable(list)
    if type(list) ~= "table" or select("#", ...) ~= 2 then return insert(list, ...) end
    local position, value = ...
    position = integer(position, 2, "insert")
    shift(list, #list + 1, position + 1, -1)
    rawset(list, position, value)
end

function tables.remove(list, position)
    check_writable(list)
    if type(list) ~= "table" or position == nil then return remove(list) end
    local first, last = integer(position, 2, "remove"), #list
    if not (first >= 1 and first <= last) then return end
    local removed = rawget(list, first)
    shift(list, first, last - 1, 1)
    rawset(list, last, nil)
    return removed
end

-- Comparing in Lua lets the time check run.
function tables.sort(list, before)
    check_writable(list)
    return sort(list, before and function(a, b) return before(a, b) end or less)
end

local MAX_INDEX = native.memory_limit / 16

local function check_index(index)
    index = tonumber(index)
    if index and not (index >= -MAX_INDEX and index <= MAX_INDEX) then error("position out of bounds", 3) end
end

-- The number of values overflows in C if the ends are far apart.
local function guarded_unpack(list, first, last)
    if first or last then
        check_index(first)
        check_index(last)
    end
    return unpack(list, first, last)
end

-- Strings. Every search goes through our own matcher, which watches the clock.

local strings = { find = find, match = native.match }
for _, name in ipairs { "byte", "char", "format", "len", "lower", "reverse", "sub", "upper" } do
    strings[name] = string[name]
end

function strings.rep(text, count)
    local length, times = len(text), integer(count, 2, "rep")
    if length * times > native.memory_limit then error(native.no_memory, 0) end
    return rep(text, length > 0 and times > 0 and times or 0)
end

-- Where the next search starts. An empty match, whose last place is before its first, must not be found again.
local function after(first, last)
    return (last < first and first or last) + 1
end

function strings.gmatch(text, pattern)
    if sub(pattern, 1, 1) == "^" then pattern = "%" .. pattern end
    local from, length = 1, len(text)
    local function advance(first, last, ...)
        if not first then return end
        from = after(first, last)
        return ...
    end
    return function()
        if from <= length + 1 then return advance(next_match(text, pattern, from)) end
    end
end

function strings.gsub(text, pattern, replacement, most)
    most = most == nil and math.huge or integer(most, 4, "gsub")
    if sub(pattern, 1, 1) == "^" and most > 1 then most = 1 end
    local kind = type(replacement)
    if kind == "string" or kind == "number" then return native.substitute(text, pattern, replacement, most) end
    if kind ~= "table" and kind ~= "function" then
        error("bad argument #3 to 'gsub' (string/function/table expected)", 2)
    end
    local pieces, count, copied, from, length = {}, 0, 0, 1, len(text)
    local function replace(first, last, ...)
        if not first then return false end
        local value
        if kind == "table" then value = replacement[...] else value = replacement(...) end
        if value then
            if type(value) ~= "string" and type(value) ~= "number" then
                error("invalid replacement value (a " .. type(value) .. ")", 3)
            end
            pieces[#pieces + 1] = sub(text, copied + 1, first - 1)
            pieces[#pieces + 1] = value
            copied = last
        end
        count, from = count + 1, after(first, last)
        return true
    end
    while count < most and from <= length + 1 and replace(next_match(text, pattern, from, kind == "table")) do end
    pieces[#pieces + 1] = sub(text, copied + 1)
    return concat(pieces), count
end

local string_methods = getmetatable("")
string_methods.__index, string_methods.__metatable = strings, false

-- Binary formats. Their functions take the arguments in a table, and give several results in another.

local function spreading(unpacker)
    return function(...)
        local results, count = unpacker({ ... })
        return unpack(results, 1, count)
    end
end

local struct = {
    pack = function(...) return (native.struct_pack({ ... })) end,
    size = function(format) return (native.struct_size({ format })) end,
    unpack = spreading(native.struct_unpack),
}

local cmsgpack = {
    _NAME = "cmsgpack",
    _VERSION = "lua-cmsgpack 0.4.0",
    pack = function(...) return (native.msgpack_pack({ ... }, select("#", ...))) end,
    unpack = spreading(native.msgpack_unpack),
    unpack_one = spreading(native.msgpack_unpack_one),
    unpack_limit = spreading(native.msgpack_unpack_limit),
}

-- The `redis` table

local redis = {
    LOG_DEBUG = 0, LOG_VERBOSE = 1, LOG_NOTICE = 2, LOG_WARNING = 3,
    REDIS_VERSION = native.version,
    REDIS_VERSION_NUM = native.version_number,
    REPL_NONE = 0, REPL_AOF = 1, REPL_REPLICA = 2, REPL_SLAVE = 2, REPL_ALL = 3,
    call = native.call,
    setresp = native.setresp,
    -- Scripts written for Redis 3 to 6 call this before they read the time.
    replicate_commands = function() return true end,
    -- As in Redis when no debugger is attached.
    breakpoint = function() return false end,
    debug = function() end,
}

local function fail(text) error({ err = "ERR " .. text }) end

local function is_text(value) return type(value) == "string" or type(value) == "number" end

function redis.log(...)
    local count, level = select("#", ...), tonumber((...) or false)
    if count < 2 then fail("redis.log() requires two arguments or more.") end
    if not level then fail("First argument must be a number (log level).") end
    if not (level > -1 and level < 4) then fail("Invalid log level.") end
    local arguments, words = { ... }, {}
    for at = 2, count do
        if is_text(arguments[at]) then words[#words + 1] = arguments[at] end
    end
    native.log(concat(words, " "))
end

function redis.acl_check_cmd() fail("ostia does not support ACLs") end

function redis.sha1hex(...)
    if select("#", ...) ~= 1 then fail("wrong number of arguments") end
    return (native.sha1hex(is_text(...) and ... or ""))
end

-- A replica is an exact copy, so it gets every write whatever a script asks.
function redis.set_repl(...)
    if select("#", ...) ~= 1 then fail("redis.set_repl() requires one argument.") end
    local targets = tonumber((...)) or 0
    if not (targets > -1 and targets < 4) then
        fail("Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.")
    end
end

function redis.pcall(...)
    local succeeded, reply = pcall(native.call, ...)
    if succeeded then return reply end
    local thrown = caught(reply)
    return type(thrown) == "table" and thrown or { err = thrown }
end

local BAD_REPLY = "ERR wrong number or type of arguments"

function redis.status_reply(text)
    return type(text) == "string" and { ok = text } or { err = BAD_REPLY }
end

function redis.error_reply(text)
    if type(text) ~= "string" then return { err = BAD_REPLY } end
    if sub(text, 1, 1) == "-" then text = sub(text, 2) end
    return { err = find(text, " ", 1, true) and text or "ERR " .. text }
end

-- The globals

local cjson, reset_cjson = native.new_cjson()

local globals = {
    bit = freeze(native.bit),
    cjson = freeze(cjson),
    cmsgpack = freeze(cmsgpack),
    math = freeze(math),
    os = freeze { clock = native.clock },
    redis = freeze(redis),
    string = freeze(strings),
    struct = freeze(struct),
    table = freeze(tables),
    pcall = guarded_pcall,
    rawset = guarded_rawset,
    unpack = guarded_unpack,
    xpcall = guarded_xpcall,
}
for _, name in ipairs {
    "_VERSION", "assert", "error", "getmetatable", "ipairs", "next", "pairs", "rawequal", "rawget",
    "select", "setmetatable", "tonumber", "tostring", "type",
} do
    globals[name] = _G[name]
end

-- The other options would outlast the script.
function globals.collectgarbage(option)
    if option == nil or option == "collect" or option == "count" or option == "step" then
        return collectgarbage(option)
    end
    error("collectgarbage takes only collect, count and step", 2)
end

globals._G, globals.server = freeze(globals), globals.redis
globals.KEYS, globals.ARGV = false, false
setmetatable(globals, {
    __index = function(_, name)
        error("Script attempted to access nonexistent global variable '" .. tostring(name) .. "'", 2)
    end,
})

return globals._G, function(script, keys, arguments)
    globals.KEYS, globals.ARGV = keys, arguments
    reset_cjson()
    return xpcall(script, locate)
end
