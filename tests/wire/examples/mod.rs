//! Runs the examples of the README and of every page under `docs/`. `README.md` in this folder gives their notation.

mod netcat;
mod page;
mod reader;
mod redis_cli;
mod values;

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::transcript::Delivery;

fn pages_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).expect("a folder").map(|entry| entry.expect("an entry").path());
    let files = paths.flat_map(|path| if path.is_dir() { pages_under(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

/// Gives the number of blocks that were run, or the line and the reason of the first failure.
fn check(markdown: &str) -> Result<usize, String> {
    let blocks = page::blocks(markdown)?;
    if !blocks.is_empty() {
        reader::follow(&blocks, Delivery::Whole)?;
        reader::follow(&blocks, Delivery::Split)?;
    }
    Ok(blocks.len())
}

#[test]
fn every_example_in_the_manual_holds() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (mut blocks, mut failures) = (0, Vec::new());
    for path in pages_under(&root.join("docs")).into_iter().chain([root.join("README.md")]) {
        match check(&fs::read_to_string(&path).expect("a page")) {
            Ok(count) => blocks += count,
            Err(failure) => failures.push(format!("{}:{failure}", path.display())),
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    assert!(blocks > 0, "no page has an example");
}

#[test]
fn a_wrong_example_fails() {
    let (cli, nc) = ("$ redis-cli -p 11211\n127.0.0.1:11211>", "$ nc -C 127.0.0.1 11211");
    let cases = [
        ("", format!("{cli} INCR n\n(integer) 2"), "want \"(integer) 2\""),
        ("", format!("{cli} INCR n\n\"1\""), "got \"(integer) 1\""),
        ("", format!("{cli} INCR n"), "a reply is not shown"),
        ("", format!("{cli} MGET a b\n1) (nil)"), "a reply is not shown"),
        ("", format!("{cli} SELECT 1\nOK\n127.0.0.1:11211> PING\nPONG"), "the prompt"),
        ("", format!("{nc}\nset k 0 0 1\nv\nSTORED\nget k\nVALUE k 0 1\nw\nEND"), "want \"w\""),
        ("", format!("{nc}\nget k"), "a reply is not shown"),
        ("", "$ ls".into(), "cannot run"),
        ("<!-- varies: 5 = 2..9 -->", format!("{cli} INCR n\n(integer) 5"), "want \"(integer) 5\""),
        ("<!-- varies: 5 = 0..2 -->", format!("{cli} INCR n\n(integer) 5"), "not of its own kind"),
        ("<!-- varies: 1799055000 = now -->", format!("{cli} INCR n\n(integer) 1799055000"), "got \"(integer) 1\""),
        ("<!-- varies: 7 = number -->", format!("{cli} INCR n\n(integer) 1"), "does not show 7"),
    ];
    for (comment, block, reason) in cases {
        let outcome = check(&format!("{comment}\n```console\n{block}\n```\n"));
        assert!(outcome.as_ref().is_err_and(|failure| failure.contains(reason)), "{block}: {outcome:?}");
    }
}

#[test]
fn an_example_outside_a_console_block_fails() {
    for page in ["    $ redis-cli PING", "```text\n127.0.0.1:11211> PING\n```", "```wire\n> get k\n```"] {
        assert!(check(page).is_err(), "{page}");
    }
}
