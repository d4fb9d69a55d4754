//! What a command did to the keyspace, as a replica needs to know it, and how a worker collects that.
//!
//! An item that changes is sent whole, as the command leaves it, unless the change is *described* by an [`Edit`]. So a
//! new command is replicated without anyone having to think of it, and a push does not send its whole list.

use std::ops::Range;

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::change::Cause;
use super::item::Item;
use super::key::KeyId;
use crate::clock::Now;

/// Lists that have grown past these are not kept for the next command.
const KEPT_BYTES: usize = 256 << 10;
const KEPT_KEYS: usize = 256;

/// `I` is a whole item, in the form that the writer or the reader has it.
#[derive(Clone, Copy, Debug)]
pub enum Effect<'a, I> {
    /// The key now holds this.
    Item(I),
    /// Names the key of the effects below, until the next of these.
    Select {
        db: u8,
        key: &'a [u8],
    },
    Attributes(Attributes),
    Edit(Edit<'a>),
    Remove(Cause),
    /// The item moves to this key.
    Move {
        db: u8,
        key: &'a [u8],
    },
    Flush(u8),
    /// When database 0 is to be flushed, in Unix milliseconds.
    FlushAt(Option<i64>),
}

/// All that a client can see of an item but its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    pub expires_unix_ms: Option<i64>,
    pub flags: u32,
    pub cas: Option<u64>,
    pub is_stale: bool,
    pub refresh_won: bool,
}

impl Attributes {
    pub fn of(item: Item, now: Now) -> Self {
        let (is_stale, refresh_won) = (item.is_stale(), item.refresh_won());
        let expires_unix_ms = now.unix_ms_of(item.deadline());
        Self { expires_unix_ms, flags: item.flags(), cas: item.cas(), is_stale, refresh_won }
    }
}

/// A change to part of a value. It has the same result on any item that is equal to the one that it was made to.
#[derive(Clone, Copy, Debug)]
pub enum Edit<'a> {
    /// Overwrites part of a string, which is first padded with zeros if it ends before that part does.
    Write {
        offset: usize,
        bytes: &'a [u8],
    },
    Insert {
        index: usize,
        time: u32,
        value: &'a [u8],
    },
    /// Removes a run of a list's elements or of a sorted set's members.
    Cut {
        start: usize,
        end: usize,
    },
    SetField {
        field: &'a [u8],
        value: &'a [u8],
    },
    AddMember(&'a [u8]),
    SetScore {
        member: &'a [u8],
        score: f64,
    },
    /// Removes a map's field, or a member of a set or sorted set.
    Drop(&'a [u8]),
}

impl Edit<'_> {
    pub fn cut(Range { start, end }: Range<usize>) -> Self {
        Self::Cut { start, end }
    }
}

pub type EffectEncoder = fn(&Effect<(Item, Now)>, &mut Vec<u8>);

/// How much of an item is to be sent when the command ends.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    Attributes,
    Whole,
}

/// The effects of one worker's running command.
pub struct Recorder {
    encode: EffectEncoder,
    bytes: Vec<u8>,
    /// More than this is of no use to a replica.
    most_bytes: usize,
    /// The database of the selected key, if there is one.
    selected_db: Option<u8>,
    selected: Vec<u8>,
    /// All the items with these ids are sent, so it does no harm that two keys may share one.
    first_due: Option<(KeyId, Due)>,
    others_due: HashMap<KeyId, Due, FixedState>,
    /// The changes now being made have been described.
    is_described: bool,
}

impl Recorder {
    pub fn new(encode: EffectEncoder) -> Self {
        let (bytes, selected, others_due) = Default::default();
        Self {
            encode,
            bytes,
            most_bytes: 0,
            selected_db: None,
            selected,
            first_due: None,
            others_due,
            is_described: false,
        }
    }

    pub fn set_most_bytes(&mut self, bytes: usize) {
        self.most_bytes = bytes;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.first_due.is_none()
    }

    /// The effects, unless they were too many to keep.
    pub fn bytes(&self) -> Option<&[u8]> {
        (self.bytes.len() <= self.most_bytes).then_some(&self.bytes)
    }

    pub fn clear(&mut self) {
        (self.selected_db, self.first_due) = (None, None);
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES);
        if !self.others_due.is_empty() {
            self.others_due.clear();
            self.others_due.shrink_to(KEPT_KEYS);
        }
    }

    #[inline(never)]
    pub fn mark(&mut self, key: KeyId, due: Due) {
        if !self.is_described {
            let known = match self.first_due.get_or_insert((key, due)) {
                (first, known) if *first == key => known,
                _ => self.others_due.entry(key).or_insert(due),
            };
            *known = due.max(*known);
        }
    }

    fn is_due_whole(&self, key: KeyId) -> bool {
        let first = self.first_due.filter(|&(first, _)| first == key).map(|(_, due)| due);
        first.or_else(|| self.others_due.get(&key).copied()) == Some(Due::Whole)
    }

    pub fn add(&mut self, effect: &Effect<(Item, Now)>) {
        if self.bytes.len() <= self.most_bytes {
            (self.encode)(effect, &mut self.bytes);
        }
    }

    fn add_for(&mut self, item: Item, effect: &Effect<(Item, Now)>) {
        let (db, key) = (item.db(), item.key());
        if self.selected_db != Some(db) || self.selected != *key {
            self.selected_db = Some(db);
            (*key).clone_into(&mut self.selected);
            self.add(&Effect::Select { db, key: &key });
        }
        self.add(effect);
    }

    #[inline(never)]
    pub fn note_removal(&mut self, item: Item, cause: Cause) {
        if !self.is_described {
            self.add_for(item, &Effect::Remove(cause));
        }
    }

    /// Records what is about to be done to an item, if that is worth it. If so, no other change counts until
    /// [`Self::end_description`].
    #[inline(never)]
    pub fn describe(&mut self, key: KeyId, item: Item, effect: &Effect<(Item, Now)>) -> bool {
        let is_needed = !self.is_described && !self.is_due_whole(key);
        if is_needed {
            self.add_for(item, effect);
            self.is_described = true;
        }
        is_needed
    }

    pub fn end_description(&mut self) {
        self.is_described = false;
    }

    /// Adds the items that are due, as they are now. `find` shows each item that has an id.
    #[inline]
    pub fn add_due(&mut self, now: Now, mut find: impl FnMut(KeyId, &mut dyn FnMut(Item))) {
        let mut add = |recorder: &mut Self, (key, due)| {
            find(key, &mut |item| match due {
                Due::Whole => recorder.add(&Effect::Item((item, now))),
                Due::Attributes => recorder.add_for(item, &Effect::Attributes(Attributes::of(item, now))),
            });
        };
        self.first_due.into_iter().for_each(|first| add(self, first));
        if !self.others_due.is_empty() {
            let others = std::mem::take(&mut self.others_due);
            others.iter().for_each(|(&key, &due)| add(self, (key, due)));
            self.others_due = others;
        }
    }
}
