//! Immutable values that are cheap to clone and to hash, since the checker does both at every step.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

/// Two are equal if their 64-bit digests are.
#[derive(Clone)]
pub struct Digested<T> {
    digest: u64,
    value: Arc<T>,
}

pub type Blob = Digested<Vec<u8>>;

/// A hash that is the same in every run.
pub fn digest(value: &impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}

impl<T: Hash> Digested<T> {
    pub fn new(value: T) -> Self {
        Self { digest: digest(&value), value: Arc::new(value) }
    }
}

impl Blob {
    pub fn of(text: impl fmt::Display) -> Self {
        Self::new(text.to_string().into_bytes())
    }

    /// With `part` at `offset`, and zeros in any gap.
    pub fn overwritten(&self, offset: usize, part: &Self) -> Self {
        const MOST_KEPT: usize = 64;
        thread_local! {
            /// The checker tries one request thousands of times, and the result may have megabytes.
            static KEPT: RefCell<HashMap<(Blob, usize, Blob), Blob>> = RefCell::default();
        }
        let overwrite = || {
            let mut bytes = self.to_vec();
            bytes.resize(self.len().max(offset + part.len()), 0);
            bytes[offset..][..part.len()].copy_from_slice(part);
            Self::new(bytes)
        };
        KEPT.with_borrow_mut(|kept| {
            if kept.len() == MOST_KEPT {
                kept.clear();
            }
            kept.entry((self.clone(), offset, part.clone())).or_insert_with(overwrite).clone()
        })
    }
}

impl<T> Deref for Digested<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> PartialEq for Digested<T> {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl<T> Eq for Digested<T> {}

impl<T> Hash for Digested<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.digest);
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.len() {
            ..=24 => write!(f, "{}", self.escape_ascii()),
            len => write!(f, "{}…({len} B, {:04x})", self[..10].escape_ascii(), self.digest as u16),
        }
    }
}

/// Prints the start of a sequence, so that a failure's report stays readable.
pub struct Abridged<'a, T>(pub &'a [T]);

impl<T: fmt::Debug> fmt::Debug for Abridged<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const MOST: usize = 14;
        let shown: Vec<_> = self.0.iter().take(MOST).map(|each| format!("{each:?}")).collect();
        let rest = if self.0.len() > MOST { format!(" …({} in all)", self.0.len()) } else { String::new() };
        write!(f, "[{}{rest}]", shown.join(" "))
    }
}

pub fn number<T: std::str::FromStr>(word: &[u8]) -> Option<T> {
    std::str::from_utf8(word).ok()?.parse().ok()
}
