//! Makes the process's limit on open files fit the limit on connections.

use std::fmt;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::config::Config;

/// Standard streams, the metrics server's connections and files being read or written.
const SPARE_FILES: usize = 48;
/// A loop's epoll instance, its ring and its waker.
const FILES_PER_LOOP: usize = 3;

/// How many refused clients a loop keeps open, until they show which protocol they speak.
pub const MOST_TURNED_AWAY: usize = 16;

/// It reads as the rest of a sentence about the setting.
pub struct Shortfall {
    needed: u64,
    reached: u64,
    cause: Errno,
}

impl Shortfall {
    /// How many of the `connections` that were asked for there are descriptors for.
    pub fn fit(&self, connections: usize) -> usize {
        // The spare files are seldom all in use, and running out of descriptors only refuses connections too.
        connections
            .saturating_sub((self.needed - self.reached) as usize)
            .max(connections.min(self.reached as usize / 4))
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { needed, reached, cause } = self;
        write!(f, "needs {needed} open files, but the limit cannot be raised above {reached} ({cause})")
    }
}

/// Raises the limit to what this many connections need, or as far as it goes.
pub fn allow_for(config: &Config, connections: usize) -> Result<(), Shortfall> {
    let needed =
        (connections + config.loops * (FILES_PER_LOOP + MOST_TURNED_AWAY + config.listen.len()) + SPARE_FILES) as u64;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let (soft, hard) = (current.unwrap_or(u64::MAX), maximum.unwrap_or(u64::MAX));
    if soft >= needed {
        return Ok(());
    }
    let raise = |soft, hard| setrlimit(Resource::Nofile, Rlimit { current: Some(soft), maximum: Some(hard) });
    raise(needed, hard.max(needed)).map_err(|cause| Shortfall {
        needed,
        reached: raise(hard, hard).map_or(soft, |()| hard),
        cause,
    })
}
