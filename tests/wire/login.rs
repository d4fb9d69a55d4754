//! Passwords on every protocol.

use std::collections::BTreeSet;
use std::io::Read;

use ostia::auth::Passwords;
use ostia::instance::Counter;
use ostia::protocol::binary::opcode::{OPCODES, Operation};
use ostia::protocol::resp::COMMANDS;
use rustix::process::Signal;

use crate::support::client::{Resp, resp_command};
use crate::support::program::{Program, ostia};
use crate::support::{Client, TestServer};

const FILE: &str = "app:sésame ouvre-toi\ndefault:hunter2\n";
const TEXT_LOGIN: &str = "set any 0 0 21\r\napp sésame ouvre-toi\r\n";
const REFUSED: &str = "CLIENT_ERROR unauthenticated";
const FAILED: &str = "CLIENT_ERROR authentication failure";
const NOAUTH: &str = "-NOAUTH Authentication required.\r\n";
const FORBIDDEN: u8 = 0x20;

/// It holds the key `k`, and allows everything to those who log in.
fn guarded() -> TestServer {
    let server = TestServer::with(|config| {
        (config.passwords, config.allow_shutdown) = (Some(Passwords::parse(FILE.as_bytes()).unwrap()), true);
    });
    server.connect().send(format!("{TEXT_LOGIN}set k 0 0 1\r\n7\r\n")).expect("STORED\r\nSTORED\r\n");
    server
}

fn assert_untouched(server: &TestServer) {
    let totals = server.running.instance().totals();
    assert_eq!((totals[Counter::Stores], totals[Counter::GetHits], totals[Counter::GetMisses]), (1, 0, 0));
    let mut client = server.connect();
    client.send(format!("{TEXT_LOGIN}mg k v t\r\nstats\r\n")).expect("STORED\r\nVA 1 t-1\r\n7\r\n");
    assert!(client.lines_until("END").contains(&"STAT curr_items 1".to_owned()));
}

/// All that a new connection is told for this request.
fn answer_to(server: &TestServer, request: impl AsRef<[u8]>) -> Vec<u8> {
    let (mut client, mut answer) = (server.connect(), Vec::new());
    client.send(request).half_close().stream().read_to_end(&mut answer).unwrap();
    answer
}

fn frame(opcode: u8, extras: usize, key: &str, value: &str) -> Vec<u8> {
    let mut frame = vec![0x80, opcode, 0, key.len() as u8, extras as u8, 0, 0, 0];
    frame.extend(((extras + key.len() + value.len()) as u32).to_be_bytes());
    frame.resize(24 + extras, 0);
    [&frame, key.as_bytes(), value.as_bytes()].concat()
}

/// The status and the body.
fn response(client: &mut Client) -> (u8, String) {
    let header = client.bytes(24);
    (header[7], String::from_utf8(client.bytes(header[11].into())).unwrap())
}

/// The text protocols' names are the arms of their parsers, and the transcripts use each in a well-formed request.
#[test]
fn every_text_meta_and_roma_command_is_refused_before_login() {
    let parser = include_str!("../../src/protocol/text/parse.rs");
    let arms = parser.lines().filter_map(|line| Some(line.trim().strip_prefix("b\"")?.split_once("\" =>")?.0));
    let mut requests: BTreeSet<String> =
        arms.flat_map(|name| ["", " k", " k 0 0 1"].map(|end| name.to_owned() + end)).collect();
    assert!(requests.contains("shutdown") && requests.contains("mg k"));
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/transcripts")).unwrap() {
        let text = String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap()).into_owned();
        let sent = text.lines().filter_map(|line| line.strip_prefix("> "));
        requests.extend(sent.filter(|line| line.len() < 80 && !line.contains(['%', '\\'])).map(String::from));
    }
    assert!(
        ["alist_", "map_", "mapcount_", "routingdump"]
            .iter()
            .all(|start| requests.iter().any(|r| r.starts_with(start)))
    );
    let server = guarded();
    for request in requests {
        // The first line settles the protocol, and the last is data for a request that wants some.
        let answer = String::from_utf8(answer_to(&server, format!("version\r\n{request}\r\n1\r\n"))).unwrap();
        assert!(answer.starts_with(REFUSED), "{request}: {answer}");
        assert!(answer.lines().all(|line| [REFUSED, FAILED].contains(&line)), "{request}: {answer}");
    }
    assert_untouched(&server);
}

#[test]
fn every_binary_opcode_is_refused_before_login() {
    let server = guarded();
    for opcode in 0..=u8::MAX {
        let row = OPCODES.iter().find(|(_, loud, quiet)| *loud == opcode || *quiet == Some(opcode));
        let operation = row.map_or(Operation::Noop, |row| row.0);
        let mut shapes = [(0, "k", ""), (0, "", ""), (4, "k", ""), (8, "k", "1"), (20, "k", "")].into_iter();
        let (extras, key, value) =
            shapes.find(|(extras, key, value)| operation.takes(*extras, key.len(), value.len())).unwrap();
        if !matches!(operation, Operation::Quit | Operation::ListMechanisms) {
            let answer = answer_to(&server, frame(opcode, extras, key, value));
            assert_eq!((answer[7], &answer[24..]), (FORBIDDEN, &b"Auth failure."[..]), "opcode {opcode:#x}");
        }
    }
    assert_untouched(&server);
}

#[test]
fn every_resp_command_is_refused_before_login() {
    let server = guarded();
    let mut client = server.connect();
    for command in COMMANDS.iter().filter(|command| !["auth", "hello", "quit", "reset"].contains(&command.name)) {
        let mut words: Vec<_> = command.name.split('|').collect();
        words.resize(words.len().max(command.arity.unsigned_abs().into()), "k");
        client.send(resp_command(&words)).expect(NOAUTH).send(words.join(" ").to_uppercase() + "\r\n").expect(NOAUTH);
    }
    for hello in
        [&["HELLO"][..], &["HELLO", "3"], &["HELLO", "3", "SETNAME", "x"], &["HELLO", "3", "AUTH", "app", "no"]]
    {
        assert!(matches!(client.call(hello), Resp::Error(_)), "{hello:?}");
    }
    client.send("RESET\r\nGET k\r\n").expect("+RESET\r\n").expect(NOAUTH);
    assert_untouched(&server);
}

#[test]
fn a_text_login_survives_failures_and_has_requests_of_any_size_behind_it() {
    let server = guarded();
    let large = format!("set large 0 0 100000\r\n{}\r\n", "x".repeat(100_000));
    let mut client = server.connect();
    for wrong in ["app hunter2", "app", "app ", "", "default hunter", "nobody hunter2"] {
        assert_eq!(client.ask(&format!("set any 0 0 {}\r\n{wrong}", wrong.len())), FAILED, "{wrong:?}");
    }
    client.send("get k\r\n".repeat(1000) + TEXT_LOGIN + &large + "get any\r\n");
    client.expect(format!("{REFUSED}\r\n").repeat(1000) + "STORED\r\nSTORED\r\nEND\r\n");
    server.connect().trickle(format!("{TEXT_LOGIN}mn\r\n")).expect("STORED\r\nMN\r\n");
}

#[test]
fn sasl_plain_logs_in() {
    let server = guarded();
    let mut client = server.connect();
    assert_eq!(response(client.send(frame(0x20, 0, "", ""))), (0, "PLAIN".into()));
    let wrong =
        [("PLAIN", "\0app\0no"), ("PLAIN", ""), ("PLAIN", "default\0hunter2"), ("CRAM-MD5", "\0default\0hunter2")];
    for (mechanism, token) in wrong {
        assert_eq!(response(client.send(frame(0x21, 0, mechanism, token))).0, FORBIDDEN, "{mechanism} {token:?}");
    }
    client.send([frame(0x21, 0, "PLAIN", "app\0app\0sésame ouvre-toi"), frame(0x00, 0, "k", "")].concat());
    assert_eq!(
        [response(&mut client), response(&mut client)],
        [(0, "Authenticated".into()), (0, "\0\0\0\x007".into())]
    );

    let open = TestServer::start();
    assert_eq!(response(open.connect().send(frame(0x20, 0, "", ""))), (0x81, "Unknown command".into()));
}

#[test]
fn resp_logs_in_three_ways_and_reset_logs_out() {
    let server = guarded();
    let mut client = server.connect();
    for login in
        [&["AUTH", "hunter2"][..], &["AUTH", "app", "sésame ouvre-toi"], &["HELLO", "3", "AUTH", "default", "hunter2"]]
    {
        assert!(
            matches!(client.call(&["AUTH", "sésame ouvre-toi"]), Resp::Error(text) if text.starts_with("WRONGPASS"))
        );
        assert!(!matches!(client.call(login), Resp::Error(_)), "{login:?}");
        client.send("GET k\r\nRESET\r\nGET k\r\n").expect("$1\r\n7\r\n+RESET\r\n").expect(NOAUTH);
    }
}

#[test]
fn a_large_request_before_login_closes_the_connection_at_once() {
    let server = guarded();
    let endless = "x".repeat(5000);
    let mut huge_frame = frame(0x21, 0, "PLAIN", "");
    huge_frame[9] = 1;
    let requests = [
        b"set k 0 0 5000\r\n".to_vec(),
        b"set k 0 0 2000000000\r\n".to_vec(),
        format!("version\r\nget {endless}").into_bytes(),
        b"*2\r\n$4\r\nAUTH\r\n$5000\r\n".to_vec(),
        b"*2\r\n$4\r\nAUTH\r\n$400000000\r\n".to_vec(),
        format!("PING\r\nAUTH {endless}").into_bytes(),
        huge_frame,
    ];
    for request in requests {
        let (mut client, mut answer) = (server.connect(), Vec::new());
        let closed = client.send(&request).stream().read_to_end(&mut answer);
        assert!(closed.is_ok() && answer.len() < 200, "{:.40}: {closed:?}", request.escape_ascii().to_string());
    }
    assert_untouched(&server);
}

#[test]
fn the_most_verbose_log_holds_no_secret() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, FILE).unwrap();
    let mut program = Program::start(ostia(&["-vvv", "-S", "-Y"]).arg(file.path()));
    let mut client = program.connect();
    client.call(&["AUTH", "hunter2", "hunter2"]);
    assert_eq!(client.call(&["AUTH", "hunter2"]), Resp::ok());
    program.signal(Signal::TERM);
    let log = program.finish().1 + &program.start_up;
    assert!(log.contains("failed to log in") && !log.contains("hunter") && !log.contains("ouvre"), "{log}");
}

#[test]
fn sighup_does_not_wait_for_a_pipe() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("passwords");
    std::fs::write(&file, "default:old\n").unwrap();
    let mut program = Program::start(ostia(&["-Y"]).arg(&file));
    std::fs::remove_file(&file).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &file, rustix::fs::Mode::RWXU).unwrap();
    program.signal(Signal::HUP);
    program.await_log("is not a regular file");
    assert_eq!(program.connect().run("AUTH old"), Resp::ok());
}

#[test]
fn a_changed_file_is_read_on_sighup_and_a_bad_one_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("passwords");
    std::fs::write(&file, "default:old\n").unwrap();
    let mut program = Program::start(ostia(&["-Y"]).arg(&file));
    let accepted = |program: &Program| ["old", "new"].map(|it| program.connect().call(&["AUTH", it]) == Resp::ok());
    let mut earlier = program.connect();
    assert_eq!(earlier.run("AUTH old"), Resp::ok());
    for (text, logged) in
        [("\u{feff}default:new\r\n", "read the passwords again"), ("old", "keeping the old passwords")]
    {
        std::fs::write(&file, text).unwrap();
        program.signal(Signal::HUP);
        program.await_log(logged);
        assert_eq!(accepted(&program), [false, true], "{text:?}");
    }
    assert_eq!(earlier.run("GET k"), Resp::Nil);
}
