//! When and how this program was run. A report is meant to be passed on, so it never holds a password.

use std::env;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use time::UtcDateTime;

use super::text::printable;

const HIDDEN: &str = "HIDDEN";
/// The short options that take no value, and so may stand before `-a` in one word.
pub const SHORT_SWITCHES: [char; 1] = ['q'];

#[derive(Clone, Serialize, Deserialize)]
pub struct Invocation {
    /// When it began, as in `2027-01-04T21:36:03Z`.
    pub date: String,
    pub command_line: String,
}

impl Invocation {
    pub fn current() -> Self {
        let words = env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
        Self { date: date(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()), command_line: command_line(words) }
    }
}

fn date(since_epoch: Duration) -> String {
    let time = UtcDateTime::UNIX_EPOCH + since_epoch;
    let ((year, month, day), (hour, minute, second)) = (time.to_calendar_date(), time.as_hms());
    format!("{year}-{:02}-{day:02}T{hour:02}:{minute:02}:{second:02}Z", u8::from(month))
}

fn command_line(words: impl Iterator<Item = String>) -> String {
    let (mut line, mut is_password) = (String::from(env!("CARGO_PKG_NAME")), false);
    for word in words {
        let shown = if std::mem::take(&mut is_password) {
            HIDDEN.into()
        } else if let Some(password) = after_password_option(&word) {
            is_password = password.is_empty() && !word.ends_with('=');
            format!("{}{}", &word[..word.len() - password.len()], if is_password { "" } else { HIDDEN })
        } else {
            hide_after_auth(&word)
        };
        line += " ";
        line += &shell_quoted(&printable(&shown));
    }
    line
}

/// The rest of a word that starts with `--authenticate` or `-a`.
fn after_password_option(word: &str) -> Option<&str> {
    let short = || word.strip_prefix('-')?.trim_start_matches(SHORT_SWITCHES).strip_prefix('a');
    let rest = word.strip_prefix("--authenticate").or_else(short)?;
    Some(rest.strip_prefix('=').unwrap_or(rest))
}

/// A `--command` may be `AUTH`, or `HELLO` with that word.
fn hide_after_auth(word: &str) -> String {
    let capitals = word.to_ascii_uppercase();
    let starts_a_word = |&(at, _): &(usize, _)| at == 0 || word[..at].ends_with([' ', '=']);
    match capitals.match_indices("AUTH ").find(starts_a_word) {
        Some((at, found)) => format!("{}{HIDDEN}", &word[..at + found.len()]),
        None => word.into(),
    }
}

fn shell_quoted(word: &str) -> String {
    let is_plain = |letter: char| letter.is_alphanumeric() || "-_./:,=+@%".contains(letter);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_line_is_quoted_and_has_no_password() {
        let cases: &[(&[&str], &str)] = &[
            (&["-a", "u:secret", "-p", "1"], "-a HIDDEN -p 1"),
            (&["-au:secret", "-a=secret", "-a=", "-q"], "-aHIDDEN -a=HIDDEN -a=HIDDEN -q"),
            (&["-qa", "secret", "-qqasecret="], "-qa HIDDEN -qqaHIDDEN"),
            (&["--authenticate", "secret", "--authenticate=secret"], "--authenticate HIDDEN --authenticate=HIDDEN"),
            (&["--command", "hello 2 auth u secret"], "--command 'hello 2 auth HIDDEN'"),
            (&["--command=AUTH secret"], "'--command=AUTH HIDDEN'"),
            (&["--command", "GET oauth x", "-wadd", "-Pmeta", "all"], "--command 'GET oauth x' -wadd -Pmeta all"),
            (&["", "it's", "a\nb"], r"'' 'it'\''s' 'a\nb'"),
        ];
        for (words, expected) in cases {
            assert_eq!(command_line(words.iter().map(|word| word.to_string())), format!("ostia-loadtest {expected}"));
        }
    }

    #[test]
    fn a_date_is_in_utc() {
        assert_eq!(date(Duration::from_secs(1_799_098_425)), "2027-01-04T21:33:45Z");
    }
}
