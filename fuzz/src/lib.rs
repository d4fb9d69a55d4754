//! What the fuzz targets share: a small server with no sockets, and the properties that every protocol has.

use std::sync::Arc;
use std::time::Duration;

use ostia::clock::{Clock, Now};
use ostia::command::Context;
use ostia::config::{Config, Speaks};
use ostia::instance::{Instance, Interruption};
use ostia::protocol::Session;
use ostia::protocol::driver::{Parsed, Protocol, Resume, Status};
use ostia::replies::Replies;
use ostia::store::{Compress, Options, Upkeep, WhenFull};

/// So small that a short input reaches the limits. The hash seed is fixed, so that a finding repeats.
pub fn instance(when_full: WhenFull) -> Instance {
    let config = Config { loops: 1, memory_limit: 1 << 20, item_limit: 64 << 10, when_full, ..Config::default() };
    let config = Config { connection_memory: Some(8 << 20), compress: Compress::Eagerly, ..config };
    let config = Config { script_time_limit: Duration::from_millis(20), ..config };
    let options = Options { seed: 1, ..config.store_options() };
    Instance::with(config, &options, Clock::manual(Now::at(1_800_000_000_000)))
}

/// Does all the upkeep that is due.
pub fn upkeep(cx: &mut Context) {
    cx.tick();
    while cx.upkeep_step() == Upkeep::Busy {}
    compress(cx);
}

/// Compresses what the last tick allows.
pub fn compress(cx: &mut Context) {
    while cx.wants_spare_time() {
        cx.spare_step();
    }
}

/// Has the store train a dictionary, so that a short input finds compression at work.
pub fn train(cx: &mut Context) {
    let mut connection = Connection::new(Speaks::Text);
    for key in 0..10 {
        let value = format!("sample {key} ").repeat(120);
        connection.send(format!("set sample{key} 0 0 {}\r\n{value}\r\n", value.len()).as_bytes(), cx);
    }
    connection.close(cx);
    upkeep(cx);
    upkeep(cx);
}

/// A connection, which is opened again when the server closes it.
pub struct Connection {
    speaks: Speaks,
    session: Session,
    unread: Vec<u8>,
}

impl Connection {
    pub fn new(speaks: Speaks) -> Self {
        Self { speaks, session: Session::new(speaks, Arc::default()), unread: Vec::new() }
    }

    /// Serves what it can of the bytes so far, and throws the replies away.
    pub fn send(&mut self, bytes: &[u8], cx: &mut Context) {
        self.unread.extend_from_slice(bytes);
        loop {
            let progress = self.session.serve(&self.unread, cx, &mut Replies::sharing(Vec::new()));
            self.unread.drain(..progress.consumed);
            match progress.status {
                Status::Busy => {}
                // No thread is here to carry out a change of role, so the client gives up on it.
                Status::Parked if !cx.instance.replication.is_settled_or_wake(|| cx.wake_handle()) => {
                    return self.reopen(cx);
                }
                // Nobody else is here to end a pause or a wait, or to read the loop's mail.
                Status::Parked => {
                    cx.instance.pause.end();
                    self.session.client.interrupt(Interruption::Timeout);
                    drop(cx.instance.loops[0].mailbox.take());
                    cx.collect_pushes();
                    upkeep(cx);
                }
                Status::NeedsInput => return,
                Status::NeedsMemory => cx.reply_budget().state.refuse_next(),
                Status::Close | Status::Shutdown => return self.reopen(cx),
            }
        }
    }

    fn reopen(&mut self, cx: &mut Context) {
        std::mem::replace(self, Self::new(self.speaks)).close(cx);
    }

    pub fn close(self, cx: &mut Context) {
        self.session.close(cx);
    }
}

/// Any bytes, however they are cut up, are framed alike and leave the store sound. The first byte sets the cuts.
pub fn fuzz_protocol(protocol: &impl Protocol, speaks: Speaks, data: &[u8]) {
    let Some((&piece_len, input)) = data.split_first() else { return };
    let piece_len = usize::from(piece_len) + 1;
    let instance = instance(WhenFull::Evict);
    let cx = &mut Context::new(&instance, 0);
    let mut rest = input;
    while !rest.is_empty()
        && let Some(consumed) = frame_whole_and_in_pieces(protocol, rest, piece_len, cx)
    {
        rest = rest.get(consumed..).unwrap_or_default();
    }
    let mut connection = Connection::new(speaks);
    // Training takes longer than most inputs do.
    let compresses = piece_len.is_multiple_of(4);
    if compresses {
        train(cx);
    }
    for piece in input.chunks(piece_len) {
        connection.send(piece, cx);
        if compresses {
            upkeep(cx);
        }
    }
    connection.close(cx);
    cx.check();
}

/// Returns the length of the first request, if it is all there.
fn frame_whole_and_in_pieces(protocol: &impl Protocol, input: &[u8], piece_len: usize, cx: &Context) -> Option<usize> {
    let whole = match protocol.parse(input, &mut Resume::default(), cx) {
        Parsed::Complete { consumed, .. } => Some(consumed),
        Parsed::Incomplete { .. } => None,
    };
    assert_ne!(whole, Some(0), "a request takes some bytes");
    let (mut resume, mut len) = (Resume::default(), piece_len.min(input.len()));
    let in_pieces = loop {
        match protocol.parse(&input[..len], &mut resume, cx) {
            Parsed::Complete { consumed, .. } => break Some(consumed),
            Parsed::Incomplete { needed } if needed > input.len() || len == input.len() => break None,
            Parsed::Incomplete { needed } => len = needed.max(len + piece_len).min(input.len()),
        }
    };
    // A request that ends the connection takes whatever has arrived.
    assert!(whole == in_pieces || whole == Some(input.len()), "{whole:?} whole, {in_pieces:?} in pieces");
    whole
}
