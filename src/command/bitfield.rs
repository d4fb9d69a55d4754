//! Integers of any width at any bit of a string. Bit 0 is the first byte's highest.

use std::ops::Range;

use super::{Context, Refusal, string};
use crate::instance::broker::Event;
use crate::store::{Entry, Key, Value};

#[derive(Clone, Copy, Debug)]
pub struct IntegerField {
    pub offset: usize,
    /// Up to 64 if signed, else up to 63.
    pub width: u32,
    pub signed: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Overflow {
    Wrap,
    Saturate,
    Fail,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Get,
    /// Its result is the old number.
    Set(i64, Overflow),
    Add(i64, Overflow),
}

/// Runs the actions in turn, and shows each one's result, or `None` if it overflowed. A string that is written to
/// is first padded to reach the last such field.
#[inline]
pub fn run(
    cx: &mut Context,
    key: &Key,
    actions: &[(IntegerField, Action)],
    mut show: impl FnMut(Option<i64>),
) -> Result<(), Refusal> {
    cx.name_event(Event::SetBit);
    let written = actions.iter().filter(|(_, action)| !matches!(action, Action::Get));
    let Some(len) = written.clone().map(|(field, _)| field.bytes().end).max() else {
        let value = string::value_or_empty(cx, key)?;
        value.read_in_parts(|value| actions.iter().for_each(|(field, _)| show(Some(field.read(value)))));
        return Ok(());
    };
    let mut entry = string::padded_to(cx, key, len)?;
    entry.reserve_overwrite(1, written.count())?;
    for &(field, action) in actions {
        show(match action {
            Action::Get => Some(field.read(entry.item().value())),
            Action::Set(number, overflow) => field.set(&mut entry, number, overflow),
            Action::Add(number, overflow) => field.add(&mut entry, number, overflow),
        });
    }
    Ok(())
}

impl IntegerField {
    pub fn bit(offset: usize) -> Self {
        Self { offset, width: 1, signed: false }
    }

    pub fn bytes(self) -> Range<usize> {
        self.offset / 8..(self.offset + self.width as usize).div_ceil(8)
    }

    /// The field's bytes at the top of a number. Zeros follow the string.
    fn window(self, value: Value) -> u128 {
        let (mut window, Range { start, end }) = ([0; 16], self.bytes());
        let mut places = window.iter_mut();
        for chunk in value.chunks(start.min(value.len())..end.min(value.len())) {
            chunk.iter().zip(&mut places).for_each(|(byte, place)| *place = *byte);
        }
        u128::from_be_bytes(window)
    }

    /// How far up its window the field lies.
    fn shift(self) -> u32 {
        128 - self.width - self.offset as u32 % 8
    }

    /// The number that the low bits of `bits` stand for.
    fn wrap(self, bits: u128) -> i64 {
        let (top, spare) = (bits << (128 - self.width), 128 - self.width);
        if self.signed { (top as i128 >> spare) as i64 } else { (top >> spare) as i64 }
    }

    pub fn read(self, value: Value) -> i64 {
        self.wrap(self.window(value) >> self.shift())
    }

    /// Stores the number's low bits and returns the old number. The string must reach the field's end.
    fn write(self, entry: &mut Entry, number: i64) -> i64 {
        let old = self.window(entry.item().value());
        let mask = ((1 << self.width) - 1) << self.shift();
        let new = old & !mask | (number as u128) << self.shift() & mask;
        if new != old {
            entry.write_at(self.bytes().start, &new.to_be_bytes()[..self.bytes().len()]);
        }
        self.wrap(old >> self.shift())
    }

    fn fit(self, number: i128, overflow: Overflow) -> Option<i64> {
        let most = (1_i128 << (self.width - u32::from(self.signed))) - 1;
        let nearest = number.clamp(if self.signed { -most - 1 } else { 0 }, most);
        match overflow {
            Overflow::Wrap => Some(self.wrap(number as u128)),
            Overflow::Saturate => Some(nearest as i64),
            Overflow::Fail => (nearest == number).then_some(nearest as i64),
        }
    }

    /// Returns the old number. As in Redis, an unsigned field takes a negative number for a huge one.
    fn set(self, entry: &mut Entry, number: i64, overflow: Overflow) -> Option<i64> {
        let number = if self.signed { number.into() } else { (number as u64).into() };
        Some(self.write(entry, self.fit(number, overflow)?))
    }

    /// Returns the new number.
    fn add(self, entry: &mut Entry, by: i64, overflow: Overflow) -> Option<i64> {
        let sum = self.fit(i128::from(self.read(entry.item().value())) + i128::from(by), overflow)?;
        self.write(entry, sum);
        Some(sum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_that_do_not_fit_follow_the_overflow_rule() {
        let cases = [
            (8, false, 260, [Some(4), Some(255), None]),
            (8, false, -1, [Some(255), Some(0), None]),
            (8, true, 128, [Some(-128), Some(127), None]),
            (1, true, -1, [Some(-1); 3]),
            (64, true, i128::from(i64::MIN) - 1, [Some(i64::MAX), Some(i64::MIN), None]),
        ];
        for (width, signed, number, expected) in cases {
            let field = IntegerField { offset: 0, width, signed };
            let fitted = [Overflow::Wrap, Overflow::Saturate, Overflow::Fail].map(|rule| field.fit(number, rule));
            assert_eq!(fitted, expected, "{number} in {field:?}");
        }
    }
}
