//! The scripts that all loops know, by their SHA-1.
//!
//! When it is full, scripts that were not run lately go first. A client that is then told `NOSCRIPT` sends its
//! script again.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use hashbrown::HashMap;

pub use crate::sha1::Sha;

const MAX_SCRIPTS: usize = 4096;
const MAX_BYTES: usize = 8 << 20;

#[derive(Default)]
struct Status {
    used: AtomicBool,
    removed: AtomicBool,
}

/// Lets a loop that has compiled a script go on running it without taking the cache's lock.
#[derive(Clone, Default)]
pub struct Handle(Arc<Status>);

impl Handle {
    /// Notes a use, and returns whether the cache still has the script.
    pub fn touch(&self) -> bool {
        // The cache line stays shared between cores unless it is written.
        if !self.0.used.load(Relaxed) {
            self.0.used.store(true, Relaxed);
        }
        !self.0.removed.load(Relaxed)
    }
}

struct Stored {
    source: Arc<[u8]>,
    handle: Handle,
}

impl Drop for Stored {
    fn drop(&mut self) {
        self.handle.0.removed.store(true, Relaxed);
    }
}

#[derive(Default)]
struct Contents {
    scripts: HashMap<Sha, Stored>,
    /// The next to be considered for removal is in front.
    order: VecDeque<Sha>,
    bytes: usize,
}

#[derive(Default)]
pub struct ScriptCache(Mutex<Contents>);

impl ScriptCache {
    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().expect("no loop panics while it holds the scripts")
    }

    pub fn source(&self, sha: Sha) -> Option<Arc<[u8]>> {
        self.lock().scripts.get(&sha).map(|stored| Arc::clone(&stored.source))
    }

    pub fn sources(&self) -> Vec<Arc<[u8]>> {
        let cache = self.lock();
        cache.order.iter().map(|sha| Arc::clone(&cache.scripts[sha].source)).collect()
    }

    /// Returns the scripts that it had.
    pub fn clear(&self) -> Vec<(Sha, Arc<[u8]>)> {
        let scripts = std::mem::take(&mut *self.lock()).scripts;
        scripts.iter().map(|(&sha, stored)| (sha, Arc::clone(&stored.source))).collect()
    }

    /// How many scripts there are, and their length together.
    pub fn usage(&self) -> (usize, usize) {
        let cache = self.lock();
        (cache.scripts.len(), cache.bytes)
    }

    pub fn add(&self, sha: Sha, source: &[u8]) -> Handle {
        let cache = &mut *self.lock();
        if let Some(stored) = cache.scripts.get(&sha) {
            return stored.handle.clone();
        }
        let mut second_chances = cache.order.len();
        while (cache.scripts.len() >= MAX_SCRIPTS || cache.bytes + source.len() > MAX_BYTES)
            && let Some(oldest) = cache.order.pop_front()
        {
            if cache.scripts[&oldest].handle.0.used.swap(false, Relaxed) && second_chances > 0 {
                second_chances -= 1;
                cache.order.push_back(oldest);
            } else {
                cache.bytes -= cache.scripts.remove(&oldest).map_or(0, |stored| stored.source.len());
            }
        }
        let handle = Handle::default();
        cache.scripts.insert(sha, Stored { source: source.into(), handle: handle.clone() });
        cache.order.push_back(sha);
        cache.bytes += source.len();
        handle
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_in_use_outlasts_a_flood_of_others() {
        let cache = ScriptCache::default();
        let add = |number: usize| cache.add(Sha::of(&number.to_le_bytes()), &number.to_le_bytes());
        let (busy, idle) = (add(0), add(1));
        for number in 2..3 * MAX_SCRIPTS {
            add(number);
            assert!(busy.touch());
        }
        assert!(!idle.touch());
        assert_eq!(cache.usage(), (MAX_SCRIPTS, 8 * MAX_SCRIPTS));
        cache.clear();
        assert!(!busy.touch());
    }
}
