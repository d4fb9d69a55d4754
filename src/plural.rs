//! Counts in messages for people.

use std::fmt::Display;

/// The count and its noun, such as `1 key` or `2 keys`.
pub fn quantity(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count.trim_start() == "1" { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_is_singular() {
        for (count, expected) in
            [("0", "0 keys"), ("1", "1 key"), ("  1", "  1 key"), ("11", "11 keys"), ("1.5k", "1.5k keys")]
        {
            assert_eq!(quantity(count, "key"), expected);
        }
    }
}
