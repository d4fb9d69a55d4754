//! The binary: its flags, its signals and its files.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::Client;
use crate::support::program::{Program, eventually, ostia};

fn memory_limit_mib(program: &Program) -> u64 {
    let lines = program.connect().send("stats\r\n").lines_until("END");
    let bytes = lines.iter().find_map(|line| line.strip_prefix("STAT limit_maxbytes "));
    bytes.unwrap().parse::<u64>().unwrap() >> 20
}

#[test]
fn without_an_address_it_stays_on_loopback_and_says_how_to_open_up() {
    let program = Program::start(&mut ostia(&[]));
    assert!(program.addresses().iter().all(|address| address.ip().is_loopback()));
    assert!(program.start_up.contains("-l 0.0.0.0") && program.start_up.lines().count() == 1, "{}", program.start_up);
}

#[test]
fn a_value_may_be_written_in_any_of_memcacheds_ways() {
    let cases: [(&[&str], Option<&str>, u64); 9] = [
        (&[], None, 64),
        (&["-m", "32"], None, 32),
        (&["-m32"], None, 32),
        (&["-m 32"], None, 32),
        (&["-Mm", "32"], None, 32),
        (&["--memory-limit=32"], None, 32),
        (&["-m", "16", "-m", "1g"], None, 1024),
        (&[], Some("48"), 48),
        (&["-m", "32"], Some("48"), 32),
    ];
    for (arguments, variable, expected) in cases {
        let program = Program::start(ostia(arguments).envs(variable.map(|value| ("OSTIA_MEMORY_LIMIT", value))));
        assert_eq!(memory_limit_mib(&program), expected, "{arguments:?} {variable:?}");
    }
}

#[test]
fn every_address_serves_the_same_keys() {
    let program = Program::start(&mut ostia(&["-l", "127.0.0.1,127.0.0.2:0", "-l", " 127.0.0.3", "-l", "127.0.0.1"]));
    program.connect().send("set k 0 0 1\r\nv\r\n").expect("STORED\r\n");
    assert_eq!(program.addresses().len(), 3);
    for address in program.addresses() {
        Client::connect(address).send("get k\r\n").expect("VALUE k 0 1\r\nv\r\nEND\r\n");
    }
}

#[test]
fn an_address_may_have_a_protocol_of_its_own() {
    let program = Program::start(&mut ostia(&["-l", "proto[ascii]:tag[a]:127.0.0.1;127.0.0.2"]));
    let replies: Vec<_> = program.addresses().into_iter().map(|address| Client::connect(address).ask("PING")).collect();
    assert_eq!(replies, ["ERROR", "+PONG"]);
}

#[test]
fn no_variable_that_a_kubernetes_service_sets_stops_the_start() {
    let help = String::from_utf8(ostia(&["--help"]).output().unwrap().stdout).unwrap();
    let variables: Vec<_> = help.split_whitespace().filter(|word| word.starts_with("OSTIA_")).collect();
    // A service's other variables hold bare hosts and numbers, which nothing could tell from a setting.
    assert!(!variables.iter().any(|name| name.contains("_SERVICE_") || name.contains("_PORT_")), "{variables:?}");
    let ports: Vec<_> = variables.into_iter().filter(|name| name.ends_with("_PORT")).collect();
    assert_eq!(ports, ["OSTIA_PORT", "OSTIA_RESP_PORT"]);
    for url in ["tcp://127.0.0.9:6379", "udp://[::1]:11211", "sctp://127.0.0.9:1"] {
        let program = Program::start(ostia(&["-l", "127.0.0.1:0"]).envs(ports.iter().map(|name| (name, url))));
        assert_eq!(program.addresses().len(), 1, "{url}");
    }
    assert_eq!(Program::start(ostia(&[]).env("OSTIA_RESP_PORT", "0")).addresses().len(), 2);
}

#[test]
fn each_flag_reaches_its_setting() {
    let flags = ["-b", "77", "-B", "ascii", "-c", "9", "-I", "2m", "-MAFX", "-t", "3", "-o", "idle_timeout=60"];
    let program = Program::start(&mut ostia(&flags));
    let settings = program.connect().send("stats settings\r\n").lines_until("END");
    let expected = [
        "tcp_backlog 77",
        "binding_protocol ascii",
        "maxconns 9",
        "item_size_max 2097152",
        "evictions off",
        "shutdown_command yes",
        "flush_enabled no",
        "dump_enabled no",
        "num_threads 3",
        "idle_timeout 60",
    ];
    for line in expected {
        assert!(settings.contains(&format!("STAT {line}")), "{line} is not in {settings:?}");
    }
}

#[test]
fn tuning_flags_earn_one_notice() {
    let flags = ["-f", "1.1", "-k", "-U", "0", "-o", "modern,hashpower=20", "--extended=no_lru_crawler"];
    let program = Program::start(&mut ostia(&flags));
    let lines: Vec<_> = program.start_up.lines().collect();
    assert!(lines.len() == 2 && lines[0].ends_with("-f, -k, -o modern, -o hashpower, -o no_lru_crawler"), "{lines:?}");
}

#[test]
fn what_cannot_work_stops_the_start_with_the_reason() {
    let running = Program::start(&mut ostia(&[]));
    let taken = running.addresses()[0].port().to_string();
    let cases: [(&[&str], &str); _] = [
        (&["--resp-port", "tcp://127.0.0.1:1"], "expected a whole number"),
        (&["-l", ";"], "-l names no address"),
        (&["-l", "proto[proxy]:127.0.0.1"], "expected ascii, binary or negotiating"),
        (&["-l", "mtls:127.0.0.1"], "need -Z"),
        (&["-Z", "-o", "ssl_chain_cert=a.pem", "-l", "mtls:127.0.0.1"], "needs ssl_ca_cert"),
        (&["-Z", "-o", "ssl_chain_cert=a.pem", "-l", "mtls:127.0.0.1,127.0.0.2"], "client certificates alike"),
        (&["-U", "11211"], "does not speak UDP"),
        (&["-o", "modern,ext_path=/data/file:1G,ext_wbuf_size=16"], "-o ext_path: ostia has no extstore"),
        (&["-o", "proxy_config=routes.lua"], "no built-in proxy"),
        (&["-o", "idle_timout=5"], "-o idle_timout: no such option"),
        (&["-o", "idle_timeout=soon"], "expected a whole number"),
        (&["-S"], "-S needs a password file"),
        (&["-S", "-Y", "/nonexistent"], "cannot use the password file /nonexistent"),
        (&["-Y", "/dev/null"], "no user:password line"),
        (&["-Z"], "-Z needs -o ssl_chain_cert"),
        (&["-o", "ssl_chain_cert=a.pem"], "need -Z"),
        (&["-Z", "-o", "ssl_chain_cert=/dev/null"], "cannot read a certificate from /dev/null"),
        (&["-Z", "-o", "ssl_chain_cert=a.pem,ssl_verify_mode=2"], "needs ssl_ca_cert"),
        (&["-m", "8", "-I", "5m"], "give -m 10"),
        (&["-t", "0"], "from 1 to"),
        (&["-a", "999"], "octal"),
        (&["-p", &taken], "Address already in use"),
        (&["-d", "-p", &taken], "Address already in use"),
    ];
    for (arguments, expected) in cases {
        let log = Program::try_start(&mut ostia(arguments)).err().unwrap_or_default();
        assert!(log.contains(expected), "{arguments:?}: {log}");
    }
}

#[test]
fn a_signal_stops_it_cleanly() {
    for signal in [Signal::TERM, Signal::INT, Signal::USR1] {
        let mut program = Program::start(&mut ostia(&[]));
        program.signal(Signal::HUP);
        let mut client = program.connect();
        assert!(client.ask("version").starts_with("VERSION"));
        program.signal(signal);
        assert_eq!(program.finish().0.code(), Some(0), "{signal:?}");
        client.expect_closed();
    }
}

#[test]
fn a_daemon_is_serving_when_the_command_returns_and_clears_up_after_itself() {
    let directory = tempfile::tempdir().unwrap();
    let (pid_file, socket) = (directory.path().join("pid"), directory.path().join("socket"));
    let mut command = ostia(&["-d", "-P", "pid", "-l", "127.0.0.1", "-s", "socket", "-a", "0660"]);
    // This returns only once the daemon has let go of the pipes.
    let output = command.current_dir(&directory).output().unwrap();
    let pid = Pid::from_raw(fs::read_to_string(&pid_file).unwrap().trim().parse().unwrap()).unwrap();
    let mut reply = String::new();
    let served = UnixStream::connect(&socket).and_then(|mut stream| {
        stream.write_all(b"get k\r\nquit\r\n")?;
        stream.read_to_string(&mut reply)?;
        Ok((fs::metadata(&socket)?.permissions().mode() & 0o777, rustix::process::getsid(Some(pid))?))
    });
    kill_process(pid, Signal::TERM).unwrap();
    assert_eq!((served.unwrap(), reply.as_str()), ((0o660, pid), "END\r\n"));
    assert!(output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("127.0.0.1"), "{output:?}");
    eventually(|| !pid_file.exists() && !socket.exists());
}

#[test]
fn the_open_file_limit_is_raised_to_fit_or_the_log_says_why_not() {
    let start = |connections: &str| {
        let script = format!("ulimit -S -n 100; exec \"$0\" -p 0 -t 2 -c {connections}");
        Program::start(Command::new("/bin/sh").env_clear().args(["-c", &script, env!("CARGO_BIN_EXE_ostia")]))
    };
    let program = start("200");
    let mut clients: Vec<_> = (0..200).map(|_| program.connect()).collect();
    assert!(clients.iter_mut().all(|client| client.ask("version").starts_with("VERSION")));

    // Whether so many are allowed depends on the machine.
    let program = start("16000000");
    let limits = fs::read_to_string(format!("/proc/{}/limits", program.child.id())).unwrap();
    let limit = limits.split("Max open files").nth(1).unwrap().split_whitespace().next().unwrap();
    let warned = program.start_up.contains(&format!("cannot be raised above {limit}"));
    assert_eq!(warned, limit.parse::<u64>().unwrap() < 16_000_000, "{}", program.start_up);
}

#[test]
fn the_help_fits_a_terminal_and_the_docs_have_every_flag() {
    let help = String::from_utf8(ostia(&["--help"]).output().unwrap().stdout).unwrap();
    assert!(help.lines().count() <= 110 && help.lines().all(|line| line.len() <= 100), "{help}");
    let docs = include_str!("../../docs/command-line.md");
    let flags = help.lines().filter_map(|line| line.split([' ', ',']).find(|word| !word.is_empty()));
    let variables = help.split_whitespace().filter(|word| word.starts_with("OSTIA_"));
    for name in flags.filter(|word| word.starts_with('-')).chain(variables) {
        assert!(docs.contains(&format!("`{name}")), "docs/command-line.md lacks {name}");
    }
}
