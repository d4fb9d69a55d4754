//! The files of passwords and certificates, which a running server reads again.

use std::path::Path;

/// Refuses a pipe. Opening one waits for a writer, and would hold up signals or a loop meanwhile.
pub fn check_rereadable(path: &Path) -> Result<(), String> {
    if path.metadata().is_ok_and(|file| !file.is_file()) {
        return Err(format!("{} is not a regular file, so it cannot be read again", path.display()));
    }
    Ok(())
}
