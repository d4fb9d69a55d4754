//! Draws the screen. Each page fits 80x24, and graphs and lists grow with the terminal.

mod latency;
mod overview;
mod prefixes;
#[cfg(test)]
mod tests;
mod units;

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Paragraph, Wrap};

use super::reading::{History, Reading};
use crate::plural::quantity;
use units::{count, duration};

/// Each figure of a page, by the words that the screen has for it, and what it means.
type Legend = &'static [(&'static str, &'static str)];

pub const PAGES: [(&str, Legend); 3] =
    [("Overview", overview::LEGEND), ("Prefixes", prefixes::LEGEND), ("Latency and errors", latency::LEGEND)];

/// What the keyboard has chosen.
#[derive(Default)]
pub struct View {
    pub page: usize,
    /// Whether the page's legend is shown in its place.
    pub explains: bool,
    /// How often another order of the prefixes has been asked for.
    pub order: usize,
}

impl View {
    pub fn draw(&self, frame: &mut Frame, label: &str, history: &History) {
        let Some(reading) = &history.latest else { return };
        let [header, body, footer] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(frame.area());
        draw_header(frame, header, label, history, reading);
        self.draw_footer(frame, footer);
        match self.page {
            _ if self.explains => draw_legend(frame, body, PAGES[self.page].1),
            0 => overview::draw(frame, body, history, reading),
            1 => prefixes::draw(frame, body, reading, self.order),
            _ => latency::draw(frame, body, history, reading),
        }
    }

    fn draw_footer(&self, frame: &mut Frame, area: Rect) {
        let tabs = PAGES.iter().enumerate().map(|(at, (name, _))| {
            let tab = Span::from(format!(" {} {name} ", at + 1));
            if at == self.page { tab.reversed() } else { tab }
        });
        let keys = if self.explains { "? goes back  q quits" } else { "? explains  q quits" };
        frame.render_widget(Line::from(keys).dim().right_aligned(), area);
        frame.render_widget(Line::from_iter(tabs), area);
    }
}

fn draw_header(frame: &mut Frame, area: Rect, label: &str, history: &History, reading: &Reading) {
    let mut spans = vec![format!("ostia {}  ", label.escape_debug()).bold()];
    if let Some(trouble) = &history.trouble {
        spans.push(format!("retrying: {trouble}").red().bold());
    } else {
        let (stats, now) = (&reading.general, history.points.back().copied().unwrap_or_default());
        let (uptime, connections) = (duration(stats.count("uptime") as u64), count(stats.count("curr_connections")));
        spans.push(format!("up {uptime}  {}", quantity(connections, "connection")).into());
        for (rate, name) in [(now.errors, "errors"), (now.slow_requests, "slow")] {
            let span = Span::from(format!("  {} {name}/s", count(rate)));
            spans.push(if rate > 0.0 { span.red() } else { span });
        }
    }
    frame.render_widget(Line::from(spans), area);
}

fn draw_legend(frame: &mut Frame, area: Rect, legend: Legend) {
    let lines = legend.iter().map(|(name, meaning)| Line::from(vec![name.bold(), ": ".into(), (*meaning).into()]));
    let text = Paragraph::new(lines.collect::<Vec<_>>()).wrap(Wrap { trim: true });
    frame.render_widget(text.block(panel("What the figures mean")), area);
}

fn panel(title: impl std::fmt::Display) -> Block<'static> {
    Block::bordered().title(format!(" {title} ").bold())
}

fn draw_hidden(frame: &mut Frame, area: Rect, title: &str) {
    frame.render_widget(Paragraph::new("The server hides its keys (-X).".dim()).block(panel(title)), area);
}

/// The width that a table in a panel has for the one column that fills it.
fn filling_width(area: Rect, widths: &[Constraint]) -> u16 {
    let taken = widths.iter().map(|width| if let Length(cells) = width { cells + 1 } else { 0 });
    area.width.saturating_sub(2 + taken.sum::<u16>())
}

fn right(text: impl Into<String>) -> Line<'static> {
    Line::from(text.into()).right_aligned()
}
