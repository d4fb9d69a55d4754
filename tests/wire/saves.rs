//! Saving and loading keep to the memory limit, and go on beside other work.

use std::thread;
use std::time::{Duration, Instant};

use crate::restart::{place, start};
use crate::support::client::{PATIENCE, Resp};
use crate::support::program::{Program, eventually, ostia};

#[test]
fn a_file_saved_just_after_the_limit_was_lowered_is_not_loaded_past_it() {
    let (_folder, file) = place();
    let server = start(&file, &["-M", "-m", "64"]);
    server.connect().fill("k", 2000, 10_000);
    assert_eq!(server.connect().ask("cache_memlimit 8"), "OK");
    server.stop();

    let log = Program::try_start(ostia(&["-M", "-m", "8", "-e"]).arg(&file)).err().expect("it refuses to start");
    assert!(log.contains("does not fit in -m"), "{log}");
    let server = start(&file, &["-m", "8"]);
    let peak = server.connect().info("used_memory_peak");
    assert!((4 << 20..=(8 << 20) * 105 / 100).contains(&peak), "{peak} bytes were loaded");
}

#[test]
fn periodic_saves_go_on_while_another_database_is_flushed_again_and_again() {
    const KEYS: usize = 800_000;
    let (_folder, file) = place();
    let server = start(&file, &["-t", "1", "--save-every", "1"]);
    let mut client = server.connect();
    client.fill("k", KEYS, 1);
    client.run("SELECT 1");
    let mut flush = || client.send("SET k v\r\nFLUSHDB\r\nINFO persistence\r\n").expect("+OK\r\n+OK\r\n").resp();
    let first = flush();
    let begun = first.field::<u64>("rdb_saves") + first.field::<u64>("rdb_bgsave_in_progress");
    let began = Instant::now();
    while flush().field::<u64>("rdb_saves") <= begun {
        assert!(began.elapsed() < PATIENCE, "no save was made");
        thread::sleep(Duration::from_micros(500));
    }
    drop(server);
    assert_eq!(start(&file, &[]).connect().run("DBSIZE"), Resp::Int(KEYS as i64));
}

#[test]
fn values_removed_during_a_save_are_not_all_copied_at_once() {
    const VALUES: usize = 80;
    const LEN: usize = 1_000_000;
    let (_folder, file) = place();
    let flags = ["-m", "96", "-t", "1", "--save-every", "1000"];
    let server = start(&file, &flags);
    let mut client = server.connect();
    client.fill("k", VALUES, LEN);
    let keys: String = (0..VALUES).map(|number| format!(" k{number}")).collect();
    let before = server.memory_bytes("VmHWM");
    client.send("BGSAVE\r\n").expect("+Background saving started\r\n");
    // The loop has a turn in which to begin the save.
    client.run("PING");
    assert_eq!(client.run(&format!("UNLINK{keys}")), Resp::Int(VALUES as i64));
    eventually(|| client.info("rdb_saves") == 1);
    let grown = server.memory_bytes("VmHWM").saturating_sub(before);
    assert!(grown < 32 << 20, "resident memory grew by {grown} bytes");

    drop(server);
    let server = start(&file, &flags);
    let mut client = server.connect();
    let saved = client.run("GET k0");
    assert!(saved == Resp::Nil || saved == Resp::bulk("v".repeat(LEN)), "{saved:?}");
    for number in 1..VALUES {
        assert_eq!(client.run(&format!("GET k{number}")), saved, "the file does not show one instant");
    }
}
