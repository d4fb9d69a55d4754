//! The `stats` command.

use std::io::Write;

use super::line::Words;
use super::{VERSION, reply};
use crate::command::Context;
use crate::instance::{Counter, Peak};

/// Writes all of the reply but its last line, and returns that.
pub(super) fn execute(mut words: Words, cx: &mut Context, out: &mut Vec<u8>) -> &'static [u8] {
    match words.next() {
        None => {
            general(cx, out);
            reply::END
        }
        Some(b"reset") => {
            cx.instance.reset_counters();
            cx.access.reset_tally();
            b"RESET\r\n"
        }
        Some(_) => reply::ERROR,
    }
}

fn general(cx: &mut Context, out: &mut Vec<u8>) {
    let (instance, usage, totals) = (cx.instance, cx.access.usage(), cx.instance.totals());
    let mut stat = |name: &str, value: &dyn std::fmt::Display| {
        write!(out, "STAT {name} {value}\r\n").expect("writing to memory succeeds");
    };
    stat("pid", &std::process::id());
    stat("uptime", &((cx.now().ms - instance.clock.started_ms()) / 1000));
    stat("time", &cx.now().unix_secs());
    stat("version", &VERSION);
    stat("threads", &instance.loops.len());
    stat("curr_connections", &instance.connections());
    stat("cmd_get", &(totals[Counter::GetHits] + totals[Counter::GetMisses]));
    for (name, counter) in [
        ("total_connections", Counter::ConnectionsAccepted),
        ("rejected_connections", Counter::ConnectionsRejected),
        ("cmd_set", Counter::Stores),
        ("get_hits", Counter::GetHits),
        ("get_misses", Counter::GetMisses),
        ("bytes_read", Counter::BytesRead),
        ("bytes_written", Counter::BytesWritten),
        ("conn_budget_pauses", Counter::BudgetPauses),
        ("conn_budget_closes", Counter::BudgetCloses),
    ] {
        stat(name, &totals[counter]);
    }
    stat("longest_turn_us", &totals[Peak::TurnUs]);
    stat("longest_upkeep_us", &totals[Peak::UpkeepUs]);
    stat("limit_maxbytes", &usage.limit_bytes);
    stat("bytes", &usage.item_bytes);
    stat("curr_items", &usage.items());
    stat("total_items", &usage.tally.stored);
    stat("evictions", &usage.tally.evicted);
    stat("reclaimed", &usage.tally.expired);
}
