//! The resource limits that flags depend on.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

/// Makes room for `needed` descriptors, or as many as allowed, and then says what is missing.
pub fn raise_open_files(needed: u64) {
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else {
        return;
    };
    if soft >= needed {
        return;
    }
    if let Err(error) = setrlimit(Resource::RLIMIT_NOFILE, needed, hard.max(needed)) {
        let reached = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
        log::warn!(
            "-c needs {needed} open files, but the limit cannot be raised above {reached} \
             ({error}); raise it with `ulimit -n` or LimitNOFILE, or lower -c"
        );
    }
}

/// `ulimit -v`.
pub fn is_address_space_limited() -> bool {
    getrlimit(Resource::RLIMIT_AS).is_ok_and(|(soft, _)| soft != RLIM_INFINITY)
}

/// `-r`. Call it after a change of user, which makes the kernel forbid dumps.
pub fn allow_core_dumps() {
    let raised = getrlimit(Resource::RLIMIT_CORE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_CORE, hard, hard))
        .and_then(|()| nix::sys::prctl::set_dumpable(true));
    if let Err(error) = raised {
        log::warn!("-r: cannot allow core dumps: {error}");
    }
}
