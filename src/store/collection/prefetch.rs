//! Loading members' places in large collections ahead of their requests.
//!
//! Each step of a search needs the memory of the one before. So a batch takes one step for all its members before the
//! next, and their cache misses overlap. A read needs only a few lines of a block, and the rest would crowd those out.

use arrayvec::ArrayVec;

use super::buckets::Buckets;
use super::map::Map;
use super::sorted::SortedSet;
use super::tagged::Home;
use super::{Header, Item, Member, NO_BLOCK};
use crate::store::item::Kind;
use crate::sys::prefetch::{Intent, prefetch};

/// How many members are prefetched together.
pub const PREFETCH_MEMBERS: usize = 32;

/// A search under way, and the block that it reads next.
type Search<'a> = (Item<'a>, Member<'a>, u32);

/// Whether it is searched by name, and is in its large form.
#[inline(always)]
pub fn is_worth_prefetching(item: Item) -> bool {
    matches!(item.kind(), Kind::Set | Kind::SortedSet | Kind::Map) && Header::read(item).form != 0
}

/// The items [are worth it](is_worth_prefetching). Only the first [`PREFETCH_MEMBERS`] count.
#[inline]
pub fn prefetch_members<'a>(sought: impl Iterator<Item = (Item<'a>, Member<'a>)>, intent: Intent) {
    let (mut searches, mut heads) =
        (ArrayVec::<Search, PREFETCH_MEMBERS>::new(), ArrayVec::<_, PREFETCH_MEMBERS>::new());
    for (item, member) in sought.take(PREFETCH_MEMBERS) {
        let buckets = if item.kind() == Kind::Map { Map::buckets(item) } else { Buckets::read(item).heads };
        let head = buckets.place_of(item, buckets.bucket_of(member.hash));
        prefetch(head.as_ptr());
        heads.push(head);
        searches.push((item, member, NO_BLOCK));
    }
    searches.iter_mut().zip(heads).for_each(|((.., next), head)| *next = u32::from_le_bytes(*head));
    // A sorted set's index seldom changes with a score.
    load(&mut searches, |kind| kind == Kind::Map || kind == Kind::Set && intent == Intent::Write);
    for (item, member, next) in &mut searches {
        *next = match item.kind() {
            Kind::Set => NO_BLOCK,
            Kind::SortedSet => SortedSet::leaf_in(*item, *next, *member),
            _ => Map::pair_after(*item, *next, *member),
        };
    }
    load(&mut searches, |kind| kind == Kind::Map || intent == Intent::Write);
}

/// Loads each search's next block: all of it, or else its tags and then the records that they point to.
#[inline]
fn load(searches: &mut ArrayVec<Search, PREFETCH_MEMBERS>, wants_all: impl Fn(Kind) -> bool) {
    searches.retain(|(_, _, block)| *block != NO_BLOCK);
    searches.iter().for_each(|&(item, _, block)| item.prefetch_handle(block));
    for &(item, _, block) in searches.iter() {
        if wants_all(item.kind()) { item.prefetch_block(block) } else { item.prefetch_block_ends(block) }
    }
    for &(item, member, block) in searches.iter().filter(|(item, ..)| !wants_all(item.kind())) {
        Home::Block(block).read(item).search(member.tag(), |record| {
            let ends = record.bytes.as_ptr_range();
            [ends.start, ends.end].into_iter().for_each(prefetch);
            None::<()>
        });
    }
}
