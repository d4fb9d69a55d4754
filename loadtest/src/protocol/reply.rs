//! Cuts a reply stream into elements: a line, or a header and the value that it announces.
//!
//! Only an element's header has to be present, so a large value can be checked as it passes.
//! The replies to gets and sets are matched first, without searching for the end of the line.

use super::Protocol;

/// No header is longer, so a stream with no line ends is refused rather than buffered.
const LONGEST_LINE: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Value,
    /// A value after its key. Holds the key's last eight bytes.
    NamedValue([u8; 8]),
    /// The header of a RESP array.
    Array,
    Status,
    /// Nothing was found or the condition did not hold; also the `END` after values.
    Nothing,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    pub kind: Kind,
    pub header_len: usize,
    pub value_len: usize,
    /// The length of the CRLF after the value, if the protocol has one.
    pub trailer_len: usize,
    /// How many further elements of the same reply this one promises.
    pub promises: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Incomplete,
    Malformed,
}

/// Reads the header of the element that starts `input`.
///
/// `key_len` is the length of every key that was asked for, if they all have the same.
#[inline(always)]
pub fn element(protocol: Protocol, input: &[u8], key_len: Option<usize>) -> Result<Element, Stop> {
    match protocol {
        Protocol::Text | Protocol::Meta => memcached_line(input, key_len),
        Protocol::Binary => binary(input),
        Protocol::Resp => resp(input),
    }
}

/// Whether a reply of `Kind::Nothing` is that of a read, rather than a refused write or a count of 0.
pub fn is_no_data(reply: &[u8]) -> bool {
    matches!(reply, [b'$' | b'*', ..] | [b'E', b'N', ..] | [0x81, 0x00 | 0x1d, ..])
}

impl Element {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.header_len + self.value_len + self.trailer_len
    }

    #[inline(always)]
    fn line(kind: Kind, header_len: usize) -> Self {
        Self { kind, header_len, value_len: 0, trailer_len: 0, promises: 0 }
    }

    #[inline(always)]
    fn block(kind: Kind, header_len: usize, value_len: usize) -> Self {
        Self { kind, header_len, value_len, trailer_len: 2, promises: 0 }
    }
}

#[inline(always)]
fn memcached_line(input: &[u8], key_len: Option<usize>) -> Result<Element, Stop> {
    if begins(input, b"VALUE ") {
        let key_end = match key_len {
            Some(len) if input.get(6 + len) == Some(&b' ') => 6 + len,
            _ => search(b' ', input, 6)?,
        };
        let name = input[..key_end].last_chunk().copied().unwrap_or_default();
        let (_flags, flags_end) = number(input, key_end + 1)?;
        let (len, len_end) = number(input, flags_end + 1)?;
        let block = Element::block(Kind::NamedValue(name), line_end(input, len_end)?, len);
        Ok(Element { promises: 1, ..block })
    } else if begins(input, b"END\r\n") {
        Ok(Element::line(Kind::Nothing, 5))
    } else if begins(input, b"STORED\r\n") {
        Ok(Element::line(Kind::Status, 8))
    } else if begins(input, b"VA ") {
        let (len, len_end) = number(input, 3)?;
        Ok(Element::block(Kind::Value, line_end(input, len_end)?, len))
    } else {
        let end = line_end(input, input.len().min(2))?;
        let kind = match &input[..end] {
            [b'E', b'R', b'R', ..] | [_, _, _, _, _, _, b'_', b'E', b'R', b'R', ..] => Kind::Error,
            // From a server that speaks only RESP.
            [b'-', b'A'..=b'Z', ..] => Kind::Error,
            [b'E', b'N' | b'X', ..] | [b'N', b'F' | b'S', ..] | [b'N', b'O', b'T', b'_', ..] => Kind::Nothing,
            _ => Kind::Status,
        };
        Ok(Element::line(kind, end))
    }
}

#[inline(always)]
fn resp(input: &[u8]) -> Result<Element, Stop> {
    let line = |kind, from| Ok(Element::line(kind, line_end(input, from)?));
    match input {
        [b'$' | b'*', b'-', b'1', ..] => line(Kind::Nothing, 3),
        [b'$', b'0'..=b'9', ..] => {
            let (len, len_end) = number(input, 1)?;
            Ok(Element::block(Kind::Value, line_end(input, len_end)?, len))
        }
        [b'+', b'O', b'K', ..] => line(Kind::Status, 3),
        [b'*' | b':', b'0', ..] => line(Kind::Nothing, 2),
        [b'*', b'1'..=b'9', ..] => {
            let (promises, end) = number(input, 1)?;
            Ok(Element { promises, ..line(Kind::Array, end)? })
        }
        [b'+' | b':', _, ..] => line(Kind::Status, 2),
        [b'-', ..] => line(Kind::Error, 1),
        [] | [b'$' | b'*' | b'+' | b':'] | [b'$' | b'*', b'-'] => Err(Stop::Incomplete),
        _ => Err(Stop::Malformed),
    }
}

#[inline(always)]
fn binary(input: &[u8]) -> Result<Element, Stop> {
    if input.first().is_some_and(|&magic| magic != 0x81) {
        return Err(Stop::Malformed);
    }
    let header: &[u8; 24] = input.first_chunk().ok_or(Stop::Incomplete)?;
    let key_and_extras = usize::from(u16::from_be_bytes([header[2], header[3]])) + usize::from(header[4]);
    let body_len = u32::from_be_bytes([header[8], header[9], header[10], header[11]]) as usize;
    let kind = match u16::from_be_bytes([header[6], header[7]]) {
        // Only the get family answers with extras: the item's flags.
        0 if header[4] > 0 => Kind::Value,
        0 => Kind::Status,
        // Not found, exists, not stored.
        1 | 2 | 5 => Kind::Nothing,
        _ => Kind::Error,
    };
    let value_len = body_len.checked_sub(key_and_extras).ok_or(Stop::Malformed)?;
    Ok(Element { value_len, ..Element::line(kind, 24 + key_and_extras) })
}

/// `starts_with` as a few instructions, where that one may become a call to `memcmp`.
#[inline(always)]
fn begins<const N: usize>(input: &[u8], start: &[u8; N]) -> bool {
    input.first_chunk() == Some(start)
}

/// Reads up to ten digits at `start`. Gives their value and the index of the byte after them.
#[inline(always)]
pub fn number(input: &[u8], start: usize) -> Result<(usize, usize), Stop> {
    let mut value = 0;
    for at in start..start + 11 {
        match *input.get(at).ok_or(Stop::Incomplete)? {
            digit @ b'0'..=b'9' => value = value * 10 + usize::from(digit - b'0'),
            _ if at == start => break,
            _ => return Ok((value, at)),
        }
    }
    Err(Stop::Malformed)
}

/// The index after the next line end, which is expected at `from`.
#[inline(always)]
pub fn line_end(input: &[u8], from: usize) -> Result<usize, Stop> {
    if begins(&input[from..], b"\r\n") { Ok(from + 2) } else { Ok(search(b'\n', input, from)? + 1) }
}

fn search(byte: u8, input: &[u8], from: usize) -> Result<usize, Stop> {
    match memchr::memchr(byte, &input[from..]) {
        Some(offset) => Ok(from + offset),
        None if input.len() > LONGEST_LINE => Err(Stop::Malformed),
        None => Err(Stop::Incomplete),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Protocol::{Binary, Meta, Resp, Text};

    #[test]
    fn a_header_is_classified_only_once_it_is_whole() {
        let cases = [
            (Text, "VALUE k12345678 7 30\r\n", Kind::NamedValue(*b"12345678"), 30),
            (Text, "VALUE k12345678 0 3 99\r\n", Kind::NamedValue(*b"12345678"), 3),
            (Text, "END\r\n", Kind::Nothing, 0),
            (Text, "NOT_STORED\r\n", Kind::Nothing, 0),
            (Text, "EXISTS\r\n", Kind::Nothing, 0),
            (Text, "7\r\n", Kind::Status, 0),
            (Text, "ERROR\r\n", Kind::Error, 0),
            (Text, "SERVER_ERROR out of memory\r\n", Kind::Error, 0),
            (Text, "CLIENT_ERROR bad\r\n", Kind::Error, 0),
            (Text, "-ERR unknown command\r\n", Kind::Error, 0),
            (Meta, "VA 12 f0\r\n", Kind::Value, 12),
            (Meta, "HD\r\n", Kind::Status, 0),
            (Meta, "NF\r\n", Kind::Nothing, 0),
            (Resp, "$0\r\n", Kind::Value, 0),
            (Resp, "$-1\r\n", Kind::Nothing, 0),
            (Resp, "*12\r\n", Kind::Array, 0),
            (Resp, "*0\r\n", Kind::Nothing, 0),
            (Resp, ":-4\r\n", Kind::Status, 0),
            (Resp, "-ERR no\r\n", Kind::Error, 0),
        ];
        for (protocol, header, kind, value_len) in cases {
            for key_len in [None, Some(9)] {
                let found = element(protocol, header.as_bytes(), key_len).unwrap();
                let actual = (found.kind, found.header_len, found.value_len);
                assert_eq!(actual, (kind, header.len(), value_len), "{header:?}");
                for cut in 0..header.len() {
                    let part = element(protocol, &header.as_bytes()[..cut], key_len);
                    assert_eq!(part, Err(Stop::Incomplete), "{header:?} cut at {cut}");
                }
            }
        }
    }

    #[test]
    fn foreign_bytes_are_malformed() {
        let endless = "x".repeat(LONGEST_LINE + 1);
        let cases = [
            (Resp, "ERROR\r\n"),
            (Resp, "$x\r\n"),
            (Resp, "$99999999999999999999999\r\n"),
            (Binary, "ERROR\r\n"),
            (Text, "VALUE k 0 -1\r\n"),
            (Text, &endless),
        ];
        for (protocol, input) in cases {
            let found = element(protocol, input.as_bytes(), None);
            assert_eq!(found, Err(Stop::Malformed), "{input:.40}");
        }
    }
}
