//! How much memory the process may have: the least of the machine's, its cgroups' limits and its resource limits.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};

/// As of the first call. It is `usize::MAX` if nothing tells.
pub fn available_memory() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current?.try_into().ok());
        limits.into_iter().flatten().fold(available_memory_under(Path::new("/")), usize::min)
    });
    *BYTES
}

/// What the `proc` and cgroup files below `root` say.
pub fn available_memory_under(root: &Path) -> usize {
    least_under(root, "MemTotal:", Hierarchy::limit_in)
}

/// How much more the machine and its cgroups could give now, to this process or to one that it starts.
pub fn spare_memory() -> usize {
    least_under(Path::new("/"), "MemAvailable:", Hierarchy::spare_in)
}

/// Gives a figure for the cgroup in a folder.
type Measure = fn(&Hierarchy, &Path) -> Option<usize>;

/// The least of a line of `meminfo` and of the cgroups' figures.
fn least_under(root: &Path, label: &str, measure: Measure) -> usize {
    let read = |name| fs::read(root.join(name)).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let [meminfo, groups, mounts] =
        ["proc/meminfo", "proc/self/cgroup", "proc/self/mountinfo"].map(|name| read(name).unwrap_or_default());
    let cgroups =
        mounts.lines().filter_map(Hierarchy::parse).filter_map(|hierarchy| hierarchy.least(root, &groups, measure));
    cgroups.chain(machine_bytes(&meminfo, label)).min().unwrap_or(usize::MAX)
}

fn machine_bytes(meminfo: &str, label: &str) -> Option<usize> {
    let kibibytes = meminfo.lines().find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"))?;
    kibibytes.trim().parse::<usize>().ok()?.checked_mul(1024)
}

/// A mounted tree of cgroups that can limit memory.
struct Hierarchy {
    is_v2: bool,
    /// The cgroup that shows at `mount_point`. A container often sees only its own.
    top: PathBuf,
    mount_point: PathBuf,
}

impl Hierarchy {
    /// Reads a line of `mountinfo`.
    fn parse(line: &str) -> Option<Self> {
        let (mount, filesystem) = line.split_once(" - ")?;
        let is_v2 = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => true,
            ["cgroup", _, options] if names_memory(options) => false,
            _ => return None,
        };
        let mut paths = mount.split(' ').skip(3).map(|path| path.replace(r"\040", " ").replace(r"\134", r"\").into());
        Some(Self { is_v2, top: paths.next()?, mount_point: paths.next()? })
    }

    /// The lowest figure of our cgroup and of those above it. `groups` is the text of `/proc/self/cgroup`.
    fn least(&self, root: &Path, groups: &str, measure: Measure) -> Option<usize> {
        let ours = groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            if self.is_v2 { controllers.is_empty() } else { names_memory(controllers) }.then_some(Path::new(path))
        })?;
        let mount_point = root.join(self.mount_point.strip_prefix("/").ok()?);
        let folders = ours.strip_prefix(&self.top).ok()?.ancestors().map(|group| mount_point.join(group));
        folders.filter_map(|folder| measure(self, &folder)).min()
    }

    /// Cached files count as free, since the kernel drops them to make room.
    fn spare_in(&self, folder: &Path) -> Option<usize> {
        let (usage, prefix) = if self.is_v2 { ("memory.current", "") } else { ("memory.usage_in_bytes", "total_") };
        let used: usize = fs::read_to_string(folder.join(usage)).ok()?.trim().parse().ok()?;
        let stat = fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
        let cached = stat.lines().filter_map(|line| match line.strip_prefix(prefix)?.split_once(' ')? {
            ("active_file" | "inactive_file", bytes) => bytes.parse::<usize>().ok(),
            _ => None,
        });
        Some(self.limit_in(folder)?.saturating_sub(used.saturating_sub(cached.sum())))
    }

    fn limit_in(&self, folder: &Path) -> Option<usize> {
        let read = |name| fs::read_to_string(folder.join(name)).ok();
        let number = |name| read(name)?.trim().parse().ok();
        let limits = if self.is_v2 {
            // Past `memory.high` the kernel all but stops a process that has nothing to swap out.
            [number("memory.max"), number("memory.high")]
        } else {
            // This one includes the cgroups above those that are mounted.
            let inherited = |line: &str| line.strip_prefix("hierarchical_memory_limit ")?.parse().ok();
            [number("memory.limit_in_bytes"), read("memory.stat").and_then(|stat| stat.lines().find_map(inherited))]
        };
        limits.into_iter().flatten().min()
    }
}

fn names_memory(list: &str) -> bool {
    list.split(',').any(|name| name == "memory")
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2: &str = "30 24 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";
    const V1: &str = "31 24 0:27 / /cpu rw - cgroup cgroup rw,cpu\n32 24 0:28 / /cg rw - cgroup cgroup rw,memory";
    const V1_CONTAINER: &str = r"32 24 0:28 /pod/a\134x2db /cg ro - cgroup cgroup rw,memory";
    const V1_UNLIMITED: &str = "9223372036854771712\n";
    const MACHINE: usize = 8 << 20;

    type Files<'a> = &'a [(&'a str, &'a str)];

    #[test]
    fn the_lowest_limit_that_applies_is_found() {
        let hybrid = format!("{V1}\n{}", V2.replace("/cg", "/unified"));
        let cases: [(&str, &str, &str, Files, usize); 11] = [
            ("no cgroups", "", "", &[], MACHINE),
            ("v2 without a limit", V2, "0::/a", &[("a/memory.max", "max\n")], MACHINE),
            ("v2 in a container", V2, "0::/", &[("memory.max", "1000\n")], 1000),
            ("v2 above the machine", V2, "0::/", &[("memory.max", "99999999999\n")], MACHINE),
            ("v2 nested", V2, "0::/a/b/c", &[("a/memory.max", "500"), ("a/b/c/memory.max", "900")], 500),
            ("v2 throttled", V2, "0::/a", &[("a/memory.max", "900"), ("a/memory.high", "700")], 700),
            ("a sibling's limit", V2, "0::/a", &[("b/memory.max", "900")], MACHINE),
            ("v1 without a limit", V1, "4:memory:/a", &[("a/memory.limit_in_bytes", V1_UNLIMITED)], MACHINE),
            ("v1 nested", &hybrid, "5:cpu:/x\n4:memory:/a/b\n0::/", &[("a/memory.limit_in_bytes", "600\n")], 600),
            ("v1 in a container", V1_CONTAINER, r"4:memory:/pod/a\x2db", &[("memory.limit_in_bytes", "800\n")], 800),
            (
                "v1 below a cgroup that is out of sight",
                V1_CONTAINER,
                r"4:memory:/pod/a\x2db",
                &[("memory.limit_in_bytes", V1_UNLIMITED), ("memory.stat", "rss 5\nhierarchical_memory_limit 300\n")],
                300,
            ),
        ];
        for (case, mounts, groups, limits, expected) in cases {
            assert_eq!(available_memory_under(system(mounts, groups, limits).path()), expected, "{case}");
        }
    }

    #[test]
    fn spare_memory_is_what_the_fullest_cgroup_has_left_and_its_cached_files() {
        let v2_stat = ("a/memory.stat", "anon 5\nactive_file 30\ninactive_file 20\n");
        let v1_stat = ("a/memory.stat", "inactive_file 1\ntotal_inactive_file 20\n");
        let cases: [(&str, &str, Files, usize); 5] = [
            ("", "", &[], 2048),
            (V2, "0::/a", &[("a/memory.max", "max"), ("a/memory.current", "800")], 2048),
            (V2, "0::/a/b", &[("a/memory.max", "900"), ("a/memory.current", "800\n"), v2_stat], 150),
            (V2, "0::/a", &[("a/memory.high", "700"), ("a/memory.current", "800")], 0),
            (
                V1,
                "4:memory:/a",
                &[("a/memory.limit_in_bytes", "900"), ("a/memory.usage_in_bytes", "800"), v1_stat],
                120,
            ),
        ];
        for (mounts, groups, files, expected) in cases {
            let root = system(mounts, groups, files);
            assert_eq!(least_under(root.path(), "MemAvailable:", Hierarchy::spare_in), expected, "{files:?}");
        }
    }

    fn system(mounts: &str, groups: &str, cgroup_files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        };
        write("proc/meminfo", "MemTotal:       8192 kB\nMemFree: 1 kB\nMemAvailable: 2 kB\n");
        write("proc/self/mountinfo", mounts);
        write("proc/self/cgroup", groups);
        cgroup_files.iter().for_each(|(name, text)| write(&format!("cg/{name}"), text));
        root
    }
}
