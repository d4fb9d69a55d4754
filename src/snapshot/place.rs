//! The saved file's folder: what else is in it, and what kind of mount it is.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statfs, statx};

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

/// Removes one file to make room for a save, and returns whether there was one.
///
/// A RAM disk is sized for one copy of the cache, and nobody keeps anything of lasting worth on it. Elsewhere nothing is
/// removed.
pub fn make_room(path: &Path, keeps_last_save: bool) -> bool {
    let is_ram_disk = statfs(path.parent().unwrap_or(path)).is_ok_and(|disk| disk.f_type == libc::TMPFS_MAGIC);
    let set_aside = set_aside_names(path).take_while(|name| name.exists()).last();
    let victim = set_aside.or((!keeps_last_save).then(|| path.to_owned())).filter(|_| is_ram_disk);
    let removed = victim.filter(|victim| fs::remove_file(victim).is_ok());
    removed.inspect(|victim| log::warn!("removed {victim:?} to make room on the RAM disk")).is_some()
}
