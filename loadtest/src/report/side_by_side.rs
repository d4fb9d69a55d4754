//! Two runs beside each other, as A and B.

use std::fmt;

use super::quantity;
use super::summary::{CommandFigures, Summary};
use super::table::Table;

pub const LABELS: [&str; 2] = ["A", "B"];

pub struct SideBySide<'a>(pub [&'a Summary; 2]);

impl SideBySide<'_> {
    /// The totals, and then each command that both runs have.
    pub fn table(&self) -> Table {
        let [a, b] = self.0;
        let mut table = Table::new(2, ["command", "figure", "A", "B", "B/A"]);
        let has_one_command = a.commands.len() == 1 && b.commands.len() == 1;
        let mut pairs = vec![(&a.total, &b.total)];
        // Two commands of the user's own may have one name, so each of B's is taken once.
        let mut unpaired: Vec<_> = b.commands.iter().filter(|_| !has_one_command).collect();
        for in_a in &a.commands {
            let place = unpaired.iter().position(|in_b| in_b.name == in_a.name);
            pairs.extend(place.map(|place| (in_a, unpaired.remove(place))));
        }
        for (in_a, in_b) in pairs {
            let of_b = figures(in_b);
            for (label, in_a_value, format) in figures(in_a) {
                let Some(&(_, in_b_value, _)) = of_b.iter().find(|figure| figure.0 == label) else { continue };
                let ratio = if in_a_value > 0.0 { format!("{:.2}x", in_b_value / in_a_value) } else { String::new() };
                table.push([in_a.name.clone(), label, format(in_a_value), format(in_b_value), ratio]);
            }
        }
        table
    }

    /// What a reader should know before trusting the ratios.
    pub fn warning(&self) -> Option<&'static str> {
        match self.0.map(|run| run.about.as_ref().map(|about| &about.load)) {
            [Some(a), Some(b)] => (a != b).then_some("The two runs had different loads."),
            _ => Some("An older release saved one of these runs without its load, so the loads may have differed."),
        }
    }
}

/// A label, a value and how to write it.
type Figure = (String, f64, fn(f64) -> String);

fn figures(command: &CommandFigures) -> Vec<Figure> {
    let measure = |label: &str, value| -> Figure { (label.into(), value, quantity) };
    let mut figures = vec![measure("requests a second", command.requests_per_second)];
    figures.extend(command.hit_percent.map(|percent| measure("hits, %", percent)));
    figures.push(("errors".into(), command.errors as f64, |count| count.to_string()));
    figures.push(measure("mean µs", command.mean_us));
    figures.extend(command.percentiles.iter().map(|point| measure(&point.label(), point.us)));
    figures.push(measure("max µs", command.max_us));
    figures
}

impl fmt::Display for SideBySide<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (label, run) in LABELS.into_iter().zip(self.0) {
            writeln!(out, "Run {label}\n{}", run.heading())?;
        }
        write!(out, "{}", self.table())?;
        self.warning().map_or(Ok(()), |warning| writeln!(out, "\n{warning}"))
    }
}
