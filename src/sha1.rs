//! SHA-1, by which Redis names scripts and nodes, and ROMA its routing table. Nothing secret rests on it.

use std::fmt;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

/// A digest in lower-case hexadecimal, which orders as its bytes do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sha([u8; 40]);

impl Sha {
    pub fn of(bytes: &[u8]) -> Self {
        let digest = digest(&SHA1_FOR_LEGACY_USE_ONLY, bytes);
        let digit = |at: usize| digest.as_ref()[at / 2] >> (4 - at % 2 * 4) & 15;
        Self(std::array::from_fn(|at| b"0123456789abcdef"[usize::from(digit(at))]))
    }

    /// Takes any 40 bytes, since a name that is no digest is simply never found.
    pub fn parse(name: &[u8]) -> Option<Self> {
        let mut sha = Self(name.try_into().ok()?);
        sha.0.make_ascii_lowercase();
        Some(sha)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Sha {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}
