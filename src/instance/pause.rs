//! Whether clients are paused, and until when.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Which requests a pause holds back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PauseMode {
    Writes,
    All,
}

/// The end in milliseconds, and below it a bit for [`PauseMode::All`]; 0 while there is no pause.
/// Each turn of a connection reads it, so nothing that is often written shares its cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct Pause(AtomicU64);

fn unpack(word: u64, now_ms: u64) -> Option<(PauseMode, u64)> {
    (word >> 1 > now_ms).then_some((if word & 1 == 0 { PauseMode::Writes } else { PauseMode::All }, word >> 1))
}

impl Pause {
    /// It stays true after the end, until [`Self::at`] is asked.
    #[inline(always)]
    pub fn may_be_on(&self) -> bool {
        self.0.load(Acquire) != 0
    }

    /// What is held, and until when.
    pub fn at(&self, now_ms: u64) -> Option<(PauseMode, u64)> {
        let cleared = self.0.fetch_update(Release, Acquire, |word| (word != 0 && word >> 1 <= now_ms).then_some(0));
        unpack(cleared.err()?, now_ms)
    }

    /// A pause that is already on gets neither shorter nor weaker.
    pub fn start(&self, held: PauseMode, until_ms: u64, now_ms: u64) {
        let combined = |word| {
            let (old_held, old_until_ms) = unpack(word, now_ms).unwrap_or((held, until_ms));
            Some(until_ms.max(old_until_ms).min(u64::MAX >> 1) << 1 | held.max(old_held) as u64)
        };
        self.0.fetch_update(Release, Acquire, combined).expect("there is always a new value");
    }

    /// Returns whether there may have been a pause.
    pub fn end(&self) -> bool {
        self.0.swap(0, Release) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_pause_only_adds_to_one_that_is_on() {
        let cases = [
            ((PauseMode::All, 100), (PauseMode::Writes, 200), Some((PauseMode::All, 200))),
            ((PauseMode::Writes, 200), (PauseMode::All, 100), Some((PauseMode::All, 200))),
            ((PauseMode::All, 50), (PauseMode::Writes, 200), Some((PauseMode::Writes, 200))),
            ((PauseMode::All, 20), (PauseMode::All, 50), None),
        ];
        for (first, second, expected) in cases {
            let pause = Pause::default();
            pause.start(first.0, first.1, 0);
            pause.start(second.0, second.1, 50);
            assert_eq!((pause.at(50), pause.may_be_on()), (expected, expected.is_some()), "{first:?} {second:?}");
        }
    }
}
