//! `-u`: gives up root.

use std::ffi::CString;

use nix::unistd::{self, Uid, User};

/// Becomes the named user, with that user's groups. As in memcached, the flag means nothing to a
/// process that is not root; some Helm charts pass it a name that does not exist.
pub fn assume(name: &str) -> Result<(), String> {
    if !Uid::effective().is_root() && !Uid::current().is_root() {
        log::debug!("not started as root, so -u has no effect");
        return Ok(());
    }
    let lookup = match (User::from_name(name), name.parse()) {
        (Ok(None), Ok(number)) => User::from_uid(Uid::from_raw(number)),
        (by_name, _) => by_name,
    };
    let user = lookup
        .map_err(|error| format!("-u: cannot look up the user {name:?}: {error}"))?
        .ok_or_else(|| format!("-u: there is no user {name:?}"))?;
    let login = CString::new(user.name).expect("a name from the C library holds no NUL");
    // The user goes last, because changing groups needs root.
    unistd::initgroups(&login, user.gid)
        .and_then(|()| unistd::setgid(user.gid))
        .and_then(|()| unistd::setuid(user.uid))
        .map_err(|error| format!("-u: cannot become the user {name:?}: {error}"))
}
