//! Shows outcomes: as tables, JSON, charts and a page.

pub mod chart;
pub mod html;
pub mod invocation;
pub mod side_by_side;
pub mod summary;
pub mod table;
pub mod text;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

/// Prints to standard output. A reader that has left, as `head` does, is no error.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// Finds a bad path before a long run rather than after it. It leaves every file as it was.
pub fn check_writable<const N: usize>(paths: [&Option<PathBuf>; N]) -> Result<()> {
    for path in paths.into_iter().flatten() {
        let opened = match File::create_new(path) {
            Ok(_) => fs::remove_file(path),
            Err(_) => File::options().append(true).create(true).open(path).map(drop),
        };
        opened.with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(())
}

/// Writes a file if the user asked for it.
pub fn save(path: &Option<PathBuf>, contents: impl FnOnce() -> Result<String>) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    fs::write(path, contents()?).with_context(|| format!("cannot write {path:?}"))
}

/// A number to three digits or more, as in `1.25M`, `48.0k` and `0.310`.
pub fn quantity(number: f64) -> String {
    let (scaled, suffix) = match number {
        1e9.. => (number / 1e9, "G"),
        1e6.. => (number / 1e6, "M"),
        1e4.. => (number / 1e3, "k"),
        _ => (number, ""),
    };
    let decimals = match scaled {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    format!("{scaled:.decimals$}{suffix}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checking_a_path_neither_leaves_nor_changes_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let [new, old, lost] = ["new", "old", "no/such"].map(|name| folder.path().join(name));
        fs::write(&old, "kept").unwrap();
        check_writable([&Some(new.clone()), &Some(old.clone())]).unwrap();
        assert_eq!((new.exists(), fs::read_to_string(old).unwrap().as_str()), (false, "kept"));
        assert!(check_writable([&Some(lost)]).is_err());
    }
}
