//! Streams a prebuilt batch again and again over connections, at the least cost to the sender.
//!
//! Replies are counted and not parsed. A sender naps between passes over its connections and never
//! waits on one, so its reads are large and the server does not pay for waking it.

use std::io::{ErrorKind, Read};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use memchr::{memchr_iter, memchr2_iter, memrchr};
use socket2::Socket;

use super::prebuilt::{BATCH_KEYS, Prebuilt};
use crate::net::{closed, quote, uninterrupted};
use crate::sys::process::{join, pin, thread_cpu_time};

/// The batches that one sender keeps in flight: several naps' work for the fastest server.
const WINDOW_BATCHES: usize = 16;
const NAP: Duration = Duration::from_micros(200);
const READ_BYTES: usize = 256 * 1024;

pub struct Senders<'a> {
    pub threads: usize,
    pub cpus: &'a [usize],
    /// How long a server may be silent.
    pub timeout: Duration,
    /// Numbers the batches of a whole comparison.
    pub serial: AtomicU64,
}

#[derive(Default)]
pub struct Streamed {
    pub keys: u64,
    /// Until the last batch was answered.
    pub elapsed: Duration,
    pub sender_cpu: Duration,
}

/// One connection's progress.
struct Stream<'a> {
    socket: &'a Socket,
    batch: Vec<u8>,
    /// How much of `batch` has been sent.
    written: usize,
    begun: u64,
    replies: Replies,
}

/// What has been seen of one connection's replies.
#[derive(Default)]
struct Replies {
    batches: u64,
    lines: u64,
    ends_a_line: bool,
}

impl Senders<'_> {
    /// Sends batches for `duration`, at least one on each connection, and waits for every reply.
    pub fn stream(&self, prebuilt: &Prebuilt, sockets: &[Socket], duration: Duration) -> Result<Streamed> {
        let start = Instant::now();
        thread::scope(|scope| {
            let shares = sockets.chunks(sockets.len().div_ceil(self.threads));
            let threads: Vec<_> =
                shares.map(|share| scope.spawn(move || self.send(prebuilt, share, start, duration))).collect();
            let mut total = Streamed::default();
            for thread in threads {
                let share = join(thread)?;
                total.keys += share.keys;
                total.elapsed = total.elapsed.max(share.elapsed);
                total.sender_cpu += share.sender_cpu;
            }
            Ok(total)
        })
    }

    fn send(&self, prebuilt: &Prebuilt, sockets: &[Socket], start: Instant, duration: Duration) -> Result<Streamed> {
        pin(self.cpus)?;
        let open = |socket| Stream {
            socket,
            batch: prebuilt.batch.clone(),
            written: prebuilt.batch.len(),
            begun: 0,
            replies: Replies::default(),
        };
        let mut streams: Vec<_> = sockets.iter().map(open).collect();
        let window = (WINDOW_BATCHES / streams.len()).max(2) as u64;
        let mut buffer = vec![0; READ_BYTES];
        let mut last_heard = Instant::now();
        loop {
            let is_over = start.elapsed() >= duration;
            for stream in &mut streams {
                if stream.read(prebuilt, &mut buffer)? {
                    last_heard = Instant::now();
                }
                let most_begun = if is_over { 1 } else { stream.replies.batches + window };
                stream.write(prebuilt, most_begun, &self.serial)?;
            }
            if is_over && streams.iter().all(|stream| stream.replies.have_ended(stream.begun)) {
                break;
            }
            ensure!(last_heard.elapsed() < self.timeout, "the server was silent for {:?}", self.timeout);
            thread::sleep(NAP);
        }
        let elapsed = start.elapsed();
        streams.iter().try_for_each(|stream| stream.replies.check(prebuilt, stream.begun))?;
        let keys = streams.iter().map(|stream| stream.begun * BATCH_KEYS as u64).sum();
        Ok(Streamed { keys, elapsed, sender_cpu: thread_cpu_time()? })
    }
}

impl Stream<'_> {
    /// Takes what has arrived, and says whether anything had.
    fn read(&mut self, prebuilt: &Prebuilt, buffer: &mut [u8]) -> Result<bool> {
        let mut heard = false;
        loop {
            let len = match uninterrupted(|| self.socket.read(buffer)) {
                Ok(0) => return Err(closed().into()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(heard),
                read => read?,
            };
            self.replies.count(prebuilt, &buffer[..len])?;
            heard = true;
            if len < buffer.len() {
                return Ok(true);
            }
        }
    }

    /// Sends until the socket is full, or `most_begun` batches have gone.
    fn write(&mut self, prebuilt: &Prebuilt, most_begun: u64, serial: &AtomicU64) -> Result<()> {
        loop {
            if self.written == self.batch.len() {
                if self.begun >= most_begun {
                    return Ok(());
                }
                prebuilt.patch(&mut self.batch, serial.fetch_add(1, Ordering::Relaxed));
                self.written = 0;
                self.begun += 1;
            }
            match uninterrupted(|| self.socket.send(&self.batch[self.written..])) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                sent => self.written += sent?,
            }
        }
    }
}

impl Replies {
    fn count(&mut self, prebuilt: &Prebuilt, bytes: &[u8]) -> Result<()> {
        for at in memchr2_iter(prebuilt.end_mark(), prebuilt.refusal_mark(), bytes) {
            if bytes[at] == prebuilt.refusal_mark() {
                let line = memrchr(b'\n', &bytes[..at]).map_or(0, |end| end + 1);
                bail!("the server answered {}", quote(&bytes[line..]));
            }
            self.batches += 1;
        }
        self.lines += memchr_iter(b'\n', bytes).count() as u64;
        self.ends_a_line = bytes.ends_with(b"\n");
        Ok(())
    }

    fn have_ended(&self, batches: u64) -> bool {
        self.batches >= batches && self.ends_a_line
    }

    fn check(&self, prebuilt: &Prebuilt, batches: u64) -> Result<()> {
        let expected = batches * prebuilt.reply_lines;
        ensure!(
            self.lines == expected,
            "its replies had {} lines and not {expected}, so keys missed or requests failed",
            self.lines
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::options::Load;
    use crate::sys::process::allowed_cpus;

    /// Answers each key of a get with `value` until the client leaves, and counts the keys.
    fn serve(mut stream: UnixStream, value: &str) -> u64 {
        let mut keys = 0;
        for line in BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok) {
            let count = line.split(' ').count() - 1;
            let reply = if line == "version" { "VERSION 1\r\n".into() } else { value.repeat(count) + "END\r\n" };
            if stream.write_all(reply.as_bytes()).is_err() {
                break;
            }
            keys += count as u64;
        }
        keys
    }

    #[test]
    fn only_keys_that_were_served_are_counted() {
        let cases = [
            ("VALUE key:1 0 1\r\na\r\n", None),
            ("", Some("keys missed")),
            ("SERVER_ERROR no\r\n\r\n", Some("the server answered")),
        ];
        let prebuilt = Prebuilt::new(&Load::from_words("-w mget --multi-key-get 50").unwrap(), false).unwrap();
        let cpus = allowed_cpus().unwrap();
        let senders = Senders { threads: 2, cpus: &cpus, timeout: Duration::from_secs(60), serial: AtomicU64::new(0) };
        for (value, failure) in cases {
            let connect = |_| {
                let (ours, theirs) = UnixStream::pair().unwrap();
                ours.set_nonblocking(true).unwrap();
                (Socket::from(ours), thread::spawn(move || serve(theirs, value)))
            };
            let (sockets, servers): (Vec<_>, Vec<_>) = (0..3).map(connect).unzip();
            let streamed = senders.stream(&prebuilt, &sockets, Duration::from_millis(20));
            drop(sockets);
            let served: Vec<_> = servers.into_iter().map(|server| server.join().unwrap()).collect();
            match failure {
                None => {
                    assert_eq!(streamed.unwrap().keys, served.iter().sum::<u64>());
                    assert!(served.iter().all(|&keys| keys >= BATCH_KEYS as u64));
                }
                Some(reason) => assert!(streamed.err().unwrap().to_string().contains(reason), "{value:?}"),
            }
        }
    }
}
