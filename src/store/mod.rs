//! The keyspace in memory. It never asks who is calling.
//!
//! A [`Store`] is what all threads share. Each reaches it through a [`Worker`] of its own, runs every command in a
//! scope that holds the command's locks, and there reads an [`Item`] or changes an [`Entry`].
//!
//! Each part uses only those above it in this list:
//!
//! | part | job |
//! | --- | --- |
//! | `key`, `cas`, `count`, `gate` | ids; CAS values; per-worker numbers; having the whole store to oneself |
//! | `memory` | pages, slots, the limit and reservations |
//! | `eviction` | the choice of victims |
//! | `item` | the layout of items and of their blocks |
//! | `change`, `usage`, `sample` | events and watches; statistics; samples of keys |
//! | `listener` | hearing of every change, with its key's bytes |
//! | `compression` | dictionaries, their training, and which keys are too hot to compress |
//! | `effect`, `feed` | what a command did, for replicas; the latest of that, in order |
//! | `index` | shards: the locks and the tables |
//! | `lazy_free`, `capture` | freeing in steps; copying out one instant |
//! | `edit` | changing an item, and the undo log |
//! | `collection` | the encodings of lists, maps, sets and sorted sets |
//! | `shared` | the [`Store`] |
//! | `worker` | scopes, reads, making room and upkeep |

mod capture;
mod cas;
mod change;
pub mod collection;
mod compression;
mod count;
mod edit;
mod effect;
mod eviction;
mod feed;
mod gate;
mod index;
mod item;
mod key;
mod lazy_free;
mod listener;
mod memory;
mod sample;
mod shared;
mod usage;
mod worker;

#[cfg(test)]
pub(crate) mod tests;

pub use capture::{Capture, Captured};
pub use change::{Cause, Footprint, Watch};
pub use compression::Compress;
pub use edit::{Entry, NewItem, Role};
pub use effect::{Attributes, Edit, Effect};
pub use eviction::rules as eviction_rules;
pub use feed::{EFFECTS, FeedPosition, FeedWaker, MESSAGE_HEADER_BYTES, message_header};
pub use item::{Item, Kind, Piece, Popularity, SIZE_CLASSES, SizeClass, Value};
pub use key::{DATABASES, Key, KeyId, MAX_KEY_BYTES};
pub use listener::{ChangeListener, Commit, Notice};
pub use memory::{Excerpt, NoRoom, SEGMENT_BYTES, WhenFull};
pub use sample::KeyStart;
pub use shared::{Options, Store};
pub use usage::{ClassUsage, CompressionUsage, Usage};
pub use worker::{Halt, PREFETCH_KEYS, Scope, SurveyCursor, Upkeep, Worker};
#[cfg(test)]
use {item::BLOCK_BYTES, usage::Tally};
