//! Wraps each mutable collection so that an edit is described to replicas before it is made.
//!
//! A method that is not repeated here is reached through `Deref`. Replicas are then sent the whole collection.

use std::iter::Peekable;
use std::ops::{Deref, DerefMut, Range};

use fastrand::Rng;

use super::{Element, Entry, FoundField, FoundMember, Member, Stored, list, map, set, sorted};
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

    /// Adds each value in turn at the head or at the tail.
    #[inline]
    pub fn push_all(&mut self, at_head: bool, values: &[&[u8]], time: u32) {
        if values.len() > 1 && !self.0.0.is_recorded() {
            return self.0.push_all(at_head, values, time);
        }
        for value in values {
            self.insert(if at_head { 0 } else { self.view().len() }, value, time);
        }
    }

    /// Gives the element at `index` another value and time.
    #[inline]
    pub fn replace(&mut self, index: usize, value: &[u8], time: u32) {
        if self.0.0.is_recorded() || !self.0.try_overwrite(index, value, time) {
            self.remove(index..index + 1);
            self.insert(index, value, time);
        }
    }

    #[inline]
    pub fn remove(&mut self, range: Range<usize>) {
        self.edit(|| Edit::cut(range.clone()), |list| list.remove(range.clone()));
    }

    /// Removes the elements from `start` on that `is_unwanted` picks, up to `most` of them, and says
    /// how many they were.
    pub fn remove_where(&mut self, mut start: usize, most: usize, is_unwanted: impl Fn(Element) -> bool) -> usize {
        let mut removed = 0;
        while removed < most {
            let mut elements = self.view().range(start..usize::MAX);
            let Some(spared) = elements.position(&is_unwanted) else { break };
            let run = 1 + elements.take(most - removed - 1).take_while(|e| is_unwanted(*e)).count();
            start += spared;
            self.remove(start..start + run);
            removed += run;
        }
        removed
    }
}

impl MapMut<'_, '_> {
    /// Sets a field, and says whether it is new.
    #[inline]
    pub fn set(&mut self, field: &[u8], value: &[u8]) -> bool {
        let found = self.view().find(field).map(|(found, _)| found);
        self.set_found(field, found, value);
        found.is_none()
    }

    #[inline]
    pub fn set_found(&mut self, field: &[u8], found: Option<FoundField>, value: &[u8]) {
        self.edit(|| Edit::SetField { field, value }, |map| map.set_found(field, found, value));
    }

    #[inline]
    pub fn remove(&mut self, field: &[u8]) -> bool {
        self.edit(|| Edit::Drop(field), |map| map.remove(field))
    }
}

impl SetMut<'_, '_> {
    /// Says whether the member is new.
    #[inline]
    pub fn insert(&mut self, member: Member) -> bool {
        let is_new = !self.view().contains(member);
        if is_new {
            self.add(member);
        }
        is_new
    }

    #[inline]
    pub fn add_some(&mut self, names: &[&[u8]]) -> usize {
        if self.0.0.is_recorded() { 0 } else { self.0.add_some(names) }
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
    pub fn set(&mut self, member: Member, found: Option<FoundMember>, score: f64) {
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
