//! What a map holds when its kind is counters: names, and their counts in decimal.
//!
//! The time of the last write is one more field, under a name that no count can have, because ROMA's replies show
//! its place in the order.

pub const DATE_FIELD: &[u8] = b"";

/// Whether a count may be called `name`.
#[inline]
pub fn is_name(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(u8::is_ascii_alphanumeric)
}

/// Whether a map's field and value could be a member of counters.
pub fn is_member(field: &[u8], value: &[u8]) -> bool {
    if field == DATE_FIELD {
        return value.len() == size_of::<i64>();
    }
    is_name(field) && str::from_utf8(value).is_ok_and(|count| !count.starts_with('+') && count.parse::<i64>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_is_the_date_or_a_named_count() {
        let cases = [
            ("", "12345678", true),
            ("", "1", false),
            ("hits", "-9223372036854775808", true),
            ("hits", "9223372036854775808", false),
            ("hits", "+1", false),
            ("hits", "", false),
            ("a_b", "1", false),
        ];
        for (field, value, expected) in cases {
            assert_eq!(is_member(field.as_bytes(), value.as_bytes()), expected, "{field:?} {value:?}");
        }
    }
}
