//! Writes the reply to one of ROMA's commands, or takes it back in favour of an error.

use super::Command;
use super::quote::Syntax;
use crate::command::{Refusal, number};
use crate::instance::ReplyBudget;
use crate::protocol::lines::reply::{END, NO_ROOM, NOT_FOUND, TOO_LARGE};
use crate::store::collection::Stored;

pub const CLEARED: &[u8] = b"CLEARED\r\n";
pub const NOT_DELETED: &[u8] = b"NOT_DELETED\r\n";
const CRLF: &[u8] = b"\r\n";

/// Why the reply is a single line after all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Line(&'static [u8]),
    Refused(Refusal),
    /// Connections have no memory for the reply, which waiting may cure.
    OverBudget,
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// For the commands that answer a missing key with `END`, where the others say `NOT_FOUND`.
#[inline]
pub fn end_if_missing(refusal: Refusal) -> Fault {
    if refusal == Refusal::Missing { Fault::Line(END) } else { refusal.into() }
}

#[inline]
fn check_len(budget: ReplyBudget, len: usize) -> Result<(), Fault> {
    if budget.allows(len) { Ok(()) } else { Err(Fault::OverBudget) }
}

pub struct Reply<'a> {
    pub out: &'a mut Vec<u8>,
    /// The key as `VALUE` lines show it.
    key: &'a [u8],
    /// Where this reply starts in `out`.
    start: usize,
    budget: ReplyBudget<'a>,
}

impl<'a> Reply<'a> {
    #[inline]
    pub fn new(out: &'a mut Vec<u8>, key: &'a [u8], budget: ReplyBudget<'a>) -> Self {
        Self { key, start: out.len(), budget, out }
    }

    /// Ends a reply with `line`, which has its CRLF.
    #[inline]
    pub fn line(&mut self, line: &[u8]) -> Result<(), Fault> {
        self.out.extend_from_slice(line);
        Ok(())
    }

    #[inline]
    pub fn end(&mut self) -> Result<(), Fault> {
        self.line(END)
    }

    pub fn number(&mut self, number: usize) -> Result<(), Fault> {
        number::append(self.out, number);
        self.line(CRLF)
    }

    pub fn truth(&mut self, truth: bool) -> Result<(), Fault> {
        self.line(if truth { b"true\r\n" } else { b"false\r\n" })
    }

    /// A listing shows one instant, so it is buffered whole. With a long key or separator it can be
    /// far larger than its collection, and must ask this as it goes.
    #[inline]
    pub fn check_size(&self) -> Result<(), Fault> {
        check_len(self.budget, self.out.len())
    }

    /// A string literal, as part of a value.
    pub fn quoted(&mut self, syntax: Syntax, string: Stored) -> Result<(), Fault> {
        syntax.write(self.out, &string.contiguous(), |len| check_len(self.budget, len))
    }

    #[inline]
    fn value_line(&mut self, len: usize) {
        self.out.extend_from_slice(b"VALUE ");
        self.out.extend_from_slice(self.key);
        self.out.extend_from_slice(b" 0 ");
        number::append(self.out, len);
        self.out.extend_from_slice(CRLF);
    }

    /// As [`Self::value`], for one that may be large.
    #[inline]
    pub fn stored(&mut self, value: Stored) -> Result<(), Fault> {
        check_len(self.budget, self.out.len() + value.len())?;
        self.value(value);
        Ok(())
    }

    /// A `VALUE` line and its data block.
    #[inline]
    pub fn value(&mut self, value: Stored) {
        self.value_line(value.len());
        value.append_to(self.out);
        self.out.extend_from_slice(CRLF);
    }

    /// A value for each of `values`. Their lines differ in the length alone, and often not in that.
    #[inline]
    pub fn values<'v>(&mut self, values: impl Iterator<Item = Stored<'v>>) -> Result<(), Fault> {
        let (mut line, mut len) = (0..0, usize::MAX);
        for value in values {
            if value.len() == len {
                self.out.extend_from_within(line.clone());
            } else {
                (line.start, len) = (self.out.len(), value.len());
                self.value_line(len);
                line.end = self.out.len();
            }
            value.append_to(self.out);
            self.out.extend_from_slice(CRLF);
            self.check_size()?;
        }
        Ok(())
    }

    #[inline]
    pub fn number_value(&mut self, number: impl itoa::Integer) {
        self.value(itoa::Buffer::new().format(number).as_bytes().into());
    }

    /// A `VALUE` line and the data block that `write` appends.
    #[inline]
    pub fn value_with(&mut self, write: impl FnOnce(&mut Self) -> Result<(), Fault>) -> Result<(), Fault> {
        let start = self.out.len();
        write(self)?;
        let end = self.out.len();
        self.value_line(end - start);
        let line_len = self.out.len() - end;
        self.out[start..].rotate_right(line_len);
        self.line(CRLF)
    }

    /// A value in which `write` puts each of `items`, with `separator` between them and brackets around.
    #[inline]
    pub fn joined_value<T>(
        &mut self,
        items: impl Iterator<Item = T>,
        [open, close]: [&str; 2],
        separator: &[u8],
        mut write: impl FnMut(&mut Self, T) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.value_with(|reply| {
            reply.out.extend_from_slice(open.as_bytes());
            for (index, item) in items.enumerate() {
                if index > 0 {
                    reply.out.extend_from_slice(separator);
                }
                write(reply, item)?;
                reply.check_size()?;
            }
            reply.line(close.as_bytes())
        })
    }

    /// Replaces whatever was written.
    pub fn fail(self, fault: Fault, command: Command) {
        let line: &[u8] = match (fault, command) {
            (Fault::Line(line), _) => line,
            (Fault::OverBudget, _) => b"SERVER_ERROR reply too large for the connection memory; ask for less\r\n",
            (Fault::Refused(Refusal::Missing), _) => NOT_FOUND,
            (Fault::Refused(Refusal::NoRoom), _) => NO_ROOM,
            (Fault::Refused(Refusal::TooLarge | Refusal::CollectionTooLarge), _) => TOO_LARGE,
            (Fault::Refused(Refusal::NoSuchIndex), _) => b"SERVER_ERROR index out of range\r\n",
            (Fault::Refused(Refusal::Overflow), _) => b"CLIENT_ERROR counter out of range\r\n",
            (_, Command::List(_)) => b"SERVER_ERROR data other than alist's format already exist.\r\n",
            (_, Command::Map(_)) => b"SERVER_ERROR data other than map's format already exist.\r\n",
            _ => b"SERVER_ERROR incompatible marshal file format (can't be read)\r\n",
        };
        self.out.truncate(self.start);
        self.out.extend_from_slice(line);
    }
}
