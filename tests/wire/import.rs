//! Moving in from Redis: its saved files, and the payloads of `DUMP` and `RESTORE`.

use std::path::{Path, PathBuf};

use crate::support::client::Resp;
use crate::support::program::{Program, eventually, ostia};
use crate::support::{Client, TestServer};

fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}.rdb", env!("CARGO_MANIFEST_DIR"))
}

/// A file of strings, each with its database, and with no checksum.
pub fn file_of(strings: &[(u8, &[u8], &[u8])]) -> Vec<u8> {
    let counted = |bytes: &[u8]| [&[0x80], &(bytes.len() as u32).to_be_bytes()[..], bytes].concat();
    let keys = strings.iter().flat_map(|&(db, key, value)| [vec![0xfe, db, 0], counted(key), counted(value)].concat());
    b"REDIS0011".iter().copied().chain(keys).chain([0xff]).chain([0; 8]).collect()
}

fn write(folder: &Path, bytes: &[u8]) -> PathBuf {
    std::fs::write(folder.join("dump.rdb"), bytes).unwrap();
    folder.join("dump.rdb")
}

fn start(file: impl AsRef<Path>, flags: &[&str]) -> Result<Program, String> {
    Program::try_start(ostia(flags).arg("--import-rdb").arg(file.as_ref()))
}

fn dump(client: &mut Client, key: &str) -> Vec<u8> {
    let Resp::Bulk(payload) = client.call(&["DUMP", key]) else { panic!("{key} has no payload") };
    payload
}

fn restore(client: &mut Client, key: &str, ttl: &str, payload: &[u8], options: &str) -> Resp {
    let words = [&b"RESTORE"[..], key.as_bytes(), ttl.as_bytes(), payload];
    client.call(&words.into_iter().chain(options.split_whitespace().map(str::as_bytes)).collect::<Vec<_>>())
}

#[test]
fn a_type_that_we_lack_stops_the_import_with_the_keys_names_unless_it_is_skipped() {
    for name in ["redis-8.8", "valkey-9.1"] {
        let refused = start(fixture(name), &["--import-skip", "limits,memory"]).err().unwrap();
        let program = start(fixture(name), &["--import-skip", "types"]).unwrap();
        for named in ["\"stream\" (a stream)", "\"timed\" (a hash with field expiry)", "\"large-timed\" (a hash"] {
            assert!(refused.contains(named) && program.start_up.contains(named), "{refused}{}", program.start_up);
        }
        assert!(refused.contains("--import-skip types"), "{refused}");
        assert!(program.start_up.contains("libraries of functions: 1"), "{}", program.start_up);
        let mut client = program.connect();
        let cases = [
            ("DBSIZE", Resp::Int(13)),
            ("EXISTS expired stream timed", Resp::Int(0)),
            ("PEXPIRETIME lasting", Resp::Int(4_102_444_800_000)),
            ("GET compressed", Resp::bulk("ab".repeat(50))),
            ("LRANGE list 0 3", Resp::bulks(&["a", "5", "-4000", "70000"])),
            ("HGETALL hash", Resp::bulks(&["f", "v", "n", "1"])),
            ("SISMEMBER intset -40000", Resp::Int(1)),
            ("ZRANGE large-zset 0 1 WITHSCORES", Resp::bulks(&["z", "-0.25", "a", "2"])),
            ("SELECT 3", Resp::ok()),
            ("GET elsewhere", Resp::bulk("3")),
        ];
        for (command, expected) in cases {
            assert_eq!(client.run(command), expected, "{name}: {command}");
        }
    }
}

#[test]
fn keys_past_the_limits_or_without_room_are_never_lost_in_silence() {
    let (folder, long, large) = (tempfile::tempdir().unwrap(), vec![b'k'; 70_000], vec![b'v'; 3 << 20]);
    let past_limits = file_of(&[(0, &long, b"1"), (0, b"large\n", &large), (16, b"high", b"1"), (0, b"kept", b"1")]);
    let file = write(folder.path(), &past_limits);
    let refused = start(&file, &["-m", "8", "--import-skip", "types"]).err().unwrap();
    let program = start(&file, &["-m", "8", "--import-skip", "limits"]).unwrap();
    for named in ["3 keys past", "kk\"... (a key of over", "\"large\\n\" (over the value", "\"high\" in database 16"] {
        assert!(refused.contains(named) && program.start_up.contains(named), "{refused}{}", program.start_up);
    }
    assert_eq!(program.connect().run("KEYS *"), Resp::bulks(&["kept"]));

    let names: Vec<_> = (0..12_000).map(|number| number.to_string()).collect();
    let strings: Vec<_> = names.iter().map(|name| (0, name.as_bytes(), &large[..1000])).collect();
    let file = write(folder.path(), &file_of(&strings));
    assert_eq!(
        start(&file, &["-m", "8"]).unwrap().connect().run("DBSIZE"),
        Resp::Int(12_000),
        "they fit if compressed"
    );
    let refused = start(&file, &["-m", "8", "--no-compression"]).err().unwrap();
    assert!(refused.contains("for which -m has no room (--import-skip memory"), "{refused}");
    let program = start(&file, &["-m", "8", "--no-compression", "--import-skip", "memory"]).unwrap();
    let Resp::Int(kept @ 6000..) = program.connect().run("DBSIZE") else { panic!("{}", program.start_up) };
    assert!(program.start_up.contains(&format!("left out {} keys", 12_000 - kept)), "{}", program.start_up);
    assert_eq!(program.connect().info("evicted_keys"), 0);
    assert_eq!(start(&file, &["-m", "8"]).unwrap().connect().run("DBSIZE"), Resp::Int(12_000), "they fit compressed");
}

#[test]
fn a_file_that_cannot_be_read_whole_stops_the_start() {
    let (folder, sound) = (tempfile::tempdir().unwrap(), std::fs::read(fixture("redis-8.8")).unwrap());
    let cases = [
        (sound[..sound.len() - 1].to_vec(), "it ends too soon"),
        ([&sound[..sound.len() - 8], b"checksum"].concat(), "its checksum is wrong"),
        (b"*2\r\n$6\r\nSELECT\r\n".to_vec(), "it is not an RDB file"),
        (b"REDIS0099\x63\x03new".to_vec(), "the key \"new\" cannot be read"),
    ];
    for (bytes, reason) in cases {
        let log = start(write(folder.path(), &bytes), &["--import-skip", "types,limits,memory"]).err().unwrap();
        assert!(log.contains(reason), "{log}");
    }
    assert!(start(folder.path().join("absent"), &[]).err().unwrap().contains("No such file"));
}

#[test]
fn a_warm_restart_does_not_import_again() {
    let folder = tempfile::tempdir().unwrap();
    let (file, saved) = (write(folder.path(), &file_of(&[(0, b"k", b"old")])), folder.path().join("saved"));
    let program = start(&file, &["-e", saved.to_str().unwrap()]).unwrap();
    assert_eq!(program.connect().run("GETSET k new"), Resp::bulk("old"));
    program.stop();
    assert_eq!(start(&file, &["-e", saved.to_str().unwrap()]).unwrap().connect().run("GET k"), Resp::bulk("new"));
}

#[test]
fn a_crash_does_not_bring_the_imported_values_back() {
    let folder = tempfile::tempdir().unwrap();
    let file = write(folder.path(), &file_of(&[(0, b"k", b"old")]));
    for (name, flags) in [("cache", &[][..]), ("data", &["--save-every", "3600"])] {
        let saved = folder.path().join(name);
        let flags = [&["-e", saved.to_str().unwrap()], flags].concat();
        let program = start(&file, &flags).unwrap();
        eventually(|| saved.exists());
        assert_eq!(program.connect().run("GET k"), Resp::bulk("old"));
        assert_eq!(program.connect().run("FLUSHALL"), Resp::ok());
        drop(program);
        assert_eq!(start(&file, &flags).unwrap().connect().run("GET k"), Resp::Nil, "{name}");
    }
}

#[test]
fn every_type_comes_back_from_its_payload() {
    let server = TestServer::start();
    let mut client = server.connect();
    for count in [1, 70, 3000] {
        let words = |word: fn(usize) -> String| (0..count).map(word).collect::<Vec<_>>().join(" ");
        let cases = [
            (format!("SET k {}", "v".repeat(count * 20)), "GET"),
            (format!("RPUSH k {}", words(|n| "e".repeat(n % 300 + 1))), "LRANGE 0 -1"),
            (format!("HSET k {}", words(|n| format!("f{n} {n}"))), "HGETALL"),
            (format!("SADD k {}", words(|n| n.to_string())), "SMEMBERS"),
            (format!("ZADD k {}", words(|n| format!("{}.5 m{n}", n % 7))), "ZRANGE 0 -1 WITHSCORES"),
        ];
        for (write, read) in cases {
            client.run("DEL k");
            client.run(&write);
            let payload = dump(&mut client, "k");
            assert_eq!(restore(&mut client, "copy", "500000", &payload, "REPLACE"), Resp::ok(), "{read}");
            let [original, copy] = ["k", "copy"].map(|key| {
                let mut words: Vec<_> = read.split(' ').collect();
                words.insert(1, key);
                match client.call(&words) {
                    Resp::Array(mut members) if read == "SMEMBERS" => {
                        members.sort_by_key(Resp::text);
                        Resp::Array(members)
                    }
                    reply => reply,
                }
            });
            assert_eq!(original, copy, "{read} of {count}");
            assert!(matches!(client.run("TTL copy"), Resp::Int(400..=500)));
        }
    }
}

#[test]
fn restore_takes_the_options_of_redis_and_a_refusal_changes_nothing() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.run("SET k new");
    let (payload, stream) = (dump(&mut client, "k"), ostia::rdb::payload::seal(b"\x0f\0\0\0\0\0".to_vec()));
    client.run("SET k old");
    let refusals: [(_, &[u8], _, _); 8] = [
        ("0", &payload, "", "BUSYKEY Target key name already exists."),
        ("-1", &payload, "REPLACE", "ERR Invalid TTL value, must be >= 0"),
        ("0", &payload, "REPLACE IDLETIME -1", "ERR Invalid IDLETIME value, must be >= 0"),
        ("0", &payload, "REPLACE FREQ 256", "ERR Invalid FREQ value, must be >= 0 and <= 255"),
        ("0", &payload, "REPLACE FREQ 1 IDLETIME 1", "ERR syntax error"),
        ("0", &payload[2..], "REPLACE", "ERR DUMP payload version or checksum are wrong"),
        ("0", &ostia::rdb::payload::seal(vec![2, 1]), "REPLACE", "ERR Bad data format"),
        ("0", &stream, "REPLACE", "ERR \"k\" is a stream, which ostia lacks"),
    ];
    for (ttl, payload, options, error) in refusals {
        assert_eq!(restore(&mut client, "k", ttl, payload, options), Resp::Error(error.into()));
        assert_eq!(client.run("GET k"), Resp::bulk("old"));
    }
    assert_eq!(restore(&mut client, "k", "4102444800000", &payload, "replace absttl idletime 900"), Resp::ok());
    assert!(matches!(client.run("OBJECT IDLETIME k"), Resp::Int(900..1000)));
    assert_eq!(client.run("PEXPIRETIME k"), Resp::Int(4_102_444_800_000));
    assert_eq!(restore(&mut client, "k", "1", &payload, "REPLACE ABSTTL"), Resp::ok());
    assert_eq!(client.run("DUMP k"), Resp::Nil);
}
