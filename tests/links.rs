//! Checks that every relative link in the manual leads to a file, and to a heading in it, that exists.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;
use tempfile::TempDir;

/// The lines outside fenced blocks.
fn prose(markdown: &str) -> impl Iterator<Item = &str> {
    let mut is_fenced = false;
    markdown.lines().filter(move |line| {
        let is_fence = line.trim_start().starts_with("```");
        is_fenced ^= is_fence;
        !is_fence && !is_fenced
    })
}

/// The anchor that GitHub gives each heading. A repeated one is numbered from its second use.
fn anchors(markdown: &str) -> Vec<String> {
    let titles = prose(markdown).filter_map(|line| line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' '));
    let mut uses = HashMap::new();
    let anchor = |title: &str| {
        let mut name = title.trim().to_lowercase().replace(' ', "-");
        name.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
        let earlier = *uses.entry(name.clone()).and_modify(|count| *count += 1).or_insert(0);
        if earlier == 0 { name } else { format!("{name}-{earlier}") }
    };
    titles.map(anchor).collect()
}

/// The targets of a page's links and images, except those that name a scheme.
fn relative_links(markdown: &str) -> Vec<String> {
    // Code is matched too, so that what looks like a link inside it is passed over.
    let code_or_link = Regex::new(r"(?m)`[^`\n]*`|\]\(([^)\s]+)[^)]*\)|^\[[^\]\n]+\]: +(\S+)").unwrap();
    let text = prose(markdown).collect::<Vec<_>>().join("\n");
    let targets = code_or_link.captures_iter(&text).filter_map(|found| found.get(1).or(found.get(2)));
    targets.map(|target| target.as_str().to_owned()).filter(|target| !target.contains(':')).collect()
}

fn resolves(page: &Path, link: &str) -> bool {
    let (path, anchor) = link.split_once('#').map_or((link, None), |(path, anchor)| (path, Some(anchor)));
    let file = if path.is_empty() { page.to_owned() } else { page.parent().unwrap().join(path) };
    match anchor {
        None => file.exists(),
        Some(anchor) => fs::read_to_string(file).is_ok_and(|text| anchors(&text).iter().any(|name| name == anchor)),
    }
}

fn pages_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { pages_under(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

#[test]
fn every_link_in_the_manual_resolves() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let top_pages = ["README.md", "PERF.md", "CHANGELOG.md"].map(|name| root.join(name));
    let (mut checked, mut broken) = (0, Vec::new());
    for page in top_pages.into_iter().chain(pages_under(&root.join("docs"))) {
        for link in relative_links(&fs::read_to_string(&page).unwrap()) {
            checked += 1;
            if !resolves(&page, &link) {
                broken.push(format!("{}: {link}", page.strip_prefix(root).unwrap().display()));
            }
        }
    }
    assert!(checked > 0, "no link was found");
    assert!(broken.is_empty(), "these links lead nowhere:\n{}", broken.join("\n"));
}

#[test]
fn only_links_that_lead_nowhere_are_reported() {
    let folder = TempDir::new().unwrap();
    let other = "# Would `-m` help?\n## Twice\n## Twice\n```sh\n# A comment\n```\n";
    fs::write(folder.path().join("other.md"), other).unwrap();
    let cases: [(&str, &[&str]); 9] = [
        ("[a](other.md) [b](other.md#would--m-help) [c](other.md#twice-1)", &[]),
        ("# Here\n[a](#here) [b](#there)", &["#there"]),
        ("[a](gone.md) ![b](gone.svg \"title\")", &["gone.md", "gone.svg"]),
        ("[`code` and two\nlines](other.md#twice-2)", &["other.md#twice-2"]),
        ("[a](other.md#a-comment)", &["other.md#a-comment"]),
        ("[a]: gone.md", &["gone.md"]),
        ("[a](https://example.org/gone.md)", &[]),
        ("`calls[1](gone)`", &[]),
        ("```\ncalls[1](gone)\n```", &[]),
    ];
    let page = folder.path().join("page.md");
    for (markdown, expected) in cases {
        fs::write(&page, markdown).unwrap();
        let broken: Vec<_> = relative_links(markdown).into_iter().filter(|link| !resolves(&page, link)).collect();
        assert_eq!(broken, expected, "{markdown}");
    }
}
