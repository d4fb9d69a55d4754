//! Numbers as `INCRBYFLOAT` reads, adds and writes them.
//!
//! Redis on x86 uses the 80-bit `long double` and prints 17 decimals, which is why 0.1 and 0.2 make 0.3.
//! The arithmetic here is in software, so every processor gives those results.

use std::fmt::Write as _;

use memchr::memchr;
use rustc_apfloat::ieee::X87DoubleExtended;
use rustc_apfloat::{Float as _, Round};

use super::number;

/// Room for the largest number written out in full.
const MAX_TEXT_BYTES: usize = 5 * 1024 - 1;
const DECIMALS: u32 = 17;
/// What turns the stored exponent into that of the significand's lowest bit.
const EXPONENT_BIAS: i32 = 16383 + 63;

#[derive(Clone, Copy)]
pub struct Float(X87DoubleExtended);

impl Float {
    pub const ZERO: Self = Self(X87DoubleExtended::ZERO);

    /// Takes what C's `strtold` takes whole, but not NaN, nor a number too large or too small to hold.
    pub fn parse(text: &[u8]) -> Option<Self> {
        if text.len() > MAX_TEXT_BYTES {
            return None;
        }
        Self::parse_short(text).or_else(|| Self::parse_any(text))
    }

    /// The usual form, such as `-12.75`. Its digits fit 64 bits, so one division of integers rounds it.
    fn parse_short(text: &[u8]) -> Option<Self> {
        let unsigned = text.strip_prefix(b"-").unwrap_or(text);
        let (whole, decimals) = match memchr(b'.', unsigned) {
            Some(point) => (&unsigned[..point], &unsigned[point + 1..]),
            None => (unsigned, &b"0"[..]),
        };
        let scale = 10_u64.checked_pow(decimals.len().try_into().ok()?)?;
        let digits = number::unsigned(whole)?.checked_mul(scale)?.checked_add(number::unsigned(decimals)?)?;
        if digits == 0 {
            return Some(Self::ZERO);
        }
        // The shift leaves a quotient of exactly 64 bits.
        let is_smaller = digits << digits.leading_zeros() < scale << scale.leading_zeros();
        let shift = 63 + digits.leading_zeros() - scale.leading_zeros() + u32::from(is_smaller);
        let (dividend, scale) = (u128::from(digits) << shift, u128::from(scale));
        let (quotient, remainder) = (dividend / scale, dividend % scale);
        let significand = u64::try_from(quotient + u128::from(2 * remainder + (quotient & 1) > scale)).ok()?;
        let (sign, exponent) = (u128::from(unsigned.len() < text.len()), EXPONENT_BIAS as u128 - u128::from(shift));
        Some(Self(X87DoubleExtended::from_bits(sign << 79 | exponent << 64 | u128::from(significand))))
    }

    fn parse_any(text: &[u8]) -> Option<Self> {
        let mut text = str::from_utf8(text).ok()?.to_ascii_lowercase();
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
        if matches!(unsigned, "inf" | "infinity") {
            return Some(Self(if text.starts_with('-') {
                -X87DoubleExtended::INFINITY
            } else {
                X87DoubleExtended::INFINITY
            }));
        }
        let (radix, marker, body) = unsigned.strip_prefix("0x").map_or((10, 'e', unsigned), |body| (16, 'p', body));
        let (significand, exponent) = body.split_once(marker).unwrap_or((body, "0"));
        let are_digits = |text: &str, radix| !text.is_empty() && text.chars().all(|digit| digit.is_digit(radix));
        let digits = significand.replacen('.', "", 1);
        if !are_digits(&digits, radix) || !are_digits(exponent.strip_prefix(['+', '-']).unwrap_or(exponent), 10) {
            return None;
        }
        if digits.bytes().all(|digit| digit == b'0') {
            return Some(Self::ZERO);
        }
        // No number of digits brings a larger exponent back in range.
        exponent.parse::<i16>().ok()?;
        if !body.contains(marker) {
            text.extend([marker, '0']);
        }
        let number = X87DoubleExtended::from_str_r(&text, Round::NearestTiesToEven).ok()?.value;
        number.is_finite_non_zero().then_some(Self(number))
    }

    pub fn is_finite(self) -> bool {
        self.0.is_finite()
    }

    /// Rounded up, and into range.
    pub fn thousandths(self) -> i64 {
        let scaled = (self.0 * X87DoubleExtended::from_u128(1000).value).value;
        scaled.to_i128_r(64, Round::TowardPositive, &mut false).value as i64
    }

    /// `None` if the sum is not finite.
    pub fn checked_add(self, other: Self) -> Option<Self> {
        Some(Self((self.0 + other.0).value)).filter(|sum| sum.is_finite())
    }

    /// A finite number, rounded to 17 decimals, with no exponent and no trailing zeros.
    pub fn to_text(self) -> String {
        let bits = self.0.to_bits();
        let (significand, exponent) = (bits as u64, (bits >> 64) as i32 % (1 << 15) - EXPONENT_BIAS);
        let digits = match u32::try_from(exponent) {
            Ok(doublings) => whole_number(significand, doublings),
            Err(_) => fraction(significand, exponent.unsigned_abs()),
        };
        if self.0.is_negative() && digits != "0" { format!("-{digits}") } else { digits }
    }
}

fn whole_number(significand: u64, mut doublings: u32) -> String {
    const BASE: u128 = 10_u128.pow(19);
    let mut limbs = vec![u128::from(significand) % BASE, u128::from(significand) / BASE];
    while doublings > 0 {
        let (shift, mut carry) = (doublings.min(60), 0);
        for limb in &mut limbs {
            carry += *limb << shift;
            (*limb, carry) = (carry % BASE, carry / BASE);
        }
        limbs.extend((carry > 0).then_some(carry));
        doublings -= shift;
    }
    let mut text = String::new();
    for limb in limbs.iter().rev() {
        let _ = write!(text, "{limb:019}");
    }
    text.trim_start_matches('0').into()
}

fn fraction(significand: u64, halvings: u32) -> String {
    const SCALE: u128 = 10_u128.pow(DECIMALS);
    // The product has 121 bits at most, so any longer shift leaves nothing either.
    let (scaled, halvings) = (u128::from(significand) * SCALE, halvings.min(127));
    let ties_to_even = (1 << (halvings - 1)) - 1 + (scaled >> halvings & 1);
    let rounded = (scaled + ties_to_even) >> halvings;
    // The whole part has at most 63 bits. A leading 1 keeps the zeros at the start of the decimals.
    let (whole, decimals) = ((rounded / SCALE) as u64, (SCALE + rounded % SCALE) as u64);
    let (mut whole_digits, mut decimal_digits) = (itoa::Buffer::new(), itoa::Buffer::new());
    let decimals = decimal_digits.format(decimals)[1..].trim_end_matches('0');
    [whole_digits.format(whole), if decimals.is_empty() { "" } else { "." }, decimals].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_are_those_of_redis() {
        let cases = [
            ("0.1", "0.2", Some("0.3")),
            ("10.50", "-1E1", Some("0.5")),
            ("1000", "0.1", Some("1000.09999999999999998")),
            ("0x10", "0x.8p1", Some("17")),
            ("+.5", "5.", Some("5.5")),
            ("-1e-30", "0e99999999999", Some("0")),
            ("18446744073709551615", "1", Some("18446744073709551616")),
            ("-1e30", "0", Some("-1000000000000000000024696061952")),
            ("1e4932", "1e4932", None),
            ("inf", "-Infinity", None),
        ];
        for (a, b, expected) in cases {
            let [x, y] = [a, b].map(|text| Float::parse(text.as_bytes()).expect(text));
            assert_eq!(x.checked_add(y).map(Float::to_text).as_deref(), expected, "{a} + {b}");
        }
    }

    #[test]
    fn the_shortcut_reads_what_the_full_parser_reads() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let (digits, places) = (random.u64(..) >> random.u32(..64), random.usize(..21));
            let mut text = format!("{}{digits:01$}", if random.bool() { "-" } else { "" }, places + 1);
            if places > 0 {
                text.insert(text.len() - places, '.');
            }
            if let Some(short) = Float::parse_short(text.as_bytes()) {
                assert_eq!(short.0.to_bits(), Float::parse_any(text.as_bytes()).unwrap().0.to_bits(), "{text}");
                taken += 1;
            }
        }
        assert!(taken > 18_000, "the shortcut took {taken}");
    }

    #[test]
    fn leading_zeros_count_toward_the_longest_text() {
        for (length, is_read) in [(5119, true), (5120, false)] {
            assert_eq!(Float::parse(format!("{:01$}", 1, length).as_bytes()).is_some(), is_read, "{length} digits");
        }
    }

    #[test]
    fn only_whole_numbers_in_range_are_read() {
        for text in
            ["", " 1", "1 ", ".", "1e", "1e+", "1.2.3", "--1", "nan", "0x", "1e5000", "1e-5000", "1e99999999999"]
        {
            assert!(Float::parse(text.as_bytes()).is_none(), "{text:?}");
        }
    }
}
