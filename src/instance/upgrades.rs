//! How upgrades in place have gone, for statistics.

use std::sync::{Mutex, MutexGuard};

#[derive(Clone, Default)]
pub struct UpgradeStatus {
    /// How many processes have served these sockets before this one.
    pub count: u64,
    pub is_running: bool,
    /// Why this process's last upgrade failed, in printable ASCII.
    pub last_error: Option<String>,
}

#[derive(Default)]
pub struct Upgrades(Mutex<UpgradeStatus>);

impl Upgrades {
    pub fn report(&self) -> MutexGuard<'_, UpgradeStatus> {
        self.0.lock().expect("nothing panics while it holds the report")
    }
}
