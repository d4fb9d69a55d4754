//! All the memory under the limit. It knows nothing of what its slots hold.
//!
//! The [`Pool`] keeps the limit, in pages. The [`Heap`] cuts pages into slots by size class, for all workers. Each
//! worker's [`Allocator`] keeps a few slots of each class, and holds the reservation for its next write.

mod allocator;
mod classes;
mod heap;
mod pool;
mod segment;

pub use allocator::{Allocator, MemoryCounts, MemoryUse, NoRoom, Spending};
pub use classes::{CLASS_BYTES, CLASSES, MAX_SLOT_BYTES, class_of};
pub use heap::Heap;
pub use pool::{PAGE_COST, Pool, WhenFull};
pub use segment::{Excerpt, SEGMENT_BYTES, Segment};
