//! What the kernel knows of a socket's peer.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

/// The bytes written that the peer has yet to take.
pub fn undelivered_bytes(socket: impl AsFd) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open for as long as it is borrowed, and this request writes one `int` at the address
    // that it is given. `SIOCOUTQ` has the same number.
    let result = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(bytes as usize) }
}

/// Whether the peer has closed its side, or the connection has failed. It never waits. The answer means nothing if the
/// descriptor has been closed meanwhile.
pub fn has_hung_up(fd: RawFd) -> bool {
    let mut asked = libc::pollfd { fd, events: libc::POLLRDHUP, revents: 0 };
    // SAFETY: this reads and writes the one record that it is given, and changes nothing of whatever `fd` names.
    unsafe { libc::poll(&raw mut asked, 1, 0) > 0 }
}
