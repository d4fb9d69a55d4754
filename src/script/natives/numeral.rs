//! Numbers to text and back, with the results of the C library but without its cost in the usual cases.

use std::io::Write;

use arrayvec::ArrayVec;

use crate::sys::lua::Value;

/// How many digits Lua shows.
pub const PRECISION: usize = 14;

/// All of these are exact.
const POWERS_OF_TEN: [f64; 19] =
    [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18];

pub type Numeral = ArrayVec<u8, 32>;

fn put(numeral: &mut Numeral, bytes: &[u8]) {
    numeral.try_extend_from_slice(bytes).expect("the longest numeral fits");
}

/// As `tostring` does.
#[inline]
pub fn format(number: f64) -> Numeral {
    general(number, PRECISION)
}

/// The number as an integer, if that is how `%g` writes it.
#[inline]
pub fn as_short_integer(number: f64, precision: usize) -> Option<i64> {
    let whole = number as i64;
    ((whole as f64).to_bits() == number.to_bits() && number.abs() < POWERS_OF_TEN[precision]).then_some(whole)
}

/// As `%g` does, with from 1 to [`PRECISION`] significant digits.
pub fn general(number: f64, precision: usize) -> Numeral {
    let (mut numeral, size) = (Numeral::new(), number.abs());
    numeral.extend(number.is_sign_negative().then_some(b'-'));
    if let Some(whole) = as_short_integer(size, precision) {
        put(&mut numeral, itoa::Buffer::new().format(whole).as_bytes());
    } else if !size.is_finite() {
        put(&mut numeral, if size.is_nan() { b"nan" } else { b"inf" });
    } else {
        let (digits, exponent) = significant_digits(size, precision);
        let has_exponent = !(-4..precision as i32).contains(&exponent);
        let decimals = precision as i32 - 1 - if has_exponent { 0 } else { exponent };
        put_with_point(&mut numeral, digits, decimals as usize);
        if decimals > 0 {
            while numeral.last() == Some(&b'0') {
                numeral.pop();
            }
            numeral.truncate(numeral.len() - usize::from(numeral.ends_with(b".")));
        }
        if has_exponent {
            put_exponent(&mut numeral, exponent);
        }
    }
    numeral
}

/// As `%f` does with that many decimals, unless the number is large or too near a tie.
pub fn fixed(number: f64, decimals: usize) -> Option<Numeral> {
    let (mut numeral, digits) = (Numeral::new(), scale(number.abs(), decimals)?);
    numeral.extend(number.is_sign_negative().then_some(b'-'));
    put_with_point(&mut numeral, digits, decimals);
    Some(numeral)
}

/// As `%e` does for a finite number, with fewer than [`PRECISION`] decimals.
pub fn scientific(number: f64, decimals: usize) -> Numeral {
    let (mut numeral, (digits, exponent)) = (Numeral::new(), significant_digits(number.abs(), decimals + 1));
    numeral.extend(number.is_sign_negative().then_some(b'-'));
    put_with_point(&mut numeral, digits, decimals);
    put_exponent(&mut numeral, exponent);
    numeral
}

fn put_exponent(numeral: &mut Numeral, exponent: i32) {
    put(numeral, if exponent < 0 { b"e-" } else { b"e+" });
    numeral.extend((exponent.abs() < 10).then_some(b'0'));
    put(numeral, itoa::Buffer::new().format(exponent.abs()).as_bytes());
}

fn put_with_point(numeral: &mut Numeral, digits: u64, decimals: usize) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(digits).as_bytes();
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(decimals));
    put(numeral, if whole.is_empty() { b"0" } else { whole });
    if decimals > 0 {
        numeral.push(b'.');
        numeral.extend(std::iter::repeat_n(b'0', decimals - fraction.len()));
        put(numeral, fraction);
    }
}

/// The integer nearest to `size` times 10 to the `power`, if one multiplication settles it. Below 10^14 a product is
/// off by 1/128 at most.
fn scale(size: f64, power: usize) -> Option<u64> {
    let product = size * POWERS_OF_TEN.get(power)?;
    let whole = product as i64;
    let fraction = product - whole as f64;
    (product < 1e14 && (fraction - 0.5).abs() > 0.02).then(|| whole as u64 + u64::from(fraction > 0.5))
}

/// An unsigned number's first digits, rounded, and the power of ten of the first.
fn significant_digits(size: f64, precision: usize) -> (u64, i32) {
    // Near a power of ten this may be off by one, which gives too few digits or too many.
    let exponent = POWERS_OF_TEN.iter().take_while(|&&power| power <= size * 1e4).count() as i32 - 5;
    let (least, most) = (POWERS_OF_TEN[precision - 1] as u64, POWERS_OF_TEN[precision] as u64);
    if let Ok(power) = usize::try_from(precision as i32 - 1 - exponent)
        && let Some(digits) = scale(size, power).filter(|digits| (least + 1..most).contains(digits))
    {
        return (digits, exponent);
    }
    let mut text = Numeral::new();
    write!(text, "{size:.*e}", precision - 1).expect("the longest numeral fits");
    let (digits, exponent) =
        str::from_utf8(&text).ok().and_then(|text| text.split_once('e')).expect("it has an exponent");
    let digits = digits.bytes().filter(u8::is_ascii_digit).fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'));
    (digits, exponent.parse().expect("an exponent is an integer"))
}

/// The value and length of the plain decimal that `text` starts with, such as `-12.5`. It has 15 digits at most, so both
/// they and their divisor are exact.
#[inline]
pub fn leading_decimal(text: &[u8]) -> Option<(f64, usize)> {
    let sign_len = usize::from(text.first() == Some(&b'-'));
    let (mut at, mut digits) = (sign_len, 0_i64);
    let mut take_digits = |at: &mut usize| {
        let start = *at;
        while let Some(digit) = text.get(*at).filter(|byte| byte.is_ascii_digit()) {
            (*at, digits) = (*at + 1, digits.wrapping_mul(10).wrapping_add((digit - b'0').into()));
        }
        *at - start
    };
    let whole_len = take_digits(&mut at);
    let mut decimals = 0;
    if text.get(at) == Some(&b'.') {
        at += 1;
        decimals = take_digits(&mut at);
    }
    if whole_len == 0 || whole_len + decimals > 15 {
        return None;
    }
    let size = if decimals == 0 { digits as f64 } else { digits as f64 / POWERS_OF_TEN[decimals] };
    Some((if sign_len == 0 { size } else { -size }, at))
}

/// As `tonumber` does.
#[inline]
pub fn coerce(value: Value) -> Option<f64> {
    match value {
        Value::Number(number) => Some(number),
        Value::String(text) => match leading_decimal(&text) {
            Some((number, len)) if len == text.len() => Some(number),
            _ => text.to_number(),
        },
        _ => None,
    }
}
