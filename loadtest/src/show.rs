//! `show`: reports a run that was saved as JSON, or two of them side by side.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::Value;

use crate::report::side_by_side::SideBySide;
use crate::report::summary::Summary;
use crate::report::text::printable;
use crate::report::{self, html};

#[derive(Args)]
pub struct Options {
    /// A run that was saved by --json or --json-out-file
    #[arg(value_name = "A.json")]
    first: PathBuf,
    /// Another, to show beside it
    #[arg(value_name = "B.json")]
    second: Option<PathBuf>,
    /// Also write a page with plots, which needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let first = read(&options.first)?;
    let Some(second) = options.second.as_deref().map(read).transpose()? else {
        report::print(&first.to_string())?;
        return report::save(&options.html, || html::one_run(&first));
    };
    let runs = SideBySide([&first, &second]);
    report::print(&runs.to_string())?;
    report::save(&options.html, || html::two_runs(&runs))
}

fn read(path: &Path) -> Result<Summary> {
    let summary = File::open(path).map_err(Into::into).and_then(|file| parse(BufReader::new(file)));
    // An error may quote the file.
    summary.map_err(|error| anyhow::anyhow!("cannot read a run from {path:?}: {}", printable(&format!("{error:#}"))))
}

fn parse(mut input: impl BufRead) -> Result<Summary> {
    const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
    if input.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
        input.consume(BYTE_ORDER_MARK.len());
    }
    let json: Value = serde_json::from_reader(input).context("it is not JSON")?;
    ensure!(json.get("programs").is_none(), "it compares servers, and `show` takes the JSON of a single load");
    ensure!(has_only_possible_numbers(&json), "it has a number that is negative or too large to be a measurement");
    serde_json::from_value(json).context("it is not this program's report of a load")
}

fn has_only_possible_numbers(json: &Value) -> bool {
    match json {
        Value::Number(number) => number.as_f64().is_some_and(|number| (0.0..=u64::MAX as f64).contains(&number)),
        Value::Array(values) => values.iter().all(has_only_possible_numbers),
        Value::Object(fields) => fields.values().all(has_only_possible_numbers),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Every field that release 0.1.0 wrote, and no other.
    fn old_run(requests_per_second: f64) -> Value {
        let figures = |name| {
            json!({
                "name": name, "requests": 100, "requests_per_second": requests_per_second, "hits": 90, "misses": 10,
                "hit_percent": 90.0, "errors": 0, "mean_us": 20.0, "max_us": 90.0,
                "percentiles": [{"percentile": 50.0, "us": 18.0}, {"percentile": 99.0, "us": 60.0}],
            })
        };
        let sample = |seconds| {
            json!({
                "seconds": seconds, "requests_per_second": requests_per_second, "errors": 0,
                "p50_us": 18.0, "p99_us": 60.0, "p99_9_us": 90.0,
            })
        };
        json!({
            "protocol": "text", "threads": 1, "connections": 50, "pipeline": 16, "rate": null, "io": "io_uring",
            "seconds": 0.2, "total": figures("total"), "commands": [figures("set"), figures("get")],
            "bytes_sent": 1, "bytes_received": 2, "unsent": 0, "broken_connections": 0, "redirections": 0,
            "longest_gap_ms": 0.1, "generator_ns_per_request": 300.0, "first_error": null,
            "timeline": [sample(0.1), sample(0.2)],
        })
    }

    fn new_run(text: &str) -> Value {
        let mut run = old_run(1000.0);
        run["about"] = json!({
            "server": text, "version": text, "address": text, "date": text, "command_line": text, "load": text,
        });
        for field in ["/io", "/first_error", "/total/name", "/commands/0/name"] {
            *run.pointer_mut(field).unwrap() = text.into();
        }
        run
    }

    fn summary(json: &Value) -> Summary {
        parse(json.to_string().as_bytes()).unwrap()
    }

    /// Every form in which runs are shown.
    fn reports(a: &Summary, b: &Summary) -> [String; 4] {
        let runs = SideBySide([a, b]);
        [a.to_string(), runs.to_string(), html::one_run(a).unwrap(), html::two_runs(&runs).unwrap()]
    }

    #[test]
    fn a_run_saved_by_the_first_release_is_shown_beside_another() {
        let [_, text, _, page] = reports(&summary(&old_run(500.0)), &summary(&new_run("new")));
        let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
        for expected in ["Server: not recorded", "Date: new", "| get | requests a second | 500 | 1000 | 2.00x |"] {
            assert!(words.contains(expected), "{expected} is not in {text}");
        }
        assert_eq!((page.matches("<svg").count(), page.contains("may have differed")), (3, true));
    }

    #[test]
    fn text_from_a_file_stays_data() {
        let run = summary(&new_run("<script>\x1b[2J\u{9b}\u{202e}\r"));
        for report in reports(&run, &run) {
            assert!(
                report.contains(r"\u{1b}[2J") && !report.contains(['\x1b', '\u{9b}', '\u{202e}', '\r']),
                "{report}"
            );
            assert!(!(report.starts_with("<!doctype") && report.contains("<script")), "{report}");
        }
    }

    #[test]
    fn extreme_figures_can_be_shown() {
        let fields =
            ["/seconds", "/threads", "/timeline/0/seconds", "/timeline/1/p99_us", "/total/percentiles/1/percentile"];
        for field in fields {
            for number in [0, 100, u64::MAX] {
                let mut run = old_run(number as f64);
                *run.pointer_mut(field).unwrap() = number.into();
                run["commands"][0]["percentiles"] = json!([]);
                let run = summary(&run);
                assert!(reports(&run, &run).iter().all(|report| report.contains("total")), "{field} of {number}");
            }
        }
    }

    #[test]
    fn another_file_is_refused_with_the_cause() {
        let cases = [
            (String::new(), "not JSON"),
            ("| command |".into(), "not JSON"),
            (r#"{"programs": []}"#.into(), "compares servers"),
            ("\u{feff}{\"ALL STATS\": {}}".into(), "missing field"),
            (old_run(-1.0).to_string(), "negative"),
            (old_run(1e300).to_string(), "too large"),
        ];
        for (text, cause) in cases {
            let error = format!("{:#}", parse(text.as_bytes()).err().unwrap());
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
