//! TLS, with certificates made for each test.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use ostia::certificates::{self, provider};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustix::process::Signal;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, StreamOwned, SupportedProtocolVersion};
use tempfile::TempDir;

use crate::support::Client;
use crate::support::program::{Program, ostia};
use crate::upgrade::Service;

/// A directory with `ca.pem`, and `server.pem` and `client.pem`, each of which holds a key and its certificate.
struct Authority(TempDir);

impl Authority {
    fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        let authority = Self(tempfile::tempdir().unwrap());
        std::fs::write(authority.file("ca"), issuer.pem()).unwrap();
        for name in ["server", "client"] {
            let key = KeyPair::generate().unwrap();
            let certificate = CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &issuer).unwrap();
            std::fs::write(authority.file(name), certificate.pem() + &key.serialize_pem()).unwrap();
        }
        authority
    }

    fn file(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name).with_extension("pem")
    }

    fn serve(&self, more: &[&str]) -> Program {
        Program::start(ostia(&["-Z", "-o", "ssl_chain_cert=server.pem"]).args(more).current_dir(&self.0))
    }

    /// Trusts this authority, and shows the client certificate of `identity`.
    fn connect_as(
        &self,
        to: SocketAddr,
        version: &'static SupportedProtocolVersion,
        identity: Option<&Self>,
    ) -> Secure {
        let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[version]).unwrap();
        let builder = builder.with_root_certificates(certificates::authorities(&self.file("ca")).unwrap());
        let config = match identity.map(|identity| identity.file("client")) {
            None => builder.with_no_client_auth(),
            Some(file) => {
                let (chain, key) = (certificates::certificates(&file), certificates::private_key(&file));
                builder.with_client_auth_cert(chain.unwrap(), key.unwrap()).unwrap()
            }
        };
        let socket = TcpStream::connect(to).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        socket.set_nodelay(true).unwrap();
        StreamOwned::new(ClientConnection::new(Arc::new(config), "server".try_into().unwrap()).unwrap(), socket)
    }

    fn connect(&self, program: &Program) -> Secure {
        self.connect_as(program.addresses()[0], &TLS13, None)
    }
}

type Secure = StreamOwned<ClientConnection, TcpStream>;

fn exchange(stream: &mut Secure, request: impl AsRef<[u8]>, expected: impl AsRef<[u8]>) -> io::Result<()> {
    stream.write_all(request.as_ref())?;
    let mut reply = vec![0; expected.as_ref().len()];
    stream.read_exact(&mut reply)?;
    assert!(reply == expected.as_ref(), "got {:.200}", reply.escape_ascii().to_string());
    Ok(())
}

fn is_served(stream: &mut Secure) -> bool {
    exchange(stream, "get absent\r\n", "END\r\n").is_ok()
}

#[test]
fn values_of_any_size_survive_both_versions() {
    let authority = Authority::new();
    let program = authority.serve(&[]);
    let mut random = fastrand::Rng::with_seed(1);
    for version in [&TLS12, &TLS13] {
        let mut stream = authority.connect_as(program.addresses()[0], version, None);
        for length in [0, 1, 16_384, 55_000, 73_700, 73_728, 200_000, 1_000_000] {
            let value: Vec<u8> = (0..length).map(|_| random.u8(..)).collect();
            let set = [format!("set k 0 0 {length}\r\n").as_bytes(), &value, b"\r\nget k k\r\n"].concat();
            let item = [format!("VALUE k 0 {length}\r\n").as_bytes(), &value, b"\r\n"].concat();
            exchange(&mut stream, set, [b"STORED\r\n", &item[..], &item, b"END\r\n"].concat()).unwrap();
        }
        // These replies are far more than the socket takes at once.
        stream.write_all("get k\r\n".repeat(20).as_bytes()).unwrap();
        stream.write_all(b"quit\r\n").unwrap();
        let received = io::copy(&mut stream, &mut io::sink()).expect("the server ends with close_notify");
        assert_eq!(received, 20 * (1_000_000 + "VALUE k 0 1000000\r\n\r\nEND\r\n".len() as u64));
    }
}

#[test]
fn records_may_arrive_a_byte_at_a_time_and_end_with_a_goodbye() {
    let authority = Authority::new();
    let program = authority.serve(&[]);
    let mut stream = authority.connect(&program);
    assert!(is_served(&mut stream));
    let mut records = Vec::new();
    stream.conn.writer().write_all(b"set k 0 0 1\r\nv\r\nget k\r\n").unwrap();
    stream.conn.send_close_notify();
    while stream.conn.write_tls(&mut records).unwrap() > 0 {}
    for byte in records {
        stream.sock.write_all(&[byte]).unwrap();
        std::thread::sleep(Duration::from_micros(100));
    }
    assert_eq!(io::read_to_string(stream).unwrap(), "STORED\r\nVALUE k 0 1\r\nv\r\nEND\r\n");
}

#[test]
fn the_first_handshake_holds_up_a_loop_no_longer_than_the_others() {
    let authority = Authority::new();
    let program = authority.serve(&["-l", "127.0.0.1,notls:127.0.0.1:0"]);
    let mut monitor = Client::connect(program.addresses()[1]);
    let [first, second] = [(); 2].map(|()| {
        let before = monitor.busy_us();
        assert!(is_served(&mut authority.connect(&program)));
        monitor.busy_us() - before
    });
    // Seeding the random number generator takes about 20 ms.
    assert!(first < 2 * second + 10_000, "{first} µs, then {second} µs");
}

#[test]
fn client_certificates_follow_the_verify_mode() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    // Whether a client is served with no certificate, with a stranger's, and with ours.
    let cases =
        [(0, [true, true, true]), (1, [true, false, true]), (2, [false, false, true]), (3, [false, false, true])];
    for (mode, expected) in cases {
        let program = authority.serve(&["-o", &format!("ssl_ca_cert=ca.pem,ssl_verify_mode={mode}")]);
        for version in [&TLS12, &TLS13] {
            let served = [None, Some(&stranger), Some(&authority)]
                .map(|identity| is_served(&mut authority.connect_as(program.addresses()[0], version, identity)));
            assert_eq!(served, expected, "mode {mode}, {version:?}");
        }
    }
}

#[test]
fn the_oldest_version_can_be_raised() {
    let authority = Authority::new();
    let program = authority.serve(&["-o", "ssl_min_version=3"]);
    let served =
        [&TLS12, &TLS13].map(|version| is_served(&mut authority.connect_as(program.addresses()[0], version, None)));
    assert_eq!(served, [false, true]);
}

#[test]
fn plain_requests_are_served_only_where_notls_says_so() {
    let authority = Authority::new();
    let program = authority.serve(&["-l", "127.0.0.1,notls:127.0.0.1:0"]);
    let mut plain = program.connect();
    let mut reply = Vec::new();
    plain.send("set k 0 0 1\r\nv\r\n").stream().read_to_end(&mut reply).unwrap();
    const ALERT_RECORD: u8 = 21;
    assert_eq!(reply[0], ALERT_RECORD);
    Client::connect(program.addresses()[1]).send("get k\r\n").expect("END\r\n");
}

#[test]
fn new_certificates_apply_to_new_connections_and_drop_none() {
    let (first, second, third) = (Authority::new(), Authority::new(), Authority::new());
    let mut program = first.serve(&[]);
    let mut old = first.connect(&program);
    assert!(is_served(&mut old));

    std::fs::copy(second.file("server"), first.file("server")).unwrap();
    exchange(&mut old, "refresh_certs\r\n", "OK\r\n").unwrap();
    assert!(program.next_log_line().contains("read the certificates again"));
    assert!(is_served(&mut second.connect(&program)) && !is_served(&mut first.connect(&program)));

    std::fs::write(first.file("server"), "-----BEGIN PRIVATE KEY-----\nhalf written").unwrap();
    program.signal(Signal::HUP);
    let warning = program.next_log_line();
    assert!(warning.contains("keeping the old certificates") && !warning.contains("half"), "{warning}");
    assert!(is_served(&mut second.connect(&program)));

    std::fs::copy(third.file("server"), first.file("server")).unwrap();
    program.signal(Signal::HUP);
    assert!(program.next_log_line().contains("read the certificates again"));
    assert!(is_served(&mut third.connect(&program)) && is_served(&mut old));
}

#[test]
fn a_key_that_is_not_the_certificates_stops_the_start() {
    let authority = Authority::new();
    let mut command = ostia(&["-Z", "-o", "ssl_chain_cert=server.pem,ssl_key=client.pem"]);
    let log = Program::try_start(command.current_dir(&authority.0)).err().unwrap_or_default();
    assert!(log.contains("server.pem with the key in") && log.contains("made for another key"), "{log}");
}

#[test]
fn pem_files_read_the_same_however_they_were_saved() {
    let (authority, other) = (Authority::new(), Authority::new());
    let read = |of: &Authority, name| std::fs::read_to_string(of.file(name)).unwrap();
    let (server, authorities) = (read(&authority, "server"), [read(&authority, "ca"), read(&other, "ca")]);
    let ways: [fn(&str) -> String; 4] = [
        |text| format!("\u{feff}{text}"),
        |text| text.replace('\n', "\r\n"),
        |text| text.trim_end().into(),
        |text| format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n")),
    ];
    for (number, saved) in ways.into_iter().enumerate() {
        std::fs::write(authority.file("server"), saved(&server)).unwrap();
        std::fs::write(authority.file("bundle"), saved(&authorities[0]) + &saved(&authorities[1])).unwrap();
        let program = authority.serve(&["-o", "ssl_ca_cert=bundle.pem,ssl_verify_mode=2"]);
        for identity in [&authority, &other] {
            assert!(
                is_served(&mut authority.connect_as(program.addresses()[0], &TLS13, Some(identity))),
                "way {number}"
            );
        }
    }
}

#[test]
fn a_replica_follows_over_tls_and_shows_its_own_certificate() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let primary = authority.serve(&["-o", "ssl_ca_cert=ca.pem,ssl_verify_mode=2"]);
    let mut writer = authority.connect_as(primary.addresses()[0], &TLS13, Some(&authority));
    exchange(&mut writer, "SETRANGE k 9000000 x\r\n", ":9000001\r\n").unwrap();
    let address = primary.addresses()[0].to_string();
    let flags = ["--replica-of", &address, "--primary-tls-ca", "ca.pem", "--primary-tls-name", "server"];
    stranger.serve(&flags).await_log("no link to the primary");

    let replica = authority.serve(&flags);
    exchange(&mut writer, "APPEND k y\r\nWAIT 1 0\r\n", ":9000002\r\n:1\r\n").unwrap();
    exchange(&mut authority.connect(&replica), "GETRANGE k -2 -1\r\n", "$2\r\nxy\r\n").unwrap();
}

#[test]
fn an_upgrade_closes_encrypted_connections_and_takes_new_ones() {
    let authority = Authority::new();
    let mut service = Service::start(&["-Z", "-o", &format!("ssl_chain_cert={}", authority.file("server").display())]);
    let mut before = authority.connect(&service.program);
    exchange(&mut before, "set k 0 0 1\r\nv\r\n", "STORED\r\n").unwrap();
    // As if only root could read it.
    std::fs::remove_file(authority.file("server")).unwrap();
    service.upgrade();
    assert_eq!(before.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    exchange(&mut authority.connect(&service.program), "get k\r\n", "VALUE k 0 1\r\nv\r\nEND\r\n").unwrap();
}
