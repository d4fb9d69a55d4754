//! `/metrics` and `/health`.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use ostia::metrics::{Health, Metrics};
use ostia::snapshot::SnapshotConfig;
use regex::Regex;

use crate::support::TestServer;
use crate::support::program::eventually;

fn serve(server: &TestServer) -> Metrics {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    Metrics::serve(listener, Arc::clone(server.running.instance()), Health::Loading).unwrap()
}

fn http(address: SocketAddr, request: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
    stream.write_all(format!("{request} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()).unwrap();
    let mut reply = String::new();
    // A request that is refused half read ends in a reset, after the reply.
    let _ = stream.read_to_string(&mut reply);
    reply
}

fn value(page: &str, series: &str) -> f64 {
    let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {page}")).parse().unwrap()
}

#[test]
fn the_health_check_tells_loading_from_ready() {
    let server = TestServer::start();
    let metrics = serve(&server);
    let reply = http(metrics.address, "GET /health");
    assert!(reply.starts_with("HTTP/1.1 503") && reply.ends_with("loading\n"), "{reply}");
    metrics.set_health(Health::Stopping);
    let reply = http(metrics.address, "GET /health");
    assert!(reply.starts_with("HTTP/1.1 503") && reply.ends_with("stopping\n"), "{reply}");
    metrics.set_health(Health::Ready);
    let long = format!("GET /{}", "x".repeat(20_000));
    let cases = [
        ("GET /health?probe", "200", "ready\n"),
        ("HEAD /metrics", "200", "\r\n\r\n"),
        ("GET /", "404", "/health\n"),
        ("POST /metrics", "405", "HEAD\n"),
        ("no such thing", "400", ""),
        (&long, "431", ""),
    ];
    for (request, status, end) in cases {
        let reply = http(metrics.address, request);
        assert!(reply.starts_with(&format!("HTTP/1.1 {status}")) && reply.ends_with(end), "{request:.20}: {reply}");
    }
}

#[test]
fn silent_connections_do_not_keep_a_scraper_out() {
    let server = TestServer::start();
    let metrics = serve(&server);
    let _silent: Vec<_> = (0..50).map(|_| TcpStream::connect(metrics.address).unwrap()).collect();
    assert!(http(metrics.address, "GET /metrics").starts_with("HTTP/1.1 200"));
}

#[test]
fn metrics_count_what_stats_counts_and_hold_no_keys() {
    let server = TestServer::with(|config| config.item_limit = 1024);
    let metrics = serve(&server);
    let mut client = server.connect();
    client.send("set secret-key 0 0 12\r\nsecret-value\r\n").expect("STORED\r\n");
    client.send("get secret-key secret-key secret-key absent\r\n").lines_until("END");
    assert!(client.ask(&format!("set big 0 0 2000\r\n{}", "x".repeat(2000))).contains("too large"));
    eventually(|| server.running.instance().insight.estimate().is_some());
    let page = http(metrics.address, "GET /metrics");
    let expected = [
        ("ostia_commands_total{protocol=\"text\"}", None, 3.0),
        ("ostia_hits_total{operation=\"get\"}", Some("get_hits"), 3.0),
        ("ostia_misses_total{operation=\"get\"}", Some("get_misses"), 1.0),
        ("ostia_items{db=\"0\"}", Some("curr_items"), 1.0),
        ("ostia_refusals_total{cause=\"too_large\"}", None, 1.0),
        ("ostia_hit_ratio{memory=\"4\"}", None, 0.75),
        ("ostia_sampled_service_seconds_count", None, 3.0),
    ];
    for (series, stat, expected) in expected {
        assert_eq!(value(&page, series), expected, "{series}");
        assert!(stat.is_none_or(|stat| server.stat(stat) as f64 == expected), "{stat:?}");
    }
    assert_eq!(value(&page, "ostia_memory_bytes{use=\"items\"}"), server.stat("bytes") as f64);
    assert!(!page.contains("secret"));
}

fn saving_to(directory: &std::path::Path) -> TestServer {
    TestServer::with(|config| {
        config.snapshot = Some(SnapshotConfig { path: directory.join("cache"), save_every: None })
    })
}

#[test]
fn errors_unsupported_commands_slow_requests_and_prefixes_are_counted() {
    let server = TestServer::start();
    let (metrics, mut client) = (serve(&server), server.connect());
    server.running.instance().insight.slow_log.set_threshold_us(Some(0));
    for line in ["SET user:1 v", "LLEN user:1", "GET user:1", "GET user:2", "FT.SEARCH a b", "a\"}\n b"] {
        client.run(line);
    }
    eventually(|| {
        let page = http(metrics.address, "GET /metrics");
        page.contains("ostia_prefix_items{prefix=\"user:*\"} 1\n")
            && page.contains("ostia_prefix_hit_ratio{prefix=\"user:*\"}")
    });
    let page = http(metrics.address, "GET /metrics");
    let expected = [
        ("ostia_errors_total{protocol=\"resp\",kind=\"WRONGTYPE\"}", 1.0),
        ("ostia_errors_total{protocol=\"resp\",kind=\"ERR\"}", 2.0),
        ("ostia_unsupported_commands_total{protocol=\"resp\",command=\"ft.search\"}", 1.0),
        ("ostia_unsupported_commands_total{protocol=\"resp\",command=\"other\"}", 1.0),
        ("ostia_slow_requests_total", 6.0),
        ("ostia_prefix_memory_bytes{prefix=\"user:*\"}", value(&page, "ostia_memory_bytes{use=\"items\"}")),
    ];
    expected.into_iter().for_each(|(series, expected)| assert_eq!(value(&page, series), expected, "{series}"));
}

#[test]
fn a_failed_save_shows_until_one_succeeds() {
    let parent = tempfile::tempdir().unwrap();
    let directory = parent.path().join("saves");
    std::fs::create_dir(&directory).unwrap();
    let server = saving_to(&directory);
    let metrics = serve(&server);
    let save = || {
        server.connect().run("SAVE");
        let page = http(metrics.address, "GET /metrics");
        ["ostia_saves_total", "ostia_save_failures_total", "ostia_last_save_failed"].map(|series| value(&page, series))
    };
    assert_eq!(save(), [1.0, 0.0, 0.0]);
    std::fs::remove_dir_all(&directory).unwrap();
    assert_eq!(save(), [2.0, 1.0, 1.0]);
    std::fs::create_dir(&directory).unwrap();
    assert_eq!(save(), [3.0, 1.0, 0.0]);
}

#[test]
fn the_alerts_and_the_dashboard_name_only_real_metrics_and_the_manual_names_them_all() {
    let directory = tempfile::tempdir().unwrap();
    let server = saving_to(directory.path());
    server.connect().send("get k\r\n").expect("END\r\n");
    eventually(|| server.running.instance().insight.estimate().is_some());
    let page = http(serve(&server).address, "GET /metrics");
    let (name, selector) =
        (Regex::new(r"\bostia_\w+").unwrap(), Regex::new(r#"(cause|memory|operation)=~?\\?"([\w|]+)"#).unwrap());
    let read = |path| std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    for text in ["examples/monitoring/alerts.yml", "examples/monitoring/dashboard.json"].map(read) {
        assert!(name.is_match(&text) && selector.is_match(&text));
        for name in name.find_iter(&text).map(|found| found.as_str().trim_end_matches("_bucket")) {
            assert!(page.contains(&format!("# TYPE {name} ")), "there is no {name}");
        }
        for (_, [label, values]) in selector.captures_iter(&text).map(|found| found.extract()) {
            assert!(values.split('|').all(|value| page.contains(&format!("{label}=\"{value}\""))), "{label}: {values}");
        }
    }
    let manual = read("docs/monitoring.md");
    for name in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "the manual lacks {name}");
    }
}
