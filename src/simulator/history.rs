//! What the clients saw, and when.

use std::fmt;

use super::reply::Reply;
use super::request::Request;

/// A point in a run. No two have the same `order`, while the clock may stand still for many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp {
    pub order: u64,
    pub ms: u64,
}

/// A request, which took effect at some point between `start` and `end`.
#[derive(Clone, Hash)]
pub struct Operation {
    pub connection: usize,
    pub db: u8,
    pub start: Timestamp,
    pub end: Timestamp,
    pub request: Request,
    pub reply: Reply,
}

#[derive(Default, Hash)]
pub struct History {
    /// Each connection's operations, in the order in which they were sent.
    pub connections: Vec<Vec<Operation>>,
    /// Every time that the clock has shown, in order.
    pub instants_ms: Vec<u64>,
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { connection, db, start, end, request, reply } = self;
        write!(f, "#{}..{} at {}..{} ms, ", start.order, end.order, start.ms, end.ms)?;
        write!(f, "connection {connection}, db {db}: {request:?} → {reply:?}")
    }
}
