//! ROMA's commands, which share a connection with memcached's text protocol.
//!
//! Parsing finds the command, its key and its data block. The other words are read when it runs.

mod counters;
mod date;
pub mod hash_name;
mod keys;
mod list;
mod listing;
mod map;
mod quote;
mod reply;
mod routing;
pub mod stats;

use self::reply::{Fault, Reply};
use super::driver::{Flow, Parsed, with_key};
use super::lines::reply::{BAD_CHUNK, BAD_FORMAT, count_if_error};
use super::lines::{Block, MAX_MEMCACHED_KEY_BYTES, Words, block, block_len};
use crate::clock::Deadline;
use crate::command::{Context, Refusal, number};
use crate::instance::{Client, Counter};
use crate::replies::Replies;
use crate::store::Key;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    List(list::Command),
    Map(map::Command),
    Counters(counters::Command),
    Key(keys::Command),
    Routing(routing::Command),
}

impl Command {
    #[inline]
    pub fn named(name: &[u8]) -> Option<Self> {
        if let Some(name) = name.strip_prefix(b"alist_") {
            list::Command::named(name).map(Self::List)
        } else if let Some(name) = name.strip_prefix(b"mapcount_") {
            counters::Command::named(name).map(Self::Counters)
        } else if let Some(name) = name.strip_prefix(b"map_") {
            map::Command::named(name).map(Self::Map)
        } else {
            keys::Command::named(name).map(Self::Key).or_else(|| routing::Command::named(name).map(Self::Routing))
        }
    }

    /// Which of the `words` after the key gives the length of a data block, if one follows.
    #[inline]
    fn block_word(self, words: Words) -> Option<usize> {
        match self {
            Self::List(command) => command.block_word(),
            Self::Map(command) => command.block_word(),
            Self::Counters(command) => command.block_word(words),
            Self::Key(_) | Self::Routing(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    command: Command,
    framing: Framing,
    /// The first word, as it was sent. It is empty if there is none.
    key: &'a [u8],
    words: Words<'a>,
    /// Empty if the command has no data block.
    data: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Framing {
    Sound,
    BadLength,
    BadChunk,
    TooLarge,
}

/// Reads the rest of a request whose line is `line_len` bytes long and goes on with `words`.
#[inline]
pub fn parse<'a>(
    command: Command,
    mut words: Words<'a>,
    input: &'a [u8],
    line_len: usize,
    limit: usize,
) -> Parsed<Request<'a>> {
    let key = words.next_key().unwrap_or_default();
    let mut request = Request { command, framing: Framing::Sound, key, words, data: &[] };
    let mut consumed = line_len;
    match command.block_word(words).map(|place| words.nth(place).and_then(block_len)) {
        None => {}
        Some(None) => request.framing = Framing::BadLength,
        Some(Some(len)) => {
            consumed += len + 2;
            match block(input, line_len, len) {
                _ if len > limit => request.framing = Framing::TooLarge,
                Block::Whole(data) => request.data = data,
                Block::Unterminated => request.framing = Framing::BadChunk,
                Block::Partial => return Parsed::Incomplete { needed: consumed },
            }
        }
    }
    Parsed::Complete { request, consumed }
}

impl<'a> Request<'a> {
    pub fn only_reads(&self) -> bool {
        use {list::Command as L, map::Command as M};
        match self.command {
            Command::List(list) => {
                matches!(list, L::At | L::Peek(_) | L::Length | L::IsEmpty | L::Includes | L::Index | L::List(_))
            }
            Command::Map(map) => !matches!(map, M::Set | M::Delete | M::Clear),
            Command::Counters(counters) => counters.only_reads(),
            Command::Key(key) => key == keys::Command::GetExpiry,
            Command::Routing(_) => true,
        }
    }

    /// Whether its time is bounded by its own size and its reply's.
    #[inline]
    pub fn is_quick(&self) -> bool {
        use {list::Command as L, map::Command as M};
        match self.command {
            Command::List(list) => {
                matches!(list, L::At | L::Peek(_) | L::Pop(_) | L::Length | L::IsEmpty | L::UpdateAt | L::Insert)
            }
            Command::Map(map) => matches!(map, M::Set | M::Get | M::Delete | M::Size | M::IsEmpty | M::HasField),
            Command::Key(_) => true,
            Command::Counters(_) | Command::Routing(_) => false,
        }
    }

    /// The key in the store.
    #[inline]
    pub fn key(&self) -> Option<&'a [u8]> {
        let key = hash_name::strip(self.key);
        (!matches!(self.command, Command::Routing(_)) && (1..=MAX_MEMCACHED_KEY_BYTES).contains(&key.len()))
            .then_some(key)
    }

    /// Whether some of its data block will be read as requests.
    #[inline]
    pub fn has_lost_its_block(&self) -> bool {
        matches!(self.framing, Framing::BadLength | Framing::BadChunk)
    }

    /// ROMA's clients follow these commands with an empty line, which must earn no reply.
    #[inline]
    pub fn excuses_empty_lines(&self) -> bool {
        matches!(self.command, Command::Counters(_) | Command::Key(keys::Command::SetExpiry))
    }

    /// Whether it is one of the requests with which ROMA's clients keep their routing table.
    #[inline]
    pub fn is_from_router(&self) -> bool {
        matches!(self.command, Command::Routing(routing::Command::Dump | routing::Command::Fingerprint))
    }

    pub fn execute(&self, key: Option<&Key>, cx: &mut Context, client: &Client, out: &mut Replies) -> Flow {
        let shown_key = if matches!(self.command, Command::List(_)) { self.key } else { hash_name::cut(self.key) };
        let (start, mut waits) = (out.len(), false);
        let mut answer = |cx: &mut Context, out: &mut Replies| {
            let mut reply = Reply::new(out, shown_key, cx.reply_budget());
            let outcome = self.run(key, cx, client, &mut reply);
            waits = outcome == Err(Fault::OverBudget) && cx.reply_budget().waits();
            if let Err(fault) = outcome {
                reply.fail(fault, self.command);
            }
        };
        let mut flow = Flow::Next;
        match key {
            Some(key) => flow = with_key(cx, key, out, answer),
            None => {
                cx.begin_counts();
                answer(cx, out)
            }
        }
        if waits && flow == Flow::Next {
            out.truncate(start);
            cx.forget_counts();
            return Flow::WaitForMemory;
        }
        count_if_error(&out[start..], cx);
        flow
    }

    #[inline]
    fn run(&self, key: Option<&Key>, cx: &mut Context, client: &Client, reply: &mut Reply) -> Result<(), Fault> {
        let Self { command, words, data, .. } = *self;
        let key = match (command, self.framing) {
            (Command::Routing(command), _) => {
                if self.is_from_router() {
                    cx.instance.note_roma_client();
                }
                return command.run(self.key, cx, client, reply);
            }
            (Command::Key(keys::Command::GetExpiry), _) if self.key.is_empty() => Err(keys::ARGUMENT_COUNT),
            _ if self.key.is_empty() => Err(&b"CLIENT_ERROR does not find key\r\n"[..]),
            (_, Framing::Sound) => key.ok_or(BAD_FORMAT),
            (_, Framing::BadLength) => Err(BAD_FORMAT),
            (_, Framing::BadChunk) => Err(BAD_CHUNK),
            (_, Framing::TooLarge) => {
                cx.counters.count(Counter::StoresTooLarge);
                return Err(Refusal::TooLarge.into());
            }
        };
        let key = key.map_err(Fault::Line)?;
        let arguments = Arguments(words);
        match command {
            Command::List(command) => command.run(key, arguments, data, cx, reply),
            Command::Map(command) => command.run(key, arguments, data, cx, reply),
            Command::Counters(command) => command.run(key, arguments, data, cx, reply),
            Command::Key(command) => command.run(key, arguments, cx, reply),
            Command::Routing(_) => unreachable!("it has no key"),
        }
    }
}

/// The words after the key. One that is missing or malformed is a fault.
struct Arguments<'a>(Words<'a>);

impl<'a> Arguments<'a> {
    #[inline]
    fn word(&mut self) -> Result<&'a [u8], Fault> {
        self.0.next().ok_or(Fault::Line(BAD_FORMAT))
    }

    #[inline]
    fn integer(&mut self) -> Result<i64, Fault> {
        number::signed(self.word()?).ok_or(Fault::Line(BAD_FORMAT))
    }

    #[inline]
    fn size(&mut self) -> Result<usize, Fault> {
        self.integer()?.try_into().map_err(|_| Fault::Line(BAD_FORMAT))
    }

    #[inline]
    fn deadline(&mut self, cx: &Context) -> Result<Deadline, Fault> {
        Ok(cx.deadline_of_exptime(self.integer()?))
    }
}

#[inline]
fn is_digits(word: &[u8]) -> bool {
    !word.is_empty() && word.iter().all(u8::is_ascii_digit)
}

/// Digits, however many: a number past 63 bits is as good as the largest.
fn magnitude(word: &[u8]) -> Option<i64> {
    is_digits(word).then(|| number::signed(word).unwrap_or(i64::MAX))
}
