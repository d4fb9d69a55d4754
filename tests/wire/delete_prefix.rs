//! Deleting by prefix.

use crate::support::TestServer;

#[test]
fn a_long_deletion_is_exact_and_gives_way_to_others() {
    let server = TestServer::start();
    let mut client = server.connect();
    let fill: String = (0..100_000).map(|n| format!("set {}:{n} 0 0 1 noreply\r\nv\r\n", ["a", "ab"][n % 2])).collect();
    client.send(fill).ask("version");
    let yields = || server.stat("conn_yields");
    let before = yields();
    client.send("delete_prefix a:\r\nget a:0 ab:1\r\n").expect("DELETED 50000\r\nVALUE ab:1 0 1\r\nv\r\nEND\r\n");
    assert!(yields() - before >= 20, "{} steps", yields() - before);
    assert_eq!(server.stat("curr_items"), 50_000);
    server.connect().send("DELPREFIX ab\r\nDBSIZE\r\n").expect(":50000\r\n:0\r\n");
}

#[test]
fn it_is_forbidden_along_with_flushes() {
    let server = TestServer::with(|config| config.allow_flush = false);
    let mut client = server.connect();
    client
        .send("set a 0 0 1\r\nv\r\ndelete_prefix a\r\n")
        .expect("STORED\r\nCLIENT_ERROR delete_prefix not allowed\r\n");
    assert!(server.connect().ask("DELPREFIX a").starts_with("-ERR"));
    assert_eq!(server.stat("curr_items"), 1);
}
