//! The collections to change, as the rest of the server sees them: each edit is first described for replicas.
//!
//! A method that is not repeated here is reached through `Deref`. That is always right, but sends the whole collection.

use std::iter::Peekable;
use std::ops::{Deref, DerefMut, Range};

use fastrand::Rng;

use super::{Element, Entry, Found, Member, Stored, list, map, set, sorted};
use crate::store::effect::Edit;

macro_rules! described {
    ($name:ident, $module:ident) => {
        pub struct $name<'e, 's>($module::$name<'e, 's>);

        impl<'e, 's> $name<'e, 's> {
            #[inline(always)]
            pub fn new(entry: &'e mut Entry<'s>) -> Self {
                Self($module::$name::new(entry))
            }

            #[inline(always)]
            fn edit<'a, R>(
                &mut self,
                edit: impl FnOnce() -> Edit<'a>,
                change: impl FnOnce(&mut $module::$name<'e, 's>) -> R,
            ) -> R {
                let description = self.0.0.begin_edit(edit);
                let result = change(&mut self.0);
                self.0.0.end_edit(description);
                result
            }
        }

        impl<'e, 's> Deref for $name<'e, 's> {
            type Target = $module::$name<'e, 's>;

            #[inline(always)]
            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl DerefMut for $name<'_, '_> {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut Self::Target {
                &mut self.0
            }
        }
    };
}

described!(ListMut, list);
described!(MapMut, map);
described!(SetMut, set);
described!(SortedSetMut, sorted);

impl ListMut<'_, '_> {
    #[inline]
    pub fn insert(&mut self, index: usize, value: &[u8], time: u32) {
        self.edit(|| Edit::Insert { index, time, value }, |list| list.insert(index, value, time));
    }

    #[inline]
    pub fn remove(&mut self, range: Range<usize>) {
        self.edit(|| Edit::cut(range.clone()), |list| list.remove(range.clone()));
    }

    /// Removes the elements from `start` on that `doomed` picks, up to `most` of them, and says
    /// how many they were.
    pub fn remove_where(&mut self, mut start: usize, most: usize, doomed: impl Fn(Element) -> bool) -> usize {
        let mut removed = 0;
        while removed < most {
            let mut elements = self.view().range(start..usize::MAX);
            let Some(spared) = elements.position(&doomed) else { break };
            let run = 1 + elements.take(most - removed - 1).take_while(|e| doomed(*e)).count();
            start += spared;
            self.remove(start..start + run);
            removed += run;
        }
        removed
    }
}

impl MapMut<'_, '_> {
    #[inline]
    pub fn set(&mut self, field: &[u8], value: &[u8]) -> bool {
        self.edit(|| Edit::SetField { field, value }, |map| map.set(field, value))
    }

    #[inline]
    pub fn remove(&mut self, field: &[u8]) -> bool {
        self.edit(|| Edit::Drop(field), |map| map.remove(field))
    }
}

impl SetMut<'_, '_> {
    #[inline]
    pub fn insert(&mut self, member: Member) -> bool {
        self.edit(|| Edit::AddMember(member.bytes), |set| set.insert(member))
    }

    #[inline]
    pub fn insert_all<'m>(&mut self, members: impl Iterator<Item = Member<'m>>) -> usize {
        if self.0.0.is_recorded() {
            members.filter(|&member| self.insert(member)).count()
        } else {
            self.0.insert_all(members)
        }
    }

    #[inline]
    pub fn add(&mut self, member: Member) {
        self.edit(|| Edit::AddMember(member.bytes), |set| set.add(member));
    }

    #[inline]
    pub fn remove(&mut self, member: Member) -> bool {
        self.edit(|| Edit::Drop(member.bytes), |set| set.remove(member))
    }

    #[inline]
    pub fn pop<E>(&mut self, random: &mut Rng, show: impl FnOnce(Stored) -> Result<(), E>) -> Result<(), E> {
        if !self.0.0.is_recorded() {
            return self.0.pop(random, show);
        }
        let picked = self.view().pick(random);
        let name = picked.contiguous().into_owned();
        show(picked).map(|()| _ = self.remove(Member::new(&name)))
    }
}

impl SortedSetMut<'_, '_> {
    #[inline]
    pub fn set(&mut self, member: Member, found: Option<Found>, score: f64) {
        self.edit(|| Edit::SetScore { member: member.bytes, score }, |set| set.set(member, found, score));
    }

    #[inline]
    pub fn add_some<'m>(&mut self, members: &mut Peekable<impl Iterator<Item = (Member<'m>, f64)>>) -> usize {
        if self.0.0.is_recorded() { 0 } else { self.0.add_some(members) }
    }

    #[inline]
    pub fn remove(&mut self, member: Member) -> bool {
        self.edit(|| Edit::Drop(member.bytes), |set| set.remove(member))
    }

    #[inline]
    pub fn remove_range(&mut self, ranks: Range<usize>) {
        self.edit(|| Edit::cut(ranks.clone()), |set| set.remove_range(ranks.clone()));
    }
}
