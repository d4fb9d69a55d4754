//! Reads the commands that a primary sends after its copy, a command or a whole transaction at a time.

use std::io::{self, BufRead, ErrorKind, Read};
use std::ops::Range;

use crate::command::number;

/// A marker, a 64-bit number and CRLF.
const LONGEST_HEADER: u64 = 23;
/// Buffers that have grown past this are not kept for the next unit.
const KEPT_BYTES: usize = 1 << 20;
/// What a word takes beside its bytes, here and when it is run.
const WORD_BYTES: usize = 64;

/// One command, as the primary sent it.
pub struct Sent<'a> {
    /// There is at least one.
    pub words: Vec<&'a [u8]>,
    /// A word was too long to keep, and stands here as an empty one.
    pub is_cut: bool,
}

/// What must take effect at one instant.
#[derive(Default)]
pub struct AtomicUnit {
    bytes: Vec<u8>,
    words: Vec<Range<usize>>,
    /// Each command's words, and whether any was cut.
    commands: Vec<(Range<usize>, bool)>,
    /// How far it moves the offset of replication.
    pub sent_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct UnitLimits {
    /// A longer word is passed over.
    pub word_bytes: usize,
    /// A larger unit is an error of the kind [`ErrorKind::Unsupported`].
    pub unit_bytes: usize,
}

fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it has sent something that is not a command")
}

impl AtomicUnit {
    pub fn commands(&self) -> impl Iterator<Item = Sent<'_>> {
        self.commands.iter().map(|(words, is_cut)| Sent {
            words: self.words[words.clone()].iter().map(|word| &self.bytes[word.clone()]).collect(),
            is_cut: *is_cut,
        })
    }

    /// Replaces it with the next one. `MULTI` and `EXEC` are among its commands.
    pub fn read(&mut self, stream: &mut impl BufRead, limits: UnitLimits) -> io::Result<()> {
        if self.held_bytes() > KEPT_BYTES {
            *self = Self::default();
        }
        self.bytes.clear();
        self.words.clear();
        self.commands.clear();
        self.sent_bytes = 0;
        if self.read_command(stream, limits)?.eq_ignore_ascii_case(b"multi") {
            while !self.read_command(stream, limits)?.eq_ignore_ascii_case(b"exec") {}
        }
        Ok(())
    }

    fn held_bytes(&self) -> usize {
        self.bytes.len() + self.words.len() * WORD_BYTES
    }

    /// Returns its name.
    fn read_command(&mut self, stream: &mut impl BufRead, limits: UnitLimits) -> io::Result<&[u8]> {
        let (first, mut is_cut) = (self.words.len(), false);
        for _ in 0..self.header(stream, b'*')? {
            let (len, start) = (self.header(stream, b'$')?, self.bytes.len());
            let is_kept = len <= limits.word_bytes as u64;
            if self.held_bytes() + if is_kept { len as usize } else { 0 } > limits.unit_bytes {
                return Err(io::Error::new(ErrorKind::Unsupported, "it has sent a transaction that is larger than -m"));
            }
            // Either way memory is taken only for what arrives. If that is too little, the next read fails.
            if is_kept {
                stream.take(len).read_to_end(&mut self.bytes)?;
            } else {
                io::copy(&mut stream.take(len), &mut io::sink())?;
            }
            let mut end = [0; 2];
            stream.read_exact(&mut end)?;
            if end != *b"\r\n" {
                return Err(damaged());
            }
            self.words.push(start..self.bytes.len());
            self.sent_bytes += len + 2;
            is_cut |= !is_kept;
        }
        self.commands.push((first..self.words.len(), is_cut));
        Ok(&self.bytes[self.words.get(first).ok_or_else(damaged)?.clone()])
    }

    /// The number on the next line.
    fn header(&mut self, stream: &mut impl BufRead, marker: u8) -> io::Result<u64> {
        let start = self.bytes.len();
        let len = stream.take(LONGEST_HEADER).read_until(b'\n', &mut self.bytes)? as u64;
        if len < LONGEST_HEADER && !self.bytes[start..].ends_with(b"\n") {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let digits = self.bytes[start..].strip_prefix(&[marker]).and_then(|line| line.strip_suffix(b"\r\n"));
        let number = digits.and_then(number::unsigned);
        self.bytes.truncate(start);
        self.sent_bytes += len;
        number.ok_or_else(damaged)
    }
}
