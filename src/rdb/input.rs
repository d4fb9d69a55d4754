//! The smallest parts of the format, lengths and strings, and the checksum of all that has been read.

use std::io::{BufRead, ErrorKind};

use super::ReadError;

use crate::sys::crc64;

/// LZF's longest copy, of 264 bytes, is written in three.
const MOST_LZF_RATIO: u64 = 88;

enum LengthPrefix {
    Length(u64),
    /// The number of a way of writing a string.
    Special(u8),
}

/// It takes no byte from the source beyond those that are asked for.
pub struct Input<R> {
    source: R,
    /// `None` if nobody will ask for it.
    checksum: Option<u64>,
    compressed: Vec<u8>,
}

impl<R: BufRead> Input<R> {
    pub fn new(source: R) -> Self {
        Self { source, checksum: Some(0), compressed: Vec::new() }
    }

    /// For bytes whose checksum has been verified whole, which is far quicker than piece by piece.
    pub fn verified(source: R) -> Self {
        Self { checksum: None, ..Self::new(source) }
    }

    pub fn checksum(&self) -> u64 {
        self.checksum.expect("the input keeps a checksum")
    }

    pub fn is_at_end(&mut self) -> Result<bool, ReadError> {
        Ok(self.source.fill_buf()?.is_empty())
    }

    /// Shows the next `len` bytes, piece by piece.
    #[inline]
    fn pieces(&mut self, mut len: u64, mut take: impl FnMut(&[u8])) -> Result<(), ReadError> {
        while len > 0 {
            let at_hand = match self.source.fill_buf() {
                Ok([]) => return Err(ReadError::Io(ErrorKind::UnexpectedEof.into())),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                at_hand => at_hand?,
            };
            let count = len.min(at_hand.len() as u64) as usize;
            self.checksum = self.checksum.map(|so_far| crc64::extend(so_far, &at_hand[..count]));
            take(&at_hand[..count]);
            self.source.consume(count);
            len -= count as u64;
        }
        Ok(())
    }

    #[inline]
    pub fn skip(&mut self, len: u64) -> Result<(), ReadError> {
        self.pieces(len, |_| {})
    }

    pub fn append(&mut self, len: u64, out: &mut Vec<u8>) -> Result<(), ReadError> {
        self.pieces(len, |piece| out.extend_from_slice(piece))
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], ReadError> {
        let (mut bytes, mut filled) = ([0; N], 0);
        self.pieces(N as u64, |piece| {
            bytes[filled..][..piece.len()].copy_from_slice(piece);
            filled += piece.len();
        })?;
        Ok(bytes)
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8, ReadError> {
        self.array().map(|[byte]| byte)
    }

    fn prefix(&mut self) -> Result<LengthPrefix, ReadError> {
        Ok(LengthPrefix::Length(match self.byte()? {
            short @ ..0x40 => short.into(),
            high @ 0x40..0x80 => u16::from_be_bytes([high & 0x3f, self.byte()?]).into(),
            0x80 => u32::from_be_bytes(self.array()?).into(),
            0x81 => u64::from_be_bytes(self.array()?),
            special @ 0xc0.. => return Ok(LengthPrefix::Special(special & 0x3f)),
            _ => return Err(ReadError::Damaged("a length has no known form")),
        }))
    }

    pub fn length(&mut self) -> Result<u64, ReadError> {
        match self.prefix()? {
            LengthPrefix::Length(length) => Ok(length),
            LengthPrefix::Special(_) => Err(ReadError::Damaged("a string stands where a length belongs")),
        }
    }

    pub fn skip_lengths(&mut self, count: usize) -> Result<(), ReadError> {
        (0..count).try_for_each(|_| self.length().map(drop))
    }

    /// Reads a count, and then calls `read` that often. `read` must consume input.
    pub fn repeat(&mut self, mut read: impl FnMut(&mut Self) -> Result<(), ReadError>) -> Result<(), ReadError> {
        (0..self.length()?).try_for_each(|_| read(self))
    }

    /// The next string where it lies, if it is plain, at hand, and so short that its length is one byte. It is not consumed.
    #[inline]
    pub fn peek_short_string(&mut self) -> Result<Option<&[u8]>, ReadError> {
        match self.source.fill_buf() {
            Ok([len @ ..0x40, rest @ ..]) => Ok(rest.get(..usize::from(*len))),
            Err(error) if error.kind() != ErrorKind::Interrupted => Err(error.into()),
            _ => Ok(None),
        }
    }

    /// Puts the next string in `out`. One of more than `most` bytes is passed over, and gives false.
    pub fn string(&mut self, most: usize, out: &mut Vec<u8>) -> Result<bool, ReadError> {
        out.clear();
        let number: i32 = match self.prefix()? {
            LengthPrefix::Length(len) if len > most as u64 => return self.skip(len).map(|()| false),
            LengthPrefix::Length(len) => return self.append(len, out).map(|()| true),
            LengthPrefix::Special(0) => i8::from_le_bytes(self.array()?).into(),
            LengthPrefix::Special(1) => i16::from_le_bytes(self.array()?).into(),
            LengthPrefix::Special(2) => i32::from_le_bytes(self.array()?),
            LengthPrefix::Special(3) => return self.compressed_string(most, out),
            LengthPrefix::Special(_) => return Err(ReadError::Damaged("a string has no known form")),
        };
        out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        Ok(out.len() <= most)
    }

    fn compressed_string(&mut self, most: usize, out: &mut Vec<u8>) -> Result<bool, ReadError> {
        const DAMAGED: ReadError = ReadError::Damaged("a compressed string does not expand");
        let (stored, len) = (self.length()?, self.length()?);
        if len > stored.saturating_mul(MOST_LZF_RATIO) || stored > len.saturating_mul(2) {
            return Err(DAMAGED);
        }
        if len > most as u64 {
            return self.skip(stored).map(|()| false);
        }
        let mut compressed = std::mem::take(&mut self.compressed);
        compressed.clear();
        self.append(stored, &mut compressed)?;
        out.resize(len as usize, 0);
        let expanded = lzf_rust::decompress(&compressed, out);
        self.compressed = compressed;
        if expanded.is_ok_and(|expanded| expanded == out.len()) { Ok(true) } else { Err(DAMAGED) }
    }

    pub fn skip_string(&mut self) -> Result<(), ReadError> {
        self.string(0, &mut Vec::new()).map(drop)
    }
}
