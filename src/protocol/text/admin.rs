//! The commands with which an operator looks at the server and steers it.

use super::Text;
use super::dump::{self, Dump};
use crate::command::{Context, Refusal, number};
use crate::insight::ProtocolName;
use crate::protocol::driver::Flow;
use crate::protocol::lines::{Words, reply, strip_noreply};
use crate::protocol::{roma, stats};
use crate::replies::Replies;

/// memcached's least limit.
const MIN_MEMORY_LIMIT: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Stats,
    Crawler,
    MemoryLimit,
    Shutdown,
}

pub(super) fn execute(
    command: Command,
    mut words: Words,
    connection: &Text,
    cx: &mut Context,
    out: &mut Replies,
) -> Flow {
    if let Some(dump) = cx.resume() {
        return dump::go_on(dump, cx, out);
    }
    let noreply = command == Command::MemoryLimit && strip_noreply(&mut words);
    let line: &[u8] = match (command, words.next().unwrap_or_default()) {
        (Command::Stats, filter) if connection.is_roma_client => roma::stats::report(filter, cx, out),
        (Command::Stats, b"cachedump") => return dump::start(Dump::of_class(words, cx), cx, out),
        (Command::Stats, group) => statistics(group, cx, out),
        (Command::Crawler, format) => return dump::start(Dump::crawl(format, words, cx), cx, out),
        (Command::MemoryLimit, mebibytes) => set_memory_limit(mebibytes, cx),
        (Command::Shutdown, _) if !cx.instance.config.allow_shutdown => b"ERROR: shutdown not enabled\r\n",
        (Command::Shutdown, b"" | b"graceful") => return Flow::Shutdown,
        (Command::Shutdown, _) => b"CLIENT_ERROR invalid shutdown mode\r\n",
    };
    reply::finish(line, noreply, cx, out);
    Flow::Next
}

/// Writes all of the reply but its last line, and returns that.
fn statistics(group: &[u8], cx: &mut Context, out: &mut Vec<u8>) -> &'static [u8] {
    let outcome = stats::report(group, cx, &mut |name, value| {
        ["STAT ", name, " ", value, "\r\n"].into_iter().for_each(|part| out.extend_from_slice(part.as_bytes()));
    });
    match outcome {
        Ok(()) if group == b"reset" => b"RESET\r\n",
        Ok(()) => reply::END,
        Err(Refusal::Disabled) => b"CLIENT_ERROR listing keys is not allowed\r\n",
        // It may be a filter from a new connection of ROMA's Ruby client, which would wait for `END` for ever.
        Err(_) if cx.instance.has_roma_clients() => roma::stats::report(group, cx, out),
        Err(_) => {
            cx.count_unsupported(ProtocolName::Text, &[b"stats", group]);
            reply::ERROR
        }
    }
}

fn set_memory_limit(mebibytes: &[u8], cx: &mut Context) -> &'static [u8] {
    let Some(mebibytes) = number::unsigned(mebibytes) else { return reply::ERROR };
    let bytes = usize::try_from(mebibytes.saturating_mul(1 << 20)).unwrap_or(usize::MAX);
    let range = cx.instance.store.memory_limit_range();
    if bytes < MIN_MEMORY_LIMIT {
        b"MEMLIMIT_TOO_SMALL cannot set maxbytes to less than 8m\r\n"
    } else if bytes < *range.start() {
        b"MEMLIMIT_TOO_SMALL cannot set maxbytes to less than twice the item limit\r\n"
    } else if bytes > *range.end() {
        b"MEMLIMIT_ADJUST_FAILED input value is megabytes not bytes\r\n"
    } else if cx.instance.forbids_memory_limit(bytes) {
        b"MEMLIMIT_TOO_SMALL -F forbids a limit below the memory in use\r\n"
    } else if !cx.instance.store.set_memory_limit(bytes) {
        b"MEMLIMIT_ADJUST_FAILED the system cannot give that much memory\r\n"
    } else {
        log::info!("the memory limit is now {mebibytes} MiB");
        reply::OK
    }
}
