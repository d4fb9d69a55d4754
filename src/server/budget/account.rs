//! One connection's record: what it counts for, where it stands with the queue, and when it last made progress.

use super::queue::DemandKind;

/// Moving this much is progress. A client that only trickles holds memory as long as one that has stopped.
const PROGRESS_BYTES: u16 = 4 << 10;
const UNKNOWN: u16 = u16::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Admission {
    #[default]
    Ordinary,
    /// It was denied memory, and joins the queue when its turn ends.
    Denied(DemandKind),
    Waiting(DemandKind),
    /// Its wait is over, so its request does not have to give way to others again.
    Admitted,
    /// Its request is to be run once more, and answered with an error.
    Refused,
}

/// Bytes, rounded up to whole KiB.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Size(u32);

impl Size {
    #[inline]
    pub fn of(bytes: usize) -> Self {
        Self(bytes.div_ceil(1024).try_into().unwrap_or(u32::MAX))
    }

    #[inline]
    pub fn bytes(self) -> usize {
        (self.0 as usize) << 10
    }
}

/// Idle connections are many, so this stays small.
#[derive(Default)]
pub struct Account {
    /// What it holds or has been granted, whichever is more.
    pub(super) counted: Size,
    /// What it may hold until its request is answered. While it is denied, what it asked for.
    pub(super) granted: Size,
    pub(super) admission: Admission,
    pub(super) is_finisher: bool,
    progress_ms: u64,
    moved: u16,
    /// What the socket had yet to deliver at the last look, unless it has been written to since.
    undelivered_kib: u16,
}

impl Account {
    #[inline]
    pub fn counted(&self) -> usize {
        self.counted.bytes()
    }

    #[inline]
    pub fn granted(&self) -> usize {
        self.granted.bytes()
    }

    #[inline]
    pub fn waits_for(&self) -> Option<DemandKind> {
        if let Admission::Waiting(kind) = self.admission { Some(kind) } else { None }
    }

    #[inline]
    pub fn is_denied(&self) -> bool {
        matches!(self.admission, Admission::Denied(_))
    }

    /// A request has been answered, so its grant and its admission end.
    #[inline]
    pub fn served(&mut self) {
        (self.granted, self.admission) = (Size::default(), Admission::Ordinary);
    }

    #[inline]
    pub fn moved(&mut self, bytes: usize) {
        self.moved = self.moved.saturating_add(bytes.try_into().unwrap_or(u16::MAX));
    }

    #[inline]
    pub fn sent(&mut self, bytes: usize) {
        self.moved(bytes);
        self.undelivered_kib = UNKNOWN;
    }

    pub fn progress_ms(&self) -> u64 {
        self.progress_ms
    }

    /// Records the time of its latest progress. It can stall only while we wait for the client, which `is_awaited` says.
    #[inline]
    pub fn note_progress(&mut self, is_awaited: bool, now_ms: u64) {
        if !is_awaited || self.moved >= PROGRESS_BYTES {
            (self.progress_ms, self.moved) = (now_ms, 0);
        }
    }

    /// Takes the length of the socket's queue, and returns whether there is an earlier one to compare it with.
    ///
    /// A socket holds megabytes, so a steady reader can go for many seconds without making room for another write.
    pub fn note_undelivered(&mut self, bytes: usize, now_ms: u64) -> bool {
        let before = std::mem::replace(&mut self.undelivered_kib, (bytes >> 10).min(usize::from(UNKNOWN - 1)) as u16);
        if before != UNKNOWN {
            self.moved(usize::from(before.saturating_sub(self.undelivered_kib)) << 10);
            self.note_progress(true, now_ms);
        }
        before != UNKNOWN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draining_socket_is_progress_and_a_trickle_is_not() {
        let mut account = Account::default();
        account.sent(1 << 20);
        account.note_progress(true, 100);
        // The time, the socket's queue, whether that tells anything, and the last progress.
        let looks =
            [(200, 90_000, false, 100), (300, 90_000, true, 100), (400, 89_000, true, 100), (500, 85_000, true, 500)];
        for (now_ms, undelivered, tells, progress_ms) in looks {
            assert_eq!((account.note_undelivered(undelivered, now_ms), account.progress_ms), (tells, progress_ms));
        }
        account.moved(100);
        account.note_progress(true, 600);
        assert_eq!(account.progress_ms, 500);
        account.note_progress(false, 700);
        assert_eq!(account.progress_ms, 700);
    }
}
