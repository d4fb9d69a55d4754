//! What library functions share with the run that calls them.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use super::Host;
use super::limits::TimeLimit;
use crate::sys::lua::{Exit, Frame};

/// The most that each buffer keeps between runs.
const KEPT_BUFFER_BYTES: usize = 1 << 20;

// Library functions are made once and have no state, so they find the current run here.
scoped_tls_hkt::scoped_thread_local!(pub static mut HOST: for<'a> &'a mut (dyn Host + 'a));
scoped_tls_hkt::scoped_thread_local!(pub static RUN: Run);

/// Why a script was stopped, unless it was for want of memory. A script cannot catch these.
pub enum Stop {
    /// With the limit, as the host extended it.
    Time(Duration),
    /// The result cannot be sent, and this error line says why.
    Result(String),
    Host,
}

#[derive(Default)]
pub struct Run {
    time_limit: TimeLimit,
    pub stop: Cell<Option<Stop>>,
    /// The reply to the script's latest call.
    pub reply: RefCell<Vec<u8>>,
    /// The strings that library functions are building, with that of the innermost call last.
    pub text: RefCell<Vec<u8>>,
    /// Whether the script asked for its calls' replies in RESP3.
    pub resp3: Cell<bool>,
    /// Where the error that ends the script was raised.
    pub error_line: Cell<Option<u32>>,
}

impl Run {
    pub fn start(&self, time_limit: Duration) {
        self.time_limit.start(time_limit);
        self.stop.set(None);
        self.resp3.set(false);
        self.error_line.set(None);
    }

    pub fn release_large_buffers(&mut self) {
        for buffer in [self.reply.get_mut(), self.text.get_mut()] {
            if buffer.capacity() > KEPT_BUFFER_BYTES {
                *buffer = Vec::new();
            }
        }
    }
}

/// Ends the running script.
#[cold]
pub fn stop(frame: &Frame, cause: Stop) -> Exit {
    RUN.with(|run| run.stop.set(Some(cause)));
    frame.stop()
}

/// Whether the running script may go on.
pub fn has_time_left() -> bool {
    RUN.with(|run| {
        let checked = run.time_limit.check(|| HOST.with(|host| host.extra_time()));
        checked.inspect_err(|&allowed| run.stop.set(Some(Stop::Time(allowed)))).is_ok()
    })
}
