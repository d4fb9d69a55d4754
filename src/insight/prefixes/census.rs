//! What the store holds by prefix, from rounds of a slow walk.
//!
//! A round looks at some thousands of keys, shared out among the databases. In a small cache those are all, and the
//! figures are exact. Otherwise rounds are averaged, and then fitted to the totals that the store knows.

use super::tree::Figure::{Items, LargeBytes, SmallBytes};
use super::tree::{Figures, PrefixTree};
use crate::store::{DATABASES, KeyStart, SurveyCursor, Usage, Worker};

const ROUND_KEYS: usize = 8192;
/// A round begins no sooner than this after the last began.
const ROUND_MS: u64 = 1000;
const AVERAGED_ROUNDS: f64 = 16.0;
/// The walk rests once the store has not changed for this many rounds, so that an idle server is idle.
const SETTLING_ROUNDS: u64 = 48;
/// Large items, which are those with blocks, are averaged over as many rounds as it takes to see this many.
const AVERAGED_LARGE_ITEMS: f64 = 1024.0;
/// The large items that were seen may stand for this many times their estimate. Beyond that, others were missed.
const MOST_LARGE_FACTOR: f64 = 3.0;
/// Memory that is not accounted for is taken for noise, up to this share.
const NOISE_SHARE: f64 = 0.02;

#[derive(Default)]
struct Round {
    /// The databases still to be walked, the current one last, with their numbers of keys.
    left: Vec<(u8, usize)>,
    keys: usize,
    /// The current database's sample, and the estimate for those before it.
    sample: PrefixTree,
    estimate: PrefixTree,
    seen: f64,
    large_seen: f64,
    /// Whether some database was not walked all the way round.
    is_partial: bool,
}

#[derive(Default)]
pub struct Census {
    surveys: [SurveyCursor; DATABASES],
    round: Round,
    next_round_ms: u64,
    /// The items ever stored, those held and their bytes, and for how many rounds these have not changed.
    totals: (u64, usize, usize),
    still_rounds: u64,
    average: PrefixTree,
    /// How many rounds are in the average.
    age: f64,
    /// A step's keys are taken apart after their locks are let go.
    step: Vec<(KeyStart, usize, usize)>,
}

impl Census {
    /// Takes one short step. At the end of a round it gives the new figures.
    pub fn step(&mut self, worker: &mut Worker, now_ms: u64) -> Option<PrefixTree> {
        if self.round.left.is_empty() {
            if now_ms < self.next_round_ms {
                return None;
            }
            self.next_round_ms = now_ms + ROUND_MS;
            let usage = usage(worker);
            let totals = (usage.tally.stored, usage.items(), usage.item_bytes);
            self.still_rounds =
                if std::mem::replace(&mut self.totals, totals) == totals { self.still_rounds + 1 } else { 0 };
            if self.still_rounds > SETTLING_ROUNDS {
                return None;
            }
            let left: Vec<_> = (0..).zip(usage.databases.map(|db| db.keys)).filter(|db| db.1 > 0).collect();
            self.round = Round { keys: left.iter().map(|db| db.1).sum(), left, ..Round::default() };
            self.surveys.iter_mut().for_each(SurveyCursor::begin_lap);
        }
        if let Some(&(db, keys)) = self.round.left.last() {
            self.walk(worker, db, keys);
        }
        self.round.left.is_empty().then(|| {
            self.average_in();
            fitted(self.average.clone(), &usage(worker))
        })
    }

    fn walk(&mut self, worker: &mut Worker, db: u8, keys: usize) {
        let (round, survey) = (&mut self.round, &mut self.surveys[usize::from(db)]);
        worker.survey_step(db, survey, |key, slot_bytes, block_bytes| self.step.push((key, slot_bytes, block_bytes)));
        for (key, slot_bytes, block_bytes) in self.step.drain(..) {
            round.large_seen += f64::from(block_bytes > 0);
            let figures = Figures::default().with(Items, 1.0).with(SmallBytes, slot_bytes as f64);
            round.sample.add(&key, &figures.with(LargeBytes, block_bytes as f64));
        }
        let seen = round.sample.total()[Items];
        let has_enough = round.keys > ROUND_KEYS && seen >= (ROUND_KEYS * keys).div_ceil(round.keys) as f64;
        if has_enough || survey.has_lapped() {
            let mut sample = std::mem::take(&mut round.sample);
            sample.scale(&Figures::all(keys as f64 / seen.max(1.0)));
            round.estimate.merge(sample);
            round.seen += seen;
            round.is_partial |= !survey.has_lapped();
            round.left.pop();
        }
    }

    fn average_in(&mut self) {
        let Round { mut estimate, keys, seen, large_seen, is_partial, .. } = std::mem::take(&mut self.round);
        if !is_partial {
            (self.average, self.age) = (estimate, 1.0);
            return;
        }
        // The more the number of keys has changed, the less the earlier rounds tell.
        let (keys, before) = (keys as f64, self.average.total()[Items]);
        let lap_rounds = (keys / seen).max(1.0);
        self.age = (self.age * keys.min(before) / keys.max(before) + 1.0).min(lap_rounds);
        let large_rounds = (AVERAGED_LARGE_ITEMS / large_seen).max(AVERAGED_ROUNDS);
        let (weight, large_weight) = (1.0 / self.age.min(AVERAGED_ROUNDS), 1.0 / self.age.min(large_rounds));
        estimate.fold();
        estimate.scale(&Figures::all(weight).with(LargeBytes, large_weight));
        self.average.scale(&Figures::all(1.0 - weight).with(LargeBytes, 1.0 - large_weight));
        self.average.merge(estimate);
    }
}

fn usage(worker: &Worker) -> Usage {
    worker.store().usage(worker.now())
}

/// The store knows what all the items' own slots take, and their blocks have the rest.
fn fitted(mut tree: PrefixTree, usage: &Usage) -> PrefixTree {
    let (total, bytes) = (tree.total(), usage.item_bytes as f64);
    if total[Items] == 0.0 || usage.items() == 0 {
        return PrefixTree::default();
    }
    let growth = usage.items() as f64 / total[Items];
    let small = usage.classes.iter().map(|class| class.items() * class.slot_bytes).sum::<usize>() as f64;
    let large_factor = ((bytes - small).max(0.0) / total[LargeBytes].max(1.0)).min(MOST_LARGE_FACTOR * growth);
    tree.scale(&Figures::all(growth).with(SmallBytes, small / total[SmallBytes]).with(LargeBytes, large_factor));
    let found = tree.total().bytes();
    if bytes - found > NOISE_SHARE * bytes {
        tree.add_to_rest(&Figures::default().with(LargeBytes, bytes - found));
    } else {
        tree.scale(&Figures::all(bytes / found.max(1.0)).with(Items, 1.0));
    }
    tree
}
