//! `-u`: gives up root.

use rustix::process::{geteuid, getuid};

use crate::sys::user::User;

/// Becomes the named user, with that user's groups. As in memcached, the flag means nothing to a
/// process that is not root; some Helm charts pass it a name that does not exist.
pub fn assume(name: &str) -> Result<(), String> {
    if !geteuid().is_root() && !getuid().is_root() {
        log::debug!("not started as root, so -u has no effect");
        return Ok(());
    }
    let lookup = match (User::with_name(name), name.parse()) {
        (Ok(None), Ok(number)) => User::with_id(number),
        (by_name, _) => by_name,
    };
    let user = lookup
        .map_err(|error| format!("-u: cannot look up the user {name:?}: {error}"))?
        .ok_or_else(|| format!("-u: there is no user {name:?}"))?;
    user.assume().map_err(|error| format!("-u: cannot become the user {name:?}: {error}"))
}
