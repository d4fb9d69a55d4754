//! The format in which a server passes its state to the program that replaces it.
//!
//! The two programs differ, so everything is a [`Record`] of named fields. A reader passes over a field that it does
//! not know, and takes one that is missing for zero or empty. A change for which that is unsafe raises [`VERSION`].
//!
//! ```text
//! field: | length of the name: u8 | name | length of the value: u64 | value |
//! ```

mod channel;

pub use channel::Channel;

use crate::clock::{Deadline, Now};

pub const VERSION: u64 = 1;

/// A name may come more than once, which makes a list.
#[derive(Clone, Default)]
pub struct Record(Vec<u8>);

impl Record {
    /// `write` appends the value.
    pub fn put_with(&mut self, name: &str, write: impl FnOnce(&mut Vec<u8>)) -> &mut Self {
        self.0.push(name.len().try_into().expect("a name is short"));
        self.0.extend_from_slice(name.as_bytes());
        self.0.extend_from_slice(&[0; 8]);
        let start = self.0.len();
        write(&mut self.0);
        let len = (self.0.len() - start) as u64;
        self.0[start - 8..start].copy_from_slice(&len.to_le_bytes());
        self
    }

    pub fn put(&mut self, name: &str, value: impl AsRef<[u8]>) -> &mut Self {
        self.put_with(name, |bytes| bytes.extend_from_slice(value.as_ref()))
    }

    pub fn put_number(&mut self, name: &str, number: impl Into<u64>) -> &mut Self {
        match number.into() {
            0 => self,
            number => self.put(name, number.to_le_bytes()),
        }
    }

    /// As a Unix time, since each process has a monotonic clock of its own.
    pub fn put_time(&mut self, name: &str, time: Deadline, now: Now) -> &mut Self {
        self.put_number(name, now.unix_ms_of(time).map_or(0, |unix_ms| unix_ms.max(1) as u64))
    }

    pub fn put_record(&mut self, name: &str, fill: impl FnOnce(&mut Self)) -> &mut Self {
        self.put_with(name, |bytes| {
            let mut inner = Self(std::mem::take(bytes));
            fill(&mut inner);
            *bytes = inner.0;
        })
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn fields(&self) -> Fields<'_> {
        Fields(&self.0)
    }
}

/// A record, to read.
#[derive(Clone, Copy)]
pub struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    pub fn all(mut self, name: &'static str) -> impl Iterator<Item = &'a [u8]> {
        let next = move || {
            let (&name_len, rest) = self.0.split_first()?;
            let (found, rest) = rest.split_at_checked(name_len.into())?;
            let (len, rest) = rest.split_first_chunk()?;
            let value;
            (value, self.0) = rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
            Some((found == name.as_bytes()).then_some(value))
        };
        std::iter::from_fn(next).flatten()
    }

    pub fn get(self, name: &'static str) -> Option<&'a [u8]> {
        self.all(name).next()
    }

    pub fn bytes(self, name: &'static str) -> &'a [u8] {
        self.get(name).unwrap_or_default()
    }

    pub fn text(self, name: &'static str) -> &'a str {
        str::from_utf8(self.bytes(name)).unwrap_or_default()
    }

    pub fn number(self, name: &'static str) -> u64 {
        self.bytes(name).try_into().map_or(0, u64::from_le_bytes)
    }

    pub fn flag(self, name: &'static str) -> bool {
        self.number(name) != 0
    }

    pub fn time(self, name: &'static str, now: Now) -> Deadline {
        match self.number(name) {
            0 => Deadline::NEVER,
            unix_ms => now.at_unix_ms(unix_ms as i64),
        }
    }

    pub fn records(self, name: &'static str) -> impl Iterator<Item = Self> {
        self.all(name).map(Self)
    }

    pub fn record(self, name: &'static str) -> Option<Self> {
        self.records(name).next()
    }

    pub fn to_record(self) -> Record {
        Record(self.0.to_vec())
    }

    /// The choice that a field names.
    pub fn choice<T: Copy>(self, name: &'static str, choices: &[(&str, T)]) -> Result<T, String> {
        let word = self.text(name);
        let found = choices.iter().find(|(known, _)| *known == word);
        found.map(|&(_, choice)| choice).ok_or_else(|| format!("it does not know {word:?} as a connection's {name}"))
    }
}

/// The name of a choice, for [`Fields::choice`].
pub fn name_of<T: PartialEq>(choice: T, choices: &[(&'static str, T)]) -> &'static str {
    choices.iter().find(|(_, known)| *known == choice).expect("each choice has a name").0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_of_version_1_stay_as_they_are() {
        let mut record = Record::default();
        record.put_number("zero", 0_u8).put_record("r", |inner| _ = inner.put("k", "v")).put_number("n", 258_u16);
        let expected = b"\x01r\x0b\0\0\0\0\0\0\0\x01k\x01\0\0\0\0\0\0\0v\x01n\x08\0\0\0\0\0\0\0\x02\x01\0\0\0\0\0\0";
        assert_eq!(record.0, expected);
    }

    #[test]
    fn unknown_fields_are_passed_over_and_missing_ones_are_empty() {
        let (mut record, now) = (Record::default(), Now { ms: 1000, skew_ms: 50 });
        record.put("word", "a").put("from the future", "x").put("word", "").put_time("due", Deadline(2000), now);
        let fields = record.fields();
        assert_eq!(fields.all("word").collect::<Vec<_>>(), [&b"a"[..], b""]);
        assert_eq!((fields.number("other"), fields.text("other"), fields.time("other", now)), (0, "", Deadline::NEVER));
        assert_eq!(fields.time("due", Now::at(7)), Deadline(2050));
        for len in 0..record.len() {
            assert_eq!(Fields(&record.0[..len]).get("due"), None, "cut at {len}");
        }
    }
}
