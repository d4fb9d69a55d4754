//! Writes the chunks of one save to a new file, and puts that in the old one's place only when it is whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::format::{CHUNK_HEADER_BYTES, HEADER_BYTES, Header};

/// The file that `path` becomes with a suffix.
pub fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Removed if it is dropped unfinished.
pub struct Draft {
    file: File,
    path: PathBuf,
    header: Header,
}

impl Draft {
    pub fn create(target: &Path, header: Header) -> io::Result<Self> {
        let path = beside(target, ".new");
        // Opening what a crash left would keep its permissions, or follow a link.
        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let mut draft = Self { file, path, header: Header { file_bytes: HEADER_BYTES as u64, ..header } };
        draft.file.write_all(&[0; HEADER_BYTES])?;
        Ok(draft)
    }

    pub fn append(&mut self, records: &[u8]) -> io::Result<()> {
        if !records.is_empty() {
            self.file.write_all(&self.header.chunk_header(self.header.file_bytes, records))?;
            self.file.write_all(records)?;
            self.header.file_bytes += (CHUNK_HEADER_BYTES + records.len()) as u64;
        }
        Ok(())
    }

    /// Returns the file's size.
    pub fn finish(self, target: &Path) -> io::Result<u64> {
        self.file.write_all_at(&self.header.encode(), 0)?;
        self.file.sync_all()?;
        fs::rename(&self.path, target)?;
        File::open(target.parent().unwrap_or(target))?.sync_all()?;
        Ok(self.header.file_bytes)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // After `finish` there is nothing by this name.
        let _ = fs::remove_file(&self.path);
    }
}
