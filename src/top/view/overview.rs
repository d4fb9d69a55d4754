//! The first page: traffic, memory, the loops and the hot keys.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, RenderDirection, Row, Sparkline, Table};

use super::units::{bytes, count, fitted, percent};
use super::{Legend, filling_width, panel, right};
use crate::plural::quantity;
use crate::remote::Stats;
use crate::top::reading::{History, Rates, Reading};

/// Sparklines take whole numbers; this keeps the fractions of small rates.
const GRAPH_STEPS: f64 = 1000.0;

pub const LEGEND: Legend = &[
    ("up, connections", "Time since the server started, and clients connected now."),
    ("errors, slow", "Error replies and slow requests a second. Page 3 lists them."),
    (
        "Requests",
        "Commands a second. A graph has one bar for each update, the newest at the right, and `top` is its scale.",
    ),
    ("Hit ratio", "The share of the keys read since the last update that were found."),
    ("Evictions", "Live items removed a second to make room. They do harm only if the hit ratio falls."),
    ("Memory", "Items and index against -m. `in` and `out` are network bytes a second."),
    ("compression", "Without it, the same items would take this many times the memory."),
    (
        "Hit ratio by memory",
        "Recent reads as they went (`now`), and as they would go with half, twice or four times -m. If x4 is no better, memory will not help.",
    ),
    ("Loops", "Each thread's clients, and the share of its time in which it works. Near 100%, requests queue."),
    (
        "Hot keys",
        "The keys with the most requests, and the most bytes moved, a second. From a sample of about the last 10 s.",
    ),
];

pub fn draw(frame: &mut Frame, area: Rect, history: &History, reading: &Reading) {
    // Ten keys and a border where there is room.
    let hot_rows = (frame.area().height * 2 / 5).min(12);
    let [graphs, gauges, keys] = Layout::vertical([Fill(1), Length(6), Length(hot_rows)]).areas(area);

    let [requests, hits, evictions] = Layout::horizontal([Fill(1); 3]).areas(graphs);
    let now = history.points.back().copied().unwrap_or_default();
    let title = format!("Requests {}/s", count(now.requests));
    graph(frame, requests, title, Color::Cyan, history, None, |point| point.requests);
    let title = format!("Hit ratio {}", now.hit_ratio.map_or("-".into(), percent));
    graph(frame, hits, title, Color::Green, history, Some(1.0), |point| point.hit_ratio.unwrap_or(0.0));
    let title = format!("Evictions {}/s", count(now.evictions));
    graph(frame, evictions, title, Color::Red, history, None, |point| point.evictions);

    let [memory, estimate, loops] = Layout::horizontal([Fill(1); 3]).areas(gauges);
    draw_memory(frame, memory, &reading.general, now);
    draw_estimate(frame, estimate, &reading.general);
    draw_loops(frame, loops, history);

    let [left, right] = Layout::horizontal([Fill(1); 2]).areas(keys);
    let Some(hot_keys) = &reading.hot_keys else { return super::draw_hidden(frame, keys, "Hot keys") };
    draw_hot_keys(frame, left, hot_keys, "requests", count);
    draw_hot_keys(frame, right, hot_keys, "bytes", bytes);
}

/// The newest point is at the right edge. Without a `ceiling`, the graph scales to its peak.
fn graph(
    frame: &mut Frame,
    area: Rect,
    title: String,
    color: Color,
    history: &History,
    ceiling: Option<f64>,
    value: fn(&Rates) -> f64,
) {
    let visible = usize::from(area.width.saturating_sub(2));
    let values = history.points.iter().rev().take(visible).map(value);
    let peak = values.clone().fold(0.0, f64::max);
    let scale = match ceiling {
        Some(ceiling) => format!(" top {} ", percent(ceiling)),
        None => format!(" top {}/s ", count(peak)),
    };
    let top = ceiling.unwrap_or(peak).max(f64::MIN_POSITIVE);
    let sparkline = Sparkline::default()
        .data(values.map(|value| (value / top * GRAPH_STEPS) as u64))
        .max(GRAPH_STEPS as u64)
        .direction(RenderDirection::RightToLeft)
        .fg(color);
    let block = panel(title).title_bottom(scale.dim());
    frame.render_widget(sparkline, block.inner(area));
    frame.render_widget(block, area);
}

/// A label, a bar that fills the rest of a panel's line, and the share as a number.
fn gauge(area: Rect, label: String, share: f64, color: Color) -> Line<'static> {
    let share = share.clamp(0.0, 1.0);
    let number = format!("{:>7}", percent(share));
    let width = usize::from(area.width).saturating_sub(2 + label.len() + number.len());
    let filled = (share * width as f64).round() as usize;
    Line::from(vec![label.into(), "█".repeat(filled).fg(color), "·".repeat(width - filled).dim(), number.into()])
}

fn draw_memory(frame: &mut Frame, area: Rect, stats: &Stats, now: Rates) {
    let (used, limit) = (stats.count("total_malloced"), stats.count("limit_maxbytes"));
    let lines = vec![
        gauge(area, String::new(), used / limit.max(1.0), Color::Magenta),
        format!("{} of {}", bytes(used), bytes(limit)).into(),
        quantity(count(stats.count("curr_items")), "item").into(),
        format!("in {} out {}", bytes(now.bytes_in), bytes(now.bytes_out)).into(),
    ];
    let mut block = panel("Memory");
    let saved = stats.count("compression_saved_bytes");
    if saved > 0.0 {
        block = block.title_bottom(format!(" compression x{:.1} ", (used + saved) / used.max(1.0)));
    }
    frame.render_widget(Paragraph::new(lines).block(block), area);
}

fn draw_estimate(frame: &mut Frame, area: Rect, stats: &Stats) {
    let sizes = [
        ("x0.5 ", "hit_ratio_at_half_memory", Color::Blue),
        ("now  ", "hit_ratio_recent", Color::Green),
        ("x2   ", "hit_ratio_at_2x_memory", Color::Blue),
        ("x4   ", "hit_ratio_at_4x_memory", Color::Blue),
    ];
    let line = |(label, name, color): (&str, _, _)| Some(gauge(area, label.to_owned(), stats.number(name)?, color));
    let lines: Option<Vec<Line>> = sizes.into_iter().map(line).collect();
    let lines = lines.unwrap_or_else(|| vec!["no reads yet".dim().into()]);
    let block = panel("Hit ratio by memory");
    frame.render_widget(Paragraph::new(lines).block(block), area);
}

/// Where not all loops fit, the busiest are the ones worth seeing.
fn draw_loops(frame: &mut Frame, area: Rect, history: &History) {
    let mut loops: Vec<_> = history.loops.iter().enumerate().collect();
    let room = usize::from(area.height.saturating_sub(2));
    let mut title = "Loops: clients, load".to_owned();
    if loops.len() > room {
        title = format!("Busiest of {} loops", loops.len());
        loops.sort_by(|a, b| b.1.busy.total_cmp(&a.1.busy));
    }
    let lines = loops.iter().take(room).map(|(index, load)| {
        let label = format!("#{index:<2}{:>5} ", count(load.connections));
        gauge(area, label, load.busy, Color::Yellow)
    });
    let paragraph = Paragraph::new(lines.collect::<Vec<_>>());
    frame.render_widget(paragraph.block(panel(title)), area);
}

/// Keys are shown as the server lists them, percent-encoded.
fn draw_hot_keys(frame: &mut Frame, area: Rect, stats: &Stats, by: &str, unit: fn(f64) -> String) {
    let widths = [Fill(1), Length(10)];
    let rows = (1..).map_while(|rank| {
        let field = |name| format!("{by}:{rank}:{name}");
        let key = stats.text(&field("key"))?;
        let key = match stats.count(&field("db")) as u64 {
            0 => key.to_owned(),
            database => format!("[db {database}] {key}"),
        };
        let rate = format!("{}/s", unit(stats.count(&field("per_second"))));
        Some(Row::new([Line::from(fitted(&key, filling_width(area, &widths))), right(rate)]))
    });
    let table = Table::new(rows, widths);
    frame.render_widget(table.block(panel(format!("Hot keys by {by}"))), area);
}
