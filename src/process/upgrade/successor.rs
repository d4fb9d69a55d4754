//! The new process's side of an upgrade.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use super::{VARIABLE, settings, step};
use crate::command::cursor;
use crate::config::Config;
use crate::handover::{self, Channel, Fields, Record};
use crate::instance::{self, Instance};
use crate::primary::Address;
use crate::replication::{self, Succession};
use crate::server::{HeldLoops, Server};
use crate::text_file;

const OOM_SCORE: &str = "/proc/self/oom_score_adj";

/// The process that this one is to replace.
pub struct Predecessor {
    channel: Channel,
    offer: Record,
    /// As the offer lists them, until they are taken.
    descriptors: Vec<Option<OwnedFd>>,
}

/// It changes if the node's keys might.
pub(super) fn cluster_mark(config: &Config) -> String {
    config.cluster.as_ref().map(|cluster| format!("{} {}", cluster.epoch, cluster.fingerprint())).unwrap_or_default()
}

fn lost(error: io::Error) -> String {
    format!("it has lost touch with the old process: {error}")
}

impl Predecessor {
    /// `None` unless an upgrade has started this process. Call it before the command line is read.
    pub fn find() -> Result<Option<Self>, String> {
        if std::env::var_os(VARIABLE).is_none() {
            return Ok(None);
        }
        let receive = || -> io::Result<_> {
            let channel = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
            channel.0.peer_addr()?;
            rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
            Ok((channel.receive()?, channel))
        };
        let ((offer, descriptors), channel) =
            receive().map_err(|error| format!("{VARIABLE} is set, but no server is handing over: {error}"))?;
        let (fields, path) = (offer.fields(), |bytes| PathBuf::from(OsStr::from_bytes(bytes)));
        let files = fields.records("file").map(|file| (path(file.bytes("path")), file.bytes("contents").to_vec()));
        text_file::inherit(path(fields.bytes("folder")), files);
        Ok(Some(Self { channel, offer, descriptors: descriptors.into_iter().map(Some).collect() }))
    }

    /// Tells the old process why this one cannot take over, unless that has gone.
    pub fn report(&self, reason: &str) {
        let _ = self.channel.send(step("failed").put("reason", reason), &[]);
    }

    /// The descriptors with a purpose, each with its number.
    fn take_all(&mut self, purpose: &str) -> Vec<(usize, OwnedFd)> {
        let listed = self.offer.fields().records("descriptor").zip(&mut self.descriptors);
        let wanted = listed.filter(|(fields, _)| fields.text("purpose") == purpose);
        wanted.filter_map(|(fields, descriptor)| Some((fields.number("number") as usize, descriptor.take()?))).collect()
    }

    pub fn take(&mut self, purpose: &str) -> Option<OwnedFd> {
        self.take_all(purpose).pop().map(|(_, descriptor)| descriptor)
    }

    /// Makes a server of the old one's listeners.
    pub fn server(&mut self, mut config: Config) -> Result<Server, String> {
        let offer = self.offer.fields();
        let formats =
            [("version", handover::VERSION, "handover"), ("stream version", instance::replication::VERSION, "stream")];
        for (field, ours, what) in formats {
            let theirs = offer.number(field);
            if theirs != ours {
                return Err(format!("it reads version {ours} of the {what}, and not {theirs}; restart instead"));
            }
        }
        if offer.text("cluster") != cluster_mark(&config) {
            return Err("it would have another place in the cluster; restart instead".into());
        }
        // The role is the one that the old process has at the end, whatever the command line says.
        config.replica_of = None;
        Server::inherit(config, self.take_all("listener")).map_err(|error| error.to_string())
    }

    /// Makes the instance equal to the old one, and has its loops serve the old one's clients.
    pub fn take_over(&mut self, instance: &Arc<Instance>, held: HeldLoops) -> Result<(), String> {
        let feed = self.take("feed").ok_or("it was offered no feed")?;
        let (lock, offer) = (self.take("lock"), self.offer.fields());
        settings::inherit(instance, offer)?;
        let (ours, theirs) = (instance.store.memory_limit() as u64, offer.number("memory"));
        if ours < theirs {
            return Err(format!(
                "there is no memory for it: it can have {} MiB of the cache's {}",
                ours >> 20,
                theirs >> 20
            ));
        }
        let count = offer.number("upgrades") + 1;
        instance.upgrades.report().count = count;
        cursor::set_generation(count);

        // If memory runs out after all, the kernel is to end this process and not the one that serves.
        let oom_score = fs::read(OOM_SCORE).ok().filter(|_| fs::write(OOM_SCORE, "1000").is_ok());
        self.channel.send(&step("warming"), &[]).map_err(lost)?;
        replication::follow(instance, UnixStream::from(feed))
            .map_err(|error| format!("it cannot take its copy: {error}"))?;

        let mut batches = Vec::new();
        let state = loop {
            match self.channel.receive().map_err(lost)? {
                (state, _) if state.fields().text("step") == "state" => break state,
                batch => batches.push(batch),
            }
        };
        let (state, has_lost_keys) = (state.fields(), instance.store.feed().losses() > 0);
        inherit_state(instance, state)?;
        if let Some(snapshots) = &instance.snapshots {
            let (lock, saves) = lock.zip(state.record("saves")).ok_or("the old process has no saved file")?;
            snapshots.inherit(lock.into(), saves, &instance.store, instance.clock.now())?;
        }
        held.inherit(instance, batches, state.number("last id"))?;
        // Which keys they have read is not carried. Those who hear of all keys have missed only what was lost.
        instance.tracking.invalidate_all(has_lost_keys);
        oom_score.into_iter().for_each(|score| _ = fs::write(OOM_SCORE, score));

        self.channel.send(&step("ready"), &[]).map_err(lost)?;
        if self.channel.receive().map_err(lost)?.0.fields().text("step") != "serve" {
            return Err("the old process has not let it serve".into());
        }
        replication::start(instance);
        held.release();
        Ok(())
    }

    /// Lets the old process end.
    pub fn dismiss(&self) {
        let _ = self.channel.send(&step("serving"), &[]);
    }
}

fn inherit_state(instance: &Instance, state: Fields) -> Result<(), String> {
    let (Instance { replication: roles, store, .. }, now) = (instance, instance.clock.now());
    settings::inherit(instance, state)?;
    if state.flag("roma") {
        instance.note_roma_client();
    }
    if let Some(pause) = state.record("pause") {
        let held = if pause.flag("all") { instance::PauseMode::All } else { instance::PauseMode::Writes };
        instance.pause.start(held, pause.time("until", now).0, now.ms);
    }
    if let Some(host) = state.get("primary") {
        let primary = Address::new(host, state.number("primary port") as u16);
        roles.ask_for(Some(primary.ok_or("it cannot read the primary's address")?));
        return Ok(());
    }
    // The old process may have been told to be a primary, and not yet have become one.
    replication::promote(instance, if state.flag("replica") { Succession::Forced } else { Succession::Agreed });
    roles.settle(roles.role_number(), now.ms);
    if !state.flag("feeds") {
        store.close_feed();
    }
    Ok(())
}
