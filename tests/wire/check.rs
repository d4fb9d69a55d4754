//! `ostia check`, against ostia itself and against made-up servers. The interop tests give it real peers.

use std::io::Write;
use std::net::TcpListener;

use ostia::config::Speaks;
use ostia::store::WhenFull;

use crate::support::TestServer;
use crate::support::program::ostia;

/// Whether it succeeded, and all that it printed.
fn check(url: &str) -> (bool, String) {
    let output =
        ostia(&["check", url]).env_remove("OSTIA_PASSWORD").stdout(std::process::Stdio::piped()).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Checks a server that sends these bytes, whatever it is asked.
fn check_replies(replies: String) -> (bool, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(replies.as_bytes()).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        stream
    });
    let outcome = check(&url);
    server.join().unwrap();
    outcome
}

#[test]
fn each_protocol_gives_the_servers_flags_and_a_needless_password_is_not_sent() {
    for (scheme, speaks) in [("redis", Speaks::Any), ("memcached", Speaks::Any), ("memcached", Speaks::Binary)] {
        let server = TestServer::with(|config| {
            (config.memory_limit, config.when_full, config.listen[0].speaks) = (32 << 20, WhenFull::Refuse, speaks);
        });
        let (is_fine, text) = check(&format!("{scheme}://app:secret@{}", server.address));
        let flags = text.lines().find(|line| line.starts_with("  ostia ")).unwrap_or_else(|| panic!("{text}"));
        assert!(is_fine && flags.contains(" -m 32 ") && flags.contains(" -M") && !text.contains("secret"), "{text}");
        assert_eq!(flags.contains("-B binary"), speaks == Speaks::Binary, "{text}");
        let instance = server.running.instance();
        assert_eq!(instance.store.usage(instance.clock.now()).items(), 0);
    }
}

#[test]
fn a_lacking_command_fails_the_check_and_a_servers_words_stay_data() {
    let info = "redis_version:7\x1b[2J\r\ncmdstat_xadd:calls=7,usec=1\r\nmaxmemory:1048576\r\ntcp_port:1;reboot\r\n";
    let (is_fine, text) = check_replies(format!("${}\r\n{info}\r\n-ERR unknown command\r\n", info.len()));
    assert!(!is_fine && text.contains("xadd") && text.contains("7 calls") && text.contains("refuses CONFIG"), "{text}");
    assert!(!text.contains('\x1b') && !text.contains("reboot"), "{text}");
}

#[test]
fn what_is_not_a_redis_is_told_in_a_line() {
    for replies in ["", "ERROR\r\n", "$99999999999\r\nab", "*9\r\n*9\r\n", "-NOAUTH no\r\n", "-DENIED \x1b[2J\r\n"] {
        let (is_fine, text) = check_replies(replies.into());
        assert!(!is_fine && text.contains("cannot check") && text.lines().count() == 1, "{replies:?}: {text}");
        assert!(!text.contains('\x1b'), "{text}");
    }
}
