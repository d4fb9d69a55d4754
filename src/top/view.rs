//! Draws the screen. It fits 80x24, and graphs and lists grow with the terminal.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Paragraph, RenderDirection, Row, Sparkline, Table};

use super::sample::{History, Point, Stats};

/// Sparklines take whole numbers; this keeps the fractions of small rates.
const GRAPH_STEPS: f64 = 1000.0;

pub fn draw(frame: &mut Frame, label: &str, history: &History) {
    let Some(sample) = &history.latest else {
        return;
    };
    let rows = [Length(1), Fill(1), Length(6), Length(hot_rows(frame))];
    let [header, graphs, gauges, keys] = Layout::vertical(rows).areas(frame.area());
    draw_header(frame, header, label, history, &sample.general);

    let [requests, hits, evictions] = Layout::horizontal([Fill(1); 3]).areas(graphs);
    let now = history.points.back().copied().unwrap_or_default();
    let title = format!("Requests {}/s", count(now.requests));
    graph(frame, requests, title, Color::Cyan, history, None, |point| point.requests);
    let title = format!("Hit ratio {}", now.hit_ratio.map_or("-".into(), percent));
    graph(frame, hits, title, Color::Green, history, Some(1.0), |point| point.hit_ratio.unwrap_or(0.0));
    let title = format!("Evictions {}/s", count(now.evictions));
    graph(frame, evictions, title, Color::Red, history, None, |point| point.evictions);

    let [memory, estimate, loops] = Layout::horizontal([Fill(1); 3]).areas(gauges);
    draw_memory(frame, memory, &sample.general, now);
    draw_estimate(frame, estimate, &sample.general);
    draw_loops(frame, loops, history);

    let [left, right] = Layout::horizontal([Fill(1); 2]).areas(keys);
    draw_hot_keys(frame, left, &sample.hot_keys, "requests", count);
    draw_hot_keys(frame, right, &sample.hot_keys, "bytes", bytes);
}

/// Ten keys and a border where there is room.
fn hot_rows(frame: &Frame) -> u16 {
    (frame.area().height * 2 / 5).min(12)
}

fn panel(title: impl std::fmt::Display) -> Block<'static> {
    Block::bordered().title(format!(" {title} ").bold())
}

fn draw_header(frame: &mut Frame, area: Rect, label: &str, history: &History, stats: &Stats) {
    let state = match &history.trouble {
        Some(trouble) => format!("retrying: {trouble}").red().bold(),
        None => Span::from(format!(
            "up {}  {} connections",
            duration(stats.count("uptime") as u64),
            count(stats.count("curr_connections")),
        )),
    };
    let [left, right] = Layout::horizontal([Fill(1), Length(8)]).areas(area);
    let name = format!("ostia {}  ", label.escape_debug()).bold();
    frame.render_widget(Line::from(vec![name, state]), left);
    frame.render_widget(Line::from("q quits").dim().right_aligned(), right);
}

/// The newest point is at the right edge. Without a `ceiling`, the graph scales to its peak.
fn graph(
    frame: &mut Frame,
    area: Rect,
    title: String,
    color: Color,
    history: &History,
    ceiling: Option<f64>,
    value: fn(&Point) -> f64,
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

fn draw_memory(frame: &mut Frame, area: Rect, stats: &Stats, now: Point) {
    let (used, limit) = (stats.count("total_malloced"), stats.count("limit_maxbytes"));
    let lines = vec![
        gauge(area, String::new(), used / limit.max(1.0), Color::Magenta),
        format!("{} of {}", bytes(used), bytes(limit)).into(),
        format!("{} items", count(stats.count("curr_items"))).into(),
        format!("in {} out {}", bytes(now.bytes_in), bytes(now.bytes_out)).into(),
    ];
    frame.render_widget(Paragraph::new(lines).block(panel("Memory")), area);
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
    let rows = (1..).map_while(|rank| {
        let field = |name| format!("{by}:{rank}:{name}");
        let key = stats.text(&field("key"))?;
        let key = match stats.count(&field("db")) as u64 {
            0 => key.to_owned(),
            database => format!("[db {database}] {key}"),
        };
        let rate = format!("{}/s", unit(stats.count(&field("per_second"))));
        Some(Row::new([Line::from(key), Line::from(rate).right_aligned()]))
    });
    let table = Table::new(rows, [Fill(1), Length(10)]);
    frame.render_widget(table.block(panel(format!("Hot keys by {by}"))), area);
}

fn scaled(mut value: f64, step: f64, units: [&str; 5]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit < units.len() - 1 {
        value /= step;
        unit += 1;
    }
    let decimals = usize::from(value < 99.95 && (unit > 0 || value.fract() > 0.0));
    format!("{value:.decimals$}{}", units[unit])
}

fn count(value: f64) -> String {
    scaled(value, 1000.0, ["", "k", "M", "G", "T"])
}

fn bytes(value: f64) -> String {
    scaled(value.round(), 1024.0, ["B", "KiB", "MiB", "GiB", "TiB"])
}

fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

fn duration(seconds: u64) -> String {
    let (minutes, hours, days) = (seconds / 60 % 60, seconds / 3600 % 24, seconds / 86_400);
    match days {
        0 => format!("{hours}:{minutes:02}:{:02}", seconds % 60),
        _ => format!("{days}d {hours}h"),
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::super::sample::Sample;
    use super::*;

    fn stats(lines: &str) -> Stats {
        let mut stats = Stats::default();
        for (name, value) in lines.split(' ').filter_map(|pair| pair.split_once('=')) {
            stats.insert(name, value);
        }
        stats
    }

    fn two_seconds_of_history() -> History {
        let mut history = History::default();
        let taken = Instant::now();
        history.add(Sample {
            taken,
            general: stats("total_commands=1000 get_hits=100 evictions=50"),
            loops: stats("0:busy_seconds=1 0:connections=1"),
            hot_keys: Stats::default(),
        });
        history.add(Sample {
            taken: taken + Duration::from_secs(2),
            general: stats(
                "total_commands=6000 get_hits=400 get_misses=100 evictions=0 uptime=3725 \
                 total_malloced=1048576 limit_maxbytes=67108864 hit_ratio_recent=0.7 \
                 hit_ratio_at_half_memory=0.6 hit_ratio_at_2x_memory=0.8 hit_ratio_at_4x_memory=0.9",
            ),
            loops: stats("0:busy_seconds=1.5 0:connections=7"),
            hot_keys: stats("bytes:1:key=user:1 bytes:1:db=3 bytes:1:per_second=2048"),
        });
        history
    }

    fn screen(width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        let history = two_seconds_of_history();
        terminal.draw(|frame| draw(frame, "a", &history)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn every_figure_fits_80_by_24() {
        let screen = screen(80, 24);
        let expected = [
            "up 1:02:05",
            "Requests 2.5k/s",
            "Hit ratio 75.0%",
            "Evictions 0/s",
            "1.0MiB of 64.0MiB",
            "90.0%",
            "25.0%",
            "[db 3] user:1",
            "2.0KiB/s",
        ];
        for text in expected {
            assert!(screen.contains(text), "{text:?} is missing from\n{screen}");
        }
    }

    #[test]
    fn any_terminal_size_can_be_drawn() {
        for (width, height) in [(1, 1), (3, 40), (20, 5), (300, 100)] {
            assert_eq!(screen(width, height).lines().count(), usize::from(height));
        }
    }
}
