//! `-P`: a file that holds our process id while we run.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// Removes the file when dropped.
pub struct PidFile(PathBuf);

fn own_pid_line() -> String {
    format!("{}\n", std::process::id())
}

impl PidFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        fs::write(path, own_pid_line())?;
        Ok(Self(path.to_owned()))
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        // A successor may have started while we were stopping; the file is then its own.
        if fs::read_to_string(&self.0).is_ok_and(|line| line == own_pid_line())
            && let Err(error) = fs::remove_file(&self.0)
        {
            log::warn!("cannot remove {}: {error}", self.0.display());
        }
    }
}
