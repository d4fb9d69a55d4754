//! Opens the listening sockets.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};

use crate::config::{Config, Endpoint};

/// As Redis has it: a peer that has died is given up ten minutes after it was last heard from.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(300)).with_interval(Duration::from_secs(100)).with_retries(3);

pub struct Listener {
    pub socket: Arc<Socket>,
    /// Its place in the configuration's `listen`.
    pub number: usize,
    /// A Unix socket's file. It goes when the listener does, unless another process serves on it.
    file: Option<PathBuf>,
    pub owns_file: bool,
}

impl Listener {
    pub fn accept(&self) -> Result<(Socket, SockAddr), Errno> {
        let accepted = self.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        accepted.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(path) = self.file.as_ref().filter(|_| self.owns_file)
            && let Err(error) = std::fs::remove_file(path)
        {
            log::debug!("cannot remove {path:?}: {error}");
        }
    }
}

/// Returns each loop's listeners, and writes the ports that were picked into the configuration.
pub fn open_all(config: &mut Config) -> io::Result<Vec<Vec<Listener>>> {
    let mut by_loop: Vec<Vec<Listener>> = (0..config.loops).map(|_| Vec::new()).collect();
    for (number, listen) in config.listen.iter_mut().enumerate() {
        let explain = |place: String| {
            move |error: io::Error| io::Error::new(error.kind(), format!("cannot listen on {place}: {error}"))
        };
        match &mut listen.endpoint {
            Endpoint::Tcp(address) => {
                for (loop_number, listeners) in by_loop.iter_mut().enumerate() {
                    let socket = open_tcp(address, loop_number == 0, config.backlog);
                    listeners.push(Listener {
                        socket: socket.map_err(explain(address.to_string()))?.into(),
                        owns_file: false,
                        number,
                        file: None,
                    });
                }
            }
            // These cannot be shared, so the first loop accepts and hands the connections round.
            Endpoint::Unix { path, mode } => {
                let socket = open_unix(path, *mode, config.backlog).map_err(explain(format!("{path:?}")))?;
                by_loop[0].push(Listener {
                    socket: socket.into(),
                    number,
                    file: Some(std::path::absolute(path)?),
                    owns_file: true,
                });
            }
        }
    }
    Ok(by_loop)
}

/// As [`open_all`], with sockets that another process has opened. Closing one would reset the connections in its queue,
/// so all are kept, whatever the number of loops.
pub fn inherit_all(config: &mut Config, sockets: Vec<(usize, OwnedFd)>) -> io::Result<Vec<Vec<Listener>>> {
    let mut by_loop: Vec<Vec<Listener>> = (0..config.loops).map(|_| Vec::new()).collect();
    let mut counts = vec![0; config.listen.len()];
    let differs = || io::Error::other("it would listen on other addresses; restart instead");
    for (number, socket) in sockets {
        let (socket, listen) = (Socket::from(socket), config.listen.get_mut(number).ok_or_else(differs)?);
        let file = match (&mut listen.endpoint, socket.local_addr()?.as_socket()) {
            (Endpoint::Tcp(address), Some(bound))
                if address.ip() == bound.ip() && [0, bound.port()].contains(&address.port()) =>
            {
                *address = bound;
                None
            }
            (Endpoint::Unix { path, .. }, None) => Some(path.clone()),
            _ => return Err(differs()),
        };
        by_loop[counts[number] % config.loops].push(Listener { socket: socket.into(), number, file, owns_file: false });
        counts[number] += 1;
    }
    if counts.contains(&0) { Err(differs()) } else { Ok(by_loop) }
}

fn open_tcp(address: &mut SocketAddr, is_first: bool, backlog: i32) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(*address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    // Accepted sockets inherit these.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    // Loopback has no congestion, but a system that defaults to BBR would still pace large replies.
    if address.ip().is_loopback()
        && let Err(error) = socket.set_tcp_congestion(b"reno")
    {
        log::debug!("keeping the system's congestion control on {address}: {error}");
    }
    // With SO_REUSEPORT from the start, we would silently share the port with another instance.
    socket.set_reuse_port(!is_first)?;
    socket.bind(&(*address).into())?;
    socket.listen(backlog)?;
    socket.set_reuse_port(true)?;
    *address = socket.local_addr()?.as_socket().expect("a TCP socket has an IP address");
    Ok(socket)
}

fn open_unix(path: &Path, mode: u32, backlog: i32) -> io::Result<Socket> {
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    if is_socket && UnixStream::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
        std::fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    // Nobody can connect before `listen`, so the wrong mode is never exposed.
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode))?;
    socket.listen(backlog)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpStream};

    use super::*;

    #[test]
    fn an_accepted_connection_is_probed_after_five_minutes() {
        let mut address = (Ipv4Addr::LOCALHOST, 0).into();
        let listener = open_tcp(&mut address, true, 1).unwrap();
        listener.set_nonblocking(false).unwrap();
        let _client = TcpStream::connect(address).unwrap();
        let (socket, _) = listener.accept().unwrap();
        assert!(socket.keepalive().unwrap());
        let times = [socket.tcp_keepalive_time(), socket.tcp_keepalive_interval()].map(|time| time.unwrap().as_secs());
        assert_eq!((times, socket.tcp_keepalive_retries().unwrap()), ([300, 100], 3));
    }
}
