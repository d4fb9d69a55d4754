//! Sockets, event loops and buffers.

mod accept;
mod backlog;
mod budget;
mod buffers;
mod connection;
mod event_loop;
mod io;
mod listen;
mod output;
mod tls;
mod wait;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock};
use std::thread::JoinHandle;

use mio::{Poll, Token, Waker};
use socket2::Socket;

use crate::clock::Clock;
use crate::config::{Config, Endpoint};
use crate::instance::Instance;
use crate::mailbox::Mailbox;
use event_loop::EventLoop;
pub use event_loop::held::{ConnectionCounts, HeldLoops};
use listen::Listener;

/// The tokens of what is not a connection. A connection's is its number in its loop.
const WAKER: Token = Token(usize::MAX);
const LISTENERS: Token = Token(usize::MAX - 1);
const TURNED_AWAY: Token = Token(usize::MAX - 2);

/// Stops a running server from any thread.
pub struct Control {
    stopping: AtomicBool,
    mailboxes: Vec<Arc<Mailbox>>,
    /// For refusing connections when there is no other descriptor. Loops accept under the read lock,
    /// so that none takes its place while it is given up.
    spare_descriptor: RwLock<Option<OwnedFd>>,
    budget: budget::Shared,
    hold: event_loop::held::Hold,
}

impl Control {
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.mailboxes.iter().for_each(|mailbox| mailbox.wake());
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }
}

/// A server whose sockets are open. It has no thread running, so the process may still fork or change its user.
pub struct Server {
    instance: Arc<Instance>,
    /// By loop.
    listeners: Vec<Vec<Listener>>,
    ios: Vec<io::Io>,
}

impl Server {
    pub fn bind(config: Config) -> std::io::Result<Self> {
        Self::bind_with(config, Clock::default())
    }

    /// For tests, which move the time themselves.
    pub fn bind_with(mut config: Config, clock: Clock) -> std::io::Result<Self> {
        let ios = io::open_all(&mut config)?;
        let listeners = listen::open_all(&mut config)?;
        let options = config.store_options();
        Ok(Self { instance: Arc::new(Instance::with(config, &options, clock)), listeners, ios })
    }

    /// With the [listeners](Self::listeners) of the process that this one replaces.
    pub fn inherit(mut config: Config, listeners: Vec<(usize, OwnedFd)>) -> std::io::Result<Self> {
        let ios = io::open_all(&mut config)?;
        let listeners = listen::inherit_all(&mut config, listeners)?;
        Ok(Self { instance: Arc::new(Instance::new(config)), listeners, ios })
    }

    pub fn instance(&self) -> &Arc<Instance> {
        &self.instance
    }

    /// Each with its place in the configuration.
    pub fn listeners(&self) -> Vec<(usize, Arc<Socket>)> {
        self.listeners.iter().flatten().map(|listener| (listener.number, Arc::clone(&listener.socket))).collect()
    }

    pub fn start(self) -> std::io::Result<Running> {
        let (running, ()) = self.start_loops(|_| ())?;
        crate::replication::start(&running.instance);
        Ok(running)
    }

    /// Starts loops that serve only once they are [released](HeldLoops::release). The caller starts replication then.
    pub fn start_held(self) -> std::io::Result<(Running, HeldLoops)> {
        self.start_loops(HeldLoops::from_the_start)
    }

    fn start_loops<T>(self, prepare: impl FnOnce(&Control) -> T) -> std::io::Result<(Running, T)> {
        let polls = self.listeners.iter().map(|_| Poll::new()).collect::<Result<Vec<_>, _>>()?;
        let mailboxes: Vec<_> = self.instance.loops.iter().map(|state| Arc::clone(&state.mailbox)).collect();
        for (poll, mailbox) in polls.iter().zip(&mailboxes) {
            mailbox.set_waker(Waker::new(poll.registry(), WAKER)?);
        }
        let spare_descriptor = RwLock::new(accept::spare_descriptor());
        let budget = budget::Shared::new(mailboxes.len());
        let (stopping, hold) = Default::default();
        let control = Arc::new(Control { stopping, mailboxes, spare_descriptor, budget, hold });
        let mut running = Running { instance: self.instance, control, threads: Vec::new() };
        let prepared = prepare(&running.control);
        for (number, ((poll, listeners), io)) in polls.into_iter().zip(self.listeners).zip(self.ios).enumerate() {
            let (instance, control) = (Arc::clone(&running.instance), Arc::clone(&running.control));
            let acceptor = accept::Acceptor::new(listeners, poll.registry())?;
            let run = move || EventLoop::new(number, &instance, &control, poll, acceptor, io).run();
            let thread = std::thread::Builder::new().name(format!("ostia-loop-{number}"));
            running.threads.push(thread.spawn(move || {
                // The other loops would serve on without this one's connections and with its locks poisoned.
                if catch_unwind(AssertUnwindSafe(run)).is_err() {
                    eprintln!("ostia: loop {number} met a broken invariant, so the server stops; please report this");
                    std::process::abort();
                }
            })?);
        }
        Ok((running, prepared))
    }
}

/// A server that is serving. Dropping it stops it.
pub struct Running {
    instance: Arc<Instance>,
    control: Arc<Control>,
    threads: Vec<JoinHandle<()>>,
}

impl Running {
    pub fn instance(&self) -> &Arc<Instance> {
        &self.instance
    }

    pub fn control(&self) -> &Arc<Control> {
        &self.control
    }

    /// The TCP addresses, in the order of the configuration.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.instance.config.listen.iter().filter_map(|listen| match listen.endpoint {
            Endpoint::Tcp(address) => Some(address),
            Endpoint::Unix { .. } => None,
        })
    }

    /// Waits until something stops the server and all its loops have ended.
    pub fn join(&mut self) {
        self.threads.drain(..).for_each(|thread| thread.join().expect("a loop that panics ends the process"));
    }

    /// As [`Self::join`], and then ends replication.
    pub fn wait(&mut self) {
        self.join();
        crate::replication::stop(&self.instance);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.control.stop();
        self.wait();
    }
}
