//! Decides whether a history is linearizable, time included.
//!
//! It looks for one order of all the operations, and an instant of the clock for each, in which the model gives the
//! replies that the clients got. An operation comes after every one that ended before it began, its instant is one
//! that the clock showed while it ran, and instants never go back.
//!
//! The search is Wing and Gong's: it extends an order by one operation at a time, and goes back when it is stuck.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Write;

use super::frontier::{Frontier, OrderPrefix};
use super::history::{History, Operation};
use super::model::{Impact, Key, Model, Rules};

/// Bounds the time and memory of a search. Most need about a thousand states.
const MOST_STATES: usize = 300_000;
/// How many operations a report shows from before the one that cannot be explained.
const CONTEXT_OPERATIONS: usize = 40;

struct OrderSearch<'a> {
    history: &'a History,
    rules: Rules,
    /// The sets of evictions that explain a reply, by the operation and the state of its keys.
    useful_subsets: RefCell<HashMap<Case, Vec<u32>>>,
}

type Case = (usize, usize, u64);

#[derive(Debug)]
pub enum Verdict {
    /// With how many evictions the order needed.
    Linearizable(usize),
    /// The search gave up, with this report.
    Undecided(String),
}

/// An error is a report of where every order fails.
pub fn check(history: &History, rules: Rules) -> Result<Verdict, String> {
    check_cas_values(history)?;
    let search = OrderSearch { history, rules, useful_subsets: RefCell::default() };
    let mut longest = OrderPrefix { taken: vec![0; history.connections.len()], model: Model::default(), evictions: 0 };
    let mut frontier = Frontier::new(longest.clone());
    while let Some((prefix, origin)) = frontier.pop() {
        let next = search.next_operations(&prefix);
        if next.is_empty() {
            return Ok(Verdict::Linearizable(prefix.evictions));
        }
        if frontier.states() > MOST_STATES {
            let report = format!("no order was found in {MOST_STATES} states. {}", search.report(&longest));
            return Ok(Verdict::Undecided(report));
        }
        let is_longest = prefix.len() > longest.len();
        frontier.extend(origin, is_longest, search.extensions(&prefix, &next));
        if is_longest {
            longest = prefix;
        }
    }
    Err(format!("the history is not linearizable. {}", search.report(&longest)))
}

/// The model learns CAS values from the replies, so it would not notice one that is used again.
fn check_cas_values(history: &History) -> Result<(), String> {
    let mut first_uses = HashMap::new();
    for operation in history.connections.iter().flatten() {
        let Some((cas, data)) = operation.reply.cas() else { continue };
        let (first_data, first) = *first_uses.entry(cas).or_insert((data, operation));
        if first_data != data {
            return Err(format!("one CAS value stands for two values:\n  {first:?}\n  {operation:?}"));
        }
    }
    Ok(())
}

impl<'a> OrderSearch<'a> {
    /// Those that may come next, the first to end first.
    fn next_operations(&self, prefix: &OrderPrefix) -> Vec<&'a Operation> {
        let connections = self.history.connections.iter().zip(&prefix.taken);
        let mut next: Vec<_> = connections.filter_map(|(operations, &taken)| operations.get(taken)).collect();
        next.sort_by_key(|operation| operation.end);
        let first_end = next.first().map(|operation| operation.end);
        next.retain(|operation| Some(operation.start) < first_end);
        next
    }

    /// The prefixes that are one operation longer, the likeliest first.
    fn extensions(&self, prefix: &OrderPrefix, next: &[&Operation]) -> Vec<OrderPrefix> {
        let now_ms = prefix.model.now_ms();
        // An operation that changes nothing, not even the time, rules nothing out. So it need not be tried later.
        for operation in next.iter().filter(|operation| operation.start.ms <= now_ms) {
            if let Some((extension, Impact::None)) = self.extend(prefix, operation, &[]) {
                return vec![extension];
            }
        }
        let (mut extensions, mut later) = (Vec::new(), prefix.clone());
        // The clock cannot pass the end of an operation that has yet to take effect.
        let instants_ms = &self.history.instants_ms;
        let first = instants_ms.partition_point(|&ms| ms < now_ms);
        let mut instants_ms = instants_ms[first..].iter().take_while(|&&ms| ms <= next[0].end.ms);
        for operation in next.iter().filter(|operation| operation.start.ms <= now_ms) {
            extensions.extend(self.outcomes(prefix, operation));
        }
        // Letting the clock move on is a step of its own, which all the orders that need it share.
        if let Some(&ms) = instants_ms.find(|&&ms| ms > now_ms) {
            later.model.advance_to(ms);
            let at = if next[0].start.ms > now_ms { 0 } else { extensions.len() };
            extensions.insert(at, later);
        }
        extensions
    }

    /// The states that an operation can leave. A key's eviction is put off until an operation needs it.
    fn outcomes(&self, prefix: &OrderPrefix, operation: &Operation) -> Vec<OrderPrefix> {
        let Operation { connection, db, request, .. } = operation;
        let keys = if self.rules.may_evict { prefix.model.keys_of(*connection, *db, request) } else { Vec::new() };
        // A slow operation is tried in many states, most of which differ only in other keys.
        let case = (keys.len() > 1)
            .then(|| (*connection, prefix.taken[*connection], prefix.model.digest_of(*connection, &keys)));
        let known = case.and_then(|case| self.useful_subsets.borrow().get(&case).cloned());
        let (mut subsets, mut outcomes) =
            (known.unwrap_or_else(|| (0..1 << keys.len()).collect()), Vec::<OrderPrefix>::new());
        subsets.retain(|subset| {
            let evicted: Vec<_> = (0..keys.len()).filter(|at| subset >> at & 1 != 0).map(|at| &keys[at]).collect();
            let outcome = self.extend(prefix, operation, &evicted).map(|(outcome, _)| outcome);
            let is_new =
                |outcome: &OrderPrefix| !outcomes.iter().any(|earlier| earlier.model.can_become(&outcome.model));
            outcome.filter(is_new).map(|outcome| outcomes.push(outcome)).is_some()
        });
        self.useful_subsets.borrow_mut().extend(case.map(|case| (case, subsets)));
        outcomes
    }

    fn extend(&self, prefix: &OrderPrefix, operation: &Operation, evicted: &[&Key]) -> Option<(OrderPrefix, Impact)> {
        let mut extension = prefix.clone();
        evicted.iter().for_each(|key| extension.model.evict(key));
        let impact = extension.model.apply(operation, self.rules)?;
        extension.taken[operation.connection] += 1;
        extension.evictions += evicted.len();
        Some((extension, impact))
    }

    fn report(&self, longest: &OrderPrefix) -> String {
        let connections = self.history.connections.iter().zip(&longest.taken);
        let mut taken: Vec<_> = connections.flat_map(|(operations, &taken)| &operations[..taken]).collect();
        taken.sort_by_key(|operation| operation.end);
        let mut report = format!("The longest order has {} operations, of which these ended last:\n", taken.len());
        for operation in &taken[taken.len().saturating_sub(CONTEXT_OPERATIONS)..] {
            writeln!(report, "  {operation:?}").unwrap();
        }
        write!(report, "It leaves the model\n{:?}One of these must come next:\n", longest.model).unwrap();
        for operation in self.next_operations(longest) {
            let Operation { connection, db, request, reply, start, .. } = operation;
            let mut model = longest.model.clone();
            model.advance_to(start.ms.max(model.now_ms()));
            let (expected, _) = model.run(*connection, *db, request, reply);
            writeln!(report, "  {operation:?}\n    at {} ms the model gives {expected:?}", model.now_ms()).unwrap();
        }
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulator::history::Timestamp;
    use crate::simulator::reply::Reader;
    use crate::simulator::request::{Request, Words};

    const EXACT: Rules = Rules { may_evict: false, may_refuse: false, transaction_bytes: usize::MAX };
    const EVICTING: Rules = Rules { may_evict: true, ..EXACT };
    const REFUSING: Rules = Rules { may_refuse: true, ..EXACT };

    /// A row is a connection, the milliseconds of the start and the end, a command and its reply. Several commands
    /// are a transaction.
    type Row = (usize, u64, u64, &'static str, &'static str);

    fn history(rows: &[Row]) -> History {
        let mut history = History { connections: vec![Vec::new(); 3], instants_ms: (1..100).collect() };
        for &(connection, start, end, commands, reply) in rows {
            let request = match commands.contains("; ") {
                true => Request::Transaction(commands.split("; ").map(Words::of).collect()),
                false => Request::redis(commands),
            };
            let wire: String = reply.split(',').map(|line| format!("{line}\r\n")).collect();
            let reply = Reader(wire.as_bytes()).resp().unwrap();
            let [start, end] = [start, end].map(|ms| Timestamp { order: ms, ms });
            history.connections[connection].push(Operation { connection, db: 0, start, end, request, reply });
        }
        history
    }

    #[test]
    fn histories_are_judged_by_the_rules() {
        let set = (0, 1, 2, "MSET a 1 b 1", "+OK");
        let slow_set = (0, 3, 20, "MSET a 2 b 2", "+OK");
        let slow_lock = (0, 1, 20, "SET a 1 PX 5", "+OK");
        let (miss, watch) = ((1, 3, 4, "GET a", "$-1"), (1, 3, 4, "WATCH a", "+OK"));
        let refused = (0, 3, 4, "DEL a; SET b 2", "-OOM no");
        #[rustfmt::skip]
        let cases: &[(&str, Rules, &[Row], bool)] = &[
            ("old, then new", EXACT, &[set, slow_set, (1, 4, 5, "GET a", "$1,1"), (1, 6, 7, "GET b", "$1,2")], true),
            ("new, then old", EXACT, &[set, slow_set, (1, 4, 5, "GET a", "$1,2"), (2, 6, 7, "GET b", "$1,1")], false),
            ("half a write", EVICTING, &[set, slow_set, (1, 4, 5, "MGET a b", "*2,$1,2,$1,1")], false),
            ("a key is evicted", EVICTING, &[set, miss], true),
            ("a key is lost", REFUSING, &[set, miss], false),
            ("an evicted key returns", EVICTING, &[set, miss, (1, 5, 6, "GET a", "$1,1")], false),
            ("evicted in a transaction", EVICTING, &[set, (1, 3, 4, "GET a; GET a", "*2,$1,1,$-1")], false),
            ("a late deadline", EXACT, &[slow_lock, (1, 9, 10, "GET a", "$-1"), (1, 21, 22, "PTTL a", ":2")], true),
            ("a stale clock", EXACT, &[slow_lock, (1, 9, 10, "GET a", "$-1"), (1, 11, 12, "PTTL a", ":1")], false),
            ("two instants", EXACT, &[(0, 1, 2, "SET a 1 PXAT 9", "+OK"), (0, 3, 20, "MGET a a", "*2,$1,1,$-1")], false),
            ("a clean refusal", REFUSING, &[set, refused, (0, 5, 6, "GET a", "$1,1")], true),
            ("half a refusal", REFUSING, &[set, refused, (0, 5, 6, "GET a", "$-1")], false),
            ("a needless refusal", EVICTING, &[set, refused], false),
            ("a broken watch", EXACT, &[set, watch, (0, 5, 6, "DEL a", ":1"), (1, 7, 8, "DEL b; DEL c", "*-1")], true),
            ("a missed change", EXACT, &[set, watch, (0, 5, 6, "DEL a", ":1"), (1, 7, 8, "DEL b; DEL c", "*2,:1,:0")], false),
        ];
        for &(name, rules, rows, is_right) in cases {
            let verdict = check(&history(rows), rules);
            assert_eq!(verdict.is_ok(), is_right, "{name}: {verdict:?}");
        }
    }
}
