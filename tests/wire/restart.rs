//! Warm restart, with the real binary.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::Client;
use crate::support::client::Resp;
use crate::support::program::{Program, eventually, ostia};

pub fn place() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("cache");
    (folder, file)
}

pub fn start(file: &Path, flags: &[&str]) -> Program {
    Program::start(ostia(flags).arg("-e").arg(file))
}

pub fn stop(mut program: Program, signal: Signal) {
    program.signal(signal);
    let (status, log) = program.finish();
    assert!(status.success(), "{log}");
}

fn get(client: &mut Client, key: &str) -> Vec<String> {
    client.send(format!("gets {key}\r\n")).lines_until("END")
}

#[test]
fn each_way_of_stopping_saves_and_a_crash_brings_nothing_back() {
    let (_folder, file) = place();
    let mut program = start(&file, &[]);
    for (round, signal) in [Signal::TERM, Signal::INT, Signal::USR1].into_iter().enumerate() {
        assert_eq!(program.connect().ask(&format!("set k 7 1000 1\r\n{round}")), "STORED");
        let before = get(&mut program.connect(), "k");
        stop(program, signal);
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        program = start(&file, &["-t", &(round + 1).to_string()]);
        assert_eq!(get(&mut program.connect(), "k"), before, "{signal:?}");
    }
    assert_eq!(program.connect().ask("delete k"), "DELETED");
    drop(program);
    let program = start(&file, &[]);
    assert!(program.start_up.contains("starting empty"), "{}", program.start_up);
    assert_eq!(program.connect().ask("get k"), "END");
}

#[test]
fn periodic_saves_are_recovered_after_a_crash() {
    let (_folder, file) = place();
    let program = start(&file, &["--save-every", "1"]);
    assert_eq!(program.connect().ask("alist_push list 1\r\na"), "STORED");
    eventually(|| file.metadata().is_ok_and(|file| file.len() > 64));
    drop(program);
    for _ in 0..2 {
        assert_eq!(start(&file, &["--save-every", "1000"]).connect().ask("alist_length list"), "1");
    }
}

#[test]
fn a_kill_during_a_save_leaves_one_whole_generation() {
    const KEYS: usize = 30_000;
    let ((_folder, file), mut random) = (place(), fastrand::Rng::with_seed(1));
    let mut last = None;
    for generation in 0..12 {
        let program = start(&file, &["--save-every", "1000"]);
        let mut client = program.connect();
        let keys: Vec<String> = (0..KEYS).map(|key| key.to_string()).collect();
        let lines = client.send(format!("get {}\r\n", keys.join(" "))).lines_until("END");
        let values: Vec<u32> = lines.iter().filter_map(|line| line.trim().parse().ok()).collect();
        let loaded = values.first().copied();
        assert!(values == loaded.map_or(Vec::new(), |loaded| vec![loaded; KEYS]), "a mixed or partial file");
        assert!(loaded >= last && !program.start_up.contains("damaged"), "{}", program.start_up);
        last = loaded;
        let sets: String =
            keys.iter().map(|key| format!("set {key} 0 0 200 noreply\r\n{generation:200}\r\n")).collect();
        assert_eq!(client.send(sets).ask("get none"), "END");
        if generation % 4 == 0 {
            stop(program, Signal::TERM);
        } else {
            program.signal(Signal::TERM);
            std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
        }
    }
    assert!(last >= Some(8));
}

#[test]
fn a_full_disk_keeps_the_previous_file_and_fails_the_exit() {
    let (folder, file) = place();
    stop(start(&file, &[]), Signal::TERM);
    let before = std::fs::read(&file).unwrap();
    // A limit on the size of files makes writes fail as a full disk does.
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -f 100; exec \"$0\" -p 0 --save-every 1000 -e \"$1\""]);
    let mut program = Program::start(limited.arg(env!("CARGO_BIN_EXE_ostia")).arg(&file));
    assert_eq!(program.connect().ask(&format!("set k 0 0 500000\r\n{}", "v".repeat(500_000))), "STORED");
    program.signal(Signal::TERM);
    let (status, log) = program.finish();
    assert!(!status.success() && log.contains("cannot save"), "{log}");
    assert_eq!(std::fs::read(&file).unwrap(), before);
    assert!(!folder.path().join("cache.new").exists());
}

#[test]
fn a_start_that_fails_after_loading_loses_nothing() {
    let (_folder, file) = place();
    let program = start(&file, &[]);
    assert_eq!(program.connect().ask("set k 0 0 1\r\nv"), "STORED");
    stop(program, Signal::TERM);
    // Enough descriptors for the listeners and the file, but not for the loops.
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 40; exec \"$0\" -p 0 -t 16 -e \"$1\"", env!("CARGO_BIN_EXE_ostia")]);
    let log = Program::try_start(limited.arg(&file)).err().expect("it cannot start");
    assert!(log.contains("loaded 1 item from") && log.contains("cannot start the loops"), "{log}");
    start(&file, &[]).connect().send("get k\r\n").expect("VALUE k 0 1\r\nv\r\nEND\r\n");
}

#[test]
fn a_path_that_cannot_be_written_is_reported_at_start() {
    let (folder, _) = place();
    for path in [folder.path().join("missing/cache"), folder.path().to_owned()] {
        let log = Program::try_start(ostia(&["-e"]).arg(&path)).err().expect("it refuses to start");
        assert!(log.contains("cannot save to"), "{log}");
    }
}

/// The fixture was written by the first release and must never be written again.
#[test]
fn a_file_of_format_1_loads_whole() {
    let (_folder, file) = place();
    std::fs::write(&file, include_bytes!("../fixtures/format-1.ostia")).unwrap();
    let program = start(&file, &[]);
    assert!(program.start_up.contains("loaded 9 items"), "{}", program.start_up);
    let mut client = program.connect();
    client.send("gets plain\r\n").expect("VALUE plain 4294967295 5 12345\r\nhello\r\nEND\r\n");
    client.send("get expired\r\nget_expt dated unix\r\n").expect("END\r\n4102444800\r\nEND\r\n");
    client.send("get long\r\n").expect(format!("VALUE long 0 5000\r\n{}\r\nEND\r\n", "0123456789".repeat(500)));
    client.send("alist_gets_with_time list\r\n").expect(
        "VALUE list 0 1\r\n2\r\nVALUE list 0 1\r\na\r\nVALUE list 0 10\r\n1700000000\r\n\
         VALUE list 0 0\r\n\r\nVALUE list 0 10\r\n1700000001\r\nEND\r\n",
    );
    assert_eq!(client.ask("alist_length empty"), "0");
    client.send("map_to_s map\r\n").expect("VALUE map 0 20\r\n{\"z\"=>\"1\", \"a\"=>\"2\"}\r\nEND\r\n");
    let counters = r#"{"hits":-3,"last_updated_date":"2023-11-14T22:13:20 +00"}"#;
    client
        .send("mapcount_get counters\r\n")
        .expect(format!("VALUE counters 0 {}\r\n{counters}\r\nEND\r\n", counters.len()));
}

#[test]
fn a_save_on_request_is_there_after_a_crash() {
    let (_folder, file) = place();
    let program = start(&file, &[]);
    let mut client = program.connect();
    client.send("SET k saved\r\nSAVE\r\nSET k later\r\n").expect("+OK\r\n".repeat(3));
    program.signal(Signal::KILL);
    drop(program);
    let program = start(&file, &[]);
    let mut client = program.connect();
    client.send("GET k\r\nBGSAVE\r\n").expect("$5\r\nsaved\r\n+Background saving started\r\n");
    eventually(|| format!("{:?}", client.call(&["INFO", "persistence"])).contains("rdb_saves:1"));
}

#[test]
fn what_was_flushed_after_the_last_save_stays_gone_after_a_crash() {
    // What follows the save, and how many keys databases 0 and 1 then come back with.
    let cases: [(&[&str], [i64; 2]); 7] = [
        (&[], [1, 1]),
        (&["FLUSHALL"], [0, 0]),
        (&["FLUSHDB"], [1, 0]),
        (&["MULTI", "FLUSHDB", "EXEC"], [1, 0]),
        (&["EVAL return(redis.call('flushall')) 0"], [0, 0]),
        (&["FLUSHALL", "SET new v", "SAVE"], [0, 1]),
        // The script is undone, as it passes Lua's memory limit.
        (&["EVAL redis.call('flushall');return(string.rep('x',100000000)) 0"], [1, 1]),
    ];
    for flags in [&[][..], &["--save-every", "1000"]] {
        for (commands, expected) in cases {
            let (_folder, file) = place();
            let program = start(&file, flags);
            let mut client = program.connect();
            client.send("SET k v\r\nSELECT 1\r\nSET k v\r\nSAVE\r\n").expect("+OK\r\n".repeat(4));
            commands.iter().for_each(|command| drop(client.run(command)));
            drop(program);
            let program = start(&file, flags);
            let mut client = program.connect();
            let sizes = ["SELECT 0", "SELECT 1"].map(|select| (client.run(select), client.run("DBSIZE")).1);
            assert_eq!(sizes, expected.map(Resp::Int), "{commands:?} with {flags:?}");
        }
    }
}

#[test]
fn memcacheds_flushes_outlive_a_crash_too() {
    for (request, is_due) in [("flush_all", true), ("flush_all 1", true), ("flush_all 1000", false)] {
        let (_folder, file) = place();
        let program = start(&file, &["--save-every", "1000"]);
        program.connect().send("SET k v\r\nSAVE\r\n").expect("+OK\r\n+OK\r\n");
        let mut client = program.connect();
        assert_eq!(client.ask(request), "OK");
        eventually(|| !is_due || client.ask("mg k") == "EN");
        assert_eq!(client.ask("flush_all 2000"), "OK");
        drop(program);
        for _ in 0..2 {
            let reply = start(&file, &["--save-every", "1000"]).connect().ask("mg k");
            assert_eq!(reply, if is_due { "EN" } else { "HD" }, "{request}");
        }
    }
}

#[test]
fn a_backup_from_before_a_flush_can_be_put_back_after_a_stop() {
    let (_folder, file) = place();
    let program = start(&file, &[]);
    let mut client = program.connect();
    client.send("SET k v\r\nSAVE\r\n").expect("+OK\r\n+OK\r\n");
    let backup = std::fs::read(&file).unwrap();
    assert_eq!(client.run("FLUSHALL"), Resp::ok());
    stop(program, Signal::TERM);
    std::fs::write(&file, backup).unwrap();
    assert_eq!(start(&file, &[]).connect().ask("mg k"), "HD");
}
