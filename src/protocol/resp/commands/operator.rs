//! ostia's own commands: `DELPREFIX` and `HOTKEYS`.

use super::keys::permit_listing;
use crate::command::prefix;
use crate::insight::RankBy;
use crate::protocol::driver::Flow;
use crate::protocol::resp::call::{Args, Call};
use crate::protocol::resp::error::Outcome;

pub fn delprefix(call: &mut Call, args: Args) -> Outcome {
    // An unset variable in the caller's code must not empty the database.
    if args[1].is_empty() {
        return Err("ERR the prefix is empty; FLUSHDB deletes every key".into());
    }
    match prefix::delete_step(call.cx, args[1])? {
        Some(deleted) => call.out.count(deleted),
        None => call.flow = Flow::Again,
    }
    Ok(())
}

pub fn hotkeys(call: &mut Call, _: Args) -> Outcome {
    permit_listing(call)?;
    call.out.map(RankBy::NAMED.len());
    for (name, measure) in RankBy::NAMED {
        let hot_keys = call.cx.instance.insight.hot_keys(measure, call.cx.now().ms);
        call.out.bulk(name);
        call.out.array(hot_keys.len());
        for hot in hot_keys {
            call.out.array(3);
            call.out.bulk(hot.key);
            call.out.int(hot.database);
            call.out.int(hot.per_second.ceil() as i64);
        }
    }
    Ok(())
}

/// The same keys in the shape of Redis 8.6's reply, as a collection of one second that is always running.
pub fn hotkeys_get(call: &mut Call, _: Args) -> Outcome {
    permit_listing(call)?;
    let (now, out) = (call.cx.now(), &mut call.out);
    let facts = [
        ("tracking-active", 1),
        ("collection-start-time-unix-ms", now.unix_ms() - 1000),
        ("collection-duration-ms", 1000),
    ];
    let rankings = [("by-requests", RankBy::Requests), ("by-net-bytes", RankBy::Bytes)];
    out.array(1);
    out.map(facts.len() + rankings.len());
    for (name, figure) in facts {
        out.bulk(name);
        out.int(figure);
    }
    for (name, measure) in rankings {
        let hot_keys = call.cx.instance.insight.hot_keys(measure, now.ms);
        out.bulk(name);
        out.array(2 * hot_keys.len());
        for hot in hot_keys {
            out.bulk(hot.key);
            out.int(hot.per_second.ceil() as i64);
        }
    }
    Ok(())
}
