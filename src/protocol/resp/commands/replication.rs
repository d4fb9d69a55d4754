//! What a primary that has no replicas answers to Redis's questions about them.

use super::expiry::timeout_ms;
use crate::clock::Deadline;
use crate::instance::Interruption;
use crate::protocol::driver::Flow;
use crate::protocol::resp::call::{Args, Call, integer};
use crate::protocol::resp::error::Outcome;

pub fn role(call: &mut Call, _: Args) -> Outcome {
    call.out.array(3);
    call.out.bulk("master");
    call.out.int(0);
    call.out.array(0);
    Ok(())
}

/// `READONLY` and `READWRITE` say whether a client will read from replicas. A primary serves it either way.
pub fn read_mode(call: &mut Call, _: Args) -> Outcome {
    call.out.ok();
    Ok(())
}

/// Waiting for a replica takes the whole timeout, as none ever comes.
pub fn wait(call: &mut Call, args: Args) -> Outcome {
    let (now, client) = (call.cx.now(), call.client);
    let (replicas, timeout_ms) = (integer(args[1])?, timeout_ms(args[2], now)?);
    if replicas > 0 && !call.cx.is_in_scope() {
        let deadline = call.cx.resume().unwrap_or_else(|| {
            client.begin_block();
            if timeout_ms == 0 { Deadline::NEVER } else { Deadline(now.ms + timeout_ms) }
        });
        if !now.has_reached(deadline) && !client.is_interrupted() {
            call.cx.suspend(deadline, 0);
            call.cx.wake_at(client.connection(), deadline);
            call.flow = Flow::Park;
            return Ok(());
        }
        if client.end_block() == Some(Interruption::Error) {
            return Err(super::blocking::UNBLOCKED);
        }
    }
    call.out.int(0);
    Ok(())
}
