//! Pops that wait for an element.
//!
//! A request that finds nothing watches its keys, joins their lines and parks. Whichever loop then writes one of the
//! keys pops for those in line, one by one, before it goes on to the writer's next request. So a write wakes only those
//! whom it has served, and a client that is slow to take its reply holds up nobody.
//!
//! Invariant: if a key has elements and a line, some loop is about to serve that line.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Context, Keys, Refusal};
use crate::clock::Deadline;
use crate::instance::{Answer, Client, Interruption, WaitLine, WaitState, Waiter, Waiters};
use crate::mailbox::{LoopMessage, Mailbox};
use crate::replies::Replies;
use crate::store::collection::List;
use crate::store::{Item, Key, KeyId, Kind, Scope, Watch};
use crate::sys::lock::Lock;

/// A waiter's records, without those of its keys.
const WAITER_BYTES: usize = 320;
/// Besides its name: a place in a line, a watch, and the watch's record in the shard.
const KEY_BYTES: usize = 208;

/// Pops from a source that has elements, to the target if there is one, and writes the reply. In place of the source
/// it may be given the reason for which there is none. It is run on any loop.
pub type Pop =
    Box<dyn Fn(&mut Context, Result<&Key, Refusal>, Option<&Key>, &mut Replies) -> Result<(), Answer> + Send + Sync>;

/// The keys of a blocking request.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub kind: Kind,
    /// The sources in order of preference, and then the target if it `has_target`.
    pub keys: &'a [Key<'a>],
    pub has_target: bool,
}

impl<'a> Wanted<'a> {
    pub fn sources(&self) -> &'a [Key<'a>] {
        &self.keys[..self.keys.len() - usize::from(self.has_target)]
    }

    pub fn target(&self) -> Option<&'a Key<'a>> {
        self.keys.last().filter(|_| self.has_target)
    }

    /// What waiting for them takes.
    pub fn heap_bytes(&self) -> usize {
        WAITER_BYTES + self.keys.iter().map(|key| KEY_BYTES + key.bytes.len()).sum::<usize>()
    }
}

/// What a waiter leaves for the loop that will serve it.
struct Request {
    kind: Kind,
    keys: Box<[(KeyId, Box<[u8]>)]>,
    has_target: bool,
    pop: Pop,
}

/// A parked request's hold on its places. Dropping it gives them up.
pub struct Ticket {
    waiters: Arc<Waiters>,
    waiter: Arc<Waiter>,
    watches: Vec<Watch>,
    deadline: Deadline,
    heap_bytes: usize,
}

impl Ticket {
    /// Shows its deadline, its place and its answer, if it has had one.
    pub(super) fn show(&self, show: impl FnOnce(Deadline, u64, Option<&Answer>)) {
        let stage = self.waiter.stage.lock();
        show(
            self.deadline,
            self.waiter.number,
            if let WaitState::Answered(answer) = &*stage { Some(answer) } else { None },
        );
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.watches.is_empty() {
            self.waiters.end(&self.waiter);
            self.waiters.abandon(std::mem::take(&mut self.watches));
        }
    }
}

/// The continuation of a pop that waits for memory, and is in no line meanwhile.
pub(super) struct Retry(pub Deadline);

/// What a blocked request finds when it is run again.
pub enum Resumed {
    /// It is to park again.
    Waiting,
    /// With its deadline.
    Answered(Answer, Deadline),
    Unanswered(Interruption),
}

/// The keys that this loop has written and whose lines it has yet to serve.
#[derive(Default)]
pub struct Serving {
    pub keys: VecDeque<KeyId>,
    is_running: bool,
    /// The place that the running request had before an upgrade.
    inherited_place: Option<u64>,
    /// The loops that have been left mail.
    to_wake: Vec<Arc<Mailbox>>,
}

/// What comes of serving the head of a line.
enum Turn {
    /// It waits no longer.
    Over,
    /// The line's key has no elements.
    Nothing,
    /// It prefers this other key, for which others came before it.
    Behind(KeyId),
}

/// ROMA keeps a list that is empty, which is as good as none.
fn has_elements(item: Option<Item>, kind: Kind) -> Result<bool, Refusal> {
    match item {
        None => Ok(false),
        Some(item) if item.kind() != kind => Err(Refusal::WrongType),
        Some(item) => Ok(kind != Kind::List || !List::new(item).is_empty()),
    }
}

impl Context<'_> {
    /// The first source that has elements.
    #[inline]
    pub fn first_with_elements<'a>(&mut self, wanted: Wanted<'a>) -> Result<Option<&'a Key<'a>>, Refusal> {
        for key in wanted.sources() {
            if has_elements(self.worker.item(key), wanted.kind)? {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    /// Whether others are in line for a key of the scope. A newcomer [serves](Self::serve_line) them first.
    #[inline]
    pub fn has_line(&mut self, key: &Key, kind: Kind) -> bool {
        self.worker.is_awaited(key.id) && self.instance.waiters.has_any_before(WaitLine::of(key, kind), u64::MAX)
    }

    /// Joins the lines of the sources, which the running scope has found empty.
    pub fn join_lines(&mut self, wanted: Wanted, client: &Client, deadline: Deadline, pop: Pop) -> Ticket {
        let (Wanted { kind, keys, has_target }, waiters) = (wanted, Arc::clone(&self.instance.waiters));
        let keys = keys.iter().map(|key| (key.id, key.bytes.into())).collect();
        let waiter = Arc::new(Waiter {
            number: self.serving.inherited_place.take().unwrap_or_else(|| waiters.next_number()),
            lines: wanted.sources().iter().map(|key| WaitLine::of(key, kind)).collect(),
            // Only a test's session is not among its loop's clients.
            client: self.state.clients.get(client.connection()).unwrap_or_default(),
            mailbox: Arc::clone(&self.state.mailbox),
            stage: Lock::new(WaitState::Waiting),
            request: Box::new(Request { kind, keys, has_target, pop }),
        });
        client.begin_block();
        waiters.join(&waiter);
        let watches = wanted.sources().iter().map(|key| self.worker.await_key(key.id)).collect();
        Ticket { waiters, waiter, watches, deadline, heap_bytes: wanted.heap_bytes() }
    }

    /// Keeps the ticket for the request's next run. The request then parks.
    pub fn keep_ticket(&mut self, ticket: Ticket, client: &Client) {
        self.wake_at(client.connection(), ticket.deadline);
        let heap_bytes = ticket.heap_bytes;
        self.suspend(ticket, heap_bytes);
    }

    /// For a pop that has to wait for memory. Its next run is told to [`Answer::Retry`], with this deadline.
    pub fn keep_deadline(&mut self, deadline: Deadline) {
        self.suspend_repeatable(Retry(deadline), 0);
    }

    /// `None` on a request's first run. Call it outside any scope.
    #[inline]
    pub fn resume_wait(&mut self, client: &Client) -> Option<Resumed> {
        let inherited = self.resume_inherited();
        self.serving.inherited_place = inherited.as_ref().map(|wait| wait.place);
        if let Some(wait) = inherited {
            return Some(Resumed::Answered(wait.answer.unwrap_or(Answer::Retry), wait.deadline));
        }
        if let Some(Retry(deadline)) = self.resume_if_kept() {
            return Some(Resumed::Answered(Answer::Retry, deadline));
        }
        let mut ticket: Ticket = self.resume()?;
        let is_waiting = matches!(*ticket.waiter.stage.lock(), WaitState::Waiting);
        if is_waiting && !client.is_interrupted() && !self.has_reached(ticket.deadline) {
            self.keep_ticket(ticket, client);
            return Some(Resumed::Waiting);
        }
        let answer = ticket.waiters.end(&ticket.waiter);
        let interruption = client.end_block().unwrap_or(Interruption::Timeout);
        self.wake_at(client.connection(), Deadline::NEVER);
        self.worker.unwatch(std::mem::take(&mut ticket.watches));
        Some(answer.map_or(Resumed::Unanswered(interruption), |answer| Resumed::Answered(answer, ticket.deadline)))
    }

    pub(super) fn end_abandoned_watches(&mut self) {
        self.worker.unwatch(self.instance.waiters.take_abandoned());
    }

    /// Call it outside any scope.
    pub fn serve_line(&mut self, key: KeyId) {
        self.serving.keys.push_back(key);
        self.serve_lines();
    }

    /// Pops for those who wait for the keys that were written. A move writes another key, whose turn comes after.
    #[cold]
    pub(super) fn serve_lines(&mut self) {
        if self.is_in_scope() || std::mem::replace(&mut self.serving.is_running, true) {
            return;
        }
        // These pops are not the writer's own doing.
        let author = self.worker.set_author(0);
        while let Some(key) = self.serving.keys.pop_front() {
            let mut from = Some(WaitLine(key, 0));
            while let Some((line, waiter)) = from.and_then(|from| self.instance.waiters.first_from(from)) {
                match self.serve(&waiter, line) {
                    Turn::Over => self.instance.waiters.leave(&waiter),
                    Turn::Nothing => from = line.1.checked_add(1).map(|next| WaitLine(key, next)),
                    Turn::Behind(other) => {
                        [key, other].into_iter().for_each(|key| self.serving.keys.push_front(key));
                        break;
                    }
                }
            }
        }
        self.serving.to_wake.drain(..).for_each(|mailbox| mailbox.wake());
        self.worker.set_author(author);
        self.serving.is_running = false;
    }

    /// Runs the request of a line's head, as if it had just come.
    fn serve(&mut self, waiter: &Waiter, line: WaitLine) -> Turn {
        let request: &Request = waiter.request.downcast_ref().expect("only this module makes waiters");
        let keys: Keys = request.keys.iter().map(|(id, bytes)| Key { bytes, id: *id }).collect();
        let wanted = Wanted { kind: request.kind, keys: &keys, has_target: request.has_target };
        let written = &keys[waiter.lines.iter().position(|&own| own == line).expect("it is in its lines")];
        let has_any = |cx: &mut Context| cx.peek(written, |item| has_elements(item, wanted.kind) == Ok(true));
        if !has_any(self) {
            return Turn::Nothing;
        }
        // Its own loop may be busy, and not yet know. A transaction's kills are carried out only after this.
        if self.has_killed(&waiter.client) || waiter.client.is_closed.load(Relaxed) || waiter.client.has_hung_up() {
            return Turn::Over;
        }
        let waiters = &*self.instance.waiters;
        let outcome = self.atomically(Scope::keys(&keys), &mut Replies::default(), |cx, out| {
            let mut stage = waiter.stage.lock();
            if !matches!(*stage, WaitState::Waiting) || waiter.client.is_interrupted() {
                return Ok(Turn::Over);
            }
            if !has_any(cx) {
                return Ok(Turn::Nothing);
            }
            let source = cx.first_with_elements(wanted).map(|source| source.expect("one has elements"));
            if let Ok(other) = source
                && other.bytes != written.bytes
                && waiters.has_any_before(WaitLine::of(other, wanted.kind), waiter.number)
            {
                return Ok(Turn::Behind(other.id));
            }
            (request.pop)(cx, source, wanted.target(), out)?;
            waiters.answer(waiter, &mut stage, Answer::Reply(std::mem::take(&mut **out)));
            Ok(Turn::Over)
        });
        self.state.waiter_reply.finish();
        // A refusal stands only once the scope has given up making room.
        match outcome.unwrap_or(Err(Answer::Retry)) {
            Ok(Turn::Over) => {}
            Ok(turn) => return turn,
            Err(answer) => waiters.answer(waiter, &mut waiter.stage.lock(), answer),
        }
        waiter.mailbox.leave(LoopMessage::Wake(waiter.client.connection()));
        if !self.serving.to_wake.iter().any(|mailbox| Arc::ptr_eq(mailbox, &waiter.mailbox)) {
            self.serving.to_wake.push(Arc::clone(&waiter.mailbox));
        }
        Turn::Over
    }
}
