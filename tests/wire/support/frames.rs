//! memcached's binary protocol, for the test client.

use super::Client;

pub const GET: u8 = 0x00;
pub const SET: u8 = 0x01;
pub const NOOP: u8 = 0x0a;

#[derive(Debug, PartialEq, Eq)]
pub struct Response {
    pub opcode: u8,
    pub status: u16,
    pub cas: u64,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

pub fn frame(opcode: u8, extras: &[u8], key: &[u8], value: &[u8]) -> Vec<u8> {
    let (key_len, body_len) = (key.len() as u16, (extras.len() + key.len() + value.len()) as u32);
    let lengths = [&key_len.to_be_bytes()[..], &[extras.len() as u8, 0, 0, 0], &body_len.to_be_bytes()].concat();
    [&[0x80, opcode][..], &lengths, &[0; 12], extras, key, value].concat()
}

impl Client {
    #[track_caller]
    pub fn response(&mut self) -> Response {
        let header = self.bytes(24);
        assert_eq!(header[0], 0x81, "the magic byte");
        let number = |at: std::ops::Range<usize>| header[at].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        let mut key = self.bytes(number(8..12) as usize).split_off(header[4].into());
        let value = key.split_off(number(2..4) as usize);
        Response { opcode: header[1], status: number(6..8) as u16, cas: number(16..24), key, value }
    }
}
