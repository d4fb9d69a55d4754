//! Turns signals into calls on an ordinary thread, so that no loop is ever interrupted.

use std::{io, thread};

use rustix::process::Signal;

use crate::sys::signals::{Blocked, block};

const HANDLED: [(Signal, &str); 5] = [
    (Signal::TERM, "SIGTERM"),
    (Signal::INT, "SIGINT"),
    (Signal::USR1, "SIGUSR1"),
    (Signal::USR2, "SIGUSR2"),
    (Signal::HUP, "SIGHUP"),
];

pub fn name(signal: Signal) -> &'static str {
    HANDLED.iter().find(|(handled, _)| *handled == signal).map_or("a signal", |(_, name)| name)
}

/// Signals that are held back until [`Signals::handle`] takes them.
pub struct Signals(Blocked);

impl Signals {
    /// Call this before any thread starts: threads inherit the mask.
    pub fn block() -> io::Result<Self> {
        // It is never taken, so a write past `ulimit -f` fails instead of ending the process.
        block(&[Signal::XFSZ])?;
        block(&HANDLED.map(|(signal, _)| signal)).map(Self)
    }

    pub fn handle(self, on_signal: impl Fn(Signal) + Send + 'static) -> io::Result<()> {
        let wait = move || {
            while let Some(signal) = self.0.wait() {
                on_signal(signal);
            }
        };
        thread::Builder::new().name("signals".into()).spawn(wait)?;
        Ok(())
    }
}
