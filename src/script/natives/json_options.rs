//! cjson's options, and the functions that set them.
//!
//! A `cjson` table's state is a list of one element. That is nil until an option is changed, and then lists their values.

use std::ops::RangeInclusive;

use super::numeral::PRECISION;
use crate::script::limits::MAX_DEPTH;
use crate::script::registry::Kept;
use crate::sys::lua::{Frame, Native, Result, Table, Value};

use Setting::*;

/// Each function takes, and returns, the values of these settings.
pub const SETTERS: &[(&str, Native)] = &[
    ("encode_sparse_array", |frame| configure(frame, &[ConvertSparse, SparseRatio, SparseSafe])),
    ("encode_max_depth", |frame| configure(frame, &[EncodeDepth])),
    ("decode_max_depth", |frame| configure(frame, &[DecodeDepth])),
    ("encode_number_precision", |frame| configure(frame, &[Precision])),
    ("encode_keep_buffer", |frame| configure(frame, &[KeepBuffer])),
    ("encode_invalid_numbers", |frame| configure(frame, &[EncodeInvalid])),
    ("decode_invalid_numbers", |frame| configure(frame, &[DecodeInvalid])),
    ("decode_array_with_array_mt", |frame| configure(frame, &[MarksArrays])),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Setting {
    ConvertSparse = 1,
    SparseRatio,
    SparseSafe,
    EncodeDepth,
    DecodeDepth,
    Precision,
    KeepBuffer,
    EncodeInvalid,
    DecodeInvalid,
    MarksArrays,
}

impl Setting {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn value(self, changed: Option<Table<'_>>) -> Value<'_> {
        match (changed.map_or(Value::Nil, |changed| changed.at(self as i64)), self) {
            (Value::Nil, ConvertSparse | EncodeInvalid | MarksArrays) => Value::Boolean(false),
            (Value::Nil, KeepBuffer | DecodeInvalid) => Value::Boolean(true),
            (Value::Nil, SparseRatio) => Value::Number(2.0),
            (Value::Nil, SparseSafe) => Value::Number(10.0),
            (Value::Nil, EncodeDepth | DecodeDepth) => Value::Number(MAX_DEPTH as f64),
            (Value::Nil, Precision) => Value::Number(PRECISION as f64),
            (chosen, _) => chosen,
        }
    }

    /// `None` for a switch.
    fn range(self) -> Option<RangeInclusive<i64>> {
        match self {
            SparseRatio | SparseSafe => Some(0..=i32::MAX.into()),
            EncodeDepth | DecodeDepth => Some(1..=i32::MAX.into()),
            Precision => Some(1..=PRECISION as i64),
            ConvertSparse | KeepBuffer | EncodeInvalid | DecodeInvalid | MarksArrays => None,
        }
    }

    #[inline]
    fn read(self, frame: &Frame, position: usize) -> Result<Value<'_>> {
        let refuse = |reason: String| Err(frame.bad_argument(position, reason));
        match (self.range(), frame.get(position)) {
            (Some(range), _) => match frame.integer_at(position)? {
                number if range.contains(&number) => Ok(Value::Number(number as f64)),
                _ => refuse(format!("expected integer between {} and {}", range.start(), range.end())),
            },
            (None, switch @ Value::Boolean(_)) => Ok(switch),
            (None, word) => match frame.string_at(position)?.bytes() {
                b"on" => Ok(Value::Boolean(true)),
                b"off" => Ok(Value::Boolean(false)),
                b"null" if self == EncodeInvalid => Ok(word),
                other => refuse(format!("invalid option '{}'", other[..other.len().min(100)].escape_ascii())),
            },
        }
    }
}

/// The state of the `cjson` table whose function is running, and the changed values.
#[inline]
fn state(frame: &Frame) -> (Table<'_>, Option<Table<'_>>) {
    let Value::Table(state) = frame.upvalue(1) else { unreachable!("a function of cjson has its state") };
    (state, if let Value::Table(changed) = state.at(1) { Some(changed) } else { None })
}

#[inline]
fn configure(frame: &Frame, settings: &[Setting]) -> Result<usize> {
    if frame.count() > settings.len() {
        return Err(frame.bad_argument(settings.len() + 1, "found too many arguments"));
    }
    let (state, changed) = state(frame);
    let changed = changed.map_or_else(|| frame.table(MarksArrays as usize, 0), Ok)?;
    frame.set_at(state, 1, Value::Table(changed))?;
    for (position, &setting) in (1..).zip(settings).filter(|&(position, _)| !frame.get(position).is_nil()) {
        frame.set_at(changed, setting as i64, setting.read(frame, position)?)?;
    }
    settings.iter().try_for_each(|setting| frame.push(setting.value(Some(changed)))).map(|()| settings.len())
}

/// Puts the options of the global `cjson` back to their defaults.
#[inline]
pub fn reset(frame: &Frame) -> Result<()> {
    frame.set_at(frame.kept_table(Kept::JsonState), 1, Value::Nil)
}

/// What becomes of NaN and the infinities.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NotFinite {
    Refused,
    Written,
    Null,
}

pub struct Options {
    /// An array with more places than `sparse_safe` is too sparse if it has over `sparse_ratio` for each entry.
    /// It is then an object if `convert_sparse`, and otherwise an error.
    pub convert_sparse: bool,
    pub sparse_ratio: i64,
    pub sparse_safe: i64,
    pub encode_depth: usize,
    pub decode_depth: usize,
    pub precision: usize,
    pub not_finite: NotFinite,
    pub decode_invalid: bool,
    pub marks_arrays: bool,
}

impl Options {
    /// Those of the `cjson` table whose function is running.
    #[inline]
    pub fn current(frame: &Frame) -> Self {
        let changed = state(frame).1;
        let number =
            |setting: Setting| if let Value::Number(number) = setting.value(changed) { number as i64 } else { 0 };
        Self {
            convert_sparse: ConvertSparse.value(changed).is_truthy(),
            sparse_ratio: number(SparseRatio),
            sparse_safe: number(SparseSafe),
            encode_depth: MAX_DEPTH.min(number(EncodeDepth) as usize),
            decode_depth: MAX_DEPTH.min(number(DecodeDepth) as usize),
            precision: number(Precision) as usize,
            not_finite: match EncodeInvalid.value(changed) {
                Value::Boolean(false) => NotFinite::Refused,
                Value::Boolean(true) => NotFinite::Written,
                _ => NotFinite::Null,
            },
            decode_invalid: DecodeInvalid.value(changed).is_truthy(),
            marks_arrays: MarksArrays.value(changed).is_truthy(),
        }
    }
}
