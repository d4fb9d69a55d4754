//! memcached's binary protocol. The interop tests compare its ordinary replies with memcached's.

use ostia::config::Speaks;

use crate::support::TestServer;
use crate::support::frames::{GET, NOOP, SET, frame};

#[test]
fn frames_sent_a_byte_at_a_time_reach_the_shared_keyspace() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.trickle([frame(SET, &[0, 0, 0, 7, 0, 0, 0, 100], b"k", b"a\r\nb"), frame(GET, b"", b"k", b"")].concat());
    let (stored, read) = (client.response(), client.response());
    assert_eq!((stored.status, read.status, read.cas, &read.value[..]), (0, 0, stored.cas, &b"a\r\nb"[..]));
    server.connect().send("mg k f c v\r\n").expect(format!("VA 4 f7 c{}\r\na\r\nb\r\n", stored.cas));
}

#[test]
fn a_refused_frame_is_skipped_or_else_closes_the_connection() {
    let cases = [
        ("unknown opcode", frame(0x55, b"xx", b"k", &[0x80; 100_000]), Some(0x81), true),
        ("value too large", frame(SET, &[0; 8], b"k", &vec![0x80; 2_000_000]), Some(0x03), true),
        ("unknown statistics", frame(0x10, b"", b"nonsense", b""), Some(0x01), true),
        ("key too long", frame(GET, b"", &[b'k'; 251], b""), Some(0x04), false),
        ("wrong extras", frame(SET, &[0; 4], b"k", b"v"), Some(0x04), false),
        ("text", b"get k\r\n".to_vec(), None, false),
    ];
    let server = TestServer::start();
    for (name, request, status, stays_open) in cases {
        let mut client = server.connect();
        client.send([frame(NOOP, b"", b"", b""), request, frame(NOOP, b"", b"", b"")].concat());
        assert_eq!(client.response().opcode, NOOP, "{name}");
        assert_eq!(status.map(|_| client.response().status), status, "{name}");
        if stays_open { assert_eq!(client.response().opcode, NOOP, "{name}") } else { client.expect_closed() }
    }
}

#[test]
fn a_set_that_is_too_large_removes_the_old_value() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.send(frame(SET, &[0; 8], b"k", b"old")).send(frame(SET, &[0; 8], b"k", &vec![0; 2_000_000]));
    client.send(frame(GET, b"", b"k", b""));
    assert_eq!([(); 3].map(|()| client.response().status), [0x00, 0x03, 0x01]);
}

#[test]
fn a_listener_for_one_protocol_hangs_up_on_the_other() {
    let (binary, text) = (frame(NOOP, b"", b"", b""), b"mn\r\n".to_vec());
    for (speaks, right, wrong) in [(Speaks::Binary, &binary, &text), (Speaks::Text, &text, &binary)] {
        let server = TestServer::with(|config| config.listen[0].speaks = speaks);
        assert_eq!(server.connect().send(right).bytes(1), if speaks == Speaks::Binary { [0x81] } else { *b"M" });
        server.connect().send(wrong).expect_closed();
    }
}
