//! Runs commands that a Redis primary has already run. Nobody reads the replies, and no statistics count them.

use super::call::{Call, resolve};
use super::error::ErrorKind;
use super::lookup::{Command, CommandKind};
use super::{Resp, find};
use crate::command::Context;
use crate::instance::Client;
use crate::replies::Replies;

/// The command has changed nothing.
pub enum Refused {
    /// By one of our limits.
    Limit,
    /// We lack the command, or this form of it.
    Other,
}

#[derive(Default)]
pub struct Replay {
    state: Resp,
    client: Client,
    reply: Vec<u8>,
}

impl Replay {
    /// A write runs in a scope that has its keys, and a message is published outside one. Nothing else is run.
    pub fn run(&mut self, cx: &mut Context, db: u8, words: &[&[u8]]) -> Result<(), Refused> {
        const KEPT_BYTES: usize = 4096;
        self.state.select(db, cx, &self.client);
        let outcome = Replies::copied_to(&mut self.reply, |reply| {
            let is_replayed =
                |command: &&Command| command.kind == CommandKind::Write || command.name.ends_with("publish");
            let command = resolve(find(words[0]).filter(is_replayed), words)?;
            Call { command, ..Call::new(&mut self.state, cx, &self.client, reply) }.run_handler(words, None)
        });
        self.reply.clear();
        self.reply.shrink_to(KEPT_BYTES);
        outcome.map_err(|error| if error.kind == ErrorKind::Command { Refused::Other } else { Refused::Limit })
    }

    /// Call it after each scope. As in a transaction, its commands have deferred their effects until now.
    pub fn end_scope(&self, cx: &mut Context) {
        cx.end_run(true, &self.client);
        cx.commit_deferred(&self.client);
    }
}

/// Shows no key if we lack the command.
pub fn for_each_key<'a>(words: &[&'a [u8]], visit: impl FnMut(&'a [u8])) {
    if let Some(command) = find(words[0]).filter(|command| command.accepts(words.len())) {
        command.keys.among(words).for_each(visit);
    }
}
