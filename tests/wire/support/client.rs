//! A small blocking client for tests. Every method panics, with what it saw, where the server
//! does not answer as asked.

use std::fmt;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

/// Only a failing test waits this long, so it is generous enough for a crowded machine.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// How long a connection must stay quiet to count as having nothing more to say.
const SILENCE: Duration = Duration::from_millis(20);

/// One connection, with the reply bytes not yet checked.
pub struct Client {
    reader: BufReader<TcpStream>,
}

impl Client {
    #[track_caller]
    pub fn connect(address: SocketAddr) -> Client {
        Client::over(TcpStream::connect(address).expect("connect"))
    }

    #[track_caller]
    pub fn over(stream: TcpStream) -> Client {
        stream.set_nodelay(true).expect("set TCP_NODELAY");
        stream.set_read_timeout(Some(PATIENCE)).expect("timeout");
        stream.set_write_timeout(Some(PATIENCE)).expect("timeout");
        Client { reader: BufReader::new(stream) }
    }

    /// The socket itself, for what this type does not cover. Reading it skips buffered bytes.
    pub fn stream(&self) -> &TcpStream {
        self.reader.get_ref()
    }

    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Client {
        self.stream().write_all(bytes.as_ref()).expect("send");
        self
    }

    /// Sends a byte at a time, pausing so that the server sees most of them alone.
    #[track_caller]
    pub fn trickle(&mut self, bytes: impl AsRef<[u8]>) -> &mut Client {
        for byte in bytes.as_ref() {
            self.send([*byte]);
            thread::sleep(Duration::from_micros(100));
        }
        self
    }

    /// Tells the server that no more requests will come.
    #[track_caller]
    pub fn half_close(&mut self) -> &mut Client {
        self.stream().shutdown(Shutdown::Write).expect("shutdown");
        self
    }

    /// The next `count` bytes.
    #[track_caller]
    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut got = Vec::new();
        let outcome = self.reader.by_ref().take(count as u64).read_to_end(&mut got);
        assert!(got.len() == count, "want {count} bytes, got {} and then {outcome:?}", shown(&got));
        got
    }

    /// The bytes up to the next CRLF, without it.
    #[track_caller]
    pub fn raw_line(&mut self) -> Vec<u8> {
        let mut got = Vec::new();
        while !got.ends_with(b"\r\n") {
            let outcome = self.reader.read_until(b'\n', &mut got);
            assert!(matches!(outcome, Ok(1..)), "want a line, got {} and then {outcome:?}", shown(&got));
        }
        got.truncate(got.len() - 2);
        got
    }

    /// The next line, which must be UTF-8, without its CRLF.
    #[track_caller]
    pub fn line(&mut self) -> String {
        String::from_utf8(self.raw_line()).expect("a line of text")
    }

    /// The lines before the next one that equals `last`.
    #[track_caller]
    pub fn lines_until(&mut self, last: &str) -> Vec<String> {
        let mut lines = Vec::new();
        loop {
            match self.line() {
                line if line == last => return lines,
                line => lines.push(line),
            }
        }
    }

    /// Sends `line` and CRLF, and returns the first line of the reply.
    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.send(format!("{line}\r\n")).line()
    }

    /// One figure of `stats`.
    #[track_caller]
    pub fn stat(&mut self, name: &str) -> u64 {
        let lines = self.send("stats\r\n").lines_until("END");
        let value = lines.iter().find_map(|line| line.strip_prefix(&format!("STAT {name} ")));
        value.and_then(|value| value.parse().ok()).unwrap_or_else(|| panic!("no number for {name} in {lines:?}"))
    }

    /// The processor time that the server has used.
    pub fn busy_us(&mut self) -> u64 {
        let lines = self.send("stats\r\n").lines_until("END");
        let times = lines.iter().filter(|line| line.starts_with("STAT rusage_"));
        times.map(|line| line.replace(|c: char| !c.is_ascii_digit(), "").parse::<u64>().unwrap()).sum()
    }

    /// Reads exactly `want`. It fails at the first wrong byte, so a short reply causes no wait.
    #[track_caller]
    pub fn expect(&mut self, want: impl AsRef<[u8]>) -> &mut Client {
        let want = want.as_ref();
        let mut matched = 0;
        while matched < want.len() {
            let rest = &want[matched..];
            let outcome = self.reader.fill_buf().map(<[u8]>::len);
            let got = self.reader.buffer();
            let common = got.iter().zip(rest).take_while(|(a, b)| a == b).count();
            if common == 0 || common < got.len().min(rest.len()) {
                let context = common.saturating_sub(40);
                panic!(
                    "from byte {}: want {}, got {} (last read: {outcome:?})",
                    matched + context,
                    shown(&rest[context..]),
                    shown(&got[context..]),
                );
            }
            self.reader.consume(common);
            matched += common;
        }
        self
    }

    /// Checks that the server has closed the connection, and sent nothing more.
    #[track_caller]
    pub fn expect_closed(&mut self) {
        match self.reader.fill_buf() {
            Ok([]) => {}
            Ok(got) => panic!("want a closed connection, got {}", shown(got)),
            Err(error) => assert!(error.kind() == ErrorKind::ConnectionReset, "want a closed connection, got {error}"),
        }
    }

    /// Checks that no bytes are unread or about to arrive. The connection may be closed.
    #[track_caller]
    pub fn expect_silence(&mut self) -> &mut Client {
        assert!(self.is_silent(), "unexpected bytes: {}", shown(self.reader.buffer()));
        self
    }

    #[track_caller]
    pub fn is_silent(&mut self) -> bool {
        self.stream().set_read_timeout(Some(SILENCE)).expect("timeout");
        let silent = self.reader.fill_buf().unwrap_or_default().is_empty();
        self.stream().set_read_timeout(Some(PATIENCE)).expect("timeout");
        silent
    }

    /// Sends one RESP command and reads its reply.
    #[track_caller]
    pub fn call<W: AsRef<[u8]>>(&mut self, words: &[W]) -> Resp {
        self.send(resp_command(words)).resp()
    }

    /// The next RESP2 or RESP3 reply.
    #[track_caller]
    pub fn resp(&mut self) -> Resp {
        let line = self.line();
        let (mark, text) = line.split_at_checked(1).expect("a RESP type mark");
        let count = || text.parse::<usize>().expect("a RESP length");
        match (mark, text) {
            ("_", "") | ("$" | "*", "-1") => Resp::Nil,
            ("+", _) => Resp::Simple(text.into()),
            ("-", _) => Resp::Error(text.into()),
            (":", _) => Resp::Int(text.parse().expect("a RESP integer")),
            ("#", "t" | "f") => Resp::Bool(text == "t"),
            ("," | "(", _) => Resp::Number(text.into()),
            ("$" | "=", _) => {
                let bytes = self.bytes(count());
                self.expect("\r\n");
                Resp::Bulk(bytes)
            }
            ("*" | "~" | ">", _) => Resp::Array((0..count()).map(|_| self.resp()).collect()),
            ("%", _) => Resp::Map((0..count()).map(|_| (self.resp(), self.resp())).collect()),
            _ => panic!("want a RESP reply, got {line:?}"),
        }
    }
}

/// A RESP reply. Sets and pushes read as arrays, and verbatim strings as bulk strings.
#[derive(Clone, PartialEq, Eq)]
pub enum Resp {
    Nil,
    Simple(String),
    Error(String),
    Int(i64),
    Bool(bool),
    /// A double or a big number, as it was written.
    Number(String),
    Bulk(Vec<u8>),
    Array(Vec<Resp>),
    Map(Vec<(Resp, Resp)>),
}

impl Resp {
    pub fn ok() -> Resp {
        Resp::Simple("OK".into())
    }

    pub fn bulk(bytes: impl AsRef<[u8]>) -> Resp {
        Resp::Bulk(bytes.as_ref().to_vec())
    }

    /// An array of bulk strings.
    pub fn bulks<W: AsRef<[u8]>>(words: &[W]) -> Resp {
        Resp::Array(words.iter().map(Resp::bulk).collect())
    }
}

impl fmt::Debug for Resp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Resp::Nil => write!(f, "nil"),
            Resp::Simple(text) => write!(f, "+{text}"),
            Resp::Error(text) => write!(f, "-{text}"),
            Resp::Int(number) => write!(f, ":{number}"),
            Resp::Bool(truth) => write!(f, "#{truth}"),
            Resp::Number(text) => write!(f, ",{text}"),
            Resp::Bulk(bytes) => write!(f, "{}", shown(bytes)),
            Resp::Array(items) => f.debug_list().entries(items).finish(),
            Resp::Map(pairs) => f.debug_map().entries(pairs.iter().cloned()).finish(),
        }
    }
}

/// `words` as a RESP array of bulk strings.
pub fn resp_command<W: AsRef<[u8]>>(words: &[W]) -> Vec<u8> {
    let mut request = format!("*{}\r\n", words.len()).into_bytes();
    for word in words.iter().map(AsRef::as_ref) {
        request.extend(format!("${}\r\n", word.len()).bytes());
        request.extend(word);
        request.extend(b"\r\n");
    }
    request
}

/// The start of `bytes`, quoted and escaped for a failure message.
pub fn shown(bytes: &[u8]) -> String {
    let (start, rest) = bytes.split_at(bytes.len().min(160));
    match rest.len() {
        0 => format!("\"{}\"", start.escape_ascii()),
        more => format!("\"{}\" and {more} more bytes", start.escape_ascii()),
    }
}
