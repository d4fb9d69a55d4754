//! Upgrade in place, with the real program behind a link that a test can point elsewhere.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use crate::support::client::{PATIENCE, Resp, resp_command};
use crate::support::frames::{GET, frame};
use crate::support::program::{Program, eventually, ostia};
use crate::support::{Client, TestServer};

const PROGRAM: &str = env!("CARGO_BIN_EXE_ostia");

/// Kills the process that serves when it is dropped.
pub struct Service {
    pub program: Program,
    folder: TempDir,
    pid: Option<Pid>,
}

impl Service {
    pub fn start(arguments: &[&str]) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), arguments)
    }

    fn start_in(folder: TempDir, arguments: &[&str]) -> Self {
        symlink(PROGRAM, folder.path().join("ostia")).unwrap();
        let mut command = Command::new(folder.path().join("ostia"));
        command.env_clear().env("NOTIFY_SOCKET", folder.path().join("notify")).current_dir(&folder).process_group(0);
        let program = Program::start(
            command.args(["-p", "0", "-t", "2", "--io", &crate::support::io_under_test()]).args(arguments),
        );
        Self { pid: Some(Pid::from_child(&program.child)), program, folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn connect(&self) -> Client {
        self.program.connect()
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.pid.unwrap(), signal).unwrap();
    }

    /// Makes a shell script the program at the server's path. A shell writes it, as a descriptor of ours could stray
    /// into another test's child and keep the file busy.
    fn install_script(&self, script: &str) {
        fs::remove_file(self.path("ostia")).unwrap();
        let write = ["-c", r#"printf '#!/bin/sh\n%s\n' "$1" > ostia"#, "sh", script];
        assert!(Command::new("sh").args(write).current_dir(&self.folder).status().unwrap().success());
        fs::set_permissions(self.path("ostia"), fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn restore_program(&self) {
        fs::remove_file(self.path("ostia")).and_then(|()| symlink(PROGRAM, self.path("ostia"))).unwrap();
    }

    /// Gives the line of the log that tells of a failure.
    fn await_outcome(&mut self) -> Result<(), String> {
        loop {
            let line = self.program.next_log_line();
            if line.is_empty() || line.contains("the upgrade failed") {
                return Err(line);
            }
            if let Some((before, _)) = line.split_once(" has taken over") {
                self.pid = Pid::from_raw(before.rsplit(' ').next().unwrap().parse().unwrap());
                return Ok(());
            }
        }
    }

    fn try_upgrade(&mut self) -> Result<(), String> {
        self.signal(Signal::USR2);
        self.await_outcome()
    }

    #[track_caller]
    pub fn upgrade(&mut self) {
        self.try_upgrade().unwrap();
    }

    /// Returns the rest of the log, which ends with the last process.
    fn end(&mut self, signal: Signal) -> String {
        self.signal(signal);
        self.pid = None;
        let (first_status, log) = self.program.finish();
        assert!(first_status.success(), "{log}");
        log
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if let Some(pid) = self.pid {
            // The group has any successor that is not known yet. A daemon has left it.
            let _ = (
                kill_process(pid, Signal::KILL),
                kill_process_group(Pid::from_child(&self.program.child), Signal::KILL),
            );
        }
    }
}

fn await_blocked(client: &mut Client, count: usize) {
    eventually(|| client.info("blocked_clients") == count);
}

fn run_all(client: &mut Client, lines: &[&str]) {
    for line in lines {
        let reply = client.run(line);
        assert!(!matches!(reply, Resp::Error(_)), "{line}: {reply:?}");
    }
}

#[test]
fn the_new_process_has_the_items_the_scripts_and_the_changed_settings() {
    let mut service = Service::start(&["--slowlog-max-len", "7"]);
    let (mut client, mut text) = (service.connect(), service.connect());
    client.fill("k", 3000, 20);
    run_all(&mut client, &["RPUSH list a b", "SET brief v EX 1000", "SELECT 3", "ZADD scores 1.5 m"]);
    run_all(&mut client, &["CONFIG SET maxmemory 100mb maxmemory-policy volatile-lru notify-keyspace-events Ex"]);
    let (sha, settings) = (client.call(&["SCRIPT", "LOAD", "return 7"]).text(), client.run("CONFIG GET *"));
    text.send("set flagged 9 0 1\r\nx\r\n").expect("STORED\r\n");
    let before = text.send("gets flagged\r\n").lines_until("END");
    for count in 1..=2 {
        service.upgrade();
        assert_eq!(
            (client.info("upgrades"), client.info("process_id")),
            (count, service.pid.unwrap().as_raw_pid() as usize)
        );
    }
    assert!(service.program.child.wait().unwrap().success());
    assert_eq!((client.run("ZSCORE scores m"), client.run("CONFIG GET *")), (Resp::bulk("1.5"), settings));
    assert_eq!(client.call(&["EVALSHA", &sha, "0"]), Resp::Int(7));
    assert_eq!(text.send("gets flagged\r\n").lines_until("END"), before);
    let cas = |lines: &[String]| lines[0].rsplit(' ').next().unwrap().parse::<u64>().unwrap();
    assert!(cas(&text.send("gets k1\r\n").lines_until("END")) > cas(&before));
    let mut newcomer = service.connect();
    assert_eq!((newcomer.run("DBSIZE"), newcomer.run("LRANGE list 0 -1")), (Resp::Int(3003), Resp::bulks(&["a", "b"])));
    assert!(matches!(newcomer.run("TTL brief"), Resp::Int(900..=1000)));
    assert_eq!((newcomer.info("repl_backlog_active"), newcomer.info("connected_clients")), (0, 3));
}

#[test]
fn connections_keep_their_protocol_their_login_and_their_names() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("passwords"), "app:secret\n").unwrap();
    let mut service = Service::start_in(folder, &["-Y", "passwords"]);
    let [mut resp, mut text, mut binary, mut stranger, mut silent] = [(); 5].map(|()| service.connect());
    run_all(&mut resp, &["HELLO 3 AUTH app secret SETNAME worker", "CLIENT SETINFO lib-name mine", "SELECT 2"]);
    text.send("set x 0 0 10\r\napp secret\r\nset k 0 0 1\r\nv\r\n").expect("STORED\r\nSTORED\r\n");
    assert_eq!(binary.send(frame(0x21, b"", b"PLAIN", b"\0app\0secret")).response().status, 0);
    stranger.send("PING\r\n").expect("-NOAUTH Authentication required.\r\n");
    let identity = |client: &mut Client| {
        let kept = ["id=", "addr=", "laddr=", "name=", "db=", "user=", "resp=", "lib-name="];
        let line = client.run("CLIENT INFO").text();
        line.split(' ').filter(|field| kept.iter().any(|name| field.starts_with(name))).collect::<Vec<_>>().join(" ")
    };
    let before = identity(&mut resp);
    // As if only root could read it.
    fs::remove_file(service.path("passwords")).unwrap();
    service.upgrade();
    service.upgrade();
    assert_eq!(identity(&mut resp), before);
    resp.send("GET k\r\n").expect("_\r\n");
    text.send("get k\r\n").expect("VALUE k 0 1\r\nv\r\nEND\r\n");
    assert_eq!(binary.send(frame(GET, b"", b"k", b"")).response().value, b"v");
    stranger.send("GET k\r\nAUTH app secret\r\n").expect("-NOAUTH Authentication required.\r\n+OK\r\n");
    silent.send("get k\r\n").expect("CLIENT_ERROR unauthenticated\r\n");
    let mut newcomers = [(); 4].map(|()| service.connect());
    newcomers.iter_mut().for_each(|client| run_all(client, &["AUTH app secret"]));
    let list = resp.run("CLIENT LIST").text();
    assert_eq!(list.lines().map(|line| line.split(' ').next()).collect::<BTreeSet<_>>().len(), 9, "{list}");
}

#[test]
fn half_read_requests_and_half_sent_replies_go_on() {
    let mut service = Service::start(&[]);
    let [mut admin, mut text, mut resp, mut refused, mut quiet, mut slow, mut slow_text] =
        [(); 7].map(|()| service.connect());
    let value: Vec<u8> = (0..900_000_u32).map(|at| (at % 251) as u8).collect();
    assert_eq!(admin.call(&[&b"SET"[..], b"big", &value]), Resp::ok());
    text.send("version\r\nset a 0 0 6\r\nabc").line();
    resp.send("*1\r\n$4\r\nPING\r\n*3\r\n$3\r\nSET\r\n$1\r\nb\r\n$6\r\nab").expect("+PONG\r\n");
    refused
        .send("set huge 0 0 2000000\r\n")
        .send(vec![b'x'; 1000])
        .expect("SERVER_ERROR object too large for cache\r\n");
    quiet.send("PING\r\nCLIENT REPLY SKIP\r\n").expect("+PONG\r\n");
    slow.send(resp_command(&["GET", "big"]).repeat(20)).send("QUIT\r\n").expect("$900000\r\n");
    slow_text.send(format!("get{}\r\n", " big".repeat(20))).half_close().expect("VALUE big 0 900000\r\n");
    service.upgrade();
    service.upgrade();
    text.send("def\r\nget a\r\n").expect("STORED\r\nVALUE a 0 6\r\nabcdef\r\nEND\r\n");
    resp.send("cdef\r\nGET b\r\n").expect("+OK\r\n$6\r\nabcdef\r\n");
    refused.send(vec![b'x'; 1_999_000]).send("\r\nget huge\r\n").expect("END\r\n");
    quiet.send("ECHO 1\r\nECHO 2\r\n").expect("$1\r\n2\r\n");
    for (client, head, last) in
        [(&mut slow, "$900000\r\n", "+OK\r\n"), (&mut slow_text, "VALUE big 0 900000\r\n", "END\r\n")]
    {
        for number in 1..=20 {
            assert!(client.bytes(value.len()) == value, "value {number} after {head:?}");
            client.expect("\r\n").expect(if number < 20 { head } else { last });
        }
        client.expect_closed();
    }
}

#[test]
fn a_transaction_goes_on_and_one_that_watched_is_aborted() {
    let mut service = Service::start(&[]);
    let [mut open, mut doomed, mut watching, mut both] = [(); 4].map(|()| service.connect());
    run_all(&mut open, &["MULTI", "INCR n", "CLIENT SETNAME queued"]);
    run_all(&mut doomed, &["MULTI", "INCR n"]);
    assert!(matches!(doomed.run("NONSENSE"), Resp::Error(_)));
    run_all(&mut watching, &["WATCH n"]);
    run_all(&mut both, &["WATCH n", "MULTI", "INCR n"]);
    service.upgrade();
    service.upgrade();
    open.send("GET n\r\nEXEC\r\n").expect("+QUEUED\r\n*3\r\n:1\r\n+OK\r\n$1\r\n1\r\n");
    doomed.send("EXEC\r\n").expect("-EXECABORT Transaction discarded because of previous errors.\r\n");
    assert_eq!((watching.transaction(&["INCR n"]), both.run("EXEC")), (Resp::Nil, Resp::Nil));
    run_all(&mut watching, &["WATCH n"]);
    assert_eq!(watching.transaction(&["INCR n"]), Resp::Array(vec![Resp::Int(2)]));
}

#[test]
fn subscribers_miss_no_message() {
    let mut service = Service::start(&[]);
    let [mut publisher, mut slow, mut modern] = [(); 3].map(|()| service.connect());
    run_all(&mut slow, &["SUBSCRIBE news"]);
    run_all(&mut modern, &["HELLO 3", "PSUBSCRIBE p*", "SSUBSCRIBE shard"]);
    let message = |number: usize| format!("{number:07}").repeat(14_000);
    for number in 0..100 {
        assert_eq!(publisher.call(&["PUBLISH", "news", &message(number)]), Resp::Int(1));
        if number % 40 == 39 {
            service.upgrade();
        }
    }
    for number in 0..100 {
        assert!(slow.resp() == Resp::bulks(&["message", "news", &message(number)]), "message {number}");
    }
    assert!(format!("{:?}", slow.run("GET k")).starts_with("-ERR Can't execute 'get'"));
    run_all(&mut publisher, &["PUBLISH pq 1", "SPUBLISH shard 2"]);
    modern.expect(">4\r\n$8\r\npmessage\r\n$2\r\np*\r\n$2\r\npq\r\n$1\r\n1\r\n");
    assert_eq!(modern.resp(), Resp::bulks(&["smessage", "shard", "2"]));
}

#[test]
fn trackers_are_told_to_drop_everything_and_go_on_tracking() {
    const EVERYTHING: &str = ">2\r\n$10\r\ninvalidate\r\n_\r\n";
    const KEY: &str = ">2\r\n$10\r\ninvalidate\r\n*1\r\n$1\r\nk\r\n";
    const REDIRECTED: &str = "*3\r\n$7\r\nmessage\r\n$20\r\n__redis__:invalidate\r\n";
    let mut service = Service::start(&[]);
    let [mut writer, mut plain, mut broadcast, mut chooser, mut owner, mut target] =
        [(); 6].map(|()| service.connect());
    let Resp::Int(id) = target.run("CLIENT ID") else { panic!("an id is a number") };
    run_all(&mut target, &["SUBSCRIBE __redis__:invalidate"]);
    run_all(&mut owner, &[&format!("CLIENT TRACKING ON REDIRECT {id}"), "GET k"]);
    run_all(&mut plain, &["HELLO 3", "CLIENT TRACKING ON", "GET k"]);
    run_all(&mut broadcast, &["HELLO 3", "CLIENT TRACKING ON BCAST PREFIX k NOLOOP"]);
    run_all(&mut chooser, &["HELLO 3", "CLIENT TRACKING ON OPTIN", "CLIENT CACHING YES"]);
    let options = broadcast.run("CLIENT TRACKINGINFO");
    service.upgrade();
    assert_eq!(broadcast.run("CLIENT TRACKINGINFO"), options);
    target.expect(REDIRECTED).expect("$-1\r\n");
    for client in [plain.expect(EVERYTHING), chooser.expect(EVERYTHING), &mut owner] {
        assert_eq!(client.run("GET k"), Resp::Nil);
    }
    run_all(&mut writer, &["SET k v"]);
    [plain, broadcast, chooser].iter_mut().for_each(|client| _ = client.expect(KEY));
    target.expect(REDIRECTED).expect("*1\r\n$1\r\nk\r\n");
}

#[test]
fn blocked_clients_keep_their_places_and_their_deadlines() {
    let mut service = Service::start(&[]);
    let (mut admin, mut waiters) = (service.connect(), service.program.connect_in_turn(6));
    for (before, waiter) in waiters.iter_mut().rev().enumerate() {
        waiter.send("BLPOP queue 0\r\nPING\r\n");
        await_blocked(&mut admin, before + 1);
    }
    service.upgrade();
    service.upgrade();
    admin.send("RPUSH queue 0 1 2 3 4 5\r\n").expect(":6\r\n");
    for (number, waiter) in waiters.iter_mut().rev().enumerate() {
        assert_eq!(waiter.resp(), Resp::bulks(&["queue", &number.to_string()]));
        waiter.expect("+PONG\r\n");
    }

    // If each upgrade started their time afresh, they would never end.
    let began = Instant::now();
    waiters[0].send("BLPOP queue 1\r\n");
    waiters[1].send("WAIT 1 1000\r\n");
    while began.elapsed() < Duration::from_secs(1) || admin.info("blocked_clients") > 0 {
        assert!(began.elapsed() < PATIENCE);
        service.upgrade();
    }
    waiters[0].expect("*-1\r\n");
    waiters[1].expect(":0\r\n");
}

#[test]
fn a_pause_of_clients_stays_on() {
    let mut service = Service::start(&[]);
    let (mut admin, mut writer) = (service.connect(), service.connect());
    run_all(&mut admin, &["CLIENT PAUSE 100000 WRITE"]);
    writer.send("SET k v\r\n");
    service.upgrade();
    await_blocked(&mut admin, 1);
    assert_eq!((admin.run("GET k"), admin.run("CLIENT UNPAUSE")), (Resp::Nil, Resp::ok()));
    writer.expect("+OK\r\n");
}

#[test]
fn a_scan_that_spans_upgrades_misses_nothing() {
    let mut service = Service::start(&[]);
    let (mut client, names) = (service.connect(), (0..2000).map(|number| format!("k{number}")));
    client.fill("k", 2000, 1);
    run_all(&mut client, &["SELECT 1", &format!("SADD set {}", names.clone().collect::<Vec<_>>().join(" "))]);
    for (db, command) in [("SELECT 0", "SCAN"), ("SELECT 1", "SSCAN set")] {
        run_all(&mut client, &[db]);
        let (mut cursor, mut seen) = ("0".to_owned(), BTreeSet::new());
        for step in 1.. {
            let mut reply = client.run(&format!("{command} {cursor} COUNT 100")).into_array();
            seen.extend(reply.remove(1).into_array().iter().map(Resp::text));
            cursor = reply[0].text();
            match step {
                _ if cursor == "0" => break,
                8 | 16 => service.upgrade(),
                _ => {}
            }
        }
        assert!(seen == names.clone().collect(), "{command} saw {}", seen.len());
    }
    assert_eq!(client.info("upgrades"), 4);
}

#[test]
fn an_upgrade_waits_for_a_listing_of_keys() {
    let mut service = Service::start(&[]);
    let (mut client, mut lister) = (service.connect(), service.connect());
    client.fill(&"k".repeat(240), 40_000, 1);
    lister.send("lru_crawler metadump all\r\n").expect("OK\r\n");
    service.signal(Signal::USR2);
    eventually(|| client.info("sync_full") + client.info("upgrades") > 0);
    // Only its last line ends in CRLF.
    assert_eq!(lister.line().lines().filter(|line| line.starts_with("key=")).count(), 40_000);
    service.await_outcome().unwrap();
    assert!(lister.ask("version").starts_with("VERSION"));
}

#[test]
fn busy_clients_see_no_error_and_lose_no_write() {
    let mut service = Service::start(&[]);
    let (address, is_over) = (service.program.addresses()[0], AtomicBool::new(false));
    let began = Instant::now();
    let repeat = |work: &dyn Fn(&mut Client, i64)| {
        let mut client = Client::connect(address);
        let goes_on = |_: &i64| !is_over.load(Relaxed) && began.elapsed() < 3 * PATIENCE;
        for round in (1..20_000).take_while(goes_on) {
            work(&mut client, round);
            std::thread::sleep(Duration::from_micros(500));
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            repeat(&|client, round| {
                client.send("INCR piped\r\n".repeat(20));
                (1..=20).for_each(|at| assert_eq!(client.resp(), Resp::Int(20 * (round - 1) + at)));
            });
        });
        scope.spawn(|| repeat(&|_, round| assert_eq!(Client::connect(address).run("INCR visits"), Resp::Int(round))));
        scope.spawn(|| {
            let other = std::cell::RefCell::new(Client::connect(address));
            repeat(&|client, round| {
                client.send("BLPOP jobs 0\r\n");
                other.borrow_mut().send(format!("RPUSH jobs {round}\r\n")).expect(":1\r\n");
                assert_eq!(client.resp(), Resp::bulks(&["jobs", &round.to_string()]));
            });
        });
        let outcome = (0..10).try_for_each(|_| service.try_upgrade());
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn more_connections_than_one_message_takes_are_dealt_among_another_number_of_loops() {
    let mut service = Service::start(&["-t", "1"]);
    let mut clients = service.program.connect_in_turn(270);
    service.install_script(&format!(r#"exec {PROGRAM} "$@" -t 3"#));
    for _ in 0..2 {
        service.upgrade();
        clients.iter_mut().for_each(|client| _ = client.send("PING\r\n").expect("+PONG\r\n"));
        assert_eq!(service.connect().stat("threads"), 3);
    }
}

#[test]
fn the_old_process_goes_on_and_says_why_the_new_one_failed() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("passwords"), "app:secret\n").unwrap();
    let mut service = Service::start_in(folder, &["-Y", "passwords", "-m", "1024", "-e", "cache", "-P", "pid"]);
    let mut client = service.connect();
    run_all(&mut client, &["AUTH app secret", "SET k v", "WATCH k"]);
    let cases = [
        ("exit 3".to_owned(), "has ended (exit status: 3)"),
        ("kill -9 $$".to_owned(), "has ended (signal: 9"),
        (r"printf '\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0' >&0; exec cat > /dev/null".to_owned(), "cannot be understood"),
        (format!(r#"exec {PROGRAM} "$@" --no-such-flag"#), "has ended (exit status: 2)"),
        (format!(r#"exec {PROGRAM} "$@" -Y nowhere"#), "gave up: cannot use the password file"),
        (format!(r#"exec {PROGRAM} "$@" -p 1"#), "gave up: it would listen on other addresses"),
        (format!(r#"ulimit -v 600000; exec {PROGRAM} "$@""#), "gave up: there is no memory for it"),
        // This one fails at the last moment, while the clients are held.
        (format!(r#"exec {PROGRAM} "$@" -e nowhere/cache"#), "gave up: it cannot open"),
    ];
    for (script, reason) in cases {
        service.install_script(&script);
        let line = service.try_upgrade().unwrap_err();
        let info = client.run("INFO server");
        assert!(line.contains(reason) && info.text().contains(reason), "{script}: {line} {info:?}");
        assert_eq!((info.field("upgrades"), info.field("upgrade_in_progress")), (0, 0));
    }
    fs::remove_file(service.path("ostia")).unwrap();
    assert!(service.try_upgrade().unwrap_err().contains("cannot run"));
    assert_eq!(client.transaction(&["GET k"]), Resp::bulks(&["v"]));
    assert_eq!(client.run("SAVE"), Resp::ok());
    assert_eq!(fs::read_to_string(service.path("pid")).unwrap().trim(), service.program.child.id().to_string());
    symlink(PROGRAM, service.path("ostia")).unwrap();
    service.upgrade();
    assert_eq!(client.run("GET k"), Resp::bulk("v"));
}

#[test]
fn a_server_that_is_stopped_during_an_upgrade_ends_the_new_process_and_saves() {
    let mut service = Service::start(&["-e", "cache"]);
    run_all(&mut service.connect(), &["SET k v"]);
    service.install_script("exec cat > /dev/null");
    service.signal(Signal::USR2);
    service.program.await_log("upgrading to");
    service.signal(Signal::USR2);
    service.program.await_log("already under way");
    let log = service.end(Signal::TERM);
    assert!(log.contains("the server is stopping") && log.contains("saved 1 item to"), "{log}");
}

#[test]
fn the_saved_file_stays_locked_and_its_journal_goes_on() {
    for (signal, expected) in [(Signal::TERM, ["late"].as_slice()), (Signal::KILL, &[])] {
        let mut service = Service::start(&["-e", "cache", "--save-every", "1000"]);
        let mut client = service.connect();
        run_all(&mut client, &["SET early v", "SELECT 1", "SET other v", "SAVE", "FLUSHDB", "SELECT 0"]);
        let (saved_at, file) = (client.run("LASTSAVE"), service.path("cache"));
        service.upgrade();
        assert!(service.program.child.wait().unwrap().success());
        let again = || Program::try_start(ostia(&["--save-every", "1000", "-e"]).arg(&file));
        assert!(again().err().unwrap().contains("another ostia is using it"));
        assert_eq!(client.run("LASTSAVE"), saved_at);
        run_all(&mut client, &["FLUSHDB", "SET late v"]);
        service.end(signal);
        // A process that was killed may close its log before its lock.
        let mut restarted = None;
        eventually(|| again().map(|program| restarted = Some(program)).is_ok());
        let mut client = restarted.as_ref().unwrap().connect();
        assert_eq!(client.run("KEYS *"), Resp::bulks(expected), "{signal:?}");
        client.send("SELECT 1\r\nDBSIZE\r\n").expect("+OK\r\n:0\r\n");
    }
}

#[test]
fn a_daemon_passes_on_its_socket_its_pid_file_and_its_metrics_and_tells_systemd() {
    let folder = tempfile::tempdir().unwrap();
    let systemd = UnixDatagram::bind(folder.path().join("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let notice = || {
        let mut bytes = [0; 1000];
        let len = systemd.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..len]).into_owned()
    };
    let mut service = Service::start_in(folder, &["-d", "-v", "-s", "socket", "-P", "pid", "--metrics", "127.0.0.1:0"]);
    let pid_in_file = |service: &Service| {
        Pid::from_raw(fs::read_to_string(service.path("pid")).unwrap().trim().parse().unwrap()).unwrap()
    };
    service.pid = Some(pid_in_file(&service));
    let ready = format!("READY=1\nSTATUS=version {}", ostia::VERSION);
    assert_eq!(notice(), ready);
    let metrics = service.program.start_up.split("http://").nth(1).unwrap().split('/').next().unwrap().to_owned();
    let mut early = UnixStream::connect(service.path("socket")).unwrap();
    early.write_all(b"set k 0 0 1 noreply\r\nv\r\n").unwrap();

    service.install_script(&format!(r#"exec {PROGRAM} "$@" -m 32"#));
    service.try_upgrade().unwrap_err();
    assert!(notice().starts_with(&format!("{ready}; the last upgrade failed: the new program gave up")));
    service.restore_program();
    for _ in 0..2 {
        service.upgrade();
        assert_eq!(
            BTreeSet::from([notice(), notice()]),
            [format!("MAINPID={}", service.pid.unwrap()), ready.clone()].into()
        );
        assert_eq!(Some(pid_in_file(&service)), service.pid);
        let mut page = String::new();
        let mut scraper = TcpStream::connect(&metrics).unwrap();
        scraper.write_all(b"GET /health HTTP/1.0\r\n\r\n").and_then(|()| scraper.read_to_string(&mut page)).unwrap();
        assert!(page.ends_with("ready\n"), "{page}");
    }
    for mut stream in [early, UnixStream::connect(service.path("socket")).unwrap()] {
        let mut reply = String::new();
        stream.write_all(b"get k\r\nquit\r\n").and_then(|()| stream.read_to_string(&mut reply)).unwrap();
        assert_eq!(reply, "VALUE k 0 1\r\nv\r\nEND\r\n");
    }
    service.end(Signal::TERM);
    assert!(!service.path("socket").exists() && !service.path("pid").exists());
}

#[test]
fn a_primary_and_its_replica_resume_without_a_new_copy() {
    let (mut primary, mut replica) = (Service::start(&[]), Service::start(&[]));
    let (mut writer, mut reader) = (primary.connect(), replica.connect());
    run_all(&mut reader, &[&format!("REPLICAOF 127.0.0.1 {}", primary.program.addresses()[0].port())]);
    let mut write = |round: i64| {
        writer.send("INCR n\r\nWAIT 1 0\r\n").expect(format!(":{round}\r\n:1\r\n"));
        assert_eq!(reader.run("GET n"), Resp::bulk(round.to_string()));
        assert!(format!("{:?}", reader.run("SET k v")).starts_with("-READONLY"));
        writer.info("sync_full")
    };
    assert_eq!(write(1), 1);
    replica.upgrade();
    assert_eq!(write(2), 1);
    primary.upgrade();
    assert_eq!(write(3), 0);
}

#[test]
fn a_promoted_replica_stays_a_primary_whatever_its_command_line_says() {
    let primary = TestServer::start();
    let mut service = Service::start(&["--replica-of", &primary.address.to_string()]);
    let mut client = service.connect();
    run_all(&mut client, &["REPLICAOF NO ONE", "SET k v"]);
    service.upgrade();
    assert_eq!(
        (client.run("ROLE").into_array().remove(0), client.run("APPEND k w")),
        (Resp::bulk("master"), Resp::Int(2))
    );
}
