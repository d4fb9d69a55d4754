//! The encodings of lists, maps, sets and sorted sets, in an item's payload and blocks.
//!
//! A small collection lies in the payload, as one [`pack`] or as [`tagged`] records. A large list is a B-tree of packs,
//! and a large set a hash table of tagged records. A large map is a linked list of its fields and a large sorted set a
//! B-tree of tagged records, each with a [`block_index`].
//!
//! All are made of the item's blocks, so the store counts, moves and frees them without knowing what
//! they hold. Counters are a map. Nothing here can fail: the caller reserves memory first.

mod array;
mod block_index;
mod buckets;
pub mod counters;
mod described;
mod linear;
mod list;
mod map;
mod member;
#[cfg(test)]
mod member_tests;
mod pack;
mod prefetch;
mod root;
mod set;
mod sorted;
mod spill;
mod tagged;
#[cfg(test)]
mod tests;

pub use self::described::{ListMut, MapMut, SetMut, SortedSetMut};
pub use self::list::{Element, Elements, List};
pub use self::map::{FoundField, Map, Pair, Pairs};
pub use self::member::{Member, are_distinct};
pub(super) use self::prefetch::prefetch_members;
pub use self::prefetch::{PREFETCH_MEMBERS, is_worth_prefetching, outgrows_cache};
use self::root::{HEADER_BYTES, ROOT_MAX, RootHeader, View};
pub use self::set::Set;
pub use self::sorted::{Boundary, FoundMember, Scored, SortedSet};
pub use self::spill::Stored;
use super::edit::Entry;
use super::item::{BLOCK_BYTES, Blocks, BlocksMut, Item};

/// The payload of an empty collection of any type.
pub const EMPTY: [u8; root::EMPTY_BYTES] = [0; _];

/// What the store adds to a block: its header, and its place in the item's list of blocks.
const BLOCK_OVERHEAD: usize = 16;
const NO_BLOCK: u32 = u32::MAX;
const WORD: usize = size_of::<u32>();

#[inline]
fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

#[inline]
fn set_word(bytes: &mut [u8], index: usize, value: u32) {
    bytes.as_chunks_mut().0[index] = value.to_le_bytes();
}
