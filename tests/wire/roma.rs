//! ROMA's commands over a socket: the transcripts, the examples in the docs, and the limits.

use std::thread;

use ostia::store::WhenFull;

use crate::support::{Client, TestServer, Transcript, play};

const TOO_LARGE: &str = "SERVER_ERROR object too large for cache";
const NO_ROOM: &str = "SERVER_ERROR out of memory storing object";

#[test]
fn the_list_transcript_passes() {
    play(&Transcript::load("roma-alist"));
}

#[test]
fn the_map_transcript_passes() {
    play(&Transcript::load("roma-map"));
}

#[test]
fn the_counters_transcript_passes() {
    play(&Transcript::load("roma-mapcount"));
}

#[test]
fn the_examples_in_romas_manuals_pass() {
    play(&Transcript::load("roma-manuals"));
}

#[test]
fn the_deliberate_differences_from_roma_hold() {
    play(&Transcript::load("roma-decided"));
}

#[test]
fn hash_names_work_on_memcacheds_commands() {
    play(&Transcript::load("roma-hash-names"));
}

/// Sends `command` with a data block, and gives the first line of the reply.
fn ask_with(client: &mut Client, command: &str, data: &str) -> String {
    client.ask(&format!("{command} {}\r\n{data}", data.len()))
}

#[test]
fn servers_with_the_same_nodes_publish_the_same_table() {
    let tables = ["a:1,b:2", "b:2,a:1", "a:1,b:2,c:3"].map(|nodes| {
        let server = TestServer::with(|config| config.nodes = Some(nodes.parse().unwrap()));
        ["nodelist", "mklhash 0", "routingdump json"].map(|command| server.connect().ask(command))
    });
    assert_eq!(tables[0][0], "a_1 b_2");
    assert_eq!(tables[0], tables[1]);
    assert_ne!(tables[0][1], tables[2][1]);
}

#[test]
fn the_marshal_table_comes_after_its_length() {
    let server = TestServer::start();
    let mut client = server.connect();
    let length = client.ask("routingdump").parse().unwrap();
    assert!(client.bytes(length).starts_with(b"\x04\x08o:\x1fRoma::Routing::RoutingData"));
    client.expect("\r\nEND\r\n");
    assert_eq!(client.ask("routingdump yaml"), "CLIENT_ERROR");
}

#[test]
fn a_block_over_the_item_limit_is_swallowed() {
    let server = TestServer::with(|config| config.item_limit = 1024);
    let mut client = server.connect();
    for command in ["alist_push k", "map_set k f 0 0", "mapcount_countup k 0"] {
        assert_eq!(ask_with(&mut client, command, &"a".repeat(1025)), TOO_LARGE, "{command}");
        assert_eq!(client.ask("out k"), "NOT_DELETED", "{command}");
    }
    assert_eq!(ask_with(&mut client, "alist_push k", &"a".repeat(1024)), "STORED");
}

#[test]
fn a_list_at_the_value_limit_takes_only_what_it_makes_room_for() {
    let server = TestServer::with(|config| config.memory_limit = 8 << 20);
    let mut client = server.connect();
    let quarter = "x".repeat((2 << 20) / 4 - 6);
    for _ in 0..4 {
        assert_eq!(ask_with(&mut client, "alist_push l", &quarter), "STORED");
    }
    assert_eq!(ask_with(&mut client, "alist_push l", ""), TOO_LARGE);
    assert_eq!(ask_with(&mut client, "alist_update_at l 0", &format!("{quarter}x")), TOO_LARGE);
    assert_eq!(ask_with(&mut client, "alist_sized_insert l 4", &quarter.to_uppercase()), "STORED");
    assert_eq!(ask_with(&mut client, "alist_swap_and_push l", &quarter), "STORED");
    assert_eq!(client.ask("alist_length l"), "4");
}

#[test]
fn a_full_cache_that_does_not_evict_takes_only_writes_that_add_nothing() {
    let server = TestServer::with(|config| (config.memory_limit, config.when_full) = (4 << 20, WhenFull::Refuse));
    let mut client = server.connect();
    assert_eq!(ask_with(&mut client, "alist_push l", "a"), "STORED");
    assert_eq!(ask_with(&mut client, "map_set m f 0 0", "a"), "STORED");
    let filler = "x".repeat(3000);
    assert!((0..2000).any(|key| ask_with(&mut client, &format!("set {key} 0 0"), &filler) == NO_ROOM));

    for command in ["alist_push l", "alist_push new", "map_set m f 0 0", "mapcount_countup new 0"] {
        assert_eq!(ask_with(&mut client, command, &filler), NO_ROOM, "{command}");
    }
    assert_eq!(client.ask("out new"), "NOT_DELETED");
    assert_eq!(ask_with(&mut client, "alist_sized_insert l 1", "b"), "STORED");
    assert_eq!(ask_with(&mut client, "map_set m f 0 0", "b"), "STORED");
    client.send("alist_pop l\r\nmap_get m f\r\n").expect("VALUE l 0 1\r\nb\r\nEND\r\nVALUE m 0 1\r\nb\r\nEND\r\n");
}

#[test]
fn a_listing_beyond_the_connection_memory_is_refused_in_one_line() {
    let server = TestServer::with(|config| config.connection_memory = Some(4 << 20));
    let mut client = server.connect();
    client.send("alist_push l 1\r\na\r\n".repeat(1000)).expect("STORED\r\n".repeat(1000));
    let reply = ask_with(&mut client, "alist_join l", &"-".repeat(100_000));
    assert!(reply.starts_with("SERVER_ERROR reply too large"), "{reply}");
    assert_eq!(client.ask("alist_length l"), "1000");
}

#[test]
fn a_long_selection_gives_each_count_once_in_the_order_asked() {
    let server = TestServer::start();
    let mut client = server.connect();
    let mut ask = |command: &str, items: &str| {
        ask_with(&mut client, command, items);
        client.lines_until("END").remove(0)
    };
    ask("mapcount_countup c 0", "a,b,c,d,e,f,g,h,i,j,k,l");
    let reply = ask("mapcount_get c 0", &"k,j,i,h,g,f,unknown,e,d,c,b,a,".repeat(3));
    let counts = r#"+00","k":1,"j":1,"i":1,"h":1,"g":1,"f":1,"e":1,"d":1,"c":1,"b":1,"a":1}"#;
    assert!(reply.ends_with(counts), "{reply}");
}

#[test]
fn writes_from_several_loops_all_count() {
    let server = TestServer::start();
    thread::scope(|scope| {
        for _ in 0..4 {
            let mut client = server.connect();
            scope.spawn(move || {
                for _ in 0..10 {
                    client.send("alist_push l 1\r\na\r\nmapcount_countup c 0 5\r\na,b:2\r\n".repeat(50));
                    (0..50).for_each(|_| drop(client.lines_until("END")));
                }
            });
        }
    });
    let mut client = server.connect();
    assert_eq!(client.ask("alist_length l"), "2000");
    let counts = client.send("mapcount_get c\r\n").lines_until("END").remove(1);
    assert!(counts.starts_with(r#"{"a":2000,"b":4000,"#), "{counts}");
}

#[test]
fn a_value_with_a_hash_name_may_pass_the_item_limit_and_never_earns_an_error() {
    let server = TestServer::with(|config| config.memory_limit = 8 << 20);
    let mut client = server.connect();
    let mut store = |line: &str, len: usize| client.ask(&format!("{line} 0 0 {len}\r\n{}", "v".repeat(len)));
    assert_eq!(store("set k", 1_100_000), "SERVER_ERROR object too large for cache");
    assert_eq!(store("set k\x1broma", 1_100_000), "STORED");
    assert_eq!(store("append k\x1broma", 100), "STORED");
    assert_eq!(store("set other\x1broma", 3_000_000), "NOT_STORED");
    assert_eq!(client.ask("mg k s"), "HD s1100100");
}
