//! What the command table says of a command, and how a name finds its row.

use std::num::NonZeroU8;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::call::{Args, Call, is, keyword};
use super::commands::scripts;
use super::error::Outcome;
use super::table::COMMANDS;
use crate::command::{Context, number};
use crate::instance::{Client, TRACKED_COMMANDS};

pub(super) type Handler = fn(&mut Call, Args) -> Outcome;

pub struct Command {
    /// In lower case. A subcommand's is `parent|child`.
    pub name: &'static str,
    /// The number of words, the name included; `-n` means at least `n`.
    pub arity: i8,
    pub kind: CommandKind,
    pub keys: KeySpec,
    /// As Redis's `COMMAND DOCS` names it.
    pub group: &'static str,
    pub summary: &'static str,
    pub(super) run: Handler,
    /// Whether the handler runs in a scope with the command's keys. If not, it opens what scopes it needs.
    pub(super) is_scoped: bool,
    /// The word that most likely names a member or field of its key, for prefetching.
    pub(super) member_at: Option<NonZeroU8>,
    /// Whether its time is bounded by its own size and its reply's. The clock is then not read after each call.
    pub(super) is_quick: bool,
    /// Its place in the table.
    pub(super) id: usize,
    pub(super) has_subcommands: bool,
    pub(super) is_subcommand: bool,
}

/// What a command does, which decides where it may run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandKind {
    Read,
    /// Refused in a read-only script.
    Write,
    /// Touches no data.
    Plain,
    /// Refused in a script.
    Session,
    /// Refused in a script, and run at once rather than queued in a transaction.
    Control,
    /// Refused in a script and in a transaction.
    Alone,
}

/// Where a command's keys are, which decides what a transaction locks for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeySpec {
    None,
    /// It names no key and may reach any.
    Store,
    /// A negative `last` counts from the end.
    At {
        first: u8,
        last: i8,
        step: u8,
    },
    /// The third word counts the keys that follow it. A script may reach any other too.
    Counted,
    /// The second word counts the pairs of a key and a value that follow it.
    CountedPairs,
    /// The word at `count` counts the keys that follow it. Any words between the name and that one are keys too.
    Listed {
        count: u8,
    },
    /// The second word, and the one after the last `STORE` among `SORT`'s options.
    Sorted,
}

/// Where `SORT`'s target is, if it has one.
fn sort_target(args: &[&[u8]]) -> Range<usize> {
    let (mut at, mut target) = (2, 0..0);
    while let Some(option) = args.get(at) {
        if is(option, "store") {
            target = at + 1..at + 2;
        }
        at += 1 + keyword(option, &[("limit", 2), ("store", 1), ("by", 1), ("get", 1)]).unwrap_or(0);
    }
    target
}

impl KeySpec {
    /// The key to prefetch and sample, given the `count` words after the name.
    /// A command with a list of keys does that for itself.
    #[inline]
    pub(super) fn main<'a>(self, count: usize, mut words: impl Iterator<Item = &'a [u8]>) -> Option<&'a [u8]> {
        match self {
            Self::At { first, last, .. } if last > 0 || count == 1 => words.nth(usize::from(first) - 1),
            Self::Counted if words.nth(1)? != b"0" => words.next(),
            Self::Listed { count } => words.nth(usize::from(count == 1)),
            Self::Sorted => words.next(),
            _ => None,
        }
    }

    /// The keys among words of the right arity.
    pub(super) fn among<'w, 'a>(self, args: &'w [&'a [u8]]) -> impl Iterator<Item = &'a [u8]> + use<'w, 'a> {
        let (range, step) = match self {
            Self::None | Self::Store => (0..0, 1),
            Self::At { first, last: last @ 0.., step } => (first.into()..last as usize + 1, step),
            Self::At { first, last, step } => (first.into()..(args.len() + 1).saturating_add_signed(last.into()), step),
            Self::Counted => (3..(number::unsigned(args[2]).unwrap_or(0) as usize).saturating_add(3), 1),
            Self::CountedPairs => (2..(number::unsigned(args[1]).unwrap_or(0) as usize).min(args.len()) * 2 + 2, 2),
            Self::Sorted => (sort_target(args), 1),
            Self::Listed { count } => {
                let at = usize::from(count);
                (at + 1..(number::unsigned(args[at]).unwrap_or(0) as usize).saturating_add(at + 1), 1)
            }
        };
        let leading = match self {
            Self::Listed { count } => &args[1..count.into()],
            Self::Sorted => &args[1..2],
            _ => &[],
        };
        leading.iter().chain(args.get(range).unwrap_or_default().iter().step_by(step.into())).copied()
    }
}

impl Command {
    #[inline]
    pub(super) fn accepts(&self, words: usize) -> bool {
        if self.arity < 0 { words >= self.arity.unsigned_abs().into() } else { words == self.arity as usize }
    }

    pub fn needs_no_login(&self) -> bool {
        matches!(self.name, "auth" | "hello" | "quit" | "reset")
    }

    /// Whether it may change a key by itself, which `EXEC` does not.
    pub(super) fn may_write(&self) -> bool {
        self.kind == CommandKind::Write || matches!(self.name, "eval" | "evalsha" | "delprefix")
    }

    /// As [`Self::may_write`], but heeds a script's `no-writes`. `word` is the one after the name.
    pub(super) fn may_write_given(&self, word: &[u8], cx: &Context) -> bool {
        self.may_write() && !scripts::declares_no_writes(self, word, cx)
    }

    pub fn is_subcommand(&self) -> bool {
        self.is_subcommand
    }

    pub(in crate::protocol) fn subcommand(&self, word: &[u8]) -> Option<&'static Command> {
        self.subcommands().find(|(name, _)| word.eq_ignore_ascii_case(name.as_bytes())).map(|(_, row)| row)
    }

    /// Each with its own part of the name. They follow their parent in the table.
    pub(super) fn subcommands(&self) -> impl Iterator<Item = (&'static str, &'static Command)> {
        let name = self.name;
        COMMANDS[self.id + 1..]
            .iter()
            .map_while(move |row| Some((row.name.strip_prefix(name)?.strip_prefix('|')?, row)))
    }
}

/// Fills in what follows from the order of the rows, and marks those that are named as `quick`.
pub(super) const fn numbered<const ROWS: usize>(quick: &[&str], mut rows: [Command; ROWS]) -> [Command; ROWS] {
    assert!(ROWS <= TRACKED_COMMANDS);
    let (mut id, mut marked) = (0, 0);
    while id < ROWS {
        if marked < quick.len() && rows[id].name.eq_ignore_ascii_case(quick[marked]) {
            (rows[id].is_quick, marked) = (true, marked + 1);
        }
        let len = rows[id].name.len();
        rows[id].id = id;
        let mut at = 0;
        while at < len {
            rows[id].is_subcommand |= rows[id].name.as_bytes()[at] == b'|';
            at += 1;
        }
        rows[id].has_subcommands =
            id + 1 < ROWS && rows[id + 1].name.len() > len && rows[id + 1].name.as_bytes()[len] == b'|';
        id += 1;
    }
    assert!(marked == quick.len(), "the quick commands are rows, and in their order");
    rows
}

/// Notes a client's latest command, for `CLIENT LIST`.
#[inline(always)]
pub(super) fn set_last_command(client: &Client, command: Option<&Command>) {
    client.last_command.store(command.map_or(0, |command| command.id as u16 + 1), Relaxed);
}

pub(super) fn last_command(client: &Client) -> Option<&'static Command> {
    COMMANDS.get(usize::from(client.last_command.load(Relaxed).checked_sub(1)?))
}

pub(super) const GET: &Command = &COMMANDS[0];
pub(super) const SET: &Command = &COMMANDS[1];

const SLOTS: usize = 1024;
const VACANT: u16 = u16::MAX;

/// Open addressing over the rows' ids.
static INDEX: [u16; SLOTS] = {
    let mut index = [VACANT; SLOTS];
    let mut id = 0;
    while id < COMMANDS.len() {
        let mut slot = first_slot(COMMANDS[id].name.as_bytes());
        while index[slot] != VACANT {
            slot = (slot + 1) % SLOTS;
        }
        index[slot] = id as u16;
        id += 1;
    }
    index
};

/// The same for a name in any case.
#[inline]
const fn first_slot(name: &[u8]) -> usize {
    let [first, second, .., last] = *name else { return 0 };
    let sample = u32::from_le_bytes([first, second, last, name.len() as u8]) | 0x0020_2020;
    (sample.wrapping_mul(0x9e37_79b1) >> (32 - SLOTS.ilog2())) as usize
}

/// The row with this name, in any case.
#[inline]
pub(super) fn find_row(name: &[u8]) -> Option<&'static Command> {
    let mut slot = first_slot(name);
    loop {
        let command = COMMANDS.get(usize::from(INDEX[slot]))?;
        let lower = command.name.as_bytes();
        if lower.len() == name.len() && lower.iter().zip(name).all(|(lower, byte)| *lower == byte.to_ascii_lowercase())
        {
            return Some(command);
        }
        slot = (slot + 1) % SLOTS;
    }
}

/// The command that a request's first word names.
#[inline]
pub fn find(name: &[u8]) -> Option<&'static Command> {
    find_row(name).filter(|command| !command.is_subcommand)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_found_by_its_name_in_any_case() {
        assert_eq!((GET.name, SET.name), ("get", "set"));
        for row in COMMANDS {
            let found = find_row(row.name.to_uppercase().as_bytes());
            assert_eq!(found.map(|command| command.id), Some(row.id), "{}", row.name);
        }
        let children = COMMANDS.iter().map(|row| row.subcommands().count()).sum::<usize>();
        assert_eq!(children, COMMANDS.iter().filter(|row| row.is_subcommand()).count());
        for name in ["", "g", "gets", "client|id", "bitfield\x7fro"] {
            assert!(find(name.as_bytes()).is_none(), "{name:?}");
        }
    }
}
