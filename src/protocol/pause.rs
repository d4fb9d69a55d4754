//! Which requests a pause holds back.
//!
//! The driver knows nothing of pauses. While one is on, it is shown a connection's input only up to the first request
//! that is held. Any request that its protocol does not list as harmless counts as a write.

use super::driver::{Driver, Parsed, Protocol};
use crate::command::Context;
use crate::instance::PauseMode;

/// Looking further ahead in each turn would make a long pipeline take quadratic time.
const MOST_ADMITTED: usize = 256;

pub(super) trait Pausable: Protocol {
    /// No request before this one in the same turn has been held.
    fn is_held(&self, request: &Self::Request<'_>, held: PauseMode, cx: &Context) -> bool;
}

/// How much of the input may be served now.
pub(super) fn admitted_bytes<P: Pausable>(
    protocol: &P,
    driver: &Driver,
    input: &[u8],
    held: PauseMode,
    cx: &Context,
) -> usize {
    admitted_bytes_until(protocol, driver, input, cx, |request| protocol.is_held(request, held, cx))
}

/// How much of the input comes before the first request that `is_held`.
pub(super) fn admitted_bytes_until<P: Protocol>(
    protocol: &P,
    driver: &Driver,
    input: &[u8],
    cx: &Context,
    is_held: impl Fn(&P::Request<'_>) -> bool,
) -> usize {
    let (mut end, mut resume) = (driver.to_discard(), driver.resume());
    for _ in 0..if protocol.may_batch() { MOST_ADMITTED } else { 1 } {
        let Some(rest @ [_, ..]) = input.get(end..) else { break };
        match protocol.parse(rest, &mut std::mem::take(&mut resume), cx) {
            Parsed::Incomplete { .. } => return input.len(),
            Parsed::Complete { request, .. } if is_held(&request) => break,
            Parsed::Complete { consumed, .. } => end += consumed,
        }
    }
    end.min(input.len())
}
