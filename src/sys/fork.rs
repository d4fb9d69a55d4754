//! `fork`, for a process that has not started a thread yet.

use std::io;

#[derive(PartialEq)]
pub enum Side {
    Parent,
    Child,
}

/// Forks, or fails if the process has a second thread.
pub fn fork() -> io::Result<Side> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("threads are already running"));
    }
    // SAFETY: the caller is the only thread, as just counted, and only it could start another.
    // So the child inherits no lock that another thread holds, and may run any code.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => Ok(Side::Child),
        _ => Ok(Side::Parent),
    }
}
