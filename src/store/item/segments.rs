//! The whole pages at the start of a long string, and how to undo a transaction's changes to them.

use std::collections::BTreeMap;
use std::ops::Deref;

use thin_vec::ThinVec;

use crate::store::memory::{Allocator, MemoryUse, SEGMENT_BYTES, Segment};

#[derive(Default)]
pub struct Segments(ThinVec<Segment>);

/// How they were before the running transaction changed them.
#[derive(Default)]
pub struct SegmentsUndo {
    /// Each as it was, from the first time that it was touched.
    originals: BTreeMap<usize, Segment>,
    count: usize,
}

impl SegmentsUndo {
    pub fn is_of_none(&self) -> bool {
        self.count == 0
    }

    fn lacks(&self, at: usize) -> bool {
        at < self.count && !self.originals.contains_key(&at)
    }

    pub fn commit(self, allocator: &mut Allocator) {
        self.originals.into_values().for_each(|segment| allocator.free_segment(segment));
    }
}

/// A segment that has left its place goes to the undo log if that needs it.
fn retire(segment: Segment, at: usize, undo: Option<&mut SegmentsUndo>, allocator: &mut Allocator) {
    match undo.filter(|undo| undo.lacks(at)) {
        Some(undo) => {
            allocator.retain(SEGMENT_BYTES);
            undo.originals.insert(at, segment);
        }
        None => allocator.free_segment(segment),
    }
}

impl Deref for Segments {
    type Target = [Segment];

    #[inline]
    fn deref(&self) -> &[Segment] {
        &self.0
    }
}

impl Segments {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.len() * SEGMENT_BYTES
    }

    /// Changes the list and accounts for its heap memory.
    fn edit_list(&mut self, allocator: &mut Allocator, change: impl FnOnce(&mut ThinVec<Segment>, &mut Allocator)) {
        let before = self.0.capacity() as isize;
        change(&mut self.0, allocator);
        if self.0.len() <= self.0.capacity() / 4 {
            self.0.shrink_to_fit();
        }
        allocator.charge((self.0.capacity() as isize - before) * size_of::<Segment>() as isize, MemoryUse::Extents);
    }

    /// Any new ones hold rubbish.
    pub fn resize(&mut self, count: usize, mut undo: Option<&mut SegmentsUndo>, allocator: &mut Allocator) {
        self.edit_list(allocator, |list, allocator| {
            if undo.is_none() && count < list.len() {
                allocator.free_segments(list.drain(count..));
            }
            for (at, segment) in (count..).zip(list.drain(count.min(list.len())..)) {
                retire(segment, at, undo.as_deref_mut(), allocator);
            }
            list.extend((list.len()..count).map(|_| allocator.allocate_segment()));
        });
    }

    /// A segment's bytes, of which the caller is about to overwrite `written`. They move if a reply or the undo log
    /// needs the old ones. Moving for a reply needs no room, as the old segment then stops counting against the limit.
    pub fn edit(
        &mut self,
        at: usize,
        written: usize,
        undo: Option<&mut SegmentsUndo>,
        allocator: &mut Allocator,
    ) -> &mut [u8] {
        if self.0[at].is_pinned() || undo.as_ref().is_some_and(|undo| undo.lacks(at)) {
            let fresh =
                if written < SEGMENT_BYTES { copy_of(&self.0[at], allocator) } else { allocator.allocate_segment() };
            retire(std::mem::replace(&mut self.0[at], fresh), at, undo, allocator);
        }
        self.0[at].bytes_mut().expect("it is not shared")
    }

    pub fn duplicate(&self, allocator: &mut Allocator) -> Self {
        let mut copy = Self::default();
        copy.edit_list(allocator, |list, allocator| {
            list.extend(self.iter().map(|segment| copy_of(segment, allocator)))
        });
        copy
    }

    pub fn start_undo(&self) -> SegmentsUndo {
        SegmentsUndo { originals: BTreeMap::new(), count: self.len() }
    }

    /// Frees those that lie beyond the ones that the transaction found.
    pub fn free_added(&mut self, undo: &SegmentsUndo, allocator: &mut Allocator) {
        self.resize(self.len().min(undo.count), None, allocator);
    }

    pub fn roll_back(&mut self, undo: SegmentsUndo, allocator: &mut Allocator) {
        self.free_added(&undo, allocator);
        self.edit_list(allocator, |list, allocator| {
            for (at, original) in undo.originals {
                match list.get_mut(at) {
                    Some(place) => allocator.free_segment(std::mem::replace(place, original)),
                    None => list.push(original),
                }
            }
        });
    }
}

fn copy_of(segment: &Segment, allocator: &mut Allocator) -> Segment {
    let mut copy = allocator.allocate_segment();
    copy.bytes_mut().expect("it is new").copy_from_slice(segment.bytes());
    copy
}
