//! The `ostia` binary as a child process.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::net::SocketAddr;
use std::process::{Child, ChildStderr, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::io::ioctl_fionbio;
use rustix::process::{Pid, Signal, kill_process};

use super::Client;
use super::client::PATIENCE;

/// How the servers under test serve their sockets, as `--io` names it. CI runs the suite with `uring` and with `plain`.
/// A server that is told to use io_uring and cannot does not start, so its test fails.
pub fn io_under_test() -> String {
    std::env::var("OSTIA_TEST_IO").unwrap_or("auto".into())
}

/// The binary on a free port, untouched by the developer's own `OSTIA_*` variables.
pub fn ostia(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ostia"));
    command
        .env_clear()
        .env("OSTIA_PORT", "0")
        .env("OSTIA_THREADS", "2")
        .env("OSTIA_IO", io_under_test())
        .args(arguments);
    command
}

/// Killed when dropped.
pub struct Program {
    pub child: Child,
    log: BufReader<ChildStderr>,
    /// The log up to and including the line that says where it listens.
    pub start_up: String,
}

impl Program {
    /// Returns the log if the program ends instead of serving.
    pub fn try_start(command: &mut Command) -> Result<Self, String> {
        let mut child = command.stderr(Stdio::piped()).spawn().expect("the binary runs");
        let log = BufReader::new(child.stderr.take().expect("it is piped"));
        let mut program = Self { child, log, start_up: String::new() };
        while !program.start_up.contains(" listening on ") {
            if program.log.read_line(&mut program.start_up).expect("the log is text") == 0 {
                assert!(!program.child.wait().expect("wait").success(), "{}", program.start_up);
                return Err(std::mem::take(&mut program.start_up));
            }
        }
        Ok(program)
    }

    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        Self::try_start(command).expect("the server starts")
    }

    /// The TCP addresses in the start-up line.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let (_, places) = self.start_up.split_once(" listening on ").expect("it has started");
        places.split([' ', ',']).filter_map(|word| word.parse().ok()).collect()
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.addresses()[0])
    }

    /// RESP connections that are spread evenly over the loops, if the server has no others.
    pub fn connect_in_turn(&self, count: usize) -> Vec<Client> {
        let connect = |_| {
            let mut client = self.connect();
            client.send("PING\r\n").expect("+PONG\r\n");
            client
        };
        (0..count).map(connect).collect()
    }

    /// A figure of `/proc/PID/status`, such as `VmRSS`.
    pub fn memory_bytes(&self, name: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).expect("it is running");
        let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.strip_suffix("kB"));
        line.and_then(|kibibytes| kibibytes.trim().parse::<usize>().ok()).expect(name) << 10
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("it is our child");
    }

    pub fn next_log_line(&mut self) -> String {
        let mut line = String::new();
        self.log.read_line(&mut line).expect("the log is text");
        line
    }

    /// Reads the log up to the next line that contains `text`.
    #[track_caller]
    pub fn await_log(&mut self, text: &str) {
        let (deadline, mut line) = (Instant::now() + PATIENCE, String::new());
        ioctl_fionbio(self.log.get_ref(), true).expect("it is a pipe");
        loop {
            match self.log.read_line(&mut line) {
                Ok(1..) if line.contains(text) => break,
                Ok(1..) => line.clear(),
                Err(error) if error.kind() == ErrorKind::WouldBlock && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(1));
                }
                outcome => panic!("want {text:?} in the log, got {outcome:?}"),
            }
        }
        ioctl_fionbio(self.log.get_ref(), false).expect("it is a pipe");
    }

    /// Stops it as an operator would, and returns the rest of the log.
    #[track_caller]
    pub fn stop(mut self) -> String {
        self.signal(Signal::TERM);
        let (status, log) = self.finish();
        assert!(status.success(), "{log}");
        log
    }

    /// Waits for the end, and returns the rest of the log too.
    pub fn finish(&mut self) -> (ExitStatus, String) {
        let mut rest = String::new();
        self.log.read_to_string(&mut rest).expect("the log is text");
        (self.child.wait().expect("wait"), rest)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        std::thread::sleep(Duration::from_millis(10));
    }
}
