//! Seeded random commands on lists, maps and counters, against plain vectors, on a fake clock.
//!
//! Each run crosses between the small and the large encodings, and the tight ones also run into the
//! value limit and a full cache.

use fastrand::Rng;
use ostia::clock::{Clock, Deadline, Now};
use ostia::command::collection::AfterWrite;
use ostia::command::counters::{self, CounterField};
use ostia::command::keys;
use ostia::command::list::{self, AddSteps, Added, End, Full, IfMissing, Position};
use ostia::command::map::{self, Types};
use ostia::command::string::{self, Write};
use ostia::command::{Context, Refusal};
use ostia::config::Config;
use ostia::instance::Instance;
use ostia::store::collection::{List, Map, Stored};
use ostia::store::{Key, Kind, Options, WhenFull};

const KEEP: AfterWrite = AfterWrite::KEEP_EMPTY;

type Bytes = Vec<u8>;

#[derive(Clone, Debug, PartialEq)]
enum Model {
    List(Vec<(Bytes, u32)>),
    Map(Vec<(Bytes, Bytes)>),
    /// The date has the empty name.
    Counters(Vec<(Bytes, i64)>),
}

impl Model {
    fn weight(&self) -> usize {
        match self {
            Model::List(list) => list.iter().map(|(value, _)| List::weight_of(value.len())).sum(),
            Model::Map(map) => map.iter().map(|(field, value)| Map::weight_of(field.len(), value.len())).sum(),
            Model::Counters(counts) => {
                let length = |name: &Bytes, count: &i64| if name.is_empty() { 8 } else { count.to_string().len() };
                counts.iter().map(|(name, count)| Map::weight_of(name.len(), length(name, count))).sum()
            }
        }
    }

    /// What the store holds under `key`.
    fn read(cx: &mut Context, key: &Key) -> Option<Model> {
        let owned = |stored: Stored| stored.contiguous().into_owned();
        Some(match cx.peek(key, |item| item.map(|item| item.kind()))? {
            Kind::List => Model::List(list::read(cx, key).ok()?.iter().map(|e| (owned(e.value), e.time)).collect()),
            Kind::Map => {
                let fields = map::read(cx, key, Types::Maps).ok()?;
                Model::Map(fields.iter().map(|pair| (owned(pair.field), owned(pair.value))).collect())
            }
            _ => {
                let members = counters::read(cx, key).ok()?.members().map(|member| match member {
                    CounterField::Count { name, count } => (owned(name), count),
                    CounterField::Date(date) => (Vec::new(), date),
                });
                Model::Counters(members.collect())
            }
        })
    }
}

/// One of a few hundred values, so that repeats are common. Some span several blocks.
fn value(rng: &mut Rng) -> Bytes {
    let number = rng.usize(..300);
    let length = match number % 50 {
        0 => 20 * number,
        1..5 => 2 * number,
        _ => number % 17,
    };
    number.to_string().bytes().cycle().take(length).collect()
}

fn upsert<'a, V: Default>(pairs: &'a mut Vec<(Bytes, V)>, name: &[u8]) -> &'a mut V {
    let index = pairs.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
        pairs.push((name.into(), V::default()));
        pairs.len() - 1
    });
    &mut pairs[index].1
}

/// The result of a command that has run on the store and on a copy of the model.
enum Outcome {
    Changed,
    Unchanged,
    Refused(Refusal),
}

fn outcome<T: PartialEq + std::fmt::Debug>(
    actual: Result<T, Refusal>,
    expected: Result<T, Refusal>,
    changes: bool,
) -> Outcome {
    match actual {
        Err(refusal @ (Refusal::CollectionTooLarge | Refusal::NoRoom)) if changes => Outcome::Refused(refusal),
        _ => {
            assert_eq!(actual, expected);
            if changes { Outcome::Changed } else { Outcome::Unchanged }
        }
    }
}

fn add_step(rng: &mut Rng, cx: &mut Context, key: &Key, model: &mut Vec<(Bytes, u32)>) -> Outcome {
    let (value, now, size) = (value(rng), cx.now().unix_secs() as u32, rng.usize(1..3000));
    let index = rng.i64(-(model.len() as i64) - 3..model.len() as i64 + 3);
    let (purge_age, swap) = ((rng.u8(..30) == 0).then(|| rng.u64(..4000)), rng.u8(..4) == 0);
    let at = |end| AddSteps { purge_age, swap, ..AddSteps::at(Position::End(end)) };
    let steps = match rng.u8(..6) {
        0 => AddSteps::at(Position::Index(index)),
        1 => AddSteps { cut_to: Some(size), ..at(End::Head) },
        2 => AddSteps { full: Full::At(size), ..at(End::Tail) },
        3 => AddSteps { full: Full::AtUnlessSwapped(size), ..at(End::Tail) },
        4 => at(End::Head),
        _ => at(End::Tail),
    };
    let actual = list::add(cx, key, &value, &steps, KEEP);

    model.retain(|(_, time)| steps.purge_age.is_none_or(|age| u64::from(now - time) < age));
    let swapped = model.iter().position(|(known, _)| steps.swap && *known == value).map(|index| model.remove(index));
    let len = model.len() as i64;
    let index = match (steps.full, steps.place) {
        (Full::At(_), _) if model.len() >= size => return outcome(actual, Ok(Added::Full), false),
        (Full::AtUnlessSwapped(_), _) if model.len() >= size && swapped.is_none() => {
            return outcome(actual, Ok(Added::Full), false);
        }
        (_, Position::Index(_)) if index < -len - 1 => return outcome(actual, Err(Refusal::NoSuchIndex), false),
        (_, Position::Index(_)) if index < 0 => len + 1 + index,
        (_, Position::Index(_)) => index.min(len),
        (_, Position::End(End::Head)) => 0,
        _ => len,
    };
    model.insert(index as usize, (value, now));
    model.truncate(steps.cut_to.unwrap_or(usize::MAX));
    outcome(actual, Ok(Added::Stored(model.len())), true)
}

fn list_step(rng: &mut Rng, cx: &mut Context, key: &Key, model: &mut Vec<(Bytes, u32)>) -> Outcome {
    let (len, now) = (model.len(), cx.now().unix_secs() as u32);
    let (index, end, count) = (rng.usize(..len.max(1)), [End::Head, End::Tail][rng.usize(..2)], rng.usize(1..5));
    let actual = match rng.u8(if len == 0 { 5 } else { 0 }..16) {
        0 => {
            model.drain(if end == End::Head { 0..count.min(len) } else { len.saturating_sub(count)..len });
            list::pop(cx, key, (end, count), KEEP, |_, _| true)
        }
        1 => {
            model.remove(index);
            list::remove_at(cx, key, index as i64 - len as i64, KEEP)
        }
        2 => {
            let value = model[index].0.clone();
            for _ in 0..count {
                let is_copy = |(known, _): &(Bytes, u32)| *known == value;
                let found =
                    if end == End::Head { model.iter().position(is_copy) } else { model.iter().rposition(is_copy) };
                found.map(|index| model.remove(index));
            }
            list::remove_value(cx, key, &value, (end, count), KEEP)
        }
        3 if rng.u8(..20) == 0 => {
            let first = index.saturating_sub(rng.usize(..200));
            *model = model[first..=index].to_vec();
            list::trim(cx, key, first as i64, index as i64, KEEP)
        }
        3 | 4 => {
            model[index] = (value(rng), now);
            return outcome(list::replace(cx, key, index as i64, &model[index].0, KEEP), Ok(()), true);
        }
        5 | 6 => {
            let values: Vec<_> = (0..count * count).map(|_| value(rng)).collect();
            for value in &values {
                model.insert(if end == End::Head { 0 } else { model.len() }, (value.clone(), now));
            }
            let values: Vec<_> = values.iter().map(Vec::as_slice).collect();
            return outcome(list::push(cx, key, end, &values, IfMissing::Create), Ok(model.len()), true);
        }
        _ => return add_step(rng, cx, key, model),
    };
    assert_eq!(actual, Ok(len - model.len()), "a removal is never refused");
    Outcome::Changed
}

fn map_step(rng: &mut Rng, cx: &mut Context, key: &Key, model: &mut Vec<(Bytes, Bytes)>) -> Outcome {
    let (field, len) = (value(rng), model.len());
    match rng.u8(..200) {
        0 if len > 0 => {
            model.clear();
            assert_eq!(map::clear(cx, key), Ok(()));
        }
        1..40 if len > 0 => {
            model.retain(|(known, _)| *known != field);
            assert_eq!(map::remove(cx, key, Types::Maps, &[&field], KEEP), Ok(len - model.len()));
        }
        _ => {
            let value = value(rng).repeat(4);
            upsert(model, &field).clone_from(&value);
            return outcome(map::set(cx, key, &[[&field, &value]], KEEP), Ok(model.len() - len), true);
        }
    }
    Outcome::Changed
}

fn counters_step(rng: &mut Rng, cx: &mut Context, key: &Key, model: &mut Vec<(Bytes, i64)>) -> Outcome {
    let names: Vec<_> = (0..rng.usize(..12)).map(|_| format!("n{}", rng.usize(..model.len().min(150) + 2))).collect();
    let mut amount = || if rng.u8(..20) == 0 { rng.i64(..) } else { rng.i64(-5..100) };
    let amounts: Vec<_> = names.iter().map(|name| (name.as_bytes(), amount())).collect();
    let actual = counters::count(cx, key, &amounts, Deadline::NEVER, |_| {});
    for (name, amount) in amounts {
        let count = upsert(model, name);
        match count.checked_add(amount) {
            Some(sum) => *count = sum,
            None => return outcome(actual, Err(Refusal::Overflow), false),
        }
    }
    *upsert(model, b"") = cx.now().unix_secs();
    outcome(actual, Ok(()), true)
}

#[derive(Debug, Default)]
struct Seen {
    too_large: usize,
    no_room: usize,
    evicted: usize,
    large: usize,
}

fn in_scope<R>(cx: &mut Context, key: &Key, mut work: impl FnMut(&mut Context) -> R) -> R {
    // A write that is postponed runs again after some upkeep, as in a loop.
    let attempt = |_| {
        let result = cx.with_key(key, &mut ostia::replies::Replies::default(), |cx, _| work(cx));
        result.inspect_err(|_| _ = cx.upkeep_step()).ok()
    };
    (0..100_000).find_map(attempt).expect("upkeep makes room")
}

/// Works on six collections among strings, or on the one numbered `alone`.
fn run(seed: u64, (memory_limit, max_value_bytes): (usize, usize), when_full: WhenFull, alone: Option<usize>) -> Seen {
    let config = Config { memory_limit, item_limit: 1 << 10, when_full, loops: 2, ..Config::default() };
    let options = Options { seed, max_value_bytes, ..config.store_options() };
    let instance = Instance::with(config, &options, Clock::manual(Now::at(1_800_000_000_000)));
    let (store, mut cx) = (&instance.store, Context::new(&instance, 0));
    let (mut rng, mut seen) = (Rng::with_seed(seed), Seen::default());
    let mut models: Vec<Option<Model>> = vec![None; 6];
    for step in 0..12_000 {
        instance.clock.advance(rng.u64(..1000));
        if alone.is_none() {
            cx.upkeep_step();
        }
        // Strings crowd the collections in some stretches, and make way in the others.
        let filler = format!("filler{}", rng.usize(..200));
        let filler = store.key(0, filler.as_bytes());
        if step / 2000 % 2 == 1 && alone.is_none() {
            _ = in_scope(&mut cx, &filler, |cx| string::store(cx, &filler, Write::plain(&[0; 16_000])));
        } else {
            in_scope(&mut cx, &filler, |cx| keys::delete(cx, &filler));
        }

        // The keys take turns at being cold, so that an evicting cache has cause to drop them.
        let number = alone.unwrap_or((rng.usize(..4) + step / 1500) % models.len());
        let name = format!("collection{number}");
        let (key, model) = (store.key(0, name.as_bytes()), &mut models[number]);
        let empty = [Model::List(Vec::new()), Model::Map(Vec::new()), Model::Counters(Vec::new())];
        let step_seed = rng.u64(..);
        let (outcome, changed, held) = in_scope(&mut cx, &key, |cx| {
            // The end of any earlier scope may have evicted it.
            if when_full == WhenFull::Evict && cx.peek(&key, |item| item.is_none()) {
                seen.evicted += usize::from(model.take().is_some());
            }
            let (rng, mut changed) =
                (&mut Rng::with_seed(step_seed), model.clone().unwrap_or_else(|| empty[number % 3].clone()));
            let outcome = match &mut changed {
                Model::List(list) => list_step(rng, cx, &key, list),
                Model::Map(map) => map_step(rng, cx, &key, map),
                Model::Counters(counts) => counters_step(rng, cx, &key, counts),
            };
            (outcome, changed, Model::read(cx, &key))
        });
        let context = format!("seed {seed}, step {step}");
        let is_too_large = changed.weight() > store.value_limit();
        match outcome {
            Outcome::Unchanged => {}
            Outcome::Changed => {
                assert!(!is_too_large, "{context}");
                *model = Some(changed);
            }
            Outcome::Refused(Refusal::CollectionTooLarge) => {
                assert!(is_too_large, "{context}");
                seen.too_large += 1;
            }
            Outcome::Refused(_) => {
                assert_eq!(when_full, WhenFull::Refuse, "{context}");
                seen.no_room += 1;
            }
        }
        assert!(held == *model, "{context}");
        seen.large += cx.peek(&key, |item| usize::from(item.is_some_and(|item| item.block_bytes() > 0)));
        if step % 500 == 0 {
            cx.check();
        }
    }
    seen
}

#[test]
fn collections_match_their_models_with_room_to_spare() {
    let seen = run(1, (64 << 20, usize::MAX), WhenFull::Evict, None);
    assert!(seen.evicted == 0 && seen.too_large == 0 && (1000..11_900).contains(&seen.large), "{seen:?}");
}

#[test]
fn a_collection_is_evicted_whole_or_not_at_all() {
    let seen = run(2, (2 << 20, usize::MAX), WhenFull::Evict, None);
    assert!(seen.evicted > 0, "{seen:?}");
}

#[test]
fn a_refused_write_leaves_the_collection_as_it_was() {
    let seen = run(3, (2 << 20, usize::MAX), WhenFull::Refuse, None);
    assert!(seen.no_room > 0, "{seen:?}");
}

#[test]
fn a_write_is_too_large_exactly_when_its_result_would_be() {
    for number in 0..3 {
        let seen = run(4, (64 << 20, [16, 16, 6][number] << 10), WhenFull::Evict, Some(number));
        assert!(seen.too_large > 0, "collection {number}: {seen:?}");
    }
}
