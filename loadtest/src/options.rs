//! The options of one load: where it goes, what it is, and how it is driven.
//!
//! An option that memtier_benchmark also has goes by the same name.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, ValueEnum, value_parser};

use crate::protocol::Protocol;

/// Key numbers have eight digits.
pub const KEY_LIMIT: u32 = 100_000_000;
const LARGEST_VALUE: u32 = 512 << 20;
/// memcached reads a larger number as a Unix time.
const LONGEST_TTL: u32 = 30 * 24 * 3600;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Server")]
pub struct Endpoint {
    /// Host name or address
    #[arg(short, long, alias = "host", default_value = "127.0.0.1")]
    pub server: String,
    /// TCP port
    #[arg(short, long, default_value_t = 11211)]
    pub port: u16,
    /// Connect to this Unix socket instead
    #[arg(short = 'S', long, value_name = "PATH", conflicts_with_all = ["server", "port"])]
    pub unix_socket: Option<PathBuf>,
    /// Log in; RESP also takes a password alone
    #[arg(short, long, value_name = "USER:PASSWORD")]
    pub authenticate: Option<String>,
    /// Use TLS, with --cacert or --tls-skip-verify
    #[arg(long)]
    pub tls: bool,
    /// The authorities to trust, as PEM
    #[arg(long, value_name = "FILE", requires = "tls")]
    pub cacert: Option<PathBuf>,
    /// Accept any certificate from the server
    #[arg(long, requires = "tls", conflicts_with = "cacert")]
    pub tls_skip_verify: bool,
    /// A client certificate, as PEM
    #[arg(long, value_name = "FILE", requires_all = ["tls", "key"])]
    pub cert: Option<PathBuf>,
    /// The client certificate's private key, as PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
    /// The name to ask for and verify [default: --server]
    #[arg(long, value_name = "NAME", requires = "tls")]
    pub sni: Option<String>,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.unix_socket {
            Some(path) => write!(out, "{path:?}"),
            None => write!(out, "{} port {}", self.server, self.port),
        }
    }
}

#[derive(Parser, Clone, Debug)]
#[command(next_help_heading = "Load", args_override_self = true)]
pub struct Load {
    /// Wire format
    #[arg(short = 'P', long, value_enum, default_value_t = Protocol::Text)]
    pub protocol: Protocol,
    /// Threads that send
    #[arg(short, long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
    pub threads: u32,
    /// Connections of each thread
    #[arg(short, long, default_value_t = 50, value_parser = value_parser!(u32).range(1..=30_000))]
    pub clients: u32,
    /// Requests that a connection sends at once
    #[arg(long, value_name = "DEPTH", default_value_t = 1, value_parser = value_parser!(u32).range(1..=100_000))]
    pub pipeline: u32,
    /// Stop after this long [default: 10, without --requests or --trace]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub test_time: Option<Duration>,
    /// Stop after this many requests for each connection, or after `allkeys`
    #[arg(short = 'n', long, value_name = "COUNT")]
    pub requests: Option<Requests>,
    /// Open loop: this many requests a second in all, each timed from when it was due
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pub rate: Option<u32>,

    /// The mix of sets and gets
    #[arg(long, value_name = "SETS:GETS", default_value = "1:10", value_parser = ratio)]
    pub ratio: (u32, u32),
    /// Keys in each get, mget or mset
    #[arg(long, value_name = "KEYS", value_parser = value_parser!(u32).range(1..=10_000))]
    pub multi_key_get: Option<u32>,
    /// A mix of the commands that `list` shows
    #[arg(short, long, value_name = "NAME[:WEIGHT],...", conflicts_with = "ratio")]
    pub workload: Option<Weights<String>>,
    /// A command of your own, with __key__ and __data__; may be repeated
    #[arg(long, conflicts_with = "ratio")]
    pub command: Vec<String>,
    /// The weight of each --command, in order
    #[arg(long, value_name = "WEIGHT", value_parser = value_parser!(u32).range(1..))]
    pub command_ratio: Vec<u32>,
    /// Send only gets, and set each key that misses
    #[arg(long, conflicts_with_all = ["ratio", "workload", "command", "multi_key_get"])]
    pub set_on_miss: bool,

    /// Bytes in a value or element
    #[arg(short, long, value_name = "BYTES", default_value_t = 32, value_parser = size)]
    pub data_size: u32,
    /// Sizes spread evenly over a range
    #[arg(long, value_name = "LOW-HIGH", value_parser = range::<LARGEST_VALUE>, conflicts_with = "data_size")]
    pub data_size_range: Option<(u32, u32)>,
    /// Spread them on a logarithmic scale, so that each doubling is as common as the next
    #[arg(long, requires = "data_size_range")]
    pub data_size_log: bool,
    /// Sizes with weights
    #[arg(long, value_name = "BYTES:WEIGHT,...", value_parser = size_list, conflicts_with_all = ["data_size", "data_size_range"])]
    pub data_size_list: Option<Weights<u32>>,
    /// Take values from these files: the lines of a .txt or .jsonl, or else each after its big-endian 32-bit length
    #[arg(long, value_name = "FILE,...", value_delimiter = ',', conflicts_with_all = ["data_size", "data_size_range", "data_size_list"])]
    pub records: Vec<PathBuf>,
    /// Seconds for which a stored value lives: one number or a range
    #[arg(long, alias = "ttl", value_name = "LOW-HIGH", value_parser = range::<LONGEST_TTL>)]
    pub expiry_range: Option<(u32, u32)>,
    /// Elements in a list, fields in a map, or members in a set; also the number of different scores
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u32).range(1..=500_000))]
    pub elements: u32,

    /// Bytes in a key [default: 20, or as many as --key-prefix needs]
    #[arg(long, value_name = "BYTES", value_parser = value_parser!(u32).range(8..=65_535))]
    pub key_size: Option<u32>,
    /// How keys start [default: by kind of data, as in `key:` and `list:`]
    #[arg(long, value_name = "TEXT", value_parser = prefix)]
    pub key_prefix: Option<String>,
    /// The first key's number
    #[arg(long, value_name = "NUMBER", default_value_t = 1)]
    pub key_minimum: u32,
    /// The last key's number
    #[arg(long, value_name = "NUMBER", default_value_t = 100_000, value_parser = value_parser!(u32).range(..i64::from(KEY_LIMIT)))]
    pub key_maximum: u32,
    /// How keys are chosen
    #[arg(long, value_enum, value_name = "PATTERN", default_value_t = KeyPattern::Uniform)]
    pub key_pattern: KeyPattern,
    /// The exponent of Zipf's law
    #[arg(long, value_name = "EXPONENT", default_value_t = 1.0, value_parser = exponent)]
    pub key_zipf_exp: f64,
    /// Take keys from a file: the lines of a .txt, or else big-endian 32-bit numbers; plain or .xz
    #[arg(long, value_name = "FILE", conflicts_with_all = ["key_pattern", "key_minimum", "key_maximum"])]
    pub trace: Option<PathBuf>,
    /// Seeds the choice of commands and keys
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}

impl Load {
    /// Parses options written as on a command line. Of a repeated option the last counts.
    pub fn from_words(words: &str) -> Result<Self> {
        Ok(Self::try_parse_from(["load"].into_iter().chain(words.split_whitespace()))?)
    }
}

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Generator")]
pub struct Driving {
    /// How sockets are served
    #[arg(long, value_enum, default_value_t = Io::Auto)]
    pub io: Io,
    /// Poll for replies without sleeping, so that the server never pays for waking the generator
    #[arg(long)]
    pub busy_poll: bool,
    /// Give up when the server is silent, or cannot be reached again, for this long
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Io {
    /// io_uring if the kernel allows it, but epoll to poll for pipelines or large values
    Auto,
    Uring,
    Epoll,
}

impl Io {
    /// The ring to use, or none if plain system calls are to be made.
    pub fn choose<R>(self, new_ring: impl FnOnce() -> std::io::Result<R>) -> Result<Option<R>> {
        match self {
            Self::Auto => Ok(new_ring().ok()),
            Self::Uring => new_ring().map(Some).context("io_uring is not available"),
            Self::Epoll => Ok(None),
        }
    }
}

/// The aliases are memtier_benchmark's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum KeyPattern {
    #[value(alias = "R:R")]
    Uniform,
    #[value(alias = "Z:Z")]
    Zipf,
    #[value(aliases = ["S:S", "P:P"])]
    Sequential,
}

#[derive(Clone, Copy, Debug)]
pub enum Requests {
    PerClient(u64),
    AllKeys,
}

impl FromStr for Requests {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(count @ 1..) => Ok(Self::PerClient(count)),
            _ if text == "allkeys" => Ok(Self::AllKeys),
            _ => Err("expected a positive number or `allkeys`"),
        }
    }
}

/// `a:3,b`: things with weights, 1 where none is given.
#[derive(Clone, Debug)]
pub struct Weights<T>(pub Vec<(T, u32)>);

impl<T: FromStr> FromStr for Weights<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let entry = |entry: &str| {
            let (thing, weight) = entry.split_once(':').unwrap_or((entry, "1"));
            match (thing.trim().parse(), weight.trim().parse()) {
                (Ok(thing), Ok(weight @ 1..)) => Ok((thing, weight)),
                _ => Err(format!("cannot read {entry:?}; a weight is a positive whole number")),
            }
        };
        text.split(',').map(entry).collect::<Result<_, _>>().map(Self)
    }
}

pub fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e8).contains(seconds));
    Ok(Duration::from_secs_f64(seconds.context("expected seconds, from 0.001 to 100000000")?))
}

fn ratio(text: &str) -> Result<(u32, u32)> {
    let (sets, gets) = text.split_once(':').context("expected SETS:GETS")?;
    Ok((sets.parse()?, gets.parse()?))
}

fn check_size(size: u32) -> Result<u32> {
    ensure!((1..=LARGEST_VALUE).contains(&size), "a size is from 1 to {LARGEST_VALUE} bytes");
    Ok(size)
}

pub fn size(text: &str) -> Result<u32> {
    check_size(text.parse()?)
}

fn size_list(text: &str) -> Result<Weights<u32>> {
    let list: Weights<u32> = text.parse().map_err(anyhow::Error::msg)?;
    list.0.iter().try_for_each(|&(size, _)| check_size(size).map(drop))?;
    Ok(list)
}

fn range<const MOST: u32>(text: &str) -> Result<(u32, u32)> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    let (low, high) = (low.parse()?, high.parse()?);
    ensure!(1 <= low && low <= high && high <= MOST, "expected LOW-HIGH within 1-{MOST}");
    Ok((low, high))
}

fn exponent(text: &str) -> Result<f64> {
    let exponent = text.parse()?;
    ensure!(exponent > 0.0 && exponent <= 5.0, "expected a number above 0, up to 5");
    Ok(exponent)
}

fn prefix(text: &str) -> Result<String> {
    ensure!(
        !text.contains(|letter: char| letter == ' ' || letter.is_control()),
        "a prefix has no spaces or control characters"
    );
    Ok(text.to_owned())
}
