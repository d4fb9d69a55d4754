//! The request path that all protocols share: parse a batch, prefetch its keys, execute in order.
//!
//! Executing may stop partway through a batch, and the rest is parsed again later. So parsing has no effects,
//! and depends on nothing that an earlier request of the batch could change.

use arrayvec::ArrayVec;

use super::stopwatch::{Parties, Spent, Stopwatch, Summarize};
use crate::command::Context;
use crate::insight::Summary;
use crate::instance::{Client, Counter};
use crate::replies::Replies;
use crate::store::{Halt, Key, PREFETCH_KEYS};

/// No request is started while this much waits to be sent.
pub const OUTPUT_HIGH_WATER: usize = 128 << 10;
/// A batch with more keys gains less from scouting than it pays for being parsed twice.
const MOST_SCOUTED_KEYS: usize = 24;

const _: () = assert!(PREFETCH_KEYS <= u64::BITS as usize, "a batch notes which requests have keys in one word");

pub enum Parsed<T> {
    /// Bad input is a request too, which earns an error in its turn. If `consumed` runs past the input,
    /// the rest is thrown away as it arrives.
    Complete { request: T, consumed: usize },
    /// Not worth retrying until the input is this long.
    Incomplete { needed: usize },
}

impl<T> Parsed<T> {
    #[inline(always)]
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Parsed<U> {
        match self {
            Self::Complete { request, consumed } => Parsed::Complete { request: convert(request), consumed },
            Self::Incomplete { needed } => Parsed::Incomplete { needed },
        }
    }
}

/// A parser's notes on an incomplete request, so that a slow sender costs linear time. They start as zeros.
#[derive(Clone, Copy, Default)]
pub struct Resume {
    /// How far the input has been examined.
    pub offset: usize,
    /// For the parser's own use, such as the number of arguments before `offset`.
    pub count: usize,
}

/// What follows a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// The request is not finished: execute it again once the output is sent and others have had a turn.
    /// See [`Context::suspend`] for how it remembers how far it got.
    Again,
    /// As `Again`, but only when a message wakes it.
    Park,
    /// As `Again`, but only when connections have memory to spare. See [`Context::must_wait_for`].
    WaitForMemory,
    /// Send what was written and close the connection.
    Close,
    /// As `Close`, and stop the server.
    Shutdown,
}

impl Flow {
    /// Whether the request is to be run again, and so is not counted yet.
    #[inline(always)]
    pub fn repeats(self) -> bool {
        matches!(self, Self::Again | Self::Park | Self::WaitForMemory)
    }
}

/// Runs a request of one key in its scope. It parks if the room for its write takes long to make.
#[inline(always)]
pub fn with_key<'s>(
    cx: &mut Context<'s>,
    key: &Key,
    out: &mut Replies,
    work: impl FnMut(&mut Context<'s>, &mut Replies),
) -> Flow {
    match cx.with_key(key, out, work) {
        Ok(()) => Flow::Next,
        Err(halt) => {
            assert_eq!(halt, Halt::Postponed, "only transactions are halted for good");
            cx.await_room();
            Flow::Park
        }
    }
}

/// The keys of several connections' short batches. A batch waits twice for memory however few keys it has, so they
/// share one wait.
pub type Scouted<'a> = ArrayVec<Key<'a>, PREFETCH_KEYS>;

pub trait Protocol {
    type Request<'a>: Summarize;

    /// `input` is not empty.
    fn parse<'a>(&self, input: &'a [u8], resume: &mut Resume, cx: &Context) -> Parsed<Self::Request<'a>>;

    /// What `parse` would give for the commonest requests, with their length. It saves the batch a copy of each.
    fn parse_common<'a>(&self, _input: &'a [u8], _cx: &Context) -> Option<(Self::Request<'a>, usize)> {
        None
    }

    /// The key to prefetch, which `execute` is then given.
    fn key<'a>(request: &Self::Request<'a>) -> Option<&'a [u8]>;

    /// The member or field that the request will look for under its key.
    fn member<'a>(_request: &Self::Request<'a>) -> Option<&'a [u8]> {
        None
    }

    /// Whether the time that the request takes is bounded by its own size and its reply's.
    fn is_quick(request: &Self::Request<'_>) -> bool;

    fn execute(
        &mut self,
        request: &Self::Request<'_>,
        key: Option<&Key>,
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Flow;

    /// Whether the reply holds the key's string, and does not ask the reply budget for that itself.
    fn sends_value(_request: &Self::Request<'_>) -> bool {
        false
    }

    /// The database that the next request uses.
    fn db(&self) -> u8 {
        0
    }

    /// False while the next request may change how those after it are parsed.
    fn may_batch(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Every complete request is answered.
    NeedsInput,
    /// There is more to do once the output is sent.
    Busy,
    /// A request waits for a message to its loop.
    Parked,
    NeedsMemory,
    Close,
    Shutdown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub consumed: usize,
    pub status: Status,
}

/// What is known about the first request of the unconsumed input.
#[derive(Default)]
pub struct Driver {
    resume: Resume,
    needed: usize,
    /// Bytes of a refused request that have yet to arrive.
    to_discard: usize,
    /// How many keys the last batch had.
    last_keys: u8,
    /// The next batch's keys are already prefetched.
    is_scouted: bool,
    spent: Spent,
}

impl Driver {
    pub(super) fn discarding(to_discard: usize) -> Self {
        Self { to_discard, ..Self::default() }
    }

    pub fn needed(&self) -> usize {
        self.needed
    }

    pub(super) fn resume(&self) -> Resume {
        self.resume
    }

    pub(super) fn to_discard(&self) -> usize {
        self.to_discard
    }

    /// How many keys [`Self::scout`] is likely to find: as many as last time, if that was few.
    #[inline]
    pub fn keys_to_scout(&self) -> usize {
        let is_fresh = self.to_discard == 0 && self.needed == 0;
        if is_fresh && usize::from(self.last_keys) <= MOST_SCOUTED_KEYS { self.last_keys.into() } else { 0 }
    }

    /// Adds the keys of the first requests to those that are prefetched ahead of the connection's turn.
    #[inline]
    pub fn scout<P: Protocol>(&mut self, protocol: &P, mut input: &[u8], cx: &Context, keys: &mut Scouted) {
        for _ in 0..keys.remaining_capacity() {
            if input.is_empty() {
                break;
            }
            let Parsed::Complete { request, consumed } = protocol.parse(input, &mut Resume::default(), cx) else {
                break;
            };
            // Only the id is kept, so the input need not stay borrowed.
            keys.extend(
                P::key(&request).map(|bytes| Key { bytes: &[], ..cx.instance.store.key(protocol.db(), bytes) }),
            );
            input = input.get(consumed..).unwrap_or_default();
        }
        self.is_scouted = input.is_empty();
    }

    pub fn serve<P: Protocol>(
        &mut self,
        protocol: &mut P,
        input: &[u8],
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Progress {
        let mut consumed = self.to_discard;
        let mut watch = Stopwatch::start(cx, consumed, self.spent);
        let status = loop {
            if input.len().saturating_sub(consumed) < self.needed.max(1) {
                break Status::NeedsInput;
            }
            let flow = cx.batch(|cx| self.serve_batch(protocol, (input, &mut consumed), &mut watch, cx, client, out));
            end_run(&mut watch, protocol, (input, consumed), (cx, client));
            match flow {
                Flow::Next if consumed >= input.len() || self.needed > 0 => break Status::NeedsInput,
                Flow::Next if !watch.is_slice_over => {}
                Flow::Next | Flow::Again => {
                    cx.counters.count(Counter::Yields);
                    break Status::Busy;
                }
                Flow::Park => break Status::Parked,
                Flow::WaitForMemory => break Status::NeedsMemory,
                Flow::Close => break Status::Close,
                Flow::Shutdown => break Status::Shutdown,
            }
        };
        self.spent = watch.spent;
        self.to_discard = consumed.saturating_sub(input.len());
        Progress { consumed: consumed.min(input.len()), status }
    }

    #[inline]
    fn serve_batch<P: Protocol>(
        &mut self,
        protocol: &mut P,
        (input, consumed): (&[u8], &mut usize),
        watch: &mut Stopwatch,
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Flow {
        let mut batch = ArrayVec::<Parsed<P::Request<'_>>, PREFETCH_KEYS>::new();
        let mut keys = ArrayVec::<Key, PREFETCH_KEYS>::new();
        // `keyed` has a bit for each request of the batch, set if it has a key in `keys`.
        let (mut keyed, is_scouted) = (0_u64, self.is_scouted);
        let most = if protocol.may_batch() { PREFETCH_KEYS } else { 1 };
        let (store, db) = (&cx.instance.store, protocol.db());
        // What `self` becomes if the whole batch runs. Stopping short leaves it blank, as the rest is parsed afresh.
        let mut tail = Self { resume: std::mem::take(self).resume, ..Self::default() };
        let mut end = *consumed;
        while end < input.len() && batch.len() < most {
            let (at, rest) = (batch.len(), &input[end..]);
            let (key, len) = match (tail.resume.offset == 0).then(|| protocol.parse_common(rest, cx)).flatten() {
                Some((request, consumed)) => {
                    let key = P::key(&request);
                    batch.push(Parsed::Complete { request, consumed });
                    (key, consumed)
                }
                None => {
                    batch.push(protocol.parse(rest, &mut tail.resume, cx));
                    match &batch[at] {
                        Parsed::Complete { request, consumed } => (P::key(request), *consumed),
                        Parsed::Incomplete { needed } => {
                            tail.needed = (rest.len() + 1).max(*needed);
                            break;
                        }
                    }
                }
            };
            end += len;
            tail.resume = Resume::default();
            if let Some(bytes) = key {
                keys.push(store.key(db, bytes));
                keyed |= 1 << at;
            }
        }
        if !is_scouted && !keys.is_empty() {
            cx.prefetch(&keys);
        }
        if cx.has_met_large_collections() && keys.len() > 1 {
            prefetch_members::<P>(&batch, &keys, cx);
        }
        tail.last_keys = keys.len() as u8;
        let mut keys = keys.iter_mut();
        for (at, parsed) in batch.iter().enumerate() {
            let Parsed::Complete { request, consumed: len } = parsed else { break };
            let is_timed = !P::is_quick(request) | watch.times_next;
            if is_timed {
                end_run(watch, protocol, (input, *consumed), (cx, client));
            }
            if (out.total_len() >= OUTPUT_HIGH_WATER) | watch.is_slice_over {
                return Flow::Again;
            }
            cx.db = protocol.db();
            let key = if keyed >> at & 1 != 0 { keys.next() } else { None }.map(|key| {
                // An earlier request of the batch may have chosen another database.
                if cx.db != db {
                    *key = key.in_db(cx.db);
                }
                cx.next_prefetched();
                &*key
            });
            if cx.reply_terms.is_memory_short
                && key.is_some_and(|key| P::sends_value(request) && cx.must_wait_for(key, out))
            {
                return Flow::WaitForMemory;
            }
            let flow = if cx.wants_sample() {
                execute_sampled(protocol, request, (key, *len), cx, client, out)
            } else {
                protocol.execute(request, key, cx, client, out)
            };
            let is_large = (len | out.total_len()) >= OUTPUT_HIGH_WATER;
            if (flow != Flow::Next) | is_timed | is_large | watch.has_waited() {
                if flow.repeats() {
                    watch.suspend_request(*consumed, cx);
                } else {
                    watch.end_request(request, &input[*consumed..], *consumed + len, (cx, client));
                }
                if flow != Flow::Next {
                    return flow;
                }
            }
            *consumed += len;
        }
        *self = tail;
        Flow::Next
    }
}

#[inline(never)]
fn prefetch_members<P: Protocol>(batch: &[Parsed<P::Request<'_>>], keys: &[Key], cx: &mut Context) {
    let keyed = batch.iter().filter_map(|parsed| match parsed {
        Parsed::Complete { request, .. } => P::key(request).map(|_| request),
        Parsed::Incomplete { .. } => None,
    });
    cx.prefetch_members(keyed.zip(keys).filter_map(|(request, key)| Some((key, P::member(request)?))));
}

/// A path of its own, so that the other requests carry no state for it.
#[cold]
#[inline(never)]
fn execute_sampled<P: Protocol>(
    protocol: &mut P,
    request: &P::Request<'_>,
    (key, request_bytes): (Option<&Key>, usize),
    cx: &mut Context,
    client: &Client,
    out: &mut Replies,
) -> Flow {
    cx.sampled(key, |cx| {
        let replied = out.total_len();
        (protocol.execute(request, key, cx, client, out), request_bytes + out.total_len().saturating_sub(replied))
    })
}

/// Ends the run of quick requests that `input[..offset]` ends with.
#[inline(always)]
fn end_run<P: Protocol>(watch: &mut Stopwatch, protocol: &P, (input, offset): (&[u8], usize), parties: Parties) {
    watch
        .end_run(offset, parties, |from| summarize_run(protocol, input.get(from..offset.min(input.len()))?, parties.0));
}

/// Parsing a slow run again spares the others from keeping count.
#[cold]
fn summarize_run<P: Protocol>(protocol: &P, mut run: &[u8], cx: &Context) -> Option<(Summary, usize)> {
    let (mut first, mut count) = (None, 0);
    while !run.is_empty()
        && let Parsed::Complete { request, consumed } = protocol.parse(run, &mut Resume::default(), cx)
    {
        first.get_or_insert_with(|| request.summary(run));
        run = run.get(consumed..).unwrap_or_default();
        count += 1;
    }
    Some((first?, count))
}
