//! A string's digest, with which a client can make a write depend on a large value without sending it back.

use xxhash_rust::xxh3::Xxh3Default;

use super::string::{self, Condition};
use super::{Context, Refusal};
use crate::store::{Key, Value};

/// XXH3's 64 bits in hexadecimal, as in Redis. Clients work it out for themselves too.
pub type Digest = [u8; 16];

pub fn of(value: Value) -> Digest {
    let mut hasher = Xxh3Default::new();
    value.chunks(0..value.len()).for_each(|chunk| hasher.update(&chunk));
    let hash = hasher.digest();
    std::array::from_fn(|at| b"0123456789abcdef"[(hash >> (60 - 4 * at)) as usize & 15])
}

/// A condition on a digest, which may be in either case. A missing key has none that is equal.
#[derive(Clone, Copy)]
pub struct DigestCondition<'a> {
    pub digest: &'a [u8],
    pub wants_equal: bool,
}

impl DigestCondition<'_> {
    /// A condition that holds in this scope just if the test does. `None` if there is a string to compare, and the
    /// digest has the wrong length.
    pub fn to_condition(self, cx: &mut Context, key: &Key) -> Result<Option<Condition<'static>>, Refusal> {
        let (exists, is_equal) = match string::string_entry(cx.worker.entry(key)) {
            Err(Refusal::Missing) => (false, false),
            Ok(_) if self.digest.len() != size_of::<Digest>() => return Ok(None),
            found => (true, of(found?.item().value()).eq_ignore_ascii_case(self.digest)),
        };
        let holds = is_equal == self.wants_equal;
        Ok(Some(if holds == exists { Condition::Present } else { Condition::Absent }))
    }
}
