//! A primary that is not an ostia.

use std::io::{self, ErrorKind};

use super::link::Link;

/// An error of the kind [`ErrorKind::Unsupported`] ends the link for good. After any other it connects again.
pub fn follow(_: &mut Link) -> io::Result<()> {
    Err(io::Error::new(ErrorKind::Unsupported, "it is not an ostia that has replication"))
}
