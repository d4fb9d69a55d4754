//! What the kernel still holds of a socket's output.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// The bytes written that the peer has yet to take.
pub fn undelivered_bytes(socket: impl AsFd) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open for as long as it is borrowed, and this request writes one `int` at the address
    // that it is given. `SIOCOUTQ` has the same number.
    let result = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(bytes as usize) }
}
