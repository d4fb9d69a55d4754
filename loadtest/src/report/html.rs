//! One load as a page that needs no other file and runs no script.

use anyhow::Result;

use super::chart::{Lines, Scale};
use super::summary::Summary;
use crate::engine::{Outcome, Sample};

const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;color:#222;max-width:880px;margin:2em auto;padding:0 1em}\
    h2{font-size:1.1em;margin:1.6em 0 0}svg{max-width:100%;height:auto}\
    table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}\
    th,td{padding:.3em .6em;text-align:right;border-bottom:1px solid #ddd}\
    th:first-child,td:first-child{text-align:left}";

pub fn page(summary: &Summary, outcome: &Outcome) -> Result<String> {
    let over_time = |value: fn(&Sample) -> f64| {
        outcome.timeline.iter().map(|sample| (sample.seconds, value(sample))).collect::<Vec<_>>()
    };
    // A tick with no replies has no latency.
    let latency = |value| over_time(value).into_iter().filter(|point| point.1 > 0.0).collect();
    let total = outcome.stats.total();
    let nines = (0..=100).map(|step| f64::from(step) / 20.0);
    let spectrum = nines.map(|nines| (nines, total.percentile_us(100.0 - 100.0 * 0.1f64.powf(nines))));
    let charts = [
        (
            "Throughput",
            Lines {
                x: ("seconds", Scale::Linear),
                y: ("requests a second", Scale::Linear),
                series: vec![("requests", over_time(|sample| sample.requests_per_second))],
            },
        ),
        (
            "Latency over time",
            Lines {
                x: ("seconds", Scale::Linear),
                y: ("µs", Scale::Logarithmic),
                series: vec![
                    ("p50", latency(|sample| sample.p50_us)),
                    ("p99", latency(|sample| sample.p99_us)),
                    ("p99.9", latency(|sample| sample.p99_9_us)),
                ],
            },
        ),
        (
            "Latency by percentile",
            Lines {
                x: ("percentile", Scale::Nines),
                y: ("µs", Scale::Logarithmic),
                series: vec![("latency", spectrum.collect())],
            },
        ),
    ];
    let mut html = format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\
         <meta name=\"viewport\" content=\"width=device-width\">\
         <title>ostia-loadtest</title><style>{STYLE}</style>\n<h1>Load test</h1>\n<p>{}</p>\n{}\n",
        escape(&summary.remarks().join(" ")),
        summary.table().to_html()
    );
    if let Some(first) = &outcome.stats.first_error {
        html += &format!("<p>The first failed request got {}</p>\n", escape(first));
    }
    for (title, chart) in charts {
        if chart.series[0].1.len() > 1 {
            html += &format!("<h2>{title}</h2>\n{}", chart.to_svg()?);
        }
    }
    Ok(html + "</html>\n")
}

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
