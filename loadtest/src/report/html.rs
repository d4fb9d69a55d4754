//! One run or two, as a page that needs no other file and runs no script.

use anyhow::Result;

use super::chart::{Lines, Scale};
use super::side_by_side::{LABELS, SideBySide};
use super::summary::Summary;
use super::text::html_text;
use crate::engine::Sample;

const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;color:#222;max-width:880px;margin:2em auto;padding:0 1em}\
    h2{font-size:1.1em;margin:1.6em 0 0}svg{max-width:100%;height:auto}\
    .runs{display:grid;grid-auto-flow:column;grid-auto-columns:1fr;gap:2em}\
    dl{display:grid;grid-template-columns:auto 1fr;gap:.2em 1em;margin:.6em 0 1.4em}\
    dt{color:#666}dd{margin:0;overflow-wrap:anywhere}\
    table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}\
    th,td{padding:.3em .6em;text-align:right;border-bottom:1px solid #ddd}.words{text-align:left}";

type Points = Vec<(f64, f64)>;

pub fn one_run(run: &Summary) -> Result<String> {
    let mut body = format!("{}{}\n{}", heading(run), run.table().to_html(), remarks(run));
    body += &throughput_chart(vec![("requests", throughput(run))])?;
    let series = vec![
        ("p50", latency(run, |sample| sample.p50_us)),
        ("p99", latency(run, |sample| sample.p99_us)),
        ("p99.9", latency(run, |sample| sample.p99_9_us)),
    ];
    body += &latency_chart("Latency over time", series)?;
    body += &percentile_chart(vec![("latency", by_percentile(run))])?;
    Ok(page("Load test", &body))
}

pub fn two_runs(runs: &SideBySide) -> Result<String> {
    let labelled = || LABELS.into_iter().zip(runs.0);
    let columns = |part: fn(&Summary) -> String| {
        let columns = labelled().map(|(label, run)| format!("<div><h2>Run {label}</h2>\n{}</div>", part(run)));
        format!("<div class=\"runs\">{}</div>\n", columns.collect::<String>())
    };
    let each = |points: fn(&Summary) -> Points| labelled().map(|(label, run)| (label, points(run))).collect();
    let mut body = columns(heading);
    body.extend(runs.warning().map(paragraph));
    body += &runs.table().to_html();
    body += &throughput_chart(each(throughput))?;
    body += &latency_chart("p99 latency over time", each(|run| latency(run, |sample| sample.p99_us)))?;
    body += &percentile_chart(each(by_percentile))?;
    body += &columns(remarks);
    Ok(page("Two load tests", &body))
}

fn page(title: &str, body: &str) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\
         <meta name=\"viewport\" content=\"width=device-width\">\
         <title>{title}</title><style>{STYLE}</style>\n<h1>{title}</h1>\n{body}</html>\n"
    )
}

fn paragraph(text: &str) -> String {
    format!("<p>{}</p>\n", html_text(text))
}

fn heading(run: &Summary) -> String {
    let facts = run.facts().map(|(name, fact)| format!("<dt>{name}</dt><dd>{}</dd>\n", html_text(&fact)));
    format!("<dl>{}</dl>\n", facts.concat())
}

fn remarks(run: &Summary) -> String {
    let first_error = run.first_error.as_ref().map(|first| paragraph(&format!("The first failed request got {first}")));
    paragraph(&run.remarks().join(" ")) + &first_error.unwrap_or_default()
}

fn throughput(run: &Summary) -> Points {
    run.timeline.iter().map(|sample| (sample.seconds, sample.requests_per_second)).collect()
}

fn latency(run: &Summary, percentile_us: fn(&Sample) -> f64) -> Points {
    // A tick with no replies has no latency.
    run.timeline.iter().map(|sample| (sample.seconds, percentile_us(sample))).filter(|point| point.1 > 0.0).collect()
}

fn by_percentile(run: &Summary) -> Points {
    // Older files have only the percentiles of the table.
    let points = if run.spectrum.is_empty() { &run.total.percentiles } else { &run.spectrum };
    points.iter().filter(|point| point.percentile < 100.0).map(|point| (point.nines(), point.us)).collect()
}

fn throughput_chart(series: Vec<(&str, Points)>) -> Result<String> {
    chart("Throughput", Lines { x: ("seconds", Scale::Linear), y: ("requests a second", Scale::Linear), series })
}

fn latency_chart(title: &str, series: Vec<(&str, Points)>) -> Result<String> {
    chart(title, Lines { x: ("seconds", Scale::Linear), y: ("µs", Scale::Logarithmic), series })
}

fn percentile_chart(series: Vec<(&str, Points)>) -> Result<String> {
    chart("Latency by percentile", Lines { x: ("percentile", Scale::Nines), y: ("µs", Scale::Logarithmic), series })
}

/// Gives nothing if there is no line to draw.
fn chart(title: &str, lines: Lines) -> Result<String> {
    if lines.series.iter().all(|(_, points)| points.len() < 2) {
        return Ok(String::new());
    }
    Ok(format!("<h2>{title}</h2>\n{}", lines.to_svg()?))
}
