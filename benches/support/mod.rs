//! A session with no socket, and the standard load to feed it.
#![allow(dead_code)]

use std::sync::Arc;

use ostia::command::Context;
use ostia::config::{Config, Speaks};
use ostia::instance::Instance;
use ostia::protocol::Session;
use ostia::replies::Replies;

pub const KEYS: usize = 1_000_000;
pub const VALUE: [u8; 32] = [b'v'; 32];

/// A key of 20 bytes.
pub fn key(number: usize) -> String {
    format!("key:{number:016}")
}

/// A server's state without its sockets. `loops` decides only how many shards the store starts with.
pub fn instance(loops: usize, mebibytes: usize) -> Instance {
    Instance::new(Config { loops, memory_limit: mebibytes << 20, ..Config::default() })
}

pub struct Conversation<'s> {
    cx: Context<'s>,
    session: Session,
    replies: Vec<u8>,
}

impl<'s> Conversation<'s> {
    pub fn new(instance: &'s Instance) -> Self {
        Self { cx: Context::new(instance, 0), session: Session::new(Speaks::Any, Arc::default()), replies: Vec::new() }
    }

    /// Serves whole requests, and returns the last stretch of their replies.
    pub fn serve(&mut self, mut requests: &[u8]) -> &[u8] {
        while !requests.is_empty() {
            self.replies.clear();
            let progress = Replies::copied_to(&mut self.replies, |out| self.session.serve(requests, &mut self.cx, out));
            assert!(progress.consumed > 0 || !self.replies.is_empty(), "a request is incomplete");
            requests = &requests[progress.consumed..];
        }
        &self.replies
    }
}

pub fn text_set(number: usize) -> Vec<u8> {
    [format!("set {} 0 0 {}\r\n", key(number), VALUE.len()).as_bytes(), &VALUE, b"\r\n"].concat()
}

pub fn text_get(numbers: &[usize]) -> Vec<u8> {
    format!("get {}\r\n", numbers.iter().map(|&number| key(number)).collect::<Vec<_>>().join(" ")).into_bytes()
}

pub fn meta_set(number: usize) -> Vec<u8> {
    [format!("ms {} {}\r\n", key(number), VALUE.len()).as_bytes(), &VALUE, b"\r\n"].concat()
}

pub fn meta_get(numbers: &[usize]) -> Vec<u8> {
    numbers.iter().flat_map(|&number| format!("mg {} f v\r\n", key(number)).into_bytes()).collect()
}

fn frame(opcode: u8, extras: &[u8], key: &str, value: &[u8]) -> Vec<u8> {
    let body = [extras, key.as_bytes(), value].concat();
    let head = [0x80, opcode, 0, key.len() as u8, extras.len() as u8, 0, 0, 0];
    [&head[..], &(body.len() as u32).to_be_bytes(), &[0; 12], &body].concat()
}

pub fn binary_set(number: usize) -> Vec<u8> {
    frame(0x01, &[0; 8], &key(number), &VALUE)
}

pub fn binary_get(numbers: &[usize]) -> Vec<u8> {
    numbers.iter().flat_map(|&number| frame(0x00, b"", &key(number), b"")).collect()
}

pub fn resp_set(number: usize) -> Vec<u8> {
    resp(&[b"SET", key(number).as_bytes(), &VALUE])
}

pub fn resp_get(numbers: &[usize]) -> Vec<u8> {
    let name = if numbers.len() == 1 { "GET" } else { "MGET" };
    let words: Vec<_> = [name.into()].into_iter().chain(numbers.iter().map(|&number| key(number))).collect();
    resp(&words.iter().map(String::as_bytes).collect::<Vec<_>>())
}

pub fn resp(words: &[&[u8]]) -> Vec<u8> {
    let bulks = words.iter().flat_map(|word| [format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
    format!("*{}\r\n", words.len()).bytes().chain(bulks).collect()
}
