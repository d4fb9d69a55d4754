//! Redis's list and hash commands, and how they share their data with ROMA's.

use std::collections::HashSet;
use std::thread;

use crate::resp::assert_refused;
use crate::support::client::Resp;
use crate::support::{Client, TestServer, Transcript, play};

#[test]
fn lists_and_hashes_answer_as_in_redis() {
    play(&Transcript::load("redis-collections"));
}

/// Sends a command whose words hold no spaces.
#[track_caller]
fn call(redis: &mut Client, command: &str) -> Resp {
    redis.call(&command.split(' ').collect::<Vec<_>>())
}

#[track_caller]
fn expect_replies(redis: &mut Client, cases: &[(&str, Resp)]) {
    for (command, expected) in cases {
        assert_eq!(&call(redis, command), expected, "{command}");
    }
}

/// The data blocks of a reply that ends in `END`.
fn values(roma: &mut Client, request: &str) -> Vec<String> {
    roma.send(format!("{request}\r\n")).lines_until("END").into_iter().skip(1).step_by(2).collect()
}

fn wrong_type() -> Resp {
    Resp::Error("WRONGTYPE Operation against a key holding the wrong kind of value".into())
}

#[test]
fn each_protocol_reads_the_list_that_the_other_wrote() {
    let server = TestServer::start();
    let (mut roma, mut redis) = (server.connect(), server.connect());
    let elements: Vec<_> = (0..1000).map(|number| number.to_string().repeat(1 + number % 7 * 50)).collect();
    for element in &elements {
        assert_eq!(roma.ask(&format!("alist_push from-roma {}\r\n{element}", element.len())), "STORED");
        redis.call(&["RPUSH", "from-redis", element]);
    }
    assert_eq!(call(&mut redis, "LRANGE from-roma 0 -1"), Resp::bulks(&elements));

    let listing = values(&mut roma, "alist_gets_with_time from-redis");
    assert_eq!(listing[0], "1000");
    assert!(listing[1..].iter().step_by(2).eq(&elements));
    let now = server.stat("time");
    assert!(listing[2..].iter().step_by(2).all(|time| time.parse::<u64>().unwrap().abs_diff(now) < 60));
}

#[test]
fn each_protocol_reads_the_map_that_the_other_wrote() {
    let server = TestServer::start();
    let (mut roma, mut redis) = (server.connect(), server.connect());
    assert_eq!(roma.ask("map_set m b 0 0 1\r\n1"), "STORED");
    expect_replies(&mut redis, &[("HSET m a 2", Resp::Int(1)), ("HGETALL m", Resp::bulks(&["b", "1", "a", "2"]))]);
    assert_eq!(values(&mut roma, "map_to_s m"), [r#"{"b"=>"1", "a"=>"2"}"#]);
    call(&mut redis, "HELLO 3");
    let pair = |field, value| (Resp::bulk(field), Resp::bulk(value));
    assert_eq!(call(&mut redis, "HGETALL m"), Resp::Map(vec![pair("b", "1"), pair("a", "2")]));
}

#[test]
fn lset_reads_all_the_bits_of_its_index() {
    let server = TestServer::start();
    let mut redis = server.connect();
    call(&mut redis, "RPUSH l a");
    for index in [1 << 32, -(1 << 32), i64::MAX, i64::MIN] {
        assert_eq!(
            call(&mut redis, &format!("LSET l {index} b")),
            Resp::Error("ERR index out of range".into()),
            "{index}"
        );
    }
    assert_eq!(call(&mut redis, "LINDEX l 0"), Resp::bulk("a"));
}

#[test]
fn a_collection_that_roma_left_empty_reads_as_empty() {
    let server = TestServer::start();
    let (mut roma, mut redis) = (server.connect(), server.connect());
    roma.send("alist_push l 1\r\na\r\nalist_clear l\r\nmap_set m f 0 0 1\r\na\r\nmap_delete m f\r\n");
    roma.expect("STORED\r\nCLEARED\r\nSTORED\r\nDELETED\r\n");
    let nothing = Resp::Array(Vec::new());
    let cases = [
        ("LLEN l", Resp::Int(0)),
        ("LRANGE l 0 -1", nothing.clone()),
        ("LPOP l", Resp::Nil),
        ("RPOP l 2", Resp::Nil),
        ("RPOPLPUSH l other", Resp::Nil),
        ("LTRIM l 0 0", Resp::ok()),
        ("HLEN m", Resp::Int(0)),
        ("HGETALL m", nothing),
        ("HDEL m f", Resp::Int(0)),
        ("EXISTS l m other", Resp::Int(2)),
    ];
    expect_replies(&mut redis, &cases);
}

#[test]
fn counters_are_a_hash_that_only_counts() {
    let server = TestServer::start();
    let (mut roma, mut redis) = (server.connect(), server.connect());
    values(&mut roma, "mapcount_countup c 4000000000 5\r\na,b:2");
    let cases = [
        ("TYPE c", Resp::Simple("hash".into())),
        ("HINCRBY c n -7", Resp::Int(-7)),
        ("HDEL c a missing", Resp::Int(1)),
        ("HLEN c", Resp::Int(2)),
        ("HGETALL c", Resp::bulks(&["b", "2", "n", "-7"])),
        ("HSCAN c 0 NOVALUES", Resp::Array(vec![Resp::bulk("0"), Resp::bulks(&["b", "n"])])),
        ("HGET c last_updated_date", Resp::Nil),
        ("HGET c ", Resp::Nil),
        ("HINCRBY c  1", wrong_type()),
        ("HINCRBY c a_b 1", wrong_type()),
        ("HDEL c b ", wrong_type()),
        ("HSET c b 1", wrong_type()),
        ("HSETNX c z 1", wrong_type()),
        ("HINCRBYFLOAT c b 1", wrong_type()),
        ("EXPIRETIME c", Resp::Int(4_000_000_000)),
    ];
    expect_replies(&mut redis, &cases);
    let counts = values(&mut roma, "mapcount_get c").remove(0);
    assert!(counts.starts_with(r#"{"b":2,"last_updated_date":"#) && counts.ends_with(r#","n":-7}"#), "{counts}");
    expect_replies(&mut redis, &[("HDEL c b n", Resp::Int(2)), ("EXISTS c", Resp::Int(0))]);
}

#[test]
fn redis_writes_renew_the_date_of_counters() {
    let server = TestServer::start();
    let (mut roma, mut redis) = (server.connect(), server.connect());
    let mut dates = |command: &str, words: &str| {
        ["incremented", "deleted", "untouched"].map(|key| values(&mut roma, &format!("{command} {key} 0 {words}")))
    };
    dates("mapcount_countup", "3\r\na,b");
    let before = dates("mapcount_get", "1\r\n-");
    thread::sleep(std::time::Duration::from_millis(1100));
    for command in ["HINCRBY incremented a 1", "HDEL deleted a", "HDEL untouched c"] {
        call(&mut redis, command);
    }
    let after = dates("mapcount_get", "1\r\n-");
    assert!(after[0] > before[0] && after[1] > before[1] && after[2] == before[2], "{before:?} {after:?}");
}

#[test]
fn a_scan_of_a_large_hash_gives_each_field_once_in_short_steps() {
    // (fields, length of a value, COUNT, the most fields in a step)
    for (len, value_len, count, most) in [(2000, 1, "50", 100), (100, 100_000, "1000", 25)] {
        let server = TestServer::with(|config| config.connection_memory = Some(4 << 20));
        let mut redis = server.connect();
        let value = "v".repeat(value_len);
        (0..len).for_each(|number| _ = call(&mut redis, &format!("HSET h f{number} {value}")));
        let (mut cursor, mut seen) = (b"0".to_vec(), HashSet::new());
        loop {
            let reply = redis.call(&[&b"HSCAN"[..], b"h", &cursor, b"COUNT", count.as_bytes()]);
            let Resp::Array(reply) = reply else { panic!("{reply:?}") };
            let [Resp::Bulk(next), Resp::Array(pairs)] = &reply[..] else { panic!("{reply:?}") };
            assert!(pairs.len() / 2 <= most, "COUNT {count}");
            assert!(pairs.iter().step_by(2).all(|field| seen.insert(format!("{field:?}"))), "COUNT {count}");
            cursor.clone_from(next);
            if cursor == b"0" {
                break;
            }
        }
        assert_eq!(seen.len(), len, "COUNT {count}");
    }
}

#[test]
fn a_refused_write_or_reply_loses_nothing() {
    let server = TestServer::with(|config| (config.memory_limit, config.connection_memory) = (16 << 20, Some(3 << 20)));
    let mut redis = server.connect();
    let large = "x".repeat(1_000_000);
    for _ in 0..4 {
        redis.call(&["RPUSH", "full", &large]);
    }
    redis.call(&["RPUSH", "source", &large]);
    for command in [&format!("RPUSH full small {large}"), "RPOPLPUSH source full", "LPOP full 4"] {
        assert!(matches!(call(&mut redis, command), Resp::Error(_)), "{}", &command[..9]);
    }
    expect_replies(&mut redis, &[("LLEN full", Resp::Int(4)), ("LLEN source", Resp::Int(1))]);
    assert_eq!(call(&mut redis, "RPOPLPUSH full full"), Resp::bulk(&large));
}

#[test]
fn a_write_whose_reply_outgrows_the_connection_memory_is_not_made() {
    const BUDGET: usize = 2 << 20;
    let server = TestServer::with(|config| config.connection_memory = Some(BUDGET));
    let mut redis = server.connect();
    let element = "x".repeat(100_000);
    (0..40).for_each(|_| _ = redis.call(&["RPUSH", "source", &element]));
    call(&mut redis, "HSET h f 1e4000");
    let before = call(&mut redis, "HGET h f");
    for (command, times) in
        [("HINCRBYFLOAT h f 1e4000", 1000), ("LMOVE source source LEFT RIGHT", 40), ("RPOPLPUSH source target", 40)]
    {
        assert_refused(redis.transaction(&vec![command; times]), "ERR reply exceeds the memory budget");
    }
    expect_replies(&mut redis, &[("HGET h f", before), ("LLEN target", Resp::Int(0)), ("LLEN source", Resp::Int(40))]);
    let fitting = BUDGET / 2 / element.len();
    let replies = redis.transaction(&vec!["RPOPLPUSH source target"; fitting]).into_array();
    assert_eq!(replies, vec![Resp::bulk(&element); fitting]);
}

#[test]
fn a_change_by_either_protocol_breaks_a_watch_and_a_refusal_does_not() {
    let server = TestServer::start();
    let (mut roma, mut redis) = (server.connect(), server.connect());
    call(&mut redis, "RPUSH l a");
    for (request, breaks) in
        [("alist_delete l 1\r\nb", false), ("alist_sized_push l 1 1\r\nb", false), ("alist_update_at l 0 1\r\nb", true)]
    {
        call(&mut redis, "WATCH l");
        roma.ask(request);
        call(&mut redis, "MULTI");
        assert_eq!(call(&mut redis, "EXEC") == Resp::Nil, breaks, "{request}");
    }
}

#[test]
fn elements_that_move_between_lists_on_several_loops_are_never_lost() {
    let server = TestServer::start();
    let mut redis = server.connect();
    let elements: Vec<_> = (0..20).map(|number| number.to_string()).collect();
    call(&mut redis, &format!("RPUSH l0 {}", elements.join(" ")));
    thread::scope(|scope| {
        for seed in 0..4 {
            let (mut mover, mut rng) = (server.connect(), fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                for _ in 0..500 {
                    call(&mut mover, &format!("RPOPLPUSH l{} l{}", rng.u8(..6), rng.u8(..6)));
                }
            });
        }
    });
    for number in 0..6 {
        while call(&mut redis, &format!("RPOPLPUSH l{number} all")) != Resp::Nil {}
    }
    for element in elements {
        assert_eq!(call(&mut redis, &format!("LREM all 0 {element}")), Resp::Int(1));
    }
}

#[test]
fn each_write_that_is_too_large_is_counted_once() {
    let server = TestServer::with(|config| config.memory_limit = 16 << 20);
    let (mut roma, mut redis) = (server.connect(), server.connect());
    let large = "x".repeat(1_000_000);
    for number in 0..4 {
        assert_eq!(redis.call(&["RPUSH", "l", &large]), Resp::Int(number + 1));
        assert_eq!(redis.call(&["HSET", "h", &number.to_string(), &large]), Resp::Int(1));
    }
    let mut refusals = 1..;
    for (command, megabytes) in [("RPUSH l", 1), ("LSET l 0", 2), ("HSET h f", 1), ("HSETNX h f", 1), ("SET s", 13)] {
        let reply = call(&mut redis, &format!("{command} {}", large.repeat(megabytes)));
        assert!(matches!(reply, Resp::Error(_)), "{command}");
        assert_eq!(Some(server.stat("store_too_large")), refusals.next(), "{command}");
    }
    for (command, megabytes) in [("alist_push l", 1), ("map_set h f 0 0", 1), ("alist_push new", 2)] {
        let reply = roma.ask(&format!("{command} {megabytes}000000\r\n{}", large.repeat(megabytes)));
        assert_eq!(reply, "SERVER_ERROR object too large for cache", "{command}");
        assert_eq!(Some(server.stat("store_too_large")), refusals.next(), "{command}");
    }
}

#[test]
fn a_long_pattern_is_refused_rather_than_run_over_long_names() {
    let server = TestServer::start();
    let mut redis = server.connect();
    let name = "a".repeat(65_000);
    redis.call(&["HSET", "h", &name.repeat(16), "v"]);
    (0..40).for_each(|number| _ = redis.call(&["SET", &format!("{name}{number}"), "v"]));
    let (slow, quick) = (format!("*{}b", &name[..64_000]), format!("b{}*", &name[..64_000]));
    let refusal = Resp::Error("ERR pattern is too long for names of this length".into());
    for command in ["HSCAN h 0 MATCH", "SCAN 0 COUNT 100 MATCH", "KEYS"] {
        assert_eq!(call(&mut redis, &format!("{command} {slow}")), refusal, "{command}");
        for pattern in [&quick, "*b"] {
            assert!(matches!(call(&mut redis, &format!("{command} {pattern}")), Resp::Array(_)), "{command}");
        }
    }
}
