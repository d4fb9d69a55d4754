//! Chooses what to evict: S3-FIFO's idea without list pointers. It deals in ids, and never touches an item.
//!
//! A new item waits in a probation queue. If it is used there it joins the main set, which a CLOCK hand sweeps
//! through the index; otherwise it is evicted and leaves a ghost, and goes straight to the main set if it returns.
//! Returning ghosts also steer the queue's length, so that workloads ruled by recency get a long one.
//!
//! There is one queue and one hand, so the choice does not depend on the number of loops. Each worker's [`Evictor`]
//! visits the shared [`Policy`] once for some hundreds of items.

mod evictor;
mod ghosts;
mod policy;

pub use evictor::{Candidate, Evictor, Task};
pub use ghosts::Ghosts;
pub use policy::{PASSES, Policy};
