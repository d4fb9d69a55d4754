//! What `HSCAN`, `SSCAN` and `ZSCAN` have in common.

use super::scan::{Found, ScanOptions};
use crate::protocol::resp::call::{Args, is};
use crate::protocol::resp::error::Outcome;
use crate::protocol::resp::reply::Reply;
use crate::store::collection::Stored;

/// One call stops after this many names or bytes, whatever its `COUNT`, since it holds a lock throughout.
const NAMES_PER_CALL: usize = 8192;
const BYTES_PER_CALL: usize = 1 << 20;

/// What one call has found so far.
pub struct ScanPage {
    options: ScanOptions,
    found: Found,
    seen_names: usize,
    seen_bytes: usize,
    pub with_values: bool,
}

impl ScanPage {
    pub fn new(cursor: &[u8]) -> Outcome<Self> {
        Ok(Self {
            options: ScanOptions::new(cursor)?,
            found: Found::default(),
            seen_names: 0,
            seen_bytes: 0,
            with_values: true,
        })
    }

    /// Lists a name if it matches, and says whether it did.
    pub fn offer(&mut self, name: Stored) -> bool {
        let name = name.contiguous();
        self.seen_names += 1;
        self.seen_bytes += name.len();
        self.options.matches(&name).then(|| self.found.push(&name)).is_some()
    }

    /// Follows a name with its value or score.
    pub fn push(&mut self, value: &[u8]) {
        self.seen_bytes += value.len();
        self.found.push(value);
    }

    /// Reads the options, fills the page by `step`, and replies. Redis reads the options only if there is a collection.
    /// `names_only` is the option that leaves values or scores out.
    pub fn answer<C: Copy>(
        mut self,
        collection: Option<C>,
        (options, names_only): (Args, Option<&str>),
        out: &mut Reply,
        mut step: impl FnMut(C, u32, &mut Self) -> u32,
    ) -> Outcome {
        let Some(collection) = collection else { return self.found.write_after_cursor(0, out) };
        let mut words = options.iter().copied();
        while let Some(option) = words.next() {
            match names_only {
                Some(keyword) if is(option, keyword) => self.with_values = false,
                _ if is(option, "novalues") => return Err("ERR NOVALUES option can only be used in HSCAN".into()),
                _ => self.options.take(option, words.next())?,
            }
        }
        let mut cursor = step(collection, self.options.cursor as u32, &mut self);
        while cursor != 0
            && self.seen_names < self.options.count.min(NAMES_PER_CALL)
            && self.seen_bytes < BYTES_PER_CALL
        {
            cursor = step(collection, cursor, &mut self);
        }
        self.options.finish()?;
        self.found.write_after_cursor(cursor.into(), out)
    }
}
