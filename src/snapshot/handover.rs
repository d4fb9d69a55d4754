//! Passes the saved file to the process that an upgrade starts. The file itself is not touched.

use std::fs::File;
use std::sync::Arc;

use super::Snapshots;
use super::folder::beside;
use super::journal::Journal;
use crate::clock::{Deadline, Now};
use crate::handover::{Fields, Record};
use crate::store::Store;

impl Snapshots {
    /// While saves are held, one that is requested waits.
    pub fn hold_saves(&self, is_held: bool) {
        self.state().is_held = is_held;
    }

    pub fn is_writing(&self) -> bool {
        let report = &self.state().report;
        report.started > report.finished
    }

    /// A process that is given its descriptor shares the lock, so the file is never free for a third.
    pub fn lock(&self) -> Option<Arc<File>> {
        self.state().lock.clone()
    }

    pub fn describe(&self, record: &mut Record, now: Now) {
        record.put_number("synced cas", self.journal.get().map_or(0, |journal| journal.synced_cas_limit()));
        let state = self.state();
        record.put_number("requested", state.report.requested > state.report.finished);
        record.put_number("saved", state.report.last_saved_unix_secs as u64);
        record.put_time("started", Deadline(state.last_started_ms), now);
    }

    /// In place of [`Self::load`], once the other process has stopped changing the store.
    pub fn inherit(&self, lock: File, fields: Fields, store: &Store, now: Now) -> Result<(), String> {
        let path = beside(&self.config.path, ".journal");
        let journal = Journal::inherit(path.clone(), fields.number("synced cas"));
        self.keep_journal(journal.map_err(|error| format!("it cannot open {path:?}: {error}"))?, store);
        if fields.flag("requested") {
            self.request();
        }
        let mut state = self.state();
        (state.lock, state.last_started_ms) = (Some(lock.into()), fields.time("started", now).0.min(now.ms));
        state.report.last_saved_unix_secs = fields.number("saved") as i64;
        Ok(())
    }
}
