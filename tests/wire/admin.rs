//! memcached's statistics, listings and commands for operators.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::program::eventually;
use crate::support::{Client, TestServer};

fn stats(client: &mut Client, group: &str) -> BTreeMap<String, String> {
    let lines = client.send(format!("stats {group}\r\n")).lines_until("END");
    let pair = |line: &String| line.strip_prefix("STAT ")?.split_once(' ').map(|(name, it)| (name.into(), it.into()));
    lines.iter().map(|line| pair(line).expect(line)).collect()
}

fn fill(client: &mut Client, prefix: &str, count: usize, len: usize) {
    let value = "v".repeat(len);
    client.send((0..count).map(|key| format!("ms {prefix}{key} {len} q\r\n{value}\r\n")).collect::<String>());
    assert_eq!(client.ask("mn"), "MN");
}

#[test]
fn class_statistics_count_each_item_once_whatever_its_size() {
    let server = TestServer::start();
    let mut client = server.connect();
    for (prefix, len) in [("small", 10), ("middling", 1000), ("chained", 50_000)] {
        fill(&mut client, prefix, 100, len);
    }
    let sum = |figures: BTreeMap<String, String>, suffix: &str| -> usize {
        figures.iter().filter(|(name, _)| name.ends_with(suffix)).map(|(_, it)| it.parse::<usize>().unwrap()).sum()
    };
    assert_eq!(sum(stats(&mut client, "items"), ":number"), 300);
    assert_eq!(sum(stats(&mut client, "slabs"), ":used_chunks"), sum(stats(&mut client, "sizes"), ""));
    assert!((5_101_000..5_500_000).contains(&server.stat("bytes")), "{}", server.stat("bytes"));
}

/// The figures of each class that has items, by its id, from both reports.
fn classes(client: &mut Client) -> Vec<BTreeMap<String, u64>> {
    let mut classes = BTreeMap::<u64, BTreeMap<String, u64>>::new();
    for (name, value) in stats(client, "items").into_iter().chain(stats(client, "slabs")) {
        if let Some((id, name)) = name.trim_start_matches("items:").split_once(':') {
            classes.entry(id.parse().unwrap()).or_default().insert(name.into(), value.parse().unwrap());
        }
    }
    classes.into_values().filter(|class| class.get("number").is_some_and(|&number| number > 0)).collect()
}

#[test]
fn items_are_in_the_class_of_their_true_size() {
    // The second cache is too large to be walked whole.
    for small in [100, 60_000] {
        let server = TestServer::start();
        let mut client = server.connect();
        let sizes = [(100, small), (4000, 3000), (50_000, 300)];
        sizes.iter().for_each(|&(len, count)| fill(&mut client, &format!("{len}:{}", "k".repeat(9)), count, len));
        let classes = classes(&mut client);
        assert_eq!(classes.iter().map(|class| class["number"]).sum::<u64>(), small as u64 + 3300);
        for (len, count) in sizes.map(|(len, count)| (len as u64, count as u64)) {
            let fitting = classes.iter().filter(|class| (len..len * 3 / 2).contains(&class["chunk_size"]));
            let counted: u64 = fitting.map(|class| class["number"]).sum();
            let allowed = if small == 100 { count..=count } else { count / 5..=count * 5 };
            assert!(allowed.contains(&counted), "{counted} of {count} items of {len} bytes: {classes:?}");
        }
    }
}

#[test]
fn a_class_has_the_age_of_its_longest_idle_item() {
    let server = TestServer::start();
    let mut client = server.connect();
    fill(&mut client, "large", 3, 4000);
    eventually(|| classes(&mut client)[0]["age"] >= 1);
}

#[test]
fn each_class_counts_what_was_done_to_its_items() {
    let server = TestServer::start();
    let mut client = server.connect();
    fill(&mut client, "large", 2, 10_000);
    client.send("mg large0\r\nmg large0 T0\r\ntouch large0 0\r\nmd large1\r\n").expect("HD\r\nHD\r\nTOUCHED\r\nHD\r\n");
    client.send("ms n 1 E5\r\n1\r\nms n 1 C4\r\n2\r\nms n 1 C5\r\n3\r\n").expect("HD\r\nEX\r\nHD\r\n");
    client.send("incr n 2\r\nma n\r\ndecr n 1\r\nget n\r\n").expect("5\r\nHD\r\n5\r\nVALUE n 0 1\r\n5\r\nEND\r\n");
    let names =
        ["cmd_set", "get_hits", "touch_hits", "delete_hits", "cas_hits", "cas_badval", "incr_hits", "decr_hits"];
    let counts = |client: &mut Client| Vec::from_iter(classes(client).iter().map(|it| names.map(|name| it[name])));
    assert_eq!(counts(&mut client), [[3, 1, 0, 0, 1, 1, 2, 1], [2, 1, 2, 1, 0, 0, 0, 0]]);
    assert_eq!(client.ask("stats reset"), "RESET");
    assert_eq!(counts(&mut client), [[0; 8]; 2]);
}

#[test]
fn a_large_item_is_listed_and_evicted_under_its_own_class() {
    let server = TestServer::uncompressed(8);
    let mut client = server.connect();
    fill(&mut client, "k", 1000, 20_000);
    let items = stats(&mut client, "items");
    let evicted = Vec::from_iter(items.iter().filter(|&(name, count)| name.ends_with(":evicted") && count != "0"));
    let [(name, _)] = evicted[..] else { panic!("{items:?}") };
    let id = name.split(':').nth(1).unwrap();
    assert_eq!(stats(&mut client, "slabs")[&format!("{id}:chunk_size")], "20480");
    let listed = client.send(format!("stats cachedump {id} 0\r\n")).lines_until("END");
    assert_eq!(listed.len() as u64, server.stat("curr_items"));
}

fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> BTreeMap<String, String> {
    pairs.map(|(name, value)| (name.into(), value.into())).into()
}

#[test]
fn errors_are_counted_by_kind_and_unknown_commands_by_name() {
    let server = TestServer::start();
    let mut client = server.connect();
    let large = format!("set big 0 0 2000000 noreply\r\n{}", "v".repeat(2_000_000));
    let answers =
        ["set s 0 0 1\r\nv", "add s 0 0 1\r\nv", "delete none", "mg none", "alist_length none", "map_clear m"];
    let client_errors = ["incr s 1", "incr s x noreply", "mg s z", "ma s", "alist_push", "lru_crawler crawl all"];
    let others = ["slabs automove 1", "slabs", "stats detail", "shutdown", "alist_length s", &large];
    client.send([answers, client_errors, others].concat().join("\r\n") + "\r\nmn\r\n").lines_until("MN");
    let frame = |opcode: u8, key: &str| {
        let len = key.len() as u8;
        [&[0x80, opcode, 0, len, 0, 0, 0, 0, 0, 0, 0, len][..], &[0; 12], key.as_bytes()].concat()
    };
    let mut binary = server.connect();
    binary.send([frame(0x00, "none"), frame(0x55, ""), frame(0x01, "k")].concat());
    std::io::copy(&mut binary.stream(), &mut std::io::sink()).unwrap();
    let errors = [
        ("text:CLIENT_ERROR", "6"),
        ("text:ERROR", "4"),
        ("text:SERVER_ERROR", "2"),
        ("binary:UNKNOWN_COMMAND", "1"),
        ("binary:INVALID_ARGUMENTS", "1"),
    ];
    assert_eq!(stats(&mut client, "errors"), pairs(errors));
    let unknown =
        [("text:slabs", "2"), ("text:stats|detail", "1"), ("text:lru_crawler|crawl", "1"), ("binary:0x55", "1")];
    assert_eq!(stats(&mut client, "unsupported"), pairs(unknown));
}

#[test]
fn a_data_block_that_is_read_as_commands_is_not_named() {
    let server = TestServer::start();
    let mut client = server.connect();
    let lines = ["set k 0 0 1", "set k 0 0 x", "set k 0 0 1 noreply", "set k", "set a b 0 0 1", "ms k", "sett k 0 0 5"];
    for line in lines.into_iter().chain(["alist_push k 1", "alist_push k x"]) {
        client.send(format!("{line}\r\nconfidential\r\n\r\nwords\r\nmn\r\nslabs\r\nmn\r\n")).lines_until("MN");
        client.lines_until("MN");
    }
    assert_eq!(
        stats(&mut client, "unsupported"),
        pairs([("text:other", "18"), ("text:sett", "1"), ("text:slabs", "9")])
    );
}

#[test]
fn a_write_that_has_to_evict_first_is_no_error() {
    let server = TestServer::with(|config| config.memory_limit = 8 << 20);
    let mut client = server.connect();
    fill(&mut client, "meta", 30, 900_000);
    for key in 0..30 {
        assert_eq!(client.ask(&format!("set {key} 0 0 900000\r\n{}", "v".repeat(900_000))), "STORED");
    }
    assert!(server.stat("evictions") > 0);
    assert_eq!(stats(&mut client, "errors"), pairs([]));
}

#[test]
fn the_slow_log_shows_keys_escaped_and_never_values() {
    for allow_dumps in [true, false] {
        let server = TestServer::with(|config| config.allow_dumps = allow_dumps);
        server.running.instance().insight.slow_log.set_threshold_us(Some(0));
        let mut client = server.connect();
        assert_eq!(client.ask("set a\x07é 0 0 6\r\nsecret"), "STORED");
        assert_eq!(client.ask("secret"), "ERROR");
        let log = stats(&mut client, "slowlog");
        let address = format!("tcp:{}", client.stream().local_addr().unwrap());
        assert_eq!([&log["1:command"], &log["2:command"], &log["2:addr"]], ["unknown", "set", &address]);
        assert_eq!(log.get("2:key").map(String::as_str), allow_dumps.then_some("a%07%C3%A9"));
        assert!(log.contains_key("2:lock_wait_us") && !format!("{log:?}").contains("secret"), "{log:?}");
    }
}

#[test]
fn prefixes_are_reported_unless_keys_are_hidden() {
    let server = TestServer::start();
    let mut client = server.connect();
    fill(&mut client, "user:", 500, 100);
    eventually(|| stats(&mut client, "prefixes").get("1:pattern").is_some_and(|pattern| pattern == "user:*"));
    let hidden = TestServer::with(|config| config.allow_dumps = false);
    assert_eq!(hidden.connect().ask("stats prefixes"), "CLIENT_ERROR listing keys is not allowed");
}

#[test]
fn a_reset_clears_counts_and_keeps_items() {
    let server = TestServer::start();
    let mut client = server.connect();
    fill(&mut client, "key", 3, 1);
    let figures = || ["cmd_set", "cmd_meta", "total_items", "curr_items"].map(|name| server.stat(name));
    assert_eq!(figures(), [3, 3, 3, 3]);
    assert_eq!(client.ask("stats reset"), "RESET");
    assert_eq!(figures(), [0, 0, 0, 3]);
}

#[test]
fn settings_and_connections_are_the_real_ones() {
    let server = TestServer::with(|config| config.max_connections = 77);
    let (mut client, mut other) = (server.connect(), server.connect());
    let settings = stats(&mut other, "settings");
    assert_eq!((&*settings["maxconns"], &settings["inter"]), ("77", &server.address.to_string()));
    let connections = stats(&mut client, "conns");
    let peers = connections.into_iter().filter(|(name, _)| name.ends_with(":addr")).map(|(_, address)| address);
    let ours = [client, other].map(|client| format!("tcp:{}", client.stream().local_addr().unwrap()));
    assert_eq!(peers.collect::<BTreeSet<_>>(), ours.into());
}

#[test]
fn a_listing_names_each_lasting_key_once_while_the_index_grows() {
    const KEYS: usize = 100_000;
    let server = TestServer::start();
    let (mut reader, mut writer) = (server.connect(), server.connect());
    let prefix = "lasting-".repeat(10);
    fill(&mut writer, &prefix, KEYS, 1);
    assert_eq!(reader.ask("lru_crawler mgdump all\r\nmn"), "OK");
    fill(&mut writer, "new", KEYS, 1);
    let mut listed = reader.lines_until("EN");
    assert_eq!(reader.line(), "MN");
    listed.retain(|line| !line.starts_with("mg new"));
    assert_eq!(listed.len(), KEYS);
    assert!(listed.into_iter().collect::<BTreeSet<_>>() == (0..KEYS).map(|key| format!("mg {prefix}{key}")).collect());
}

#[test]
fn listings_encode_a_key_that_a_line_cannot_carry() {
    let server = TestServer::start();
    let mut client = server.connect();
    // The key is "a b\r\n\0".
    assert_eq!(client.ask("ms YSBiDQoA 2 b F9 E5\r\nhi"), "HD");
    client.send("lru_crawler mgdump hash\r\n").expect("OK\r\nmg YSBiDQoA b\r\nEN\r\n");
    client.send("lru_crawler metadump all\r\n").expect("OK\r\nkey=a%20b%0D%0A%00 exp=-1 la=");
    let rest = client.line();
    assert!(rest.contains(" cas=5 fetch=no cls=") && rest.ends_with(" flags=9\nEND"), "{rest}");
    let class = rest.split(' ').find_map(|word| word.strip_prefix("cls=")).unwrap();
    client.send(format!("stats cachedump {class} 0\r\n")).expect("ITEM a%20b%0D%0A%00 [2 b; 0 s]\r\nEND\r\n");
    client.send("lru_crawler metadump 0,63\r\n").expect("OK\r\nEND\r\n");
}

#[test]
fn cachedump_stops_at_its_limit() {
    let server = TestServer::start();
    let mut client = server.connect();
    fill(&mut client, "k", 100, 1);
    assert_eq!(client.send("stats cachedump 1 7\r\n").lines_until("END").len(), 7);
}

#[test]
fn the_memory_limit_goes_down_and_up_while_serving() {
    let server = TestServer::uncompressed(32);
    let mut client = server.connect();
    fill(&mut client, "first", 20_000, 1000);
    assert_eq!(client.ask("cache_memlimit 8"), "OK");
    eventually(|| stats(&mut client, "slabs")["total_malloced"].parse::<usize>().unwrap() <= 8 << 20);
    let (kept, evictions) = (server.stat("curr_items"), server.stat("evictions"));
    assert!(kept > 5000, "{kept}");
    client.send("cache_memlimit 64 noreply\r\n");
    fill(&mut client, "second", 40_000, 1000);
    assert_eq!((server.stat("evictions"), server.stat("limit_maxbytes")), (evictions, 64 << 20));
}

#[test]
fn what_is_wrong_or_forbidden_is_refused() {
    let cases = [
        ("cache_memlimit 7", "MEMLIMIT_TOO_SMALL"),
        ("cache_memlimit 18446744073709551615", "MEMLIMIT_ADJUST_FAILED"),
        ("cache_memlimit lots", "ERROR"),
        ("lru_crawler metadump 64", "BADCLASS"),
        ("lru_crawler mgdump 1,x", "BADCLASS"),
        ("lru_crawler metadump", "ERROR"),
        ("lru_crawler crawl all", "CLIENT_ERROR"),
        ("stats cachedump 64 0", "CLIENT_ERROR Illegal slab id"),
        ("stats cachedump 1", "CLIENT_ERROR bad command line"),
        ("shutdown", "ERROR: shutdown not enabled"),
    ];
    let without_dumps = [
        ("lru_crawler metadump all", "ERROR metadump not allowed"),
        ("lru_crawler mgdump all", "ERROR key dump not allowed"),
        ("stats cachedump 1 0", "CLIENT_ERROR stats cachedump not allowed"),
    ];
    for (allow_dumps, cases) in [(true, &cases[..]), (false, &without_dumps)] {
        let server = TestServer::with(|config| config.allow_dumps = allow_dumps);
        let mut client = server.connect();
        for (request, refusal) in cases {
            let reply = client.ask(request);
            assert!(reply.starts_with(refusal), "{request}: {reply}");
        }
    }
}

#[test]
fn shutdown_stops_a_server_that_allows_it() {
    for request in ["shutdown", "shutdown graceful"] {
        let mut server = TestServer::with(|config| config.allow_shutdown = true);
        let mut client = server.connect();
        assert_eq!(client.ask("shutdown soon"), "CLIENT_ERROR invalid shutdown mode");
        client.send(format!("{request}\r\n")).expect_closed();
        server.running.wait();
    }
}

#[test]
fn scan_cursors_do_not_follow_the_order_of_hashes() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.fill("k", 200, 1);
    let (mut cursors, mut keys) = (vec![0], BTreeSet::new());
    while cursors.len() == 1 || cursors.last() != Some(&0) {
        let mut reply = client.run(&format!("SCAN {} COUNT 1", cursors.last().unwrap())).into_array();
        keys.extend(reply.pop().unwrap().into_array().iter().map(|key| key.text()));
        cursors.push(reply[0].text().parse::<u32>().unwrap());
    }
    assert_eq!(keys.len(), 200);
    assert!(!cursors[..cursors.len() - 1].is_sorted());
}
