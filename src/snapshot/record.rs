//! One item in a saved file. `docs/warm-restart.md` gives the layout, which must stay readable for ever.

use arrayvec::ArrayVec;

use crate::clock::{Deadline, Now};
use crate::store::collection::{
    self, List, ListMut, Map, MapMut, Member, Set, SetMut, SortedSet, SortedSetMut, Stored, counters,
};
use crate::store::{Item, Key, Kind, MAX_KEY_BYTES, NewItem, PREFETCH_KEYS, Popularity, Store, Worker};

/// The low two bits of a kind's number are in a record's first byte, and the others at the top of its second.
const KINDS: [Kind; 6] = [Kind::String, Kind::List, Kind::Map, Kind::Counters, Kind::Set, Kind::SortedSet];
const HAS_DEADLINE: u8 = 1 << 2;
const HAS_FLAGS: u8 = 1 << 3;
const HAS_CAS: u8 = 1 << 4;
const STALE: u8 = 1 << 5;
const REFRESH_WON: u8 = 1 << 6;
const FETCHED: u8 = 1 << 7;

/// How many grades of use [`ItemRecord::use_grade`] tells apart.
pub const USE_GRADES: u8 = 5;

pub fn put_len(out: &mut Vec<u8>, len: usize) {
    out.extend_from_slice(&u32::try_from(len).expect("the value limit is far lower").to_le_bytes());
}

fn put_stored(out: &mut Vec<u8>, bytes: Stored) {
    put_len(out, bytes.len());
    bytes.append_to(out);
}

pub fn encode(item: Item, now: Now, out: &mut Vec<u8>) {
    let (popularity, key) = (item.popularity(now), item.key());
    let (expires, flags, cas) = (now.unix_ms_of(item.deadline()), item.flags(), item.cas());
    let marks = [
        (expires.is_some(), HAS_DEADLINE),
        (flags != 0, HAS_FLAGS),
        (cas.is_some(), HAS_CAS),
        (item.is_stale(), STALE),
        (item.refresh_won(), REFRESH_WON),
        (popularity.fetched, FETCHED),
    ];
    let kind = KINDS.iter().position(|&kind| kind == item.kind()).expect("every kind is listed") as u8;
    let marks = marks.iter().fold(kind & 3, |byte, &(is_set, bit)| byte | (u8::from(is_set) * bit));
    out.extend_from_slice(&[marks, item.db() | popularity.hits << 4 | kind >> 2 << 6]);
    out.extend_from_slice(&popularity.idle_secs.to_le_bytes());
    if let Some(unix_ms) = expires {
        out.extend_from_slice(&unix_ms.to_le_bytes());
    }
    if flags != 0 {
        out.extend_from_slice(&flags.to_le_bytes());
    }
    if let Some(cas) = cas {
        out.extend_from_slice(&cas.to_le_bytes());
    }
    put_len(out, key.len());
    out.extend_from_slice(&key);
    let length_at = out.len();
    put_len(out, 0);
    match item.kind() {
        Kind::String => item.value().append_to(out),
        Kind::List => List::new(item).iter().for_each(|element| {
            out.extend_from_slice(&element.time.to_le_bytes());
            put_stored(out, element.value);
        }),
        Kind::Map | Kind::Counters => Map::new(item).iter().for_each(|pair| {
            put_stored(out, pair.field);
            put_stored(out, pair.value);
        }),
        Kind::Set => Set::new(item).iter().for_each(|member| put_stored(out, member)),
        Kind::SortedSet => SortedSet::new(item).iter().for_each(|scored| {
            out.extend_from_slice(&scored.score.to_le_bytes());
            put_stored(out, scored.member);
        }),
    }
    let len = u32::try_from(out.len() - length_at - 4).expect("the value limit is far lower");
    out[length_at..][..4].copy_from_slice(&len.to_le_bytes());
}

/// Takes little-endian numbers and counted bytes off the front of a slice.
pub struct RecordReader<'a>(pub &'a [u8]);

impl<'a> RecordReader<'a> {
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    #[inline]
    pub fn counted(&mut self) -> Option<&'a [u8]> {
        let len = u32::from_le_bytes(self.array()?);
        self.0.split_off(..len as usize)
    }

    /// The next few records that `is_wanted` picks, and their keys for one prefetch. `None` if a record is damaged.
    #[inline]
    pub fn batch(
        &mut self,
        store: &Store,
        is_wanted: impl Fn(&ItemRecord) -> bool,
    ) -> Option<(ArrayVec<Key<'a>, PREFETCH_KEYS>, ArrayVec<ItemRecord<'a>, PREFETCH_KEYS>)> {
        let (mut keys, mut records) = (ArrayVec::new(), ArrayVec::new());
        while !self.0.is_empty() && !keys.is_full() {
            let record = ItemRecord::decode(self)?;
            if is_wanted(&record) {
                keys.push(store.key(record.db, record.key));
                records.push(record);
            }
        }
        Some((keys, records))
    }

    /// Zeros, if the field is absent.
    #[inline]
    fn optional<const N: usize>(&mut self, is_present: bool) -> Option<[u8; N]> {
        if is_present { self.array() } else { Some([0; N]) }
    }

    fn element(&mut self) -> Option<(u32, &'a [u8])> {
        Some((u32::from_le_bytes(self.array()?), self.counted()?))
    }

    pub fn scored(&mut self) -> Option<(f64, &'a [u8])> {
        Some((self.array().map(f64::from_le_bytes).filter(|score| !score.is_nan())?, self.counted()?))
    }

    fn pair(&mut self) -> Option<(&'a [u8], &'a [u8])> {
        Some((self.counted()?, self.counted()?))
    }
}

#[derive(Clone, Copy)]
pub struct ItemRecord<'a> {
    pub key: &'a [u8],
    /// A string's bytes, or a collection's elements.
    pub body: &'a [u8],
    /// What the value limit applies to.
    pub weight: usize,
    expires_unix_ms: i64,
    cas: u64,
    flags: u32,
    popularity: Popularity,
    kind: Kind,
    marks: u8,
    pub db: u8,
}

impl<'a> ItemRecord<'a> {
    /// `None` if the bytes are no record, or hold anything that the server could not have stored.
    #[inline]
    pub fn decode(reader: &mut RecordReader<'a>) -> Option<Self> {
        let [marks, place] = reader.array()?;
        let idle_secs = u32::from_le_bytes(reader.array()?);
        let expires_unix_ms = i64::from_le_bytes(reader.optional(marks & HAS_DEADLINE != 0)?);
        let flags = u32::from_le_bytes(reader.optional(marks & HAS_FLAGS != 0)?);
        let cas = u64::from_le_bytes(reader.optional(marks & HAS_CAS != 0)?);
        let (key, body) = (reader.counted().filter(|key| key.len() <= MAX_KEY_BYTES)?, reader.counted()?);
        let popularity = Popularity { hits: place >> 4 & 3, fetched: marks & FETCHED != 0, idle_secs };
        let kind = *KINDS.get(usize::from(marks & 3 | place >> 6 << 2))?;
        if body.is_empty() && matches!(kind, Kind::Set | Kind::SortedSet) {
            return None;
        }
        let db = place & 15;
        let record = Self { key, body, weight: 0, expires_unix_ms, cas, flags, popularity, kind, marks, db };
        Some(Self { weight: record.weigh()?, ..record })
    }

    #[inline]
    fn weigh(&self) -> Option<usize> {
        let (mut reader, mut weight) = (RecordReader(self.body), 0);
        while !reader.0.is_empty() {
            weight += match self.kind {
                Kind::String => return Some(self.body.len()),
                Kind::List => List::weight_of(reader.element()?.1.len()),
                Kind::Set => Set::weight_of(reader.counted()?.len()),
                Kind::SortedSet => SortedSet::weight_of(reader.scored()?.1.len()),
                kind => {
                    let is_valid = |&(field, value): &_| kind == Kind::Map || counters::is_member(field, value);
                    let (field, value) = reader.pair().filter(is_valid)?;
                    Map::weight_of(field.len(), value.len())
                }
            };
        }
        Some(weight)
    }

    /// How much the item was in use, from 0 to below [`USE_GRADES`].
    pub fn use_grade(&self) -> u8 {
        if self.popularity.hits > 0 { self.popularity.hits + 1 } else { self.popularity.fetched.into() }
    }

    #[inline]
    pub fn deadline(&self, now: Now) -> Deadline {
        if self.marks & HAS_DEADLINE == 0 { Deadline::NEVER } else { now.at_unix_ms(self.expires_unix_ms) }
    }

    /// Stores the item in a scope that admits it. `down_secs` have passed since it was saved.
    #[inline]
    pub fn restore(&self, worker: &mut Worker, key: &Key, now: Now, down_secs: u32) {
        let kind = self.kind;
        let value = if kind == Kind::String { self.body } else { &collection::EMPTY };
        let (flags, wants_cas) = (self.flags, self.marks & HAS_CAS != 0);
        let new = NewItem { flags, deadline: self.deadline(now), wants_cas, ..NewItem::new(kind, value) };
        let mut entry = worker.put(key, new).expect("the room is reserved");
        let mut reader = RecordReader(self.body);
        match kind {
            Kind::String => {}
            Kind::List => {
                let mut list = ListMut::new(&mut entry);
                let elements = std::iter::from_fn(|| reader.element()).enumerate();
                elements.for_each(|(index, (time, value))| list.insert(index, value, time));
            }
            Kind::Map | Kind::Counters => {
                let mut map = MapMut::new(&mut entry);
                while let Some((field, value)) = reader.pair() {
                    map.set(field, value);
                }
            }
            Kind::Set => {
                let mut set = SetMut::new(&mut entry);
                std::iter::from_fn(|| reader.counted()).for_each(|name| _ = set.insert(Member::new(name)));
            }
            Kind::SortedSet => {
                let mut set = SortedSetMut::new(&mut entry);
                while let Some((score, member)) = reader.scored().map(|(score, name)| (score, Member::new(name))) {
                    set.set(member, set.view().find(member), score);
                }
            }
        }
        if self.marks & (HAS_CAS | STALE | REFRESH_WON) != 0 {
            entry.set_cas(self.cas);
            entry.set_stale(self.marks & STALE != 0);
            entry.set_refresh_won(self.marks & REFRESH_WON != 0);
        }
        entry.set_popularity(Popularity {
            idle_secs: self.popularity.idle_secs.saturating_add(down_secs),
            ..self.popularity
        });
    }
}
