//! A session, as an upgrade carries it. The parser's notes are left behind, as the input is parsed afresh.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::driver::Driver;
use super::{Dialect, Session, resp, text};
use crate::command::{Context, handover};
use crate::config::Speaks;
use crate::handover::{Fields, Record, name_of};
use crate::instance::broker::Recipient;
use crate::instance::{Client, Labels};

const SPEAKS: [(&str, Speaks); 4] =
    [("any", Speaks::Any), ("text", Speaks::Text), ("resp", Speaks::Resp), ("binary", Speaks::Binary)];

impl Session {
    /// False while a request is partway through something that only this process can finish.
    pub fn can_be_carried(&self) -> bool {
        self.continuation.as_ref().is_none_or(|continuation| continuation.can_be_carried())
            && !self.client.is_interrupted()
    }

    /// Appends the pushes that it has yet to be sent, and keeps them.
    pub fn copy_pushes(&self, cx: &Context, out: &mut Vec<u8>) {
        if let Dialect::Resp(resp) = &self.dialect {
            cx.copy_pushes(&self.client, resp.reception(), out);
        }
    }

    pub fn describe(&self, cx: &Context, record: &mut Record) {
        let client = &*self.client;
        match &self.dialect {
            Dialect::Undecided(speaks) => record.put("speaks", name_of(*speaks, &SPEAKS)),
            Dialect::Text(text) => record.put_record("text", |record| text.describe(record)),
            Dialect::Resp(resp) => record.put_record("resp", |record| resp.describe(record)),
            Dialect::Binary => record.put_record("binary", |_| ()),
        };
        record.put_number("discard", self.driver.to_discard() as u64);
        record.put_number("admitted", !client.must_log_in()).put_number("spared", client.is_spared.load(Relaxed));
        if let Some(Labels { name, library, library_version, user, .. }) = client.labels().as_deref() {
            record.put_record("labels", |labels| {
                labels.put("name", name).put("library", library).put("version", library_version).put("user", user);
            });
        }
        self.continuation.iter().for_each(|continuation| continuation.describe(cx, record));
        handover::describe_listening(cx, client, record);
    }

    /// Follow it with [`Self::inherit_listening`], once all the clients are there.
    pub fn inherit(fields: Fields, client: Arc<Client>, cx: &mut Context) -> Result<Self, String> {
        let dialect = match ["text", "resp", "binary"].map(|name| fields.record(name)) {
            [Some(text), ..] => Dialect::Text(text::Text::inherit(text)?),
            [_, Some(resp), _] => Dialect::Resp(resp::Resp::inherit(resp, &client, cx)?),
            [.., Some(_)] => Dialect::Binary,
            _ => Dialect::Undecided(fields.choice("speaks", &SPEAKS)?),
        };
        client.set_must_log_in(client.must_log_in() && !fields.flag("admitted"));
        client.is_spared.store(fields.flag("spared"), Relaxed);
        *client.labels() = fields.record("labels").map(|labels| {
            let [name, library, library_version, user] =
                ["name", "library", "version", "user"].map(|field| labels.bytes(field).into());
            Labels { name, library, library_version, user, ..Labels::default() }.into()
        });
        let (driver, mut continuation) = (Driver::discarding(fields.number("discard") as usize), None);
        cx.serving(client.connection(), &mut continuation, |cx| handover::inherit_continuation(cx, fields));
        Ok(Self { dialect, driver, continuation, client })
    }

    /// `find` gives the client with an id.
    pub fn inherit_listening(
        &mut self,
        fields: Fields,
        cx: &mut Context,
        find: impl Fn(u64) -> Option<Recipient>,
    ) -> Result<(), String> {
        let Dialect::Resp(resp) = &mut self.dialect else { return Ok(()) };
        handover::inherit_listening(cx, &self.client, fields, find)?;
        resp.follow_inheritance(cx, &self.client);
        Ok(())
    }
}
