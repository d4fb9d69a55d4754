//! Tells systemd, if it has started us, how the service stands.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(1);

/// `lines` are as in sd_notify(3).
pub fn send(lines: &str) -> io::Result<()> {
    let Some(place) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match place.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(&place)?,
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.send_to_addr(lines.as_bytes(), &address).map(drop)
}

/// Says that the server serves. `systemctl status` shows the note, which has no line break.
pub fn ready(note: &str) {
    if let Err(error) = send(&format!("READY=1\nSTATUS=version {}{note}", crate::VERSION)) {
        log::warn!("cannot notify systemd: {error}");
    }
}
