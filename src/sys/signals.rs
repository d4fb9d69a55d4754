//! Signals that wait to be taken, so that no handler ever runs.

use std::io;
use std::mem::MaybeUninit;

use rustix::process::Signal;

pub struct Blocked(libc::sigset_t);

/// Blocks these signals in this thread, and so in those that it starts from now on.
pub fn block(signals: &[Signal]) -> io::Result<Blocked> {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: a set is plain integers, so zeros are a valid one. Each call reads or writes only that set,
    // and `pthread_sigmask` accepts null for the old mask.
    let (set, error) = unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
        }
        (set.assume_init(), libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut()))
    };
    if error == 0 { Ok(Blocked(set)) } else { Err(io::Error::from_raw_os_error(error)) }
}

impl Blocked {
    /// Waits for one of the signals, and takes it.
    pub fn wait(&self) -> Option<Signal> {
        let mut number = 0;
        // SAFETY: `sigwait` reads the set and writes one integer, and both outlive the call.
        let error = unsafe { libc::sigwait(&self.0, &mut number) };
        Signal::from_named_raw(number).filter(|_| error == 0)
    }
}
