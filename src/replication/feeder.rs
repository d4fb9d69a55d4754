//! A primary's thread for one replica. Only this thread ever waits for that replica.

use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustls::{ServerConnection, StreamOwned};
use socket2::Socket;

use super::link::Transport;
use super::message::StreamMessage;
use super::sender::Sender;
use crate::instance::Instance;
use crate::instance::replication::Replica;
use crate::store::{FeedPosition, FeedWaker};

const BEAT_EVERY: Duration = Duration::from_millis(100);
/// A replica that neither answers nor takes any bytes for this long is dropped.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// While writes keep coming, they are sent this often, so that many share a system call. `WAIT` cuts it short.
const BATCH_DELAY: Duration = Duration::from_millis(2);
/// After sending this much there may well be more, so the next batch is not delayed.
const BURST_BYTES: usize = 512 << 10;
const BUFFER_BYTES: usize = 32 << 10;

/// A socket whose writes wait, and meanwhile take the replica's answers.
struct ReplicaSocket<'a> {
    instance: &'a Instance,
    replica: &'a Replica,
    stream: Box<dyn Transport>,
    poll: Poll,
    events: Events,
    answer: Vec<u8>,
    /// When the replica last answered, or took bytes that had to wait for it.
    alive_at: Instant,
}

impl ReplicaSocket<'_> {
    /// Waits for the socket or the waker.
    fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        match self.poll.poll(&mut self.events, Some(timeout)) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        if self.events.iter().any(|event| event.token() == SOCKET) {
            self.read_answers()?;
        }
        if self.replica.is_dismissed.load(Acquire) {
            return Err(io::Error::other("it was dismissed"));
        }
        if self.alive_at.elapsed() > LONGEST_SILENCE {
            return Err(io::Error::new(ErrorKind::TimedOut, "it does not answer"));
        }
        Ok(())
    }

    fn read_answers(&mut self) -> io::Result<()> {
        let (mut bytes, mut last) = ([0; 512], None);
        let outcome = loop {
            match self.stream.read(&mut bytes) {
                Ok(0) => break Err(io::Error::new(ErrorKind::UnexpectedEof, "it has closed the connection")),
                Ok(len) => self.answer.extend_from_slice(&bytes[..len]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break Ok(()),
                Err(error) => break Err(error),
            }
            let whole = self.answer.as_chunks::<8>().0;
            last = whole.last().copied().map(u64::from_le_bytes).or(last);
            self.answer.drain(..whole.len() * 8);
        };
        // An answer that arrives late with the end of its connection must not count: the replica may have another.
        if outcome.is_err() {
            self.replica.dismiss();
        }
        if let Some(offset) = last {
            self.instance.replication.acknowledge(self.replica, offset, self.instance.clock.now().ms);
            self.alive_at = Instant::now();
        }
        outcome
    }

    fn retry_while_blocked<R>(
        &mut self,
        mut attempt: impl FnMut(&mut dyn Transport) -> io::Result<R>,
    ) -> io::Result<R> {
        let mut has_waited = false;
        loop {
            match attempt(&mut *self.stream) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.wait(BEAT_EVERY)?,
                outcome if has_waited => return outcome.inspect(|_| self.alive_at = Instant::now()),
                outcome => return outcome,
            }
            has_waited = true;
        }
    }
}

impl Write for ReplicaSocket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry_while_blocked(|stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.retry_while_blocked(|stream| stream.flush())
    }
}

const SOCKET: Token = Token(0);
const WAKER: Token = Token(1);

/// Feeds a replica that has asked on a client's connection.
pub(super) fn answer(
    instance: &Instance,
    socket: OwnedFd,
    tls: Option<Box<ServerConnection>>,
    replica: &Arc<Replica>,
    reached: FeedPosition,
) {
    log::info!("replica {} has connected", replica.address);
    match run(instance, socket, tls, b"+OK\r\n", replica, reached) {
        Ok(()) => log::info!("replica {} has everything", replica.address),
        Err(error) => log::warn!("replica {} is gone: {error}", replica.address),
    }
}

/// Sends a copy and then every change over any socket, whose other end [follows](super::follow). It returns `Ok` once
/// the replica is [finished](Replica::finish) and has acknowledged everything. Either way the replica is then removed.
pub fn feed(instance: &Instance, socket: OwnedFd, replica: &Arc<Replica>) -> io::Result<()> {
    run(instance, socket, None, b"", replica, FeedPosition::default())
}

fn run(
    instance: &Instance,
    socket: OwnedFd,
    tls: Option<Box<ServerConnection>>,
    greeting: &[u8],
    replica: &Arc<Replica>,
    reached: FeedPosition,
) -> io::Result<()> {
    let outcome = open(instance, socket.into(), tls, replica).and_then(|(wire, waker)| {
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, wire);
        let outcome = out.write_all(greeting).and_then(|()| send(&mut out, &waker, reached));
        instance.store.feed().forget(&waker);
        // Dropping it whole would wait to write what is left.
        drop(out.into_parts());
        outcome
    });
    instance.replication.remove_replica(replica);
    outcome
}

fn open<'a>(
    instance: &'a Instance,
    socket: Socket,
    tls: Option<Box<ServerConnection>>,
    replica: &'a Replica,
) -> io::Result<(ReplicaSocket<'a>, FeedWaker)> {
    let poll = Poll::new()?;
    socket.set_nonblocking(true)?;
    poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), SOCKET, Interest::READABLE | Interest::WRITABLE)?;
    let poll_waker = Waker::new(poll.registry(), WAKER)?;
    let waker = Arc::clone(replica.waker.get_or_init(|| Arc::new(move || _ = poll_waker.wake())));
    let stream: Box<dyn Transport> = match tls {
        None => Box::new(socket),
        Some(mut session) => {
            session.set_buffer_limit(Some(2 * BUFFER_BYTES));
            Box::new(StreamOwned::new(*session, socket))
        }
    };
    let (events, alive_at) = (Events::with_capacity(2), Instant::now());
    Ok((ReplicaSocket { instance, replica, stream, poll, events, answer: Vec::new(), alive_at }, waker))
}

fn send(out: &mut BufWriter<ReplicaSocket>, waker: &FeedWaker, reached: FeedPosition) -> io::Result<()> {
    let ReplicaSocket { instance, replica, .. } = *out.get_ref();
    let mut sender = loop {
        Sender::beat(instance, out)?;
        if let Some(sender) = Sender::begin(instance, reached, out)? {
            break sender;
        }
        out.flush()?;
        out.get_mut().wait(10 * BATCH_DELAY)?;
        std::thread::sleep(BATCH_DELAY);
    };
    let mut beat_at = Instant::now();
    loop {
        let is_finishing = replica.is_finishing.load(Acquire) && !sender.is_copying();
        let is_asked = replica.wants_acknowledgement.swap(false, Acquire);
        let sent = sender.step(out)?;
        if is_asked || is_finishing || beat_at.elapsed() >= BEAT_EVERY {
            beat_at = Instant::now();
            Sender::beat(instance, out)?;
        }
        if is_finishing {
            return finish(out, sender.position().offset);
        }
        out.flush()?;
        let is_idle =
            || sent == 0 && !sender.is_copying() && instance.store.feed().wake_after(sender.position(), waker);
        // The waker may have been called while a write was waiting.
        let is_wanted =
            replica.wants_acknowledgement.load(Relaxed) || replica.is_finishing.load(Relaxed) && !sender.is_copying();
        out.get_mut().wait(match sent {
            _ if is_wanted => Duration::ZERO,
            BURST_BYTES.. => Duration::ZERO,
            _ if is_idle() => BEAT_EVERY.saturating_sub(beat_at.elapsed()),
            _ => BATCH_DELAY,
        })?;
    }
}

fn finish(out: &mut BufWriter<ReplicaSocket>, offset: u64) -> io::Result<()> {
    out.write_all(&StreamMessage::End.encode())?;
    out.flush()?;
    // Closing with an answer unread would reset the connection. The replica closes once it has applied the end.
    loop {
        if let Err(error) = out.get_mut().wait(BEAT_EVERY) {
            let has_everything =
                error.kind() == ErrorKind::UnexpectedEof && out.get_ref().replica.offset() == Some(offset);
            return if has_everything { Ok(()) } else { Err(error) };
        }
    }
}
