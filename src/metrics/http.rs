//! A small HTTP server on a thread of its own: hyper speaks the protocol, and mio says when.
//!
//! A connection carries one request. There are few of them and each has a deadline, so a stuck
//! scraper holds up neither the cache nor other scrapers.

use std::convert::Infallible;
use std::future::{Future, ready};
use std::io::{self, Read, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use hyper::rt::ReadBufCursor;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Token};

const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const DEADLINE: Duration = Duration::from_secs(10);
/// How often deadlines are checked, and accepting is tried again after it failed.
const RETRY: Duration = Duration::from_millis(250);

pub type Answer = dyn Fn(Request<()>) -> Response<String> + Send + Sync;

struct Exchange {
    deadline: Instant,
    progress: Pin<Box<dyn Future<Output = hyper::Result<()>>>>,
}

/// Serves until the process ends.
pub fn spawn(listener: std::net::TcpListener, answer: Arc<Answer>) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let mut listener = TcpListener::from_std(listener);
    let poll = mio::Poll::new()?;
    poll.registry().register(&mut listener, Token(0), Interest::READABLE)?;
    let thread = std::thread::Builder::new().name("metrics".into());
    thread.spawn(move || serve(poll, &listener, &answer))?;
    Ok(())
}

fn serve(mut poll: mio::Poll, listener: &TcpListener, answer: &Arc<Answer>) {
    let mut events = Events::with_capacity(MAX_CONNECTIONS);
    let mut exchanges = Vec::new();
    loop {
        // With so few sockets it is simplest to try them all on any event.
        let accept_failed = loop {
            match listener.accept() {
                Ok((stream, _)) => {
                    if exchanges.len() == MAX_CONNECTIONS {
                        exchanges.remove(0);
                    }
                    exchanges.extend(begin(&poll, stream, answer.clone()));
                    exchanges.retain_mut(advance);
                }
                Err(error) => break error.kind() != io::ErrorKind::WouldBlock,
            }
        };
        exchanges.retain_mut(advance);
        let timeout = (accept_failed || !exchanges.is_empty()).then_some(RETRY);
        if let Err(error) = poll.poll(&mut events, timeout) {
            assert_eq!(error.kind(), io::ErrorKind::Interrupted, "epoll: {error}");
        }
    }
}

fn begin(poll: &mio::Poll, mut stream: TcpStream, answer: Arc<Answer>) -> io::Result<Exchange> {
    let interest = Interest::READABLE | Interest::WRITABLE;
    poll.registry().register(&mut stream, Token(0), interest)?;
    let service = service_fn(move |request: Request<_>| ready(Ok::<_, Infallible>(answer(request.map(drop)))));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(Socket(stream), service);
    Ok(Exchange { deadline: Instant::now() + DEADLINE, progress: Box::pin(connection) })
}

/// Tells whether the exchange goes on.
fn advance(exchange: &mut Exchange) -> bool {
    let mut context = Context::from_waker(Waker::noop());
    exchange.progress.as_mut().poll(&mut context).is_pending() && Instant::now() < exchange.deadline
}

struct Socket(TcpStream);

fn pending_if_blocked<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        result => Poll::Ready(result),
    }
}

impl hyper::rt::Read for Socket {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context, mut into: ReadBufCursor) -> Poll<io::Result<()>> {
        let mut chunk = [0; 4096];
        let room = into.remaining().min(chunk.len());
        let read = self.0.read(&mut chunk[..room]);
        pending_if_blocked(read.map(|length| into.put_slice(&chunk[..length])))
    }
}

impl hyper::rt::Write for Socket {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        pending_if_blocked(self.0.write(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(self.0.shutdown(std::net::Shutdown::Write))
    }
}
