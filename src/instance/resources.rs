//! What the whole process takes from the machine.

use std::cell::Cell;
use std::time::{Duration, Instant};

pub struct Resources {
    pub user_time: Duration,
    pub system_time: Duration,
}

impl Resources {
    /// Makes system calls, so hold no shard.
    pub fn read() -> Self {
        let (user_time, system_time) = crate::sys::cpu_time::user_and_system();
        Self { user_time, system_time }
    }

    /// `None` where `/proc` cannot be read. Reading it takes longer than all the other statistics, so a figure is used
    /// again while it is fresh. Hold no shard.
    pub fn resident_bytes() -> Option<usize> {
        const FRESH_FOR: Duration = Duration::from_millis(10);
        thread_local!(static LATEST: Cell<Option<(Instant, usize)>> = const { Cell::new(None) });
        let fresh = LATEST.get().filter(|(read_at, _)| read_at.elapsed() < FRESH_FOR);
        LATEST.set(fresh.or_else(|| Some((Instant::now(), read_resident_bytes()?))));
        LATEST.get().map(|(_, bytes)| bytes)
    }
}

fn read_resident_bytes() -> Option<usize> {
    let pages: usize = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size())
}
