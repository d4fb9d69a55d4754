//! The files that the command line names: where they are, and those of passwords and certificates, which a running
//! server reads again.
//!
//! The process that an upgrade starts may be in another folder, and no longer root. So it is told where the first one
//! began, and what the secret files held when they were last read.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock};

static FIRST_FOLDER: OnceLock<Option<PathBuf>> = OnceLock::new();
static SECRETS: Mutex<Secrets> = Mutex::new(Secrets { last_read: BTreeMap::new(), is_inheriting: false });

struct Secrets {
    last_read: BTreeMap<PathBuf, Vec<u8>>,
    /// This process is taking over from another, and has yet to read its command line.
    is_inheriting: bool,
}

fn secrets() -> MutexGuard<'static, Secrets> {
    SECRETS.lock().expect("nothing panics while it holds the secret files")
}

/// Call it before the process changes its folder.
pub fn first_folder() -> Option<PathBuf> {
    FIRST_FOLDER.get_or_init(|| std::env::current_dir().ok()).clone()
}

pub fn absolute(path: &Path) -> io::Result<PathBuf> {
    match first_folder().filter(|_| !path.as_os_str().is_empty()) {
        Some(folder) => std::path::absolute(folder.join(path)),
        None => std::path::absolute(path),
    }
}

/// Refuses a pipe. Opening one waits for a writer, and would hold up signals or a loop meanwhile.
pub fn check_rereadable(path: &Path) -> Result<(), String> {
    if path.metadata().is_ok_and(|file| !file.is_file()) {
        return Err(format!("{} is not a regular file, so it cannot be read again", path.display()));
    }
    Ok(())
}

pub fn read_secret(path: &Path) -> io::Result<Vec<u8>> {
    let inherited = Some(secrets())
        .filter(|secrets| secrets.is_inheriting)
        .and_then(|secrets| secrets.last_read.get(path).cloned());
    let read = match inherited {
        Some(contents) if check_rereadable(path).is_err() => return Ok(contents),
        _ => std::fs::read(path),
    };
    match (read, inherited) {
        (Err(error), Some(contents)) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound) => {
            log::info!("using {path:?} as it was last read, since it cannot be read now: {error}");
            Ok(contents)
        }
        (read, _) => read.inspect(|contents| _ = secrets().last_read.insert(path.into(), contents.clone())),
    }
}

pub fn remembered() -> BTreeMap<PathBuf, Vec<u8>> {
    secrets().last_read.clone()
}

/// Until [`end_inheriting`], these stand in for files that cannot be read.
pub fn inherit(folder: PathBuf, files: impl Iterator<Item = (PathBuf, Vec<u8>)>) {
    FIRST_FOLDER.get_or_init(|| folder.is_absolute().then_some(folder));
    *secrets() = Secrets { last_read: files.collect(), is_inheriting: true };
}

pub fn end_inheriting() {
    secrets().is_inheriting = false;
}
