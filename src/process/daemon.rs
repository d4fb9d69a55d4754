//! `-d`: moves to the background, but only once the server is up.
//!
//! The command that the operator typed stays until then, so its exit status and its messages tell
//! whether the start worked, and the pid file exists when it returns.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};

use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::sys::fork::{Side, fork};

/// The background process, while the foreground one still waits for it.
pub struct Starting {
    report: PipeWriter,
}

/// Returns in the background process only. The foreground one exits with the start's outcome.
pub fn detach() -> io::Result<Starting> {
    let (mut outcome, report) = io::pipe()?;
    if fork()? == Side::Parent {
        drop(report);
        let started = outcome.read_exact(&mut [0]).is_ok();
        std::process::exit(i32::from(!started));
    }
    rustix::process::setsid()?;
    std::env::set_current_dir("/")?;
    Ok(Starting { report })
}

impl Starting {
    /// Lets go of the terminal and releases the foreground process.
    pub fn finish(mut self, keep_log: bool) -> io::Result<()> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null)?;
        dup2_stdout(&null)?;
        if !keep_log {
            dup2_stderr(&null)?;
        }
        // A foreground process that was killed meanwhile is no reason to stop serving.
        let _ = self.report.write_all(&[1]);
        Ok(())
    }
}
