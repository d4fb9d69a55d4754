//! The server's role, as a loop's requests see it.

use super::Context;
use crate::instance::replication::Access;

impl Context<'_> {
    /// Call it between requests. A transaction must not see the role change halfway.
    #[inline(always)]
    pub fn follow_role(&mut self) {
        self.access = Access::Open;
        if self.instance.replication.is_restricted() && !self.worker.serves_primary() {
            self.access = self.instance.replication.access();
        }
    }

    /// For a context that runs a primary's commands. It may write, and sees items until the primary removes them.
    pub fn serve_primary(&mut self) {
        self.worker.serve_primary();
        self.follow_role();
    }

    /// Whether a request that would be refused is to park instead, as the server is about to be a primary.
    pub fn awaits_promotion(&mut self) -> bool {
        self.instance.replication.wake_if_promoting(|| self.wake_handle())
    }
}
