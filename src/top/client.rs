//! Asks a server for its statistics, over memcached's text protocol.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::sample::Stats;

const TIMEOUT: Duration = Duration::from_secs(2);
/// Far above any real reply; it bounds what a wrong address can make us read.
const MAX_REPLY_BYTES: u64 = 1 << 20;

pub enum Address {
    Tcp(Vec<std::net::SocketAddr>),
    Unix(std::path::PathBuf),
}

/// Where the server is and how to get in.
pub struct Target {
    /// The address as it was typed.
    pub label: String,
    pub address: Address,
    pub tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
    /// User and password.
    pub login: Option<(String, String)>,
}

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Client(BufReader<Box<dyn Stream>>);

impl Client {
    pub fn connect(target: &Target) -> io::Result<Self> {
        let mut stream = open(&target.address)?;
        if let Some((config, name)) = &target.tls {
            let session = ClientConnection::new(config.clone(), name.clone());
            stream = Box::new(StreamOwned::new(session.map_err(io::Error::other)?, stream));
        }
        let mut client = Self(BufReader::new(stream));
        if let Some((user, password)) = &target.login {
            let token = format!("{user} {password}");
            client.log_in(&token)?;
        }
        Ok(client)
    }

    /// A server without passwords would store the login as an item, so it is sent only on demand.
    fn log_in(&mut self, token: &str) -> io::Result<()> {
        match self.stats("stats") {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            other => return other.map(drop),
        }
        self.send(&format!("set auth 0 0 {}\r\n{token}", token.len()))?;
        match read_line(&mut self.0.by_ref().take(MAX_REPLY_BYTES))?.as_str() {
            "STORED" => Ok(()),
            _ => Err(io::Error::other("the user or password is wrong")),
        }
    }

    /// The connection can be used further only after the errors `Unsupported` and `PermissionDenied`.
    pub fn stats(&mut self, command: &str) -> io::Result<Stats> {
        self.send(command)?;
        let mut reply = self.0.by_ref().take(MAX_REPLY_BYTES);
        let mut stats = Stats::default();
        loop {
            let line = read_line(&mut reply)?;
            let unexpected = |kind| io::Error::new(kind, format!("`{command}` got {line:.80}"));
            match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
                ["END"] => return Ok(stats),
                ["STAT", name, value] => stats.insert(name, value),
                ["CLIENT_ERROR", "unauthenticated"] => {
                    let advice = "the server wants a login; give --user and OSTIA_PASSWORD";
                    return Err(io::Error::new(io::ErrorKind::PermissionDenied, advice));
                }
                ["ERROR" | "CLIENT_ERROR", ..] => return Err(unexpected(io::ErrorKind::Unsupported)),
                _ => return Err(unexpected(io::ErrorKind::InvalidData)),
            }
        }
    }

    fn send(&mut self, request: &str) -> io::Result<()> {
        let stream = self.0.get_mut();
        stream.write_all(format!("{request}\r\n").as_bytes())?;
        stream.flush()
    }
}

fn open(address: &Address) -> io::Result<Box<dyn Stream>> {
    match address {
        Address::Unix(path) => {
            let stream = UnixStream::connect(path)?;
            stream.set_read_timeout(Some(TIMEOUT))?;
            Ok(Box::new(stream))
        }
        Address::Tcp(addresses) => {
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

/// Everything that the server says passes through here and leaves as printable ASCII.
fn read_line(reply: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    match reply.read_until(b'\n', &mut line) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(io::Error::other("the server does not answer")),
        Err(error) => Err(error),
        Ok(_) if !line.ends_with(b"\n") => {
            Err(io::Error::other("the server closed the connection (if it uses TLS, give --tls-ca)"))
        }
        Ok(_) => Ok(line.trim_ascii_end().escape_ascii().to_string()),
    }
}
