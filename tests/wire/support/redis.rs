//! Redis's commands, for the test client.

use std::str::FromStr;
use std::time::Duration;

use super::Client;
use super::client::{Resp, resp_command};

/// About the size of each `MSET` that fills a cache.
const FILL_BYTES: usize = 64 << 10;

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

/// The request that runs `script` with these declared keys.
pub(super) fn eval_command(script: &str, keys: &[&str]) -> Vec<u8> {
    resp_command(&[&["EVAL", script, &keys.len().to_string()], keys].concat())
}

impl Client {
    /// Runs a command whose words are separated by spaces.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> Resp {
        self.call(&words(line))
    }

    #[track_caller]
    pub fn eval(&mut self, script: &str, keys: &[&str]) -> Resp {
        self.send(eval_command(script, keys)).resp()
    }

    /// Queues the commands, and returns the reply to `EXEC`.
    #[track_caller]
    pub fn transaction(&mut self, lines: &[&str]) -> Resp {
        let queued: Vec<_> = lines.iter().map(|line| resp_command(&words(line))).collect();
        self.send(resp_command(&["MULTI"])).send(queued.concat());
        self.expect("+OK\r\n").expect("+QUEUED\r\n".repeat(lines.len())).run("EXEC")
    }

    /// One figure of `INFO`.
    #[track_caller]
    pub fn info(&mut self, name: &str) -> usize {
        self.run("INFO").field(name)
    }

    /// Stores values of `len` bytes under `prefix` followed by 0, 1 and so on.
    #[track_caller]
    pub fn fill(&mut self, prefix: &str, count: usize, len: usize) {
        self.fill_with(prefix, count, len, |value| value.fill(b'v'));
    }

    #[track_caller]
    fn fill_with(&mut self, prefix: &str, count: usize, len: usize, mut make: impl FnMut(&mut [u8])) {
        let (mut value, batch) = (vec![0; len], FILL_BYTES.div_ceil(len + 40));
        for first in (0..count).step_by(batch) {
            let numbers = first..count.min(first + batch);
            let mut request = format!("*{}\r\n$4\r\nMSET\r\n", 1 + 2 * numbers.len()).into_bytes();
            for key in numbers.map(|number| format!("{prefix}{number}")) {
                make(&mut value);
                request.extend(format!("${}\r\n{key}\r\n${len}\r\n", key.len()).into_bytes());
                request.extend_from_slice(&value);
                request.extend_from_slice(b"\r\n");
            }
            self.send(request).expect("+OK\r\n");
        }
    }

    /// As `fill`, with values that do not compress, until the cache has begun to evict.
    #[track_caller]
    pub fn fill_until_evicting(&mut self, len: usize) {
        let (evicted, limit) = (self.info("evicted_keys"), self.info("maxmemory"));
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..100 {
            let count = (limit / 32).div_ceil(len + 32);
            self.fill_with(&format!("{evicted}:{round}:"), count, len, |value| random.fill(value));
            if self.info("evicted_keys") > evicted {
                return;
            }
        }
        panic!("the cache took three times its limit and evicted nothing");
    }
}

impl Resp {
    #[track_caller]
    pub fn into_array(self) -> Vec<Resp> {
        let Resp::Array(elements) = self else { panic!("{self:?} is not an array") };
        elements
    }

    #[track_caller]
    pub fn text(&self) -> String {
        let Resp::Bulk(bytes) = self else { panic!("{self:?} is not a string") };
        String::from_utf8_lossy(bytes).into()
    }

    /// One figure of a reply to `INFO`.
    #[track_caller]
    pub fn field<T: FromStr>(&self, name: &str) -> T {
        let text = self.text();
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse().ok());
        value.unwrap_or_else(|| panic!("no number for {name} in {text:?}"))
    }

    /// The processor time that the server had used at this reply to `INFO`.
    #[track_caller]
    pub fn processor_time(&self) -> Duration {
        Duration::from_secs_f64(self.field::<f64>("used_cpu_sys") + self.field::<f64>("used_cpu_user"))
    }
}
