//! The clients that are blocked on keys, in the order in which they came.
//!
//! A *line* is those who wait for one key to hold one type. The table's lock is taken last and held briefly, and only
//! by a request that blocks or that meets a key which somebody waits for.

use std::any::Any;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use foldhash::quality::FixedState;

use super::Client;
use crate::mailbox::{LoopMessage, Mailbox};
use crate::store::{Key, KeyId, Kind, Watch};
use crate::sys::lock::Lock;

/// A key's id, and a second hash that tells its types, and any other key with that id, apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaitLine(pub KeyId, pub u64);

impl WaitLine {
    pub fn of(key: &Key, kind: Kind) -> Self {
        Self(key.id, FixedState::default().hash_one((key.bytes, kind as u8)))
    }
}

/// How a wait has ended, unless its own loop ended it.
pub enum Answer {
    /// Elements were popped for it.
    Reply(Vec<u8>),
    Error(Cow<'static, str>),
    /// Its pop has to wait for memory, which only its own loop can arrange.
    Retry,
}

pub enum WaitState {
    Waiting,
    Answered(Answer),
    Over,
}

pub struct Waiter {
    /// Its place in each of its lines.
    pub number: u64,
    pub lines: Box<[WaitLine]>,
    pub client: Arc<Client>,
    pub mailbox: Arc<Mailbox>,
    /// Whoever pops for it holds this meanwhile, and takes no shard's lock after it.
    pub stage: Lock<WaitState>,
    /// What it wants, in the terms of the layer that pops.
    pub request: Box<dyn Any + Send + Sync>,
}

#[derive(Default)]
struct Table {
    places: BTreeMap<(WaitLine, u64), Arc<Waiter>>,
    /// Those of connections that closed while they waited.
    abandoned: Vec<Watch>,
}

#[derive(Default)]
#[repr(align(128))]
pub struct Waiters {
    table: Mutex<Table>,
    arrivals: AtomicU64,
    reply_bytes: AtomicUsize,
}

impl Waiters {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().expect("no loop panics while it holds the waiters")
    }

    pub fn next_number(&self) -> u64 {
        self.arrivals.fetch_add(1, Relaxed)
    }

    /// For a number that was given out before an upgrade.
    pub fn skip_past(&self, number: u64) {
        self.arrivals.fetch_max(number + 1, Relaxed);
    }

    pub fn join(&self, waiter: &Arc<Waiter>) {
        self.table().places.extend(waiter.lines.iter().map(|&line| ((line, waiter.number), Arc::clone(waiter))));
    }

    /// It may have left already.
    pub fn leave(&self, waiter: &Waiter) {
        let mut table = self.table();
        waiter.lines.iter().for_each(|&line| _ = table.places.remove(&(line, waiter.number)));
    }

    /// The head of this line, or else of the next line for the same id.
    pub fn first_from(&self, from: WaitLine) -> Option<(WaitLine, Arc<Waiter>)> {
        let table = self.table();
        let (&(line, _), waiter) = table.places.range((from, 0)..).next()?;
        (line.0 == from.0).then(|| (line, Arc::clone(waiter)))
    }

    /// Whether anybody in the line came before this number.
    pub fn has_any_before(&self, line: WaitLine, number: u64) -> bool {
        self.table().places.range((line, 0)..(line, number)).next().is_some()
    }

    /// `stage` is the waiter's, locked. The caller then has it [leave](Self::leave), and wakes it.
    pub fn answer(&self, waiter: &Waiter, stage: &mut WaitState, answer: Answer) {
        if matches!(stage, WaitState::Waiting) {
            self.reply_bytes.fetch_add(answer.heap_bytes(), Relaxed);
            *stage = WaitState::Answered(answer);
            waiter.client.end_block();
        }
    }

    /// Ends a wait, and gives its answer if it has had one. Nothing is popped for it from here on.
    pub fn end(&self, waiter: &Waiter) -> Option<Answer> {
        let stage = std::mem::replace(&mut *waiter.stage.lock(), WaitState::Over);
        match stage {
            WaitState::Waiting => self.leave(waiter),
            WaitState::Answered(answer) => {
                self.reply_bytes.fetch_sub(answer.heap_bytes(), Relaxed);
                return Some(answer);
            }
            WaitState::Over => {}
        }
        None
    }

    /// Ends every wait with this error.
    pub fn dismiss_all(&self, line: &'static str) {
        let places = std::mem::take(&mut self.table().places);
        for waiter in places.into_values() {
            self.answer(&waiter, &mut waiter.stage.lock(), Answer::Error(line.into()));
            waiter.mailbox.send(LoopMessage::Wake(waiter.client.connection()));
        }
    }

    /// What the replies take that their connections have yet to collect.
    pub fn reply_bytes(&self) -> usize {
        self.reply_bytes.load(Relaxed)
    }

    pub fn abandon(&self, watches: Vec<Watch>) {
        self.table().abandoned.extend(watches);
    }

    pub fn take_abandoned(&self) -> Vec<Watch> {
        std::mem::take(&mut self.table().abandoned)
    }
}

impl Answer {
    fn heap_bytes(&self) -> usize {
        if let Self::Reply(bytes) = self { bytes.capacity() } else { 0 }
    }
}
