//! A [`linear`](super::linear) hash table whose buckets are blocks of [`tagged`] records. It is the large form of a
//! set, and the index of a large sorted set.
//!
//! ```text
//! after the header: | buckets' root: u32 | bucket count: u32 | load: u32 |
//! ```
//!
//! A bucket has some two dozen records, so it costs each about a byte, and is loaded in one go. An empty bucket has no
//! block. One that outgrows its block, which takes very bad luck, links to another.

use std::iter;

use arrayvec::ArrayVec;
use fastrand::Rng;

use super::array::{self, Array};
use super::tagged::{self, Draft, Home, RECORD_OVERHEAD, RECORDS_MAX, Record, Tagged};
use super::{BLOCK_BYTES, Entry, HEADER_BYTES, Item, NO_BLOCK, WORD, set_word, word};

pub const STATE_BYTES: usize = 3 * WORD;

/// The most memory that a split takes beyond that of the records.
pub const SPLIT_MAX: usize = array::PUSH_MAX + BLOCK_BYTES / 8;

/// The average load of a bucket stays between these.
const SPLIT_LOAD: usize = 512;
const MERGE_LOAD: usize = 384;

/// A record's bytes, but no fewer than keep a bucket's tags few.
#[inline]
fn load_of(record: Record) -> usize {
    (record.bytes.len() + RECORD_OVERHEAD).max(16)
}

/// Gives a record's hash, or at least its low 24 bits.
pub type HashOf = fn(Record) -> u32;

/// Where a record lies. It is good until the table changes.
#[derive(Clone, Copy)]
pub struct Spot {
    bucket: usize,
    block: u32,
    index: usize,
}

impl Spot {
    #[inline]
    pub fn get(self, item: Item<'_>) -> Record<'_> {
        Home::Block(self.block).read(item).get(self.index)
    }

    #[inline]
    pub fn get_mut<'a>(self, entry: &'a mut Entry) -> &'a mut [u8] {
        Home::Block(self.block).get_mut(entry, self.index)
    }
}

/// The bucket that was last probed.
#[derive(Clone, Default)]
pub struct Recent<'a> {
    bucket: Option<usize>,
    head: Tagged<'a>,
    has_more: bool,
}

/// A copy of the state in the payload. A method that changes it writes it back.
#[derive(Clone, Copy)]
pub struct Buckets {
    pub heads: Array,
    load: usize,
}

impl Buckets {
    /// Makes an empty table. The payload has room for its state.
    pub fn create(entry: &mut Entry) -> Self {
        let buckets = Self { heads: Array::new(entry, NO_BLOCK), load: 0 };
        buckets.write(entry);
        buckets
    }

    #[inline(always)]
    pub fn read(item: Item) -> Self {
        let state = &item.payload()[HEADER_BYTES..][..STATE_BYTES];
        Self { heads: Array { root: word(state, 0), len: word(state, 1) as usize }, load: word(state, 2) as usize }
    }

    #[inline]
    fn write(self, entry: &mut Entry) {
        let state = &mut entry.payload_mut()[HEADER_BYTES..][..STATE_BYTES];
        for (index, value) in [self.heads.root, self.heads.len as u32, self.load as u32].into_iter().enumerate() {
            set_word(state, index, value);
        }
    }

    #[inline]
    pub fn prefetch(self, item: Item, hash: u32) {
        self.chain(item, self.heads.bucket_of(hash)).next();
    }

    /// The first record with this hash and tag that `accept` makes something of.
    #[inline(always)]
    pub fn search<'a, T>(
        self,
        item: Item<'a>,
        (hash, tag): (u32, u8),
        mut accept: impl FnMut(Record<'a>) -> Option<T>,
    ) -> Option<(Spot, T)> {
        let bucket = self.heads.bucket_of(hash);
        self.chain_with(item, bucket, |block| item.prefetch_block_ends(block)).find_map(|block| {
            let (index, found) = Home::Block(block).read(item).search(tag, &mut accept)?;
            Some((Spot { bucket, block, index }, found))
        })
    }

    /// Whether [`Self::search`] finds anything. It is quicker if `recent` is of the same bucket.
    #[inline(always)]
    pub fn probe<'a>(
        self,
        item: Item<'a>,
        recent: &mut Recent<'a>,
        (hash, tag): (u32, u8),
        accept: impl Fn(Record<'a>) -> Option<()> + Copy,
    ) -> bool {
        let bucket = self.heads.bucket_of(hash);
        if recent.bucket != Some(bucket) {
            let mut chain = self.chain(item, bucket).map(|block| Home::Block(block).read(item));
            *recent = Recent {
                bucket: Some(bucket),
                head: chain.next().unwrap_or_default(),
                has_more: chain.next().is_some(),
            };
        }
        recent.head.search(tag, accept).is_some() || recent.has_more && self.search(item, (hash, tag), accept).is_some()
    }

    #[inline]
    pub fn add(&mut self, entry: &mut Entry, hash: u32, record: Record, hash_of: HashOf) {
        self.append(entry, self.heads.bucket_of(hash), &[record]);
        self.load += load_of(record);
        if self.load > SPLIT_LOAD * self.heads.len {
            self.split(entry, hash_of);
        }
        self.write(entry);
    }

    /// Gives an empty table many records, with as many buckets as they need from the start and one write to each.
    pub fn fill<T>(&mut self, entry: &mut Entry, all: &mut [T], parts: impl Fn(&T) -> (u32, Record)) {
        self.load = all.iter().map(|one| load_of(parts(one).1)).sum();
        while self.load > SPLIT_LOAD * self.heads.len {
            self.heads.push(entry, NO_BLOCK);
        }
        let bucket_of = |one: &T| self.heads.bucket_of(parts(one).0);
        all.sort_unstable_by_key(bucket_of);
        for run in all.chunk_by(|one, next| bucket_of(one) == bucket_of(next)) {
            let longest = run.iter().map(|one| load_of(parts(one).1)).max().unwrap_or(1);
            for piece in run.chunks(((BLOCK_BYTES - 2 * WORD) / longest).min(RECORDS_MAX)) {
                let records: ArrayVec<_, RECORDS_MAX> = piece.iter().map(|one| parts(one).1).collect();
                self.append(entry, bucket_of(&run[0]), &records);
            }
        }
        self.write(entry);
    }

    #[inline]
    pub fn remove(&mut self, entry: &mut Entry, spot: Spot, hash_of: HashOf) {
        let (item, home) = (entry.item(), Home::Block(spot.block));
        item.prefetch_block(spot.block);
        self.load -= load_of(spot.get(item));
        if home.read(item).len() > 1 {
            home.remove(entry, spot.index..spot.index + 1);
        } else {
            let next = tagged::link(item, spot.block);
            match self.chain(item, spot.bucket).take_while(|&block| block != spot.block).last() {
                Some(before) => tagged::set_link(entry, before, next),
                None => self.heads.set(entry, spot.bucket, next),
            }
            entry.free_block(spot.block);
        }
        if self.load < MERGE_LOAD * (self.heads.len - 1) {
            let chain = self.heads.pop(entry);
            self.deal(entry, chain, hash_of);
        }
        self.write(entry);
    }

    /// Every block's records, in no useful order.
    pub fn blocks(self, item: Item<'_>) -> impl Iterator<Item = Tagged<'_>> {
        const AHEAD: u32 = 4;
        let chains = (0..self.heads.len).flat_map(move |bucket| {
            self.prefetch(item, bucket as u32 + AHEAD);
            self.chain(item, bucket)
        });
        chains.map(move |block| Home::Block(block).read(item))
    }

    /// Visits the bucket that `cursor` names, and gives the next cursor, or 0 after the last.
    pub fn scan<'a>(self, item: Item<'a>, cursor: u32, mut visit: impl FnMut(Tagged<'a>)) -> u32 {
        self.chain(item, self.heads.bucket_of(cursor)).for_each(|block| visit(Home::Block(block).read(item)));
        self.heads.cursor_after(cursor)
    }

    /// Picks one of the `len` records, which are at least one.
    ///
    /// It draws a bucket and a place in it until that holds a record, which takes two or three draws. So all records
    /// are equally likely, except those of a bucket that is four standard deviations fuller than is to be expected.
    pub fn pick(self, item: Item, len: usize, random: &mut Rng) -> Spot {
        const DRAWS: usize = 4;
        let expected = len.div_ceil(self.heads.round_len());
        let places = expected + 4 * expected.isqrt() + 4;
        loop {
            // The draws are made together, so that their cache misses overlap.
            let buckets: [usize; DRAWS] = std::array::from_fn(|_| random.usize(..self.heads.len));
            let heads = buckets.map(|bucket| self.heads.get(item, bucket));
            let blocks = heads.into_iter().filter(|&block| block != NO_BLOCK);
            blocks.clone().for_each(|block| item.prefetch_handle(block));
            blocks.for_each(|block| item.prefetch_block_ends(block));
            for bucket in buckets {
                let sizes = || self.chain_with(item, bucket, |_| {}).map(|id| (id, Home::Block(id).read(item).len()));
                let mut index = random.usize(..places.max(sizes().map(|(_, size)| size).sum()));
                for (block, size) in sizes() {
                    if index < size {
                        return Spot { bucket, block, index };
                    }
                    index -= size;
                }
            }
        }
    }

    /// A bucket's blocks, each on its way into the processor's cache.
    #[inline(always)]
    fn chain(self, item: Item<'_>, bucket: usize) -> impl Iterator<Item = u32> {
        self.chain_with(item, bucket, move |block| item.prefetch_block(block))
    }

    /// A block's link is not read before the next block is wanted.
    #[inline(always)]
    fn chain_with(self, item: Item<'_>, bucket: usize, on_block: impl Fn(u32)) -> impl Iterator<Item = u32> {
        let mut last = None;
        iter::from_fn(move || {
            let next = last.map_or_else(|| self.heads.get(item, bucket), |last| tagged::link(item, last));
            (next != NO_BLOCK).then(|| {
                on_block(next);
                *last.insert(next)
            })
        })
    }

    /// The records fit in one block.
    #[inline]
    fn append(self, entry: &mut Entry, bucket: usize, records: &[Record]) {
        let bytes = records.iter().map(|record| record.bytes.len() + RECORD_OVERHEAD).sum();
        let mut head = self.heads.get(entry.item(), bucket);
        if head == NO_BLOCK || !Home::Block(head).has_room(entry.item(), records.len(), bytes) {
            head = tagged::new_block(entry, head);
            self.heads.set(entry, bucket, head);
        }
        let end = Home::Block(head).read(entry.item()).len();
        Home::Block(head).insert(entry, end, records.iter().copied());
    }

    #[cold]
    fn split(&mut self, entry: &mut Entry, hash_of: HashOf) {
        let splitting = self.heads.next_to_split();
        let chain = self.heads.get(entry.item(), splitting);
        self.heads.set(entry, splitting, NO_BLOCK);
        self.heads.push(entry, NO_BLOCK);
        self.deal(entry, chain, hash_of);
    }

    /// Puts the records of a detached chain where they now belong, which is in the last bucket or in one other.
    fn deal(self, entry: &mut Entry, mut next: u32, hash_of: HashOf) {
        while next != NO_BLOCK {
            let (block, carried) = (next, Draft::copy_of(entry.item(), Home::Block(next)));
            next = tagged::link(entry.item(), block);
            entry.free_block(block);
            let mut hands = [(); 2].map(|()| (0, ArrayVec::<Record, RECORDS_MAX>::new()));
            for record in carried.records() {
                let bucket = self.heads.bucket_of(hash_of(record));
                let hand = &mut hands[usize::from(bucket == self.heads.len - 1)];
                hand.0 = bucket;
                hand.1.push(record);
            }
            for (bucket, records) in hands.iter().filter(|(_, records)| !records.is_empty()) {
                self.append(entry, *bucket, records);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::collection::tests::Fixture;
    use crate::store::{Options, Store};

    #[test]
    fn a_bucket_holds_any_number_of_records_with_one_hash() {
        // Every third record has a hash of its own, so that the long chain is split and merged along with the rest.
        let hash_of: HashOf = |record| Some(word(record.bytes, 0)).filter(|number| number % 3 == 0).unwrap_or(5);
        let store = Store::new(&Options::default());
        Fixture::new(&store).edit(BLOCK_BYTES, |entry| {
            entry.resize_payload(HEADER_BYTES + STATE_BYTES);
            let (mut buckets, mut random) = (Buckets::create(entry), Rng::with_seed(1));
            let mut all: Vec<_> = (0..3000_u32).map(|n| n.to_le_bytes().repeat(1 + n as usize % 20)).collect();
            buckets.fill(entry, &mut all[..1500], |bytes| {
                let record = Record { tag: bytes[0], bytes };
                (hash_of(record), record)
            });
            for record in all[1500..].iter().map(|bytes| Record { tag: bytes[0], bytes }) {
                buckets.add(entry, hash_of(record), record, hash_of);
            }
            assert!(buckets.chain(entry.item(), 5).count() > 10);
            while !all.is_empty() {
                assert_eq!(buckets.blocks(entry.item()).map(|block| block.len()).sum::<usize>(), all.len());
                let picked = buckets.pick(entry.item(), all.len(), &mut random).get(entry.item());
                assert!(all.iter().any(|bytes| bytes == picked.bytes));
                let bytes = &all.swap_remove(random.usize(..all.len()));
                let sought = (hash_of(Record { tag: 0, bytes }), bytes[0]);
                let (spot, ()) = buckets.search(entry.item(), sought, |it| (it.bytes == bytes).then_some(())).unwrap();
                let is_it = |it: Record| (it.bytes == bytes).then_some(());
                assert!(buckets.probe(entry.item(), &mut Recent::default(), sought, is_it));
                buckets.remove(entry, spot, hash_of);
            }
            assert_eq!((buckets.heads.len, buckets.load), (1, 0));
        });
    }
}
