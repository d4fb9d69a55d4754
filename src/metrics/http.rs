//! Serves GET and HEAD on a thread of its own. httparse reads the requests.
//!
//! A connection carries one request. There are few of them and each has a deadline, so a stuck scraper holds up
//! neither the cache nor other scrapers. The blocking HTTP servers on offer spin or stop when descriptors run out.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};

const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
const DEADLINE: Duration = Duration::from_secs(10);
/// How often deadlines are checked, and accepting is tried again after it failed.
const RETRY: Duration = Duration::from_millis(250);
const LAST_REQUESTS: Duration = Duration::from_secs(1);

/// Gives the status, such as `200 OK`, and the text for a path.
pub type Pages = Box<dyn Fn(&str) -> (&'static str, String) + Send>;

/// Steers the thread.
pub struct Switch {
    waker: Waker,
    is_accepting: AtomicBool,
    /// It has a connection, or may be taking one.
    is_busy: AtomicBool,
}

impl Switch {
    pub fn set_accepting(&self, is_accepting: bool) {
        self.is_accepting.store(is_accepting, SeqCst);
        self.waker.wake().expect("an eventfd can be written");
    }

    pub fn await_idle(&self) {
        let began = Instant::now();
        while self.is_busy.load(SeqCst) && began.elapsed() < LAST_REQUESTS {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Serves whenever it is switched on, until the process ends.
pub fn spawn(listener: std::net::TcpListener, pages: Pages) -> io::Result<Arc<Switch>> {
    listener.set_nonblocking(true)?;
    let (mut listener, poll) = (TcpListener::from_std(listener), Poll::new()?);
    poll.registry().register(&mut listener, Token(0), Interest::READABLE)?;
    let waker = Waker::new(poll.registry(), Token(0))?;
    let switch = Arc::new(Switch { waker, is_accepting: false.into(), is_busy: false.into() });
    let shared = Arc::clone(&switch);
    std::thread::Builder::new().name("ostia-metrics".into()).spawn(move || serve(poll, &listener, &pages, &shared))?;
    Ok(switch)
}

fn serve(mut poll: Poll, listener: &TcpListener, pages: &Pages, switch: &Switch) {
    let mut events = Events::with_capacity(MAX_CONNECTIONS);
    let mut exchanges = Vec::<Exchange>::new();
    loop {
        switch.is_busy.store(true, SeqCst);
        // With so few sockets it is simplest to try them all on any event.
        let accept_failed = loop {
            exchanges.retain_mut(|exchange| exchange.goes_on(pages));
            if !switch.is_accepting.load(SeqCst) {
                break false;
            }
            match listener.accept() {
                Ok((stream, _)) => {
                    if exchanges.len() == MAX_CONNECTIONS {
                        exchanges.remove(0);
                    }
                    exchanges.extend(Exchange::begin(&poll, stream));
                }
                Err(error) => break error.kind() != io::ErrorKind::WouldBlock,
            }
        };
        switch.is_busy.store(!exchanges.is_empty(), SeqCst);
        if let Err(error) = poll.poll(&mut events, (accept_failed || !exchanges.is_empty()).then_some(RETRY)) {
            assert_eq!(error.kind(), io::ErrorKind::Interrupted, "epoll: {error}");
        }
    }
}

struct Exchange {
    stream: TcpStream,
    deadline: Instant,
    request: Vec<u8>,
    /// What is left of the response, once there is one.
    unsent: Option<Vec<u8>>,
}

impl Exchange {
    fn begin(poll: &Poll, mut stream: TcpStream) -> io::Result<Self> {
        poll.registry().register(&mut stream, Token(0), Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self { stream, deadline: Instant::now() + DEADLINE, request: Vec::new(), unsent: None })
    }

    fn goes_on(&mut self, pages: &Pages) -> bool {
        let is_blocked = self.finish(pages).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        is_blocked && Instant::now() < self.deadline
    }

    fn finish(&mut self, pages: &Pages) -> io::Result<()> {
        while self.unsent.is_none() {
            let mut chunk = [0; 4096];
            match self.stream.read(&mut chunk)? {
                0 => return Ok(()),
                length => self.request.extend_from_slice(&chunk[..length]),
            }
            self.unsent = respond(&self.request, pages);
        }
        while let Some(unsent) = self.unsent.as_mut().filter(|unsent| !unsent.is_empty()) {
            let sent = self.stream.write(unsent)?;
            unsent.drain(..sent);
        }
        Ok(())
    }
}

/// `None` if the request is not complete yet.
fn respond(input: &[u8], pages: &Pages) -> Option<Vec<u8>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let (status, text) = match (request.parse(input), request.method, request.path) {
        _ if input.len() > MAX_REQUEST_BYTES => ("431 Request Header Fields Too Large", String::new()),
        (Ok(httparse::Status::Partial), ..) => return None,
        (Ok(_), Some("GET" | "HEAD"), Some(target)) => pages(target.split_once('?').map_or(target, |(path, _)| path)),
        (Ok(_), ..) => ("405 Method Not Allowed", "only GET and HEAD\n".into()),
        (Err(_), ..) => ("400 Bad Request", String::new()),
    };
    let (length, body) = (text.len(), if request.method == Some("HEAD") { "" } else { &text });
    let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nAllow: GET, HEAD\r\nConnection: close";
    Some(format!("HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {length}\r\n\r\n{body}").into_bytes())
}
