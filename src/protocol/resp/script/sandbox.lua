-- Builds the environment that scripts run in, and returns it with the function that starts one.
--
-- Scripts see only what is listed here, through tables that they cannot change. The time limit is
-- checked between Lua instructions, so a library function that could run for long in C is guarded
-- or replaced.

local native = ...
local caught, locate, find = native.caught, native.locate, native.find
local error, getmetatable, pcall, rawget, rawset, select, setmetatable, tonumber, tostring, type, unpack, xpcall =
    error, getmetatable, pcall, rawget, rawset, select, setmetatable, tonumber, tostring, type, unpack, xpcall
local collectgarbage, rep, sub = collectgarbage, string.rep, string.sub
local concat, insert, remove, sort = table.concat, table.insert, table.remove, table.sort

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

-- Catching errors. `caught` raises again if a limit is broken.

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

-- Tables. A few far-apart keys can give a table any length, and C would walk all of it.

local MAX_INDEX = native.memory_limit / 16

local function check_index(index)
    index = tonumber(index)
    if index and not (index >= -MAX_INDEX and index <= MAX_INDEX) then error("position out of bounds", 3) end
end

local function check_list(list)
    if frozen[list] then error(READ_ONLY, 3) end
    if type(list) == "table" and #list > MAX_INDEX then error("table is too long", 3) end
end

local function less(a, b) return a < b end

local tables = { concat = concat, getn = table.getn, maxn = table.maxn }

function tables.insert(list, ...)
    check_list(list)
    if select("#", ...) > 1 then check_index((...)) end
    return insert(list, ...)
end

function tables.remove(list, position)
    check_list(list)
    return remove(list, position)
end

function tables.sort(list, before)
    check_list(list)
    return sort(list, before and function(a, b) return before(a, b) end or less)
end

local function guarded_unpack(list, first, last)
    check_index(first)
    check_index(last)
    return unpack(list, first, last)
end

-- Strings. Every search goes through our own `find`, which watches the clock.

local strings = { find = find }
for _, name in ipairs { "byte", "char", "format", "len", "lower", "reverse", "sub", "upper" } do
    strings[name] = string[name]
end

function strings.rep(text, count)
    local length = #sub(text, 1)
    if length * count > native.memory_limit then error(native.no_memory, 0) end
    return rep(text, length > 0 and count > 0 and count or 0)
end

-- The captures of a search, or the whole match if it had none.
local function captures(text, first, last, ...)
    if not first then return nil end
    if select("#", ...) == 0 then return sub(text, first, last) end
    return ...
end

function strings.match(text, pattern, from)
    return captures(text, find(text, pattern, from))
end

function strings.gmatch(text, pattern)
    text = sub(text, 1)
    if sub(pattern, 1, 1) == "^" then pattern = "%" .. pattern end
    local from = 1
    local function advance(first, last, ...)
        if not first then return nil end
        from = (last < first and first or last) + 1
        return captures(text, first, last, ...)
    end
    return function()
        if from <= #text + 1 then return advance(find(text, pattern, from)) end
    end
end

-- Adds a replacement string to `pieces`, with each %1 to %9 filled in.
local function expand(pieces, template, whole, ...)
    local from = 1
    while true do
        local at = find(template, "%", from, true)
        pieces[#pieces + 1] = sub(template, from, at and at - 1)
        if not at then return end
        local escaped = sub(template, at + 1, at + 1)
        local number = tonumber(escaped)
        if number and number > select("#", ...) then error("invalid capture index", 4) end
        pieces[#pieces + 1] = number == 0 and whole or number and select(number, ...) or escaped
        from = at + 2
    end
end

function strings.gsub(text, pattern, replacement, most)
    local kind = type(replacement)
    if kind == "number" then kind, replacement = "string", tostring(replacement) end
    if kind ~= "string" and kind ~= "table" and kind ~= "function" then
        error("bad argument #3 to 'gsub' (string/function/table expected)", 2)
    end
    text, most = sub(text, 1), tonumber(most) or math.huge
    if sub(pattern, 1, 1) == "^" and most > 1 then most = 1 end
    local pieces, count, copied, from = {}, 0, 0, 1
    local function replace(first, last, ...)
        if not first then return false end
        local whole = sub(text, first, last)
        pieces[#pieces + 1] = sub(text, copied + 1, first - 1)
        if kind == "string" then
            expand(pieces, replacement, whole, captures(text, first, last, ...))
        else
            local value
            if kind == "table" then
                value = replacement[captures(text, first, last, ...)]
            else
                value = replacement(captures(text, first, last, ...))
            end
            if value and type(value) ~= "string" and type(value) ~= "number" then
                error("invalid replacement value (a " .. type(value) .. ")", 3)
            end
            pieces[#pieces + 1] = value or whole
        end
        count, copied, from = count + 1, last, (last < first and first or last) + 1
        return true
    end
    while count + 1 <= most and from <= #text + 1 and replace(find(text, pattern, from)) do end
    pieces[#pieces + 1] = sub(text, copied + 1)
    return concat(pieces), count
end

local string_methods = getmetatable("")
string_methods.__index, string_methods.__metatable = strings, false

-- The `redis` table

local redis = {
    LOG_DEBUG = 0, LOG_VERBOSE = 1, LOG_NOTICE = 2, LOG_WARNING = 3,
    REDIS_VERSION = native.version,
    call = native.call,
    log = native.log,
    setresp = native.setresp,
    sha1hex = native.sha1hex,
    -- Scripts written for Redis 3 to 6 call this before they read the time.
    replicate_commands = function() return true end,
}

function redis.pcall(...)
    local succeeded, reply = pcall(native.call, ...)
    if succeeded then return reply end
    return { err = caught(reply) }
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

local globals = {
    bit = freeze(native.bit),
    cjson = freeze { encode = native.encode, decode = native.decode, null = native.null },
    math = freeze(math),
    redis = freeze(redis),
    string = freeze(strings),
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
    return xpcall(script, locate)
end
