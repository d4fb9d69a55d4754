//! Byte strings that are copied out of the store, so that other keys can be read or written meanwhile.

/// They lie end to end in one buffer.
#[derive(Default)]
pub struct ByteStrings {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl ByteStrings {
    /// With room for `count` strings, and for their bytes if they are few and short.
    pub fn with_capacity(count: usize) -> Self {
        Self { bytes: Vec::with_capacity(count.min(64) * 32), ends: Vec::with_capacity(count) }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.ends.len()
    }

    /// The sum of their lengths.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Adds a string made of what `write` appends.
    #[inline]
    pub fn push_with<R>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> R) -> R {
        let result = write(&mut self.bytes);
        self.ends.push(self.bytes.len());
        result
    }

    #[inline]
    pub fn get(&self, index: usize) -> &[u8] {
        &self.bytes[index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]]
    }

    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (0..self.count()).map(|index| self.get(index))
    }
}
