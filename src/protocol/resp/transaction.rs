//! `MULTI`, `EXEC` and `WATCH`. A transaction runs with all its keys locked, and is undone if it meets a limit of ours.

use super::Resp;
use super::call::{ArgList, Args, Call, resolve};
use super::commands::keys::database;
use super::commands::replication;
use super::error::{ErrorKind, Outcome};
use super::limits::{request_limit, transaction_limit};
use super::lookup::{Command, CommandKind, KeySpec, find};
use super::parse::{ARGUMENT_BYTES, Bulks};
use super::reply::append_bulk;
use super::slots;
use crate::command::{Context, Keys, keys};
use crate::handover::{Fields, Record, name_of};
use crate::instance::replication::Access;
use crate::protocol::driver::Flow;
use crate::store::{Halt, Scope, Watch};

const MAX_WATCHES: usize = 1 << 16;
/// A watch here and its record in the shard.
const WATCH_BYTES: usize = 80;
const BULK_FRAMING_BYTES: usize = "$536870912\r\n\r\n".len();
/// Room for a few commands, so that the queue does not grow again for each word.
const FIRST_WORDS_BYTES: usize = 512;
/// Past this size the queue grows in small steps.
const DOUBLING_BYTES: usize = 256 << 10;
const DROPPED: &str = "EXECABORT Transaction discarded because of: it exceeds the memory budget for connections";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Watching,
    Queueing,
    /// A command was refused, so nothing more is kept and `EXEC` will fail.
    Doomed,
    /// As `Doomed`, because its memory was taken back.
    Dropped,
}

const STAGES: [(&str, Stage); 4] = [
    ("watching", Stage::Watching),
    ("queueing", Stage::Queueing),
    ("doomed", Stage::Doomed),
    ("dropped", Stage::Dropped),
];

#[derive(Default)]
pub struct Transaction {
    stage: Stage,
    watches: Vec<Watch>,
    /// Its watches were dropped, so their keys may have changed.
    has_lost_watches: bool,
    /// Each command, and where its words end in `words`.
    queue: Vec<(&'static Command, usize)>,
    words: Vec<u8>,
}

impl Transaction {
    pub fn heap_bytes(&self) -> usize {
        self.watches.capacity() * WATCH_BYTES + self.queue.capacity() * size_of::<[usize; 2]>() + self.words.capacity()
    }

    /// The commands queued, if it has begun, and the keys watched.
    pub fn sizes(&self) -> (Option<usize>, usize) {
        ((self.stage != Stage::Watching).then_some(self.queue.len()), self.watches.len())
    }

    pub fn may_write(&self, cx: &Context) -> bool {
        let starts = std::iter::once(0).chain(self.queue.iter().map(|&(_, end)| end));
        self.queue.iter().zip(starts).any(|(&(command, end), start)| {
            command.may_write_given(Bulks(&self.words[start..end]).nth(1).unwrap_or_default(), cx)
        })
    }

    /// Watches cannot be carried, since they name keys by this process's hashes. So `EXEC` will fail as if a watched key
    /// had changed.
    pub fn describe(&self, record: &mut Record) {
        record.put("stage", name_of(self.stage, &STAGES));
        record.put_number("lost watches", self.has_lost_watches || !self.watches.is_empty());
        let listed = self.try_for_each_queued(|_, args| {
            record.put_record("command", |command| args.iter().for_each(|word| _ = command.put("word", word)));
            Ok(())
        });
        listed.expect("listing commands cannot fail");
    }

    pub fn inherit(fields: Fields) -> Result<Self, String> {
        let (stage, has_lost_watches) = (fields.choice("stage", &STAGES)?, fields.flag("lost watches"));
        let mut transaction = Self { stage, has_lost_watches, ..Self::default() };
        for command in fields.records("command") {
            let args: ArgList = command.all("word").collect();
            let Some(command) = args.first().and_then(|name| resolve(find(name), &args).ok()) else {
                return Ok(Self { stage: Stage::Doomed, ..Self::default() });
            };
            args.iter().for_each(|arg| append_bulk(&mut transaction.words, arg));
            transaction.queue.push((command, transaction.words.len()));
        }
        Ok(transaction)
    }

    fn try_for_each_queued<'a>(&'a self, mut visit: impl FnMut(&'static Command, &[&'a [u8]]) -> Outcome) -> Outcome {
        let (mut args, mut start) = (ArgList::new(), 0);
        self.queue.iter().try_for_each(|&(command, end)| {
            args.clear();
            Bulks(&self.words[std::mem::replace(&mut start, end)..end]).for_each(|word| args.push(word));
            visit(command, &args)
        })
    }

    /// The keys of the queued commands, each in the database that is selected by then, and whether any command is
    /// on the whole keyspace.
    fn keys(&self, cx: &Context) -> (Keys<'_>, bool) {
        let (mut keys, mut db, mut reaches_everything) = (Keys::new(), cx.db, false);
        let listed = self.try_for_each_queued(|command, args| {
            if command.name == "select" {
                db = database(args[1]).unwrap_or(db);
            }
            reaches_everything |= command.keys == KeySpec::Store;
            command.keys.among(args).for_each(|key| keys.push(cx.instance.store.key(db, key)));
            Ok(())
        });
        listed.expect("listing keys cannot fail");
        (keys, reaches_everything)
    }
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

    /// Frees the queued commands and the watches, and returns whether there were any. The next `EXEC` fails.
    pub(super) fn drop_transaction(&mut self, cx: &mut Context) -> bool {
        let Some(transaction) = self.transaction.as_mut() else { return false };
        let (has_queued, has_watches) = (!transaction.queue.is_empty(), !transaction.watches.is_empty());
        if has_queued {
            (transaction.stage, transaction.queue, transaction.words) = (Stage::Dropped, Vec::new(), Vec::new());
        }
        transaction.has_lost_watches |= has_watches;
        keys::unwatch(cx, std::mem::take(&mut transaction.watches));
        has_queued || has_watches
    }

    pub(super) fn end_transaction(&mut self, cx: &mut Context) {
        if let Some(transaction) = self.transaction.take() {
            keys::unwatch(cx, transaction.watches);
        }
    }
}

impl Call<'_, '_> {
    pub(super) fn queue(&mut self, command: &'static Command, args: Args) {
        let transaction = self.state.transaction.get_or_insert_default();
        let added = args.iter().map(|arg| arg.len()).sum::<usize>();
        let bytes = transaction.words.len() + added;
        if command.kind == CommandKind::Alone {
            return self.reject(Some(command), "ERR Command not allowed inside a transaction".into());
        }
        if bytes > transaction_limit(self.cx) || transaction.queue.len() * ARGUMENT_BYTES >= request_limit(self.cx) {
            return self.reject(Some(command), "ERR transaction exceeds maximum allowed size".into());
        }
        if transaction.stage == Stage::Queueing {
            // Doubling would take a lone transaction that is within its limit past the connection budget.
            let (words, most) = (&mut transaction.words, added + args.len() * BULK_FRAMING_BYTES);
            if words.len() > DOUBLING_BYTES && words.capacity() - words.len() < most {
                words.reserve_exact(most.max(words.len() / 16).max(DOUBLING_BYTES));
            }
            args.iter().for_each(|arg| append_bulk(&mut transaction.words, arg));
            transaction.queue.push((command, transaction.words.len()));
        }
        self.out.status("QUEUED");
    }
}

pub fn multi(call: &mut Call, _: Args) -> Outcome {
    if call.state.is_queueing() {
        return Err("ERR MULTI calls can not be nested".into());
    }
    let transaction = call.state.transaction.get_or_insert_default();
    transaction.stage = Stage::Queueing;
    transaction.words.reserve(FIRST_WORDS_BYTES);
    call.out.ok();
    Ok(())
}

pub fn discard(call: &mut Call, args: Args) -> Outcome {
    if call.state.is_queueing() { unwatch(call, args) } else { Err("ERR DISCARD without MULTI".into()) }
}

pub fn exec(call: &mut Call, _: Args) -> Outcome {
    let Some(transaction) = call.state.transaction.take_if(|open| open.stage != Stage::Watching) else {
        return Err("ERR EXEC without MULTI".into());
    };
    let outcome = run(call, &transaction);
    let runs_again = outcome.as_ref().is_err_and(|error| {
        error.kind == ErrorKind::Halted(Halt::Postponed)
            || error.kind == ErrorKind::Budget && call.out.budget.may_wait()
    });
    call.state.transaction = Some(transaction);
    if !runs_again {
        call.state.end_transaction(call.cx);
    }
    outcome
}

fn run(call: &mut Call, transaction: &Transaction) -> Outcome {
    match transaction.stage {
        Stage::Doomed => return Err("EXECABORT Transaction discarded because of previous errors.".into()),
        Stage::Dropped => return Err(DROPPED.into()),
        Stage::Watching | Stage::Queueing => {}
    }
    // The server may have become a replica since a command was queued. The others must not run without it.
    if call.cx.access != Access::Open
        && let Some(error) =
            transaction.queue.iter().find_map(|(command, _)| replication::refusal(command, call.cx.access))
    {
        return Err(format!("EXECABORT Transaction discarded because of: {}", error.line).into());
    }
    let (mut keys, reaches_everything) = transaction.keys(call.cx);
    if call.state.is_routed {
        slots::shared_slot(keys.iter().map(|key| key.bytes))?;
    }
    transaction.watches.iter().for_each(|watch| keys.push(watch.key()));
    let mut is_killed = false;
    call.transaction(Scope::keys(&keys).exclusive(reaches_everything), |call| {
        is_killed = false;
        if transaction.has_lost_watches || !keys::are_unchanged(call.cx, &transaction.watches) {
            call.out.null_array();
            return Ok(());
        }
        call.out.array(transaction.queue.len());
        transaction.try_for_each_queued(|command, args| {
            call.run_nested_sampled(command, args)?;
            // Most replies are small one by one, but a transaction can hold a million of them.
            call.out.check_budget(0)
        })?;
        is_killed = call.cx.has_killed(call.client);
        Ok(())
    })?;
    if is_killed {
        call.flow = Flow::Close;
    }
    Ok(())
}

pub fn watch(call: &mut Call, args: Args) -> Outcome {
    if call.state.is_queueing() {
        return Err("ERR WATCH inside MULTI is not allowed".into());
    }
    let keys = call.keys_among(args);
    let watches = &mut call.state.transaction.get_or_insert_default().watches;
    if watches.len() + keys.len() > MAX_WATCHES {
        return Err(format!("ERR a connection may watch at most {MAX_WATCHES} keys").into());
    }
    watches.extend(keys.iter().map(|key| keys::watch(call.cx, key)));
    call.out.ok();
    Ok(())
}

pub fn unwatch(call: &mut Call, _: Args) -> Outcome {
    call.state.end_transaction(call.cx);
    call.out.ok();
    Ok(())
}
