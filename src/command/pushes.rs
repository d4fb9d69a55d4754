//! A loop's side of the post: the letters that each of its connections has yet to be sent.
//!
//! A letter is shared until the moment that it is copied for a write, so a slow reader keeps no copy of its own. It
//! goes out between two replies, and ahead of any request that was read after it came.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Context;
use super::pubsub::Subscriptions;
use super::tracking::TrackingState;
use crate::instance::Client;
use crate::instance::post::{Charge, Collected, Letter};
use crate::mailbox::ConnectionId;
use crate::sys::append::Append;

/// Letters are copied to a connection's output up to this length, which its usual buffer takes.
const OUTPUT_BYTES: usize = 64 << 10;
/// A queue of this many parcels keeps its room when it is empty.
const KEPT_PARCELS: usize = 8;

/// Letters that came one after another for the same connections, which then share them through one count.
struct Parcel {
    letters: Vec<Arc<Letter>>,
    heap_bytes: usize,
}

/// How a connection takes letters at the moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reception {
    Resp2,
    Resp3,
    /// It would take one for a reply, so they are thrown away.
    Deaf,
}

struct Queue {
    parcels: VecDeque<Arc<Parcel>>,
    /// How many letters of the first parcel are written, and how many bytes of the next.
    written: (usize, usize),
    /// The memory of the letters that are left.
    heap_bytes: usize,
    /// While requests wait, how many parcels came before them.
    parcels_ahead: Option<usize>,
    /// It has missed a letter, and is to be closed.
    is_overrun: bool,
    charge: Charge,
}

impl Queue {
    /// What waits behind the letter that is being written, which may be as long as any value.
    fn backlog(&self) -> usize {
        self.heap_bytes - self.parcels.front().map_or(0, |parcel| parcel.letters[self.written.0].heap_bytes())
    }

    /// Writes up to `parcels` of them. A letter that does not fit is begun only if it `may_split`. Returns how many
    /// parcels it has finished.
    fn write(&mut self, parcels: usize, reception: Reception, may_split: bool, out: &mut Vec<u8>) -> usize {
        for finished in 0..parcels {
            let Some(parcel) = self.parcels.front() else { return finished };
            for letter in &parcel.letters[self.written.0..] {
                let pieces = if reception == Reception::Deaf {
                    [&[][..]; 2]
                } else {
                    letter.pieces(reception == Reception::Resp3)
                };
                let (len, room) = (pieces[0].len() + pieces[1].len(), OUTPUT_BYTES.saturating_sub(out.len()));
                if self.written.1 == 0 && len <= room {
                    out.append_all(pieces);
                } else if may_split {
                    self.written.1 += append_part(pieces, self.written.1, room, out);
                    if self.written.1 < len {
                        return finished;
                    }
                } else {
                    return finished;
                }
                self.written = (self.written.0 + 1, 0);
                self.heap_bytes -= letter.heap_bytes();
            }
            self.written = (0, 0);
            self.parcels.pop_front();
        }
        parcels
    }
}

/// Appends up to `room` of the bytes that follow the first `skipped`, and returns how many that was.
fn append_part(pieces: [&[u8]; 2], mut skipped: usize, room: usize, out: &mut Vec<u8>) -> usize {
    let mut left = room;
    for piece in pieces {
        let rest = piece.get(skipped..).unwrap_or_default();
        let part = &rest[..rest.len().min(left)];
        out.extend_from_slice(part);
        (skipped, left) = (skipped.saturating_sub(piece.len()), left - part.len());
    }
    room - left
}

/// What is kept for a connection once it has subscribed, tracked keys, or been sent a letter.
pub(super) struct Receiver {
    pub client: Arc<Client>,
    queue: Queue,
    pub subscriptions: Subscriptions,
    pub tracking: TrackingState,
}

impl Receiver {
    /// Brings up to date what the loop and the budget know of the queue.
    #[inline]
    fn account(&mut self) {
        let queue = &mut self.queue;
        if queue.parcels.is_empty() {
            queue.parcels.shrink_to(KEPT_PARCELS);
        }
        queue.charge.set(queue.parcels.capacity() * size_of::<Arc<Parcel>>());
        let bytes = queue.heap_bytes.max(queue.is_overrun.into());
        self.client.push_bytes.store(bytes.try_into().unwrap_or(u32::MAX), Relaxed);
    }

    fn overrun(&mut self) {
        (self.queue.parcels, self.queue.heap_bytes, self.queue.is_overrun) = (VecDeque::new(), 0, true);
        self.account();
    }
}

#[derive(Default)]
pub struct Receivers {
    by_slot: Vec<Option<Box<Receiver>>>,
    /// The connections that have come to have letters, and those that have to be closed, until the loop asks.
    due: Vec<ConnectionId>,
    overrun: Vec<ConnectionId>,
    /// The running transaction has changed its connection's subscriptions or tracking.
    pub(super) has_undo: bool,
    /// The running request is that of a client which tracks keys.
    pub(super) is_tracking: bool,
}

impl Context<'_> {
    pub(super) fn known_receiver(&self, client: &Client) -> Option<&Receiver> {
        self.receivers.by_slot.get(client.slot as usize)?.as_deref()
    }

    /// The receiver of the connection being served.
    pub(super) fn receiver(&mut self, client: &Client) -> &mut Receiver {
        if self.known_receiver(client).is_none() {
            // Only a session with no socket is not among its loop's clients.
            let stand_in = || Client { id: client.id, slot: client.slot, ..Client::default() }.into();
            self.open_receiver(self.state.clients.get(client.connection()).unwrap_or_else(stand_in));
        }
        self.receivers.by_slot[client.slot as usize].as_deref_mut().expect("it was just opened")
    }

    /// `None` if the connection has gone.
    #[inline]
    fn receiver_of(&mut self, connection: ConnectionId) -> Option<&mut Receiver> {
        if self.receivers.by_slot.get(connection.slot).is_none_or(Option::is_none) {
            self.open_receiver(self.state.clients.get(connection)?);
        }
        self.receivers.by_slot[connection.slot]
            .as_deref_mut()
            .filter(|receiver| receiver.client.id == connection.generation)
    }

    #[cold]
    fn open_receiver(&mut self, client: Arc<Client>) {
        let connection = client.connection();
        let (parcels, written, heap_bytes, parcels_ahead, is_overrun) = Default::default();
        let charge = self.instance.post.letters.charge(0);
        let queue = Queue { parcels, written, heap_bytes, parcels_ahead, is_overrun, charge };
        let (by_slot, (subscriptions, tracking)) = (&mut self.receivers.by_slot, Default::default());
        by_slot.resize_with(by_slot.len().max(connection.slot + 1), || None);
        by_slot[connection.slot] = Some(Receiver { client, queue, subscriptions, tracking }.into());
    }

    /// Ends the subscriptions and the tracking of a connection that is closed.
    pub fn close_receiver(&mut self, client: &Client) {
        client.is_closed.store(true, Relaxed);
        self.receivers.by_slot.get_mut(client.slot as usize).map(Option::take);
    }

    /// Call it when a run of a transaction that [`Receivers::has_undo`] has ended.
    #[cold]
    pub(super) fn settle_receiver(&mut self, is_kept: bool, client: &Client) {
        self.receivers.has_undo = false;
        let receiver = self.receiver(client);
        receiver.subscriptions.settle(is_kept, client);
        receiver.tracking.settle(is_kept, client);
    }

    /// Queues the letters in the loop's inbox for their connections.
    #[inline(always)]
    pub fn collect_post(&mut self) {
        if self.inbox.has_mail() {
            self.sort_post();
        }
    }

    #[inline(never)]
    fn sort_post(&mut self) {
        let Collected { letters, overrun } = self.inbox.collect();
        overrun.into_iter().for_each(|connection| self.overrun(connection));
        let mut letters = letters.into_iter().peekable();
        while let Some((recipients, first)) = letters.next() {
            let mut parcel = Parcel { heap_bytes: first.heap_bytes(), letters: vec![first] };
            while parcel.heap_bytes < OUTPUT_BYTES
                && let Some((_, letter)) = letters.next_if(|(others, _)| others.are(&recipients))
            {
                parcel.heap_bytes += letter.heap_bytes();
                parcel.letters.push(letter);
            }
            let (parcel, limit) = (Arc::new(parcel), self.instance.post.backlog_limit());
            recipients.as_slice().iter().for_each(|&connection| self.enqueue(connection, &parcel, limit));
        }
    }

    #[inline]
    fn enqueue(&mut self, connection: ConnectionId, parcel: &Arc<Parcel>, limit: usize) {
        let Some(receiver) = self.receiver_of(connection).filter(|receiver| !receiver.queue.is_overrun) else { return };
        if receiver.queue.backlog() > limit {
            return self.overrun(connection);
        }
        receiver.queue.parcels.push_back(Arc::clone(parcel));
        receiver.queue.heap_bytes += parcel.heap_bytes;
        receiver.account();
        if receiver.queue.parcels.len() == 1 {
            self.receivers.due.push(connection);
        }
    }

    #[cold]
    fn overrun(&mut self, connection: ConnectionId) {
        if let Some(receiver) = self.receiver_of(connection).filter(|receiver| !receiver.queue.is_overrun) {
            receiver.overrun();
            self.receivers.overrun.push(connection);
        }
    }

    /// A connection that had no letters and now has some. It may have gone since.
    #[inline]
    pub fn next_with_pushes(&mut self) -> Option<ConnectionId> {
        self.receivers.due.pop()
    }

    /// A connection that has fallen too far behind, and has to be closed. It may have gone since.
    #[inline]
    pub fn next_overrun(&mut self) -> Option<ConnectionId> {
        self.receivers.overrun.pop()
    }

    /// Starts a connection's output with its next letters. If it `has_requests`, returns whether they may run now.
    /// They go before the letters that come from here on, which might never end.
    pub fn write_pushes(
        &mut self,
        client: &Client,
        reception: Reception,
        has_requests: bool,
        out: &mut Vec<u8>,
    ) -> bool {
        let receiver = self.receiver(client);
        let queue = &mut receiver.queue;
        let parcels = queue.parcels_ahead.filter(|_| has_requests).unwrap_or(queue.parcels.len());
        let left = parcels - queue.write(parcels, reception, true, out);
        // A reply needs room in the output too.
        let may_run = has_requests && left == 0 && out.len() <= OUTPUT_BYTES / 4 && !queue.is_overrun;
        queue.parcels_ahead = (has_requests && !may_run && !queue.parcels.is_empty()).then_some(left);
        receiver.account();
        may_run
    }

    /// Follows a reply with the letters that have come, as far as they fit.
    pub fn append_pushes(&mut self, client: &Client, reception: Reception, out: &mut Vec<u8>) {
        self.collect_post();
        if client.has_pushes() {
            let receiver = self.receiver(client);
            receiver.queue.write(usize::MAX, reception, false, out);
            receiver.queue.parcels_ahead = None;
            receiver.account();
        }
    }

    /// Appends all that a connection has yet to be sent, and leaves it queued.
    pub fn copy_pushes(&self, client: &Client, reception: Reception, out: &mut Vec<u8>) {
        let Some(Receiver { queue, .. }) = self.known_receiver(client).filter(|_| reception != Reception::Deaf) else {
            return;
        };
        let (letters, mut bytes) = queue.written;
        for letter in queue.parcels.iter().flat_map(|parcel| &parcel.letters).skip(letters) {
            append_part(letter.pieces(reception == Reception::Resp3), std::mem::take(&mut bytes), usize::MAX, out);
        }
    }

    /// Whether anything else that is written now would land in the middle of a letter.
    pub fn is_within_push(&self, client: &Client) -> bool {
        self.known_receiver(client).is_some_and(|receiver| receiver.queue.written.1 > 0)
    }
}
