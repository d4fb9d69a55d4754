//! Reaches a running server and asks for its statistics, for `ostia top` and `ostia check`.
//!
//! Invariant: whatever the server says leaves here as printable ASCII, so it cannot steer a terminal.

pub mod binary;
pub mod resp;
pub mod text;

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

const TIMEOUT: Duration = Duration::from_secs(2);
/// Far above any real reply; it bounds what a wrong address can make us read.
const MAX_REPLY_BYTES: u64 = 16 << 20;

pub enum TargetAddress {
    Tcp(Vec<SocketAddr>),
    Unix(PathBuf),
}

pub type ClientTls = (Arc<ClientConfig>, ServerName<'static>);

/// Where the server is and how to get in.
pub struct Target {
    /// The address as it was typed, without any password.
    pub label: String,
    pub address: TargetAddress,
    pub tls: Option<ClientTls>,
    /// User and password.
    pub login: Option<(String, String)>,
}

impl Target {
    /// For a server that has asked for a login.
    fn required_login(&self) -> io::Result<&(String, String)> {
        self.login.as_ref().ok_or_else(|| denied("the server wants a login; give --user and OSTIA_PASSWORD"))
    }
}

fn denied(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, reason)
}

fn wrong_password() -> io::Error {
    denied("the user or password is wrong")
}

/// Figures or settings by name.
#[derive(Clone, Default)]
pub struct Stats(BTreeMap<String, String>);

impl Stats {
    pub fn insert(&mut self, name: &str, value: &str) {
        self.0.insert(name.to_owned(), value.to_owned());
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn is(&self, name: &str, value: &str) -> bool {
        self.text(name) == Some(value)
    }

    pub fn number(&self, name: &str) -> Option<f64> {
        let number: f64 = self.text(name)?.parse().ok()?;
        (number.is_finite() && number >= 0.0).then_some(number)
    }

    pub fn count(&self, name: &str) -> f64 {
        self.number(name).unwrap_or(0.0)
    }

    /// The rest of each name that starts so, with its value.
    pub fn under(&self, start: &str) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(move |(name, value)| Some((name.strip_prefix(start)?, value.as_str())))
    }

    /// From words like `name=value`.
    #[cfg(test)]
    pub fn of(words: &str) -> Self {
        let pairs = words.split_whitespace().filter_map(|pair| pair.split_once('='));
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }
}

fn printable(bytes: &[u8]) -> String {
    bytes.escape_ascii().to_string()
}

trait Transport: Read + Write + Send {}
impl<T: Read + Write + Send> Transport for T {}

struct Connection(io::Take<BufReader<Box<dyn Transport>>>);

impl Connection {
    fn open(target: &Target) -> io::Result<Self> {
        let mut stream = socket(&target.address)?;
        if let Some((config, name)) = &target.tls {
            let session = ClientConnection::new(config.clone(), name.clone());
            stream = Box::new(StreamOwned::new(session.map_err(io::Error::other)?, stream));
        }
        Ok(Self(BufReader::new(stream).take(0)))
    }

    fn send(&mut self, request: &[u8]) -> io::Result<()> {
        self.0.set_limit(MAX_REPLY_BYTES);
        let stream = self.0.get_mut().get_mut();
        stream.write_all(request).and_then(|()| stream.flush()).map_err(explained)
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line).map_err(explained)?;
        if line.ends_with(b"\n") { Ok(printable(line.trim_ascii_end())) } else { Err(ended()) }
    }

    fn bytes(&mut self, count: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.0.by_ref().take(count).read_to_end(&mut bytes).map_err(explained)?;
        if bytes.len() as u64 == count { Ok(bytes) } else { Err(ended()) }
    }
}

fn ended() -> io::Error {
    io::Error::other("the server closed the connection (if it uses TLS, give --tls-ca)")
}

fn explained(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::other("the server does not answer"),
        io::ErrorKind::ConnectionReset => ended(),
        io::ErrorKind::InvalidData => io::Error::new(error.kind(), crate::certificates::explain(&error)),
        _ => error,
    }
}

fn socket(address: &TargetAddress) -> io::Result<Box<dyn Transport>> {
    match address {
        TargetAddress::Unix(path) => {
            let stream = UnixStream::connect(path)?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            Ok(Box::new(stream))
        }
        TargetAddress::Tcp(addresses) => {
            let mut attempt = Err(io::ErrorKind::AddrNotAvailable.into());
            for address in addresses {
                attempt = attempt.or_else(|_| TcpStream::connect_timeout(address, TIMEOUT));
            }
            let stream = attempt?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            Ok(Box::new(stream))
        }
    }
}
