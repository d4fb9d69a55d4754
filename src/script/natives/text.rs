//! Builds a string outside Lua's heap, within the limits on memory and time.

use super::numeral;
use crate::script::limits::MEMORY_LIMIT_BYTES;
use crate::script::run::RUN;
use crate::sys::lua::{Frame, Result, Value};

/// The end of the run's buffer. What comes before it belongs to calls that have yet to return.
pub struct Text<'a> {
    frame: &'a Frame,
    buffer: &'a mut Vec<u8>,
    start: usize,
}

impl Text<'_> {
    pub fn len(&self) -> usize {
        self.buffer.len() - self.start
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[self.start..]
    }

    /// Checks the limits before `len` more bytes are added.
    #[inline]
    pub fn admit(&mut self, len: usize) -> Result<()> {
        if self.buffer.len().saturating_add(len) > MEMORY_LIMIT_BYTES {
            return Err(self.frame.out_of_memory());
        }
        self.frame.poll()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.admit(bytes.len())?;
        match bytes {
            [] => {}
            [byte] => self.buffer.push(*byte),
            _ => self.buffer.extend_from_slice(bytes),
        }
        Ok(())
    }

    /// As `%g` writes it with that many digits.
    #[inline]
    pub fn append_number(&mut self, number: f64, precision: usize) -> Result<()> {
        match numeral::as_short_integer(number, precision) {
            Some(whole) => self.append(itoa::Buffer::new().format(whole).as_bytes()),
            None => self.append(&numeral::general(number, precision)),
        }
    }

    /// Checks no limit, so a loop must call another method too.
    #[inline]
    pub fn push(&mut self, byte: u8) {
        self.buffer.push(byte);
    }

    /// Repeats what it holds until it is `len` bytes long. It must not be empty.
    pub fn repeat_to(&mut self, len: usize) -> Result<()> {
        self.admit(len.saturating_sub(self.len()))?;
        while self.len() < len {
            self.buffer.extend_from_within(self.start..self.start + self.len().min(len - self.len()));
        }
        Ok(())
    }
}

/// A text that is written in several steps, between which a script's own code may run.
pub struct Draft {
    start: usize,
}

impl Draft {
    #[inline]
    pub fn new() -> Self {
        Self { start: RUN.with(|run| run.text.borrow().len()) }
    }

    #[inline]
    pub fn write<T>(&self, frame: &Frame, write: impl FnOnce(&mut Text) -> Result<T>) -> Result<T> {
        RUN.with(|run| write(&mut Text { frame, buffer: &mut run.text.borrow_mut(), start: self.start }))
    }

    /// Pushes the text as a string.
    #[inline]
    pub fn answer(self, frame: &Frame) -> Result<usize> {
        self.write(frame, |text| frame.answer(Value::String(frame.string(text.bytes_mut())?)))
    }
}

impl Drop for Draft {
    #[inline]
    fn drop(&mut self) {
        RUN.with(|run| run.text.borrow_mut().truncate(self.start));
    }
}

/// Pushes what `write` writes as a function's one result.
#[inline]
pub fn answer(frame: &Frame, write: impl FnOnce(&mut Text) -> Result<()>) -> Result<usize> {
    let string = RUN.with(|run| {
        let buffer = &mut *run.text.borrow_mut();
        let mut text = Text { frame, start: buffer.len(), buffer };
        let string = write(&mut text).and_then(|()| frame.string(text.bytes_mut()));
        text.buffer.truncate(text.start);
        string
    });
    frame.answer(Value::String(string?))
}

/// For a few bytes at a time. Like [`Text::push`], it checks no limit.
impl std::io::Write for Text<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.buffer.write(bytes)
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> std::io::Result<()> {
        self.buffer.write_all(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
