//! Upgrade in place: on SIGUSR2 the program at our path takes over. See `docs/upgrading.md`.
//!
//! The new process has a socket to the old as its standard input, and they take these steps:
//!
//! | step | from | with |
//! | --- | --- | --- |
//! | `offer` | old | the formats' versions, the settings, the secret files, the listeners and a socket for the feed |
//! | `warming` | new | It then follows the feed, as a replica does. Once it has caught up, the old loops are held |
//! | no name | old | the connections, in several messages |
//! | `state` | old | what may have changed since the offer |
//! | `ready` | new | Nothing is left that can fail |
//! | `serve` | old | From here on the sockets are the new process's alone |
//! | `serving` | new | The old process ends |
//!
//! Until `serve` the new process can answer `failed`, or die, and the old one goes on as if nothing had happened.

mod attempt;
mod settings;
mod successor;

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal, kill_process};
pub use settings::Baseline;
pub use successor::Predecessor;

use super::notify;
use crate::handover::Record;
use crate::instance::Instance;
use crate::server::Control;

/// Set for the new process.
const VARIABLE: &str = "OSTIA_HANDOVER";

fn step(name: &str) -> Record {
    let mut record = Record::default();
    record.put("step", name);
    record
}

/// The path that this program was run by. Its links are not followed, as an upgrade may change one of those.
/// Call it before the process changes its folder.
pub fn own_path() -> std::io::Result<PathBuf> {
    match rustix::param::linux_execfn().to_bytes() {
        path if path.is_empty() || path.starts_with(b"/proc/") || path.starts_with(b"/dev/fd/") => {
            std::env::current_exe()
        }
        path => std::path::absolute(OsStr::from_bytes(path)),
    }
}

/// What the next process is given besides the instance.
pub struct Inheritance {
    pub program: std::io::Result<PathBuf>,
    /// Each with its place in the configuration.
    pub listeners: Vec<(usize, Arc<socket2::Socket>)>,
    pub metrics: Option<OwnedFd>,
    pub baseline: Baseline,
}

#[derive(Default)]
struct State {
    thread: Option<JoinHandle<()>>,
    is_stopping: bool,
    /// SIGHUP has come since the new process may have read its files.
    has_reloaded: bool,
    /// There once it has taken over.
    successor: Option<Pid>,
}

pub struct Upgrader {
    instance: Arc<Instance>,
    control: Arc<Control>,
    /// It goes when the loops have ended, as a listener must not outlast them.
    inheritance: Mutex<Option<Arc<Inheritance>>>,
    state: Mutex<State>,
}

impl Upgrader {
    pub fn new(instance: Arc<Instance>, control: Arc<Control>, inheritance: Inheritance) -> Arc<Self> {
        Arc::new(Self { instance, control, inheritance: Some(inheritance.into()).into(), state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while it holds the state of an upgrade")
    }

    fn inheritance(&self) -> MutexGuard<'_, Option<Arc<Inheritance>>> {
        self.inheritance.lock().expect("nothing panics while it holds the inheritance")
    }

    /// Takes note of a signal. One that comes after the handover is the new process's, and then it returns false.
    pub fn is_for_us(&self, signal: Signal) -> bool {
        let mut state = self.state();
        match (state.successor, signal) {
            // It is our child, so its id cannot have become another's.
            (Some(successor), _) => _ = kill_process(successor, signal),
            (None, Signal::HUP) => state.has_reloaded = true,
            (None, Signal::USR2) => {}
            (None, _) => state.is_stopping = true,
        }
        state.successor.is_none()
    }

    /// Starts an upgrade on a thread of its own.
    pub fn begin(self: &Arc<Self>) {
        let mut state = self.state();
        let Some(inheritance) = self.inheritance().clone() else { return };
        if std::mem::replace(&mut self.instance.upgrades.report().is_running, true) {
            return log::info!("an upgrade is already under way");
        }
        let upgrader = Arc::clone(self);
        let work =
            move || attempt::run(&upgrader, &inheritance).unwrap_or_else(|reason| upgrader.report_failure(&reason));
        state.has_reloaded = false;
        match std::thread::Builder::new().name("ostia-upgrade".into()).spawn(work) {
            Ok(thread) => state.thread = Some(thread),
            Err(error) => self.report_failure(&format!("there is no thread for it: {error}")),
        }
    }

    fn report_failure(&self, reason: &str) {
        let printable = |letter: char| if letter == ' ' || letter.is_ascii_graphic() { letter } else { '?' };
        let shown: String = reason.chars().map(printable).collect();
        notify::ready(&format!("; the last upgrade failed: {shown}"));
        let mut report = self.instance.upgrades.report();
        (report.is_running, report.last_error) = (false, Some(shown));
        drop(report);
        log::warn!("the upgrade failed, so this process goes on: {reason}");
    }

    /// Call it once the loops have ended. Returns whether another process has taken over.
    pub fn finish(&self) -> bool {
        self.inheritance().take();
        let thread = self.state().thread.take();
        thread.into_iter().for_each(|thread| thread.join().expect("an upgrade does not panic"));
        self.state().successor.is_some()
    }
}
