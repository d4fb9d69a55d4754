//! Reads one value, in any of its encodings, into one plain form.

use std::io::BufRead;

use smallvec::SmallVec;

use super::encoding::*;
use super::input::Input;
use super::packed::{self, Layout};
use super::{ReadError, Unfit, Vendor, skip};
use crate::score;
use crate::store::Kind;
use crate::store::collection::{List, Map, Member, Set, SortedSet, are_distinct};
use crate::sys::append::Append;

/// A packed collection's size is under twice its weight, and this much for its frame.
const FRAME_BYTES: usize = 64;
const FIELD_EXPIRY: Unfit = Unfit::Type("a hash with field expiry");

/// A string or a collection. Its members or fields all differ, and no score is NaN. Its buffers serve the next too.
pub struct RdbValue {
    kind: Kind,
    /// The elements, end to end. A map's are its fields and values in turn.
    bytes: Vec<u8>,
    /// Where each ends. The limit is at most 1 GiB.
    ends: Vec<u32>,
    scores: Vec<f64>,
    weight: usize,
    limit: usize,
    /// Once this is set, nothing more is kept.
    unfit: Option<Unfit>,
    scratch: Vec<u8>,
}

impl RdbValue {
    /// `limit` is the most that a value may weigh.
    pub fn new(limit: usize) -> Self {
        // A short collection then grows no buffer.
        let (bytes, ends) = (Vec::with_capacity(512), Vec::with_capacity(64));
        let (scores, scratch) = (Vec::with_capacity(32), Vec::new());
        Self { kind: Kind::String, bytes, ends, scores, weight: 0, limit, unfit: None, scratch }
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// What the value limit applies to.
    pub fn weight(&self) -> usize {
        self.weight
    }

    pub fn is_empty_collection(&self) -> bool {
        self.kind != Kind::String && self.ends.is_empty()
    }

    /// A string's bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn elements(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        let mut start = 0;
        self.ends.iter().map(move |&end| &self.bytes[std::mem::replace(&mut start, end as usize)..end as usize])
    }

    /// A sorted set's, in the order of its elements.
    pub fn scores(&self) -> &[f64] {
        &self.scores
    }

    /// Replaces the value with the next one of `input`. If that is unfit, it has been passed over.
    pub(super) fn read(
        &mut self,
        input: &mut Input<impl BufRead>,
        encoding: u8,
        vendor: Vendor,
    ) -> Result<Result<(), Unfit>, ReadError> {
        self.bytes.clear();
        self.ends.clear();
        self.scores.clear();
        (self.weight, self.unfit) = (0, None);
        let passed = |name| move |()| Err(Unfit::Type(name));
        match (encoding, vendor) {
            (STRING, _) => self.string(input),
            (LIST, _) => self.each(Kind::List, input, Self::element),
            (LIST_ZIPLIST, _) => self.packed(Kind::List, input, packed::ziplist),
            (LIST_OF_ZIPLISTS, _) => {
                self.each(Kind::List, input, |list, input| list.packed(Kind::List, input, packed::ziplist))
            }
            (LIST_OF_LISTPACKS, _) => self.each(Kind::List, input, |list, input| match input.length()? {
                1 => list.element(input),
                2 => list.packed(Kind::List, input, packed::listpack),
                _ => Err(ReadError::Damaged("a part of a list has no known form")),
            }),
            (SET, _) => self.each(Kind::Set, input, Self::element),
            (SET_INTSET, _) => self.packed(Kind::Set, input, packed::intset),
            (SET_LISTPACK, _) => self.packed(Kind::Set, input, packed::listpack),
            (SORTED_SET, _) => self.each(Kind::SortedSet, input, |set, input| {
                set.element(input)?;
                set.score(Some(f64::from_le_bytes(input.array()?)))
            }),
            (SORTED_SET_TEXT, _) => self.each(Kind::SortedSet, input, |set, input| {
                set.element(input)?;
                set.score(text_score(input)?)
            }),
            (SORTED_SET_ZIPLIST, _) => self.packed(Kind::SortedSet, input, packed::ziplist),
            (SORTED_SET_LISTPACK, _) => self.packed(Kind::SortedSet, input, packed::listpack),
            (HASH, _) => self.each(Kind::Map, input, Self::pair),
            (HASH_ZIPLIST, _) => self.packed(Kind::Map, input, packed::ziplist),
            (HASH_LISTPACK, _) => self.packed(Kind::Map, input, packed::listpack),
            // A hash keeps these encodings after its last field's expiry was removed, and is then an ordinary one.
            (VALKEY_TIMED_HASH, Vendor::Valkey) => self.each(Kind::Map, input, |map, input| {
                map.pair(input)?;
                map.note_expiry(i64::from_le_bytes(input.array()?) != -1);
                Ok(())
            }),
            (REDIS_TIMED_HASH, Vendor::Redis) => input.skip(8).and_then(|()| {
                self.each(Kind::Map, input, |map, input| {
                    map.note_expiry(input.length()? != 0);
                    map.pair(input)
                })
            }),
            (REDIS_TIMED_HASH_LISTPACK, Vendor::Redis) => input.skip(8).and_then(|()| self.timed_listpack(input)),
            (STREAM_1, _) => return skip::stream(input, 1).map(passed("a stream")),
            (STREAM_2, _) => return skip::stream(input, 2).map(passed("a stream")),
            (STREAM_3, _) => return skip::stream(input, 3).map(passed("a stream")),
            (REDIS_STREAM_4, Vendor::Redis) => return skip::stream(input, 4).map(passed("a stream")),
            (REDIS_STREAM_5, Vendor::Redis) => return skip::stream(input, 5).map(passed("a stream")),
            (REDIS_ARRAY, Vendor::Redis) => return skip::array(input).map(passed("an array")),
            (MODULE, _) => {
                input.skip_lengths(1)?;
                return skip::module_data(input).map(passed("a module's type"));
            }
            _ => Err(ReadError::Unknown(format!("its encoding, number {encoding}, is one that ostia does not know"))),
        }?;
        self.unfit.map_or_else(|| self.check().map(Ok), |unfit| Ok(Err(unfit)))
    }

    fn string(&mut self, input: &mut Input<impl BufRead>) -> Result<(), ReadError> {
        self.unfit = (!input.string(self.limit, &mut self.bytes)?).then_some(Unfit::TooLarge);
        (self.kind, self.weight) = (Kind::String, self.bytes.len());
        Ok(())
    }

    fn each<R: BufRead>(
        &mut self,
        kind: Kind,
        input: &mut Input<R>,
        read: impl Fn(&mut Self, &mut Input<R>) -> Result<(), ReadError>,
    ) -> Result<(), ReadError> {
        self.kind = kind;
        input.repeat(|input| read(self, input))
    }

    /// Shows the next string to `take`, unless it is over `most` bytes or nothing more is kept.
    fn with_string(
        &mut self,
        input: &mut Input<impl BufRead>,
        most: usize,
        take: impl FnOnce(&mut Self, &[u8]) -> Option<()>,
    ) -> Result<(), ReadError> {
        if self.unfit.is_some() {
            return input.skip_string();
        }
        let mut bytes = std::mem::take(&mut self.scratch);
        if input.string(most, &mut bytes)? {
            take(self, &bytes).ok_or(ReadError::Damaged("a packed collection is not sound"))?;
        } else {
            self.unfit = Some(Unfit::TooLarge);
        }
        self.scratch = bytes;
        Ok(())
    }

    #[inline]
    fn element(&mut self, input: &mut Input<impl BufRead>) -> Result<(), ReadError> {
        if let Some(bytes) = input.peek_short_string()? {
            let consumed = 1 + bytes.len() as u64;
            self.push(bytes);
            return input.skip(consumed);
        }
        self.with_string(input, self.limit - self.weight, |value, bytes| {
            value.push(bytes);
            Some(())
        })
    }

    fn pair(&mut self, input: &mut Input<impl BufRead>) -> Result<(), ReadError> {
        self.element(input).and_then(|()| self.element(input))
    }

    fn packed(&mut self, kind: Kind, input: &mut Input<impl BufRead>, layout: Layout) -> Result<(), ReadError> {
        self.kind = kind;
        self.with_string(input, 2 * self.limit + FRAME_BYTES, |value, bytes| {
            let mut count = 0_usize;
            layout(bytes, &mut |element| {
                count += 1;
                if kind == Kind::SortedSet && count.is_multiple_of(2) {
                    return value.score(score::parse_bound(element)).ok();
                }
                value.push(element);
                Some(())
            })
        })
    }

    /// Each field is followed by its value and its deadline, which is 0 for none.
    fn timed_listpack(&mut self, input: &mut Input<impl BufRead>) -> Result<(), ReadError> {
        self.kind = Kind::Map;
        self.with_string(input, 2 * self.limit + FRAME_BYTES, |map, bytes| {
            let mut count = 0_usize;
            packed::listpack(bytes, &mut |element| {
                count += 1;
                if count.is_multiple_of(3) {
                    map.note_expiry(element != b"0")
                } else {
                    map.push(element)
                }
                Some(())
            })?;
            count.is_multiple_of(3).then_some(())
        })
    }

    fn note_expiry(&mut self, expires: bool) {
        if expires {
            self.unfit = Some(FIELD_EXPIRY);
        }
    }

    #[inline(always)]
    fn push(&mut self, element: &[u8]) {
        let weight = match self.kind {
            Kind::List => List::weight_of(element.len()),
            Kind::Set => Set::weight_of(element.len()),
            Kind::SortedSet => SortedSet::weight_of(element.len()),
            _ if self.ends.len().is_multiple_of(2) => Map::weight_of(element.len(), 0),
            _ => element.len(),
        };
        if self.unfit.is_some() || self.weight + weight > self.limit {
            self.unfit.get_or_insert(Unfit::TooLarge);
            return;
        }
        self.weight += weight;
        self.bytes.append_all([element]);
        self.ends.push(self.bytes.len() as u32);
    }

    fn score(&mut self, score: Option<f64>) -> Result<(), ReadError> {
        let score = score.filter(|score| !score.is_nan()).ok_or(ReadError::Damaged("a score is not a number"))?;
        self.scores.extend(self.unfit.is_none().then_some(score));
        Ok(())
    }

    /// The store relies on what this checks.
    fn check(&self) -> Result<(), ReadError> {
        let (step, is_whole) = match self.kind {
            Kind::String | Kind::List => return Ok(()),
            Kind::Set => (1, true),
            Kind::SortedSet => (1, self.scores.len() == self.ends.len()),
            Kind::Map | Kind::Counters => (2, self.ends.len().is_multiple_of(2)),
        };
        if !is_whole {
            return Err(ReadError::Damaged("a field has no value, or a member no score"));
        }
        let names: SmallVec<[_; 32]> = self.elements().step_by(step).map(Member::new).collect();
        if are_distinct(&names) { Ok(()) } else { Err(ReadError::Damaged("a member or field occurs twice")) }
    }
}

/// The three highest lengths stand for NaN and the infinities.
fn text_score(input: &mut Input<impl BufRead>) -> Result<Option<f64>, ReadError> {
    Ok(match input.byte()? {
        253 => None,
        254 => Some(f64::INFINITY),
        255 => Some(f64::NEG_INFINITY),
        len => {
            let mut text = Vec::new();
            input.append(len.into(), &mut text)?;
            score::parse_bound(&text)
        }
    })
}
