//! Reads wire transcripts. `tests/transcripts/README.md` gives their format.

pub mod notation;
mod player;

use std::fs;
use std::path::Path;

pub use player::{Delivery, play};

/// The cases of one file.
pub struct Transcript {
    source: String,
    cases: Vec<Case>,
}

struct Case {
    name: String,
    reset: String,
    steps: Vec<Step>,
}

struct Step {
    line_number: usize,
    mark: String,
    text: String,
}

impl Transcript {
    /// Reads `tests/transcripts/<name>.wire`.
    pub fn load(name: &str) -> Transcript {
        let source = format!("tests/transcripts/{name}.wire");
        Transcript::parse(&source, &read_project_file(&source))
    }

    /// Reads `text`; failures will name `source`.
    fn parse(source: &str, text: &str) -> Transcript {
        let mut cases: Vec<Case> = Vec::new();
        let mut reset = "none";
        for (line, line_number) in text.lines().zip(1..) {
            if line.trim().is_empty() || line.starts_with('#') {
                continue;
            }
            let (mark, text) = line.split_once(' ').unwrap_or((line, ""));
            match (mark, cases.last_mut()) {
                ("reset:", _) => reset = text.trim(),
                ("===", _) => cases.push(Case { name: text.into(), reset: reset.into(), steps: Vec::new() }),
                (">" | ">>" | "$" | "<" | "<<" | "!", Some(case)) => {
                    case.steps.push(Step { line_number, mark: mark.into(), text: text.into() })
                }
                _ => panic!("{source}:{line_number}: cannot read this line"),
            }
        }
        assert!(!cases.is_empty(), "{source} has no cases");
        Transcript { source: source.into(), cases }
    }
}

fn read_project_file(path: &str) -> String {
    let full = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    fs::read_to_string(full).unwrap_or_else(|error| panic!("{path}: {error}"))
}
