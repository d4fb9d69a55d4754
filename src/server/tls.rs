//! TLS as a filter on a connection's buffers.
//!
//! Reads and writes are the same as without it: what was read is decrypted where it lies, and replies are
//! encrypted before they are sent. So backpressure and the memory budget need no second path.

use std::io::{self, BufRead, Write};

use rustls::ServerConnection;

use crate::instance::{Counter, Counters};

/// The longest TLS record, with its header, padding and tag.
pub const RECORD_BYTES: usize = (16 << 10) + 2048 + 5;

pub struct TlsFilter {
    session: ServerConnection,
    failed: bool,
}

impl TlsFilter {
    pub fn new(mut session: ServerConnection) -> Self {
        // `encrypt` takes everything out again at once.
        session.set_buffer_limit(None);
        Self { session, failed: false }
    }

    pub fn into_session(self) -> ServerConnection {
        self.session
    }

    /// Whether the peer broke the protocol. The next `encrypt` tells it so.
    pub fn has_failed(&self) -> bool {
        self.failed
    }

    /// Replaces the last `fresh` bytes of `input` with what they complete. Returns whether more may follow.
    pub fn decrypt(&mut self, input: &mut Vec<u8>, fresh: usize, counters: &Counters) -> bool {
        let start = input.len() - fresh;
        let records = input[start..].to_vec();
        input.truncate(start);
        self.feed(&records, input).unwrap_or_else(|error| {
            log::debug!("a TLS connection failed: {}", crate::certificates::explain(&error));
            counters.count(Counter::TlsFailures);
            self.failed = true;
            false
        })
    }

    fn feed(&mut self, mut records: &[u8], input: &mut Vec<u8>) -> io::Result<bool> {
        while !records.is_empty() {
            self.session.read_tls(&mut records)?;
            let state = self.session.process_new_packets().map_err(io::Error::other)?;
            input.reserve_exact(state.plaintext_bytes_to_read());
            let mut reader = self.session.reader();
            while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
                input.extend_from_slice(chunk);
                let taken = chunk.len();
                reader.consume(taken);
            }
            if state.peer_has_closed() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Replaces the replies in `output` with their records, after any that the handshake has to send.
    pub fn encrypt(&mut self, output: &mut Vec<u8>, closing: bool) {
        self.session.writer().write_all(output).expect("the session's buffer has no limit");
        output.clear();
        if closing && !self.failed {
            self.session.send_close_notify();
        }
        while self.session.wants_write() {
            self.session.write_tls(output).expect("writing to memory succeeds");
        }
    }
}
