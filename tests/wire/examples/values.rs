//! The values that differ between a page and a run: ports, CAS values, times and the like.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use time::{Date, Month, UtcDateTime};

/// How far a time in a reply may lie behind the clock, on a crowded machine.
const MOST_SECONDS_AGO: i64 = 30;

enum Kind {
    Range(RangeInclusive<u64>),
    Now,
    Cas,
    Number,
}

#[derive(Default)]
pub struct Values {
    /// For each port and CAS value that the page shows, the one of this run.
    actual: HashMap<String, String>,
    /// The values that vary in the current block.
    varying: Vec<(String, Kind)>,
}

impl Values {
    pub fn bind(&mut self, shown: &str, actual: String) {
        self.actual.insert(shown.into(), actual);
    }

    pub fn start_block(&mut self, varies: &[(&str, &str)], lines: &[&str]) {
        let read = |&(shown, kind): &(&str, &str)| {
            assert!(lines.iter().any(|line| find_whole(line, shown).is_some()), "the block does not show {shown}");
            let bound = |text: &str| text.parse().expect("a range of integers");
            let kind = match (kind, kind.split_once("..")) {
                ("now", _) => Kind::Now,
                ("cas", _) => Kind::Cas,
                ("number", _) => Kind::Number,
                (_, Some((low, high))) => Kind::Range(bound(low)..=bound(high)),
                _ => panic!("unknown kind: {kind}"),
            };
            let plausible = if let Kind::Now = kind { unix_time(shown).is_some() } else { kind.admits(shown) };
            assert!(plausible, "{shown} is not of its own kind");
            (shown.into(), kind)
        };
        self.varying = varies.iter().map(read).collect();
    }

    /// `line` with this run's ports and CAS values.
    pub fn fill(&self, line: &str) -> String {
        let runs = line.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let runs = runs.map(|run| str::from_utf8(run).expect("it is cut beside ASCII digits"));
        runs.map(|run| self.actual.get(run).map_or(run, String::as_str)).collect()
    }

    /// Whether `got` is the line that the page shows.
    pub fn matches(&mut self, shown: &str, got: &str) -> bool {
        let unbound = self.varying.iter().filter(|(value, _)| !self.actual.contains_key(value));
        let found = unbound.filter_map(|(value, kind)| Some((find_whole(shown, value)?, value.clone(), kind)));
        let Some((at, value, kind)) = found.min_by_key(|(at, ..)| *at) else {
            return self.fill(shown) == got;
        };
        let Some(got) = got.strip_prefix(&self.fill(&shown[..at])) else { return false };
        let len = match kind {
            Kind::Now => value.len(),
            _ => got.bytes().take_while(|byte| byte.is_ascii_digit() || *byte == b'.').count(),
        };
        let Some((actual, rest)) = got.split_at_checked(len) else { return false };
        if !kind.admits(actual) {
            return false;
        }
        if let Kind::Cas = kind {
            self.bind(&value, actual.into());
        }
        self.matches(&shown[at + value.len()..], rest)
    }
}

impl Kind {
    fn admits(&self, text: &str) -> bool {
        let now = UtcDateTime::now().unix_timestamp();
        match self {
            Kind::Range(range) => text.parse().is_ok_and(|number| range.contains(&number)),
            // The server's clock is monotonic, so it may round to the next second.
            Kind::Now => unix_time(text).is_some_and(|time| (now - MOST_SECONDS_AGO..=now + 1).contains(&time)),
            Kind::Cas => text.parse::<u64>().is_ok(),
            Kind::Number => text.parse::<f64>().is_ok(),
        }
    }
}

/// Where `value` first stands in `line`, other than as part of a longer number.
fn find_whole(line: &str, value: &str) -> Option<usize> {
    let numeric = |character: char| character.is_ascii_digit() || character == '.';
    let mut places = line.match_indices(value).map(|(at, _)| at);
    places.find(|&at| !line[..at].ends_with(numeric) && !line[at + value.len()..].starts_with(numeric))
}

/// Reads a Unix time, or a date such as `2027-01-04T09:30:00`.
fn unix_time(text: &str) -> Option<i64> {
    let Some((year, rest)) = text.split_once('-') else { return text.parse().ok() };
    let parts: Vec<u8> = rest.split(['-', 'T', ':']).map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let [month, day, hour, minute, second] = parts[..] else { return None };
    let date = Date::from_calendar_date(year.parse().ok()?, Month::try_from(month).ok()?, day).ok()?;
    Some(date.with_hms(hour, minute, second).ok()?.as_utc().unix_timestamp())
}
