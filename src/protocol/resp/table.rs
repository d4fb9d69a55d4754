//! Every command. Dispatch, arity, locking, `COMMAND` and the manual's list all come from these rows.

use super::commands::{
    bits, connection, expiry, hashes, info, introspect, keys, lcs, lists, operator, saving, scan, scripts, strings,
};
use super::lookup::Role::{Alone, Control, Plain, Read, Session, Write};
use super::lookup::{Command, Handler, KeySpec, Role, numbered};
use super::transaction;

const NONE: KeySpec = KeySpec::None;
const STORE: KeySpec = KeySpec::Store;
const COUNTED: KeySpec = KeySpec::Counted;
const ONE: KeySpec = KeySpec::At { first: 1, last: 1, step: 1 };
const TWO: KeySpec = KeySpec::At { first: 1, last: 2, step: 1 };
const ALL: KeySpec = KeySpec::At { first: 1, last: -1, step: 1 };
const PAIRS: KeySpec = KeySpec::At { first: 1, last: -1, step: 2 };
const SECOND: KeySpec = KeySpec::At { first: 2, last: 2, step: 1 };
const FROM_SECOND: KeySpec = KeySpec::At { first: 2, last: -1, step: 1 };

const fn row(
    group: &'static str,
    name: &'static str,
    arity: i8,
    role: Role,
    keys: KeySpec,
    run: Handler,
    summary: &'static str,
) -> Command {
    let is_scoped = matches!(keys, KeySpec::At { .. });
    Command { name, arity, role, keys, group, summary, run, is_scoped, id: 0, has_subcommands: false }
}

const fn unscoped(command: Command) -> Command {
    Command { is_scoped: false, ..command }
}

/// `GET` and `SET` come first, and subcommands follow their parent.
#[rustfmt::skip]
pub static COMMANDS: &[Command] = &numbered([
    row("string", "get", 2, Read, ONE, strings::get, "Reads a string."),
    row("string", "set", -3, Write, ONE, strings::set, "Stores a string. Takes NX, XX, IFEQ, IFNE, GET, EX, PX, EXAT, PXAT and KEEPTTL."),
    row("string", "setnx", 3, Write, ONE, strings::setnx, "Stores a string if the key is missing."),
    row("string", "setex", 4, Write, ONE, strings::setex, "Stores a string for some seconds."),
    row("string", "psetex", 4, Write, ONE, strings::psetex, "Stores a string for some milliseconds."),
    row("string", "getset", 3, Write, ONE, strings::getset, "Stores a string and returns the old one."),
    row("string", "getdel", 2, Write, ONE, strings::getdel, "Reads a string and deletes it."),
    row("string", "getex", -2, Write, ONE, strings::getex, "Reads a string and changes its expiry."),
    row("string", "delex", -2, Write, ONE, strings::delex, "Deletes a key. Takes IFEQ and IFNE."),
    unscoped(row("string", "mget", -2, Read, ALL, strings::mget, "Reads several strings at one instant.")),
    row("string", "mset", -3, Write, PAIRS, strings::mset, "Stores several strings at one instant."),
    row("string", "msetnx", -3, Write, PAIRS, strings::msetnx, "Stores several strings if all the keys are missing."),
    row("string", "append", 3, Write, ONE, strings::append, "Adds to the end of a string."),
    row("string", "strlen", 2, Read, ONE, strings::strlen, "Gives a string's length."),
    row("string", "getrange", 4, Read, ONE, strings::getrange, "Reads part of a string."),
    row("string", "substr", 4, Read, ONE, strings::getrange, "The old name of GETRANGE."),
    row("string", "setrange", 4, Write, ONE, strings::setrange, "Overwrites part of a string, padding with zeros."),
    row("string", "incr", 2, Write, ONE, strings::incr, "Adds 1 to an integer."),
    row("string", "decr", 2, Write, ONE, strings::decr, "Takes 1 from an integer."),
    row("string", "incrby", 3, Write, ONE, strings::incr, "Adds to an integer."),
    row("string", "decrby", 3, Write, ONE, strings::decr, "Takes from an integer."),
    row("string", "incrbyfloat", 3, Write, ONE, strings::incrbyfloat, "Adds to a number, in extended precision."),
    unscoped(row("string", "lcs", -3, Read, TWO, lcs::lcs, "Finds the longest common subsequence of two strings.")),

    row("bitmap", "getbit", 3, Read, ONE, bits::getbit, "Reads a bit."),
    row("bitmap", "setbit", 4, Write, ONE, bits::setbit, "Writes a bit and returns the old one."),
    row("bitmap", "bitcount", -2, Read, ONE, bits::bitcount, "Counts the bits that are set."),
    row("bitmap", "bitpos", -3, Read, ONE, bits::bitpos, "Finds the first bit that is set, or clear."),
    row("bitmap", "bitop", -4, Write, FROM_SECOND, bits::bitop, "Combines strings by AND, OR, XOR, NOT, DIFF, DIFF1, ANDOR or ONE."),
    row("bitmap", "bitfield", -2, Write, ONE, bits::bitfield, "Reads, writes and adds to integers of any width."),
    row("bitmap", "bitfield_ro", -2, Read, ONE, bits::bitfield, "Reads integers of any width."),

    row("list", "lpush", -3, Write, ONE, lists::lpush, "Adds elements at the head."),
    row("list", "rpush", -3, Write, ONE, lists::rpush, "Adds elements at the tail."),
    row("list", "lpushx", -3, Write, ONE, lists::lpushx, "Adds elements at the head of a list that exists."),
    row("list", "rpushx", -3, Write, ONE, lists::rpushx, "Adds elements at the tail of a list that exists."),
    row("list", "lpop", -2, Write, ONE, lists::lpop, "Removes and returns one element, or several, from the head."),
    row("list", "rpop", -2, Write, ONE, lists::rpop, "Removes and returns one element, or several, from the tail."),
    row("list", "llen", 2, Read, ONE, lists::llen, "Gives a list's length."),
    row("list", "lindex", 3, Read, ONE, lists::lindex, "Reads the element at an index."),
    row("list", "lrange", 4, Read, ONE, lists::lrange, "Reads a range of elements."),
    row("list", "lset", 4, Write, ONE, lists::lset, "Replaces the element at an index."),
    row("list", "linsert", 5, Write, ONE, lists::linsert, "Adds an element before or after another."),
    row("list", "lrem", 4, Write, ONE, lists::lrem, "Removes the elements with a value."),
    row("list", "ltrim", 4, Write, ONE, lists::ltrim, "Keeps only a range of elements."),
    row("list", "lpos", -3, Read, ONE, lists::lpos, "Finds the indices of a value. Takes RANK, COUNT and MAXLEN."),
    row("list", "lmove", 5, Write, TWO, lists::lmove, "Moves an element from an end of one list to an end of another."),
    row("list", "rpoplpush", 3, Write, TWO, lists::rpoplpush, "Moves the tail of one list to the head of another."),

    row("hash", "hset", -4, Write, ONE, hashes::hset, "Sets fields and counts the new ones."),
    row("hash", "hsetnx", 4, Write, ONE, hashes::hsetnx, "Sets a field if it is missing."),
    row("hash", "hmset", -4, Write, ONE, hashes::hmset, "Sets fields."),
    row("hash", "hget", 3, Read, ONE, hashes::hget, "Reads a field."),
    row("hash", "hmget", -3, Read, ONE, hashes::hmget, "Reads several fields."),
    row("hash", "hgetall", 2, Read, ONE, hashes::hgetall, "Lists the fields and their values, oldest first."),
    row("hash", "hdel", -3, Write, ONE, hashes::hdel, "Deletes fields."),
    row("hash", "hlen", 2, Read, ONE, hashes::hlen, "Counts the fields."),
    row("hash", "hstrlen", 3, Read, ONE, hashes::hstrlen, "Gives the length of a field's value."),
    row("hash", "hexists", 3, Read, ONE, hashes::hexists, "Says whether a field exists."),
    row("hash", "hkeys", 2, Read, ONE, hashes::hkeys, "Lists the fields."),
    row("hash", "hvals", 2, Read, ONE, hashes::hvals, "Lists the values."),
    row("hash", "hincrby", 4, Write, ONE, hashes::hincrby, "Adds to the integer in a field."),
    row("hash", "hincrbyfloat", 4, Write, ONE, hashes::hincrbyfloat, "Adds to the number in a field, in extended precision."),
    row("hash", "hscan", -3, Read, ONE, hashes::hscan, "Lists fields a few at a time. Takes MATCH, COUNT and NOVALUES."),

    row("generic", "del", -2, Write, ALL, keys::del, "Deletes keys."),
    row("generic", "unlink", -2, Write, ALL, keys::del, "The same as DEL."),
    row("generic", "delprefix", 2, Role::Alone, STORE, operator::delprefix, "Deletes the keys that start with a prefix, and counts them."),
    row("generic", "exists", -2, Read, ALL, keys::exists, "Counts the keys that exist."),
    row("generic", "touch", -2, Read, ALL, keys::touch, "Marks keys as used."),
    row("generic", "type", 2, Read, ONE, keys::kind, "Gives a key's type."),
    row("generic", "rename", 3, Write, TWO, keys::rename, "Renames a key."),
    row("generic", "renamenx", 3, Write, TWO, keys::renamenx, "Renames a key if the new name is free."),
    row("generic", "copy", -3, Write, TWO, keys::copy, "Copies a key. Takes DB and REPLACE."),
    row("generic", "move", 3, Write, ONE, keys::move_to_db, "Moves a key to another database."),
    row("generic", "randomkey", 1, Read, STORE, keys::randomkey, "Picks a key."),
    row("generic", "keys", 2, Read, STORE, scan::keys, "Lists the keys that match a pattern."),
    row("generic", "scan", -2, Read, STORE, scan::scan, "Lists keys a few at a time. Takes MATCH, COUNT and TYPE."),
    row("generic", "expire", -3, Write, ONE, expiry::expire, "Sets an expiry in seconds. Takes NX, XX, GT and LT."),
    row("generic", "pexpire", -3, Write, ONE, expiry::pexpire, "Sets an expiry in milliseconds."),
    row("generic", "expireat", -3, Write, ONE, expiry::expireat, "Sets an expiry as a Unix time."),
    row("generic", "pexpireat", -3, Write, ONE, expiry::pexpireat, "Sets an expiry as a Unix time in milliseconds."),
    row("generic", "persist", 2, Write, ONE, expiry::persist, "Removes an expiry."),
    row("generic", "ttl", 2, Read, ONE, expiry::ttl, "Gives the seconds left."),
    row("generic", "pttl", 2, Read, ONE, expiry::pttl, "Gives the milliseconds left."),
    row("generic", "expiretime", 2, Read, ONE, expiry::expiretime, "Gives the expiry as a Unix time."),
    row("generic", "pexpiretime", 2, Read, ONE, expiry::pexpiretime, "Gives the expiry as a Unix time in milliseconds."),
    row("generic", "object", -2, Plain, NONE, introspect::help, "Looks at how a key is held."),
    row("generic", "object|idletime", 3, Read, SECOND, keys::idletime, "Gives the seconds since a key was last used."),
    row("generic", "object|help", 2, Plain, NONE, introspect::help, "Lists the subcommands."),

    row("transactions", "multi", 1, Control, NONE, transaction::multi, "Starts queueing commands."),
    row("transactions", "exec", 1, Control, NONE, transaction::exec, "Runs the queued commands at one instant."),
    row("transactions", "discard", 1, Control, NONE, transaction::discard, "Drops the queued commands."),
    unscoped(row("transactions", "watch", -2, Control, ALL, transaction::watch, "Makes the next EXEC fail if these keys change.")),
    row("transactions", "unwatch", 1, Session, NONE, transaction::unwatch, "Forgets the watched keys."),

    row("scripting", "eval", -3, Session, COUNTED, scripts::eval, "Runs a Lua script at one instant."),
    row("scripting", "evalsha", -3, Session, COUNTED, scripts::evalsha, "Runs a loaded script."),
    row("scripting", "eval_ro", -3, Session, COUNTED, scripts::eval_ro, "Runs a Lua script that may not write."),
    row("scripting", "evalsha_ro", -3, Session, COUNTED, scripts::evalsha_ro, "Runs a loaded script that may not write."),
    row("scripting", "script", -2, Session, NONE, introspect::help, "Manages the loaded scripts."),
    row("scripting", "script|load", 3, Session, NONE, scripts::load, "Loads a script and gives its SHA-1."),
    row("scripting", "script|exists", -3, Session, NONE, scripts::exists, "Tells which scripts are loaded."),
    row("scripting", "script|flush", -2, Session, NONE, scripts::flush, "Forgets all scripts."),
    row("scripting", "script|help", 2, Plain, NONE, introspect::help, "Lists the subcommands."),

    row("connection", "ping", -1, Plain, NONE, connection::ping, "Answers PONG, or its argument."),
    row("connection", "echo", 2, Plain, NONE, connection::ping, "Answers its argument."),
    row("connection", "hello", -1, Session, NONE, connection::hello, "Chooses RESP2 or RESP3. Takes AUTH and SETNAME."),
    row("connection", "auth", -2, Session, NONE, connection::auth, "Logs in. Without a user name, the user is `default`."),
    row("connection", "select", 2, Plain, NONE, connection::select, "Chooses one of the 16 databases."),
    row("connection", "reset", 1, Control, NONE, connection::reset, "Makes the connection as new."),
    row("connection", "quit", -1, Control, NONE, connection::quit, "Closes the connection."),
    row("connection", "client", -2, Session, NONE, introspect::help, "Names and lists connections."),
    row("connection", "client|id", 2, Session, NONE, connection::id, "Gives this connection's number."),
    row("connection", "client|setname", 3, Session, NONE, connection::setname, "Names this connection."),
    row("connection", "client|getname", 2, Session, NONE, connection::getname, "Gives this connection's name."),
    row("connection", "client|setinfo", 4, Session, NONE, connection::setinfo, "Records the client library's name or version."),
    row("connection", "client|info", 2, Session, NONE, connection::info, "Describes this connection."),
    row("connection", "client|list", -2, Session, NONE, connection::list, "Describes the connections of all protocols. Takes TYPE or ID."),
    row("connection", "client|help", 2, Plain, NONE, introspect::help, "Lists the subcommands."),

    row("server", "dbsize", 1, Read, STORE, keys::dbsize, "Counts the keys in this database."),
    row("server", "flushdb", -1, Write, STORE, keys::flushdb, "Empties this database."),
    row("server", "flushall", -1, Write, STORE, keys::flushall, "Empties all databases."),
    row("server", "hotkeys", 1, Plain, NONE, operator::hotkeys, "Gives the keys with the most requests, and with the most bytes."),
    row("server", "save", 1, Alone, NONE, saving::save, "Saves to the file of -e and answers when done. Other clients go on."),
    row("server", "bgsave", -1, Session, NONE, saving::bgsave, "Starts a save. Takes SCHEDULE."),
    row("server", "lastsave", 1, Plain, NONE, saving::lastsave, "Gives the Unix time of the last good save, or of the start."),
    row("server", "time", 1, Plain, NONE, info::time, "Gives the Unix time."),
    row("server", "info", -1, Plain, NONE, info::info, "Gives statistics."),
    row("server", "memory", -2, Plain, NONE, introspect::help, "Looks at memory."),
    row("server", "memory|usage", -3, Read, SECOND, keys::memory_usage, "Gives the bytes that a key takes."),
    row("server", "memory|help", 2, Plain, NONE, introspect::help, "Lists the subcommands."),
    row("server", "config", -2, Session, NONE, introspect::help, "Reads settings."),
    row("server", "config|get", -3, Session, NONE, info::config_get, "Gives the settings that match patterns."),
    row("server", "config|resetstat", 2, Session, NONE, info::resetstat, "Sets the statistics back to zero."),
    row("server", "config|help", 2, Plain, NONE, introspect::help, "Lists the subcommands."),
    row("server", "command", -1, Plain, NONE, introspect::info, "Describes every command."),
    row("server", "command|count", 2, Plain, NONE, introspect::count, "Counts the commands."),
    row("server", "command|info", -2, Plain, NONE, introspect::info, "Gives commands' arity, flags and key positions."),
    row("server", "command|docs", -2, Plain, NONE, introspect::docs, "Gives commands' summaries."),
    row("server", "command|list", -2, Plain, NONE, introspect::list, "Lists the commands' names. Takes FILTERBY."),
    row("server", "command|getkeys", -3, Plain, NONE, introspect::getkeys, "Picks out a command's keys."),
    row("server", "command|help", 2, Plain, NONE, introspect::help, "Lists the subcommands."),
]);
