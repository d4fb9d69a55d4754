//! The two ways in which ROMA's replies write a time, both in UTC.

use time::UtcDateTime;

/// The date of a set of counters, such as `2012-03-19T07:51:33 +00`.
pub fn of_counters(unix_seconds: i64) -> [u8; 23] {
    fill(*b"0000-00-00T00:00:00 +00", unix_seconds)
}

/// A date as `get_expt` gives it, such as `2038-01-19 03:14:07 +0000`.
pub fn of_expiry(unix_seconds: i64) -> [u8; 25] {
    fill(*b"0000-00-00 00:00:00 +0000", unix_seconds)
}

/// A time past the year 9999, which only a Redis client can set, reads as the end of that year.
fn fill<const N: usize>(mut text: [u8; N], unix_seconds: i64) -> [u8; N] {
    let time = UtcDateTime::from_unix_timestamp(unix_seconds.max(0)).unwrap_or(UtcDateTime::MAX);
    let (year, month, day) = time.to_calendar_date();
    let (hour, minute, second) = time.as_hms();
    let pairs = [(year / 100) as u8, (year % 100) as u8, month.into(), day, hour, minute, second];
    for (at, pair) in [0, 2, 5, 8, 11, 14, 17].into_iter().zip(pairs) {
        text[at] += pair / 10;
        text[at + 1] += pair % 10;
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_are_in_utc() {
        assert_eq!(&of_counters(1_332_143_493), b"2012-03-19T07:51:33 +00");
        assert_eq!(&of_counters(951_782_400), b"2000-02-29T00:00:00 +00");
        assert_eq!(&of_expiry(i32::MAX.into()), b"2038-01-19 03:14:07 +0000");
        assert_eq!(&of_expiry(i64::MAX), b"9999-12-31 23:59:59 +0000");
    }
}
