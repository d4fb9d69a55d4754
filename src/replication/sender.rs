//! The primary's end of the stream.
//!
//! A copy and the feed are sent side by side, so writes do not pile up during a long copy. That is sound because an
//! item is copied before it first changes: all that was copied before a point in the feed is sent ahead of that point.

use std::io::{self, Write};
use std::sync::Arc;

use super::message::{self, StreamMessage, encode_effect};
use crate::instance::Instance;
use crate::instance::replication::Access;
use crate::mailbox;
use crate::snapshot::record;
use crate::store::{Capture, FeedPosition, Worker, message_header};

pub struct Sender<'s> {
    instance: &'s Instance,
    /// How far the feed has been sent.
    position: FeedPosition,
    copy: Option<Arc<Capture>>,
    spare: Vec<u8>,
}

fn too_slow() -> io::Error {
    io::Error::other("it has fallen further behind than --replication-buffer")
}

impl<'s> Sender<'s> {
    /// Starts the stream for a replica that has reached a position. Gives `None`, to be tried again, while a save or
    /// another copy is being made. The replica has been [added](crate::instance::replication::Replication::add_replica).
    pub fn begin(instance: &'s Instance, reached: FeedPosition, out: &mut impl Write) -> io::Result<Option<Self>> {
        let (Instance { store, replication, .. }, spare) = (instance, Vec::new());
        if let Some(position) = store.feed().resume(reached) {
            replication.count_sync(false);
            out.write_all(&StreamMessage::Resume { history: position.history }.encode())?;
            return Ok(Some(Self { instance, position, copy: None, spare }));
        }
        let is_whole = || replication.access() != Access::Loading;
        let begin_copy =
            |_turn| Worker::new(store, &instance.clock).begin_copy(record::encode, encode_effect, is_whole);
        let Some((capture, position)) = replication.copy_turn.try_lock().ok().and_then(begin_copy) else {
            return Ok(None);
        };
        replication.count_sync(true);
        instance.loops.iter().for_each(|state| state.mailbox.send(mailbox::LoopMessage::Upkeep));
        let (moment, has_losses) = (capture.moment(), store.feed().losses() > 0);
        let sender = Self { instance, position, copy: Some(capture), spare };
        out.write_all(
            &StreamMessage::Copy { position, flush_unix_ms: moment.now.unix_ms_of(moment.flush_at), has_losses }
                .encode(),
        )?;
        instance
            .scripts
            .sources()
            .iter()
            .try_for_each(|source| out.write_all(&StreamMessage::Script(source).encode()))?;
        Ok(Some(sender))
    }

    pub fn position(&self) -> FeedPosition {
        self.position
    }

    pub fn is_copying(&self) -> bool {
        self.copy.is_some()
    }

    /// Sends all that there is by now, and returns how many bytes that was.
    pub fn step(&mut self, out: &mut impl Write) -> io::Result<usize> {
        let feed = self.instance.store.feed();
        let (end, mut sent, mut is_copied) = (feed.end(), 0, false);
        if end.history != self.position.history {
            return Err(io::Error::other("this server's history has changed"));
        }
        if let Some(capture) = &self.copy {
            let chunks;
            (chunks, is_copied) = capture.take_all().ok_or_else(too_slow)?;
            for records in chunks {
                out.write_all(&message_header(message::RECORDS, records.len()))?;
                out.write_all(&records)?;
                sent += records.len();
            }
        }
        while self.position.offset < end.offset {
            let send = |bytes: &[u8]| out.write_all(bytes).map(|()| bytes.len());
            let len = feed.read(self.position, end.offset, &mut self.spare, send).map_err(|_| too_slow())??;
            (self.position.offset, sent) = (self.position.offset + len as u64, sent + len);
        }
        if is_copied {
            self.copy = None;
            out.write_all(&StreamMessage::Copied.encode())?;
        }
        Ok(sent)
    }

    /// Shows that the primary is alive, and asks for the replica's offset. It may come before [`Self::begin`].
    pub fn beat(instance: &Instance, out: &mut impl Write) -> io::Result<()> {
        let now = instance.clock.now();
        let next_cas = instance.store.next_cas().max(instance.replication.beyond_primary_cas(now.ms).unwrap_or(0));
        out.write_all(&StreamMessage::Beat { next_cas, unix_ms: now.unix_ms() }.encode())
    }
}

impl Drop for Sender<'_> {
    fn drop(&mut self) {
        self.copy.iter().for_each(|capture| capture.abandon());
    }
}
