//! Interrupts a running script every few milliseconds of its thread's processor time.
//!
//! A hook that counts instructions slows every one of them. So the hook is off until a timer's signal turns it on, which
//! is how Lua's own interpreter answers Ctrl-C. The timer does not advance while its thread waits.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU8};

use mlua_sys::LUA_MASKCOUNT;

/// Debuggers pass this one on in silence.
const SIGNAL: c_int = libc::SIGVTALRM;
const PERIOD: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 5_000_000 };

thread_local! {
    /// The hook mask of the state that this thread has entered. It has no destructor, so a signal handler may read it.
    static HOOK_MASK: AtomicPtr<AtomicU8> = const { AtomicPtr::new(null_mut()) };
}

extern "C" fn on_signal(_: c_int) {
    // SAFETY: the address is null unless `while_ticking` is running on this thread, and that borrows the mask.
    if let Some(mask) = unsafe { HOOK_MASK.with(|mask| mask.load(Relaxed)).as_ref() } {
        mask.store(LUA_MASKCOUNT as u8, Relaxed);
    }
}

/// During `work`, each tick on this thread turns on the hook that has this mask.
#[inline]
pub fn while_ticking<T>(hook_mask: &AtomicU8, work: impl FnOnce() -> T) -> T {
    struct Reset;
    impl Drop for Reset {
        fn drop(&mut self) {
            HOOK_MASK.with(|mask| mask.store(null_mut(), Relaxed));
        }
    }
    let _reset = Reset;
    HOOK_MASK.with(|mask| mask.store(std::ptr::from_ref(hook_mask).cast_mut(), Relaxed));
    work()
}

/// The timer of the thread that made it.
pub struct Ticker(libc::timer_t);

impl Ticker {
    /// `None` if the system refuses a timer, as it does at the limit on pending signals.
    pub fn start() -> Option<Self> {
        // SAFETY: zeros are valid for these C structures, and each call gets the addresses of live ones. The handler
        // only reads a thread-local word and stores a byte, so it is safe wherever it interrupts.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_signal as extern "C" fn(c_int) as usize;
            action.sa_flags = libc::SA_RESTART;
            let mut signals: libc::sigset_t = std::mem::zeroed();
            libc::sigaddset(&mut signals, SIGNAL);
            let mut event: libc::sigevent = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, SIGNAL);
            event.sigev_notify_thread_id = libc::gettid();
            let mut timer = null_mut();
            if libc::sigaction(SIGNAL, &action, null_mut()) != 0
                || libc::pthread_sigmask(libc::SIG_UNBLOCK, &signals, null_mut()) != 0
                || libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut timer) != 0
            {
                return None;
            }
            let (ticker, schedule) = (Self(timer), libc::itimerspec { it_interval: PERIOD, it_value: PERIOD });
            (libc::timer_settime(timer, 0, &schedule, null_mut()) == 0).then_some(ticker)
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and is not used again.
        unsafe { libc::timer_delete(self.0) };
    }
}
