//! Scores, and the other doubles that Redis sends, as it reads and writes them.
//!
//! Redis finds a fraction's digits by Loitsch's Grisu2, which now and then gives more than the fewest: 1e23 comes out
//! as 99999999999999990000000. Clients compare such text, so the same algorithm is used here, with the same powers.

use std::sync::LazyLock;

use arrayvec::ArrayVec;
use rustc_apfloat::ieee::{Double, X87DoubleExtended};
use rustc_apfloat::{Float as _, Round};

/// The longest has a sign, 17 digits and 7 zeros, or an exponent.
pub type Text = ArrayVec<u8, 32>;

/// A score: all of the text, and neither NaN nor too large or too small to hold.
#[inline]
pub fn parse(text: &[u8]) -> Option<f64> {
    if (1..=15).contains(&text.len()) && text.iter().all(u8::is_ascii_digit) {
        return Some(text.iter().fold(0, |whole, digit| whole * 10 + i64::from(digit - b'0')) as f64);
    }
    read(text).filter(|&(_, is_in_range)| is_in_range).map(|(score, _)| score)
}

/// An end of a range, which is read as C reads it: up to a zero byte, after any white space, and rounded into range.
#[inline]
pub fn parse_bound(text: &[u8]) -> Option<f64> {
    parse(text).or_else(|| {
        let text = text.split(|&byte| byte == 0).next()?;
        let start = text.iter().position(|byte| !b" \t\n\x0b\x0c\r".contains(byte));
        if text.is_empty() { Some(0.0) } else { read(&text[start?..]).map(|(score, _)| score) }
    })
}

/// Also says whether the number was within the range of a double.
fn read(text: &[u8]) -> Option<(f64, bool)> {
    let text = str::from_utf8(text).ok()?;
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (score, digits) = match unsigned.strip_prefix("0x").or_else(|| unsigned.strip_prefix("0X")) {
        None => (text.parse::<f64>().ok().filter(|score| !score.is_nan())?, unsigned.split(['e', 'E']).next()?),
        Some(body) => {
            let (digits, exponent) = body.split_once(['p', 'P']).unwrap_or((body, "0"));
            (hexadecimal(digits, exponent)? * if text.starts_with('-') { -1.0 } else { 1.0 }, digits)
        }
    };
    let is_in_range = match score {
        0.0 => digits.bytes().all(|digit| matches!(digit, b'0' | b'.')),
        _ => score.is_finite() || unsigned.starts_with(['i', 'I']),
    };
    Some((score, is_in_range))
}

#[cold]
fn hexadecimal(digits: &str, exponent: &str) -> Option<f64> {
    /// Far more than a double has, and few enough that no exponent beyond the clamp comes back into range.
    const DIGITS_MAX: usize = 1024;
    let (bare, power) = (digits.replacen('.', "", 1), exponent.strip_prefix(['+', '-']).unwrap_or(exponent));
    let are_digits = |text: &str, radix| !text.is_empty() && text.chars().all(|digit| digit.is_digit(radix));
    if !are_digits(&bare, 16) || !are_digits(power, 10) || bare.len() > DIGITS_MAX {
        return None;
    }
    let exponent = exponent.parse::<f64>().ok()?.clamp(-9999.0, 9999.0);
    let number = Double::from_str_r(&format!("0x{digits}p{exponent}"), Round::NearestTiesToEven).ok()?.value;
    Some(f64::from_bits(number.to_bits() as u64))
}

/// The integer that a score is written as, if it is. -0 is not one.
#[inline(always)]
pub fn as_whole(score: f64) -> Option<i64> {
    Some(score as i64).filter(|&whole| (whole as f64).to_bits() == score.to_bits() && whole.unsigned_abs() <= 1 << 62)
}

/// A number that orders scores as they compare, and is quicker to sort by. The score is not NaN.
#[inline]
pub fn order_key(score: f64) -> u64 {
    // Adding zero turns -0 into 0.
    let bits = (score + 0.0).to_bits();
    bits ^ ((bits as i64 >> 63) as u64 | 1 << 63)
}

pub fn format(score: f64) -> Text {
    let mut text = Text::new();
    let mut put = |bytes: &[u8]| text.try_extend_from_slice(bytes).expect("the longest text fits");
    if score.is_sign_negative() && !score.is_nan() {
        put(b"-");
    }
    match score.abs() {
        size if size.is_nan() => put(b"nan"),
        f64::INFINITY => put(b"inf"),
        size => match as_whole(size) {
            Some(whole) => put(itoa::Buffer::new().format(whole).as_bytes()),
            None => {
                let (significand, power) = grisu2(size);
                lay_out(itoa::Buffer::new().format(significand).as_bytes(), power, put);
            }
        },
    }
    text
}

/// Writes `digits` times ten to the `power`, with an exponent where Redis has one.
fn lay_out(digits: &[u8], power: i32, mut put: impl FnMut(&[u8])) {
    const ZEROS: &[u8] = b"0000000";
    let point = digits.len() as i32 + power;
    let exponent = point - 1;
    if (0..8).contains(&power) {
        [digits, &ZEROS[..power as usize]].into_iter().for_each(put);
    } else if power < 0 && (power > -7 || exponent.abs() < 4) {
        let (whole, fraction) = digits.split_at(point.max(0) as usize);
        let zeros = &ZEROS[..point.min(0).unsigned_abs() as usize];
        [if whole.is_empty() { b"0" } else { whole }, b".", zeros, fraction].into_iter().for_each(put);
    } else {
        let (first, rest) = digits.split_at(1);
        [first, &b"."[..rest.len().min(1)], rest, if exponent < 0 { b"e-" } else { b"e+" }]
            .into_iter()
            .for_each(&mut put);
        put(itoa::Buffer::new().format(exponent.abs()).as_bytes());
    }
}

const FIRST_POWER: i32 = -348;
const POWER_STEP: i32 = 8;

/// Every eighth power of ten, as a significand of 64 bits and a power of two.
static POWERS: LazyLock<[(u64, i32); 87]> = LazyLock::new(|| {
    std::array::from_fn(|at| {
        let power: X87DoubleExtended = format!("1e{}", FIRST_POWER + POWER_STEP * at as i32).parse().expect("a number");
        (power.to_bits() as u64, power.ilogb() - 63)
    })
});

/// Digits, and the power of ten that makes them read back as `size`, which is finite and over zero.
fn grisu2(size: f64) -> (u64, i32) {
    const HIDDEN: u64 = 1 << 52;
    let (field, fraction) = ((size.to_bits() >> 52) as i32, size.to_bits() % HIDDEN);
    let (significand, exponent) = if field == 0 { (fraction, -1074) } else { (fraction + HIDDEN, field - 1075) };
    // The number and the points halfway to its neighbours, shifted until the highest fills 64 bits.
    let shift = significand.leading_zeros();
    let (middle, half, exponent) = (significand << shift, 1 << (shift - 1), exponent - shift as i32);
    let (low, high) = (middle - if significand == HIDDEN { half / 2 } else { half }, middle + half);

    // A power that leaves 32 to 60 bits after the point. Two may, and the search starts where Redis's does.
    let mut at = (((f64::from(-exponent - 87) * std::f64::consts::LOG10_2) as i32 - FIRST_POWER) / POWER_STEP) as usize;
    let point = loop {
        match -(exponent + POWERS[at].1 + 64) {
            61.. => at += 1,
            ..32 => at -= 1,
            point => break point as u32,
        }
    };
    let scale = |number: u64| ((u128::from(number) * u128::from(POWERS[at].0) + (1 << 63)) >> 64) as u64;
    let high = scale(high) - 1;
    let (mut width, mut excess) = (high - (scale(low) + 1), high - scale(middle));

    // The shortest start of `high` that stays in the interval. `rest` is what it lacks, and `unit` its last digit's worth.
    let (mut digits, mut rest, mut unit) = (high >> point, high % (1 << point), 1_u64 << point);
    let mut power = -(FIRST_POWER + POWER_STEP * at as i32);
    if rest <= width {
        while digits >= 10 && rest + digits % 10 * unit <= width {
            (digits, rest, unit, power) = (digits / 10, rest + digits % 10 * unit, unit * 10, power + 1);
        }
    } else {
        while rest >= width {
            (rest, width, excess) = (rest * 10, width * 10, excess * 10);
            (digits, rest, power) = (digits * 10 + (rest >> point), rest % unit, power - 1);
        }
    }
    // Then down towards the number itself, while that comes closer.
    while rest < excess && width - rest >= unit && (rest + unit < excess || excess - rest > rest + unit - excess) {
        (digits, rest) = (digits - 1, rest + unit);
    }
    (digits, power)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scores_are_read_and_written_as_by_redis() {
        let cases = [
            ("+1", "1"),
            ("00012", "12"),
            ("-0", "-0"),
            ("0e999999999999", "0"),
            (".5", "0.5"),
            ("1.", "1"),
            ("0x.8", "0.5"),
            ("-0X1p3", "-8"),
            ("-INF", "-inf"),
            ("infinity", "inf"),
            ("9007199254740993", "9007199254740992"),
            ("4611686018427387904", "4611686018427387904"),
            ("4611686018427388928", "4611686018427389000"),
            ("1e17", "100000000000000000"),
            ("1e100", "1e+100"),
            ("1.5e-7", "1.5e-7"),
            ("1e22", "1e+22"),
            ("1e23", "99999999999999990000000"),
            ("123456789012345678901234567890", "1.2345678901234568e+29"),
            ("0.00001234", "1.234e-5"),
            ("0.0001234567", "1.234567e-4"),
            ("4.9e-324", "5e-324"),
        ];
        for (text, expected) in cases {
            let written = format(parse(text.as_bytes()).expect(text));
            assert_eq!(str::from_utf8(&written), Ok(expected), "{text}");
        }
        assert_eq!(&format(-f64::NAN)[..], b"nan");
    }

    #[test]
    fn the_end_of_a_range_may_be_what_a_score_may_not() {
        let cases = [
            ("", Some(0.0)),
            (" \t1", Some(1.0)),
            ("1\0x", Some(1.0)),
            ("1e400", Some(f64::INFINITY)),
            ("-0x1p2000", Some(f64::NEG_INFINITY)),
            ("1e-400", Some(0.0)),
            ("0x1p-1080", Some(0.0)),
        ];
        let refused = [" ", "1 ", "+-1", ".", "1e", "0x", "0x1p", "nan", "infinit", "1_0"].map(|text| (text, None));
        for (text, bound) in cases.into_iter().chain(refused) {
            assert_eq!((parse(text.as_bytes()), parse_bound(text.as_bytes())), (None, bound), "{text:?}");
        }
    }

    #[test]
    fn order_keys_compare_as_their_scores_do() {
        let scores = [f64::NEG_INFINITY, -2.5, -1.0, -5e-324, -0.0, 0.0, 5e-324, 1.0, 2.5, f64::MAX, f64::INFINITY];
        for (one, other) in scores.into_iter().flat_map(|one| scores.map(|other| (one, other))) {
            assert_eq!(Some(order_key(one).cmp(&order_key(other))), one.partial_cmp(&other), "{one} and {other}");
        }
    }

    #[test]
    fn every_score_reads_back_as_itself() {
        let mut random = fastrand::Rng::with_seed(1);
        let edges = (0..2047_u64).flat_map(|field| [0, 1, (1 << 52) - 1].map(|fraction| field << 52 | fraction));
        for score in edges.chain((0..200_000).map(|_| random.u64(..))).map(f64::from_bits).filter(|it| !it.is_nan()) {
            assert_eq!(parse(&format(score)).map(f64::to_bits), Some(score.to_bits()), "{score:e}");
        }
    }
}
