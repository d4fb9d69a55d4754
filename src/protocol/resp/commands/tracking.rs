//! The subcommands of `CLIENT` for client-side caching.

use std::sync::Arc;

use super::keys::permit_listing;
use super::pubsub::NO_ROOM_TO_SUBSCRIBE;
use crate::command::tracking;
use crate::instance::broker::TrackingMode::{Broadcast, Default, OptIn, OptOut};
use crate::instance::broker::{Recipient, TrackingOptions};
use crate::protocol::resp::call::{Args, Call, integer, is, keyword};
use crate::protocol::resp::error::{KEY_TOO_LONG, Outcome, SYNTAX, quoted};
use crate::store::MAX_KEY_BYTES;

#[derive(std::default::Default)]
struct TrackingArguments<'a> {
    redirect: Option<Recipient>,
    prefixes: Vec<&'a [u8]>,
    /// `BCAST`, `OPTIN`, `OPTOUT` and `NOLOOP`.
    flags: [bool; 4],
}

fn parse<'a>(call: &Call, mut words: Args<'a>) -> Outcome<TrackingArguments<'a>> {
    let mut asked = TrackingArguments::default();
    loop {
        words = match *words {
            [] => return Ok(asked),
            [option, id, ref rest @ ..] if is(option, "redirect") => {
                if asked.redirect.is_some() {
                    return Err("ERR A client can only redirect to a single other client".into());
                }
                let target = call.cx.instance.find_client(integer(id)? as u64);
                asked.redirect = Some(target.ok_or("ERR The client ID you want redirect to does not exist")?);
                rest
            }
            [option, prefix, ref rest @ ..] if is(option, "prefix") => {
                asked.prefixes.push(prefix);
                rest
            }
            [option, ref rest @ ..] => {
                let flags = [("bcast", 0), ("optin", 1), ("optout", 2), ("noloop", 3)];
                asked.flags[keyword(option, &flags).ok_or(SYNTAX)?] = true;
                rest
            }
        };
    }
}

/// The client's prefixes with the new ones, in order. A key may match only one, or it would be invalidated twice.
fn merge_prefixes(old: &[Arc<[u8]>], new: &[&[u8]]) -> Outcome<Vec<Arc<[u8]>>> {
    // Each with its place among the new ones. One that starts with another follows it, or one that starts with it too.
    let places = new.iter().enumerate().map(|(at, &prefix)| (prefix, at));
    let mut all: Vec<_> = places.chain(old.iter().map(|prefix| (&**prefix, usize::MAX))).collect();
    all.sort_unstable();
    let Some(&[mut one, mut other]) = all.windows(2).find(|pair| pair[1].0.starts_with(pair[0].0)) else {
        return Ok(all.into_iter().map(|(prefix, _)| prefix.into()).collect());
    };
    if one.1 > other.1 {
        (one, other) = (other, one);
    }
    let which = if other.1 == usize::MAX { "an existing" } else { "another provided" };
    let (one, other) = (quoted(one.0), quoted(other.0));
    Err(format!(
        "ERR Prefix '{one}' overlaps with {which} prefix '{other}'. Prefixes for a single client must not overlap."
    )
    .into())
}

fn options(call: &Call, asked: TrackingArguments) -> Outcome<TrackingOptions> {
    let TrackingArguments { redirect, prefixes, flags: [is_broadcast, opts_in, opts_out, no_loop] } = asked;
    let old = tracking::options(call.cx, call.client);
    let old_mode = old.as_ref().map(|old| old.mode);
    if !is_broadcast && !prefixes.is_empty() {
        return Err("ERR PREFIX option requires BCAST mode to be enabled".into());
    }
    if old_mode.is_some_and(|mode| (mode == Broadcast) != is_broadcast) {
        return Err("ERR You can't switch BCAST mode on/off before disabling tracking for this client, and then \
            re-enabling it with a different mode."
            .into());
    }
    let mode = match (is_broadcast, opts_in, opts_out) {
        (true, false, false) => Broadcast,
        (true, ..) => return Err("ERR OPTIN and OPTOUT are not compatible with BCAST".into()),
        (_, true, true) => return Err("ERR You can't specify both OPTIN mode and OPTOUT mode".into()),
        (_, true, _) => OptIn,
        (_, _, true) => OptOut,
        _ => Default,
    };
    if matches!((old_mode, mode), (Some(OptIn), OptOut) | (Some(OptOut), OptIn)) {
        return Err("ERR You can't switch OPTIN/OPTOUT mode before disabling tracking for this client, and then \
            re-enabling it with a different mode."
            .into());
    }
    if is_broadcast {
        // It would name every key that is written.
        permit_listing(call)?;
    }
    if prefixes.iter().any(|prefix| prefix.len() > MAX_KEY_BYTES) {
        return Err(KEY_TOO_LONG);
    }
    let bytes = prefixes.iter().map(|prefix| TrackingOptions::prefix_bytes(prefix)).sum();
    if bytes > 0 && !call.cx.instance.broker.has_room_to_subscribe(bytes) {
        return Err(NO_ROOM_TO_SUBSCRIBE);
    }
    let prefixes = match old {
        // It asks for all keys, which takes in any prefixes that it had.
        _ if is_broadcast && prefixes.is_empty() => vec![Arc::from(&b""[..])],
        old => merge_prefixes(&old.map(|old| old.prefixes).unwrap_or_default(), &prefixes)?,
    };
    Ok(TrackingOptions { mode, redirect, no_loop, prefixes })
}

pub fn tracking(call: &mut Call, args: Args) -> Outcome {
    let asked = parse(call, &args[3..])?;
    if keyword(args[2], &[("on", true), ("off", false)]).ok_or(SYNTAX)? {
        let options = options(call, asked)?;
        call.state.note_listening();
        tracking::start(call.cx, call.client, options)?;
    } else {
        tracking::stop(call.cx, call.client);
    }
    call.out.ok();
    Ok(())
}

pub fn caching(call: &mut Call, args: Args) -> Outcome {
    let Some(mode) = tracking::mode(call.cx, call.client) else {
        return Err("ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or OPTOUT \
            mode enabled"
            .into());
    };
    let (answer, needed, name) =
        keyword(args[2], &[("yes", ("YES", OptIn, "OPTIN")), ("no", ("NO", OptOut, "OPTOUT"))]).ok_or(SYNTAX)?;
    if mode != needed {
        return Err(
            format!("ERR CLIENT CACHING {answer} is only valid when tracking is enabled in {name} mode.").into()
        );
    }
    tracking::except_next(call.cx, call.client);
    call.out.ok();
    Ok(())
}

pub fn getredir(call: &mut Call, _: Args) -> Outcome {
    call.out.int(call.client.listening().shown_redirect());
    Ok(())
}

pub fn trackinginfo(call: &mut Call, _: Args) -> Outcome {
    let (options, listening) = (tracking::options(call.cx, call.client), call.client.listening());
    let (mode, is_excepted) =
        (options.as_ref().map(|options| options.mode), tracking::is_excepted(call.cx, call.client));
    let flags = [
        (mode.is_some(), "on"),
        (mode.is_none(), "off"),
        (mode == Some(Broadcast), "bcast"),
        (mode == Some(OptIn), "optin"),
        (mode == Some(OptIn) && is_excepted, "caching-yes"),
        (mode == Some(OptOut), "optout"),
        (mode == Some(OptOut) && is_excepted, "caching-no"),
        (options.as_ref().is_some_and(|options| options.no_loop), "noloop"),
        (listening.has_broken_redirect, "broken_redirect"),
    ];
    let flags: Vec<_> = flags.into_iter().filter_map(|(is_so, name)| is_so.then_some(name)).collect();
    let prefixes = options.map(|options| options.prefixes).unwrap_or_default();
    let out = &mut call.out;
    out.check_budget(prefixes.iter().map(|prefix| prefix.len()).sum())?;
    out.map(3);
    out.bulk("flags");
    out.set(flags.len());
    flags.iter().for_each(|flag| out.bulk(flag));
    out.bulk("redirect");
    out.int(listening.shown_redirect());
    out.bulk("prefixes");
    out.array(prefixes.len());
    prefixes.iter().for_each(|prefix| out.bulk(prefix));
    Ok(())
}
