//! How much memory the store may hold at any one step.

use super::server::Memory;

#[derive(Default)]
pub struct LimitWatch {
    /// The highest limit since the store last came down to the limit in force.
    ceiling: usize,
    /// Under `-M`, transactions and scripts may borrow a quarter of the limit between them, to replace values. These
    /// are the turns that may be running one now, and whether there has been any since the store was within its limit.
    pub borrowers: usize,
    may_owe: bool,
}

impl LimitWatch {
    pub fn check(&mut self, Memory { used, limit, is_shrinking }: Memory) -> Result<(), String> {
        self.ceiling = if used <= limit && !is_shrinking { limit } else { self.ceiling.max(limit) };
        self.may_owe = self.borrowers > 0 || self.may_owe && used > self.ceiling;
        let most = self.ceiling + self.ceiling / 20 + if self.may_owe { self.ceiling / 4 } else { 0 };
        if used <= most {
            Ok(())
        } else {
            Err(format!("the store holds {used} bytes under a limit of {}", self.ceiling))
        }
    }
}
