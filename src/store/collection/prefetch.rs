//! Loading members' places in large collections ahead of their requests.
//!
//! Each step of a search needs the memory of the one before. So a batch takes one step for all its members before the
//! next, and their cache misses overlap. A read needs only a few lines of a block, and the rest would crowd those out.

use arrayvec::ArrayVec;

use super::buckets::Buckets;
use super::member::Fingerprint;
use super::tagged::Tagged;
use super::{Blocks, Item, Member, NO_BLOCK, RootHeader, View, block_index};
use crate::store::item::Kind;
use crate::sys::prefetch::{Intent, prefetch};

/// How many members are prefetched together.
pub const PREFETCH_MEMBERS: usize = 32;

/// A search under way.
struct Search<'a> {
    kind: Kind,
    blocks: Blocks<'a>,
    sought: Fingerprint,
    /// The block that it reads next.
    next: u32,
}

/// Whether it is searched by name, and is in its large form.
#[inline(always)]
pub fn is_worth_prefetching(item: Item) -> bool {
    matches!(item.kind(), Kind::Set | Kind::SortedSet | Kind::Map) && RootHeader::read(item.payload()).form != 0
}

/// Whether a collection that [is worth prefetching](is_worth_prefetching) is too large to stay in the processor's cache.
#[inline(always)]
pub fn outgrows_cache(item: Item) -> bool {
    Buckets::read(item.payload()).outgrows_cache()
}

/// For one command's names in one collection. Only the first [`PREFETCH_MEMBERS`] count.
#[inline(always)]
pub fn prefetch_names<'a>(kind: Kind, view: View<'a>, names: impl ExactSizeIterator<Item = &'a [u8]>, intent: Intent) {
    if names.len() > 1 && view.header().form != 0 && Buckets::read(view.payload).outgrows_cache() {
        run(names.map(|name| (kind, view, Member::new(name))), intent);
    }
}

/// The items [are worth it](is_worth_prefetching). Only the first [`PREFETCH_MEMBERS`] count.
#[inline]
pub fn prefetch_members<'a>(sought: impl Iterator<Item = (Item<'a>, Member<'a>)>, intent: Intent) {
    run(sought.map(|(item, member)| (item.kind(), View::of(item), member)), intent);
}

#[inline(never)]
fn run<'a>(sought: impl Iterator<Item = (Kind, View<'a>, Member<'a>)>, intent: Intent) {
    let (mut searches, mut heads) =
        (ArrayVec::<Search, PREFETCH_MEMBERS>::new(), ArrayVec::<_, PREFETCH_MEMBERS>::new());
    for (kind, View { payload, blocks }, member) in sought.take(PREFETCH_MEMBERS) {
        let head = Buckets::read(payload).head_of(blocks, member.hash);
        prefetch(head.as_ptr());
        heads.push(head);
        searches.push(Search { kind, blocks, sought: member.fingerprint(), next: NO_BLOCK });
    }
    searches.iter_mut().zip(heads).for_each(|(search, head)| search.next = u32::from_le_bytes(*head));
    // The buckets of an index are short.
    load(&mut searches, |kind| kind != Kind::Set || intent == Intent::Write);
    for Search { kind, blocks, sought, next } in &mut searches {
        *next = if *kind == Kind::Set { NO_BLOCK } else { block_index::first_candidate(*blocks, *next, *sought) };
    }
    load(&mut searches, |kind| kind == Kind::Map || intent == Intent::Write);
}

/// Loads each search's next block: all of it, or else its tags and then the records that they point to.
#[inline]
fn load(searches: &mut ArrayVec<Search, PREFETCH_MEMBERS>, wants_all: impl Fn(Kind) -> bool) {
    searches.retain(|search| search.next != NO_BLOCK);
    searches.iter().for_each(|search| search.blocks.prefetch_handle(search.next));
    for &Search { kind, blocks, next, .. } in searches.iter() {
        if wants_all(kind) { blocks.prefetch(next) } else { blocks.prefetch_ends(next) }
    }
    for &Search { blocks, sought, next, .. } in searches.iter().filter(|search| !wants_all(search.kind)) {
        Tagged::in_block(blocks, next).search(sought.tag, |record| {
            let ends = record.bytes.as_ptr_range();
            [ends.start, ends.end].into_iter().for_each(prefetch);
            None::<()>
        });
    }
}
