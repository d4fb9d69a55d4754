-- Builds the globals that scripts see. They hold only what is listed here, and scripts cannot change them.
--
-- By now Lua's own globals hold our library functions, in place of each that is slow or could outlast the time limit.
-- Its own `pcall` and `xpcall`, which could catch the error that stops a script, are gone.

local version = ...

local function pick(library, names)
    local picked = {}
    for name in names:gmatch("%S+") do picked[name] = assert(library[name], name) end
    return picked
end

-- The parts of the `redis` table that are not written in Rust

redis.LOG_DEBUG, redis.LOG_VERBOSE, redis.LOG_NOTICE, redis.LOG_WARNING = 0, 1, 2, 3
redis.REPL_NONE, redis.REPL_AOF, redis.REPL_REPLICA, redis.REPL_SLAVE, redis.REPL_ALL = 0, 1, 2, 2, 3
redis.REDIS_VERSION, redis.REDIS_VERSION_NUM = version, 0
for part in version:gmatch("%d+") do redis.REDIS_VERSION_NUM = redis.REDIS_VERSION_NUM * 256 + part end

-- Scripts written for Redis 3 to 6 call this before they read the time.
function redis.replicate_commands() return true end

-- These two answer as in Redis when no debugger is attached.
function redis.breakpoint() return false end
function redis.debug() end

function redis.acl_check_cmd() error({ err = "ERR ostia does not support ACLs" }) end

-- The globals

local strings = pick(string, "byte char find format gmatch gsub len lower match rep reverse sub upper")
local string_methods = getmetatable("")
string_methods.__index, string_methods.__metatable = strings, false

cmsgpack._NAME, cmsgpack._VERSION = "cmsgpack", "lua-cmsgpack 0.4.0"

local libraries = pick(_G, "bit cjson cmsgpack math os redis struct")
libraries.string = strings
libraries.table = pick(table, "concat getn insert maxn remove sort")

local globals = pick(_G, [[
    _VERSION assert collectgarbage error getmetatable ipairs next pairs pcall rawequal rawget rawset select
    setmetatable tonumber tostring type unpack xpcall
]])

local read_only_tables = {}

-- An empty table that reads as `contents` does, and refuses writes.
local function guard(contents)
    local view = setmetatable({}, {
        __index = contents,
        __newindex = function() error("Attempt to modify a readonly table", 2) end,
        __metatable = false,
    })
    read_only_tables[view] = true
    return view
end

globals._G = guard(globals)
for name, library in pairs(libraries) do globals[name] = guard(library) end
globals.server, libraries.server = globals.redis, libraries.redis

setmetatable(globals, {
    __index = function(_, name)
        error("Script attempted to access nonexistent global variable '" .. tostring(name) .. "'", 2)
    end,
})

-- Two helpers for the functions that are written in Rust

local function index(container, key) return container[key] end

-- The time limit is checked only while Lua code runs, so Lua's own sort must call some.
local function comparer_in_lua(before)
    if before then return function(a, b) return (before(a, b)) end end
    return function(a, b) return a < b end
end

-- In the order of `registry::Kept`.
return globals._G, globals, libraries, read_only_tables, index, comparer_in_lua
