//! Checks the layout that docs/architecture.md describes, by reading the source's paths.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

/// The folders whose files may use each other. The files of `command` add methods to one `Context`, which holds their
/// state. RESP's table names the handlers, and they look commands up in it.
const FOLDERS_WITH_CIRCLES: &[&str] = &["crate::command", "crate::protocol::resp", "crate::store::collection"];

/// Each module's source without comments and tests, by its path, such as `crate::store::gate`.
static MODULES: LazyLock<BTreeMap<String, String>> = LazyLock::new(|| {
    let mut modules = BTreeMap::new();
    read_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "crate", &mut modules);
    modules
});

fn read_folder(folder: &Path, parent: &str, modules: &mut BTreeMap<String, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let module = match path.file_stem().unwrap().to_str().unwrap() {
            name if name.ends_with("tests") || ["main", "simulator"].contains(&name) => continue,
            "lib" | "mod" => parent.to_owned(),
            name => format!("{parent}::{name}"),
        };
        if path.is_dir() {
            read_folder(&path, &module, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
            modules.insert(module, lines.flat_map(|line| [line, "\n"]).collect());
        }
    }
}

/// For each module, the full path of each thing that it names outside itself or imports from its children.
static PATHS: LazyLock<BTreeMap<&str, Vec<String>>> =
    LazyLock::new(|| MODULES.keys().map(|module| (module.as_str(), paths_in(module))).collect());

fn paths_in(module: &str) -> Vec<String> {
    static PATH: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?-u:\b)(?:use (\w+)|(crate|super))::((?:\w+::)*)(?:(\w+)|\{([^}]*)\})").unwrap()
    });
    let mut paths = Vec::new();
    for found in PATH.captures_iter(&MODULES[module]) {
        let [first, names] = [1, 4].map(|group| found.get(group).or(found.get(group + 1)).unwrap().as_str());
        let mut stem: Vec<_> = module.split("::").collect();
        for step in [first].into_iter().chain(found[3].split_terminator("::")) {
            match step {
                "crate" => stem.truncate(1),
                "super" => _ = stem.pop(),
                "self" => {}
                name => stem.push(name),
            }
        }
        let names = names.split(',').filter_map(|name| name.split_whitespace().next());
        paths.extend(names.map(|name| format!("{}::{name}", stem.join("::"))));
    }
    paths
}

/// The child of `folder` that a path goes through.
fn child<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    path.strip_prefix(folder)?.strip_prefix("::")?.split("::").next()
}

/// For each child of a folder, the other children that it uses, either directly or through the folder's imports.
fn uses_within(folder: &str) -> BTreeMap<String, BTreeSet<String>> {
    let homes: BTreeMap<_, _> =
        PATHS[folder].iter().filter_map(|path| Some((path.rsplit("::").next()?, child(folder, path)?))).collect();
    let mut uses = BTreeMap::<_, BTreeSet<_>>::new();
    for (module, user) in MODULES.keys().filter_map(|module| Some((module, child(folder, module)?))) {
        let used = PATHS[module.as_str()].iter().filter_map(|path| child(folder, path)).map(|name| {
            let is_module = MODULES.contains_key(&format!("{folder}::{name}"));
            homes.get(name).filter(|_| !is_module).map_or(name, |home| home)
        });
        uses.entry(user.to_owned()).or_default().extend(used.filter(|&name| name != user).map(str::to_owned));
    }
    uses
}

/// The children that are left once those that use no other, or that no other uses, are taken away again and again.
fn circles(folder: &str) -> Vec<String> {
    let mut left = uses_within(folder);
    loop {
        let is_at_an_end = |name: &&String| {
            !left[*name].iter().any(|used| left.contains_key(used)) || !left.values().any(|used| used.contains(*name))
        };
        match left.keys().find(is_at_an_end).cloned() {
            Some(name) => left.remove(&name),
            None => return left.into_keys().collect(),
        };
    }
}

#[test]
fn imports_are_found_however_they_are_written() {
    let cases = [
        ("crate", "protocol", "command"),
        ("crate::protocol", "text", "meta"),
        ("crate::protocol", "detect", "resp"),
        ("crate::protocol::resp", "script_result", "reply"),
    ];
    for (folder, user, used) in cases {
        assert!(uses_within(folder)[user].contains(used), "{user} uses {used}");
    }
}

#[test]
fn no_imports_form_a_circle() {
    let found = MODULES.keys().map(|folder| (folder.as_str(), circles(folder)));
    let found: Vec<_> =
        found.filter(|(folder, circle)| !circle.is_empty() && !FOLDERS_WITH_CIRCLES.contains(folder)).collect();
    assert_eq!(found, []);
}

#[test]
fn protocol_code_cannot_reach_a_lock_or_a_shard() {
    // Only a worker leads to them, and only an entry changes an item.
    let ways_in = Regex::new(r"(?-u)\b(Worker|Entry)\b").unwrap();
    let users = MODULES.iter().filter(|(_, code)| ways_in.is_match(code));
    let users: BTreeSet<_> = users.filter_map(|(module, _)| child("crate", module)).collect();
    assert!(users.contains("command"));
    for name in ["server", "protocol", "script"] {
        assert!(!users.contains(name), "in {name}");
    }
}
