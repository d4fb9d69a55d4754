//! A loop's buffers. They serve its connections in turn, and a connection keeps one only while bytes wait in it.

/// Takes a 64 KiB value and its command line in one read.
pub const BUFFER_BYTES: usize = 72 << 10;
/// The most that a loop keeps in unused buffers of each kind, and the largest buffer that it keeps.
const KEPT_BYTES: usize = 4 << 20;
pub const LARGEST_KEPT_BYTES: usize = 5 << 18;
/// Unused buffers are freed at every so many calls of [`Buffers::release_unused`].
const TICKS_PER_RELEASE: u32 = 10;

/// Last in, first out, so that the buffer lent is the one still in the processor's cache.
#[derive(Default)]
pub struct BufferPool {
    buffers: Vec<Vec<u8>>,
    bytes: usize,
    /// The fewest buffers held since the last release. That many at the bottom have not been lent.
    low_water: usize,
}

impl BufferPool {
    /// Swaps `buffer` for one of at least `capacity` bytes with the same contents, and returns the old one.
    #[inline]
    pub fn exchange(&mut self, buffer: &mut Vec<u8>, capacity: usize) -> Vec<u8> {
        let mut lent = self.buffers.pop().unwrap_or_default();
        self.bytes -= lent.capacity();
        self.low_water = self.low_water.min(self.buffers.len());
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

    fn release_unused(&mut self) -> bool {
        let freed_bytes: usize = self.buffers.drain(..self.low_water).map(|buffer| buffer.capacity()).sum();
        self.bytes -= freed_bytes;
        self.low_water = self.buffers.len();
        freed_bytes > 0
    }
}

/// Input buffers beyond [`LARGEST_KEPT_BYTES`]. Touching a new one's pages takes twice as long as receiving into it.
#[derive(Default)]
struct HugeInputs {
    /// Each with whether it was put back since the last release.
    buffers: Vec<(Vec<u8>, bool)>,
    most_bytes: usize,
}

impl HugeInputs {
    fn bytes(&self) -> usize {
        self.buffers.iter().map(|(buffer, _)| buffer.capacity()).sum()
    }

    /// One that the request would mostly fill.
    fn take(&mut self, needed: usize) -> Option<Vec<u8>> {
        let suits = |(buffer, _): &(Vec<u8>, bool)| (needed..2 * needed).contains(&buffer.capacity());
        Some(self.buffers.remove(self.buffers.iter().rposition(suits)?).0)
    }

    fn has_room_for(&self, buffer: &Vec<u8>) -> bool {
        self.bytes() + buffer.capacity() <= self.most_bytes
    }

    fn put_back(&mut self, mut buffer: Vec<u8>) {
        buffer.clear();
        self.buffers.push((buffer, true));
    }

    fn release_unused(&mut self) {
        self.buffers.retain_mut(|(_, was_used)| std::mem::take(was_used));
    }
}

#[derive(Default)]
pub struct Buffers {
    inputs: BufferPool,
    /// For requests that outgrow an ordinary input buffer. They are kept apart, since a connection that read small
    /// requests into one would get more in a turn than the others.
    large_inputs: BufferPool,
    huge_inputs: HugeInputs,
    pub outputs: BufferPool,
    ticks: u32,
}

impl Buffers {
    /// Gives `input` this capacity. A pooled buffer may be larger, so none is lent if it has to be `exact`.
    #[inline]
    pub fn reserve_input(&mut self, input: &mut Vec<u8>, capacity: usize, exact: bool) {
        if capacity <= input.capacity() {
            return;
        }
        if capacity == BUFFER_BYTES {
            self.inputs.exchange(input, BUFFER_BYTES);
        } else if input.capacity() == BUFFER_BYTES && !exact {
            let old = self.large_inputs.exchange(input, capacity);
            self.inputs.put_back(old);
        } else {
            input.reserve_exact(capacity - input.len());
        }
    }

    /// Moves the start of a request of `needed` bytes to a buffer that takes all of it, if one is at hand.
    pub fn reuse_huge(&mut self, input: &mut Vec<u8>, needed: usize) {
        if input.capacity() <= LARGEST_KEPT_BYTES
            && let Some(mut huge) = self.huge_inputs.take(needed)
        {
            huge.extend_from_slice(input);
            self.put_back_input(std::mem::replace(input, huge));
        }
    }

    /// Sets how much may be kept in unused input buffers of the largest kind.
    pub fn keep_huge(&mut self, most_bytes: usize) {
        self.huge_inputs.most_bytes = most_bytes;
        if self.huge_inputs.bytes() > most_bytes {
            self.huge_inputs.buffers.clear();
        }
    }

    fn put_back_input(&mut self, input: Vec<u8>) {
        match input.capacity() {
            ..=BUFFER_BYTES => self.inputs.put_back(input),
            capacity if capacity <= LARGEST_KEPT_BYTES => self.large_inputs.put_back(input),
            _ => self.huge_inputs.put_back(input),
        }
    }

    /// Cuts `input` down to its contents.
    #[inline]
    pub fn trim_input(&mut self, input: &mut Vec<u8>) {
        if input.capacity() > LARGEST_KEPT_BYTES && !self.huge_inputs.has_room_for(input) {
            return input.shrink_to_fit();
        }
        let old = std::mem::replace(input, input.to_vec());
        self.put_back_input(old);
    }

    /// Call it ten times a second. Frees the buffers that have not been lent for a second or two, and returns
    /// whether there were any.
    pub fn release_unused(&mut self) -> bool {
        self.ticks = (self.ticks + 1) % TICKS_PER_RELEASE;
        if self.ticks == 0 {
            self.huge_inputs.release_unused();
        }
        self.ticks == 0
            && self.inputs.release_unused() | self.large_inputs.release_unused() | self.outputs.release_unused()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lends `lent` buffers of each pool at every tick of a second, and returns whether any was freed.
    fn pass_a_second(buffers: &mut Buffers, lent: usize) -> bool {
        (0..TICKS_PER_RELEASE).fold(false, |freed, _| {
            for pool in [&mut buffers.inputs, &mut buffers.large_inputs, &mut buffers.outputs] {
                let mut borrowed = vec![Vec::new(); lent];
                borrowed.iter_mut().for_each(|buffer| drop(pool.exchange(buffer, BUFFER_BYTES)));
                borrowed.into_iter().for_each(|buffer| pool.put_back(buffer));
            }
            buffers.release_unused() | freed
        })
    }

    #[test]
    fn only_buffers_that_were_not_lent_for_a_second_are_freed() {
        let mut buffers = Buffers::default();
        let seconds = [(3, false, 3), (3, false, 3), (1, true, 1), (1, false, 1), (0, true, 0), (0, false, 0)];
        for (second, (lent, frees, kept)) in seconds.into_iter().enumerate() {
            assert_eq!(pass_a_second(&mut buffers, lent), frees, "second {second}");
            for pool in [&buffers.inputs, &buffers.large_inputs, &buffers.outputs] {
                assert_eq!((pool.buffers.len(), pool.bytes), (kept, kept * BUFFER_BYTES), "second {second}");
            }
        }
    }
}
