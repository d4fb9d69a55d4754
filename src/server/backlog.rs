//! The unsent part of replies that share long strings with the store.

use std::collections::VecDeque;

use crate::replies::Insertion;
use crate::sys::append::append_cold;

pub struct Backlog {
    bytes: Vec<u8>,
    /// An excerpt is dropped as soon as it is sent, so that its memory can be.
    insertions: VecDeque<Insertion>,
    /// How much of `bytes` is sent, and how much of the first excerpt.
    sent: usize,
    sent_of_excerpt: usize,
    len: usize,
}

impl Backlog {
    pub fn new(bytes: Vec<u8>, insertions: Vec<Insertion>) -> Self {
        let len = bytes.len() + insertions.iter().map(|(_, excerpt)| excerpt.len()).sum::<usize>();
        Self { bytes, insertions: insertions.into(), sent: 0, sent_of_excerpt: 0, len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity() + self.insertions.capacity() * size_of::<Insertion>()
    }

    /// Its share of the store's memory that replies share.
    pub fn pinned_bytes(&self) -> usize {
        self.insertions.iter().map(|(_, excerpt)| excerpt.pinned_bytes()).sum()
    }

    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let (mut from, mut skipped) = (self.sent, self.sent_of_excerpt);
        let last = self.insertions.back().map_or(from, |&(at, _)| at);
        let pairs = self.insertions.iter().flat_map(move |(at, excerpt)| {
            [&self.bytes[std::mem::replace(&mut from, *at)..*at], &excerpt[std::mem::take(&mut skipped)..]]
        });
        pairs.chain([&self.bytes[last..]])
    }

    /// Appends up to `most` of its first bytes.
    pub fn copy_to<'b>(&'b self, buffer: &mut Vec<u8>, mut most: usize) {
        let cut = |piece: &'b [u8]| {
            let len = Some(most).filter(|&most| most > 0)?.min(piece.len());
            most -= len;
            Some(&piece[..len])
        };
        append_cold(buffer, self.pieces().map_while(cut));
    }

    pub fn mark_sent(&mut self, mut count: usize) {
        self.len -= count;
        while let Some((at, excerpt)) = self.insertions.front() {
            let before = count.min(at - self.sent);
            let within = (count - before).min(excerpt.len() - self.sent_of_excerpt);
            (self.sent, self.sent_of_excerpt) = (self.sent + before, self.sent_of_excerpt + within);
            count -= before + within;
            if self.sent_of_excerpt < excerpt.len() {
                return;
            }
            self.sent_of_excerpt = 0;
            self.insertions.pop_front();
        }
        self.sent += count;
    }
}
