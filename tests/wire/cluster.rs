//! A node of a fixed cluster. Nodes do not talk to one another, so one is enough, with names for the others.

use std::path::Path;

use rustix::process::Signal;

use crate::import::file_of;
use crate::support::client::Resp;
use crate::support::program::{Program, eventually, ostia};
use crate::support::{Client, TestServer};

const TWO: &str = "a:1,b:2";
const THREE: &str = "a:1,b:2,c:3";

fn node(nodes: &str, flags: &[&str]) -> Program {
    Program::start(ostia(flags).args(["--cluster-nodes", nodes, "--cluster-self", "a:1"]))
}

fn error(reply: Resp) -> String {
    let Resp::Error(line) = reply else { panic!("{reply:?} is no error") };
    line
}

/// Sets those of 300 keys that the node owns, and returns them.
fn set_own(client: &mut Client, value: &str) -> Vec<String> {
    (0..300).map(|number| format!("k{number}")).filter(|key| client.call(&["SET", key, value]) == Resp::ok()).collect()
}

fn held(program: &Program) -> Vec<String> {
    let mut keys: Vec<_> = program.connect().run("KEYS *").into_array().iter().map(Resp::text).collect();
    keys.sort_by_key(|key| (key.len(), key.clone()));
    keys
}

#[test]
fn every_key_is_served_or_sent_to_the_owner_that_the_map_names() {
    let program = node(THREE, &[]);
    let (mut client, mut owners) = (program.connect(), Vec::new());
    for range in client.run("CLUSTER SLOTS").into_array() {
        let [Resp::Int(first), Resp::Int(last), Resp::Array(node)] = &range.into_array()[..] else { panic!() };
        let Resp::Int(port) = node[1] else { panic!("{node:?}") };
        assert_eq!(*first as usize, owners.len());
        owners.resize(*last as usize + 1, format!("{}:{port}", node[0].text()));
    }
    assert_eq!(owners.len(), 16_384);
    for line in client.run("CLUSTER NODES").text().lines() {
        let words: Vec<_> = line.split(' ').collect();
        assert_eq!(words[2] == "myself,master", client.run("CLUSTER MYID").text() == words[0]);
        let firsts = words[8..].iter().map(|range| range.split_once('-').unwrap().0.parse::<usize>().unwrap());
        firsts.for_each(|slot| assert_eq!(format!("{}@0", owners[slot]), words[1]));
    }
    for key in (0..100).map(|number| format!("k{number}")) {
        let Resp::Int(slot) = client.call(&["CLUSTER", "KEYSLOT", &key]) else { panic!() };
        let owner = &owners[slot as usize];
        let cases = [("SET _ 1", Resp::ok()), ("GET _", Resp::bulk("1")), ("DEL _ x{_}", Resp::Int(1))];
        for (command, served) in cases {
            let expected = if owner == "a:1" { served } else { Resp::Error(format!("MOVED {slot} {owner}")) };
            assert_eq!(client.run(&command.replace('_', &key)), expected, "{command} with {key}");
        }
    }
    assert_eq!(client.run("CLUSTER SHARDS").into_array().len(), 3);
    assert_eq!((client.info("cluster_enabled"), client.run("CLUSTER INFO").field("cluster_known_nodes")), (1, 3));
}

#[test]
fn nothing_reaches_another_nodes_key_or_another_database() {
    let program = node(THREE, &[]);
    let mut client = program.connect();
    let own = set_own(&mut client, "1");
    let foreign = (0..).map(|number| format!("k{number}")).find(|key| !own.contains(key)).unwrap();
    let (one, other) = (&own[0], &own[1]);
    let cases = [
        (format!("MGET {one} {other}"), "CROSSSLOT"),
        (format!("RENAME {one} {foreign}"), "CROSSSLOT"),
        (format!("ZUNIONSTORE {one} 1 {foreign}"), "CROSSSLOT"),
        (format!("WATCH {foreign}"), "MOVED"),
        (format!("BLPOP {foreign} 0"), "MOVED"),
        (format!("EVAL return(1) 1 {foreign}"), "MOVED"),
        (format!("EVAL return(redis.call('SET',ARGV[1],1)) 0 {foreign}"), "ERR Script attempted to access a non local"),
        ("EVAL return(redis.call('SELECT',1)) 0".into(), "ERR SELECT is not allowed in cluster mode"),
        ("SELECT 1".into(), "ERR SELECT is not allowed in cluster mode"),
        (format!("MOVE {one} 1"), "ERR MOVE is not allowed in cluster mode"),
        (format!("COPY {one} {one} DB 1"), "ERR Copying to another database is not allowed in cluster mode"),
    ];
    for (command, start) in cases {
        let line = error(client.run(&command));
        assert!(line.starts_with(start), "{command}: {line}");
    }
    assert!(error(client.transaction(&[&format!("DEL {one}"), &format!("DEL {other}")])).starts_with("CROSSSLOT"));
    client.send(format!("MULTI\r\nDEL {one}\r\nSET {foreign} 1\r\n")).expect("+OK\r\n+QUEUED\r\n");
    assert!(error(client.resp()).starts_with("MOVED") && error(client.run("EXEC")).starts_with("EXECABORT"));
    assert_eq!(client.run("RESET"), Resp::Simple("RESET".into()));
    assert!(error(client.run(&format!("SET {foreign} 1"))).starts_with("MOVED"));
    assert_eq!(held(&program), own);

    client.run(&format!("SET a{{{one}}} 1"));
    let Resp::Int(slot) = client.call(&["CLUSTER", "KEYSLOT", one]) else { panic!() };
    assert_eq!(client.run(&format!("CLUSTER COUNTKEYSINSLOT {slot}")), Resp::Int(2));
    assert_eq!(client.run(&format!("CLUSTER GETKEYSINSLOT {slot} 1")).into_array().len(), 1);
}

#[test]
fn the_other_protocols_can_monitor_a_node_but_not_use_its_keys() {
    let program = node("a:1", &[]);
    let mut client = program.connect();
    for request in ["set k 0 0 1\r\nv", "get k", "get k l", "mg k v", "delete k", "alist_insert k 0 1\r\nv"] {
        assert!(client.ask(request).starts_with("SERVER_ERROR this is a cluster node"), "{request}");
    }
    assert!(client.ask("set k 0 0 1 noreply\r\nv\r\nversion").starts_with("VERSION"));
    // ROMA's clients follow this command with an empty line, which earns no reply of its own.
    assert!(client.ask("set_expt k 1\r\n").starts_with("SERVER_ERROR this is a cluster node"));
    assert!(client.ask("version").starts_with("VERSION"));
    assert_eq!(client.stat("curr_items"), 0);
    let get = [&[0x80, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1][..], &[0; 12], b"k"].concat();
    assert_eq!(program.connect().send(get).bytes(8)[6..], [0, 7]);
}

#[test]
fn a_key_that_moved_away_is_gone_when_it_moves_back() {
    let start = |folder: &Path, nodes, epoch, flags: &[&str]| {
        node(nodes, &[&["-e", folder.join("saved").to_str().unwrap(), "--cluster-epoch", epoch], flags].concat())
    };
    for (flags, ending) in [(&[][..], Signal::TERM), (&["--save-every", "3600"], Signal::KILL)] {
        let folder = tempfile::tempdir().unwrap();
        let program = start(folder.path(), TWO, "1", flags);
        let before = set_own(&mut program.connect(), "old");
        program.stop();

        let mut program = start(folder.path(), THREE, "2", flags);
        let stayed = held(&program);
        assert!(stayed.len() < before.len() && stayed.len() > before.len() / 2);
        assert_eq!(set_own(&mut program.connect(), "new"), stayed, "what stays is exactly its share");
        eventually(|| flags.is_empty() || program.connect().info("rdb_saves") == 1);
        program.signal(ending);
        program.finish();

        let program = start(folder.path(), TWO, "3", flags);
        assert_eq!(held(&program), stayed, "{flags:?}");
        program.stop();

        // It has missed a list, in which any of its keys may have been another node's.
        let program = start(folder.path(), TWO, "5", flags);
        assert!(held(&program).is_empty() && program.start_up.contains("last ran in epoch 3"), "{}", program.start_up);
    }
}

#[test]
fn each_node_imports_its_own_share_of_a_file() {
    let (file, names) = (tempfile::NamedTempFile::new().unwrap(), Vec::from_iter((0..300).map(|n| format!("k{n}"))));
    std::fs::write(&file, file_of(&Vec::from_iter(names.iter().map(|name| (0, name.as_bytes(), &b"v"[..]))))).unwrap();
    let program = node(THREE, &["--import-rdb", file.path().to_str().unwrap()]);
    assert_eq!(held(&program), set_own(&mut program.connect(), "v"));
}

#[test]
fn a_node_that_cannot_find_itself_in_the_list_does_not_start() {
    let cases = [
        (&["--cluster-nodes", "127.0.0.1:1"][..], "names no address that this server listens on"),
        (&["--cluster-nodes", TWO, "--cluster-self", "c:3"], "c:3 is not in --cluster-nodes"),
        (&["--cluster-nodes", "a"], "is not host:port"),
        (&["--cluster-nodes", TWO, "--nodes", TWO], "cannot be used with"),
    ];
    for (flags, reason) in cases {
        let log = Program::try_start(&mut ostia(flags)).err().unwrap();
        assert!(log.contains(reason), "{log}");
    }
}

#[test]
fn a_lone_server_says_that_it_is_no_cluster() {
    let server = TestServer::start();
    for command in ["CLUSTER SLOTS", "CLUSTER INFO", "CLUSTER KEYSLOT k", "ASKING"] {
        assert_eq!(error(server.connect().run(command)), "ERR This instance has cluster support disabled");
    }
}
