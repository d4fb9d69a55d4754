//! Numbers and keys in a few characters.

fn scaled(mut value: f64, step: f64, units: [&str; 5]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit < units.len() - 1 {
        value /= step;
        unit += 1;
    }
    let decimals = usize::from(value < 99.95 && (unit > 0 || value.fract() > 0.0));
    format!("{value:.decimals$}{}", units[unit])
}

pub fn count(value: f64) -> String {
    scaled(value, 1000.0, ["", "k", "M", "G", "T"])
}

pub fn bytes(value: f64) -> String {
    scaled(value.round(), 1024.0, ["B", "KiB", "MiB", "GiB", "TiB"])
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub fn duration(seconds: u64) -> String {
    let (minutes, hours, days) = (seconds / 60 % 60, seconds / 3600 % 24, seconds / 86_400);
    match days {
        0 => format!("{hours}:{minutes:02}:{:02}", seconds % 60),
        _ => format!("{days}d {hours}h"),
    }
}

pub fn short_time(ns: f64) -> String {
    scaled(ns, 1000.0, ["ns", "µs", "ms", "s", "ks"])
}

/// Keys differ at their ends as often as at their starts, so the middle goes.
pub fn fitted(text: &str, width: u16) -> String {
    let (chars, width) = (text.chars().collect::<Vec<_>>(), usize::from(width).max(1));
    if chars.len() <= width {
        return text.into();
    }
    let (start, end) = (&chars[..width / 2], &chars[chars.len() - (width - 1 - width / 2)..]);
    start.iter().chain(&['…']).chain(end).collect()
}
