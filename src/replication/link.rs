//! One connection from a replica to its primary: connecting, TLS, logging in and asking for the stream.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::pki_types::ServerName;
use rustls::{ClientConnection, StreamOwned};

use super::role;
use crate::config::Endpoint;
use crate::instance::Instance;
use crate::instance::replication::{Access, LinkPhase, LinkReport, VERSION};
use crate::primary::{Address, Secrets};
use crate::store::{FeedPosition, Worker};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// A primary sends something ten times a second.
pub(super) const LONGEST_SILENCE: Duration = Duration::from_secs(10);
const MAX_LINE_BYTES: u64 = 1024;

pub trait Transport: Read + Write + Send {}
impl<T: Read + Write + Send> Transport for T {}

/// One connection to the primary.
pub struct Link<'a> {
    pub instance: &'a Arc<Instance>,
    /// It blocks. A read gives up after a second, and the stream ends when the role changes.
    pub stream: BufReader<Box<dyn Transport>>,
    /// The number of the role that it serves.
    number: u64,
}

pub(super) fn connect(primary: &Address) -> io::Result<TcpStream> {
    let mut attempt = Err(ErrorKind::AddrNotAvailable.into());
    for address in (primary.host.as_str(), primary.port).to_socket_addrs()? {
        attempt = attempt.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    let socket = attempt?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(READ_TIMEOUT))?;
    socket.set_write_timeout(Some(LONGEST_SILENCE))?;
    Ok(socket)
}

pub(super) fn note_copying(link: &mut LinkReport) {
    if link.phase != LinkPhase::Copying {
        log::info!("taking a copy of the primary");
    }
    (link.phase, link.offset) = (LinkPhase::Copying, 0);
}

pub(super) fn note_up(link: &mut LinkReport) {
    if link.phase != LinkPhase::Up {
        log::info!("following the primary");
    }
    (link.phase, link.fault) = (LinkPhase::Up, None);
}

pub(super) fn request(words: &[&[u8]]) -> Vec<u8> {
    let mut request = format!("*{}\r\n", words.len()).into_bytes();
    words.iter().for_each(|word| request.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat()));
    request
}

pub(super) fn is_pause(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl<'a> Link<'a> {
    /// Starts TLS on the socket if that is configured, and logs in. `number` is that of the role which the link serves.
    pub fn open(instance: &'a Arc<Instance>, number: u64, primary: &Address, socket: TcpStream) -> io::Result<Self> {
        let credentials = &instance.config.primary_credentials;
        let Secrets { login, tls } = credentials.secrets();
        let stream: Box<dyn Transport> = match tls {
            None => Box::new(socket),
            Some(config) => {
                let name = credentials.tls_name.clone().map_or_else(|| ServerName::try_from(primary.host.clone()), Ok);
                let session =
                    ClientConnection::new(config, name.map_err(io::Error::other)?).map_err(io::Error::other)?;
                Box::new(StreamOwned::new(session, socket))
            }
        };
        let mut link = Self { instance, stream: BufReader::new(stream), number };
        link.log_in(login)?;
        Ok(link)
    }

    /// Sends a command, and returns the first line of the reply with its marker.
    pub fn call(&mut self, words: &[&[u8]]) -> io::Result<String> {
        let (began, mut line) = (Instant::now(), Vec::new());
        let may_retry = |error: &io::Error| is_pause(error) && began.elapsed() < LONGEST_SILENCE;
        self.stream.get_mut().write_all(&request(words)).and_then(|()| self.stream.get_mut().flush())?;
        while let Err(error) = (&mut self.stream).take(MAX_LINE_BYTES - line.len() as u64).read_until(b'\n', &mut line)
        {
            if !may_retry(&error) {
                return Err(error);
            }
        }
        match line.strip_suffix(b"\n") {
            Some(line) => Ok(String::from_utf8_lossy(line.trim_ascii_end()).into()),
            None => Err(io::Error::other("it has closed the connection (if it uses TLS, give --primary-tls-ca)")),
        }
    }

    /// A primary that wants no login is followed whatever it says to one.
    fn log_in(&mut self, login: Option<[Vec<u8>; 2]>) -> io::Result<()> {
        if let Some([user, password]) = &login {
            self.call(&[b"AUTH", user, password])?;
        }
        match (self.call(&[b"PING"])?.starts_with("-NOAUTH"), login) {
            (false, _) => Ok(()),
            (true, None) => Err(io::Error::other("it wants a login; give --primary-auth-file")),
            (true, Some(_)) => Err(io::Error::other("it refuses the login in --primary-auth-file")),
        }
    }

    pub fn ask_for_stream(&mut self) -> io::Result<String> {
        let FeedPosition { history, offset } = self.instance.store.feed().end();
        let numbers = [VERSION, history, offset, self.listening_port().into()].map(|number| number.to_string());
        let host = self.instance.config.replica_announce.as_ref().map(|address| &address.host);
        let words = numbers.iter().chain(host).map(String::as_bytes);
        self.call(&[&b"OSTIASYNC"[..]].into_iter().chain(words).collect::<Vec<_>>())
    }

    /// Where others reach this server: on a port that has TLS if the link does, and that speaks Redis's protocol.
    pub fn listening_port(&self) -> u16 {
        let config = &self.instance.config;
        let has_tls = config.primary_credentials.secrets().tls.is_some();
        let ports = config.listen.iter().filter_map(|listen| match listen.endpoint {
            Endpoint::Tcp(address) => Some((!listen.speaks.includes_resp(), listen.tls != has_tls, address.port())),
            Endpoint::Unix { .. } => None,
        });
        let best = ports.min_by_key(|&(lacks_resp, differs, _)| (lacks_resp, differs)).map_or(0, |(.., port)| port);
        config.replica_announce.as_ref().map_or(best, |address| address.port)
    }
}

/// For the follower of a foreign primary.
impl Link<'_> {
    pub fn is_cancelled(&self) -> bool {
        self.instance.replication.wanted(self.number).is_none()
    }

    /// Empties every database. Clients are told that the server is loading until [`Self::end_copy`].
    pub fn begin_copy(&self) {
        self.instance.replication.report(self.number, note_copying);
        role::begin_copy(self.instance, &mut Worker::new(&self.instance.store, &self.instance.clock));
    }

    /// Also for a link that has resumed.
    pub fn end_copy(&self) {
        self.instance.replication.set_access(Access::ReadOnly);
        self.instance.replication.report(self.number, note_up);
    }

    /// Call it whenever the primary has been heard.
    pub fn set_offset(&self, offset: u64) {
        let now_ms = self.instance.clock.now().ms;
        self.instance.replication.report(self.number, |link| (link.offset, link.heard_ms) = (offset, now_ms));
    }
}
