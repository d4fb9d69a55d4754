//! Writes the chunks of one save to a new file, and puts that in the old one's place only when it is whole.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::folder::{beside, make_room};
use super::format::{CHUNK_HEADER_BYTES, FileHeader, HEADER_BYTES};

/// Removed if it is dropped unfinished.
pub struct PendingFile {
    file: File,
    path: PathBuf,
    target: PathBuf,
    header: FileHeader,
}

impl PendingFile {
    pub fn create(target: &Path, header: FileHeader) -> io::Result<Self> {
        let path = beside(target, ".new");
        // Opening what a crash left would keep its permissions, or follow a link.
        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        Ok(Self {
            file,
            path,
            target: target.to_owned(),
            header: FileHeader { file_bytes: HEADER_BYTES as u64, ..header },
        })
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        loop {
            match self.file.write_all_at(bytes, offset) {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => make_room(&self.target, error)?,
                outcome => return outcome,
            }
        }
    }

    pub fn append(&mut self, records: &[u8]) -> io::Result<()> {
        if !records.is_empty() {
            let offset = self.header.file_bytes;
            self.write_at(&self.header.chunk_header(offset, records), offset)?;
            self.write_at(records, offset + CHUNK_HEADER_BYTES as u64)?;
            self.header.file_bytes += (CHUNK_HEADER_BYTES + records.len()) as u64;
        }
        Ok(())
    }

    /// Returns the file's size.
    pub fn finish(self) -> io::Result<u64> {
        let target = &self.target;
        self.write_at(&self.header.encode(), 0)?;
        self.file.sync_all()?;
        fs::rename(&self.path, target)?;
        File::open(target.parent().unwrap_or(target))?.sync_all()?;
        Ok(self.header.file_bytes)
    }
}

impl Drop for PendingFile {
    fn drop(&mut self) {
        // After `finish` there is nothing by this name.
        let _ = fs::remove_file(&self.path);
    }
}
