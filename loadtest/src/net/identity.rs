//! Asks a server for its name and version.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::{connect_blocking, read_more};
use crate::options::Endpoint;
use crate::protocol::reply::{self, Kind, Stop};
use crate::protocol::{Protocol, request};

const UNKNOWN: &str = "unknown";
/// The load does not wait longer than this for the answer to each question.
const TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_REPLY: usize = 1 << 20;
const LONGEST_FIELD: usize = 64;
const BINARY_HEADER_LEN: usize = 24;
/// Those that have a field called `NAME_version`. Redis is last, as the others also give a `redis_version`.
const NAMED_BY_VERSION: [&str; 4] = ["ostia", "dragonfly", "valkey", "redis"];

/// A server's statistics, by name.
type Fields = HashMap<String, String>;

/// The server's name and version, in printable ASCII. What it will not say is [`UNKNOWN`].
pub fn identify(endpoint: &Endpoint, protocol: Protocol) -> (String, String) {
    // A server or proxy may close the connection at a command that it lacks, so each question has its own.
    let ask = |question: Vec<u8>| ask(&mut connect_blocking(endpoint, protocol, TIMEOUT)?, protocol, &question);
    let fields = request::identity_questions(protocol).into_iter().find_map(|question| ask(question).ok());
    name_and_version(&fields.unwrap_or_default())
}

fn name_and_version(fields: &Fields) -> (String, String) {
    let field = |name: &str| fields.get(name).map(String::as_str).filter(|value| !value.is_empty());
    let own_version = |name: &str| field(&format!("{name}_version"));
    let name = field("product")
        .or(field("server_name"))
        .or(NAMED_BY_VERSION.into_iter().find(|name| own_version(name).is_some()))
        // memcached never gives its name, but does give that of its event library.
        .or(field("libevent").map(|_| "memcached"));
    let version = name.and_then(own_version).or(field("version"));
    (name.unwrap_or(UNKNOWN).into(), version.unwrap_or(UNKNOWN).into())
}

fn ask(stream: &mut (impl Read + Write), protocol: Protocol, question: &[u8]) -> Result<Fields> {
    stream.write_all(question)?;
    let (started, mut input, mut at) = (Instant::now(), Vec::new(), 0);
    let (mut fields, mut resp_words, mut resp_elements_left) = (Fields::new(), Vec::new(), 1);
    let mut add = |name: &[u8], value: &[u8]| fields.insert(shorten(name), shorten(value));
    loop {
        let element = match reply::element(protocol, &input[at..], None) {
            Ok(element) if element.kind == Kind::Error => bail!("it is refused"),
            Ok(element) if at + element.len() <= input.len() => element,
            Ok(_) | Err(Stop::Incomplete) => {
                ensure!(input.len() < LONGEST_REPLY && started.elapsed() < TIMEOUT, "the reply does not end");
                read_more(stream, &mut input)?;
                continue;
            }
            Err(Stop::Malformed) => bail!("the reply is malformed"),
        };
        let (header, rest) = input[at..].split_at(element.header_len);
        let value = &rest[..element.value_len];
        at += element.len();
        match protocol {
            Protocol::Text | Protocol::Meta => match header.splitn(3, |&byte| byte == b' ').collect::<Vec<_>>()[..] {
                [b"STAT", name, value] => _ = add(name, value),
                [b"VERSION", ..] => {
                    add(b"version", &header[b"VERSION".len()..]);
                    break;
                }
                _ => break,
            },
            // A packet with no key ends the list.
            Protocol::Binary if header.len() == BINARY_HEADER_LEN => break,
            Protocol::Binary => _ = add(&header[BINARY_HEADER_LEN..], value),
            Protocol::Resp => {
                resp_words.extend((element.kind != Kind::Array).then(|| value.to_vec()));
                resp_elements_left = resp_elements_left - 1 + element.promises;
                if resp_elements_left == 0 {
                    break;
                }
            }
        }
    }
    // `INFO` gives one text of `name:value` lines, and `STATS` gives pairs.
    if let [text] = &resp_words[..] {
        for line in text.split(|&byte| byte == b'\n') {
            memchr::memchr(b':', line).map(|colon| add(&line[..colon], &line[colon + 1..]));
        }
    }
    for [name, value] in resp_words.as_chunks().0 {
        add(name, value);
    }
    Ok(fields)
}

fn shorten(bytes: &[u8]) -> String {
    let bytes = bytes.trim_ascii();
    bytes[..bytes.len().min(LONGEST_FIELD)].escape_ascii().to_string()
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    use super::*;
    use Protocol::{Binary, Resp, Text};

    #[test]
    fn a_server_is_named_by_its_own_field_or_is_unknown() {
        let info = |text: &str| format!("${}\r\n{text}\r\n", text.len()).into_bytes();
        let packet = |name: &str, value: &str| {
            let header = [0x81, 0x10, 0, name.len() as u8, 0, 0, 0, 0, 0, 0, 0, (name.len() + value.len()) as u8];
            [&header[..], &[0; 12], name.as_bytes(), value.as_bytes()].concat()
        };
        let pairs = "*2\r\n*2\r\n$7\r\nproduct\r\n$4\r\npogo\r\n*2\r\n$7\r\nversion\r\n$3\r\n1.3\r\n";
        let cases: &[(Protocol, &[u8], &str)] = &[
            (Text, b"STAT version 1.6.45\r\nSTAT ostia_version 0.1.0\r\nEND\r\n", "ostia 0.1.0"),
            (Text, b"STAT version 1.6.45\r\nSTAT libevent 2.1\r\nEND\r\n", "memcached 1.6.45"),
            (Text, b"STAT product \x1b[2J\xff\r\nEND\r\n", "\\x1b[2J\\xff unknown"),
            (Text, b"VERSION 7 beta\r\n", "unknown 7 beta"),
            (Text, b"STAT version 1\r\n", "unknown unknown"),
            (Text, b"ERROR\r\n", "unknown unknown"),
            (Binary, &[packet("version", "1"), packet("ostia_version", "2"), packet("", "")].concat(), "ostia 2"),
            (Resp, &info("# Server\r\nredis_version:8.4.0\r\nostia_version:0.1.0\r\n"), "ostia 0.1.0"),
            (Resp, &info("redis_version:7.2.4\r\nserver_name:valkey\r\nvalkey_version:9.1.0\r\n"), "valkey 9.1.0"),
            (Resp, &info("redis_version:8.8.0\r\n"), "redis 8.8.0"),
            (Resp, pairs.as_bytes(), "pogo 1.3"),
            (Resp, b"-NOPERM no\r\n", "unknown unknown"),
            (Resp, b"*9999999999\r\n$9999999999\r\n", "unknown unknown"),
        ];
        for &(protocol, reply, expected) in cases {
            let (mut ours, mut theirs) = UnixStream::pair().unwrap();
            theirs.write_all(reply).and_then(|()| theirs.shutdown(Shutdown::Write)).unwrap();
            let (name, version) = name_and_version(&ask(&mut ours, protocol, b"?").unwrap_or_default());
            assert_eq!(format!("{name} {version}"), expected, "{}", reply.escape_ascii());
        }
    }
}
