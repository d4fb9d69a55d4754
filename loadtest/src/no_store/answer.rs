//! Finds where each request ends and answers it, with as little work as that takes. No I/O.
//!
//! Every get is answered with the same value, marked with the key's last eight bytes as the generator marks its own.
//! So the generator checks these replies as it checks any others, and at the same cost.

use memchr::memchr2;

use crate::protocol::Protocol;
use crate::protocol::reply::{self, Kind, Stop};
use crate::workload::template::{DIGITS, mark_value};

/// A connection gets no more answers until this much has been sent.
const OUTPUT_BYTES_PER_TURN: usize = 128 << 10;
/// A larger request or reply is refused.
const LARGEST_BYTES: usize = 1 << 30;
const LONGEST_KEY: usize = 250;
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Why a connection's requests are no longer being answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    NeedsInput,
    OutputFull,
    /// The output ends with an error, after which the connection must close.
    Refused,
}

pub struct Responder {
    value_len: usize,
    /// What follows the key in a reply on the text protocol, and a whole bulk string.
    text_value: Vec<u8>,
    resp_value: Vec<u8>,
}

impl Responder {
    pub fn new(value_len: usize) -> Self {
        let block = |header: String| [header.into_bytes(), vec![b'v'; value_len], b"\r\n".into()].concat();
        Self {
            value_len,
            text_value: block(format!(" 0 {value_len}\r\n")),
            resp_value: block(format!("${value_len}\r\n")),
        }
    }

    /// Answers the whole requests at the start of `input`, and removes them.
    pub fn answer(&self, input: &mut Vec<u8>, output: &mut Vec<u8>) -> Pause {
        let mut rest = &input[..];
        let pause = loop {
            let Some(&first) = rest.first() else { break Pause::NeedsInput };
            if output.len() >= OUTPUT_BYTES_PER_TURN {
                break Pause::OutputFull;
            }
            let (is_resp, answered) = (first == b'*', output.len());
            let stop = match if is_resp { self.resp(rest, output) } else { self.text(rest, output) } {
                Ok(after) => {
                    rest = after;
                    continue;
                }
                Err(stop) => stop,
            };
            output.truncate(answered);
            if stop == Stop::Incomplete && rest.len() < LARGEST_BYTES {
                break Pause::NeedsInput;
            }
            output.extend_from_slice(if is_resp { b"-ERR" } else { b"CLIENT_ERROR" });
            output.extend_from_slice(b" this server answers only gets and sets\r\n");
            break Pause::Refused;
        };
        input.drain(..input.len() - rest.len());
        pause
    }

    /// Answers one request, and returns what follows it.
    #[inline(always)]
    fn text<'a>(&self, input: &'a [u8], output: &mut Vec<u8>) -> Result<&'a [u8], Stop> {
        if let Some(mut rest) = input.strip_prefix(b"get ") {
            loop {
                let Some(key_len) = memchr2(b' ', b'\r', rest) else {
                    return Err(if rest.len() > LONGEST_KEY { Stop::Malformed } else { Stop::Incomplete });
                };
                let (key, after) = rest.split_at(key_len);
                output.extend_from_slice(b"VALUE ");
                output.extend_from_slice(key);
                self.push_value(&self.text_value, key, output)?;
                if after[0] == b'\r' {
                    output.extend_from_slice(b"END\r\n");
                    return after.get(2..).ok_or(Stop::Incomplete);
                }
                rest = &after[1..];
            }
        }
        let (line, rest) = input.split_at(reply::line_end(input, 0)?);
        if line.starts_with(b"set ") {
            let last_space = line.iter().rposition(|&byte| byte == b' ').unwrap_or_default();
            let (value_len, _) = reply::number(line, last_space + 1)?;
            output.extend_from_slice(b"STORED\r\n");
            rest.get(value_len + 2..).ok_or(Stop::Incomplete)
        } else if line == b"version\r\n" {
            output.extend(format!("VERSION {VERSION}\r\n").bytes());
            Ok(rest)
        } else if line == b"stats\r\n" {
            output.extend(format!("STAT product no-store\r\nSTAT version {VERSION}\r\nEND\r\n").bytes());
            Ok(rest)
        } else {
            Err(Stop::Malformed)
        }
    }

    /// A RESP request has the form of a reply that is an array of bulk strings.
    #[inline(always)]
    fn resp<'a>(&self, input: &'a [u8], output: &mut Vec<u8>) -> Result<&'a [u8], Stop> {
        let array = reply::element(Protocol::Resp, input, None)?;
        let arguments = array.promises.checked_sub(1).ok_or(Stop::Malformed)?;
        let rest = &mut &input[array.len()..];
        match (take_word(rest)?, arguments) {
            (b"GET", 1) => self.push_value(&self.resp_value, take_word(rest)?, output)?,
            (b"MGET", 1..) => {
                output.push(b'*');
                output.extend_from_slice(itoa::Buffer::new().format(arguments).as_bytes());
                output.extend_from_slice(b"\r\n");
                (0..arguments).try_for_each(|_| self.push_value(&self.resp_value, take_word(rest)?, output))?;
            }
            (b"SET", 2..) => {
                (0..arguments).try_for_each(|_| take_word(rest).map(drop))?;
                output.extend_from_slice(b"+OK\r\n");
            }
            (b"PING", 0) => output.extend_from_slice(b"+PONG\r\n"),
            (b"INFO", _) => {
                (0..arguments).try_for_each(|_| take_word(rest).map(drop))?;
                let text = format!("product:no-store\r\nversion:{VERSION}\r\n");
                output.extend(format!("${}\r\n{text}\r\n", text.len()).bytes());
            }
            _ => return Err(Stop::Malformed),
        }
        Ok(rest)
    }

    /// `block` ends with the value and a CRLF.
    #[inline(always)]
    fn push_value(&self, block: &[u8], key: &[u8], output: &mut Vec<u8>) -> Result<(), Stop> {
        if output.len() > LARGEST_BYTES {
            return Err(Stop::Malformed);
        }
        output.extend_from_slice(block);
        if let Some(digits) = key.last_chunk::<DIGITS>() {
            let end = output.len() - 2;
            mark_value(&mut output[end - self.value_len..end], digits, digits);
        }
        Ok(())
    }
}

#[inline(always)]
fn take_word<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], Stop> {
    let element = reply::element(Protocol::Resp, input, None)?;
    if element.kind != Kind::Value {
        return Err(Stop::Malformed);
    }
    let whole = input.split_off(..element.len()).ok_or(Stop::Incomplete)?;
    Ok(&whole[element.header_len..][..element.value_len])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_get_the_same_answers_however_they_are_cut() {
        let value = "00000007v00000007\r\n";
        let refusal = "this server answers only gets and sets\r\n";
        let cases = [
            ("get k00000007\r\n", format!("VALUE k00000007 0 17\r\n{value}END\r\n")),
            (
                "get a 00000007\r\n",
                format!("VALUE a 0 17\r\n{}\r\nVALUE 00000007 0 17\r\n{value}END\r\n", "v".repeat(17)),
            ),
            ("set k 0 0 7\r\nget k\r\n\r\nversion\r\n", format!("STORED\r\nVERSION {VERSION}\r\n")),
            ("*2\r\n$3\r\nGET\r\n$9\r\nk00000007\r\n", format!("$17\r\n{value}")),
            ("*2\r\n$4\r\nMGET\r\n$8\r\n00000007\r\n", format!("*1\r\n$17\r\n{value}")),
            ("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$2\r\n\r\n\r\n*1\r\n$4\r\nPING\r\n", "+OK\r\n+PONG\r\n".into()),
            ("set k 0 0 x\r\n", format!("CLIENT_ERROR {refusal}")),
            ("\n", format!("CLIENT_ERROR {refusal}")),
            ("*0\r\n", format!("-ERR {refusal}")),
            ("*2\r\n$3\r\nGET\r\n:1\r\n", format!("-ERR {refusal}")),
        ];
        let responder = Responder::new(17);
        for (requests, expected) in cases {
            for piece in [1, 2, 5, 99] {
                let (mut input, mut output, mut pause) = (Vec::new(), Vec::new(), Pause::NeedsInput);
                for bytes in requests.as_bytes().chunks(piece) {
                    input.extend_from_slice(bytes);
                    pause = responder.answer(&mut input, &mut output);
                }
                let actual = (str::from_utf8(&output).unwrap(), pause == Pause::Refused);
                assert_eq!(actual, (&*expected, expected.contains(refusal)), "{requests:?} in pieces of {piece}");
            }
        }
    }
}
