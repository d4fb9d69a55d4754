//! An index from a name's hash to the block that holds the name: a large map's pair, or a large sorted set's leaf.
//!
//! ```text
//! a record of its buckets: | hash: u24 | block: u32 |
//! ```
//!
//! It has enough of each hash to split and merge its buckets, and to rule out most other names, without reading a block.
//! Two records with one fingerprint and one block are alike, so either serves for either name.

use fastrand::Rng;
use smallvec::SmallVec;

use super::buckets::{BucketPosition, Buckets};
use super::member::Fingerprint;
use super::tagged::{Record, Tagged};
use super::{Blocks, BlocksMut, NO_BLOCK, WORD, word};

const HASH_BYTES: usize = 3;
pub const RECORD_BYTES: usize = HASH_BYTES + WORD;

#[inline]
fn encode(hash: u32, block: u32) -> [u8; RECORD_BYTES] {
    let ([a, b, c, _], [d, e, f, g]) = (hash.to_le_bytes(), block.to_le_bytes());
    [a, b, c, d, e, f, g]
}

/// The part of a hash that the index keeps.
#[inline]
pub fn shorten(hash: u32) -> u32 {
    hash % (1 << (8 * HASH_BYTES))
}

#[inline]
fn hash_in(record: Record) -> u32 {
    shorten(word(record.bytes, 0))
}

#[inline]
fn block_in(record: Record) -> u32 {
    word(&record.bytes[HASH_BYTES..], 0)
}

/// The likeliest block for a name among those that the block `bucket` lists, or [`NO_BLOCK`].
#[inline]
pub fn first_candidate(blocks: Blocks, bucket: u32, name: Fingerprint) -> u32 {
    let is_it = |record| (hash_in(record) == shorten(name.hash)).then(|| block_in(record));
    Tagged::in_block(blocks, bucket).search(name.tag, is_it).map_or(NO_BLOCK, |(_, block)| block)
}

/// A copy of the state in the payload. Whoever changes it writes it back.
#[derive(Clone, Copy)]
pub struct BlockIndex(Buckets);

impl BlockIndex {
    pub fn create(blocks: &mut BlocksMut) -> Self {
        Self(Buckets::create(blocks))
    }

    #[inline(always)]
    pub fn read(payload: &[u8]) -> Self {
        Self(Buckets::read(payload))
    }

    #[inline(always)]
    pub fn write(self, payload: &mut [u8]) {
        self.0.write(payload);
    }

    /// The first block that may hold the name and that `accept` makes something of, and where its record lies.
    #[inline(always)]
    pub fn search<T>(
        self,
        blocks: Blocks,
        name: Fingerprint,
        mut accept: impl FnMut(u32) -> Option<T>,
    ) -> Option<(BucketPosition, T)> {
        let is_it = |record| if hash_in(record) == shorten(name.hash) { accept(block_in(record)) } else { None };
        self.0.search(blocks, name, is_it)
    }

    /// Where the record lies of a name that `block` holds.
    #[inline]
    pub fn locate(self, blocks: Blocks, name: Fingerprint, block: u32) -> BucketPosition {
        self.search(blocks, name, |found| (found == block).then_some(())).expect("every name is in the index").0
    }

    /// Visits the bucket that `cursor` names, and gives the next cursor, or 0 after the last. The hashes that it shows
    /// are [shortened](shorten).
    pub fn scan(self, blocks: Blocks, cursor: u32, mut visit: impl FnMut(Fingerprint, u32)) -> u32 {
        self.0.scan(blocks, cursor, |records| {
            if self.0.outgrows_cache() {
                records.iter().for_each(|record| blocks.prefetch_handle(block_in(record)));
                records.iter().for_each(|record| blocks.prefetch_ends(block_in(record)));
            }
            for record in records.iter() {
                visit(Fingerprint { hash: hash_in(record), tag: record.tag }, block_in(record));
            }
        })
    }

    /// As [`Self::scan`], for blocks of one name each, but it stops within a bucket once their sizes come to `most_bytes`.
    ///
    /// A scan goes through the hashes in the order of their reversed bits, so any hash can serve as a cursor.
    pub fn scan_up_to(
        self,
        blocks: Blocks,
        (cursor, most_bytes): (u32, usize),
        size_of: impl Fn(u32) -> usize,
        mut visit: impl FnMut(u32),
    ) -> u32 {
        let (mut due, start) = (SmallVec::<[(u32, u32); 64]>::new(), cursor.reverse_bits());
        let next = self.scan(blocks, cursor, |name, block| due.push((name.hash.reverse_bits(), block)));
        due.retain(|&mut (order, _)| order >= start);
        if due.iter().map(|&(_, block)| size_of(block)).sum::<usize>() <= most_bytes {
            due.iter().for_each(|&(_, block)| visit(block));
            return next;
        }
        due.sort_unstable();
        let mut bytes = 0;
        for same_hash in due.chunk_by(|one, other| one.0 == other.0) {
            if bytes > most_bytes {
                return same_hash[0].0.reverse_bits();
            }
            for &(_, block) in same_hash {
                bytes += size_of(block);
                visit(block);
            }
        }
        next
    }

    /// Summarises the hashes of the `len` names, in one pass over the index.
    pub fn filter(self, blocks: Blocks, len: usize) -> HashFilter {
        let bits = (16 * len).next_power_of_two().clamp(64, 1 << (8 * HASH_BYTES));
        let mut filter = HashFilter(vec![0; bits / 64]);
        for records in self.0.all(blocks) {
            for hash in records.iter().map(hash_in) {
                let at = filter.word_of(hash);
                filter.0[at] |= 1 << (hash % 64);
            }
        }
        filter
    }

    /// The block of any of the `len` names.
    pub fn pick(self, blocks: Blocks, len: usize, random: &mut Rng) -> u32 {
        block_in(self.0.pick(blocks, len, random).get(blocks))
    }

    /// Starts loading the buckets of a few names that are about to be moved or removed, if the index is large.
    #[inline]
    pub fn prefetch(self, blocks: Blocks, hashes: impl Iterator<Item = u32>) {
        self.0.prefetch(blocks, hashes);
    }

    #[inline]
    pub fn outgrows_cache(self) -> bool {
        self.0.outgrows_cache()
    }

    #[inline]
    pub fn add(&mut self, blocks: &mut BlocksMut, name: Fingerprint, block: u32) {
        self.0.add(blocks, name.hash, Record { tag: name.tag, bytes: &encode(name.hash, block) }, hash_in);
    }

    /// Gives an empty index many names and their blocks.
    pub fn fill(&mut self, blocks: &mut BlocksMut, all: &[NewRecord]) {
        self.0.fill(blocks, all, |NewRecord { tag, bytes }| (shorten(word(bytes, 0)), Record { tag: *tag, bytes }));
    }

    #[inline]
    pub fn remove(&mut self, blocks: &mut BlocksMut, position: BucketPosition) {
        self.0.remove(blocks, position);
    }

    /// Removes all the names of the blocks that `is_gone` picks, in one pass over the index.
    pub fn remove_blocks(&mut self, blocks: &mut BlocksMut, is_gone: impl Fn(u32) -> bool) {
        self.0.retain(blocks, |record| !is_gone(block_in(record)));
    }

    /// Records that a name has moved from one block to another.
    #[inline]
    pub fn repoint(self, blocks: &mut BlocksMut, name: Fingerprint, from: u32, to: u32) {
        self.locate(blocks.view(), name, from).overwrite(blocks, HASH_BYTES, &to.to_le_bytes());
    }
}

/// A bit for each hash in an index. It rules out most other names in far less time than a search takes.
pub struct HashFilter(Vec<u64>);

impl HashFilter {
    #[inline(always)]
    pub fn may_contain(&self, hash: u32) -> bool {
        self.0[self.word_of(hash)] >> (hash % 64) & 1 != 0
    }

    #[inline(always)]
    fn word_of(&self, hash: u32) -> usize {
        (hash as usize / 64) & (self.0.len() - 1)
    }
}

/// A name and its block, for [`BlockIndex::fill`].
pub struct NewRecord {
    tag: u8,
    bytes: [u8; RECORD_BYTES],
}

impl NewRecord {
    pub fn new(name: Fingerprint, block: u32) -> Self {
        Self { tag: name.tag, bytes: encode(name.hash, block) }
    }
}
