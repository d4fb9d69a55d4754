//! A replica's thread: it connects to the primary, logs in, follows, and tries again when that ends.

use std::any::Any;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use rustls::pki_types::ServerName;
use rustls::{ClientConnection, StreamOwned};

use super::applier::Applier;
use super::foreign;
use super::role::{self, Succession};
use crate::certificates;
use crate::config::Endpoint;
use crate::instance::Instance;
use crate::instance::replication::{Access, LinkPhase, LinkReport, VERSION};
use crate::primary::{Address, Secrets};
use crate::store::{FeedPosition, Role, Worker};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// A primary sends something ten times a second.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// The wait between attempts doubles from the first of these to the second.
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_secs(1);
const READ_BYTES: usize = 256 << 10;
const MAX_LINE_BYTES: u64 = 1024;

pub trait Transport: Read + Write + Send {}
impl<T: Read + Write + Send> Transport for T {}

/// One connection to the primary.
pub struct Link<'a> {
    pub instance: &'a Arc<Instance>,
    /// It blocks. A read gives up after a second, and the stream ends when the role changes.
    pub stream: BufReader<Box<dyn Transport>>,
    /// What the follower of a foreign primary keeps from one connection to the next.
    pub resume_point: &'a mut Option<Box<dyn Any + Send>>,
    /// That of the role which it serves.
    number: u64,
}

fn take_turn(instance: &Instance) -> MutexGuard<'_, ()> {
    instance.replication.link_turn.lock().expect("a panic ends the process")
}

pub(super) fn take_up_role(instance: &Arc<Instance>, number: u64) {
    let (replication, turn) = (&instance.replication, take_turn(instance));
    let Some(primary) = replication.wanted(number) else { return };
    match &primary {
        None => role::promote(instance, Succession::Forced),
        Some(_) => role::demote(instance),
    }
    replication.settle(number, instance.clock.now().ms);
    drop(turn);
    match primary {
        None => log::info!("this server is now a primary"),
        Some(primary) => keep_following(instance, number, &primary),
    }
}

fn keep_following(instance: &Arc<Instance>, number: u64, primary: &Address) {
    log::info!("this server is now a replica of {primary}");
    let (replication, mut resume_point, mut retry) = (&instance.replication, None, FIRST_RETRY);
    while replication.wanted(number).is_some() {
        let began = Instant::now();
        let error = attempt(instance, number, primary, &mut resume_point).err();
        let error = error.unwrap_or_else(|| io::Error::other("the primary has stopped"));
        let (fault, is_final) = (explained(&error), error.kind() == ErrorKind::Unsupported);
        if !replication.attach(number, None) {
            return;
        }
        replication.report(number, |link| {
            if link.fault.as_ref() != Some(&fault) {
                log::warn!("no link to the primary {primary}: {fault}");
            }
            if link.phase == LinkPhase::Up {
                link.down_since_ms = Some(instance.clock.now().ms);
            }
            (link.phase, link.fault) = (LinkPhase::Connecting, Some(fault));
        });
        if is_final {
            return;
        }
        retry = if began.elapsed() > LAST_RETRY { FIRST_RETRY } else { (2 * retry).min(LAST_RETRY) };
        // Each attempt would cost the primary another copy.
        let is_hopeless = error.kind() == ErrorKind::OutOfMemory;
        std::thread::sleep(if is_hopeless { LONGEST_SILENCE } else { retry });
    }
}

/// Part of it may be the primary's words.
fn explained(error: &io::Error) -> String {
    let text = match error.kind() {
        ErrorKind::WouldBlock => "it does not answer".into(),
        ErrorKind::UnexpectedEof => "it has closed the connection".into(),
        _ => certificates::explain(error),
    };
    text.chars().map(|letter| if letter == ' ' || letter.is_ascii_graphic() { letter } else { '?' }).collect()
}

fn connect(primary: &Address) -> io::Result<TcpStream> {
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

/// Returns `Ok` if the primary has ended the stream.
fn attempt(
    instance: &Arc<Instance>,
    number: u64,
    primary: &Address,
    resume_point: &mut Option<Box<dyn Any + Send>>,
) -> io::Result<()> {
    // A change of role can interrupt a socket, but not the making of one. So the turn is taken only afterwards.
    let socket = connect(primary)?;
    let _turn = take_turn(instance);
    if !instance.replication.attach(number, Some(socket.try_clone()?.into())) {
        return Ok(());
    }
    let credentials = &instance.config.primary_credentials;
    let Secrets { login, tls } = credentials.secrets();
    let stream: Box<dyn Transport> = match tls {
        None => Box::new(socket),
        Some(config) => {
            let name = credentials.tls_name.clone().map_or_else(|| ServerName::try_from(primary.host.clone()), Ok);
            let session = ClientConnection::new(config, name.map_err(io::Error::other)?).map_err(io::Error::other)?;
            Box::new(StreamOwned::new(session, socket))
        }
    };
    let mut link = Link { instance, stream: BufReader::new(stream), resume_point, number };
    link.log_in(login)?;
    match link.ask_for_stream()? {
        reply if reply == "+OK" => {
            role::set(instance, Role::Replica);
            *link.resume_point = None;
            apply(instance, &mut link.stream, |applier| report_progress(instance, number, applier))
        }
        reply if reply.starts_with("-ERR unknown command") => {
            role::set(instance, Role::Importer);
            foreign::follow(&mut link)
        }
        reply => Err(io::Error::other(format!("it answers {}", reply.trim_start_matches('-')))),
    }
}

fn report_progress(instance: &Instance, number: u64, applier: &Applier) {
    instance.replication.report(number, |link| {
        link.heard_ms = instance.clock.now().ms;
        if let Some(offset) = applier.offset() {
            note_up(link);
            link.offset = offset;
        } else if applier.is_copying() {
            note_copying(link);
        }
    });
}

fn note_copying(link: &mut LinkReport) {
    if link.phase != LinkPhase::Copying {
        log::info!("taking a copy of the primary");
    }
    (link.phase, link.offset) = (LinkPhase::Copying, 0);
}

fn note_up(link: &mut LinkReport) {
    if link.phase != LinkPhase::Up {
        log::info!("following the primary");
    }
    (link.phase, link.fault) = (LinkPhase::Up, None);
}

/// Makes the store a copy of the one that [feeds](super::feed) the stream, until that ends the stream. Reads of the
/// stream block. Afterwards the store is a replica with no link: [promote](super::promote) it, and open its access.
pub fn follow(instance: &Instance, stream: impl Read + Write) -> io::Result<()> {
    let _turn = take_turn(instance);
    role::demote(instance);
    apply(instance, &mut BufReader::new(stream), |_| ())
}

fn apply<S: Read + Write>(
    instance: &Instance,
    stream: &mut BufReader<S>,
    progress: impl Fn(&Applier),
) -> io::Result<()> {
    let (mut applier, mut buffer, mut len, mut heard_at) =
        (Applier::new(instance), vec![0; READ_BYTES], 0, Instant::now());
    while !applier.has_ended() {
        // A long message gets its room only as it comes.
        if buffer.len() - len < READ_BYTES / 4 {
            buffer.resize(len + len / 2, 0);
        }
        match stream.read(&mut buffer[len..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(read) => len += read,
            Err(error) if is_pause(&error) && heard_at.elapsed() < LONGEST_SILENCE => continue,
            Err(error) => return Err(error),
        }
        let applied = applier.apply(&buffer[..len])?;
        heard_at = Instant::now();
        if applied > 0 {
            buffer.copy_within(applied..len, 0);
            len -= applied;
            if buffer.len() > 4 * READ_BYTES && len < READ_BYTES / 2 {
                buffer.truncate(READ_BYTES);
                buffer.shrink_to_fit();
            }
        }
        // Sentinel must be shown an offset before `WAIT` can count on it.
        progress(&applier);
        if let Some(answer) = applier.answer() {
            stream.get_mut().write_all(&answer).and_then(|()| stream.get_mut().flush())?;
        }
    }
    Ok(())
}

pub(super) fn request(words: &[&[u8]]) -> Vec<u8> {
    let mut request = format!("*{}\r\n", words.len()).into_bytes();
    words.iter().for_each(|word| request.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat()));
    request
}

pub(super) fn is_pause(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl Link<'_> {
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

    fn ask_for_stream(&mut self) -> io::Result<String> {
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
