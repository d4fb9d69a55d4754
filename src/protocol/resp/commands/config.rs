//! `CONFIG`: the settings that can change, and beside them those that are fixed at the start.

use super::info::{tcp_addresses, tcp_port};
use super::scan::pattern;
use crate::command::number;
use crate::instance::Instance;
use crate::instance::broker::EventClasses;
use crate::instance::settings::{EVICTION_POLICY, MEMORY_LIMIT, SETTINGS, Setting, Values};
use crate::protocol::resp::call::{Args, Call, is, keyword};
use crate::protocol::resp::error::{Error, Outcome, SYNTAX, quoted};
use crate::store::DATABASES;

const SIZE_UNITS: [(&str, i64); 8] = [
    ("", 1),
    ("b", 1),
    ("k", 1000),
    ("kb", 1 << 10),
    ("m", 1_000_000),
    ("mb", 1 << 20),
    ("g", 1_000_000_000),
    ("gb", 1 << 30),
];

type Fixed = (&'static str, fn(&Instance) -> String);

/// Under Redis's names, or else those of the flags.
const FIXED: [Fixed; 12] = [
    ("databases", |_| DATABASES.to_string()),
    ("bind", hosts),
    ("port", |instance| tcp_port(instance).to_string()),
    ("tcp-backlog", |instance| instance.config.backlog.to_string()),
    ("io-threads", |instance| instance.config.loops.to_string()),
    ("proto-max-bulk-len", |instance| instance.store.value_limit().to_string()),
    ("appendonly", |_| yes_no(false)),
    ("save", save_rule),
    ("disable-flush-all", |instance| yes_no(!instance.config.allow_flush)),
    ("disable-dumping", |instance| yes_no(!instance.config.allow_dumps)),
    ("enable-shutdown", |instance| yes_no(instance.config.allow_shutdown)),
    ("no-scripts", |instance| yes_no(!instance.config.allow_scripts)),
];

fn yes_no(is_yes: bool) -> String {
    if is_yes { "yes" } else { "no" }.into()
}

fn hosts(instance: &Instance) -> String {
    let mut hosts: Vec<_> = tcp_addresses(instance).map(|address| address.ip().to_string()).collect();
    hosts.sort();
    hosts.dedup();
    hosts.join(" ")
}

fn save_rule(instance: &Instance) -> String {
    let save_every = instance.config.snapshot.as_ref().and_then(|snapshot| snapshot.save_every);
    save_every.map_or(String::new(), |every| format!("{} 0", every.as_secs()))
}

pub fn show(setting: &Setting, value: i64) -> String {
    if let Values::EventClasses = setting.values {
        return EventClasses(value as u16).to_string();
    }
    let names = if let Values::Names(names) = setting.values { names } else { &[] };
    names.iter().find(|(_, meant)| *meant == value).map_or(value.to_string(), |(name, _)| (*name).into())
}

pub fn parse(setting: &Setting, word: &[u8]) -> Result<i64, String> {
    let value = match setting.values {
        Values::Numbers(_) => number::canonical(word).ok_or("argument couldn't be parsed into an integer")?,
        Values::Bytes => {
            let (digits, unit) = word.split_at(word.iter().take_while(|byte| byte.is_ascii_digit()).count());
            let count = number::unsigned(digits).and_then(|count| i64::try_from(count).ok());
            let bytes = count.zip(keyword(unit, &SIZE_UNITS)).and_then(|(count, unit)| count.checked_mul(unit));
            bytes.ok_or("argument must be a memory value")?
        }
        Values::EventClasses => EventClasses::parse(word)?.0.into(),
        Values::Names(names) => keyword(word, names).ok_or_else(|| {
            let names: Vec<_> = names.iter().map(|(name, _)| *name).collect();
            format!("argument(s) must be one of the following: {}", names.join(", "))
        })?,
    };
    match setting.values.range() {
        range if range.contains(&value) => Ok(value),
        range => Err(format!("argument must be between {} and {} inclusive", range.start(), range.end())),
    }
}

pub fn get(call: &mut Call, args: Args) -> Outcome {
    let instance = call.cx.instance;
    let names = SETTINGS.iter().map(|setting| setting.name).chain(FIXED.iter().map(|&(name, _)| name));
    let value = |at: usize| match SETTINGS.get(at) {
        Some(setting) => show(setting, (setting.read)(instance)),
        None => FIXED[at - SETTINGS.len()].1(instance),
    };
    let (mut left, mut chosen): (Vec<_>, _) = (names.enumerate().collect(), Vec::new());
    for &word in &args[2..] {
        // A client looks for the name as it wrote it.
        if let Some(place) = left.iter().position(|(_, name)| is(word, name)) {
            chosen.push((word, value(left.remove(place).0)));
        } else {
            let pattern = pattern(&word.to_ascii_lowercase())?;
            let matching = left.extract_if(.., |(_, name)| pattern.matches(name.as_bytes()));
            chosen.extend(matching.map(|(at, name)| (name.as_bytes(), value(at))));
        }
    }
    call.out.map(chosen.len());
    for (name, value) in chosen {
        call.out.bulk(name);
        call.out.bulk(value);
    }
    Ok(())
}

fn failed(name: &str, reason: &str) -> Error {
    format!("ERR CONFIG SET failed (possibly related to argument '{name}') - {reason}").into()
}

/// The changes that the words ask for, in the order of the table. A fixed setting may be given the value that it has.
fn changes(instance: &Instance, words: Args) -> Outcome<Vec<(&'static Setting, i64)>> {
    let (pairs, []) = words.as_chunks() else { return Err(SYNTAX) };
    let mut changes = Vec::<(&Setting, i64)>::new();
    for &[name, word] in pairs {
        if let Some(setting) = Setting::named(name) {
            if changes.iter().any(|(earlier, _)| earlier.name == setting.name) {
                return Err(failed(setting.name, "duplicate parameter"));
            }
            changes.push((setting, parse(setting, word).map_err(|reason| failed(setting.name, &reason))?));
            continue;
        }
        match FIXED.iter().find(|(known, _)| is(name, known)) {
            Some((_, value)) if is(word, &value(instance)) => {}
            Some((name, _)) => return Err(failed(name, "can't set immutable config")),
            None => {
                let name = quoted(name);
                return Err(format!("ERR Unknown option or number of arguments for CONFIG SET - '{name}'").into());
            }
        }
    }
    changes.sort_by_key(|&(setting, _)| std::ptr::from_ref(setting));
    Ok(changes)
}

fn restore(instance: &Instance, old: Vec<(&Setting, i64)>) {
    for (setting, value) in old {
        if let Err(reason) = (setting.write)(instance, value) {
            log::warn!("cannot set {} back to {}: {reason}", setting.name, show(setting, value));
        }
    }
}

/// Makes all the changes or none.
pub fn set(call: &mut Call, args: Args) -> Outcome {
    let (instance, mut old) = (call.cx.instance, Vec::new());
    let changes = changes(instance, &args[2..])?;
    // A transaction may be undone, and what a lower limit or another policy evicts cannot be.
    let mut names = changes.iter().map(|(setting, _)| setting.name);
    if let Some(name) = names.find(|name| [MEMORY_LIMIT, EVICTION_POLICY].contains(name) && call.cx.is_in_scope()) {
        return Err(failed(name, "can't be set inside a transaction"));
    }
    for &(setting, value) in &changes {
        let before = (setting.read)(instance);
        if let Err(reason) = (setting.write)(instance, value) {
            restore(instance, old);
            return Err(failed(setting.name, &reason));
        }
        old.push((setting, before));
    }
    call.cx.follow_listeners();
    call.cx.on_rollback(|instance, _| restore(instance, old));
    call.cx.on_commit(call.client, move |_, client| {
        for (setting, value) in changes {
            log::info!("connection {} has set {} to {}", client.id, setting.name, show(setting, value));
        }
    });
    call.out.ok();
    Ok(())
}

pub fn resetstat(call: &mut Call, _: Args) -> Outcome {
    call.cx.reset_statistics();
    call.out.ok();
    Ok(())
}
