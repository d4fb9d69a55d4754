//! Commands on strings as bitmaps.

use std::ops::Range;

use smallvec::SmallVec;

use crate::command::bitfield::{self, Action, IntegerField, Overflow};
use crate::command::bits::{self, Operator};
use crate::command::{number, string};
use crate::protocol::resp::call::{Args, Call, integer, is, keyword, optional};
use crate::protocol::resp::error::{Outcome, SYNTAX, quoted};
use crate::protocol::resp::lookup::CommandKind;

/// Any bit of a string of 512 MiB. With a `stride`, `#n` means the `n`th field of that width.
fn bit_offset(word: &[u8], stride: Option<u32>) -> Outcome<usize> {
    let (digits, stride) = word.strip_prefix(b"#").zip(stride).unwrap_or((word, 1));
    let offset = number::canonical(digits).and_then(|number| u32::try_from(number).ok()?.checked_mul(stride));
    Ok(offset.ok_or("ERR bit offset is not an integer or out of range")? as usize)
}

pub fn getbit(call: &mut Call, args: Args) -> Outcome {
    let field = IntegerField::bit(bit_offset(args[2], None)?);
    call.out.int(field.read(string::value_or_empty(call.cx, &call.key())?));
    Ok(())
}

pub fn setbit(call: &mut Call, args: Args) -> Outcome {
    let field = IntegerField::bit(bit_offset(args[2], None)?);
    let bit = keyword(args[3], &[("0", 0), ("1", 1)]).ok_or("ERR bit is not an integer or out of range")?;
    run(call, &[(field, Action::Set(bit, Overflow::Wrap))])
}

/// The optional start, end and unit of `BITCOUNT` and `BITPOS`.
struct BitRange {
    start: i64,
    end: i64,
    unit_bits: usize,
}

impl BitRange {
    fn unit_bits(words: Args) -> Outcome<usize> {
        words.get(2).map_or(Some(8), |unit| keyword(unit, &[("byte", 8), ("bit", 1)])).ok_or(SYNTAX)
    }

    fn parse(words: Args) -> Outcome<Self> {
        if words.len() > 3 {
            return Err(SYNTAX);
        }
        let index = |at: usize, default| words.get(at).map_or(Ok(default), |word| integer(word));
        Ok(Self { start: index(0, 0)?, end: index(1, -1)?, unit_bits: Self::unit_bits(words)? })
    }

    fn bits(&self, len_bytes: usize, clamp: fn(i64, i64, usize) -> Range<usize>) -> Range<usize> {
        let units = clamp(self.start, self.end, len_bytes * 8 / self.unit_bits);
        units.start * self.unit_bits..units.end * self.unit_bits
    }
}

pub fn bitcount(call: &mut Call, args: Args) -> Outcome {
    let bit_range = BitRange::parse(&args[2..])?;
    let value = string::value_or_empty(call.cx, &call.key())?;
    let range = bit_range.bits(value.len(), string::clamp_unless_reversed);
    call.out.count(value.read_in_parts(|value| bits::count(value, range)));
    Ok(())
}

pub fn bitpos(call: &mut Call, args: Args) -> Outcome {
    let wanted = match integer(args[2])? {
        bit @ (0 | 1) => bit == 1,
        _ => return Err("ERR The bit argument must be 1 or 0.".into()),
    };
    // Of two faults, Redis names a bad unit before a bad end.
    if args.len() == 6 {
        integer(args[3]).and(BitRange::unit_bits(&args[3..]))?;
    }
    let bit_range = BitRange::parse(&args[3..])?;
    let position = match optional(string::get(call.cx, &call.key()))? {
        None => (!wanted).then_some(0),
        Some(item) => {
            let value = item.value();
            let range = bit_range.bits(value.len(), string::clamp);
            // With no end given, zeros follow the string.
            let beyond = (!wanted && args.len() < 5 && !range.is_empty()).then_some(range.end);
            value.read_in_parts(|value| bits::position(value, range, wanted)).or(beyond)
        }
    };
    call.out.int(position.map_or(-1, |position| position as i64));
    Ok(())
}

pub fn bitop(call: &mut Call, args: Args) -> Outcome {
    use Operator::*;
    let names = [
        ("and", And),
        ("or", Or),
        ("xor", Xor),
        ("not", Not),
        ("diff", Diff),
        ("diff1", Diff1),
        ("andor", AndOr),
        ("one", One),
    ];
    let (operator, keys) = (keyword(args[1], &names).ok_or(SYNTAX)?, call.keys);
    match (operator, keys.len() - 1) {
        (Not, 2..) => return Err("ERR BITOP NOT must be called with a single source key.".into()),
        (Diff | Diff1 | AndOr, 1) => {
            let name = quoted(args[1]).to_uppercase();
            return Err(format!("ERR BITOP {name} must be called with at least two source keys.").into());
        }
        _ => call.out.count(bits::combine(call.cx, operator, keys)?),
    }
    Ok(())
}

fn field(kind: &[u8], offset: &[u8]) -> Outcome<IntegerField> {
    let (signed, width) = match kind.split_first().map(|(sign, width)| (sign, number::canonical(width))) {
        Some((b'i', Some(width @ 1..=64))) => (true, width as u32),
        Some((b'u', Some(width @ 1..=63))) => (false, width as u32),
        _ => {
            return Err(
                "ERR Invalid bitfield type. Use something like i16 u8. Note that u64 is not supported but i64 is."
                    .into(),
            );
        }
    };
    Ok(IntegerField { offset: bit_offset(offset, Some(width))?, width, signed })
}

fn actions(mut words: Args) -> Outcome<SmallVec<[(IntegerField, Action); 8]>> {
    let (mut actions, mut overflow) = (SmallVec::new(), Overflow::Wrap);
    loop {
        words = match *words {
            [] => return Ok(actions),
            [name, rule, ref rest @ ..] if is(name, "overflow") => {
                let rules = [("wrap", Overflow::Wrap), ("sat", Overflow::Saturate), ("fail", Overflow::Fail)];
                overflow = keyword(rule, &rules).ok_or("ERR Invalid OVERFLOW type specified")?;
                rest
            }
            [name, kind, offset, ref rest @ ..] if is(name, "get") => {
                actions.push((field(kind, offset)?, Action::Get));
                rest
            }
            [name, kind, offset, number, ref rest @ ..] if is(name, "set") || is(name, "incrby") => {
                let action = if is(name, "set") { Action::Set } else { Action::Add };
                actions.push((field(kind, offset)?, action(integer(number)?, overflow)));
                rest
            }
            _ => return Err(SYNTAX),
        }
    }
}

pub fn bitfield(call: &mut Call, args: Args) -> Outcome {
    let actions = actions(&args[2..])?;
    if call.command.kind == CommandKind::Read && actions.iter().any(|(_, action)| !matches!(action, Action::Get)) {
        return Err("ERR BITFIELD_RO only supports the GET subcommand".into());
    }
    call.out.array(actions.len());
    run(call, &actions)
}

#[inline]
fn run(call: &mut Call, actions: &[(IntegerField, Action)]) -> Outcome {
    let key = call.key();
    Ok(bitfield::run(call.cx, &key, actions, |result| match result {
        Some(number) => call.out.int(number),
        None => call.out.null(),
    })?)
}
