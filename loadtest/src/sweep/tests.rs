//! Holds the cases against the server: none is missing, and each gets the replies that it expects.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use ostia::cluster::{Cluster, Node};
use ostia::config::{Config, Listen};
use ostia::protocol::binary::opcode::OPCODES;
use ostia::protocol::driver::{Parsed, Resume};
use ostia::protocol::{resp, text};
use ostia::server::{Running, Server};

use super::cases::{Catalog, Job};
use super::client::Client;
use super::template::Template;
use crate::options::Endpoint;
use crate::protocol::Protocol;

/// The first word of each timed request, and the first two joined by `|`. Commands with a reason count as covered.
fn covered(catalog: &Catalog, protocols: &[Protocol]) -> BTreeSet<String> {
    let jobs = catalog.cases.iter().map(|case| &case.job).filter(|job| protocols.contains(&job.protocol));
    let mut names = BTreeSet::new();
    for request in jobs.flat_map(|job| job.requests.text.split(" ; ")) {
        let words: Vec<_> = request.split(' ').filter(|word| !word.ends_with("x(")).take(2).collect();
        names.extend([words[0].to_lowercase(), words.join("|").to_lowercase()]);
    }
    for untimed in catalog.untimed.iter().filter(|untimed| protocols.contains(&untimed.protocol)) {
        assert!(names.insert(untimed.command.replace(' ', "|")), "{} has both a case and a reason", untimed.command);
    }
    names
}

#[test]
fn every_resp_command_has_a_case_or_a_reason() {
    let covered = covered(&Catalog::built_in().unwrap(), &[Protocol::Resp]);
    let names = resp::COMMANDS.iter().map(|command| command.name);
    assert_eq!(names.filter(|&name| !covered.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_binary_opcode_has_a_case_or_a_reason() {
    let mut opcodes = BTreeSet::new();
    for name in covered(&Catalog::built_in().unwrap(), &[Protocol::Binary]).iter().filter(|name| !name.contains('|')) {
        opcodes.insert(match name.strip_prefix("0x") {
            Some(digits) => u8::from_str_radix(digits, 16).unwrap(),
            None => crate::protocol::request::frame(Protocol::Binary, name.as_bytes(), 0).unwrap()[1],
        });
    }
    assert_eq!(opcodes, OPCODES.iter().flat_map(|&(_, loud, quiet)| [Some(loud), quiet]).flatten().collect());
}

/// Adds each byte string in the sources under `path` that could be a command's name, or a part of one.
fn collect_words(path: &Path, words: &mut BTreeSet<String>) {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().for_each(|entry| collect_words(&entry.unwrap().path(), words));
    }
    let is_word = |word: &&str| word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'_' | b'?'));
    let source = fs::read_to_string(path).unwrap();
    let literals = source.split("b\"").skip(1).filter_map(|rest| rest.split('"').next());
    words.extend(literals.filter(is_word).map(String::from));
}

/// These commands are arms of a `match` and not rows of a table, so the parser is asked about every word in its source.
#[test]
fn every_text_meta_and_roma_command_has_a_case_or_a_reason() {
    let mut words = BTreeSet::from([String::new()]);
    collect_words(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../src/protocol"), &mut words);
    let prefixes: Vec<_> = words.iter().filter(|word| word.is_empty() || word.ends_with('_')).collect();
    let suffixes: Vec<_> = words.iter().filter(|word| word.is_empty() || word.starts_with('_')).collect();
    let mut commands = BTreeSet::new();
    for (prefix, word) in prefixes.iter().flat_map(|prefix| words.iter().map(move |word| (prefix, word))) {
        commands.extend(suffixes.iter().map(|suffix| format!("{prefix}{word}{suffix}")).filter(|name| {
            let line = format!("{name}\r\n");
            let parsed = text::parse(line.as_bytes(), &mut Resume::default(), 1 << 20);
            !matches!(
                parsed,
                Parsed::Complete { request: text::Request::Unknown { .. } | text::Request::EmptyLine, .. }
            )
        }));
    }
    for known in ["get", "mn", "alist_empty?", "map_set", "mapcount_get_ms", "whoami"] {
        assert!(commands.contains(known), "the search of the source missed {known}");
    }
    let covered = covered(&Catalog::built_in().unwrap(), &[Protocol::Text, Protocol::Meta]);
    assert_eq!(commands.difference(&covered).collect::<Vec<_>>(), [""; 0]);
}

fn start(is_cluster: bool) -> (Running, Endpoint) {
    let node = Node { host: "127.0.0.1".into(), port: 1 };
    let cluster = Cluster::new(vec![node.clone()], &node, 1).filter(|_| is_cluster).map(Box::new);
    let (listen, memory_limit, item_limit) = (vec![Listen::loopback(0)], 512 << 20, 4 << 20);
    let config = Config { listen, loops: 1, memory_limit, item_limit, cluster, ..Config::default() };
    let running = Server::bind(config).and_then(Server::start).unwrap();
    let port = running.addresses().next().unwrap().port();
    (running, Endpoint { server: "127.0.0.1".into(), port, ..Endpoint::default() })
}

/// This follows the trial step and its undo, so that an undo which does not put the data back shows too.
fn run_briefly(endpoint: &Endpoint, job: &Job) -> anyhow::Result<()> {
    let mut job = job.clone();
    job.data.keys = job.data.keys.min(4);
    let mut client = Client::prepare(endpoint, &job, 16)?;
    let pass = client.plan(job.data.max_steps.min(2))?;
    client.run(&pass, 1)?;
    client.undo(&pass)
}

#[test]
fn every_case_gets_the_replies_that_it_expects() {
    let servers = [false, true].map(start);
    let mut failures = Vec::new();
    for case in Catalog::built_in().unwrap().cases {
        let (_, endpoint) = &servers[usize::from(case.needs_cluster())];
        for job in [&case.job].into_iter().chain(&case.peers_job) {
            if let Err(error) = run_briefly(endpoint, job) {
                failures.push(format!("{}/{}: {error:#}", case.name, job.data.name));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn an_error_or_an_unexpected_reply_fails_the_case() {
    let (_running, endpoint) = start(false);
    let catalog = Catalog::built_in().unwrap();
    let get = &catalog.select(&["get/32B".into()]).unwrap()[0].job;
    let cases = [
        ("LLEN key:@k", "?", "WRONGTYPE"),
        ("GET missing", "$#", "not $#"),
        ("MULTI ; LLEN key:@k ; EXEC", "+OK +QUEUED *1", "WRONGTYPE"),
    ];
    for (requests, replies, complaint) in cases {
        let job =
            Job { requests: Template::parse(requests).unwrap(), replies: replies.split(' ').collect(), ..get.clone() };
        let error = run_briefly(&endpoint, &job).expect_err(requests).to_string();
        assert!(error.contains(complaint), "{requests}: {error}");
    }
}

#[test]
fn filters_choose_by_name_family_protocol_and_data() {
    let catalog = Catalog::built_in().unwrap();
    let chosen = |filter: &str| {
        let cases = catalog.select(&[filter.into()]).unwrap_or_default();
        cases.iter().map(|case| format!("{}/{}", case.name, case.job.data.name)).collect::<Vec<_>>()
    };
    assert_eq!(chosen("llen"), ["llen/list10", "llen/list10k"]);
    assert_eq!(chosen("lle*/list10k"), ["llen/list10k"]);
    assert!(chosen("list").contains(&"llen/list10".into()) && chosen("meta").contains(&"mn/none".into()));
    assert!(catalog.select(&["no-such".into()]).is_err());
}
