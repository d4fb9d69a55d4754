//! The resource limits that flags depend on.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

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
