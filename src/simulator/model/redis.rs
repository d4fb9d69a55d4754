//! The model's Redis commands.

use super::{Execution, Impact, Item, Key, Value, argument};
use crate::simulator::reply::Reply;
use crate::simulator::request::Words;
use crate::simulator::shared::{Blob, Digested, number};

/// A reply, or an error that ends the command early.
type Outcome<T = Reply> = Result<T, Reply>;

fn ok() -> Reply {
    Reply::line("OK")
}

fn bulk(value: Option<Blob>) -> Reply {
    value.map_or(Reply::Nil, Reply::Bulk)
}

fn wrong_type<T>() -> Outcome<T> {
    Err(Reply::error("WRONGTYPE"))
}

impl Execution<'_> {
    pub(super) fn redis(&mut self, command: &Words) -> Reply {
        let words = command.slices();
        let outcome = match words[0] {
            [b'L', ..] | b"RPUSH" | b"RPOP" => self.list_command(&words, &command.0),
            b"BLPOP" | b"BRPOP" | b"BLMOVE" => self.blocking_command(&command.0),
            [b'H', ..] => self.hash_command(&words, &command.0),
            _ => self.key_command(&words).unwrap_or_else(|| self.string_command(&words, &command.0)),
        };
        outcome.unwrap_or_else(|error| error)
    }

    pub(super) fn string(&self, name: &[u8]) -> Outcome<Option<Blob>> {
        match self.get(name).map(|item| &item.value) {
            Some(Value::String(bytes)) => Ok(Some(bytes.clone())),
            Some(_) => wrong_type(),
            None => Ok(None),
        }
    }

    pub(super) fn list(&self, name: &[u8]) -> Outcome<Vec<Blob>> {
        match self.get(name).map(|item| &item.value) {
            Some(Value::List(elements)) => Ok(elements.to_vec()),
            Some(_) => wrong_type(),
            None => Ok(Vec::new()),
        }
    }

    pub(super) fn hash(&self, name: &[u8]) -> Outcome<Vec<(Blob, Blob)>> {
        match self.get(name).map(|item| &item.value) {
            Some(Value::Hash(fields)) => Ok(fields.to_vec()),
            Some(_) => wrong_type(),
            None => Ok(Vec::new()),
        }
    }

    /// `None` if this is not one of the commands for keys of any type.
    fn key_command(&mut self, words: &[&[u8]]) -> Option<Outcome> {
        let now_ms = self.model.now_ms;
        Some(Ok(match *words {
            [b"DEL" | b"UNLINK", ref names @ ..] => {
                Reply::count(names.iter().filter_map(|name| self.delete(name)).count())
            }
            [b"EXISTS", ref names @ ..] => Reply::count(names.iter().filter_map(|name| self.get(name)).count()),
            [b"PEXPIRE", name, ms] => Reply::count(self.expire(name, Some(now_ms + argument::<u64>(ms)))),
            [b"PEXPIREAT", name, ms] => Reply::count(self.expire(name, Some(argument(ms)))),
            [b"PERSIST", name] => {
                Reply::count(self.get(name).is_some_and(|item| item.deadline_ms.is_some()) && self.expire(name, None))
            }
            [command @ (b"PTTL" | b"PEXPIRETIME"), name] => match self.get(name).map(|item| item.deadline_ms) {
                None => Reply::Int(-2),
                Some(None) => Reply::Int(-1),
                Some(Some(ms)) => Reply::count(if command == b"PTTL" { ms - now_ms } else { ms }),
            },
            [b"RENAME", from, to] => self.delete(from).map_or(Reply::error("ERR"), |item| {
                self.put(to, Item { cas: None, ..item });
                ok()
            }),
            [b"COPY", from, to, b"REPLACE"] => {
                Reply::count(self.get(from).cloned().map(|item| self.put(to, Item { cas: None, ..item })).is_some())
            }
            [b"MOVE", name, db] if self.model.items.contains_key(&Key::new(argument(db), name)) => Reply::Int(0),
            [b"MOVE", name, db] => Reply::count(
                self.delete(name).map(|item| self.put_in(argument(db), name, Item { cas: None, ..item })).is_some(),
            ),
            [command @ (b"FLUSHDB" | b"FLUSHALL")] => {
                let own = self.db;
                self.flush(|db| db == own || command == b"FLUSHALL");
                ok()
            }
            [b"WATCH", name] => {
                self.note(Impact::Changed);
                self.model.watches.entry(self.connection).or_default().keys.push(Key::new(self.db, name));
                ok()
            }
            [b"SELECT", _] => ok(),
            _ => return None,
        }))
    }

    fn string_command(&mut self, words: &[&[u8]], blobs: &[Blob]) -> Outcome {
        let (name, now_ms) = (words[1], self.model.now_ms);
        let string_at = |at: usize| Item::new(Value::String(blobs[at].clone()));
        Ok(match *words {
            [b"GET", _] => bulk(self.string(name)?),
            [b"MGET", ref names @ ..] => {
                Reply::Array(names.iter().map(|name| bulk(self.string(name).unwrap_or(None))).collect())
            }
            [b"STRLEN", _] => Reply::count(self.string(name)?.map_or(0, |bytes| bytes.len())),
            [b"GETDEL", _] => bulk(self.string(name)?.inspect(|_| drop(self.delete(name)))),
            [b"GETEX", _, b"PX", ms] => {
                let value = self.string(name)?;
                self.expire(name, Some(now_ms + argument::<u64>(ms)));
                bulk(value)
            }
            [b"SET", _, _, b"NX", ..] if self.get(name).is_some() => Reply::Nil,
            [b"SET", _, _, b"XX", ..] if self.get(name).is_none() => Reply::Nil,
            [b"SET", _, _, ref options @ ..] => {
                let reply = if options.contains(&&b"GET"[..]) { bulk(self.string(name)?) } else { ok() };
                let deadline_ms = match *options {
                    [.., b"PX", ms] => Some(now_ms + argument::<u64>(ms)),
                    [.., b"PXAT", ms] => Some(argument(ms)),
                    [.., b"KEEPTTL"] => self.get(name).and_then(|item| item.deadline_ms),
                    _ => None,
                };
                self.put(name, Item { deadline_ms, ..string_at(2) });
                reply
            }
            [b"MSETNX", ref pairs @ ..] if pairs.iter().step_by(2).any(|name| self.get(name).is_some()) => {
                Reply::Int(0)
            }
            [command @ (b"MSET" | b"MSETNX"), ..] => {
                (1..words.len()).step_by(2).for_each(|at| self.put(words[at], string_at(at + 1)));
                if command == b"MSET" { ok() } else { Reply::Int(1) }
            }
            [b"INCRBY", _, by] => {
                let old =
                    self.string(name)?.map_or(Some(0), |bytes| number::<i64>(&bytes)).ok_or(Reply::error("ERR"))?;
                let new = old + argument::<i64>(by);
                self.update(name, Value::String(Blob::of(new)));
                Reply::Int(new)
            }
            [b"APPEND", _, _] | [b"SETRANGE", _, _, _] => {
                let old = self.string(name)?.unwrap_or_else(|| Blob::of(""));
                let offset = if words[0] == b"APPEND" { old.len() } else { argument(words[2]) };
                let new = old.overwritten(offset, &blobs[blobs.len() - 1]);
                self.update(name, Value::String(new.clone()));
                Reply::count(new.len())
            }
            _ => panic!("the model does not know {blobs:?}"),
        })
    }

    fn set_list(&mut self, name: &[u8], elements: Vec<Blob>) {
        if elements.is_empty() {
            drop(self.delete(name))
        } else {
            self.update(name, Value::List(Digested::new(elements)))
        }
    }

    fn list_command(&mut self, words: &[&[u8]], blobs: &[Blob]) -> Outcome {
        let name = words[1];
        let mut list = self.list(name)?;
        let reply = match *words {
            [b"LLEN", _] => return Ok(Reply::count(list.len())),
            [b"LRANGE", _, b"0", b"-1"] => return Ok(Reply::Array(list.into_iter().map(Reply::Bulk).collect())),
            [b"LPOP" | b"RPOP" | b"LMOVE", ..] if list.is_empty() => return Ok(Reply::Nil),
            [b"LPOP", _] => Reply::Bulk(list.remove(0)),
            [b"RPOP", _] => bulk(list.pop()),
            [b"LPUSH", ..] => {
                list.splice(..0, blobs[2..].iter().rev().cloned());
                Reply::count(list.len())
            }
            [b"RPUSH", ..] => {
                list.extend_from_slice(&blobs[2..]);
                Reply::count(list.len())
            }
            [b"LSET", _, index, _] => {
                *list.get_mut(argument::<usize>(index)).ok_or(Reply::error("ERR"))? = blobs[3].clone();
                ok()
            }
            [b"LTRIM", _, first, b"-1"] => {
                self.note(Impact::Changed);
                list.drain(..list.len().min(argument(first)));
                ok()
            }
            [b"LMOVE", _, to, b"LEFT", b"RIGHT"] => {
                let (mut destination, element) = (self.list(to)?, list.remove(0));
                destination.push(element.clone());
                self.set_list(to, destination);
                Reply::Bulk(element)
            }
            _ => panic!("the model does not know {blobs:?}"),
        };
        self.set_list(name, list);
        Ok(reply)
    }

    /// It takes effect at one instant between its start and its reply. One that times out did so at its start.
    fn blocking_command(&mut self, blobs: &[Blob]) -> Outcome {
        let [name, words @ .., _] = blobs else { panic!("{blobs:?} has no timeout") };
        let plain = Words(vec![Blob::new(name[1..].to_vec())]);
        if **name == *b"BLMOVE" {
            return Ok(self.redis(&plain.with(words.iter().cloned())));
        }
        for key in words {
            if !self.list(key)?.is_empty() {
                return Ok(Reply::Array(vec![Reply::Bulk(key.clone()), self.redis(&plain.with([key.clone()]))]));
            }
        }
        Ok(Reply::Nil)
    }

    fn hash_command(&mut self, words: &[&[u8]], blobs: &[Blob]) -> Outcome {
        let name = words[1];
        let mut fields = self.hash(name)?;
        let before = fields.len();
        match *words {
            [b"HLEN", _] => return Ok(Reply::count(before)),
            [b"HGET", _, _] => return Ok(bulk(fields.into_iter().find(|pair| pair.0 == blobs[2]).map(|pair| pair.1))),
            [b"HGETALL", _] => {
                return Ok(Reply::Array(fields.into_iter().flat_map(<[Blob; 2]>::from).map(Reply::Bulk).collect()));
            }
            [b"HSET", ..] => blobs[2..].chunks(2).for_each(|pair| set_field(&mut fields, &pair[0], &pair[1])),
            [b"HDEL", ..] => {
                fields.retain(|(field, _)| !blobs[2..].contains(field));
                if fields.len() == before {
                    return Ok(Reply::Int(0));
                }
            }
            _ => panic!("the model does not know {blobs:?}"),
        }
        let reply = Reply::count(fields.len().abs_diff(before));
        if fields.is_empty() {
            drop(self.delete(name))
        } else {
            self.update(name, Value::Hash(Digested::new(fields)))
        }
        Ok(reply)
    }
}

pub(super) fn set_field(fields: &mut Vec<(Blob, Blob)>, field: &Blob, value: &Blob) {
    match fields.iter_mut().find(|(known, _)| known == field) {
        Some(pair) => pair.1 = value.clone(),
        None => fields.push((field.clone(), value.clone())),
    }
}
