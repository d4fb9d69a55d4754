//! Connections: opening them, and moving bytes over many at once.

pub mod epoll;
pub mod identity;
pub mod tls;

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustls::ClientConnection;
use socket2::Socket;

use crate::options::Endpoint;
use crate::protocol::reply::{self, Kind, Stop};
use crate::protocol::{Protocol, request};

/// Moves bytes over a fixed set of connections, which are known by their index.
pub trait Transport {
    const NAME: &'static str;

    /// Where to append what `send` will send.
    fn outbox(&mut self, connection: usize) -> &mut Vec<u8>;

    /// Starts sending the outbox, now or at the next `wait`.
    fn send(&mut self, connection: usize) -> io::Result<()>;

    /// Returns when there may be something to receive, or after `timeout`.
    fn wait(&mut self, timeout: Duration) -> io::Result<()>;

    /// The next bytes that have arrived, until there are none without waiting again.
    fn receive(&mut self) -> io::Result<Option<(usize, &[u8])>>;
}

pub fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed a connection")
}

/// An error of one connection, after which a transport goes on with the others.
#[derive(Debug)]
pub struct Broken {
    connection: usize,
    cause: io::Error,
}

impl Broken {
    #[cold]
    pub fn error(connection: usize, cause: io::Error) -> io::Error {
        io::Error::new(cause.kind(), Self { connection, cause })
    }

    pub fn connection_of(error: &io::Error) -> Option<usize> {
        error.get_ref()?.downcast_ref::<Self>().map(|broken| broken.connection)
    }
}

impl fmt::Display for Broken {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.cause.fmt(out)
    }
}

impl std::error::Error for Broken {}

/// Repeats a call for as long as it is interrupted. That needs no signal handler: a socket with a
/// timeout also reports it after a stop and continue, or when io_uring has work for the thread.
pub fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// An open connection that is logged in and ready for load.
pub struct Connection {
    pub socket: Socket,
    pub tls: Option<Box<ClientConnection>>,
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).read(buffer),
            None => self.socket.read(buffer),
        }
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).write(bytes),
            None => self.socket.write(bytes),
        }
    }

    /// What TLS has yet to send goes out at the next read.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The value that answers a request, on a connection of its own.
pub fn ask_once(endpoint: &Endpoint, protocol: Protocol, request: &[u8], timeout: Duration) -> Result<Vec<u8>> {
    ask(&mut connect_blocking(endpoint, protocol, timeout)?, protocol, request)
}

/// One connection, whose reads and writes wait for up to `timeout`.
pub fn connect_blocking(endpoint: &Endpoint, protocol: Protocol, timeout: Duration) -> Result<Connection> {
    let connection = connect(endpoint, protocol, None, 1, timeout)?.remove(0);
    connection.socket.set_nonblocking(false)?;
    Ok(connection)
}

/// Opens `count` connections. Each has had a reply, so the server has accepted it.
pub fn connect(
    endpoint: &Endpoint,
    protocol: Protocol,
    setup: Option<&[u8]>,
    count: usize,
    timeout: Duration,
) -> Result<Vec<Connection>> {
    let tls = endpoint.tls.then(|| tls::Connector::new(endpoint)).transpose()?;
    let login = endpoint.authenticate.as_deref().map(|secret| request::login(protocol, secret)).transpose()?;
    let ping = request::ping(protocol);
    let greeting = [login.as_deref(), Some(&ping), setup];
    let open = |_| {
        let socket = uninterrupted(|| open_socket(endpoint, timeout))?;
        let mut connection = Connection { socket, tls: tls.as_ref().map(tls::Connector::start).transpose()? };
        for request in greeting.into_iter().flatten() {
            ask(&mut connection, protocol, request)?;
        }
        connection.socket.set_nonblocking(true)?;
        Ok(connection)
    };
    (0..count).map(open).collect::<Result<_>>().with_context(|| format!("cannot connect to {endpoint}"))
}

fn open_socket(endpoint: &Endpoint, timeout: Duration) -> io::Result<Socket> {
    let socket = match &endpoint.unix_socket {
        Some(path) => Socket::from(UnixStream::connect(path)?),
        None => {
            let mut attempt = Err(io::Error::other("the name has no address"));
            for address in (endpoint.server.as_str(), endpoint.port).to_socket_addrs()? {
                attempt = attempt.or_else(|_| TcpStream::connect_timeout(&address, timeout));
            }
            let stream = attempt?;
            stream.set_nodelay(true)?;
            Socket::from(stream)
        }
    };
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    Ok(socket)
}

/// Sends a request whose reply is one element, which must not be a refusal. Returns its value, if it has one.
fn ask(stream: &mut (impl Read + Write), protocol: Protocol, request: &[u8]) -> Result<Vec<u8>> {
    const LONGEST_REPLY: usize = 16 << 20;
    stream.write_all(request)?;
    let mut input = Vec::new();
    loop {
        read_more(stream, &mut input)?;
        match reply::element(protocol, &input, None) {
            Ok(element) if (input.len() + 1..LONGEST_REPLY).contains(&element.len()) => {}
            Err(Stop::Incomplete) => {}
            Ok(element) if element.len() <= input.len() && matches!(element.kind, Kind::Status | Kind::Value) => {
                return Ok(input[element.header_len..][..element.value_len].to_vec());
            }
            _ => bail!(
                "the server answered {}; check --protocol (now {}) and --authenticate",
                quote(&input),
                protocol.name()
            ),
        }
    }
}

/// Waits for some bytes, and appends them to `input`.
fn read_more(stream: &mut impl Read, input: &mut Vec<u8>) -> Result<()> {
    let mut piece = [0; 4096];
    match uninterrupted(|| stream.read(&mut piece)) {
        Ok(0) => return Err(closed().into()),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!("the server does not answer"),
        read => input.extend_from_slice(&piece[..read?]),
    }
    Ok(())
}

/// The start of a server's bytes, safe to print.
pub fn quote(bytes: &[u8]) -> String {
    format!("\"{}\"", bytes[..bytes.len().min(120)].trim_ascii_end().escape_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Moves one byte at a time, and is interrupted before each.
    struct Interrupting {
        reply: &'static [u8],
        request: Vec<u8>,
        was_interrupted: bool,
    }

    impl Interrupting {
        fn interrupt(&mut self) -> io::Result<()> {
            self.was_interrupted = !self.was_interrupted;
            if self.was_interrupted { Err(io::Error::from_raw_os_error(libc::EINTR)) } else { Ok(()) }
        }
    }

    impl Read for Interrupting {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.interrupt()?;
            self.reply.read(&mut buffer[..1])
        }
    }

    impl Write for Interrupting {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.interrupt()?;
            self.request.write(&bytes[..1])
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn an_interrupted_greeting_goes_on() {
        let cases = [("VERSION 1\r\n", None), ("VERS", Some("closed")), ("ERROR\r\n", Some("answered \"ERROR\""))];
        for (reply, failure) in cases {
            let mut stream = Interrupting { reply: reply.as_bytes(), request: Vec::new(), was_interrupted: false };
            let result = ask(&mut stream, Protocol::Text, b"version\r\n");
            assert_eq!(stream.request, b"version\r\n", "{reply:?}");
            match failure {
                None => assert_eq!(result.unwrap(), b""),
                Some(reason) => assert!(result.unwrap_err().to_string().contains(reason), "{reply:?}"),
            }
        }
    }
}
