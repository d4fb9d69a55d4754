//! Hot keys and the hit-ratio estimate, against what really happens.

use ostia::insight::Estimate;

use crate::support::TestServer;

/// Rank r of `keys` comes with a probability of about 1/r.
fn zipf(random: &mut fastrand::Rng, keys: f64) -> u32 {
    keys.powf(random.f64()) as u32
}

/// Reads Zipf keys and stores those that miss. Returns the hit ratio and the server's estimate.
fn run_with(mebibytes: usize) -> (f64, Estimate) {
    const ROUNDS: usize = 3000;
    const KEYS_PER_ROUND: usize = 50;
    let server = TestServer::with(|config| {
        (config.memory_limit, config.item_limit, config.compress) =
            (mebibytes << 20, 4096, ostia::store::Compress::Never);
    });
    let (mut client, mut random, value) = (server.connect(), fastrand::Rng::with_seed(1), "v".repeat(1000));
    let mut hits = 0;
    for _ in 0..ROUNDS {
        let keys: Vec<_> = (0..KEYS_PER_ROUND).map(|_| zipf(&mut random, 50_000.0).to_string()).collect();
        let reply = client.send(format!("get {}\r\n", keys.join(" "))).lines_until("END");
        let found: Vec<_> = reply.iter().filter_map(|line| line.split(' ').nth(1)).collect();
        hits += found.len();
        let missing = keys.iter().filter(|key| !found.contains(&key.as_str()));
        client.send(missing.map(|key| format!("set {key} 0 0 1000 noreply\r\n{value}\r\n")).collect::<String>());
    }
    (hits as f64 / (ROUNDS * KEYS_PER_ROUND) as f64, server.running.instance().insight.estimate().unwrap())
}

#[test]
fn the_estimate_is_within_three_points_of_real_runs() {
    let [(half, _), (actual, estimate), (double, _), (quadruple, _)] = [2, 4, 8, 16].map(run_with);
    let pairs =
        [(half, estimate.half), (actual, estimate.actual), (double, estimate.double), (quadruple, estimate.quadruple)];
    assert!(quadruple - half > 0.12, "memory must matter for this to test anything: {pairs:?}");
    assert!(pairs.iter().all(|(real, estimated)| (real - estimated).abs() < 0.03), "{pairs:?}");
}

fn hottest(server: &TestServer, by: &str) -> Vec<String> {
    let lines = server.connect().send("stats hotkeys\r\n").lines_until("END");
    let of_this_kind = lines.iter().filter(|line| line.starts_with(&format!("STAT {by}:")));
    of_this_kind.filter_map(|line| Some(line.split_once(":key ")?.1.to_owned())).collect()
}

#[test]
fn the_ten_hot_keys_include_the_true_top_five() {
    let server = TestServer::start();
    let (mut clients, mut random) = ([server.connect(), server.connect()], fastrand::Rng::with_seed(1));
    for round in 0..16_000 {
        let keys = (0..100).map(|_| zipf(&mut random, 1e6));
        let requests: String = keys.map(|key| format!("mg {key} v q\r\n")).collect();
        clients[round % 2].send(requests + "mn\r\n").expect("MN\r\n");
    }
    let keys = hottest(&server, "requests");
    assert!(keys.len() == 10 && (1..=5).all(|rank| keys.contains(&rank.to_string())), "{keys:?}");
}

#[test]
fn every_protocol_and_kind_of_request_counts_towards_hot_keys() {
    let requests = [
        "get other-%n hot\r\n",
        "set hot 0 0 1\r\nv\r\n",
        "mg hot\r\n",
        "alist_push hot 1\r\nv\r\n",
        "*2\r\n$3\r\nGET\r\n$3\r\nhot\r\n",
        "*3\r\n$4\r\nMGET\r\n$8\r\nother-%n\r\n$3\r\nhot\r\n",
        "*2\r\n$4\r\nINCR\r\n$3\r\nhot\r\n",
        "INCR hot\r\n",
    ];
    for request in requests {
        let server = TestServer::start();
        let mut client = server.connect();
        client.send((10..30).map(|n| request.replace("%n", &n.to_string())).collect::<String>());
        std::io::copy(&mut client.half_close().stream(), &mut std::io::sink()).unwrap();
        assert_eq!(hottest(&server, "requests").first().map(String::as_str), Some("hot"), "{request:?}");
    }
}

#[test]
fn hot_keys_are_ranked_by_bytes_too_and_stay_data() {
    let server = TestServer::start();
    let mut client = server.connect();
    (0..5).for_each(|_| drop(client.call(&["GET", "often"])));
    client.call(&["SELECT", "3"]);
    client.call(&["SET", "a b\r\nEND\x1b", &"v".repeat(5000)]);
    assert_eq!(hottest(&server, "requests"), ["often", "a%20b%0D%0AEND%1B"]);
    assert_eq!(hottest(&server, "bytes"), ["a%20b%0D%0AEND%1B", "often"]);
    client.send("HOTKEYS\r\n").expect("*4\r\n$8\r\nrequests\r\n*2\r\n*3\r\n$5\r\noften\r\n:0\r\n").line();
    client.expect("*3\r\n$9\r\na b\r\nEND\x1b\r\n:3\r\n");
}

#[test]
fn hot_keys_are_not_told_where_dumps_are_forbidden() {
    let server = TestServer::with(|config| config.allow_dumps = false);
    assert_eq!(server.connect().ask("stats hotkeys"), "CLIENT_ERROR listing keys is not allowed");
    assert_eq!(server.connect().ask("HOTKEYS"), "-ERR this command is turned off on this server");
}
