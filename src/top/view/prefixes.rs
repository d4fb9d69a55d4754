//! The second page: memory and traffic by key prefix.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};

use super::units::{bytes, count, fitted, percent};
use super::{Legend, draw_hidden, filling_width, panel, right};
use crate::top::reading::Reading;

pub const LEGEND: Legend = &[
    (
        "prefix",
        "A pattern learnt from the keys. `*` stands for ids and rare words. A key is counted in one row only, the most exact that fits, so `*` alone is all the rest.",
    ),
    (
        "memory",
        "What the items take, with their keys and headers. In a large cache it is estimated, and follows a change within about a minute.",
    ),
    ("share", "That as a part of all items' memory."),
    ("items", "Keys held, in all databases."),
    (
        "req/s",
        "Uses of these keys a second. A request with several keys counts for each. From a sample of about the last 10 s, like the next two.",
    ),
    (
        "hits",
        "The share of their reads that found the key, or `-` without reads. Few hits and few evictions point to expiry, or to keys that nobody stores.",
    ),
    ("evict/s", "Live items removed a second to make room, for whichever prefix."),
];

/// The names in `stats prefixes` by which rows can be sorted, and in the title.
const ORDERS: [(&str, &str); 4] = [
    ("memory_bytes", "memory"),
    ("requests_per_second", "requests"),
    ("evictions_per_second", "evictions"),
    ("items", "items"),
];

pub fn draw(frame: &mut Frame, area: Rect, reading: &Reading, order: usize) {
    let Some(stats) = &reading.prefixes else { return draw_hidden(frame, area, "Prefixes") };
    let (sorted_by, order_name) = ORDERS[order % ORDERS.len()];
    let figure = |rank: usize, name: &str| stats.count(&format!("{rank}:{name}"));
    let mut ranks: Vec<_> = (1..).map_while(|rank| Some((rank, stats.text(&format!("{rank}:pattern"))?))).collect();
    ranks.sort_by(|a, b| figure(b.0, sorted_by).total_cmp(&figure(a.0, sorted_by)));
    let memory: f64 = ranks.iter().map(|&(rank, _)| figure(rank, "memory_bytes")).sum();
    let widths = [Fill(1), Length(8), Length(6), Length(6), Length(6), Length(6), Length(7)];
    let rows = ranks.iter().map(|&(rank, pattern)| {
        let figures = [
            bytes(figure(rank, "memory_bytes")),
            percent(figure(rank, "memory_bytes") / memory.max(1.0)),
            count(figure(rank, "items")),
            count(figure(rank, "requests_per_second")),
            stats.number(&format!("{rank}:hit_ratio")).map_or("-".into(), percent),
            count(figure(rank, "evictions_per_second")),
        ];
        Row::new([Line::from(fitted(pattern, filling_width(area, &widths)))].into_iter().chain(figures.map(right)))
    });
    let headings = [Line::from(LEGEND[0].0)].into_iter().chain(LEGEND[1..].iter().map(|(name, _)| right(*name)));
    let block = panel(format!("Prefixes by {order_name}")).title_bottom(" s sorts ".dim());
    frame.render_widget(Table::new(rows, widths).header(Row::new(headings).bold()).block(block), area);
}
