//! `MULTI`, `EXEC` and `WATCH`. A transaction runs with the shards of all its keys locked.

use super::call::{Args, Call, Words};
use super::error::{Outcome, REPLY_TOO_LARGE};
use super::lookup::{Command, KeySpec, Role};
use super::parse::Bulks;
use super::reply::append_bulk;
use super::{Resp, request_limit};
use crate::command::{Context, Keys};
use crate::store::{Scope, Watch};

const MAX_QUEUED: usize = 1 << 20;
const MAX_WATCHES: usize = 1 << 16;
/// A watch here and its record in the shard.
const WATCH_BYTES: usize = 80;
const BULK_FRAMING_BYTES: usize = "$536870912\r\n\r\n".len();
/// Past this size the queue grows in small steps.
const DOUBLING_BYTES: usize = 1 << 20;
/// A reply of this size is hardly longer than the error that would replace it.
const SHORT_REPLY_BYTES: usize = 128;

#[derive(Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Watching,
    Queueing,
    /// A command was refused, so nothing more is kept and `EXEC` will fail.
    Doomed,
}

#[derive(Default)]
pub struct Transaction {
    stage: Stage,
    watches: Vec<Watch>,
    /// Each command, and where its words end in `words`.
    queue: Vec<(&'static Command, usize)>,
    words: Vec<u8>,
}

impl Transaction {
    pub fn heap_bytes(&self) -> usize {
        self.watches.capacity() * WATCH_BYTES + self.queue.capacity() * size_of::<[usize; 2]>() + self.words.capacity()
    }

    fn for_each_queued<'a>(&'a self, mut visit: impl FnMut(&'static Command, &[&'a [u8]])) {
        let (mut args, mut start) = (Words::new(), 0);
        for &(command, end) in &self.queue {
            args.clear();
            args.extend(Bulks(&self.words[std::mem::replace(&mut start, end)..end]));
            visit(command, &args);
        }
    }
}

/// Ends the watches, and returns whether all their keys were left unchanged.
fn release(watches: Vec<Watch>, cx: &mut Context) -> bool {
    let mut unchanged = true;
    for watch in watches {
        unchanged &= cx.access.shard(&watch.locator()).unwatch(watch);
    }
    unchanged
}

impl Resp {
    #[inline]
    pub(super) fn is_queueing(&self) -> bool {
        self.transaction.as_ref().is_some_and(|transaction| transaction.stage != Stage::Watching)
    }

    pub(super) fn doom_transaction(&mut self) {
        if let Some(transaction) = self.transaction.as_mut().filter(|open| open.stage == Stage::Queueing) {
            (transaction.stage, transaction.queue, transaction.words) = (Stage::Doomed, Vec::new(), Vec::new());
        }
    }

    pub(super) fn end_transaction(&mut self, cx: &mut Context) {
        if let Some(transaction) = self.transaction.take() {
            release(transaction.watches, cx);
        }
    }
}

impl Call<'_, '_> {
    /// Whether a command, or the transaction that it runs, had better wait until connections have memory to spare.
    #[cold]
    pub(super) fn may_reply_at_length(&mut self, command: &'static Command, args: Args) -> bool {
        let (mut keys, mut runs_script) = (Keys::new(), false);
        let transaction = self.state.transaction.as_ref().filter(|_| command.name == "exec");
        keys.extend(command.keys.among(args).map(|key| self.cx.key(key)));
        if let Some(transaction) = transaction {
            transaction.for_each_queued(|command, args| {
                runs_script |= command.keys == KeySpec::Counted;
                keys.extend(command.keys.among(args).map(|key| self.cx.key(key)));
            });
        }
        runs_script || command.keys == KeySpec::Counted || self.cx.hold_much(&keys)
    }

    pub(super) fn queue(&mut self, command: &'static Command, args: Args) {
        let transaction = self.state.transaction.get_or_insert_default();
        let added = args.iter().map(|arg| arg.len()).sum::<usize>();
        let bytes = transaction.words.len() + added;
        if command.role == Role::Alone {
            return self.reject(Some(command), "ERR Command not allowed inside a transaction".into());
        }
        if transaction.queue.len() == MAX_QUEUED || bytes > request_limit(self.cx) {
            return self.reject(Some(command), "ERR transaction exceeds maximum allowed size".into());
        }
        if transaction.stage == Stage::Queueing {
            // Doubling would take a lone transaction that is within its limit past the connection budget.
            let (words, most) = (&mut transaction.words, added + args.len() * BULK_FRAMING_BYTES);
            if words.len() > DOUBLING_BYTES && words.capacity() - words.len() < most {
                words.reserve_exact(most.max(words.len() / 16));
            }
            args.iter().for_each(|arg| append_bulk(&mut transaction.words, arg));
            transaction.queue.push((command, transaction.words.len()));
        }
        self.out.status("QUEUED");
    }

    /// Commands that return stored values mind the reply budget themselves, before they change anything. The replies
    /// of the others are small one by one, but a transaction can hold a million of them.
    fn run_queued(&mut self, command: &'static Command, args: Args) {
        let (start, was_full) = (self.out.bytes.len(), self.out.make_room(0).is_err());
        self.run_nested(command, args);
        if was_full && self.out.bytes.len() - start > SHORT_REPLY_BYTES && self.out.make_room(0).is_err() {
            self.out.bytes.truncate(start);
            self.fail(REPLY_TOO_LARGE);
        }
    }
}

pub fn multi(call: &mut Call, _: Args) -> Outcome {
    if call.state.is_queueing() {
        return Err("ERR MULTI calls can not be nested".into());
    }
    call.state.transaction.get_or_insert_default().stage = Stage::Queueing;
    call.out.ok();
    Ok(())
}

pub fn discard(call: &mut Call, args: Args) -> Outcome {
    if call.state.is_queueing() { unwatch(call, args) } else { Err("ERR DISCARD without MULTI".into()) }
}

pub fn exec(call: &mut Call, _: Args) -> Outcome {
    let Some(mut transaction) = call.state.transaction.take_if(|open| open.stage != Stage::Watching) else {
        return Err("ERR EXEC without MULTI".into());
    };
    let watches = std::mem::take(&mut transaction.watches);
    if transaction.stage == Stage::Doomed {
        release(watches, call.cx);
        return Err("EXECABORT Transaction discarded because of previous errors.".into());
    }
    let mut keys = Keys::new();
    watches.iter().for_each(|watch| keys.push(watch.locator()));
    let (mut everything, mut writes) = (false, false);
    transaction.for_each_queued(|command, args| {
        everything |= command.keys.reach_everything(args);
        writes |= !matches!(command.role, Role::Read | Role::Plain);
        keys.extend(command.keys.among(args).map(|key| call.cx.key(key)));
    });
    let scope = if everything { Scope::EverythingWith(&keys) } else { Scope::Keys(&keys) };
    call.atomically(scope, if writes { transaction.words.len() } else { 0 }, |call| {
        if release(watches, call.cx) {
            call.out.array(transaction.queue.len());
            transaction.for_each_queued(|command, args| call.run_queued(command, args));
        } else {
            call.out.null_array();
        }
    });
    Ok(())
}

pub fn watch(call: &mut Call, args: Args) -> Outcome {
    if call.state.is_queueing() {
        return Err("ERR WATCH inside MULTI is not allowed".into());
    }
    let keys = call.keys(args);
    let watches = &mut call.state.transaction.get_or_insert_default().watches;
    if watches.len() + keys.len() > MAX_WATCHES {
        return Err(format!("ERR a connection may watch at most {MAX_WATCHES} keys").into());
    }
    watches.extend(keys.iter().map(|key| call.cx.access.shard(key).watch(key)));
    call.out.ok();
    Ok(())
}

pub fn unwatch(call: &mut Call, _: Args) -> Outcome {
    call.state.end_transaction(call.cx);
    call.out.ok();
    Ok(())
}
