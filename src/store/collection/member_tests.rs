//! Seeded model tests of sets and sorted sets, through every change of form.

use std::collections::{BTreeSet, HashMap, HashSet};

use fastrand::Rng;

use super::tests::{Fixture, random_bytes};
use super::*;
use crate::store::{Options, Store};

fn owned(member: Stored) -> Vec<u8> {
    member.contiguous().into_owned()
}

fn insert(item: &mut Fixture, name: &[u8]) -> bool {
    let room = Set::room_for(Some(Set::new(item.view())), 1, Set::weight_of(name.len()));
    item.edit(room, |entry| SetMut::new(entry).insert(Member::new(name)))
}

fn score(item: &mut Fixture, name: &[u8], score: f64) {
    let (set, member) = (SortedSet::new(item.view()), Member::new(name));
    let found = set.find(member);
    let room = SortedSet::room_for(Some(set), 1, SortedSet::weight_of(if found.is_some() { 0 } else { name.len() }));
    item.edit(room, |entry| SortedSetMut::new(entry).set(member, found, score));
}

/// How many members come before a boundary, asked with it as the start of a range and as the end.
fn rank_at(set: SortedSet, boundary: Boundary) -> usize {
    let rank = set.ranks_between(boundary, Boundary::END).start;
    assert_eq!(
        (set.ranks_between(Boundary::START, boundary), set.ranks_between(boundary, boundary)),
        (0..rank, rank..rank)
    );
    assert_eq!(
        (set.ranks_between(boundary, Boundary::START), set.ranks_between(boundary, Boundary::END).end),
        (rank..rank, set.len())
    );
    rank
}

#[test]
fn a_set_matches_a_model_as_it_grows_and_drains() {
    // (seed, usual length of a member, peak size, rounds)
    for (seed, usual, peak, rounds) in [(1, 6, 10, 200), (2, 20, 150, 20), (3, 250, 600, 2), (4, 20, 20_000, 1)] {
        let (mut rng, store) = (Rng::with_seed(seed), Store::new(&Options::default()));
        let (mut item, mut names, mut model) = (Fixture::new(&store), Vec::<Vec<u8>>::new(), BTreeSet::new());
        for growing in [true, false].repeat(rounds) {
            while model.len() != if growing { peak } else { 0 } {
                let name = match rng.choice(&names).filter(|_| rng.u8(..10) < if growing { 2 } else { 8 }) {
                    Some(name) => name.clone(),
                    None => random_bytes(&mut rng, usual),
                };
                if rng.u8(..10) < if growing { 8 } else { 1 } {
                    assert_eq!(insert(&mut item, &name), model.insert(name.clone()), "seed {seed}");
                    names.push(name.clone());
                } else if rng.bool() && !model.is_empty() {
                    let show = |member: Stored| if model.remove(&owned(member)) { Ok(()) } else { Err(seed) };
                    item.edit(0, |entry| SetMut::new(entry).pop(&mut rng, show)).unwrap();
                } else {
                    let removed = item.edit(0, |entry| SetMut::new(entry).remove(Member::new(&name)));
                    assert_eq!(removed, model.remove(&name), "seed {seed}");
                }
                let set = Set::new(item.view());
                assert_eq!((set.len(), set.contains(Member::new(&name))), (model.len(), model.contains(&name)));
                if rng.usize(..peak / 4) == 0 {
                    let mut held: Vec<_> = set.iter().map(owned).collect();
                    held.sort();
                    assert!(held.iter().eq(&model), "seed {seed}");
                    assert_eq!(set.weight(), model.iter().map(|name| Set::weight_of(name.len())).sum::<usize>());
                }
                if let (1, Some(last)) = (model.len(), model.first()) {
                    // Checked here because the last removal frees every block, in use or not.
                    let most = spill::room_for(1, last.len()) + BLOCK_BYTES + 64;
                    assert!(item.block_bytes() <= most, "seed {seed}: blocks leaked");
                }
            }
            names.retain(|name| model.contains(name));
        }
        assert_eq!((item.block_bytes(), item.view().payload()), (0, &EMPTY[..]), "seed {seed}");
    }
}

/// Members in order. A sorted vector is slow and plainly right.
#[derive(Default)]
struct Ranking(Vec<(f64, std::rc::Rc<[u8]>)>, HashMap<Vec<u8>, f64>);

impl Ranking {
    fn rank_at(&self, score: f64, name: &[u8]) -> usize {
        self.0.partition_point(|(own, own_name)| (*own, &own_name[..]) < (score, name))
    }

    fn remove(&mut self, name: &[u8]) -> bool {
        self.1.remove(name).map(|score| self.0.remove(self.rank_at(score, name))).is_some()
    }

    fn set(&mut self, name: &[u8], score: f64) {
        self.remove(name);
        self.0.insert(self.rank_at(score, name), (score, name.into()));
        self.1.insert(name.into(), score);
    }
}

#[test]
fn a_sorted_set_matches_a_model_as_it_grows_and_drains() {
    let spread: fn(&mut Rng, usize) -> f64 = |rng, _| match rng.u8(..20) {
        0 => [f64::INFINITY, f64::NEG_INFINITY, 0.0][rng.usize(..3)],
        1..8 => rng.f64() * 1e4,
        _ => (rng.i64(..) >> rng.u32(..64)) as f64,
    };
    // (seed, usual length of a member, peak size, rounds, a score at some step, the form that this must reach)
    let cases = [
        (1, 6, 10, 200, spread, 0..=1),
        (2, 20, 200, 20, spread, 2..=2),
        (3, 250, 2000, 2, |rng, _| rng.i8(-2..3).into(), 3..=3),
        (4, 12, 8000, 1, |_, _| 0.0, 3..=3),
        (5, 12, 8000, 1, |_, step| step as f64, 3..=3),
        (6, 12, 8000, 1, |_, step| -((step / 100) as f64), 3..=3),
        (7, 230, 40_000, 1, spread, 4..=4),
    ];
    for (seed, usual, peak, rounds, draw_score, form) in cases {
        let (mut rng, store) = (Rng::with_seed(seed), Store::new(&Options::default()));
        let (mut item, mut model, mut step, mut highest) = (Fixture::new(&store), Ranking::default(), 0, 0);
        for growing in [true, false].repeat(rounds) {
            while model.0.len() != if growing { peak } else { 0 } {
                let len = model.0.len();
                let rank = [0, len.saturating_sub(1), rng.usize(..=len), rng.usize(..=len)][rng.usize(..4)];
                let known = model.0.get(rank).map(|(_, name)| name.to_vec());
                let name = known.filter(|_| rng.u8(..10) < if growing { 3 } else { 9 });
                let name = name.unwrap_or_else(|| random_bytes(&mut rng, usual));
                step += 1;
                if rng.u8(..10) < if growing { 9 } else { 3 } {
                    let nudged = model.1.get(&name).filter(|_| rng.bool()).map(|old| old + f64::from(rng.i8(-1..2)));
                    let new = nudged.unwrap_or_else(|| draw_score(&mut rng, step));
                    score(&mut item, &name, new);
                    model.set(&name, new);
                } else if rng.u8(..30) == 0 {
                    let most = if growing { 10 } else { 10 + peak / 100 };
                    let ranks = rank..len.min(rank + rng.usize(..most));
                    item.edit(0, |entry| SortedSetMut::new(entry).remove_range(ranks.clone()));
                    model.0.drain(ranks).for_each(|(_, name)| _ = model.1.remove(&name[..]));
                } else {
                    let removed = item.edit(0, |entry| SortedSetMut::new(entry).remove(Member::new(&name)));
                    assert_eq!(removed, model.remove(&name), "seed {seed}");
                }
                highest = highest.max(RootHeader::read(item.view().payload()).form);
                let (set, len) = (SortedSet::new(item.view()), model.0.len());
                let expected = model.1.get(&name).map(|&score| (score, model.rank_at(score, &name)));
                let found = set.find(Member::new(&name)).map(|found| (found.score, set.rank_of(found)));
                assert_eq!((set.len(), found), (len, expected), "seed {seed}");

                let (bound, is_after) = (model.0.get(rank).map_or(0.5, |it| it.0), rng.bool());
                let before = model.0.partition_point(|it| it.0 < bound || is_after && it.0 == bound);
                assert_eq!(
                    rank_at(set, Boundary { score: Some(bound), member: None, is_after }),
                    before,
                    "seed {seed}"
                );
                if model.0.first().map(|it| it.0) == model.0.last().map(|it| it.0) {
                    let before = model.0.partition_point(|it| it.1[..] < name[..] || is_after && it.1[..] == name[..]);
                    assert_eq!(
                        rank_at(set, Boundary { score: None, member: Some(&name), is_after }),
                        before,
                        "seed {seed}"
                    );
                }

                let top = model.0.get(rank + rng.usize(..6)).map_or(bound, |it| it.0);
                let [low, high] = [bound, top].map(|score| Boundary { score: Some(score), member: None, is_after });
                let end = model.0.partition_point(|it| it.0 < top || is_after && it.0 == top);
                assert_eq!(set.ranks_between(low, high), before..end.max(before), "seed {seed}");

                let is_whole = rng.usize(..peak / 4) == 0;
                let ranks = if is_whole { 0..len } else { rank.min(len)..len.min(rank + rng.usize(..4)) };
                let (plain, expected) =
                    (|it: Scored| (it.score, owned(it.member).into()), model.0[ranks.clone()].iter());
                assert!(set.range(ranks.clone()).map(plain).eq(expected.clone().cloned()), "seed {seed}");
                assert!(set.range_backwards(ranks).map(plain).eq(expected.rev().cloned()), "seed {seed}");
                if is_whole {
                    assert_eq!(
                        set.weight(),
                        model.1.keys().map(|name| SortedSet::weight_of(name.len())).sum::<usize>()
                    );
                    assert!(model.1.keys().all(|name| set.find(Member::new(name)).is_some()), "seed {seed}");
                }
                if let [(_, last)] = &model.0[..] {
                    let most = spill::room_for(1, last.len()) + BLOCK_BYTES + 64;
                    assert!(item.block_bytes() <= most, "seed {seed}: blocks leaked");
                }
            }
        }
        assert!(form.contains(&highest), "seed {seed}: form {highest}");
        assert_eq!((item.block_bytes(), item.view().payload()), (0, &EMPTY[..]), "seed {seed}");
    }
}

fn name_of(number: usize) -> Vec<u8> {
    format!("member:{number:013}").into_bytes()
}

#[test]
fn members_of_20_bytes_take_little_more() {
    // (sorted, members, the most bytes for each). Slots round these up by about a twentieth.
    for (is_sorted, len, most) in [(false, 128, 22.2), (false, 100_000, 24.0), (true, 128, 24.2), (true, 100_000, 44.0)]
    {
        let (mut rng, store) = (Rng::with_seed(1), Store::new(&Options::default()));
        let mut item = Fixture::new(&store);
        for number in 0..len {
            match is_sorted {
                true => score(&mut item, &name_of(number), if len > 128 { rng.f64() } else { number as f64 }),
                false => assert!(insert(&mut item, &name_of(number))),
            }
        }
        let each =
            (item.view().memory_bytes() - item.view().slot().len() + item.view().payload().len()) as f64 / len as f64;
        assert!(each < most, "{each} bytes for each of {len}, sorted: {is_sorted}");
    }
}

#[test]
fn the_room_for_many_members_at_once_is_enough() {
    for (length, count) in [(2, 100), (2, 20_000), (20, 129), (20, 20_000), (240, 2000), (241, 2000), (4093, 200)] {
        let names: Vec<_> = (0..count).map(|n: u16| [&n.to_le_bytes()[..], &vec![0; length - 2]].concat()).collect();
        let (count, mut rng) = (names.len(), Rng::with_seed(1));
        for is_sorted in [false, true] {
            let store = Store::new(&Options::default());
            let mut item = Fixture::new(&store);
            let room = match is_sorted {
                true => SortedSet::room_for(None, count, count * SortedSet::weight_of(length)),
                false => Set::room_for(None, count, count * Set::weight_of(length)),
            };
            item.edit(room, |entry| {
                names.iter().map(|name| Member::new(name)).for_each(|member| match is_sorted {
                    true => SortedSetMut::new(entry).set(member, None, rng.f64()),
                    false => SetMut::new(entry).add(member),
                });
            });
            assert!(item.view().memory_bytes() < room, "{count} of {length}, sorted: {is_sorted}");
        }
    }
}

#[test]
fn a_collection_that_is_filled_at_once_can_be_searched_and_drained() {
    for (usual, count) in [(20, 100), (200, 100), (20, 129), (20, 20_000), (300, 3000)] {
        let (mut rng, store) = (Rng::with_seed(1), Store::new(&Options::default()));
        let mut names = BTreeSet::new();
        while names.len() < count {
            names.insert(random_bytes(&mut rng, usual));
        }
        let scored = || names.iter().enumerate().map(|(rank, name)| (Member::new(name), (rank / 70) as f64));
        let (mut item, bytes) = (Fixture::new(&store), names.iter().map(Vec::len).sum::<usize>());
        let weight = bytes + count * Set::weight_of(0);
        item.edit(Set::room_for(None, count, weight), |entry| {
            let mut set = SetMut::new(entry);
            set.fill(scored().map(|(member, _)| member));
            assert_eq!((set.view().len(), set.view().weight(), set.view().iter().count()), (count, weight, count));
            assert!(scored().map(|(member, _)| member).all(set.view().prober()));
            assert!(scored().all(|(member, _)| set.remove(member)));
        });
        let weight = bytes + count * SortedSet::weight_of(0);
        item.edit(SortedSet::room_for(None, count, weight), |entry| {
            let mut set = SortedSetMut::new(entry);
            set.fill(scored());
            assert_eq!((set.view().len(), set.view().weight()), (count, weight));
            for (rank, (member, score)) in scored().enumerate() {
                let (view, boundary) =
                    (set.view(), Boundary { score: Some(score), member: Some(member.bytes()), is_after: false });
                assert_eq!(
                    (view.find(member).map(|found| view.rank_of(found)), rank_at(view, boundary)),
                    (Some(rank), rank)
                );
            }
            assert!(scored().all(|(member, _)| set.remove(member)));
        });
        assert_eq!(item.view().payload(), EMPTY);
    }
}

#[test]
fn a_sorted_set_that_loses_much_of_itself_at_once_keeps_the_rest() {
    for (seed, usual, count) in [(1, 20, 129), (2, 20, 400), (3, 12, 9000), (4, 250, 3000)] {
        let (mut rng, store) = (Rng::with_seed(seed), Store::new(&Options::default()));
        let (mut item, mut model) = (Fixture::new(&store), Ranking::default());
        for _ in 0..4 {
            while model.0.len() < count {
                let (name, new) = (random_bytes(&mut rng, usual), f64::from(rng.u8(..)));
                score(&mut item, &name, new);
                model.set(&name, new);
            }
            let lost = rng.usize(count / 6..count);
            let start = [0, count - lost, rng.usize(..=count - lost)][rng.usize(..3)];
            item.edit(0, |entry| SortedSetMut::new(entry).remove_range(start..start + lost));
            let gone: Vec<_> = model.0.drain(start..start + lost).map(|(_, name)| name).collect();
            let set = SortedSet::new(item.view());
            assert!(
                gone.iter().all(|name| model.1.remove(&name[..]).is_some() && set.find(Member::new(name)).is_none())
            );
            for (rank, (score, name)) in model.0.iter().enumerate() {
                let found = set.find(Member::new(name)).map(|found| (found.score, set.rank_of(found)));
                assert_eq!(found, Some((*score, rank)), "seed {seed}");
            }
            for searches in [1, count] {
                let score_of = set.prober(searches);
                assert!(gone.iter().all(|name| score_of(Member::new(name)).is_none()), "seed {seed}");
                assert!(model.0.iter().all(|(score, name)| score_of(Member::new(name)) == Some(*score)), "seed {seed}");
            }
            let (mut cursor, mut scanned) = (None, 0);
            while cursor != Some(0) {
                cursor = Some(set.scan(cursor.unwrap_or(0), |_| scanned += 1));
            }
            let weight: usize = model.1.keys().map(|name| SortedSet::weight_of(name.len())).sum();
            assert_eq!((set.len(), scanned, set.weight()), (count - lost, count - lost, weight), "seed {seed}");
        }
    }
}

#[test]
fn one_repeat_among_many_members_is_noticed() {
    for count in [1, 10, 16, 1000] {
        let mut names: Vec<_> = (0..count).map(name_of).collect();
        for expected in [true, false] {
            let members: Vec<_> = names.iter().map(|name| Member::new(name)).collect();
            assert_eq!(are_distinct(&members), expected, "{count}");
            names.push(name_of(count / 2));
        }
    }
}

#[test]
fn a_scan_sees_every_member_that_stays_whatever_else_changes() {
    for (is_sorted, (start, change)) in
        [false, true].into_iter().flat_map(|it| [(3000, 0), (300, 40), (9000, -90)].map(|case| (it, case)))
    {
        let (mut rng, store) = (Rng::with_seed(1), Store::new(&Options::default()));
        let mut item = Fixture::new(&store);
        let mut put = |item: &mut Fixture, number| match is_sorted {
            true => score(item, &name_of(number), rng.f64()),
            false => _ = insert(item, &name_of(number)),
        };
        (0..start).for_each(|number| put(&mut item, number));
        let (mut cursor, mut len, mut visits, mut seen) = (0, start, 0, HashSet::new());
        loop {
            let mut visit = |member: Stored| (visits, _) = (visits + 1, seen.insert(owned(member)));
            cursor = match is_sorted {
                true => SortedSet::new(item.view()).scan(cursor, |scored| visit(scored.member)),
                false => Set::new(item.view()).scan(cursor, visit),
            };
            if cursor == 0 {
                break;
            }
            let next = len.saturating_add_signed(change).clamp(200, 9000);
            // The first few are given other scores.
            (len..next).chain(0..50).for_each(|number| put(&mut item, number));
            for name in (next..len).map(name_of) {
                assert!(item.edit(0, |entry| match is_sorted {
                    true => SortedSetMut::new(entry).remove(Member::new(&name)),
                    false => SetMut::new(entry).remove(Member::new(&name)),
                }));
            }
            len = next;
        }
        assert!((0..start.min(len)).all(|number| seen.contains(&name_of(number))), "change {change}");
        assert!(change != 0 || visits == start, "a scan of the same members repeats nothing");
    }
}

#[test]
fn every_member_and_field_is_about_as_likely_to_be_picked() {
    const PICKS_EACH: usize = 400;
    for (is_map, len) in [(false, 100), (false, 129), (false, 1100), (true, 50), (true, 1100)] {
        let (mut rng, store) = (Rng::with_seed(1), Store::new(&Options::default()));
        let (mut item, mut picks) = (Fixture::new(&store), HashMap::<_, usize>::new());
        (0..len).map(name_of).for_each(|name| match is_map {
            true => assert!(item.edit(1 << 20, |entry| MapMut::new(entry).set(&name, b""))),
            false => assert!(insert(&mut item, &name)),
        });
        let view = item.view();
        for _ in 0..len * PICKS_EACH {
            let picked = if is_map { Map::new(view).pick(&mut rng).field } else { Set::new(view).pick(&mut rng) };
            *picks.entry(picked.identity()).or_default() += 1;
        }
        let usual = 310..490;
        assert!(picks.len() == len && picks.values().all(|count| usual.contains(count)), "{len}, a map: {is_map}");
    }
}
