//! A table that is aligned for a terminal and is Markdown too, or else HTML.

use std::fmt;

use super::text::{html_text, printable};

pub struct Table {
    /// How many columns, from the left, hold words. The rest hold numbers and align right.
    word_columns: usize,
    /// The heading, then the rows.
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(word_columns: usize, heading: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { word_columns, rows: vec![heading.into_iter().map(Into::into).collect()] }
    }

    pub fn push(&mut self, row: impl IntoIterator<Item = String>) {
        self.rows.push(row.into_iter().collect());
    }

    pub fn to_html(&self) -> String {
        let mut html = String::from("<table>");
        for (index, row) in self.rows.iter().enumerate() {
            let tag = if index == 0 { "th" } else { "td" };
            html += "<tr>";
            for (column, cell) in row.iter().enumerate() {
                let class = if column < self.word_columns { " class=\"words\"" } else { "" };
                html += &format!("<{tag}{class}>{}</{tag}>", html_text(cell));
            }
            html += "</tr>\n";
        }
        html + "</table>"
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let shown = |cell: &String| printable(cell).replace('|', "\\|");
        let rows: Vec<Vec<_>> = self.rows.iter().map(|row| row.iter().map(shown).collect()).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max);
        let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
        for (index, row) in rows.iter().enumerate() {
            for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
                if column < self.word_columns {
                    write!(out, "| {cell:<width$} ")?;
                } else {
                    write!(out, "| {cell:>width$} ")?;
                }
            }
            writeln!(out, "|")?;
            if index == 0 {
                for (column, &width) in widths.iter().enumerate() {
                    let end = if column < self.word_columns { '-' } else { ':' };
                    write!(out, "| {end:->width$} ")?;
                }
                writeln!(out, "|")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_are_aligned_and_stay_data() {
        let mut table = Table::new(1, ["name", "µs"]);
        table.push(["<b>&", "1234"].map(String::from));
        assert_eq!(table.to_string(), "| name |   µs |\n| ---- | ---: |\n| <b>& | 1234 |\n");
        assert!(table.to_html().contains(">&lt;b&gt;&amp;</td>"));
    }
}
