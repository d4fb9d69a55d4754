//! Turns options into a [`Plan`]: everything that can be worked out before the clock starts.

pub mod catalog;
pub mod description;
pub mod keys;
pub mod records;
pub mod template;
pub mod trace;
mod weighted;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::options::{KeyPattern, Load, Requests, Weights};
use crate::protocol::{Protocol, request};
use catalog::{Answer, Command, Family, LIMITER_SCRIPT, STRINGS};
use keys::Keys;
use records::Records;
use template::{DIGITS, Digits, Shape, Template};
use weighted::Weighted;

/// A range of sizes or expiries is sampled at this many points, each with its own template.
const SIZE_STEPS: u32 = 64;
const TTL_STEPS: u32 = 8;
/// The most that a command's templates, or one connection's batch, may hold in values.
const LARGEST_RENDERING: usize = 2 << 30;
const DEFAULT_KEY_LEN: usize = 20;
const SMALL_VALUE_BYTES: u32 = 1024;
const DEFAULT_TEST_TIME: Duration = Duration::from_secs(10);

/// One command of the mix, ready to send.
pub struct Operation {
    pub name: String,
    pub answer: Answer,
    pub reply_start: &'static [u8],
    pub keys: usize,
    templates: Templates,
}

enum Templates {
    Made(Weighted<Template>),
    /// For each length that a record has, in order, its templates.
    Records(Arc<Records>, Vec<(usize, Weighted<Template>)>),
}

impl Operation {
    /// The key chooses the template, so a key keeps its size and expiry from write to write.
    #[inline(always)]
    pub fn template(&self, key: u32) -> &Template {
        let templates = match &self.templates {
            Templates::Made(templates) => templates,
            Templates::Records(records, by_len) => {
                let wanted = records.of(key).len();
                &by_len[by_len.partition_point(|&(len, _)| len < wanted)].1
            }
        };
        templates.pick(key.wrapping_mul(0x9e37_79b9))
    }

    /// Appends the request for `keys`, of which `key` is the first, and returns how many replies it earns.
    #[inline(always)]
    pub fn write(&self, key: u32, keys: &[Digits], rng: &mut Rng, output: &mut Vec<u8>) -> usize {
        let template = self.template(key);
        template.write(keys, rng, output);
        if let Templates::Records(records, _) = &self.templates {
            template.insert_record(records.of(key), output);
        }
        template.replies
    }
}

pub struct Plan {
    pub protocol: Protocol,
    pub operations: Vec<Operation>,
    /// Draws an index into `operations`.
    pub mix: Weighted<()>,
    /// Under set-on-miss, the index of the operation that stores a missed key.
    pub refill: Option<usize>,
    pub keys: Keys,
    records: Option<Arc<Records>>,
    /// The length of every key, unless the user wrote a command.
    pub key_len: Option<usize>,
    /// A request that each connection sends before the load.
    pub setup: Option<Vec<u8>>,
    pub threads: usize,
    pub clients_per_thread: usize,
    pub depth: usize,
    /// Whether every batch is one request for one small value.
    pub has_tiny_batches: bool,
    /// The load ends at the first of these two limits. At least one is set.
    pub requests: Option<u64>,
    pub duration: Option<Duration>,
    pub rate: Option<u32>,
    pub seed: u64,
}

impl Plan {
    pub fn new(load: &Load) -> Result<Self> {
        let mut operations = Vec::new();
        let mut weights = Vec::new();
        let commands = named_commands(load)?;
        let records = (!load.records.is_empty()).then(|| Records::read(&load.records).map(Arc::new)).transpose()?;
        for &(command, weight) in &commands {
            operations.push(catalog_operation(command, load, &records)?);
            weights.push(weight);
        }
        ensure!(
            load.command_ratio.is_empty() || load.command_ratio.len() == load.command.len(),
            "give one --command-ratio for each --command, or none"
        );
        for (index, command) in load.command.iter().enumerate() {
            operations.push(literal_operation(command, load, &records)?);
            weights.push(load.command_ratio.get(index).copied().unwrap_or(1));
        }
        ensure!(!operations.is_empty(), "every weight is 0, so there is nothing to send");
        let fewest_keys = operations.iter().map(|operation| operation.keys).min().unwrap_or(1);
        let refill = load.set_on_miss.then_some(operations.len());
        if load.set_on_miss {
            operations.push(catalog_operation(Command::named("set")?, load, &records)?);
        }

        let keys = key_source(load)?;
        let connections = u64::from(load.threads) * u64::from(load.clients);
        let one_pass = keys.len().div_ceil(fewest_keys) as u64;
        let requests = match load.requests {
            Some(Requests::PerClient(count)) => Some(count.saturating_mul(connections)),
            Some(Requests::AllKeys) => Some(one_pass),
            None => (load.trace.is_some() && load.test_time.is_none()).then_some(one_pass),
        };
        let scripted = commands.iter().any(|(command, _)| command.name == "rate-limit");
        let is_single = load.pipeline == 1 && operations.iter().all(|operation| operation.keys == 1);
        Ok(Self {
            protocol: load.protocol,
            operations,
            mix: Weighted::new(weights.into_iter().map(|weight| ((), f64::from(weight)))),
            refill,
            keys,
            key_len: load.command.is_empty().then_some(key_len(load)),
            setup: scripted.then(|| request::resp(&[b"SCRIPT", b"LOAD", LIMITER_SCRIPT.as_bytes()])),
            threads: load.threads as usize,
            clients_per_thread: load.clients as usize,
            depth: load.pipeline as usize,
            has_tiny_batches: is_single && largest_value(load) <= SMALL_VALUE_BYTES && records.is_none(),
            records,
            requests,
            duration: load.test_time.or(requests.is_none().then_some(DEFAULT_TEST_TIME)),
            rate: load.rate,
            seed: load.seed,
        })
    }

    /// If `value` is the key's, or the start of that and `len` its length, gives the bytes that it must end with.
    #[inline(always)]
    pub fn check_value(&self, key: Digits, value: &[u8], len: usize) -> Option<Digits> {
        let Some(records) = &self.records else { return template::is_value_of(&key, value).then_some(key) };
        let record = records.of(template::decimal(&key) as u32);
        record.last_chunk().copied().filter(|_| record.len() == len && record.starts_with(value))
    }
}

/// The catalog's commands in a load, with their weights.
pub fn named_commands(load: &Load) -> Result<Vec<(&'static Command, u32)>> {
    let get = if load.multi_key_get.is_some() { "mget" } else { "get" };
    let names = match &load.workload {
        Some(Weights(names)) => names.iter().map(|(name, weight)| (name.as_str(), *weight)).collect(),
        None if !load.command.is_empty() => Vec::new(),
        None if load.set_on_miss => vec![("get", 1)],
        None => vec![("set", load.ratio.0), (get, load.ratio.1)],
    };
    let used = names.into_iter().filter(|&(_, weight)| weight > 0);
    used.map(|(name, weight)| Ok((Command::named(name)?, weight))).collect()
}

/// The loads that write every key which `load` may name, one for each kind of data.
pub fn prefills(load: &Load) -> Result<Vec<Load>> {
    let mut fills: Vec<_> = named_commands(load)?.iter().map(|(command, _)| command.family.fill).collect();
    fills.sort_unstable();
    fills.dedup();
    if fills.is_empty() {
        fills.push(STRINGS.fill);
    }
    let largest = largest_value(load);
    let prefill = |fill: &str| Load {
        workload: Some(Weights(vec![(fill.to_owned(), 1)])),
        command: Vec::new(),
        command_ratio: Vec::new(),
        key_pattern: KeyPattern::Sequential,
        requests: Some(Requests::AllKeys),
        test_time: None,
        rate: None,
        set_on_miss: false,
        clients: load.clients.min(4),
        pipeline: (64 * 1024 / largest).clamp(1, 128),
        ..load.clone()
    };
    Ok(fills.into_iter().map(prefill).collect())
}

fn largest_value(load: &Load) -> u32 {
    value_sizes(load).iter().map(|&(size, _)| size).max().unwrap_or(1)
}

fn catalog_operation(command: &Command, load: &Load, records: &Option<Arc<Records>>) -> Result<Operation> {
    let (request, reply_start) = command
        .form(load.protocol)
        .with_context(|| format!("the {} protocol has no `{}`", load.protocol.name(), command.name))?;
    let keys = if request.contains('[') { load.multi_key_get.unwrap_or(10) as usize } else { 1 };
    let copies = if request.contains('{') { load.elements as usize } else { keys };
    let render = |shape: Shape| Template::from_catalog(request, Shape { keys, ..shape });
    Ok(Operation {
        name: command.name.to_owned(),
        answer: command.answer,
        reply_start: reply_start.as_bytes(),
        keys,
        templates: templates(request, copies, command.family, load, records, render)?,
    })
}

fn literal_operation(command: &str, load: &Load, records: &Option<Arc<Records>>) -> Result<Operation> {
    let name = command.split_whitespace().next().context("--command is empty")?;
    let render = |shape: Shape| Template::from_literal(command, shape);
    Ok(Operation {
        name: name.escape_debug().to_string(),
        answer: Answer::Any,
        reply_start: b"",
        keys: 1,
        templates: templates(command, 1, &STRINGS, load, records, render)?,
    })
}

/// One template for each size and expiry that shows in `request`, which holds `copies` values.
fn templates(
    request: &str,
    copies: usize,
    family: &Family,
    load: &Load,
    records: &Option<Arc<Records>>,
    render: impl Fn(Shape) -> Result<Template>,
) -> Result<Templates> {
    let prefix = load.key_prefix.as_deref().unwrap_or(family.prefix);
    let key_len = key_len(load);
    ensure!(
        prefix.len() + DIGITS <= key_len,
        "--key-size must be at least {}: the prefix {prefix:?} and {DIGITS} digits",
        prefix.len() + DIGITS
    );
    ensure!(key_len <= 250 || load.protocol == Protocol::Resp, "keys on memcached's protocols have at most 250 bytes");
    let records = records.as_ref().filter(|_| request.contains("__data__"));
    ensure!(records.is_none() || !request.contains('['), "--records needs commands that store one key at a time");
    let sizes = match records {
        Some(records) => records.lens().collect::<BTreeSet<_>>().into_iter().map(|len| (len as u32, 1)).collect(),
        None if request.contains("__data__") => value_sizes(load),
        None => vec![(1, 1)],
    };
    let ttls = load.expiry_range.map_or(vec![0], |range| steps(range, TTL_STEPS));
    let largest = sizes.iter().map(|&(size, _)| size as usize).max().unwrap_or(0) + key_len;
    let held = (sizes.len() * ttls.len()).max(load.pipeline as usize);
    ensure!(
        (largest * copies).saturating_mul(held) <= LARGEST_RENDERING,
        "these requests would take over 2 GiB to prepare; lower the sizes or --pipeline"
    );
    let (mut templates, mut by_len) = (Vec::new(), Vec::new());
    for &(size, weight) in &sizes {
        for &ttl in &ttls {
            let shape = Shape {
                protocol: load.protocol,
                prefix,
                key_len,
                value_len: size as usize,
                ttl,
                keys: 1,
                elements: load.elements,
            };
            templates.push((render(shape)?, f64::from(weight)));
        }
        if records.is_some() {
            by_len.push((size as usize, Weighted::new(std::mem::take(&mut templates))));
        }
    }
    Ok(match records {
        Some(records) => Templates::Records(Arc::clone(records), by_len),
        None => Templates::Made(Weighted::new(templates)),
    })
}

fn key_len(load: &Load) -> usize {
    let needed = load.key_prefix.as_ref().map_or(0, |prefix| prefix.len() + DIGITS);
    load.key_size.map_or(DEFAULT_KEY_LEN.max(needed), |size| size as usize)
}

/// Value sizes and their weights.
fn value_sizes(load: &Load) -> Vec<(u32, u32)> {
    match (&load.data_size_list, load.data_size_range) {
        (Some(Weights(sizes)), _) => sizes.clone(),
        (None, Some(range)) if load.data_size_log => log_steps(range, SIZE_STEPS).map(|size| (size, 1)).collect(),
        (None, Some(range)) => steps(range, SIZE_STEPS).into_iter().map(|size| (size, 1)).collect(),
        (None, None) => vec![(load.data_size, 1)],
    }
}

/// Up to `most` evenly spaced numbers, both ends included.
fn steps((low, high): (u32, u32), most: u32) -> Vec<u32> {
    let gaps = u64::from((high - low).min(most - 1));
    (0..=gaps).map(|step| low + (u64::from(high - low) * step / gaps.max(1)) as u32).collect()
}

/// `count` numbers with a constant factor between them, both ends included.
fn log_steps((low, high): (u32, u32), count: u32) -> impl Iterator<Item = u32> {
    let (low, high) = (f64::from(low), f64::from(high));
    (0..count).map(move |step| (low * (high / low).powf(f64::from(step) / f64::from(count - 1))).round() as u32)
}

fn key_source(load: &Load) -> Result<Keys> {
    if let Some(path) = &load.trace {
        return trace::read(path).map(Keys::Trace);
    }
    ensure!(load.key_minimum <= load.key_maximum, "--key-minimum is above --key-maximum");
    let range = load.key_minimum..load.key_maximum + 1;
    Ok(match load.key_pattern {
        KeyPattern::Uniform => Keys::Uniform(range),
        KeyPattern::Zipf => Keys::zipf(range, load.key_zipf_exp),
        KeyPattern::Sequential => Keys::Sequential(range),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_and_its_fill_render_on_each_of_its_protocols() {
        for command in catalog::COMMANDS {
            for (protocol, ..) in command.forms {
                let options = format!("-P {} --workload {} --expiry-range 5-9", protocol.name(), command.name);
                let load = Load::from_words(&options).unwrap();
                for load in prefills(&load).unwrap().iter().chain([&load]) {
                    let mut request = Vec::new();
                    let plan = Plan::new(load).unwrap();
                    let template = plan.operations[0].template(0);
                    template.write(&[[b'7'; 8]; 10], &mut fastrand::Rng::with_seed(1), &mut request);
                    let request = request.escape_ascii().to_string();
                    let name = plan.operations[0].name.as_str();
                    let names_no_member = ["large-srandmember", "large-spop", "large-zrange", "large-zpopmin"];
                    assert_eq!(request.contains("77777777"), !names_no_member.contains(&name), "{options}: {request}");
                    assert!(!request.contains("__") && !request.contains("\\xfe"), "{options}: {request}");
                }
            }
        }
    }

    #[test]
    fn a_key_is_sent_its_record_and_no_other_value_passes_for_that() {
        let file = tempfile::NamedTempFile::with_suffix(".txt").unwrap();
        let lines =
            ["a record with __key__ and spaces", "a record with __key__ and spacez", "a record of another length"];
        std::fs::write(&file, lines.join("\n")).unwrap();
        for protocol in ["text", "meta", "binary", "resp"] {
            let load = Load::from_words(&format!("-P {protocol} -w set --ttl 1-99")).unwrap();
            let plan = Plan::new(&Load { records: vec![file.path().into()], ..load }).unwrap();
            for key in 0..6 {
                let (digits, mut request) = (template::digits(key), Vec::new());
                plan.operations[0].write(key, &[digits], &mut Rng::with_seed(1), &mut request);
                let is_sent = lines.map(|line| memchr::memmem::find(&request, line.as_bytes()).is_some());
                let passes = lines.map(|line| plan.check_value(digits, line.as_bytes(), line.len()).is_some());
                assert!(is_sent == passes && passes.iter().filter(|&&passes| passes).count() == 1, "{protocol}, {key}");
            }
        }
    }

    #[test]
    fn sizes_follow_their_weights() {
        let load = Load::from_words("--workload set --data-size-list 10:9,5000:1").unwrap();
        let set = &Plan::new(&load).unwrap().operations[0];
        let is_large = |&key: &u32| {
            let mut request = Vec::new();
            set.template(key).write(&[[b'0'; 8]], &mut fastrand::Rng::with_seed(1), &mut request);
            request.len() > 5000
        };
        assert!((95..=105).contains(&(0..1000).filter(is_large).count()));
    }

    #[test]
    fn logarithmic_sizes_span_their_range() {
        let sizes = value_sizes(&Load::from_words("--data-size-range 8-5000 --data-size-log").unwrap());
        let below_the_geometric_mean = sizes.iter().filter(|&&(size, _)| size < 200).count();
        assert_eq!((sizes[0].0, sizes[63].0, below_the_geometric_mean), (8, 5000, 32));
    }

    #[test]
    fn keys_grow_to_hold_their_prefix() {
        for (options, len) in [("", 20), ("--key-prefix a", 20), ("--key-prefix sessions:europe:", 24)] {
            assert_eq!(Plan::new(&Load::from_words(options).unwrap()).unwrap().key_len, Some(len), "{options}");
        }
    }

    #[test]
    fn a_binary_length_is_not_taken_for_a_hole() {
        let size = 0x00ff_fefd - 28;
        let plan = Plan::new(&Load::from_words(&format!("-P binary -w set -d {size}")).unwrap()).unwrap();
        let mut request = Vec::new();
        plan.operations[0].template(0).write(&[[b'7'; 8]], &mut fastrand::Rng::with_seed(1), &mut request);
        assert_eq!(request[8..12], [0, 0xff, 0xfe, 0xfd]);
    }

    #[test]
    fn impossible_loads_are_refused_with_the_reason() {
        let cases = [
            ("--ratio 0:0", "nothing to send"),
            ("--workload fly", "no command is called"),
            ("--workload mset", "text protocol has no `mset`"),
            ("--key-size 11", "at least 12"),
            ("--key-size 251", "at most 250"),
            ("--key-minimum 9 --key-maximum 8", "above"),
            ("--key-maximum 100000000", "not in"),
            ("--key-prefix a\u{7}", "control"),
            ("--data-size-range 9-8", "LOW-HIGH"),
            ("--data-size-list 0:1", "from 1"),
            ("--test-time nan", "seconds"),
            ("-d 500000000 --pipeline 64", "over 2 GiB"),
            ("--set-on-miss --ratio 1:1", "cannot be used with"),
            ("--records a -d 5", "cannot be used with"),
            ("--records /no/such/file", "cannot read records"),
        ];
        for (options, reason) in cases {
            let error = Load::from_words(options).and_then(|load| Plan::new(&load)).err().unwrap();
            assert!(error.to_string().contains(reason), "{options}: {error}");
        }
    }
}
