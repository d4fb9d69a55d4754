//! The orders that the checker has yet to extend, and which of them it tries next. No state is tried twice.
//!
//! A search that is stuck has mostly made a wrong choice just before, and going depth first finds that. But it may
//! have been long ago, such as the instant of a write whose deadline is only read now, and depth first would try every
//! combination of the choices since. So every other step goes to the order with the fewest detours from the longest
//! one so far, which changes one old choice and repeats the rest.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

use super::model::Model;
use super::shared::digest;

/// The start of an order.
#[derive(Clone)]
pub struct OrderPrefix {
    /// How many of each connection's operations it holds.
    pub taken: Vec<usize>,
    pub model: Model,
    pub evictions: usize,
}

impl OrderPrefix {
    pub fn len(&self) -> usize {
        self.taken.iter().sum()
    }
}

struct SearchNode {
    /// Until it has been tried.
    prefix: Option<OrderPrefix>,
    parent: usize,
    /// Stands for the operations taken and the time, whatever the items are.
    place: u64,
    detours: usize,
}

/// Where a prefix came from.
#[derive(Clone, Copy)]
pub struct Parent {
    node: usize,
    is_depth_first: bool,
}

#[derive(Default)]
pub struct Frontier {
    nodes: Vec<SearchNode>,
    states: HashSet<u64>,
    /// The places that the longest orders have gone through.
    route: HashSet<u64>,
    stack: Vec<usize>,
    /// Every node, the newest first among those with equally few detours.
    by_detours: BinaryHeap<(Reverse<usize>, usize)>,
    steps_in_vain: usize,
}

/// Depth first has this many steps to itself after each advance.
const HEAD_START: usize = 200;

impl Frontier {
    pub fn new(empty: OrderPrefix) -> Self {
        let mut frontier = Self::default();
        frontier.add(empty, 0, 0, true);
        frontier
    }

    pub fn states(&self) -> usize {
        self.states.len()
    }

    pub fn pop(&mut self) -> Option<(OrderPrefix, Parent)> {
        self.steps_in_vain += 1;
        let prefers_depth = self.steps_in_vain < HEAD_START || self.steps_in_vain.is_multiple_of(2);
        loop {
            let is_depth_first = prefers_depth && !self.stack.is_empty();
            let node = if is_depth_first { self.stack.pop()? } else { self.by_detours.pop()?.1 };
            if let Some(prefix) = self.nodes[node].prefix.take() {
                return Some((prefix, Parent { node, is_depth_first }));
            }
        }
    }

    /// Adds the extensions of a prefix, of which the likeliest comes first.
    pub fn extend(&mut self, Parent { node, is_depth_first }: Parent, is_longest: bool, extensions: Vec<OrderPrefix>) {
        if is_longest {
            (self.nodes[node].detours, self.steps_in_vain) = (0, 0);
            let mut step = node;
            while step > 0 {
                self.route.insert(self.nodes[step].place);
                step = self.nodes[step].parent;
            }
        }
        let straight = extensions.iter().position(|extension| self.route.contains(&place(extension))).unwrap_or(0);
        for (at, extension) in extensions.into_iter().enumerate().rev() {
            let detours = self.nodes[node].detours + usize::from(at != straight);
            self.add(extension, node, detours, is_depth_first || is_longest);
        }
    }

    fn add(&mut self, prefix: OrderPrefix, parent: usize, detours: usize, is_depth_first: bool) {
        if self.states.insert(digest(&(&prefix.taken, &prefix.model))) {
            self.stack.extend(is_depth_first.then_some(self.nodes.len()));
            self.by_detours.push((Reverse(detours), self.nodes.len()));
            self.nodes.push(SearchNode { place: place(&prefix), prefix: Some(prefix), parent, detours });
        }
    }
}

fn place(prefix: &OrderPrefix) -> u64 {
    digest(&(&prefix.taken, prefix.model.now_ms()))
}
