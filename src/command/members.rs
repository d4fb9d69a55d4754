//! What the commands on sets, sorted sets and maps share.

use std::hash::Hash;

use arrayvec::ArrayVec;
use hashbrown::HashSet;

use super::byte_strings::ByteStrings;
use super::collection::{ValueLimit, replace_with_empty};
use super::{Context, Refusal};
use crate::store::collection::{Member, PREFETCH_MEMBERS, Set, SetMut, SortedSet, SortedSetMut, are_distinct};
use crate::store::{Item, Key, Kind};
use crate::sys::append::Append;

/// Gives each of `all` in turn, and shows them to `prefetch` a batch at a time before that.
#[inline]
pub fn prefetching<'a, T>(all: &'a [T], prefetch: impl Fn(&'a [T])) -> impl Iterator<Item = &'a T> {
    all.chunks(PREFETCH_MEMBERS).inspect(move |batch| prefetch(batch)).flatten()
}

/// An empty collection that is given at least this many members is built in one go.
pub(super) const FILL_MIN: usize = 32;

/// The names as members, unless one of them repeats.
pub(super) fn if_distinct<'a>(names: impl Iterator<Item = &'a [u8]>) -> Option<Vec<Member<'a>>> {
    Some(names.map(Member::new).collect()).filter(|members: &Vec<_>| are_distinct(members))
}

/// Values that have been met. The first few need no allocation.
#[derive(Default)]
pub struct Seen<T> {
    first: ArrayVec<T, 8>,
    later: HashSet<T>,
}

impl<T: Copy + Eq + Hash> Seen<T> {
    /// Says whether the value is new.
    #[inline]
    pub fn insert(&mut self, value: T) -> bool {
        !self.first.contains(&value) && (self.first.try_push(value).is_ok() || self.later.insert(value))
    }
}

/// Refuses new members that would take a collection from `held` past the limit. `weight` counts each as often as it is
/// named, which matters only near the limit.
#[inline]
pub(super) fn check_growth<'a>(
    limit: ValueLimit,
    (held, mut weight): (usize, usize),
    new: impl Iterator<Item = &'a [u8]>,
    weight_of: fn(usize) -> usize,
) -> Result<(), Refusal> {
    if held + weight > limit.weight {
        weight = new.collect::<HashSet<_>>().iter().map(|name| weight_of(name.len())).sum();
    }
    limit.check(held, held + weight)
}

/// Distinct members and their scores, copied out of the store so that it can be changed. Those that are to be
/// stored as a sorted set are in order.
#[derive(Default)]
pub struct CopiedMembers {
    members: ByteStrings,
    scores: Vec<f64>,
}

impl CopiedMembers {
    fn iter(&self) -> impl ExactSizeIterator<Item = (Member<'_>, f64)> {
        self.members.iter().map(Member::new).zip(self.scores.iter().copied())
    }

    /// Copies members that are to be stored as a `kind`, unless they would be over the limit.
    pub(super) fn within<M: AsRef<[u8]>>(
        limit: ValueLimit,
        kind: Kind,
        members: impl IntoIterator<Item = (M, f64)>,
    ) -> Result<Self, Refusal> {
        let members = members.into_iter();
        let count = members.size_hint().0;
        let mut copied = Self { members: ByteStrings::with_capacity(count), scores: Vec::with_capacity(count) };
        for (member, score) in members {
            copied.members.push_with(|bytes| bytes.append_all([member.as_ref()]));
            copied.scores.push(score);
            limit.check(0, copied.weight(kind))?;
        }
        Ok(copied)
    }

    fn weight(&self, kind: Kind) -> usize {
        self.members.bytes()
            + self.members.count() * if kind == Kind::Set { Set::weight_of(0) } else { SortedSet::weight_of(0) }
    }

    /// Replaces whatever the key holds, and its expiry, and gives the number of members. None at all removes the key.
    pub(super) fn store(&self, cx: &mut Context, key: &Key, kind: Kind) -> Result<usize, Refusal> {
        let (count, weight) = (self.members.count(), self.weight(kind));
        if count == 0 {
            cx.worker.remove(key);
            return Ok(0);
        }
        let room = if kind == Kind::Set {
            Set::room_for(None, count, weight)
        } else {
            SortedSet::room_for(None, count, weight)
        };
        let is_no_smaller = |old: Item| match kind {
            Kind::Set => weight <= Set::new(old).weight(),
            // A weight says nothing of how long the scores are.
            _ => {
                let bytes = self
                    .members
                    .iter()
                    .zip(&self.scores)
                    .map(|(member, &score)| SortedSet::least_bytes_of(member.len(), score));
                weight <= SortedSet::new(old).weight() && bytes.sum::<usize>() <= old.stored_bytes()
            }
        };
        let mut entry = replace_with_empty(cx, key, kind, room, is_no_smaller)?;
        match kind {
            Kind::Set => SetMut::new(&mut entry).fill(self.iter().map(|(member, _)| member)),
            _ => SortedSetMut::new(&mut entry).fill(self.iter()),
        }
        Ok(count)
    }
}
