-- Returns a function that makes a `cjson` table, and with it a function that puts its options back to their defaults.
-- Options are passed to the encoder and the decoder only once one has been changed.

local native = ...
local encode, decode = native.encode, native.decode
local error, format, modf, pairs, select, tonumber, tostring, type, unpack =
    error, string.format, math.modf, pairs, select, tonumber, tostring, type, unpack

local LARGEST = 2 ^ 31 - 1
local DEFAULTS = {
    convert_sparse = false, sparse_ratio = 2, sparse_safe = 10,
    encode_depth = native.max_depth, decode_depth = native.max_depth,
    precision = 14, keep_buffer = true, encode_invalid = false, decode_invalid = true, marks_arrays = false,
    format = format,
}

-- Each of these reads one argument of an option, and gives its value or else nil and the reason.

local function between(least, most)
    return function(argument)
        local number = tonumber(argument)
        if not number then return nil, format("number expected, got %s", type(argument)) end
        number = modf(number)
        if number >= least and number <= most then return number end
        return nil, format("expected integer between %d and %d", least, most)
    end
end

local function switch(argument)
    if type(argument) == "boolean" then return argument end
    if argument == "on" or argument == "off" then return argument == "on" end
    return nil, format("invalid option '%s'", tostring(argument))
end

local function switch_or_null(argument)
    if argument == "null" then return argument end
    return switch(argument)
end

local OPTIONS = {
    encode_sparse_array = {
        { "convert_sparse", switch }, { "sparse_ratio", between(0, LARGEST) }, { "sparse_safe", between(0, LARGEST) },
    },
    encode_max_depth = { { "encode_depth", between(1, LARGEST) } },
    decode_max_depth = { { "decode_depth", between(1, LARGEST) } },
    encode_number_precision = { { "precision", between(1, 14) } },
    encode_keep_buffer = { { "keep_buffer", switch } },
    encode_invalid_numbers = { { "encode_invalid", switch_or_null } },
    decode_invalid_numbers = { { "decode_invalid", switch } },
    decode_array_with_array_mt = { { "marks_arrays", switch } },
}

local function new()
    local changed
    local cjson = { _NAME = "cjson", _VERSION = "2.1.0", null = native.null }
    function cjson.new() return (new()) end
    function cjson.encode(value) return (encode(value, changed)) end
    function cjson.decode(text) return (decode(text, changed)) end
    for name, parts in pairs(OPTIONS) do
        cjson[name] = function(...)
            if select("#", ...) > #parts then
                error(format("bad argument #%d to '%s' (found too many arguments)", #parts + 1, name), 2)
            end
            if not changed then
                changed = {}
                for field, value in pairs(DEFAULTS) do changed[field] = value end
            end
            local values = {}
            for place = 1, #parts do
                local field, argument = parts[place][1], select(place, ...)
                if argument ~= nil then
                    local value, reason = parts[place][2](argument)
                    if reason then error(format("bad argument #%d to '%s' (%s)", place, name, reason), 2) end
                    changed[field] = value
                end
                values[place] = changed[field]
            end
            return unpack(values)
        end
    end
    return cjson, function() changed = nil end
end

return new
