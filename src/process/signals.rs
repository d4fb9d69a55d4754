//! Turns signals into calls on an ordinary thread, so that no loop is ever interrupted.

use std::{io, thread};

use nix::sys::signal::{SigSet, Signal};

/// Signals that are held back until [`Signals::handle`] takes them.
pub struct Signals(SigSet);

impl Signals {
    /// Call this before any thread starts: threads inherit the mask.
    pub fn block() -> io::Result<Self> {
        use Signal::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};
        // It is never taken, so a write past `ulimit -f` fails instead of ending the process.
        SigSet::from(SIGXFSZ).thread_block()?;
        let set = SigSet::from_iter([SIGTERM, SIGINT, SIGUSR1, SIGHUP]);
        set.thread_block()?;
        Ok(Self(set))
    }

    /// Calls `reload` on SIGHUP, and `stop` on SIGTERM, SIGINT and SIGUSR1.
    pub fn handle(self, stop: impl Fn() + Send + 'static, reload: impl Fn() + Send + 'static) -> io::Result<()> {
        let wait = move || {
            while let Ok(signal) = self.0.wait() {
                if signal == Signal::SIGHUP {
                    reload();
                } else {
                    log::info!("stopping on {signal}");
                    stop();
                }
            }
        };
        thread::Builder::new().name("signals".into()).spawn(wait)?;
        Ok(())
    }
}
