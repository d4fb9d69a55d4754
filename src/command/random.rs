//! DrawRequest members or fields of a collection at random.

use fastrand::Rng;

use super::members::Seen;
use crate::store::collection::{Scored, Set, SortedSet, Stored};

/// A collection to draw from.
pub trait Population<'a>: Copy {
    type Member: Copy;

    fn size(self) -> usize;
    fn all(self) -> impl Iterator<Item = Self::Member>;
    /// There is at least one.
    fn any(self, random: &mut Rng) -> Self::Member;
    fn name(member: Self::Member) -> Stored<'a>;

    /// The length of what goes with the name, if that may be long.
    fn value_len(_: Self::Member) -> usize {
        0
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Draw {
    /// So many, or all if there are fewer.
    Distinct(usize),
    Repeating(usize),
}

impl Draw {
    /// How many it gives of `size`.
    pub fn count(self, size: usize) -> usize {
        match self {
            Self::Repeating(count) if size > 0 => count,
            Self::Distinct(count) | Self::Repeating(count) => count.min(size),
        }
    }

    /// About how many bytes the members that are drawn will have, where repeats make that more than the collection has.
    pub fn repeated_bytes<'a, P: Population<'a>>(self, from: P, with_values: bool) -> usize {
        let rounds = self.count(from.size()).checked_div(from.size()).unwrap_or(0);
        let len = |member| P::name(member).len() + if with_values { P::value_len(member) } else { 0 };
        if rounds < 2 { 0 } else { from.all().map(len).sum::<usize>().saturating_mul(rounds) }
    }

    /// Shows the members that are drawn, until `show` refuses one.
    #[inline]
    pub fn run<'a, P: Population<'a>, E>(
        self,
        from: P,
        mut show: impl FnMut(P::Member) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut random, mut size) = (Rng::new(), from.size());
        let mut wanted = self.count(size);
        if wanted <= 1 || matches!(self, Self::Repeating(_)) {
            return (0..wanted).try_for_each(|_| show(from.any(&mut random)));
        }
        // A draw costs about as much as passing over this many.
        if size / 16 <= wanted {
            return from.all().try_for_each(|member| {
                let is_drawn = wanted == size || random.usize(..size) < wanted;
                (wanted, size) = (wanted - usize::from(is_drawn), size - 1);
                if is_drawn { show(member) } else { Ok(()) }
            });
        }
        let mut seen = Seen::default();
        let drawn = std::iter::repeat_with(|| from.any(&mut random));
        drawn.filter(|&member| seen.insert(P::name(member).identity())).take(wanted).try_for_each(show)
    }
}

impl<'a> Population<'a> for Set<'a> {
    type Member = Stored<'a>;

    fn size(self) -> usize {
        self.len()
    }

    fn all(self) -> impl Iterator<Item = Stored<'a>> {
        self.iter()
    }

    fn any(self, random: &mut Rng) -> Stored<'a> {
        self.pick(random)
    }

    fn name(member: Stored<'a>) -> Stored<'a> {
        member
    }
}

impl<'a> Population<'a> for SortedSet<'a> {
    type Member = Scored<'a>;

    fn size(self) -> usize {
        self.len()
    }

    fn all(self) -> impl Iterator<Item = Scored<'a>> {
        self.iter()
    }

    fn any(self, random: &mut Rng) -> Scored<'a> {
        self.get(random.usize(..self.len()))
    }

    fn name(scored: Scored<'a>) -> Stored<'a> {
        scored.member
    }
}
