//! A loop's buffers. They serve its connections in turn, and a connection keeps one only while bytes wait in it.

/// Takes a 64 KiB value and its command line in one read.
pub const BUFFER_BYTES: usize = 72 << 10;
/// The most that a loop keeps in unused buffers of each kind, and the largest buffer that it keeps.
const KEPT_BYTES: usize = 4 << 20;
pub const LARGEST_KEPT_BYTES: usize = 5 << 18;

/// Last in, first out, so that the buffer lent is the one still in the processor's cache.
#[derive(Default)]
pub struct Shelf {
    buffers: Vec<Vec<u8>>,
    bytes: usize,
}

impl Shelf {
    /// Swaps `buffer` for one of at least `capacity` bytes with the same contents, and returns the old one.
    #[inline]
    pub fn exchange(&mut self, buffer: &mut Vec<u8>, capacity: usize) -> Vec<u8> {
        let mut lent = self.buffers.pop().unwrap_or_default();
        self.bytes -= lent.capacity();
        lent.reserve_exact(capacity);
        lent.extend_from_slice(buffer);
        std::mem::replace(buffer, lent)
    }

    #[inline]
    pub fn put_back(&mut self, mut buffer: Vec<u8>) {
        if (BUFFER_BYTES..=LARGEST_KEPT_BYTES).contains(&buffer.capacity())
            && self.bytes + buffer.capacity() <= KEPT_BYTES
        {
            buffer.clear();
            self.bytes += buffer.capacity();
            self.buffers.push(buffer);
        }
    }
}

#[derive(Default)]
pub struct Buffers {
    inputs: Shelf,
    /// For requests that outgrow an ordinary input buffer. Reading small ones into these would be unfair.
    large_inputs: Shelf,
    pub outputs: Shelf,
}

impl Buffers {
    /// Makes room to read `least_read` bytes or more into `input`, for a request that will be at least `needed` bytes long.
    /// The buffer only doubles as bytes come, so an announced length reserves nothing.
    #[inline]
    pub fn make_room(&mut self, input: &mut Vec<u8>, needed: usize, least_read: usize) {
        let len = input.len();
        if len < BUFFER_BYTES && input.capacity() < BUFFER_BYTES {
            self.inputs.exchange(input, BUFFER_BYTES);
        }
        if input.capacity() - len < least_read {
            let capacity = if needed > len + len / 4 { (2 * len).min(needed + 1024) } else { len + len / 4 + 1024 };
            let capacity = capacity.max(len + least_read);
            if input.capacity() == BUFFER_BYTES {
                let old = self.large_inputs.exchange(input, capacity);
                self.inputs.put_back(old);
            } else {
                input.reserve_exact(capacity - len);
            }
        }
    }

    #[inline]
    pub fn put_back_input(&mut self, input: Vec<u8>) {
        if input.capacity() > BUFFER_BYTES { &mut self.large_inputs } else { &mut self.inputs }.put_back(input);
    }
}
