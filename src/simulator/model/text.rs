//! The model's text, meta and ROMA commands.

use super::redis::set_field;
use super::{Execution, Impact, Item, Key, Value, argument};
use crate::simulator::reply::Reply;
use crate::simulator::request::Words;
use crate::simulator::scenario::ITEM_LIMIT;
use crate::simulator::shared::{Blob, Digested, number};

const NOT_A_NUMBER: &str = "CLIENT_ERROR cannot increment or decrement non-numeric value";

fn either(condition: bool, yes: &str, no: &str) -> Reply {
    Reply::line(if condition { yes } else { no })
}

/// The reply to a classic read: a miss, or flags, data and perhaps a CAS value.
fn values(name: &[u8], found: Option<(u32, Blob)>, cas: Option<u64>) -> Reply {
    let Some((flags, data)) = found else { return Reply::line("END") };
    let cas = cas.map_or(String::new(), |cas| format!(" {cas}"));
    let head = format!("VALUE {} {flags} {}{cas}", name.escape_ascii(), data.len());
    Reply::Array(vec![Reply::Line(head), Reply::Bulk(data), Reply::line("END")])
}

impl Execution<'_> {
    pub(super) fn text(&mut self, command: &Words, data: Option<&Blob>, seen: &Reply) -> Reply {
        let words = command.slices();
        match (words[0], data) {
            (b"flush_all", _) => {
                self.note(Impact::Changed);
                self.model.flush_ms = Some(self.deadline(words[1]).unwrap_or(0));
                self.model.advance_to(self.model.now_ms);
                Reply::line("OK")
            }
            (b"cache_memlimit", _) => Reply::line("OK"),
            (name, _) if name.contains(&b'_') => self.roma(command, data),
            (_, Some(data)) => self.store(&words, data),
            (_, None) => self.fetch_or_change(&words, seen),
        }
    }

    fn deadline(&self, exptime: &[u8]) -> Option<u64> {
        Some(argument::<u64>(exptime)).filter(|&secs| secs > 0).map(|secs| self.model.now_ms + 1000 * secs)
    }

    /// Collections are misses to memcached's reads.
    fn flags_and_data(&self, name: &[u8]) -> Option<(u32, Blob)> {
        Some((self.get(name)?.flags, self.string(name).ok()??))
    }

    fn fetch_or_change(&mut self, words: &[&[u8]], seen: &Reply) -> Reply {
        match *words {
            [b"get", name] => values(name, self.flags_and_data(name), None),
            [b"gets", name] => {
                let found = self.flags_and_data(name);
                let item = self.model.items.get_mut(&Key::new(0, name)).filter(|_| found.is_some());
                let is_first_read = item.as_ref().is_some_and(|item| item.cas.is_none());
                let cas = item.map(|item| *item.cas.get_or_insert(seen.cas().map_or(0, |(cas, _)| cas)));
                self.note(if is_first_read { Impact::Changed } else { Impact::None });
                values(name, found, cas)
            }
            [b"gat", exptime, name] => {
                let found = self.flags_and_data(name);
                if found.is_some() {
                    self.expire(name, self.deadline(exptime));
                }
                values(name, found, None)
            }
            [b"mg", name, b"f", b"t", b"v"] => self.flags_and_data(name).map_or(Reply::line("EN"), |(flags, data)| {
                let left_ms = self.get(name).and_then(|item| item.deadline_ms).map(|ms| ms - self.model.now_ms);
                let secs = left_ms.map_or(-1, |ms| ms.div_ceil(1000) as i64);
                Reply::Array(vec![Reply::line(format!("VA {} f{flags} t{secs}", data.len())), Reply::Bulk(data)])
            }),
            [b"mg", name, b"f", b"v"] => self.flags_and_data(name).map_or(Reply::line("EN"), |(flags, data)| {
                Reply::Array(vec![Reply::line(format!("VA {} f{flags}", data.len())), Reply::Bulk(data)])
            }),
            [b"touch", name, exptime] => either(self.expire(name, self.deadline(exptime)), "TOUCHED", "NOT_FOUND"),
            [b"delete", name] => either(self.delete(name).is_some(), "DELETED", "NOT_FOUND"),
            [b"md", name] => either(self.delete(name).is_some(), "HD", "NF"),
            [b"incr", name, _] if self.get(name).is_none() => Reply::line("NOT_FOUND"),
            [b"incr", name, by] => match self.flags_and_data(name).and_then(|(_, data)| number::<u64>(&data)) {
                Some(old) => {
                    let new = old + argument::<u64>(by);
                    self.update(name, Value::String(Blob::of(new)));
                    Reply::line(new.to_string())
                }
                None => Reply::line(NOT_A_NUMBER),
            },
            _ => panic!("the model does not know {}", words.join(&b' ').escape_ascii()),
        }
    }

    fn store(&mut self, words: &[&[u8]], data: &Blob) -> Reply {
        let name = words[1];
        let (flags, exptime, stored) = match *words {
            [b"ms", _, _, [b'F', flags @ ..], [b'T', exptime @ ..]] => (flags, exptime, "HD"),
            _ => (words[2], words[3], "STORED"),
        };
        match (words[0], self.get(name)) {
            (b"add", Some(_)) | (b"replace", None) => return Reply::line("NOT_STORED"),
            (b"cas", None) => return Reply::line("NOT_FOUND"),
            (b"cas", Some(item)) if item.cas != Some(argument(words[5])) => return Reply::line("EXISTS"),
            (command @ (b"append" | b"prepend"), _) => {
                let old = self.flags_and_data(name).filter(|(_, old)| old.len() + data.len() <= ITEM_LIMIT);
                let Some((_, old)) = old else { return Reply::line("NOT_STORED") };
                let parts = if command == b"append" { [&old[..], &data[..]] } else { [&data[..], &old[..]] };
                self.update(name, Value::String(Blob::new(parts.concat())));
            }
            _ => {
                let value = Value::String(data.clone());
                self.put(name, Item { value, flags: argument(flags), deadline_ms: self.deadline(exptime), cas: None });
            }
        }
        Reply::line(stored)
    }

    fn roma(&mut self, command: &Words, data: Option<&Blob>) -> Reply {
        let words = command.slices();
        let name = words[1];
        let other_type = |kind| Reply::line(format!("SERVER_ERROR data other than {kind}'s format already exist."));
        match (words[0], data) {
            (b"alist_push", Some(data)) => self.list(name).map_or(other_type("alist"), |mut list| {
                list.push(data.clone());
                self.put(name, Item::new(Value::List(Digested::new(list))));
                Reply::line("STORED")
            }),
            (b"alist_last", None) => self
                .list(name)
                .map_or(other_type("alist"), |mut list| values(name, list.pop().map(|last| (0, last)), None)),
            (b"map_set", Some(data)) => self.hash(name).map_or(other_type("map"), |mut fields| {
                set_field(&mut fields, &command.0[2], data);
                self.put(
                    name,
                    Item { deadline_ms: self.deadline(words[4]), ..Item::new(Value::Hash(Digested::new(fields))) },
                );
                Reply::line("STORED")
            }),
            _ => panic!("the model does not know {command:?}"),
        }
    }
}
