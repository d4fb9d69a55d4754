//! What the whole process takes from the machine.

use std::time::Duration;

pub struct Resources {
    pub user_time: Duration,
    pub system_time: Duration,
    /// `None` where `/proc` cannot be read.
    pub resident_bytes: Option<usize>,
}

impl Resources {
    /// Makes system calls, so hold no shard.
    pub fn read() -> Self {
        let (user_time, system_time) = crate::sys::cpu_time::user_and_system();
        Self { user_time, system_time, resident_bytes: resident_bytes() }
    }
}

fn resident_bytes() -> Option<usize> {
    let pages: usize = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size())
}
