//! The resource limits that flags depend on.

use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit};

/// `ulimit -v`.
pub fn is_address_space_limited() -> bool {
    getrlimit(Resource::As).current.is_some()
}

/// `-r`. Call it after a change of user, which makes the kernel forbid dumps.
pub fn allow_core_dumps() {
    let maximum = getrlimit(Resource::Core).maximum;
    let raised = setrlimit(Resource::Core, Rlimit { current: maximum, maximum })
        .and_then(|()| set_dumpable_behavior(DumpableBehavior::Dumpable));
    if let Err(error) = raised {
        log::warn!("-r: cannot allow core dumps: {error}");
    }
}
