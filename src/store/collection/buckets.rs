//! A [`linear`](super::linear) hash table whose buckets are blocks of [`tagged`] records. It is the large form of a
//! set, and holds the [index](super::block_index) of a large map or sorted set.
//!
//! ```text
//! after the header: | buckets' root: u32 | bucket count: u32 | load: u32 |
//! ```
//!
//! A bucket has some two dozen records, so it costs each about a byte, and is loaded in one go. An empty bucket has no
//! block. One that outgrows its block, which takes very bad luck, links to another.

use std::hint::select_unpredictable;
use std::iter;

use arrayvec::ArrayVec;
use fastrand::Rng;

use super::array::{self, Array};
use super::member::Fingerprint;
use super::tagged::{self, Container, InBlock, RECORD_OVERHEAD, RECORDS_MAX, Record, StackRecords, Tagged};
use super::{BLOCK_BYTES, Blocks, BlocksMut, HEADER_BYTES, NO_BLOCK, WORD, set_word, word};
use crate::sys::prefetch::prefetch;

pub const STATE_BYTES: usize = 3 * WORD;

/// The most memory that a split takes beyond that of the records.
pub const SPLIT_MAX: usize = array::PUSH_MAX + BLOCK_BYTES / 8;

/// The average load of a bucket stays between these.
const SPLIT_LOAD: usize = 512;
const MERGE_LOAD: usize = 384;

/// A table with fewer buckets than this fits in the processor's cache, and prefetching only repeats its searches.
const UNCACHED_BUCKETS_MIN: usize = 1024;

/// What a record of this length adds to the load. A short one counts for more than it takes, so that a bucket has few
/// tags to search.
#[inline]
fn load_of(length: usize) -> usize {
    (length + RECORD_OVERHEAD).max(16)
}

/// Gives a record's hash, or at least its low 24 bits.
pub type HashOf = fn(Record) -> u32;

/// Where a record lies. It is good until the table changes.
#[derive(Clone, Copy)]
pub struct BucketPosition {
    bucket: u32,
    block: u32,
    index: u32,
}

impl BucketPosition {
    #[inline(always)]
    fn new(bucket: usize, block: u32, index: usize) -> Self {
        Self { bucket: bucket as u32, block, index: index as u32 }
    }

    #[inline]
    pub fn get(self, blocks: Blocks<'_>) -> Record<'_> {
        Tagged::in_block(blocks, self.block).get(self.index as usize)
    }

    /// Writes over part of the record.
    #[inline]
    pub fn overwrite(self, blocks: &mut BlocksMut, offset: usize, bytes: &[u8]) {
        InBlock(blocks, self.block).overwrite(self.index as usize, offset, bytes);
    }
}

/// The bucket that was last probed.
#[derive(Default)]
pub struct LastBucket<'a> {
    bucket: Option<usize>,
    head: Tagged<'a>,
    has_more: bool,
}

/// A copy of the state in the payload. Whoever changes it writes it back.
#[derive(Clone, Copy)]
pub struct Buckets {
    heads: Array,
    load: usize,
}

impl Buckets {
    pub fn create(blocks: &mut BlocksMut) -> Self {
        Self { heads: Array::new(blocks, NO_BLOCK), load: 0 }
    }

    #[inline(always)]
    pub fn read(payload: &[u8]) -> Self {
        let state = &payload[HEADER_BYTES..][..STATE_BYTES];
        Self { heads: Array { root: word(state, 0), len: word(state, 1) as usize }, load: word(state, 2) as usize }
    }

    #[inline(always)]
    pub fn write(self, payload: &mut [u8]) {
        let state = &mut payload[HEADER_BYTES..][..STATE_BYTES];
        for (index, value) in [self.heads.root, self.heads.len as u32, self.load as u32].into_iter().enumerate() {
            set_word(state, index, value);
        }
    }

    #[inline]
    pub fn outgrows_cache(self) -> bool {
        self.heads.len >= UNCACHED_BUCKETS_MIN
    }

    /// Where the number of the first block of a hash's bucket is. Finding that does not read it.
    #[inline]
    pub fn head_of(self, blocks: Blocks<'_>, hash: u32) -> &[u8; WORD] {
        self.heads.place_of(blocks, self.heads.bucket_of(hash))
    }

    /// Starts loading the buckets of the first few hashes, if the table is large. It goes in steps, so that the misses
    /// overlap.
    #[inline]
    pub fn prefetch(self, blocks: Blocks, hashes: impl Iterator<Item = u32>) {
        const MOST: usize = 48;
        if self.outgrows_cache() {
            let mut heads = ArrayVec::<_, MOST>::new();
            for head in hashes.take(MOST).map(|hash| self.head_of(blocks, hash)) {
                prefetch(head.as_ptr());
                heads.push(head);
            }
            let firsts = || heads.iter().map(|head| u32::from_le_bytes(**head)).filter(|&block| block != NO_BLOCK);
            firsts().for_each(|block| blocks.prefetch_handle(block));
            firsts().for_each(|block| blocks.prefetch(block));
        }
    }

    /// The first record with this fingerprint that `accept` makes something of.
    #[inline(always)]
    pub fn search<'a, T>(
        self,
        blocks: Blocks<'a>,
        sought: Fingerprint,
        mut accept: impl FnMut(Record<'a>) -> Option<T>,
    ) -> Option<(BucketPosition, T)> {
        let bucket = self.heads.bucket_of(sought.hash);
        let mut block = self.heads.get(blocks, bucket);
        while block != NO_BLOCK {
            if self.outgrows_cache() {
                blocks.prefetch_ends(block);
            }
            let (records, next) = tagged::read_block(blocks, block);
            if let Some((index, found)) = records.search(sought.tag, &mut accept) {
                return Some((BucketPosition::new(bucket, block, index), found));
            }
            block = next;
        }
        None
    }

    /// Whether [`Self::search`] finds anything. It is quicker if `recent` is of the same bucket.
    #[inline(always)]
    pub fn probe<'a>(
        self,
        blocks: Blocks<'a>,
        recent: &mut LastBucket<'a>,
        sought: Fingerprint,
        accept: impl Fn(Record<'a>) -> Option<()> + Copy,
    ) -> bool {
        let bucket = self.heads.bucket_of(sought.hash);
        if recent.bucket != Some(bucket) {
            self.prefetch_bucket(blocks, bucket);
            let mut chain = self.chain(blocks, bucket).map(|(_, records)| records);
            *recent = LastBucket {
                bucket: Some(bucket),
                head: chain.next().unwrap_or_default(),
                has_more: chain.next().is_some(),
            };
        }
        recent.head.search(sought.tag, accept).is_some()
            || recent.has_more && self.search(blocks, sought, accept).is_some()
    }

    #[inline]
    pub fn add(&mut self, blocks: &mut BlocksMut, hash: u32, record: Record, hash_of: HashOf) {
        self.append(blocks, self.heads.bucket_of(hash), iter::once(record));
        self.load += load_of(record.bytes.len());
        if self.load > SPLIT_LOAD * self.heads.len {
            self.split(blocks, hash_of);
        }
    }

    /// Gives an empty table many records, with as many buckets as they need from the start and one write to each.
    pub fn fill<T>(&mut self, blocks: &mut BlocksMut, all: &[T], parts: impl Fn(&T) -> (u32, Record)) {
        self.load = all.iter().map(|one| load_of(parts(one).1.bytes.len())).sum();
        while self.load > SPLIT_LOAD * self.heads.len {
            self.heads.push(blocks, NO_BLOCK);
        }
        // Each bucket's records are chained through their places in `all`, which takes no sorting.
        let (mut latest, mut earlier) = (vec![None; self.heads.len], Vec::with_capacity(all.len()));
        for (one, place) in all.iter().zip(0_u32..) {
            earlier.push(latest[self.heads.bucket_of(parts(one).0)].replace(place));
        }
        let mut records = Vec::new();
        for (bucket, &last) in latest.iter().enumerate() {
            records.clear();
            let places = iter::successors(last, |&place| earlier[place as usize]);
            records.extend(places.map(|place| parts(&all[place as usize]).1));
            let longest = records.iter().map(|record| load_of(record.bytes.len())).max().unwrap_or(1);
            for piece in records.chunks(((BLOCK_BYTES - 2 * WORD) / longest).min(RECORDS_MAX)) {
                self.append(blocks, bucket, piece.iter().copied());
            }
        }
    }

    #[inline]
    pub fn remove(&mut self, blocks: &mut BlocksMut, position: BucketPosition) {
        let (bucket, index) = (position.bucket as usize, position.index as usize);
        let (records, next) = tagged::read_block(blocks.view(), position.block);
        self.load -= load_of(records.length_of(index));
        if records.len() > 1 {
            InBlock(blocks, position.block).remove(index..index + 1);
        } else {
            match self
                .chain(blocks.view(), bucket)
                .map(|(block, _)| block)
                .take_while(|&it| it != position.block)
                .last()
            {
                Some(before) => tagged::set_link(blocks, before, next),
                None => self.heads.set(blocks, bucket, next),
            }
            blocks.free(position.block);
        }
        if self.is_sparse() {
            self.merge(blocks);
        }
    }

    /// Removes the records that `keep` refuses, in one pass over the table.
    pub fn retain(&mut self, blocks: &mut BlocksMut, keep: impl Fn(Record) -> bool) {
        for bucket in 0..self.heads.len {
            self.prefetch_bucket(blocks.view(), (bucket + 1).min(self.heads.len - 1));
            let (chain, mut lost) = (self.detach(blocks, bucket), 0);
            self.redistribute(blocks, chain, |record| {
                let is_kept = keep(record);
                lost += if is_kept { 0 } else { load_of(record.bytes.len()) };
                is_kept.then_some(bucket)
            });
            self.load -= lost;
        }
        while self.is_sparse() {
            self.merge(blocks);
        }
    }

    /// Every block's records, in no useful order.
    pub fn all(self, blocks: Blocks<'_>) -> impl Iterator<Item = Tagged<'_>> {
        const AHEAD: usize = 4;
        (0..self.heads.len).flat_map(move |bucket| {
            self.prefetch_bucket(blocks, (bucket + AHEAD).min(self.heads.len - 1));
            self.chain(blocks, bucket).map(|(_, records)| records)
        })
    }

    /// Visits the bucket that `cursor` names, and gives the next cursor, or 0 after the last.
    pub fn scan<'a>(self, blocks: Blocks<'a>, cursor: u32, mut visit: impl FnMut(Tagged<'a>)) -> u32 {
        let (bucket, next) = (self.heads.bucket_of(cursor), self.heads.cursor_after(cursor));
        self.prefetch_bucket(blocks, bucket);
        self.prefetch_bucket(blocks, self.heads.bucket_of(next));
        self.chain(blocks, bucket).for_each(|(_, records)| visit(records));
        next
    }

    /// Picks one of the `len` records, which are at least one.
    ///
    /// It draws a bucket and a place in it until that holds a record, which takes two or three draws. So all records
    /// are equally likely, except those of a bucket that is four standard deviations fuller than is to be expected.
    pub fn pick(self, blocks: Blocks, len: usize, random: &mut Rng) -> BucketPosition {
        const DRAWS: usize = 4;
        let expected = len.div_ceil(self.heads.round_len());
        let places = expected + 4 * expected.isqrt() + 4;
        loop {
            // The draws are made together, so that their cache misses overlap.
            let buckets: [usize; DRAWS] = std::array::from_fn(|_| random.usize(..self.heads.len));
            if self.outgrows_cache() {
                let heads = buckets.map(|bucket| self.heads.get(blocks, bucket));
                let firsts = heads.into_iter().filter(|&block| block != NO_BLOCK);
                firsts.clone().for_each(|block| blocks.prefetch_handle(block));
                firsts.for_each(|block| blocks.prefetch_ends(block));
            }
            for bucket in buckets {
                let chain = self.chain(blocks, bucket);
                let mut index = random.usize(..places.max(chain.clone().map(|(_, records)| records.len()).sum()));
                for (block, records) in chain {
                    if index < records.len() {
                        return BucketPosition::new(bucket, block, index);
                    }
                    index -= records.len();
                }
            }
        }
    }

    #[inline]
    fn prefetch_bucket(self, blocks: Blocks, bucket: usize) {
        let head = self.heads.get(blocks, bucket);
        if head != NO_BLOCK {
            blocks.prefetch(head);
        }
    }

    /// A bucket's blocks, and their records.
    #[inline(always)]
    fn chain(self, blocks: Blocks<'_>, bucket: usize) -> impl Iterator<Item = (u32, Tagged<'_>)> + Clone {
        let mut next = self.heads.get(blocks, bucket);
        iter::from_fn(move || {
            let block = Some(next).filter(|&block| block != NO_BLOCK)?;
            let records;
            (records, next) = tagged::read_block(blocks, block);
            Some((block, records))
        })
    }

    /// The records fit in one block.
    #[inline]
    fn append<'r>(self, blocks: &mut BlocksMut, bucket: usize, records: impl Iterator<Item = Record<'r>> + Clone) {
        let head = self.heads.get(blocks.view(), bucket);
        if head == NO_BLOCK || !InBlock(blocks, head).try_append(records.clone()) {
            let head = tagged::new_block(blocks, head, records);
            self.heads.set(blocks, bucket, head);
        }
    }

    /// Empties a bucket, and gives its chain of blocks.
    fn detach(self, blocks: &mut BlocksMut, bucket: usize) -> u32 {
        let chain = self.heads.get(blocks.view(), bucket);
        self.heads.set(blocks, bucket, NO_BLOCK);
        chain
    }

    #[inline(never)]
    fn split(&mut self, blocks: &mut BlocksMut, hash_of: HashOf) {
        let chain = self.detach(blocks, self.heads.next_to_split());
        self.heads.push(blocks, NO_BLOCK);
        self.redistribute(blocks, chain, |record| Some(self.heads.bucket_of(hash_of(record))));
        // The next split is a few dozen records away.
        self.prefetch_bucket(blocks.view(), self.heads.next_to_split());
    }

    #[inline]
    fn is_sparse(self) -> bool {
        self.load < MERGE_LOAD * (self.heads.len - 1)
    }

    #[inline(never)]
    fn merge(&mut self, blocks: &mut BlocksMut) {
        let chain = self.heads.pop(blocks);
        self.redistribute(blocks, chain, |_| Some(self.heads.next_to_split()));
    }

    /// Puts each record of a detached chain in the bucket that `bucket_of` gives, which is the last or one other.
    fn redistribute(self, blocks: &mut BlocksMut, mut next: u32, mut bucket_of: impl FnMut(Record) -> Option<usize>) {
        while next != NO_BLOCK {
            let (records, link) = tagged::read_block(blocks.view(), next);
            let carried = StackRecords::copy_of(records);
            blocks.free(std::mem::replace(&mut next, link));
            let (last, mut other) = (self.heads.len - 1, 0);
            let (mut for_last, mut for_other) = (ArrayVec::<_, RECORDS_MAX>::new(), ArrayVec::<_, RECORDS_MAX>::new());
            for record in carried.records().iter() {
                if let Some(bucket) = bucket_of(record) {
                    other = select_unpredictable(bucket == last, other, bucket);
                    select_unpredictable(bucket == last, &mut for_last, &mut for_other).push(record);
                }
            }
            for (bucket, records) in [(other, &for_other), (last, &for_last)] {
                if !records.is_empty() {
                    self.append(blocks, bucket, records.iter().copied());
                }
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
        Fixture::new(&store).edit_blocks(BLOCK_BYTES, |blocks| {
            let (mut buckets, mut random) = (Buckets::create(blocks), Rng::with_seed(1));
            let mut all: Vec<_> = (0..3000_u32).map(|n| n.to_le_bytes().repeat(1 + n as usize % 20)).collect();
            buckets.fill(blocks, &all[..1500], |bytes| {
                let record = Record { tag: bytes[0], bytes };
                (hash_of(record), record)
            });
            for record in all[1500..].iter().map(|bytes| Record { tag: bytes[0], bytes }) {
                buckets.add(blocks, hash_of(record), record, hash_of);
            }
            assert!(buckets.chain(blocks.view(), 5).count() > 10);
            all.retain(|bytes| bytes[0] % 4 > 0);
            buckets.retain(blocks, |record| record.tag % 4 > 0);
            while !all.is_empty() {
                assert_eq!(buckets.all(blocks.view()).map(|block| block.len()).sum::<usize>(), all.len());
                let picked = buckets.pick(blocks.view(), all.len(), &mut random).get(blocks.view());
                assert!(all.iter().any(|bytes| bytes == picked.bytes));
                let bytes = &all.swap_remove(random.usize(..all.len()));
                let sought = Fingerprint { hash: hash_of(Record { tag: 0, bytes }), tag: bytes[0] };
                let (position, ()) =
                    buckets.search(blocks.view(), sought, |it| (it.bytes == bytes).then_some(())).unwrap();
                let is_it = |it: Record| (it.bytes == bytes).then_some(());
                assert!(buckets.probe(blocks.view(), &mut LastBucket::default(), sought, is_it));
                buckets.remove(blocks, position);
            }
            assert_eq!((buckets.heads.len, buckets.load), (1, 0));
        });
    }
}
