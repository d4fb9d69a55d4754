//! Reads request frames and writes response frames.
//!
//! ```text
//! byte  0      1       2..4     4           5          6..8    8..12     12..16  16..24
//!       magic  opcode  key len  extras len  data type  status  body len  opaque  CAS     extras, key, value
//! ```
//! Numbers are big-endian. A request's status bytes are unused.

use super::opcode::{Opcode, Operation};
use crate::protocol::driver::Parsed;
use crate::protocol::lines::MAX_MEMCACHED_KEY_BYTES;

pub const REQUEST_MAGIC: u8 = 0x80;
const RESPONSE_MAGIC: u8 = 0x81;
const HEADER_BYTES: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    header: &'a [u8; HEADER_BYTES],
    pub operation: Operation,
    /// Whether the usual outcome gets no response: a miss for a get, success for the others.
    pub quiet: bool,
    pub fault: Option<Fault>,
    /// `extras` has a length that the operation takes.
    pub extras: &'a [u8],
    pub key: &'a [u8],
    pub value: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The value is over the item limit, and is being thrown away.
    TooLarge,
    /// The opcode is not one of ours, and the body is being thrown away.
    Unknown,
    /// The lengths do not suit the opcode, so they cannot be trusted to lead to the next frame.
    Malformed,
    /// The first byte is not a request's.
    NotAFrame,
}

#[inline(always)]
pub fn parse(input: &[u8], item_limit: usize) -> Parsed<Request<'_>> {
    let faulty = |header, fault, consumed| {
        let (operation, fault) = (Operation::Noop, Some(fault));
        let request = Request { header, operation, quiet: false, fault, extras: &[], key: &[], value: &[] };
        Parsed::Complete { request, consumed }
    };
    if input[0] != REQUEST_MAGIC {
        return faulty(&[0; HEADER_BYTES], Fault::NotAFrame, input.len());
    }
    let Some((header, body)) = input.split_first_chunk::<HEADER_BYTES>() else {
        return Parsed::Incomplete { needed: HEADER_BYTES };
    };
    let (key_len, extras_len) = (usize::from(u16::from_be_bytes(bytes_at(header, 2))), usize::from(header[4]));
    let body_len = u32::from_be_bytes(bytes_at(header, 8)) as usize;
    let consumed = HEADER_BYTES + body_len;
    let Some(Opcode { operation, quiet, .. }) = Opcode::of(header[1]) else {
        return faulty(header, Fault::Unknown, consumed);
    };
    let value_len = match body_len.checked_sub(extras_len + key_len) {
        Some(len) if key_len <= MAX_MEMCACHED_KEY_BYTES && operation.takes(extras_len, key_len, len) => len,
        _ => return faulty(header, Fault::Malformed, input.len()),
    };
    let fault = (value_len > item_limit).then_some(Fault::TooLarge);
    let kept_len = if fault.is_some() { body_len - value_len } else { body_len };
    let Some(kept) = body.get(..kept_len) else { return Parsed::Incomplete { needed: HEADER_BYTES + kept_len } };
    let (extras, rest) = kept.split_at(extras_len);
    let (key, value) = rest.split_at(key_len);
    Parsed::Complete { request: Request { header, operation, quiet, fault, extras, key, value }, consumed }
}

#[inline(always)]
fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the length was checked")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponseStatus {
    Ok = 0x00,
    NotFound = 0x01,
    Exists = 0x02,
    TooLarge = 0x03,
    Invalid = 0x04,
    NotStored = 0x05,
    NotANumber = 0x06,
    /// The protocol's own name for it is "the vbucket belongs to another server".
    ClusterNode = 0x07,
    Forbidden = 0x20,
    Unknown = 0x81,
    NoRoom = 0x82,
    /// The protocol's temporary failure.
    Replica = 0x86,
}

impl ResponseStatus {
    fn message(self) -> &'static str {
        match self {
            Self::Ok => "",
            Self::NotFound => "Not found",
            Self::Exists => "Data exists for key.",
            Self::TooLarge => "Too large.",
            Self::Invalid => "Invalid arguments",
            Self::NotStored => "Not stored.",
            Self::NotANumber => "Non-numeric server-side value for incr or decr",
            Self::ClusterNode => "Only Redis Cluster clients can use this node's keys",
            Self::Forbidden => "Auth failure.",
            Self::Unknown => "Unknown command",
            Self::NoRoom => "Out of memory",
            Self::Replica => "This server is a replica",
        }
    }
}

/// The name of the error that `responses` start with. A miss or a failed condition is an answer, not an error.
#[inline(always)]
pub fn error_name(responses: &[u8]) -> Option<&'static str> {
    const ERRORS: [(ResponseStatus, &str); 8] = [
        (ResponseStatus::TooLarge, "TOO_LARGE"),
        (ResponseStatus::Invalid, "INVALID_ARGUMENTS"),
        (ResponseStatus::NotANumber, "NOT_A_NUMBER"),
        (ResponseStatus::ClusterNode, "CLUSTER_NODE"),
        (ResponseStatus::Forbidden, "AUTH_ERROR"),
        (ResponseStatus::Unknown, "UNKNOWN_COMMAND"),
        (ResponseStatus::NoRoom, "OUT_OF_MEMORY"),
        (ResponseStatus::Replica, "TEMPORARY_FAILURE"),
    ];
    let status = responses.get(7).filter(|&&status| status > ResponseStatus::Exists as u8)?;
    ERRORS.iter().find(|(error, _)| *error as u8 == *status).map(|&(_, name)| name)
}

impl Request<'_> {
    pub fn opcode(&self) -> u8 {
        self.header[1]
    }

    /// The CAS value that the item must have.
    #[inline(always)]
    pub fn if_cas(&self) -> Option<u64> {
        Some(u64::from_be_bytes(bytes_at(self.header, 16))).filter(|&cas| cas != 0)
    }

    #[inline(always)]
    pub fn extra_u32(&self, at: usize) -> u32 {
        u32::from_be_bytes(bytes_at(self.extras, at))
    }

    pub fn extra_u64(&self, at: usize) -> u64 {
        u64::from_be_bytes(bytes_at(self.extras, at))
    }

    /// Writes a response's header. The caller adds extras, a key and a value of these lengths.
    #[inline(always)]
    pub fn begin_response(
        &self,
        out: &mut Vec<u8>,
        status: ResponseStatus,
        cas: u64,
        [extras, key, value]: [usize; 3],
    ) {
        let mut header = [0; HEADER_BYTES];
        (header[0], header[1], header[4]) = (RESPONSE_MAGIC, self.header[1], extras as u8);
        header[2..4].copy_from_slice(&(key as u16).to_be_bytes());
        header[6..8].copy_from_slice(&(status as u16).to_be_bytes());
        header[8..12].copy_from_slice(&((extras + key + value) as u32).to_be_bytes());
        header[12..16].copy_from_slice(&self.header[12..16]);
        header[16..].copy_from_slice(&cas.to_be_bytes());
        out.extend_from_slice(&header);
    }

    /// Reports success, unless the request is quiet.
    #[inline(always)]
    pub fn succeed(&self, out: &mut Vec<u8>, cas: u64, value: &[u8]) {
        if !self.quiet {
            self.begin_response(out, ResponseStatus::Ok, cas, [0, 0, value.len()]);
            out.extend_from_slice(value);
        }
    }

    pub fn fail(&self, out: &mut Vec<u8>, status: ResponseStatus) {
        self.begin_response(out, status, 0, [0, 0, status.message().len()]);
        out.extend_from_slice(status.message().as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 100;

    /// A frame with these lengths in its header, and as much of its body as fits in 400 bytes.
    fn frame(opcode: u8, extras: u8, key: u16, body: u32) -> Vec<u8> {
        let mut frame =
            [&[REQUEST_MAGIC, opcode][..], &key.to_be_bytes(), &[extras, 0, 0, 0], &body.to_be_bytes()].concat();
        frame.resize(HEADER_BYTES + body.min(400) as usize, b'x');
        frame
    }

    #[test]
    fn lengths_decide_what_a_frame_is_and_where_it_ends() {
        let cases = [
            ("get", frame(0x00, 0, 250, 250), None, 274),
            ("set at the limit", frame(0x01, 8, 1, 109), None, 133),
            ("set over the limit", frame(0x01, 8, 1, 110), Some(Fault::TooLarge), 134),
            ("set of 4 GiB", frame(0x01, 8, 1, u32::MAX), Some(Fault::TooLarge), 24 + u32::MAX as usize),
            ("unknown opcode", frame(0x55, 0, 0, 1000), Some(Fault::Unknown), 1024),
            ("key too long", frame(0x00, 0, 251, 251), Some(Fault::Malformed), 275),
            ("get without a key", frame(0x00, 0, 0, 0), Some(Fault::Malformed), 24),
            ("get with a value", frame(0x00, 0, 1, 2), Some(Fault::Malformed), 26),
            ("set without extras", frame(0x01, 0, 1, 2), Some(Fault::Malformed), 26),
            ("body shorter than its parts", frame(0x01, 8, 2, 9), Some(Fault::Malformed), 33),
            ("text", b"get k\r\n".to_vec(), Some(Fault::NotAFrame), 7),
        ];
        for (name, input, fault, end) in cases {
            let Parsed::Complete { request, consumed } = parse(&input, LIMIT) else { panic!("{name} is incomplete") };
            assert_eq!((request.fault, consumed), (fault, end), "{name}");
        }
    }

    #[test]
    fn part_of_a_frame_asks_for_no_more_than_the_rest() {
        let whole = frame(0x01, 8, 3, 20);
        for len in 1..whole.len() {
            let Parsed::Incomplete { needed } = parse(&whole[..len], LIMIT) else { panic!("{len} bytes are complete") };
            assert!(len < needed && needed <= whole.len(), "{len} bytes");
        }
    }
}
