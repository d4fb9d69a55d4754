//! `SLOWLOG` and `LATENCY`: what was slow, in the shapes that Redis's clients and monitors read.

use crate::command::number;
use crate::insight::{Delay, SlowRequest};
use crate::protocol::resp::COMMANDS;
use crate::protocol::resp::call::{Args, Call, is};
use crate::protocol::resp::error::Outcome;
use crate::protocol::resp::reply::Reply;

const ENTRIES_BY_DEFAULT: usize = 10;

pub fn slowlog_get(call: &mut Call, args: Args) -> Outcome {
    let count = match args[2..] {
        [] => ENTRIES_BY_DEFAULT,
        [count] => match number::canonical(count) {
            Some(count @ -1..) => count.try_into().unwrap_or(usize::MAX),
            _ => return Err("ERR count should be greater than or equal to -1".into()),
        },
        _ => return Err(Call::subcommand_error(args)),
    };
    let entries = call.cx.instance.insight.slow_log.newest(count);
    call.out.array(entries.len());
    entries.iter().try_for_each(|entry| {
        write_entry(entry, &mut call.out);
        call.out.check_budget(0)
    })
}

/// Clients take exactly Redis's six fields, so what Redis does not record is a last word of the command.
fn write_entry(entry: &SlowRequest, out: &mut Reply) {
    let request = &entry.request;
    let requests = if entry.requests > 1 { format!(" requests={}", entry.requests) } else { String::new() };
    let (protocol, db, lock_wait_us) = (request.protocol.as_str(), entry.db, entry.lock_wait_us);
    let note = format!("(protocol={protocol} db={db} lock_wait_us={lock_wait_us}{requests})");
    let name = request.command.to_uppercase();
    let named = name.split('|').chain(request.script.as_deref()).map(str::as_bytes);
    let words: Vec<_> = named.chain(request.key.as_deref()).chain([note.as_bytes()]).collect();
    out.array(6);
    [entry.id as i64, entry.unix_secs, entry.duration_us as i64].into_iter().for_each(|number| out.int(number));
    out.array(words.len());
    words.into_iter().for_each(|word| out.bulk(word));
    out.bulk(super::clients::address(entry.peer));
    out.bulk(&entry.client_name);
}

pub fn slowlog_len(call: &mut Call, _: Args) -> Outcome {
    call.out.count(call.cx.instance.insight.slow_log.kept());
    Ok(())
}

pub fn slowlog_reset(call: &mut Call, _: Args) -> Outcome {
    call.cx.on_commit(call.client, |instance, _| instance.insight.slow_log.clear());
    call.out.ok();
    Ok(())
}

pub fn latest(call: &mut Call, _: Args) -> Outcome {
    let latest = |delay: Delay| {
        let history = call.cx.instance.insight.latency.history(delay)?;
        Some((delay.name(), *history.spikes.back()?, history.longest_ms))
    };
    let events: Vec<_> = Delay::ALL.into_iter().filter_map(latest).collect();
    call.out.array(events.len());
    for (name, spike, longest_ms) in events {
        call.out.array(4);
        call.out.bulk(name);
        [spike.unix_secs, spike.ms as i64, longest_ms as i64].into_iter().for_each(|number| call.out.int(number));
    }
    Ok(())
}

pub fn history(call: &mut Call, args: Args) -> Outcome {
    let history = Delay::named(args[2]).and_then(|delay| call.cx.instance.insight.latency.history(delay));
    let spikes = history.unwrap_or_default().spikes;
    call.out.array(spikes.len());
    for spike in spikes {
        call.out.array(2);
        [spike.unix_secs, spike.ms as i64].into_iter().for_each(|number| call.out.int(number));
    }
    Ok(())
}

pub fn reset(call: &mut Call, args: Args) -> Outcome {
    let is_named = |delay: &Delay| args.len() == 2 || args[2..].iter().any(|word| is(word, delay.name()));
    let has_spikes = |delay: &Delay| call.cx.instance.insight.latency.history(*delay).is_some();
    let delays: Vec<_> = Delay::ALL.into_iter().filter(is_named).filter(has_spikes).collect();
    call.out.count(delays.len());
    call.cx.on_commit(call.client, |instance, _| {
        delays.into_iter().for_each(|delay| _ = instance.insight.latency.forget(delay));
    });
    Ok(())
}

/// A command's name stands for its subcommands too.
pub fn histogram(call: &mut Call, args: Args) -> Outcome {
    let is_named = |name: &str| {
        let parent = name.split('|').next().unwrap_or(name);
        args.len() == 2 || args[2..].iter().any(|word| is(word, name) || is(word, parent))
    };
    let named = COMMANDS.iter().filter(|command| is_named(command.name));
    let with_times = named.map(|command| (command.name, call.cx.instance.insight.command_times(command.id)));
    let timed: Vec<_> = with_times.filter(|(_, times)| times.count() > 0).collect();
    let out = &mut call.out;
    out.map(timed.len());
    for (name, times) in timed {
        out.bulk(name);
        out.map(2);
        out.bulk("calls");
        out.int(times.count() as i64);
        out.bulk("histogram_usec");
        out.map(times.cumulative().count());
        times.cumulative().flat_map(<[u64; 2]>::from).for_each(|number| out.int(number as i64));
    }
    Ok(())
}
