//! Brings keys over from Redis or Valkey, from a saved file, or from a primary's copy and the commands that follow it.
//!
//! No key is left behind in silence. One that cannot be kept fails the import, unless the user has allowed for its kind
//! of loss, and is named in the log either way.

mod follower;
mod load;
mod losses;
mod plan;
mod stream;

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::time::Instant;

pub use follower::{Follower, StopReason};
pub use load::{ImportSource, Loader};
pub use losses::{KeyLoss, Losses};
pub use stream::{AtomicUnit, UnitLimits};

use crate::instance::Instance;
use crate::store::Worker;

const READ_BYTES: usize = 256 << 10;

/// Fills the store from an RDB file. Call it before the loops start.
pub fn load_file(path: &Path, instance: &Instance) -> Result<(), String> {
    let (began, failure) = (Instant::now(), |why: &dyn std::fmt::Display| format!("cannot import {path:?}: {why}"));
    let file = BufReader::with_capacity(READ_BYTES, File::open(path).map_err(|error| failure(&error))?);
    let (worker, mut losses) =
        (&mut Worker::new(&instance.store, &instance.clock), Losses::new(&instance.config.import_skips));
    let mut loader = Loader { instance, worker, source: ImportSource::File, losses: &mut losses };
    let loaded = loader.load(file, |_, _| {}).map_err(|fault| failure(&fault))?;
    losses.report().map_err(|why| failure(&why))?;
    instance.store.reset_tally();
    log::info!("imported {loaded} from {path:?} in {:.2?}", began.elapsed());
    Ok(())
}
