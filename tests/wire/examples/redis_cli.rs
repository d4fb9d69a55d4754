//! What redis-cli shows on a terminal: its prompt, and its format for replies.

use crate::support::Client;

/// The replies to these commands are printed as they are, without quotes.
const PRINTED_RAW: [&str; 5] = ["INFO", "CLIENT LIST", "CLIENT INFO", "CLUSTER INFO", "CLUSTER NODES"];

/// Splits a line such as `127.0.0.1:11211[1]> GET k` into its prompt, less the `>`, and its command.
pub fn split_prompt(line: &str) -> Option<(&str, &str)> {
    let (prompt, command) = line.split_once("> ")?;
    let (host, port) = prompt.split(['[', '(']).next()?.split_once(':')?;
    (!host.contains([' ', '"', '`']) && port.parse::<u16>().is_ok()).then_some((prompt, command))
}

/// Whether this is one of redis-cli's own lines: its notice to a subscriber, or the time that a slow command took.
pub fn is_remark(line: &str) -> bool {
    let seconds = line.strip_prefix('(').and_then(|rest| rest.strip_suffix("s)"));
    line.starts_with("Reading messages... (") || seconds.is_some_and(|seconds| seconds.parse::<f64>().is_ok())
}

/// What redis-cli remembers of a session.
#[derive(Default)]
pub struct RedisCli {
    /// The last command, in upper case.
    command: String,
    database: u8,
    in_transaction: bool,
    subscribed: bool,
}

impl RedisCli {
    pub fn prompt(&self, port: &str) -> String {
        let database = if self.database == 0 { String::new() } else { format!("[{}]", self.database) };
        let transaction = if self.in_transaction { "(TX)" } else { "" };
        let subscribed = if self.subscribed { "(subscribed mode)" } else { "" };
        format!("127.0.0.1:{port}{database}{transaction}{subscribed}")
    }

    pub fn note_command(&mut self, words: &[String]) {
        self.command = words.join(" ").to_uppercase();
    }

    /// Reads one reply, and gives the lines that show it.
    pub fn read_reply(&mut self, client: &mut Client) -> Vec<String> {
        let lines = read_value(client, PRINTED_RAW.iter().any(|name| self.command.starts_with(name)));
        match (self.command.split_once(' ').unwrap_or((&self.command, "")), lines == ["OK"]) {
            (("SELECT", number), true) => self.database = number.parse().expect("a database"),
            (("MULTI", _), true) => self.in_transaction = true,
            (("EXEC" | "DISCARD", _), _) => self.in_transaction = false,
            (("SUBSCRIBE" | "PSUBSCRIBE" | "SSUBSCRIBE", _), _) => self.subscribed = true,
            _ => {}
        }
        lines
    }
}

fn read_value(client: &mut Client, raw: bool) -> Vec<String> {
    let header = client.line();
    let (mark, text) = header.split_at_checked(1).expect("a RESP type mark");
    let count = || text.parse::<usize>().expect("a RESP length");
    let line = match (mark, text) {
        ("_", _) | ("$" | "*", "-1") => "(nil)".into(),
        ("+", _) => text.into(),
        ("-", _) => format!("(error) {text}"),
        (":", _) => format!("(integer) {text}"),
        (",", _) => format!("(double) {text}"),
        ("#", _) => format!("({})", text == "t"),
        ("*", "0") => "(empty array)".into(),
        ("~", "0") => "(empty set)".into(),
        ("%", "0") => "(empty hash)".into(),
        (">", "2") => {
            // Of all pushes, only an invalidation has two elements.
            assert_eq!(client.resp().text(), "invalidate");
            let keys: Vec<_> = client.resp().into_array().iter().map(|key| format!("'{}'", key.text())).collect();
            format!("-> invalidate: {}", keys.join(", "))
        }
        ("*" | ">", _) => return numbered(count(), ')', || read_value(client, false)),
        ("~", _) => return numbered(count(), '~', || read_value(client, false)),
        ("%", _) => {
            return numbered(count(), '#', || {
                let (key, mut value) = (read_value(client, false).concat(), read_value(client, false));
                value[0] = format!("{key} => {}", value[0]);
                value
            });
        }
        ("$" | "=", _) => {
            let bytes = client.bytes(count());
            client.expect("\r\n");
            if raw || mark == "=" {
                let text = &bytes[if mark == "=" { "txt:".len() } else { 0 }..];
                return String::from_utf8_lossy(text).lines().map(String::from).collect();
            }
            quoted(&bytes)
        }
        _ => panic!("want a RESP reply, got {header:?}"),
    };
    vec![line]
}

/// Puts its number before each element's first line, and indents the others to match.
fn numbered(count: usize, mark: char, mut element: impl FnMut() -> Vec<String>) -> Vec<String> {
    let width = count.to_string().len();
    let mut lines = Vec::new();
    for number in 1..=count {
        let mut label = format!("{number:>width$}{mark} ");
        for line in element() {
            lines.push(format!("{label}{line}"));
            label = " ".repeat(label.len());
        }
    }
    lines
}

fn quoted(bytes: &[u8]) -> String {
    let escape = |byte: &u8| match byte {
        b'\'' => "'".into(),
        0x07 => "\\a".into(),
        0x08 => "\\b".into(),
        _ => byte.escape_ascii().to_string(),
    };
    format!("\"{}\"", bytes.iter().map(escape).collect::<String>())
}
