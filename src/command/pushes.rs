//! A loop's side of the broker: the pushes that each of its connections has yet to be sent.
//!
//! A push is shared until the moment that it is copied for a write, so a slow reader keeps no copy of its own. It
//! goes out between two replies, and ahead of any request that was read after it came.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Context;
use super::pubsub::Subscriptions;
use super::tracking::TrackingState;
use crate::instance::Client;
use crate::instance::broker::{Charge, Collected, Push};
use crate::mailbox::ConnectionId;
use crate::sys::append::Append;

/// Pushes are copied to a connection's output up to this length, which its usual buffer takes.
const OUTPUT_BYTES: usize = 64 << 10;
/// A queue of this many bundles keeps its room when it is empty.
const KEPT_BUNDLES: usize = 8;

/// Pushes that came one after another for the same connections, which then share them through one count.
struct Bundle {
    pushes: Vec<Arc<Push>>,
    heap_bytes: usize,
}

/// How a connection takes pushes at the moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reception {
    Resp2,
    Resp3,
    /// It would take one for a reply, so they are thrown away.
    Discarded,
}

struct Queue {
    bundles: VecDeque<Arc<Bundle>>,
    /// How many pushes of the first bundle are written, and how many bytes of the next.
    written: (usize, usize),
    /// The memory of the pushes that are left.
    heap_bytes: usize,
    /// While requests wait, how many bundles came before them.
    bundles_ahead: Option<usize>,
    /// It has missed a push, and is to be closed.
    is_overrun: bool,
    charge: Charge,
}

impl Queue {
    /// What waits behind the push that is being written, which may be as long as any value.
    fn backlog(&self) -> usize {
        self.heap_bytes - self.bundles.front().map_or(0, |bundle| bundle.pushes[self.written.0].heap_bytes())
    }

    /// Writes up to `bundles` of them. A push that does not fit is begun only if it `may_split`. Returns how many
    /// bundles it has finished.
    fn write(&mut self, bundles: usize, reception: Reception, may_split: bool, out: &mut Vec<u8>) -> usize {
        for finished in 0..bundles {
            let Some(bundle) = self.bundles.front() else { return finished };
            for push in &bundle.pushes[self.written.0..] {
                let pieces = if reception == Reception::Discarded {
                    [&[][..]; 2]
                } else {
                    push.pieces(reception == Reception::Resp3)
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
                self.heap_bytes -= push.heap_bytes();
            }
            self.written = (0, 0);
            self.bundles.pop_front();
        }
        bundles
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

/// What is kept for a connection once it has subscribed, tracked keys, or been sent a push.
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
        if queue.bundles.is_empty() {
            queue.bundles.shrink_to(KEPT_BUNDLES);
        }
        queue.charge.set(queue.bundles.capacity() * size_of::<Arc<Bundle>>());
        let bytes = queue.heap_bytes.max(queue.is_overrun.into());
        self.client.push_bytes.store(bytes.try_into().unwrap_or(u32::MAX), Relaxed);
    }

    fn overrun(&mut self) {
        (self.queue.bundles, self.queue.heap_bytes, self.queue.is_overrun) = (VecDeque::new(), 0, true);
        self.account();
    }
}

#[derive(Default)]
pub struct Receivers {
    by_slot: Vec<Option<Box<Receiver>>>,
    /// The connections that have come to have pushes, and those that have to be closed, until the loop asks.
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
        let (bundles, written, heap_bytes, bundles_ahead, is_overrun) = Default::default();
        let charge = self.instance.broker.pushes.charge(0);
        let queue = Queue { bundles, written, heap_bytes, bundles_ahead, is_overrun, charge };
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

    /// Queues the pushes in the loop's inbox for their connections.
    #[inline(always)]
    pub fn collect_pushes(&mut self) {
        if self.inbox.has_mail() {
            self.distribute_pushes();
        }
    }

    #[inline(never)]
    fn distribute_pushes(&mut self) {
        let Collected { pushes, overrun } = self.inbox.collect();
        overrun.into_iter().for_each(|connection| self.overrun(connection));
        let mut pushes = pushes.into_iter().peekable();
        while let Some((recipients, first)) = pushes.next() {
            let mut bundle = Bundle { heap_bytes: first.heap_bytes(), pushes: vec![first] };
            while bundle.heap_bytes < OUTPUT_BYTES
                && let Some((_, push)) = pushes.next_if(|(others, _)| others.are(&recipients))
            {
                bundle.heap_bytes += push.heap_bytes();
                bundle.pushes.push(push);
            }
            let (bundle, limit) = (Arc::new(bundle), self.instance.broker.backlog_limit());
            recipients.as_slice().iter().for_each(|&connection| self.enqueue(connection, &bundle, limit));
        }
    }

    #[inline]
    fn enqueue(&mut self, connection: ConnectionId, bundle: &Arc<Bundle>, limit: usize) {
        let Some(receiver) = self.receiver_of(connection).filter(|receiver| !receiver.queue.is_overrun) else { return };
        if receiver.queue.backlog() > limit {
            return self.overrun(connection);
        }
        receiver.queue.bundles.push_back(Arc::clone(bundle));
        receiver.queue.heap_bytes += bundle.heap_bytes;
        receiver.account();
        if receiver.queue.bundles.len() == 1 {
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

    /// A connection that had no pushes and now has some. It may have gone since.
    #[inline]
    pub fn next_with_pushes(&mut self) -> Option<ConnectionId> {
        self.receivers.due.pop()
    }

    /// A connection that has fallen too far behind, and has to be closed. It may have gone since.
    #[inline]
    pub fn next_overrun(&mut self) -> Option<ConnectionId> {
        self.receivers.overrun.pop()
    }

    /// Starts a connection's output with its next pushes. If it `has_requests`, returns whether they may run now.
    /// They go before the pushes that come from here on, which might never end.
    pub fn write_pushes(
        &mut self,
        client: &Client,
        reception: Reception,
        has_requests: bool,
        out: &mut Vec<u8>,
    ) -> bool {
        let receiver = self.receiver(client);
        let queue = &mut receiver.queue;
        let bundles = queue.bundles_ahead.filter(|_| has_requests).unwrap_or(queue.bundles.len());
        let left = bundles - queue.write(bundles, reception, true, out);
        // A reply needs room in the output too.
        let may_run = has_requests && left == 0 && out.len() <= OUTPUT_BYTES / 4 && !queue.is_overrun;
        queue.bundles_ahead = (has_requests && !may_run && !queue.bundles.is_empty()).then_some(left);
        receiver.account();
        may_run
    }

    /// Follows a reply with the pushes that have come, as far as they fit.
    pub fn append_pushes(&mut self, client: &Client, reception: Reception, out: &mut Vec<u8>) {
        self.collect_pushes();
        if client.has_pushes() {
            let receiver = self.receiver(client);
            receiver.queue.write(usize::MAX, reception, false, out);
            receiver.queue.bundles_ahead = None;
            receiver.account();
        }
    }

    /// Appends all that a connection has yet to be sent, and leaves it queued.
    pub fn copy_pushes(&self, client: &Client, reception: Reception, out: &mut Vec<u8>) {
        let Some(Receiver { queue, .. }) = self.known_receiver(client).filter(|_| reception != Reception::Discarded)
        else {
            return;
        };
        let (pushes, mut bytes) = queue.written;
        for push in queue.bundles.iter().flat_map(|bundle| &bundle.pushes).skip(pushes) {
            append_part(push.pieces(reception == Reception::Resp3), std::mem::take(&mut bytes), usize::MAX, out);
        }
    }

    /// Whether anything else that is written now would land in the middle of a push.
    pub fn is_within_push(&self, client: &Client) -> bool {
        self.known_receiver(client).is_some_and(|receiver| receiver.queue.written.1 > 0)
    }
}
