//! Turns signals into calls on an ordinary thread, so that no loop is ever interrupted.

use std::{io, thread};

use nix::sys::signal::{SigSet, Signal};

/// Signals that are held back until [`Signals::handle`] takes them.
pub struct Signals(SigSet);

impl Signals {
    /// Call this before any thread starts: threads inherit the mask.
    pub fn block() -> io::Result<Self> {
        use Signal::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
        // It is never taken, so a write past `ulimit -f` fails instead of ending the process.
        SigSet::from(SIGXFSZ).thread_block()?;
        let set = SigSet::from_iter([SIGTERM, SIGINT, SIGUSR1, SIGUSR2, SIGHUP]);
        set.thread_block()?;
        Ok(Self(set))
    }

    pub fn handle(self, on_signal: impl Fn(Signal) + Send + 'static) -> io::Result<()> {
        let wait = move || {
            while let Ok(signal) = self.0.wait() {
                on_signal(signal);
            }
        };
        thread::Builder::new().name("signals".into()).spawn(wait)?;
        Ok(())
    }
}
