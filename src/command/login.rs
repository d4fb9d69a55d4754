//! Logging in.

use super::Context;
use crate::instance::{Client, Counter};

/// Lets the client in if the password file has this user and password. A failure changes nothing.
pub fn log_in(cx: &Context, client: &Client, user: &[u8], password: &[u8]) -> bool {
    let accepted = cx.instance.config.passwords.as_ref().is_some_and(|known| known.check(user, password));
    cx.counters.count(Counter::Logins);
    if accepted {
        client.labels().get_or_insert_default().user = user.into();
        client.set_must_log_in(false);
    } else {
        // The user is not logged either: people type passwords there.
        log::debug!("connection {} from {:?} failed to log in", client.id, client.peer_address());
        cx.counters.count(Counter::LoginsFailed);
    }
    accepted
}
