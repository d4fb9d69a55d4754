//! The keys that an import could not keep, and what the user is told of them.

use std::fmt;

use crate::config::Skip;
use crate::plural::quantity;
use crate::rdb::{Unfit, shown};

/// The most keys that one report names, for each kind of loss. The debug log names them all.
const MOST_NAMED: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyLoss {
    Unfit(Unfit),
    LongKey,
    HighDatabase,
    NoRoom,
    /// The primary wrote it with a command, or a form of one, that we lack. With the command's name.
    Command(String),
    /// The primary made it from a key that was left out.
    Derived,
}

impl KeyLoss {
    /// What allows it. A key can be derived from a lost one only if that loss was allowed.
    fn skip(&self) -> Option<Skip> {
        match self {
            Self::Unfit(Unfit::Type(_)) | Self::Command(_) => Some(Skip::Types),
            Self::Unfit(Unfit::TooLarge) | Self::LongKey | Self::HighDatabase => Some(Skip::Limits),
            Self::NoRoom => Some(Skip::Memory),
            Self::Derived => None,
        }
    }
}

impl fmt::Display for KeyLoss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unfit(Unfit::Type(name)) => f.write_str(name),
            Self::Unfit(Unfit::TooLarge) => f.write_str("over the value limit, which is a quarter of -m"),
            Self::LongKey => f.write_str("a key of over 64 KiB"),
            Self::HighDatabase => f.write_str("ostia has no such database"),
            Self::NoRoom => f.write_str("no room"),
            Self::Command(name) => write!(f, "written by {name}"),
            Self::Derived => f.write_str("made from a key that was left out"),
        }
    }
}

struct LossGroup {
    skip: Option<Skip>,
    count: u64,
    names: Vec<String>,
}

pub struct Losses {
    allowed: Vec<Skip>,
    /// What has been lost since the last report.
    groups: Vec<LossGroup>,
    is_fatal: bool,
}

impl Losses {
    pub fn new(allowed: &[Skip]) -> Self {
        Self { allowed: allowed.into(), groups: Vec::new(), is_fatal: false }
    }

    /// Whether there has been a loss that is not allowed.
    pub fn is_fatal(&self) -> bool {
        self.is_fatal
    }

    /// Whether there is nothing to report.
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn add(&mut self, db: u64, key: &[u8], loss: &KeyLoss) {
        let skip = loss.skip();
        let name = || match db {
            0 => format!("{} ({loss})", shown(key)),
            _ => format!("{} in database {db} ({loss})", shown(key)),
        };
        log::debug!("cannot import {}", name());
        self.is_fatal |= !self.allows(skip);
        let at = self.groups.iter().position(|group| group.skip == skip).unwrap_or_else(|| {
            self.groups.push(LossGroup { skip, count: 0, names: Vec::new() });
            self.groups.len() - 1
        });
        let group = &mut self.groups[at];
        group.count += 1;
        if group.names.len() < MOST_NAMED {
            group.names.push(name());
        }
    }

    fn allows(&self, skip: Option<Skip>) -> bool {
        skip.is_none_or(|skip| self.allowed.contains(&skip))
    }

    /// Logs what has been lost since the last call. If that fails the import, the error says why. It names no key, as
    /// clients may see it.
    pub fn report(&mut self) -> Result<(), String> {
        let mut failures = Vec::new();
        for LossGroup { skip, count, names } in std::mem::take(&mut self.groups) {
            let keys = quantity(count, "key");
            let keys = match skip {
                Some(Skip::Types) => format!("{keys} with a type or command that ostia lacks"),
                Some(Skip::Limits) => format!("{keys} past ostia's limits"),
                Some(Skip::Memory) => format!("{keys} for which -m has no room"),
                None => keys,
            };
            let names = match count - names.len() as u64 {
                0 => names.join(", "),
                more => format!("{} and {more} more, which -v names", names.join(", ")),
            };
            match skip.filter(|_| !self.allows(skip)) {
                None => log::warn!("the import left out {keys}: {names}"),
                Some(skip) => {
                    log::error!("the import met {keys}: {names}");
                    failures.push(format!("{keys} (--import-skip {} goes on without such keys)", skip.name()));
                }
            }
        }
        if failures.is_empty() { Ok(()) } else { Err(format!("it has {}", failures.join(", and "))) }
    }
}
