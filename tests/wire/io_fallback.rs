//! The server uses io_uring when it says so. Where that cannot be had, it uses plain system calls and says that.

use std::process::Command;

use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::support::program::{Program, eventually, ostia};
use crate::support::{Client, TestServer, io_under_test};

const NOTICE: &str = "using plain system calls";

/// Starts the server with one system call denied, as a container's profile would. With no rules, it always is.
fn start_denying(call: libc::c_long, rules: Vec<SeccompRule>, arguments: &[&str]) -> Result<Program, String> {
    let (denied, arch) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new([(call, rules)].into(), SeccompAction::Allow, denied, arch).unwrap();
    let filter = BpfProgram::try_from(filter).unwrap();
    // A filter binds the thread that applies it, and that thread's children.
    let start = || {
        seccompiler::apply_filter(&filter).unwrap();
        Program::try_start(ostia(arguments).env_remove("OSTIA_IO"))
    };
    std::thread::scope(|scope| scope.spawn(start).join().unwrap())
}

/// Checks that the server serves, and returns the `io` of its `stats settings`.
fn reported_io(connect: impl Fn() -> Client) -> String {
    let mut clients: Vec<_> = (0..40).map(|_| connect()).collect();
    for client in &mut clients {
        client.send("set k 0 0 1\r\nv\r\n");
    }
    for client in &mut clients {
        client.expect("STORED\r\n");
    }
    let settings = connect().send("stats settings\r\n").lines_until("END");
    settings.iter().find_map(|line| line.strip_prefix("STAT io ")).expect("it is a setting").into()
}

#[test]
fn the_servers_under_test_use_the_calls_that_were_asked_for() {
    let (server, program) = (TestServer::start(), Program::start(&mut ostia(&[])));
    for io in [reported_io(|| server.connect()), reported_io(|| program.connect())] {
        match io_under_test().as_str() {
            "auto" => assert!(io == "uring" || io == "plain", "{io}"),
            asked => assert_eq!(io, asked),
        }
    }
}

/// How many operations a process has submitted to its rings, as the kernel counts them.
fn submitted_operations(program: &Program) -> u64 {
    let files = std::fs::read_dir(format!("/proc/{}/fdinfo", program.child.id())).unwrap();
    let all: String = files.filter_map(|file| std::fs::read_to_string(file.ok()?.path()).ok()).collect();
    all.lines().filter_map(|line| line.strip_prefix("SqHead:")?.trim().parse::<u64>().ok()).sum()
}

#[test]
fn requests_that_arrive_together_go_through_the_ring_if_there_is_one() {
    let program = Program::start(&mut ostia(&["-t", "1"]));
    let has_ring = reported_io(|| program.connect()) == "uring";
    let (mut clients, before) = (program.connect_in_turn(20), submitted_operations(&program));
    program.signal(Signal::STOP);
    waitpid(Some(Pid::from_child(&program.child)), WaitOptions::UNTRACED).unwrap();
    clients.iter_mut().for_each(|client| _ = client.send("PING\r\n"));
    program.signal(Signal::CONT);
    clients.iter_mut().for_each(|client| _ = client.expect("+PONG\r\n"));
    // Older kernels show no counts, which matters only if io_uring was asked for. A busy ring shows none for a moment.
    let should_grow = has_ring && (before > 0 || io_under_test() == "uring");
    eventually(|| (submitted_operations(&program) > before) == should_grow);
}

#[test]
fn a_denied_system_call_means_plain_calls_unless_io_uring_was_demanded() {
    for call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter] {
        let server = start_denying(call, Vec::new(), &[]).unwrap();
        assert_eq!(server.start_up.matches(NOTICE).count(), 1, "call {call}: {}", server.start_up);
        assert_eq!(reported_io(|| server.connect()), "plain", "call {call}");
        let log = start_denying(call, Vec::new(), &["--io", "uring"]).err().expect("it does not start");
        assert!(log.contains("cannot use io_uring"), "call {call}: {log}");
    }
}

#[test]
fn a_ring_that_fails_after_others_were_made_means_plain_calls() {
    // Sixteen rings cannot all have a descriptor below 16.
    let high_descriptor = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Ge, 16).unwrap();
    let rules = vec![SeccompRule::new(vec![high_descriptor]).unwrap()];
    let server = start_denying(libc::SYS_io_uring_enter, rules, &["-t", "16"]).unwrap();
    assert_eq!(server.start_up.matches(NOTICE).count(), 1, "{}", server.start_up);
    assert_eq!(reported_io(|| server.connect()), "plain");
}

/// Some kernels count rings as locked memory, and the limit then fits a few loops but not all.
#[test]
fn it_serves_with_little_locked_memory() {
    let mut command = Command::new("/bin/sh");
    command.env_clear().args(["-c", "ulimit -l 64 && exec \"$0\" -p 0 -t 16 -u nobody", env!("CARGO_BIN_EXE_ostia")]);
    let server = Program::start(&mut command);
    let notices = server.start_up.matches(NOTICE).count();
    let io = reported_io(|| server.connect());
    assert!(matches!((&*io, notices), ("uring", 0) | ("plain", 1)), "{io}: {}", server.start_up);
}
