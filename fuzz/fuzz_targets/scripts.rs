//! Well-formed scripts that give Lua's libraries any values, with callbacks that change tables and collect garbage.
//! Those libraries work on the interpreter's own memory, so this target is meant to be run under a sanitizer.
#![no_main]

use std::fmt::{self, Display, Formatter};

use arbitrary::Arbitrary;
use ostia::command::Context;
use ostia::config::Speaks;
use ostia::store::WhenFull;
use ostia_fuzz::Connection;

const FUNCTIONS: &str = "assert error ipairs next pairs pcall rawequal rawget rawset select setmetatable getmetatable \
    tonumber tostring type unpack xpcall collectgarbage coroutine.create coroutine.resume coroutine.wrap coroutine.yield \
    string.byte string.char string.find string.format string.gmatch string.gsub string.len string.lower string.match \
    string.rep string.reverse string.sub string.upper table.concat table.insert table.remove table.sort table.maxn \
    table.getn table.foreach math.floor math.ceil math.abs math.max math.min math.random math.randomseed math.fmod \
    bit.band bit.bor bit.bxor bit.lshift bit.tohex bit.tobit cjson.encode cjson.decode cjson.encode_sparse_array \
    cjson.encode_max_depth cjson.decode_max_depth cjson.encode_number_precision cmsgpack.pack cmsgpack.unpack \
    cmsgpack.unpack_one cmsgpack.unpack_limit struct.pack struct.unpack struct.size redis.call redis.pcall \
    redis.sha1hex redis.setresp redis.error_reply redis.status_reply";
const CONSTANTS: &str = "nil true false 0/0 1/0 -1/0 2^31 -2^31 2^53 2^63 0.5 1e308 1000 cjson.null KEYS ARGV ... \
    '__index' '__newindex' '__call' '__tostring' '__lt' '__mode' 'kv' 'ok' 'err' 'map' 'set' 'get' 'rpush' 'lrange' \
    'hset' 'hgetall' 'k' '%w+' '(.)' '()' '%b()' '%f[%w]' '(.-)%s' '%1' '%s' '%q' '%d' '%5.2f' '>I4' 'Bc0' 's' \
    '{\"a\":[1,null,\"x\"]}'";
const OPERATORS: [&str; 7] = ["..", "+", "%", "<", "==", "and", "or"];
/// They start as a list, a table of fields, a string and nothing.
const VARIABLES: [&str; 4] = ["a", "b", "c", "d"];
const PROLOGUE: &str = "local a, b, c, d = {3, 1, 2}, {x = 1, y = 'z'}, 'one two 3'";

fn word(words: &str, number: u8) -> &str {
    words.split_whitespace().cycle().nth(number.into()).expect("there are words")
}

#[derive(Arbitrary, Debug)]
enum Expression<'a> {
    Variable(u8),
    Call(u8, Vec<Self>),
    Constant(u8),
    Number(i8),
    Text(&'a [u8]),
    Function(u8),
    List(Vec<Self>),
    Fields(Vec<(Self, Self)>),
    Index(Box<(Self, Self)>),
    Operation(u8, Box<(Self, Self)>),
    Callback(Vec<Statement<'a>>, Box<Self>),
}

#[derive(Arbitrary, Debug)]
enum Statement<'a> {
    Assign(u8, Expression<'a>),
    Store(u8, Expression<'a>, Expression<'a>),
    Repeat(u8, Box<Self>),
    Iterate(Expression<'a>, Box<Self>),
    Collect,
}

fn variable(number: u8) -> &'static str {
    VARIABLES[usize::from(number) % VARIABLES.len()]
}

fn joined(parts: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    parts.into_iter().map(|part| part.to_string()).collect::<Vec<_>>().join(separator)
}

impl Display for Expression<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Variable(number) => f.write_str(variable(*number)),
            Self::Call(name, arguments) => write!(f, "{}({})", word(FUNCTIONS, *name), joined(arguments, ", ")),
            Self::Constant(number) => f.write_str(word(CONSTANTS, *number)),
            Self::Number(number) => write!(f, "({number})"),
            Self::Text(bytes) => write!(f, "'{}'", joined(bytes.iter().map(|byte| format!("\\{byte:03}")), "")),
            Self::Function(name) => f.write_str(word(FUNCTIONS, *name)),
            Self::List(values) => write!(f, "{{{}}}", joined(values, ", ")),
            Self::Fields(pairs) => {
                write!(f, "{{{}}}", joined(pairs.iter().map(|(key, value)| format!("[{key}] = {value}")), ", "))
            }
            Self::Index(pair) => write!(f, "({})[{}]", pair.0, pair.1),
            Self::Operation(number, pair) => {
                write!(f, "({} {} {})", pair.0, OPERATORS[usize::from(*number) % OPERATORS.len()], pair.1)
            }
            Self::Callback(body, result) => write!(f, "function(...) {} return {result} end", joined(body, " ")),
        }
    }
}

/// An error ends only its own statement, so that the script goes on with whatever that left behind.
impl Display for Statement<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("pcall(function(...) ")?;
        match self {
            Self::Assign(name, value) => write!(f, "{} = {value}", variable(*name)),
            Self::Store(name, key, value) => write!(f, "{}[{key}] = {value}", variable(*name)),
            Self::Repeat(times, body) => write!(f, "for i = 1, {times} do d = i {body} end"),
            Self::Iterate(iterator, body) => write!(f, "for key in {iterator} do d = key {body} end"),
            Self::Collect => f.write_str("collectgarbage()"),
        }?;
        f.write_str(" end, ...)")
    }
}

libfuzzer_sys::fuzz_target!(|input: (Expression, Vec<Statement>)| {
    let (result, statements) = input;
    let script = format!("{PROLOGUE} {} return {result}", joined(&statements, " "));
    let instance = ostia_fuzz::instance(WhenFull::Evict);
    let cx = &mut Context::new(&instance, 0);
    let mut connection = Connection::new(Speaks::Resp);
    let request = format!("*4\r\n$4\r\nEVAL\r\n${}\r\n{script}\r\n$1\r\n1\r\n$1\r\nk\r\n", script.len());
    // The second run meets what the first has left in the interpreter.
    connection.send(request.repeat(2).as_bytes(), cx);
    connection.close(cx);
    cx.check();
});
