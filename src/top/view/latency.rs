//! The third page: how long requests take, which were slow, and which failed.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};

use super::units::{count, duration, fitted, short_time};
use super::{Legend, filling_width, panel, right};
use crate::remote::Stats;
use crate::top::reading::{History, Reading};

pub const LEGEND: Legend = &[
    (
        "Latency",
        "The time within which 50%, 99% and 99.9% of a sample of requests ran, over the last ten updates. It leaves out the network and any queue.",
    ),
    ("longest turn", "The longest that a thread has been busy at a stretch, while its other clients waited."),
    (
        "Errors",
        "Error replies by protocol and kind. These counts, and the longest turn, are since the start or `stats reset`.",
    ),
    ("Unsupported", "Commands that clients sent and ostia lacks."),
    ("Slow requests", "Those over the threshold in the title, the newest first."),
    ("ago, took", "When the request ended, and how long it ran."),
    (
        "locks",
        "The part of that in which it waited for another request. If that is most of it, the cause is a script or a large command just beside it.",
    ),
    (
        "command, key",
        "Its name and first key. `pipeline` is several quick requests that were slow together, as when the machine is short of processors.",
    ),
    ("client", "Where it came from."),
];

pub fn draw(frame: &mut Frame, area: Rect, history: &History, reading: &Reading) {
    let [counts, slow] = Layout::vertical([Length((area.height / 3).max(6)), Fill(1)]).areas(area);
    let [times, errors, unsupported] = Layout::horizontal([Length(23), Fill(1), Fill(1)]).areas(counts);
    draw_times(frame, times, history, reading);
    draw_counts(frame, errors, "Errors", &reading.errors);
    draw_counts(frame, unsupported, "Unsupported", &reading.unsupported);
    draw_slow_requests(frame, slow, reading);
}

fn draw_times(frame: &mut Frame, area: Rect, history: &History, reading: &Reading) {
    let percentiles =
        [("50%", 0.5), ("99%", 0.99), ("99.9%", 0.999)].map(|(name, share)| match history.percentile_ns(share) {
            None => (name, "-".into()),
            Some(ns) if ns.is_finite() => (name, format!("≤{}", short_time(ns))),
            Some(_) => (name, "longer".into()),
        });
    let turn = ("longest turn", short_time(1000.0 * reading.general.count("longest_turn_us")));
    let rows = percentiles.into_iter().chain([turn]).map(|(name, time)| Row::new([name.into(), right(time)]));
    frame.render_widget(Table::new(rows, [Fill(1), Length(8)]).block(panel("Latency")), area);
}

/// The most frequent first.
fn draw_counts(frame: &mut Frame, area: Rect, title: &str, counts: &Stats) {
    let mut counts: Vec<_> = counts.under("").map(|(name, count)| (name, count.parse::<u64>().unwrap_or(0))).collect();
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let rows =
        counts.iter().map(|&(name, total)| Row::new([name.replacen(':', " ", 1).into(), right(count(total as f64))]));
    frame.render_widget(Table::new(rows, [Fill(1), Length(5)]).block(panel(title)), area);
}

fn draw_slow_requests(frame: &mut Frame, area: Rect, reading: &Reading) {
    let stats = &reading.slow_log;
    let widths = [Length(8), Length(6), Length(6), Length(13), Fill(1), Length(21)];
    let rows = (1..=area.height).map_while(|rank| {
        let text = |name| stats.text(&format!("{rank}:{name}"));
        let number = |name| stats.count(&format!("{rank}:{name}"));
        let ago = duration((reading.general.count("time") - number("time")) as u64);
        let times = [ago, short_time(1000.0 * number("duration_us")), short_time(1000.0 * number("lock_wait_us"))];
        let key = fitted(text("key").unwrap_or("-"), filling_width(area, &widths));
        let client = text("addr").unwrap_or("-").trim_start_matches("tcp:");
        let words = [text("command")?.into(), key, client.into()];
        Some(Row::new(times.map(right).into_iter().chain(words.map(Line::from))))
    });
    let headings = ["ago", "took", "locks"].map(right).into_iter().chain(["command", "key", "client"].map(Line::from));
    let title = match reading.latency.number("slow_threshold_us") {
        Some(us) => format!(
            "Slow requests: {} of {} or more",
            count(reading.latency.count("slow_requests")),
            short_time(1000.0 * us)
        ),
        None => "Slow requests: the log is off".into(),
    };
    let table = Table::new(rows, widths);
    frame.render_widget(table.header(Row::new(headings).bold()).block(panel(title)), area);
}
