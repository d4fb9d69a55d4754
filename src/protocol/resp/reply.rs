//! Writes replies in the connection's version of RESP.

use std::ops::Range;

use super::error::{Outcome, REPLY_TOO_LARGE};
use crate::command::number;
use crate::instance::ReplyBudget;
use crate::replies::Replies;
use crate::score;
use crate::store::Value;
use crate::store::collection::Stored;
use crate::sys::append::Append;

pub struct Reply<'a> {
    pub bytes: &'a mut Replies,
    pub resp3: bool,
    pub budget: ReplyBudget<'a>,
}

#[inline(always)]
pub fn append_header(out: &mut Vec<u8>, marker: u8, number: i64) {
    match number {
        0..=9 => out.append_all([&[marker, b'0' + number as u8, b'\r', b'\n']]),
        10..=99 => out.append_all([&[marker, b'0' + number as u8 / 10, b'0' + number as u8 % 10, b'\r', b'\n']]),
        _ => {
            out.push(marker);
            number::append(out, number);
            out.append_all([b"\r\n"]);
        }
    }
}

#[inline(always)]
pub fn append_bulk(out: &mut Vec<u8>, bytes: &[u8]) {
    append_header(out, b'$', bytes.len() as i64);
    out.append_all([bytes, b"\r\n"]);
}

impl Reply<'_> {
    #[inline(always)]
    pub fn ok(&mut self) {
        self.bytes.append_all([b"+OK\r\n"]);
    }

    pub fn status(&mut self, text: impl AsRef<[u8]>) {
        self.line(b'+', text.as_ref());
    }

    pub fn error(&mut self, text: &[u8]) {
        self.line(b'-', text);
    }

    /// The text may hold a client's bytes, which must neither end the line nor drive a terminal.
    fn line(&mut self, marker: u8, text: &[u8]) {
        self.bytes.push(marker);
        self.bytes.extend(text.iter().map(|&byte| if byte.is_ascii_control() { b' ' } else { byte }));
        self.bytes.append_all([b"\r\n"]);
    }

    #[inline]
    pub fn int(&mut self, number: impl Into<i64>) {
        append_header(self.bytes, b':', number.into());
    }

    #[inline]
    pub fn count(&mut self, count: usize) {
        self.int(count as i64);
    }

    #[inline(always)]
    pub fn null(&mut self) {
        if self.resp3 { self.bytes.append_all([b"_\r\n"]) } else { self.bytes.append_all([b"$-1\r\n"]) }
    }

    pub fn null_array(&mut self) {
        self.bytes.extend_from_slice(if self.resp3 { b"_\r\n" } else { b"*-1\r\n" });
    }

    #[inline]
    pub fn bulk(&mut self, bytes: impl AsRef<[u8]>) {
        append_bulk(self.bytes, bytes.as_ref());
    }

    /// Refuses to let the output outgrow the memory budget for connections.
    #[inline(always)]
    pub fn check_budget(&self, bytes: usize) -> Outcome {
        if self.budget.allows_with_pinned(self.bytes.held_bytes() + bytes, || self.bytes.pinned_bytes()) {
            Ok(())
        } else {
            Err(REPLY_TOO_LARGE)
        }
    }

    /// A stored string, within the budget.
    #[inline(always)]
    pub fn value(&mut self, value: Value) -> Outcome {
        let Some(bytes) = value.as_slice() else { return self.value_range(value, 0..value.len()) };
        self.check_budget(bytes.len())?;
        append_bulk(self.bytes, bytes);
        Ok(())
    }

    pub fn value_range(&mut self, value: Value, range: Range<usize>) -> Outcome {
        self.check_budget(self.bytes.cost_of(value, range.clone()))?;
        append_header(self.bytes, b'$', range.len() as i64);
        self.bytes.append_range(value, range);
        self.bytes.append_all([b"\r\n"]);
        Ok(())
    }

    /// An element, field or value of a collection, within the budget.
    #[inline(always)]
    pub fn stored(&mut self, stored: Stored) -> Outcome {
        self.check_budget(stored.len())?;
        append_header(self.bytes, b'$', stored.len() as i64);
        stored.append_to(self.bytes);
        self.bytes.append_all([b"\r\n"]);
        Ok(())
    }

    #[inline]
    pub fn stored_or_null(&mut self, stored: Option<Stored>) -> Outcome {
        match stored {
            Some(stored) => self.stored(stored)?,
            None => self.null(),
        }
        Ok(())
    }

    #[inline]
    pub fn stored_array<'s>(&mut self, len: usize, mut items: impl Iterator<Item = Stored<'s>>) -> Outcome {
        self.array(len);
        items.try_for_each(|item| self.stored(item))
    }

    /// Text that redis-cli prints as it is.
    pub fn text(&mut self, text: &str) {
        self.verbatim(b"txt", text.as_bytes());
    }

    /// The format is cut or padded to three bytes.
    pub fn verbatim(&mut self, format: &[u8], text: &[u8]) {
        if !self.resp3 {
            return self.bulk(text);
        }
        append_header(self.bytes, b'=', text.len() as i64 + 4);
        self.bytes.extend(format.iter().chain(b"   ").take(3));
        [b":", text, b"\r\n"].iter().for_each(|part| self.bytes.extend_from_slice(part));
    }

    pub fn boolean(&mut self, truth: bool) {
        if self.resp3 { self.line(b'#', if truth { b"t" } else { b"f" }) } else { self.int(truth) }
    }

    /// A double or a big number, as RESP3's marker says.
    pub fn numeral(&mut self, marker: u8, digits: &[u8]) {
        if self.resp3 { self.line(marker, digits) } else { self.bulk(digits) }
    }

    #[inline]
    pub fn score(&mut self, score: f64) {
        let mut digits = itoa::Buffer::new();
        let text = match score::as_whole(score) {
            Some(whole) => digits.format(whole).as_bytes(),
            None => &score::format(score),
        };
        if self.resp3 { self.bytes.append_all([b",", text, b"\r\n"]) } else { append_bulk(self.bytes, text) }
    }

    #[inline]
    pub fn array(&mut self, len: usize) {
        append_header(self.bytes, b'*', len as i64);
    }

    /// What a client may be sent unasked.
    pub fn push(&mut self, len: usize) {
        append_header(self.bytes, if self.resp3 { b'>' } else { b'*' }, len as i64);
    }

    pub fn set(&mut self, len: usize) {
        append_header(self.bytes, if self.resp3 { b'~' } else { b'*' }, len as i64);
    }

    pub fn map(&mut self, pairs: usize) {
        if self.resp3 { append_header(self.bytes, b'%', pairs as i64) } else { self.array(2 * pairs) }
    }
}
