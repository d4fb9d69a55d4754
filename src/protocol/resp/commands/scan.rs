//! Listing keys: `SCAN` and `KEYS`.

use super::keys::{permit_listing, type_name};
use crate::command::{cursor, keyspace, number};
use crate::glob::{Glob, MAX_PATTERN_BYTES};
use crate::protocol::driver::Flow;
use crate::protocol::resp::call::{Args, Call, integer, is};
use crate::protocol::resp::error::{Error, Outcome, SYNTAX};
use crate::protocol::resp::reply::{Reply, append_bulk};

/// The most keys that are looked at before other connections have a turn.
const KEYS_PER_TURN: usize = 8192;
/// Room for the keys of a usual step, so that the list does not grow several times.
const FIRST_FOUND_BYTES: usize = 1000;

pub fn pattern(word: &[u8]) -> Outcome<Glob> {
    Glob::new(word)
        .ok_or_else(|| Error::from(format!("ERR pattern is longer than {MAX_PATTERN_BYTES} bytes")).into_limit())
}

/// A pattern that is run over stored names, which happens under a lock and so must not take long.
struct NameFilter {
    pattern: Glob,
    /// What is left of the pattern's allowance in this step, or `None` if it was not enough.
    allowance: Option<usize>,
}

impl NameFilter {
    fn new(word: &[u8]) -> Outcome<Self> {
        pattern(word).map(|pattern| Self { allowance: Some(pattern.allowance()), pattern })
    }

    /// The answers hold only if [`Self::end_step`] then succeeds.
    fn matches(&mut self, name: &[u8]) -> bool {
        let matches = self.allowance.as_mut().and_then(|allowance| self.pattern.matches_within(name, allowance));
        matches.unwrap_or_else(|| {
            self.allowance = None;
            false
        })
    }

    fn end_step(&mut self) -> Outcome {
        self.allowance
            .replace(self.pattern.allowance())
            .ok_or(Error::limit("ERR pattern is too long for names of this length"))?;
        Ok(())
    }
}

/// What `SCAN` and `HSCAN` have in common.
pub struct ScanOptions {
    pub cursor: u64,
    pub count: usize,
    filter: Option<NameFilter>,
}

impl ScanOptions {
    pub fn new(cursor: &[u8]) -> Outcome<Self> {
        let cursor = cursor::from_client(number::unsigned(cursor).ok_or("ERR invalid cursor")?);
        Ok(Self { cursor, count: 10, filter: None })
    }

    /// Takes `MATCH` or `COUNT`, and refuses anything else.
    pub fn take(&mut self, option: &[u8], value: Option<&[u8]>) -> Outcome {
        match value {
            Some(value) if is(option, "match") => self.filter = Some(NameFilter::new(value)?),
            Some(value) if is(option, "count") && integer(value)? > 0 => self.count = integer(value)? as usize,
            _ => return Err(SYNTAX),
        }
        Ok(())
    }

    /// The answers hold only if [`Self::finish`] then succeeds.
    pub fn matches(&mut self, name: &[u8]) -> bool {
        self.filter.as_mut().is_none_or(|filter| filter.matches(name))
    }

    pub fn finish(self) -> Outcome {
        self.filter.map_or(Ok(()), |mut filter| filter.end_step())
    }
}

/// Bulk strings that wait for their number to be known.
#[derive(Default)]
pub struct Found {
    count: usize,
    bulks: Vec<u8>,
}

impl Found {
    pub fn push(&mut self, bytes: &[u8]) {
        if self.count == 0 {
            self.bulks.reserve(FIRST_FOUND_BYTES);
        }
        self.count += 1;
        append_bulk(&mut self.bulks, bytes);
    }

    pub fn write(&self, out: &mut Reply) -> Outcome {
        out.check_budget(self.bulks.len())?;
        out.array(self.count);
        out.bytes.extend_from_slice(&self.bulks);
        Ok(())
    }

    pub fn write_after_cursor(&self, cursor: u64, out: &mut Reply) -> Outcome {
        out.array(2);
        out.bulk(itoa::Buffer::new().format(cursor::to_client(cursor)));
        self.write(out)
    }
}

pub fn scan(call: &mut Call, args: Args) -> Outcome {
    permit_listing(call)?;
    let (mut options, mut wanted_type) = (ScanOptions::new(args[1])?, None);
    for option in args[2..].chunks(2) {
        match *option {
            [name, value] if is(name, "type") => wanted_type = Some(value),
            _ => options.take(option[0], option.get(1).copied())?,
        }
    }
    let (mut found, mut cursor, mut left) = (Found::default(), options.cursor, options.count.min(KEYS_PER_TURN));
    loop {
        cursor = keyspace::scan(call.cx, cursor, left, |item| {
            let key = item.key();
            left = left.saturating_sub(1);
            if wanted_type.is_none_or(|name| is(name, type_name(item.kind()))) && options.matches(&key) {
                found.push(&key);
            }
        })?;
        if cursor == 0 || left == 0 || call.out.check_budget(2 * found.bulks.len()).is_err() {
            options.finish()?;
            return found.write_after_cursor(cursor, &mut call.out);
        }
    }
}

/// A `KEYS` between its turns.
struct Listing {
    filter: NameFilter,
    cursor: u64,
    found: Found,
}

/// Gives way to other connections as it goes, unless it is part of a transaction or script.
pub fn keys(call: &mut Call, args: Args) -> Outcome {
    permit_listing(call)?;
    let mut listing = match call.cx.resume() {
        Some(listing) => listing,
        None => Listing { filter: NameFilter::new(args[1])?, cursor: 0, found: Found::default() },
    };
    let mut seen = 0;
    while seen < KEYS_PER_TURN || call.cx.is_in_scope() {
        listing.cursor = keyspace::scan(call.cx, listing.cursor, usize::MAX, |item| {
            let key = item.key();
            seen += 1;
            if listing.filter.matches(&key) {
                listing.found.push(&key);
            }
        })?;
        call.out.check_budget(listing.found.bulks.len())?;
        if listing.cursor == 0 {
            listing.filter.end_step()?;
            return listing.found.write(&mut call.out);
        }
    }
    listing.filter.end_step()?;
    let heap_bytes = listing.found.bulks.capacity();
    call.cx.suspend_repeatable(listing, heap_bytes);
    call.flow = Flow::Again;
    Ok(())
}
