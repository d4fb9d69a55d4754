//! A connection's modes, as an upgrade carries them.

use super::transaction::Transaction;
use super::{ReplyMode, Resp};
use crate::command::Context;
use crate::handover::{Fields, Record};
use crate::instance::Client;

impl Resp {
    pub(in crate::protocol) fn describe(&self, record: &mut Record) {
        record.put_number("db", self.db).put_number("resp3", self.resp3).put_number("arguments to skip", self.to_skip);
        match self.replies {
            ReplyMode::On => {}
            ReplyMode::Off => _ = record.put_number("replies off", true),
            ReplyMode::Skip(count) => _ = record.put_number("replies to skip", count),
        }
        if let Some(transaction) = &self.transaction {
            record.put_record("transaction", |record| transaction.describe(record));
        }
    }

    pub(in crate::protocol) fn inherit(fields: Fields, client: &Client, cx: &mut Context) -> Result<Self, String> {
        let replies = match fields.number("replies to skip") {
            _ if fields.flag("replies off") => ReplyMode::Off,
            0 => ReplyMode::On,
            count => ReplyMode::Skip(count as u8),
        };
        let transaction = fields.record("transaction").map(Transaction::inherit).transpose()?.map(Box::new);
        transaction.iter().for_each(|transaction| client.set_transaction(transaction.sizes()));
        let mut resp =
            Self { replies, transaction, to_skip: fields.number("arguments to skip") as u32, ..Self::default() };
        resp.begin(cx);
        resp.select(fields.number("db") as u8, cx, client);
        resp.choose_version(fields.flag("resp3"), client);
        Ok(resp)
    }

    /// Call it once the connection has its subscriptions and its tracking.
    pub(in crate::protocol) fn follow_inheritance(&mut self, cx: &Context, client: &Client) {
        self.follow_listening(cx, client);
        self.is_in_a_mode |= self.has_own_mode();
    }
}
