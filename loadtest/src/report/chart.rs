//! Line and bar charts, as SVG text.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::quantity;

const WIDTH: u32 = 860;
const FONT: (&str, u32) = ("sans-serif", 16);
const GRID: RGBColor = RGBColor(0xe4, 0xe4, 0xe4);
/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLORS: [RGBColor; 6] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// From zero.
    Linear,
    Logarithmic,
    /// 1 is labelled 90%, 2 is 99%, and so on.
    Nines,
}

impl Scale {
    fn position(self, value: f64) -> f64 {
        if self == Self::Logarithmic { value.max(1e-3).log10() } else { value }
    }

    fn label(self, position: f64) -> String {
        match self {
            Self::Linear if position < 1e4 => format!("{}", (position * 1e3).round() / 1e3),
            Self::Linear => quantity(position),
            Self::Logarithmic => format!("{}", 10f64.powi(position.round() as i32)),
            Self::Nines => format!("{:.*}%", (position - 2.0).max(0.0) as usize, 100.0 - 100.0 * 0.1f64.powf(position)),
        }
    }

    /// The range that holds `positions`, and how many labels it gets.
    fn axis(self, positions: impl Iterator<Item = f64> + Clone) -> (std::ops::Range<f64>, usize) {
        let high = positions.clone().fold(0.0, f64::max);
        if self == Self::Linear {
            return (0.0..(high * 1.05).max(0.1), 8);
        }
        let (low, high) = (positions.fold(high, f64::min).floor(), high.ceil());
        (low..high.max(low + 1.0), (high - low).max(1.0) as usize + 1)
    }
}

pub struct Lines<'a> {
    pub x: (&'a str, Scale),
    pub y: (&'a str, Scale),
    pub series: Vec<(&'a str, Vec<(f64, f64)>)>,
}

impl Lines<'_> {
    pub fn to_svg(&self) -> Result<String> {
        let ((x_name, x_scale), (y_name, y_scale)) = (self.x, self.y);
        let place = |&(x, y): &(f64, f64)| (x_scale.position(x), y_scale.position(y));
        let points = self.series.iter().flat_map(|(_, points)| points).map(place);
        let (x_range, x_labels) = x_scale.axis(points.clone().map(|point| point.0));
        let (y_range, y_labels) = y_scale.axis(points.map(|point| point.1));
        draw(300, |area| {
            let mut chart = ChartBuilder::on(area)
                .margin(10)
                .margin_top(30)
                .margin_right(30)
                .x_label_area_size(44)
                .y_label_area_size(76)
                .build_cartesian_2d(x_range, y_range)?;
            chart
                .configure_mesh()
                .max_light_lines(0)
                .bold_line_style(GRID)
                .label_style(FONT)
                .x_desc(x_name)
                .y_desc(y_name)
                .x_labels(x_labels)
                .y_labels(y_labels)
                .x_label_formatter(&|&x| x_scale.label(x))
                .y_label_formatter(&|&y| y_scale.label(y))
                .draw()?;
            for ((_, points), color) in self.series.iter().zip(COLORS) {
                chart.draw_series(LineSeries::new(points.iter().map(place), color.stroke_width(2)))?;
            }
            if self.series.len() > 1 {
                legend(area, self.series.iter().map(|series| series.0), (86, 14))?;
            }
            Ok(())
        })
    }
}

/// Groups of horizontal bars. Each group is scaled to its longest bar.
pub struct Bars<'a> {
    pub title: &'a str,
    /// What each colour stands for.
    pub legend: Vec<&'a str>,
    pub groups: Vec<Group>,
}

pub struct Group {
    pub name: String,
    /// An index into the legend, a length and a label.
    pub bars: Vec<(usize, f64, String)>,
}

impl Bars<'_> {
    pub fn to_svg(&self) -> Result<String> {
        const TOP: i32 = 66;
        const LEFT: i32 = 150;
        const LONGEST: f64 = 520.0;
        const BAR: i32 = 16;
        const GAP: i32 = 14;
        let height = |group: &Group| group.bars.len() as i32 * BAR + GAP;
        draw((TOP + self.groups.iter().map(height).sum::<i32>()) as u32, |area| {
            area.draw_text(self.title, &text(HPos::Left), (LEFT, 18))?;
            legend(area, self.legend.iter().copied(), (LEFT, 44))?;
            let mut top = TOP;
            for group in &self.groups {
                let middle = top + (height(group) - GAP) / 2;
                area.draw_text(&group.name, &text(HPos::Right), (LEFT - 10, middle))?;
                let longest = group.bars.iter().map(|bar| bar.1).fold(f64::MIN_POSITIVE, f64::max);
                for (y, (color, length, label)) in (top..).step_by(BAR as usize).zip(&group.bars) {
                    let right = LEFT + (LONGEST * length / longest) as i32;
                    area.draw(&Rectangle::new([(LEFT, y), (right, y + BAR - 2)], COLORS[*color].filled()))?;
                    area.draw_text(label, &text(HPos::Left), (right + 6, y + BAR / 2))?;
                }
                top += height(group);
            }
            Ok(())
        })
    }
}

type Area<'a> = DrawingArea<SVGBackend<'a>, plotters::coord::Shift>;

fn draw(height: u32, contents: impl FnOnce(&Area) -> Result<()>) -> Result<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
    area.fill(&WHITE)?;
    contents(&area)?;
    area.present()?;
    drop(area);
    Ok(svg)
}

fn text(side: HPos) -> TextStyle<'static> {
    TextStyle::from(FONT).pos(Pos::new(side, VPos::Center))
}

fn legend<'a>(area: &Area, names: impl Iterator<Item = &'a str>, (left, y): (i32, i32)) -> Result<()> {
    for ((name, color), x) in names.zip(COLORS).zip((left..).step_by(95)) {
        area.draw(&Rectangle::new([(x, y - 6), (x + 12, y + 6)], color.filled()))?;
        area.draw_text(name, &text(HPos::Left), (x + 18, y))?;
    }
    Ok(())
}
