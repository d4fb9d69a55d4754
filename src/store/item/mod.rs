//! What an item looks like in memory, and reading one. Changing one is `edit`'s job.

mod blocks;
mod compressed;
mod dictionary;
mod extent;
pub mod header;
mod segments;
mod size_class;
mod view;

pub use blocks::{Blocks, BlocksMut};
pub use compressed::{FRAME_INFO_BYTES, FrameInfo, MAX_COMPRESSED_VALUE_BYTES};
pub use dictionary::{DICTIONARIES, Dictionary, DictionaryId, EXPANDER_BYTES, release_dropped_dictionaries};
pub use extent::{BLOCK_BYTES, BLOCK_HEADER_BYTES, Extent, Extents, owner_of_block};
pub use header::{Header, Kind, MAX_PAYLOAD_BYTES};
pub use size_class::{SIZE_CLASSES, SizeClass};
pub use view::{Item, Piece, Popularity, Value};
