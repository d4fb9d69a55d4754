//! Appends to a buffer with no call.
//!
//! The compiler leaves `Vec::extend_from_slice` out of line in the request path's deep branches, where even `"\r\n"`
//! then takes two calls. That cost 7% of a core in pipelines of 64.

use std::mem::MaybeUninit;

use super::prefetch::{Intent, Span};

/// A whole block, or a sixth of a page.
const COLD_STEP_BYTES: usize = 4224;

pub trait Append {
    /// Appends each of the parts in turn.
    fn append_all<const N: usize>(&mut self, parts: [&[u8]; N]);
}

impl Append for Vec<u8> {
    #[inline(always)]
    fn append_all<const N: usize>(&mut self, parts: [&[u8]; N]) {
        const { assert!(N <= 4) };
        // A loop would not be unrolled, and the parts' known lengths would be lost.
        let part = |at: usize| if at < N { parts[at] } else { &[] };
        let (a, b, c, d) = (part(0), part(1), part(2), part(3));
        let (start, len) = (self.len(), a.len() + b.len() + c.len() + d.len());
        if self.capacity() - start < len {
            grow(self, len);
        }
        let rest = copy(copy(copy(copy(self.spare_capacity_mut(), a), b), c), d).len();
        // SAFETY: each `copy` has filled the start of what it was given and returned the remainder, so all the spare
        // bytes before the last remainder are written.
        unsafe { self.set_len(self.capacity() - rest) };
    }
}

/// Appends pieces that are most likely not in the processor's cache, loading each few kilobytes while those before
/// them are copied.
pub fn append_cold<'a>(buffer: &mut Vec<u8>, pieces: impl Iterator<Item = &'a [u8]>) {
    let mut parts = pieces.flat_map(|piece| piece.chunks(COLD_STEP_BYTES)).peekable();
    while let Some(part) = parts.next() {
        if let Some(next) = parts.peek() {
            Span { address: next.as_ptr().addr(), len: next.len() }.prefetch(Intent::Read);
        }
        buffer.extend_from_slice(part);
    }
}

#[cold]
#[inline(never)]
fn grow(buffer: &mut Vec<u8>, more: usize) {
    buffer.reserve(more);
}

/// Fills the start of `to`, and returns the rest.
#[inline(always)]
fn copy<'t>(to: &'t mut [MaybeUninit<u8>], from: &[u8]) -> &'t mut [MaybeUninit<u8>] {
    let (to, rest) = to.split_at_mut(from.len());
    match from.len() {
        16..=32 => copy_ends::<16>(to, from),
        33..=64 => copy_ends::<32>(to, from),
        8..16 => copy_ends::<8>(to, from),
        _ => copy_exactly(to, from),
    }
    rest
}

/// For `N` to `2 * N` bytes.
#[inline(always)]
fn copy_ends<const N: usize>(to: &mut [MaybeUninit<u8>], from: &[u8]) {
    let last = from.len() - N;
    copy_exactly(&mut to[..N], &from[..N]);
    copy_exactly(&mut to[last..][..N], &from[last..][..N]);
}

#[inline(always)]
fn copy_exactly(to: &mut [MaybeUninit<u8>], from: &[u8]) {
    assert!(to.len() == from.len());
    // SAFETY: the slices have one length, and a mutable one overlaps no other.
    unsafe { std::ptr::copy_nonoverlapping(from.as_ptr(), to.as_mut_ptr().cast(), from.len()) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_of_every_length_are_appended_whole() {
        let bytes: Vec<u8> = (0..=150).collect();
        for len in 0..bytes.len() {
            let (mut buffer, parts) = (b"start".to_vec(), [&bytes[..len], b"\r\n", &bytes[len..]]);
            buffer.append_all(parts);
            assert_eq!(buffer, [b"start", &parts.concat()[..]].concat(), "{len} bytes");
        }
    }
}
