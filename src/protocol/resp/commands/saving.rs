//! Saving on request.

use crate::instance::Instance;
use crate::mailbox::LoopMessage;
use crate::protocol::driver::Flow;
use crate::protocol::resp::call::{Args, Call, is};
use crate::protocol::resp::error::{Outcome, SYNTAX};
use crate::snapshot::{SaveStatus, Snapshots};

fn snapshots(instance: &Instance) -> Outcome<&Snapshots> {
    Ok(instance.snapshots.as_deref().ok_or("ERR there is no file to save to: start the server with -e FILE")?)
}

pub fn report(instance: &Instance) -> SaveStatus {
    let started_secs = instance.clock.started_ms() as i64 / 1000;
    snapshots(instance)
        .map_or(SaveStatus { last_saved_unix_secs: started_secs, ..SaveStatus::default() }, Snapshots::report)
}

/// Returns the number that the save will have. The first loop starts it.
fn request(instance: &Instance, snapshots: &Snapshots) -> u64 {
    let number = snapshots.request();
    instance.loops[0].mailbox.send(LoopMessage::Upkeep);
    number
}

pub fn save(call: &mut Call, _: Args) -> Outcome {
    let snapshots = snapshots(call.cx.instance)?;
    let awaited = call.cx.resume().unwrap_or_else(|| request(call.cx.instance, snapshots));
    match snapshots.report_or_wake(awaited, call.cx.wake_handle()) {
        None => {
            call.cx.suspend_repeatable(awaited, 0);
            call.flow = Flow::Park;
        }
        Some(SaveStatus { last_error: Some(message), .. }) => return Err(format!("ERR {message}").into()),
        _ => call.out.ok(),
    }
    Ok(())
}

pub fn bgsave(call: &mut Call, args: Args) -> Outcome {
    let may_wait = match args[1..] {
        [] => false,
        [option] if is(option, "schedule") => true,
        _ => return Err(SYNTAX),
    };
    let snapshots = snapshots(call.cx.instance)?;
    // As in Redis. A transaction may be run twice, and must not meet its own save.
    let (is_busy, is_nested) = (snapshots.is_busy(), call.cx.is_in_scope());
    if is_busy && !may_wait && !is_nested {
        return Err("ERR Background save already in progress".into());
    }
    request(call.cx.instance, snapshots);
    call.out.status(if is_busy || is_nested { "Background saving scheduled" } else { "Background saving started" });
    Ok(())
}

pub fn lastsave(call: &mut Call, _: Args) -> Outcome {
    call.out.int(report(call.cx.instance).last_saved_unix_secs);
    Ok(())
}
