//! Follows a page's examples as its reader would: types what they type, and compares what they see.

use std::collections::{HashMap, VecDeque};
use std::panic::{self, AssertUnwindSafe};

use tempfile::TempDir;

use super::netcat::Next;
use super::page::Block;
use super::redis_cli::{RedisCli, is_remark, split_prompt};
use super::values::Values;
use crate::support::Client;
use crate::support::client::resp_command;
use crate::support::program::{Program, ostia};
use crate::support::transcript::Delivery;
use crate::support::transcript::notation::{split_words, unescape};

const DEFAULT_PORT: &str = "11211";
const REDIS_CLI_PORT: &str = "6379";

/// On failure, gives the line number and the first difference.
pub fn follow(blocks: &[Block], delivery: Delivery) -> Result<(), String> {
    let mut reader = Reader {
        delivery,
        line_number: 0,
        terminals: Vec::new(),
        current: 0,
        names: HashMap::new(),
        values: Values::default(),
        servers: HashMap::new(),
        folder: TempDir::new().expect("a temporary directory"),
    };
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        reader.start_server(&[]);
        blocks.iter().for_each(|block| reader.follow(block));
        for terminal in &mut reader.terminals {
            terminal.expect_all_shown();
            terminal.client.expect_silence();
        }
    }));
    outcome.map_err(|panic| {
        let why = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("{}: ({delivery:?}) {}", reader.line_number, why.unwrap_or_default())
    })
}

struct Reader {
    delivery: Delivery,
    line_number: usize,
    terminals: Vec<Terminal>,
    /// An index into `terminals`, as are the values of `names`.
    current: usize,
    names: HashMap<String, usize>,
    values: Values,
    /// By the port that the page shows.
    servers: HashMap<String, Program>,
    folder: TempDir,
}

impl Reader {
    fn follow(&mut self, block: &Block) {
        self.line_number = block.line_number;
        self.values.start_block(&block.varies, &block.lines);
        for flags in &block.servers {
            self.start_server(&split_words(flags));
        }
        if let Some(&known) = block.terminal.and_then(|name| self.names.get(name)) {
            self.current = known;
        }
        for line in &block.lines {
            self.line_number += 1;
            match line.strip_prefix("$ ") {
                Some(command) => self.run_in_shell(command),
                None => self.follow_line(line),
            }
        }
        if let Some(name) = block.terminal {
            self.names.insert(name.into(), self.current);
        }
        if let Some(terminal) = self.terminals.get_mut(self.current) {
            terminal.end_block();
        }
    }

    fn run_in_shell(&mut self, command: &str) {
        let words = split_words(command);
        match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["ostia", .., "&"] => self.start_server(&words[1..words.len() - 1]),
            ["redis-cli" | "valkey-cli", ..] => self.start_redis_cli(words[1..].to_vec()),
            ["nc", "-C", "127.0.0.1", port] => self.open(port, Tool::Netcat(Next::default())),
            ["printf", text, "|", "nc", "127.0.0.1", port] => {
                self.open(port, Tool::Pipe);
                self.send(&unescape(&self.values.fill(text)));
            }
            _ => panic!("cannot run `{command}`"),
        }
    }

    fn start_server(&mut self, flags: &[String]) {
        let mut flags = flags.to_vec();
        let port = take_port(&mut flags, DEFAULT_PORT);
        self.servers.remove(&port);
        // `-q` keeps the log out of the reader's terminal, but the log is where we learn the port.
        let flags = flags.iter().filter(|flag| *flag != "-q").map(|flag| self.values.fill(flag));
        let server = Program::start(ostia(&[]).args(flags).current_dir(&self.folder));
        self.values.bind(&port, server.addresses()[0].port().to_string());
        self.servers.insert(port, server);
    }

    fn start_redis_cli(&mut self, mut words: Vec<String>) {
        let port = take_port(&mut words, REDIS_CLI_PORT);
        self.open(&port, Tool::RedisCli(RedisCli::default()));
        if words.first().is_some_and(|word| word == "-3") {
            words.remove(0);
            self.terminal().client.run("HELLO 3");
        }
        if !words.is_empty() {
            self.send_command(&words, |word| word.into());
        }
    }

    fn open(&mut self, port: &str, tool: Tool) {
        let client = self.servers.get(port).unwrap_or_else(|| panic!("no server has port {port}")).connect();
        let unshown = VecDeque::new();
        self.current = self.terminals.len();
        self.terminals.push(Terminal { client, port: port.into(), tool, unshown, reply_due: false, skipping: false });
    }

    fn terminal(&mut self) -> &mut Terminal {
        self.terminals.get_mut(self.current).expect("a `$` line opens the first session")
    }

    fn follow_line(&mut self, line: &str) {
        let terminal = self.terminal();
        match (&mut terminal.tool, split_prompt(line)) {
            (Tool::RedisCli(cli), Some((prompt, command))) => {
                assert_eq!(prompt, cli.prompt(&terminal.port), "the prompt");
                terminal.expect_all_shown();
                return self.send_command(&split_words(command), unescape);
            }
            (Tool::RedisCli(_), None) if is_remark(line) => return,
            (Tool::Netcat(next), _) => {
                let is_request = matches!(next, Next::RequestOrReply);
                if next.is_typed(line) {
                    let reply_due = if is_request { !line.ends_with(" noreply") } else { terminal.reply_due };
                    self.send(format!("{}\r\n", self.values.fill(line)).as_bytes());
                    self.terminal().reply_due = reply_due && line != "quit";
                    return;
                }
            }
            _ => {}
        }
        self.terminals[self.current].expect_line(line, &mut self.values);
    }

    fn send_command(&mut self, words: &[String], bytes_of: fn(&str) -> Vec<u8>) {
        if let Tool::RedisCli(cli) = &mut self.terminal().tool {
            cli.note_command(words);
        }
        let words: Vec<_> = words.iter().map(|word| bytes_of(&self.values.fill(word))).collect();
        self.send(&resp_command(&words));
    }

    fn send(&mut self, request: &[u8]) {
        let (delivery, terminal) = (self.delivery, self.terminal());
        delivery.send(&mut terminal.client, request);
        terminal.reply_due = true;
    }
}

/// Removes `-p PORT` from `words`, and gives the port.
fn take_port(words: &mut Vec<String>, default: &str) -> String {
    let at = words.iter().position(|word| word == "-p");
    at.and_then(|at| words.drain(at..at + 2).next_back()).unwrap_or(default.into())
}

enum Tool {
    RedisCli(RedisCli),
    Netcat(Next),
    /// nc with all its input given at the start.
    Pipe,
}

/// One session.
struct Terminal {
    client: Client,
    /// The port that the page shows.
    port: String,
    tool: Tool,
    /// The rest of the lines of the last reply that was read.
    unshown: VecDeque<String>,
    reply_due: bool,
    /// The last line was `...`.
    skipping: bool,
}

impl Terminal {
    fn expect_line(&mut self, shown: &str, values: &mut Values) {
        if shown == "..." {
            self.skipping = true;
            return;
        }
        loop {
            let got = self.next_line();
            if values.matches(shown, &got) {
                break;
            }
            let reply_has_more = !self.unshown.is_empty() || !matches!(self.tool, Tool::RedisCli(_)) && got != "END";
            assert!(self.skipping && reply_has_more, "want {shown:?}, got {got:?}");
        }
        self.skipping = false;
    }

    fn next_line(&mut self) -> String {
        if self.unshown.is_empty() {
            match &mut self.tool {
                Tool::RedisCli(cli) => self.unshown.extend(cli.read_reply(&mut self.client)),
                Tool::Netcat(_) | Tool::Pipe => self.unshown.push_back(self.client.line()),
            }
        }
        self.reply_due = false;
        self.unshown.pop_front().unwrap_or_default()
    }

    /// Lets a final `...` stand for the rest of redis-cli's reply.
    fn end_reply(&mut self) {
        if std::mem::take(&mut self.skipping) {
            self.unshown.clear();
        }
        assert!(self.unshown.is_empty(), "a reply is not shown in full: {:?}", self.unshown);
    }

    fn end_block(&mut self) {
        self.end_reply();
        if self.reply_due {
            assert!(self.client.is_silent(), "a reply is not shown, though it has come");
        }
    }

    fn expect_all_shown(&mut self) {
        self.end_reply();
        assert!(!self.reply_due, "a reply is not shown");
    }
}
