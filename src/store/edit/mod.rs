//! Changing items in a locked shard.
//!
//! No change here can fail or disturb another item. One that adds more than a few bytes is first admitted by the
//! worker's allocator, so a refused command changes nothing.
//!
//! Every change starts in [`Entry`], which tells all who need to know: readers of hot copies, a running capture, the
//! undo log, the recorder of effects, and those who listen for [`Change`](super::Change) events.

mod compress;
mod describe;
mod entry;
mod local;
mod put;
mod string;
mod undo_log;

pub use entry::Entry;
pub use local::{Local, Role, SharedParts, Writes};
pub use put::NewItem;
pub use undo_log::{ExtentRef, Flushed, UndoStep};
