//! Decimal integers as the protocols write them.

use crate::sys::append::Append;

/// Digits alone, within 64 bits.
#[inline]
pub fn unsigned(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() {
        return None;
    }
    digits.iter().try_fold(0_u64, |number, byte| {
        let digit = byte.wrapping_sub(b'0');
        if digit > 9 { None } else { number.checked_mul(10)?.checked_add(digit.into()) }
    })
}

/// Digits after an optional minus sign, within 64 bits.
#[inline]
pub fn signed(text: &[u8]) -> Option<i64> {
    match text {
        [b'-', digits @ ..] => 0_i64.checked_sub_unsigned(unsigned(digits)?),
        digits => unsigned(digits)?.try_into().ok(),
    }
}

/// As Redis reads an integer: only in the form in which it would write it.
#[inline]
pub fn canonical(text: &[u8]) -> Option<i64> {
    match text {
        [b'0', _, ..] | [b'-', b'0', ..] => None,
        _ => signed(text),
    }
}

/// As memcached reads a counter: white space may surround it, and a plus sign lead it.
pub fn lenient(text: &[u8]) -> Option<u64> {
    let word = text.trim_ascii_start().split(|byte| byte.is_ascii_whitespace() || *byte == 0).next()?;
    unsigned(word.strip_prefix(b"+").unwrap_or(word))
}

/// Appends a number in decimal.
#[inline(always)]
pub fn append(out: &mut Vec<u8>, number: impl itoa::Integer + TryInto<u8> + Copy) {
    // Flags and lengths are mostly this short, and a copy of unknown length is a call.
    match number.try_into() {
        Ok(small @ 0..=9) => out.push(b'0' + small),
        Ok(small @ 10..=99) => out.append_all([&[b'0' + small / 10, b'0' + small % 10]]),
        _ => out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reader_takes_its_own_forms() {
        let cases = [
            ("0", Some(0), Some(0), Some(0)),
            ("007", Some(7), None, Some(7)),
            ("-0", Some(0), None, None),
            ("+7", None, None, Some(7)),
            (" 7  ", None, None, Some(7)),
            ("7x", None, None, None),
            ("", None, None, None),
            ("-", None, None, None),
            ("-9223372036854775808", Some(i64::MIN), Some(i64::MIN), None),
            ("9223372036854775808", None, None, Some(1 << 63)),
            ("18446744073709551616", None, None, None),
        ];
        for (text, as_signed, as_canonical, as_lenient) in cases {
            let bytes = text.as_bytes();
            assert_eq!(
                (signed(bytes), canonical(bytes), lenient(bytes)),
                (as_signed, as_canonical, as_lenient),
                "{text:?}"
            );
        }
    }
}
