//! Asks for statistics over memcached's binary protocol, which is all that a memcached with SASL speaks.

use std::io::{self, ErrorKind};

use super::{Connection, Stats, Target, printable, wrong_password};

const REQUEST_MAGIC: u8 = 0x80;
const RESPONSE_MAGIC: u8 = 0x81;
const STAT: u8 = 0x10;
const SASL_AUTH: u8 = 0x21;
const AUTH_ERROR: u16 = 0x20;

pub struct Client(Connection);

impl Client {
    pub fn connect(target: &Target) -> io::Result<Self> {
        let mut client = Self(Connection::open(target)?);
        match client.stats("") {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let (user, password) = target.required_login()?;
                // memcached hangs up on a request that comes before the login.
                client = Self(Connection::open(target)?);
                client.send(SASL_AUTH, "PLAIN", &format!("\0{user}\0{password}"))?;
                client.response()?;
            }
            other => _ = other?,
        }
        Ok(client)
    }

    /// The general group has no name.
    pub fn stats(&mut self, group: &str) -> io::Result<Stats> {
        self.send(STAT, group, "")?;
        let mut stats = Stats::default();
        loop {
            match self.response()? {
                (name, _) if name.is_empty() => return Ok(stats),
                (name, value) => stats.insert(&name, &value),
            }
        }
    }

    fn send(&mut self, opcode: u8, key: &str, value: &str) -> io::Result<()> {
        let (key_len, body_len) = ((key.len() as u16).to_be_bytes(), ((key.len() + value.len()) as u32).to_be_bytes());
        let header = [&[REQUEST_MAGIC, opcode][..], &key_len, &[0; 4], &body_len, &[0; 12]].concat();
        self.0.send(&[&header, key.as_bytes(), value.as_bytes()].concat())
    }

    /// Its key and value.
    fn response(&mut self) -> io::Result<(String, String)> {
        let invalid = || io::Error::new(ErrorKind::InvalidData, "the reply is not memcached's");
        let header = self.0.bytes(24)?;
        if header[0] != RESPONSE_MAGIC {
            return Err(invalid());
        }
        let short = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        let body = self.0.bytes(u64::from(short(8)) << 16 | u64::from(short(10)))?;
        let parts = body.get(header[4].into()..).and_then(|rest| rest.split_at_checked(short(2).into()));
        let (key, value) = parts.ok_or_else(invalid)?;
        match short(6) {
            0 => Ok((printable(key), printable(value))),
            AUTH_ERROR => Err(wrong_password()),
            _ => Err(io::Error::other(format!("the server says: {:.80}", printable(value)))),
        }
    }
}
