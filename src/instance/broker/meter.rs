//! Counts memory that passes between loops, and so belongs to no connection's account.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
#[repr(align(128))]
struct Count(AtomicUsize);

#[derive(Clone, Default)]
pub struct Meter(Arc<Count>);

impl Meter {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0.0.load(Relaxed)
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        let mut charge = Charge { meter: self.clone(), bytes: 0 };
        charge.set(bytes);
        charge
    }
}

/// Bytes that count until it is dropped.
pub struct Charge {
    meter: Meter,
    bytes: usize,
}

impl Charge {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            self.meter.0.0.fetch_add(bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes)), Relaxed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
