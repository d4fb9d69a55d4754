//! Makes the process's limit on open files fit the limit on connections.

use std::fmt;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::config::Config;

/// Standard streams, the metrics server's connections and files being read or written.
const SPARE_FILES: usize = 48;
/// A loop's epoll instance, its ring and its waker.
const FILES_PER_LOOP: usize = 3;

/// It reads as the rest of a sentence about the setting.
pub struct Shortfall {
    needed: u64,
    reached: u64,
    cause: Errno,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { needed, reached, cause } = self;
        write!(f, "needs {needed} open files, but the limit cannot be raised above {reached} ({cause})")
    }
}

/// Raises the limit to what this many connections need, or as far as it goes.
pub fn allow_for(config: &Config, connections: usize) -> Result<(), Shortfall> {
    let needed = (connections + config.loops * (FILES_PER_LOOP + config.listen.len()) + SPARE_FILES) as u64;
    match getrlimit(Resource::RLIMIT_NOFILE) {
        Ok((soft, hard)) if soft < needed => {
            setrlimit(Resource::RLIMIT_NOFILE, needed, hard.max(needed)).map_err(|cause| {
                let reached = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
                Shortfall { needed, reached, cause }
            })
        }
        _ => Ok(()),
    }
}
