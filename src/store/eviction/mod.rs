//! Chooses what to evict. It deals in numbers, and never touches an item.
//!
//! An item is *young* until a third of the memory limit has been written behind it, and a young item is not evicted.
//! After that it pays *rent* in proportion to its size, out of the *credit* that its hits earn, as in the Landlord
//! algorithm. A CLOCK hand sweeps the index and collects the rent, and an item that cannot pay is a victim. Items that
//! nobody has used owe more, so a scan evicts its own keys. The rent rises and falls so that the hand finds a victim
//! among every few items.
//!
//! There is no queue, and an item's whole state is six bits of its header. [`rules`] is the policy itself, which the
//! hit-ratio estimate runs too. The workers share one [`Policy`], so the victims do not depend on their number, and
//! each worker's [`Evictor`] visits it once for some hundreds of items.

mod evictor;
mod policy;
pub mod rules;

pub use evictor::Evictor;
pub use policy::{PASSES, Policy, Stretch};
