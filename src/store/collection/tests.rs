//! Seeded model tests of the encodings, through every change of form.

use std::collections::{HashSet, VecDeque};

use fastrand::Rng;

use super::*;
use crate::store::edit::Local;
use crate::store::index::Locked;
use crate::store::{Key, Kind, NewItem, Options, Store};

/// One collection in a store of its own.
pub struct Fixture<'s> {
    shard: Locked<'s>,
    local: Local,
    key: Key<'static>,
}

impl<'s> Fixture<'s> {
    pub fn new(store: &'s Store) -> Self {
        let (mut local, key) = (Local::new(store.shared.clone(), Default::default()), store.key(0, b"collection"));
        let mut shard = store.index.lock(key.id.point());
        local.put_elsewhere(&mut shard, None, &key, &NewItem::new(Kind::List, &EMPTY)).unwrap();
        Self { shard, local, key }
    }

    fn entry(&mut self) -> Entry<'_> {
        let found = self.shard.find(&self.key, Default::default()).unwrap();
        Entry::of(found, self.key.id, &mut self.local)
    }

    pub fn view(&mut self) -> Item<'_> {
        self.entry().into_item()
    }

    /// Fails if the collection grows by more than `room`.
    pub fn edit<R>(&mut self, room: usize, change: impl FnOnce(&mut Entry) -> R) -> R {
        let before = self.view().stored_bytes();
        let result = change(&mut self.entry());
        assert!(self.view().stored_bytes() <= before + room);
        result
    }

    pub fn edit_blocks<R>(&mut self, room: usize, change: impl FnOnce(&mut BlocksMut) -> R) -> R {
        self.edit(room, |entry| entry.edit_blocks(change))
    }

    pub fn block_bytes(&mut self) -> usize {
        self.view().stored_bytes() - self.view().payload().len()
    }
}

/// Lengths that are mostly `usual`, and now and then on either side of a spill or block border.
pub fn random_bytes(rng: &mut Rng, usual: usize) -> Vec<u8> {
    let length = match rng.u8(..100) {
        0 => rng.usize(..10_000),
        1 => [240, 255, 396, 1024, 3054, 4092, 8184][rng.usize(..7)] + rng.usize(..2),
        _ => rng.usize(..=usual),
    };
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

fn owned(element: Element) -> (Vec<u8>, u32) {
    (element.value.contiguous().into_owned(), element.time)
}

#[test]
fn a_list_matches_a_deque_as_it_grows_and_drains() {
    // (seed, usual length of a value, peak length, the height that this must reach)
    for (seed, usual, peak, height) in [(1, 8, 100, 0), (2, 30, 3000, 1), (3, 390, 6000, 2)] {
        let mut rng = Rng::with_seed(seed);
        let store = Store::new(&Options::default());
        let mut item = Fixture::new(&store);
        let mut model: VecDeque<(Vec<u8>, u32)> = VecDeque::new();
        let mut highest = 0;
        for growing in [true, false, true, false] {
            while model.len() != if growing { peak } else { 0 } {
                let len = model.len();
                let index = [0, len, rng.usize(..=len)][rng.usize(..3)];
                if rng.u8(..20) == 0 && index < len {
                    let (mut value, time) = (random_bytes(&mut rng, usual), rng.u32(..));
                    value.resize(if rng.bool() { model[index].0.len() } else { value.len() }, 7);
                    let room = List::room_for(Some(List::new(item.view())), 1, List::weight_of(value.len()));
                    item.edit(room, |entry| ListMut::new(entry).replace(index, &value, time));
                    model[index] = (value, time);
                } else if growing && rng.u8(..50) == 0 {
                    let (count, at_head, time) = (rng.usize(1..=(peak - len).min(peak / 20)), rng.bool(), rng.u32(..));
                    let values: Vec<_> = (0..count).map(|_| random_bytes(&mut rng, usual)).collect();
                    let values: Vec<_> = values.iter().map(Vec::as_slice).collect();
                    let weight = values.iter().map(|value| List::weight_of(value.len())).sum();
                    let room = List::room_for(Some(List::new(item.view())), count, weight);
                    item.edit(room, |entry| ListMut::new(entry).push_all(at_head, &values, time));
                    for value in values {
                        model.insert(if at_head { 0 } else { model.len() }, (value.to_vec(), time));
                    }
                } else if rng.u8(..10) < if growing { 9 } else { 4 } {
                    let (value, time) = (random_bytes(&mut rng, usual), rng.u32(..));
                    let room = List::room_for(Some(List::new(item.view())), 1, List::weight_of(value.len()));
                    item.edit(room, |entry| ListMut::new(entry).insert(index, &value, time));
                    model.insert(index, (value, time));
                } else if rng.u8(..50) == 0 {
                    let (most, before) = (rng.usize(..20), model.len());
                    let removed =
                        item.edit(0, |entry| ListMut::new(entry).remove_where(index, most, |e| e.time % 3 > 0));
                    let (mut place, mut left) = (0, most);
                    model.retain(|(_, time)| {
                        place += 1;
                        let is_unwanted = place > index && left > 0 && time % 3 > 0;
                        left -= usize::from(is_unwanted);
                        !is_unwanted
                    });
                    assert_eq!(removed, before - model.len(), "seed {seed}");
                } else {
                    let longest = if !growing && rng.u8(..100) == 0 { peak / 10 } else { 3 };
                    let start = index.saturating_sub(1);
                    let end = start + rng.usize(..=longest);
                    item.edit(0, |entry| ListMut::new(entry).remove(start..end));
                    model.drain(start..end.min(len));
                }
                highest = highest.max(RootHeader::read(item.view().payload()).form);
                let list = List::new(item.view());
                assert_eq!(list.len(), model.len(), "seed {seed}");
                assert_eq!(list.get(index).map(owned).as_ref(), model.get(index), "seed {seed}");
                if let (1, Some((last, _))) = (model.len(), model.front()) {
                    // Checked here because the last removal frees every block, in use or not.
                    assert!(item.block_bytes() <= spill::room_for(1, last.len()), "seed {seed}: blocks leaked");
                }
                let list = List::new(item.view());
                if rng.usize(..peak / 4) == 0 {
                    let expected = model.iter().skip(index).cloned();
                    assert!(list.range(index..usize::MAX).map(owned).eq(expected), "seed {seed}");
                    assert_eq!(list.weight(), list.iter().map(Element::weight).sum::<usize>());
                }
            }
            let held: Vec<_> = List::new(item.view()).iter().map(owned).collect();
            assert!(model == held, "seed {seed}");
        }
        assert_eq!(highest, height, "seed {seed}");
        assert_eq!(item.view().payload(), EMPTY, "seed {seed}");
        assert_eq!(item.view().extent(), None, "seed {seed}");
    }
}

#[test]
fn a_list_stays_dense_and_is_packed_again_when_small() {
    for at_head in [true, false] {
        let store = Store::new(&Options::default());
        let mut item = Fixture::new(&store);
        let room = List::room_for(None, 100_000, 100_000 * List::weight_of(16));
        item.edit(room, |entry| {
            let mut list = ListMut::new(entry);
            for time in 0..100_000 {
                list.insert(if at_head { 0 } else { time as usize }, &[7; 16], time);
            }
        });
        let overhead = |item: &mut Fixture| item.block_bytes() as f64 / List::new(item.view()).weight() as f64;
        assert!(overhead(&mut item) < 1.1, "grown: {}", overhead(&mut item));
        item.edit(0, |entry| ListMut::new(entry).remove_where(0, usize::MAX, |e| e.time % 50 > 0));
        assert!(overhead(&mut item) < 2.5, "thinned: {}", overhead(&mut item));
        item.edit(0, |entry| ListMut::new(entry).remove(10..1990));
        assert_eq!((List::new(item.view()).len(), item.block_bytes()), (20, 0));
    }
}

#[test]
fn the_room_for_a_long_push_is_enough_and_at_most_about_twice_its_weight() {
    for lengths in [[0, 0], [10, 10], [333, 396], [396, 396], [397, 397], [1, 397], [4093, 4093]] {
        for at_head in [true, false] {
            let store = Store::new(&Options::default());
            let mut item = Fixture::new(&store);
            let lengths = lengths.repeat(1000);
            let weight = lengths.iter().copied().map(List::weight_of).sum();
            let room = List::room_for(None, lengths.len(), weight);
            assert!(room < 2 * weight + (16 << 10), "{:?}", &lengths[..2]);
            item.edit(room, |entry| {
                let mut list = ListMut::new(entry);
                for (len, &length) in lengths.iter().enumerate() {
                    list.insert(if at_head { 0 } else { len }, &[7; 4093][..length], 0);
                }
            });
        }
    }
}

fn set(item: &mut Fixture, field: &[u8], value: &[u8]) -> bool {
    let weight = Map::weight_of(field.len(), value.len());
    let room = Map::room_for(Some(Map::new(item.view())), 1, weight);
    item.edit(room, |entry| MapMut::new(entry).set(field, value))
}

#[test]
fn a_map_matches_an_ordered_model_as_it_grows_and_drains() {
    for (seed, peak, rounds) in [(1, 10, 200), (2, 100, 20), (3, 2500, 1)] {
        let mut rng = Rng::with_seed(seed);
        let store = Store::new(&Options::default());
        let mut item = Fixture::new(&store);
        let mut model: Vec<(Vec<u8>, Vec<u8>)> = Vec::new();
        for growing in [true, false].repeat(rounds) {
            while model.len() != if growing { peak } else { 0 } {
                let field = match model.get(rng.usize(..=model.len() * if growing { 3 } else { 1 })) {
                    Some((field, _)) => field.clone(),
                    None => random_bytes(&mut rng, 12),
                };
                let place = model.iter().position(|(name, _)| *name == field);
                if rng.u8(..10) < if growing { 8 } else { 3 } {
                    let value = random_bytes(&mut rng, 20);
                    assert_eq!(set(&mut item, &field, &value), place.is_none(), "seed {seed}");
                    assert!(Map::new(item.view()).get(&field).unwrap().equals(&value));
                    match place {
                        Some(place) => model[place].1 = value,
                        None => model.push((field, value)),
                    }
                } else {
                    let removed = item.edit(0, |entry| MapMut::new(entry).remove(&field));
                    assert_eq!(removed, place.map(|place| model.remove(place)).is_some());
                    assert!(Map::new(item.view()).get(&field).is_none(), "seed {seed}");
                }
                let map = Map::new(item.view());
                assert_eq!(map.len(), model.len(), "seed {seed}");
                if rng.usize(..peak / 10) == 0 {
                    let bytes = |stored: Stored| stored.contiguous().into_owned();
                    let held: Vec<_> = map.iter().map(|e| (bytes(e.field), bytes(e.value))).collect();
                    assert!(held == model, "seed {seed}");
                    let weights = model.iter().map(|(f, v)| Map::weight_of(f.len(), v.len()));
                    assert_eq!(map.weight(), weights.sum::<usize>(), "seed {seed}");
                }
            }
        }
        assert_eq!(item.view().payload(), EMPTY, "seed {seed}");
        assert_eq!(item.block_bytes(), 0, "seed {seed}: blocks leaked");
    }
}

#[test]
fn a_map_that_is_filled_at_once_keeps_its_order_and_can_be_drained() {
    for (usual, count) in [(4, 1), (8, 64), (8, 65), (60, 60), (20, 5000), (2000, 200)] {
        let (mut rng, store) = (Rng::with_seed(count as u64), Store::new(&Options::default()));
        let mut field = |number: usize| [&number.to_le_bytes()[..2], &random_bytes(&mut rng, usual)].concat();
        let model: Vec<_> = (0..count).map(|number| (field(number), field(number))).collect();
        let weight: usize = model.iter().map(|(field, value)| Map::weight_of(field.len(), value.len())).sum();
        let mut item = Fixture::new(&store);
        item.edit(Map::room_for(None, count, weight), |entry| {
            MapMut::new(entry).fill(model.iter().map(|(field, value)| (Member::new(field), &value[..])));
        });
        let (map, bytes) = (Map::new(item.view()), |stored: Stored| stored.contiguous().into_owned());
        assert_eq!((map.len(), map.weight()), (count, weight));
        assert!(map.iter().map(|pair| (bytes(pair.field), bytes(pair.value))).eq(model.iter().cloned()), "{count}");
        assert!(model.iter().all(|(field, _)| item.edit(0, |entry| MapMut::new(entry).remove(field))), "{count}");
        assert_eq!((item.view().extent(), item.view().payload()), (None, &EMPTY[..]));
    }
}

#[test]
fn a_map_gives_memory_back_before_it_is_empty() {
    let store = Store::new(&Options::default());
    let mut item = Fixture::new(&store);
    let fields = || (0..20_000u32).map(u32::to_le_bytes);
    for field in fields() {
        set(&mut item, &field, &[1; 5000][..usize::from(field[0] == 0) * 5000]);
    }
    for field in fields().skip(2) {
        item.edit(0, |entry| MapMut::new(entry).remove(&field));
    }
    set(&mut item, &[0; 4], b"short");
    assert!(item.block_bytes() < 2 * BLOCK_BYTES, "{}", item.block_bytes());
}

#[test]
fn a_scan_sees_every_field_that_stays_while_the_map_grows_or_shrinks() {
    // Long values make a step end within a bucket.
    let cases = [
        (3000, 0i32, 0),
        (300, 2, 0),
        (9000, -20, 0),
        (300, 40, 0),
        (9000, -90, 0),
        (300, 0, 9000),
        (300, 4, 9000),
        (900, -8, 9000),
    ];
    for (start, change, length) in cases {
        let value = &vec![7; length];
        let store = Store::new(&Options::default());
        let mut item = Fixture::new(&store);
        for number in 0..start {
            set(&mut item, &i32::to_le_bytes(number), value);
        }
        let (mut cursor, mut len, mut visits, mut seen) = (0, start, 0, HashSet::new());
        loop {
            cursor = Map::new(item.view()).scan(cursor, |pair| {
                visits += 1;
                seen.insert(word(&pair.field.contiguous(), 0));
            });
            if cursor == 0 {
                break;
            }
            let next = (len + change).clamp(200, 9000);
            for number in len..next {
                set(&mut item, &number.to_le_bytes(), value);
            }
            for number in next..len {
                item.edit(0, |entry| MapMut::new(entry).remove(&number.to_le_bytes()));
            }
            len = next;
        }
        assert!((0..start.min(len) as u32).all(|n| seen.contains(&n)), "change {change}");
        assert!(change != 0 || visits == start, "a quiet scan repeats nothing");
    }
}
