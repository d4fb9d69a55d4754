//! The saved file's folder: what else is in it, and what kind of mount it is.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statfs, statx};

use super::format::Unreadable;
use super::load::{LoadError, read_header};

/// The file that `path` becomes with a suffix.
pub fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// The names for files that could not be loaded, in the order in which they are used.
pub fn set_aside_names(path: &Path) -> impl Iterator<Item = PathBuf> {
    (1..).map(|number| beside(path, &format!(".set-aside-{number}")))
}

/// Fails if a new file could not be renamed to `path`.
pub fn check_replaceable(path: &Path) -> io::Result<()> {
    let Ok(file) = path.metadata() else { return Ok(()) };
    if !file.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let status = statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    if status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)) {
        return Err(io::Error::other(
            "it is mounted by itself and cannot be replaced; mount a folder, and name a file in it",
        ));
    }
    Ok(())
}

/// Removes one damaged save from a RAM disk, which is sized for few copies of the cache. Without one it gives `full`,
/// naming any file that the operator could remove. A good save, or another program's file, is never removed.
pub fn make_room(path: &Path, full: io::Error) -> io::Result<()> {
    let is_ram_disk = statfs(path.parent().unwrap_or(path)).is_ok_and(|disk| disk.f_type == libc::TMPFS_MAGIC);
    let set_aside: Vec<_> = set_aside_names(path).take_while(|name| name.is_file()).collect();
    match (set_aside.iter().rfind(|name| is_ram_disk && is_ours(name)), set_aside.first()) {
        (Some(damaged), _) => {
            fs::remove_file(damaged).inspect(|()| log::warn!("removed {damaged:?} to make room on the RAM disk"))
        }
        (None, Some(kept)) => Err(io::Error::new(full.kind(), format!("{full}; remove {kept:?} if it is not needed"))),
        (None, None) => Err(full),
    }
}

fn is_ours(path: &Path) -> bool {
    let header = File::open(path).map_err(LoadError::Io).and_then(|file| read_header(&file));
    matches!(header, Ok(_) | Err(LoadError::Unreadable(Unreadable::Damaged)))
}
