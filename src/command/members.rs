//! What the commands on sets and on sorted sets share.

use hashbrown::HashSet;

use super::collection::{Limit, start_anew};
use super::{Context, Refusal};
use crate::store::collection::{Member, Set, SetMut, SortedSet, SortedSetMut};
use crate::store::{Item, Key, Kind};

/// Hashes each name, and shows it to `prefetch` some turns before it is given.
#[inline]
pub fn ahead<'a>(
    names: impl Iterator<Item = &'a [u8]> + Clone,
    prefetch: impl Fn(Member),
) -> impl Iterator<Item = Member<'a>> {
    const TURNS: usize = 4;
    let mut later = names.clone().skip(1).map(Member::new);
    later.by_ref().take(TURNS - 1).for_each(&prefetch);
    names.map(move |name| {
        later.next().into_iter().for_each(&prefetch);
        Member::new(name)
    })
}

/// Refuses new members that would take a collection from `held` past the limit. `weight` counts each as often as it is
/// named, which matters only near the limit.
#[inline]
pub(super) fn check_growth<'a>(
    limit: Limit,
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
pub struct Copied {
    bytes: Vec<u8>,
    /// Each member's length and score.
    members: Vec<(usize, f64)>,
}

impl Copied {
    #[inline]
    pub(super) fn push(&mut self, member: &[u8], score: f64) {
        self.bytes.extend_from_slice(member);
        self.members.push((member.len(), score));
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = (Member<'_>, f64)> {
        let mut rest = &self.bytes[..];
        self.members
            .iter()
            .map(move |&(len, score)| (Member::new(rest.split_off(..len).expect("it was pushed")), score))
    }

    /// Copies members that are to be stored as a `kind`, unless they would be over the limit.
    pub(super) fn within<M: AsRef<[u8]>>(
        limit: Limit,
        kind: Kind,
        members: impl IntoIterator<Item = (M, f64)>,
    ) -> Result<Self, Refusal> {
        let members = members.into_iter();
        let count = members.size_hint().0;
        let mut copied = Self { bytes: Vec::with_capacity(count.min(64) * 32), members: Vec::with_capacity(count) };
        for (member, score) in members {
            copied.push(member.as_ref(), score);
            limit.check(0, copied.weight(kind))?;
        }
        Ok(copied)
    }

    fn weight(&self, kind: Kind) -> usize {
        self.bytes.len()
            + self.members.len() * if kind == Kind::Set { Set::weight_of(0) } else { SortedSet::weight_of(0) }
    }

    /// Replaces whatever the key holds, and its expiry, and gives the number of members. None at all removes the key.
    pub(super) fn store(&self, cx: &mut Context, key: &Key, kind: Kind) -> Result<usize, Refusal> {
        let (count, weight) = (self.members.len(), self.weight(kind));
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
                let bytes = self.members.iter().map(|&(len, score)| SortedSet::least_bytes_of(len, score));
                weight <= SortedSet::new(old).weight() && bytes.sum::<usize>() <= old.stored_bytes()
            }
        };
        let mut entry = start_anew(cx, key, kind, room, is_no_smaller)?;
        match kind {
            Kind::Set => SetMut::new(&mut entry).fill(self.iter().map(|(member, _)| member)),
            _ => SortedSetMut::new(&mut entry).fill(self.iter()),
        }
        Ok(count)
    }
}
