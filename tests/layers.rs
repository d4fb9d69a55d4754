//! Checks the layout that docs/architecture.md describes, by reading the source's paths.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use regex::Regex;

/// The source of each module directly in a folder, without comments and tests.
fn modules(folder: &str) -> BTreeMap<String, String> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap();
    let named = entries.map(|entry| entry.unwrap().path()).map(|path| {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        (name, source(&path))
    });
    named.filter(|(name, _)| !["lib", "main", "mod", "simulator"].contains(&name.as_str())).collect()
}

fn source(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| source(&entry.unwrap().path())).collect();
    }
    if path.ends_with("tests.rs") {
        return String::new();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    code.lines().filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| [line, "\n"]).collect()
}

/// The modules that are left once those that use no other have been taken away, again and again.
fn circles(folder: &str, path_prefix: &str) -> Vec<String> {
    let (modules, path) = (modules(folder), Regex::new(&format!(r"{path_prefix}::(\w+)")).unwrap());
    let uses = |code| path.captures_iter(code).map(|found| found[1].to_owned()).collect::<BTreeSet<_>>();
    let mut left: BTreeMap<_, _> = modules.iter().map(|(name, code)| (name.clone(), uses(code))).collect();
    assert!(left.values().any(|used| used.iter().any(|name| modules.contains_key(name))), "no import was found");
    loop {
        let is_leaf = |name: &&String| left[*name].iter().all(|used| used == *name || !left.contains_key(used));
        match left.keys().find(is_leaf).cloned() {
            Some(leaf) => left.remove(&leaf),
            None => return left.into_keys().collect(),
        };
    }
}

#[test]
fn no_imports_form_a_circle() {
    assert_eq!(circles("src", "crate"), [""; 0]);
    assert_eq!(circles("src/store", "(?:crate::store|super)"), [""; 0]);
}

#[test]
fn protocol_code_cannot_reach_a_lock_or_a_shard() {
    // Only a worker leads to them, and only an entry changes an item.
    let (modules, ways_in) = (modules("src"), Regex::new(r"\b(Worker|Entry)\b").unwrap());
    assert!(ways_in.is_match(&modules["command"]));
    for name in ["server", "protocol", "script"] {
        assert_eq!(ways_in.find(&modules[name]).map(|found| found.as_str()), None, "in {name}");
    }
}
