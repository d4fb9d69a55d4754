//! The scripts that all loops know, by their SHA-1.
//!
//! When it is full, scripts that were not run lately go first. A client that is then told `NOSCRIPT` sends its
//! script again.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use hashbrown::HashMap;

const MAX_SCRIPTS: usize = 4096;
const MAX_BYTES: usize = 8 << 20;

/// In lower-case hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sha([u8; 40]);

impl Sha {
    pub fn of(bytes: &[u8]) -> Self {
        let digest = sha1_smol::Sha1::from(bytes).digest().bytes();
        Self(std::array::from_fn(|at| b"0123456789abcdef"[usize::from(digest[at / 2] >> (4 - at % 2 * 4) & 15)]))
    }

    pub fn parse(name: &[u8]) -> Option<Self> {
        let mut sha = Self(name.try_into().ok()?);
        sha.0.make_ascii_lowercase();
        Some(sha)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

#[derive(Default)]
struct Marks {
    used: AtomicBool,
    forgotten: AtomicBool,
}

/// Lets a loop that has compiled a script go on running it without taking the library's lock.
#[derive(Clone, Default)]
pub struct Standing(Arc<Marks>);

impl Standing {
    /// Notes a use, and returns whether the library still has the script.
    pub fn renew(&self) -> bool {
        // The cache line stays shared between cores unless it is written.
        if !self.0.used.load(Relaxed) {
            self.0.used.store(true, Relaxed);
        }
        !self.0.forgotten.load(Relaxed)
    }
}

struct Stored {
    source: Arc<[u8]>,
    standing: Standing,
}

impl Drop for Stored {
    fn drop(&mut self) {
        self.standing.0.forgotten.store(true, Relaxed);
    }
}

#[derive(Default)]
struct Shelf {
    scripts: HashMap<Sha, Stored>,
    /// The next to be considered for removal is in front.
    order: VecDeque<Sha>,
    bytes: usize,
}

#[derive(Default)]
pub struct Library(Mutex<Shelf>);

impl Library {
    fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.0.lock().expect("no loop panics while it holds the scripts")
    }

    pub fn source(&self, sha: Sha) -> Option<Arc<[u8]>> {
        self.shelf().scripts.get(&sha).map(|stored| Arc::clone(&stored.source))
    }

    pub fn clear(&self) {
        *self.shelf() = Shelf::default();
    }

    /// How many scripts there are, and their length together.
    pub fn usage(&self) -> (usize, usize) {
        let shelf = self.shelf();
        (shelf.scripts.len(), shelf.bytes)
    }

    pub fn add(&self, sha: Sha, source: &[u8]) -> Standing {
        let shelf = &mut *self.shelf();
        if let Some(stored) = shelf.scripts.get(&sha) {
            return stored.standing.clone();
        }
        let mut reprieves = shelf.order.len();
        while (shelf.scripts.len() >= MAX_SCRIPTS || shelf.bytes + source.len() > MAX_BYTES)
            && let Some(oldest) = shelf.order.pop_front()
        {
            if shelf.scripts[&oldest].standing.0.used.swap(false, Relaxed) && reprieves > 0 {
                reprieves -= 1;
                shelf.order.push_back(oldest);
            } else {
                shelf.bytes -= shelf.scripts.remove(&oldest).map_or(0, |stored| stored.source.len());
            }
        }
        let standing = Standing::default();
        shelf.scripts.insert(sha, Stored { source: source.into(), standing: standing.clone() });
        shelf.order.push_back(sha);
        shelf.bytes += source.len();
        standing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_in_use_outlasts_a_flood_of_others() {
        let library = Library::default();
        let add = |number: usize| library.add(Sha::of(&number.to_le_bytes()), &number.to_le_bytes());
        let (busy, idle) = (add(0), add(1));
        for number in 2..3 * MAX_SCRIPTS {
            add(number);
            assert!(busy.renew());
        }
        assert!(!idle.renew());
        assert_eq!(library.usage(), (MAX_SCRIPTS, 8 * MAX_SCRIPTS));
        library.clear();
        assert!(!busy.renew());
    }
}
