//! Runs the server's loops under a seeded schedule and a fake clock, and checks what their clients see.
//!
//! A seed picks a `scenario` and a `workload`. Each loop is a thread, of which the `scheduler` runs one at a time, and
//! its `client`s talk to real sessions through `server`, the only file that knows the server's code. The `checker`
//! then looks for an order of the `history` that the `model` agrees with.

mod caches;
mod checker;
mod client;
mod frontier;
mod history;
mod limit;
mod model;
mod queues;
mod replica;
mod reply;
mod request;
mod run;
mod scenario;
pub mod scheduler;
mod server;
mod shared;
mod workload;

use std::time::{Duration, Instant};

use checker::Verdict;
use history::Operation;
use reply::Reply;
use run::RunResult;

/// How many seeds run by default.
const SEEDS: u64 = 72;

/// How much the runs have exercised.
#[derive(Debug, Default)]
struct Coverage {
    seeds: usize,
    switches: u64,
    operations: usize,
    /// Of keys that the model keeps.
    evictions: usize,
    refusals: usize,
    saves: usize,
    /// Of a replica with its primary.
    comparisons: usize,
    compressed_seen: usize,
    dictionaries: usize,
    undecided_seeds: Vec<u64>,
}

impl Coverage {
    fn add(&mut self, seed: u64, run: &RunResult) {
        let count =
            |counts: fn(&Operation) -> bool| run.history.connections.iter().flatten().filter(|op| counts(op)).count();
        self.seeds += 1;
        self.switches += run.switches;
        self.comparisons += run.comparisons;
        self.compressed_seen += run.compressed_seen;
        self.dictionaries += run.dictionaries;
        self.operations += count(|_| true);
        match run.verdict {
            Verdict::Linearizable(evictions) => self.evictions += evictions,
            Verdict::Undecided(_) => self.undecided_seeds.push(seed),
        }
        self.refusals += count(|operation| operation.reply.is_refusal());
        self.saves += count(|operation| matches!(operation.reply, Reply::Saved { .. }));
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn run_or_panic(seed: u64) -> RunResult {
    run::run(seed).unwrap_or_else(|fault| panic!("{fault}\nReplay it with OSTIA_SIMULATOR_SEED={seed}"))
}

#[test]
fn every_schedule_gives_a_history_that_the_model_allows() {
    let (seed, seconds) = (setting("OSTIA_SIMULATOR_SEED"), setting("OSTIA_SIMULATOR_SECONDS"));
    let seeds = match (seed, seconds) {
        (None, None) => 0..SEEDS,
        (Some(seed), None) => seed..seed + 1,
        (first, Some(_)) => first.unwrap_or(0)..u64::MAX,
    };
    let (started, mut coverage) = (Instant::now(), Coverage::default());
    for seed in seeds.take_while(|_| seconds.is_none_or(|seconds| started.elapsed() < Duration::from_secs(seconds))) {
        let run = run_or_panic(seed);
        if let Verdict::Undecided(report) = &run.verdict {
            println!("seed {seed} is undecided: {report}");
        }
        coverage.add(seed, &run);
    }
    println!("{coverage:?} in {:.1?}", started.elapsed());
    // A few right histories are too ambiguous for the search. More than a few point to a fault.
    assert!(coverage.undecided_seeds.len() <= coverage.seeds.div_ceil(200), "too many are undecided: {coverage:?}");
    if (seed, seconds) == (None, None) {
        let Coverage { evictions, refusals, saves, comparisons, .. } = coverage;
        assert!(
            evictions.min(refusals).min(saves).min(comparisons) >= 10,
            "the workload no longer reaches every case: {coverage:?}"
        );
        assert!(
            coverage.compressed_seen >= 1000 && coverage.dictionaries >= 50,
            "too little compression: {coverage:?}"
        );
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 18..24 {
        let [first, second] = [seed; 2].map(run_or_panic).map(|run| (run.switches, shared::digest(&run.history)));
        assert_eq!(first, second, "seed {seed}");
    }
}
