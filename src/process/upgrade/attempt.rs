//! The old process's side of one upgrade.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::settings::{self, Baseline};
use super::{Inheritance, Upgrader, VARIABLE, step};
use crate::clock::Deadline;
use crate::handover::{self, Channel, Record};
use crate::instance::replication::{self as roles, Access, Replica};
use crate::instance::{self, Instance, spare_memory};
use crate::plural::quantity;
use crate::process::notify;
use crate::server::{ConnectionCounts, HeldLoops};
use crate::store::Role;
use crate::{replication, text_file};

/// How long the new program may take to start, and to answer while clients wait for it.
const START_TIMEOUT: Duration = Duration::from_secs(30);
const HELD_TIMEOUT: Duration = Duration::from_secs(5);
/// How long connections get to finish what cannot be carried.
const SETTLING: Duration = Duration::from_secs(10);
/// At first, clients are held only if the new process is no further behind than this, and every loop stops within it.
const FIRST_TOLERANCE: Duration = Duration::from_millis(10);
const POLL: Duration = Duration::from_millis(1);

struct Attempt<'a> {
    upgrader: &'a Upgrader,
    instance: &'a Instance,
    child: Child,
    channel: Arc<Channel>,
    successor: Arc<Replica>,
    feed: Option<JoinHandle<io::Result<()>>>,
    is_handed_over: bool,
}

/// The loops are held and the link to a primary is stopped, so nothing changes the store.
struct Quiesced<'a> {
    held: HeldLoops,
    survey: ConnectionCounts,
    since: Instant,
    link_turn: MutexGuard<'a, ()>,
}

/// Returns `Ok` once the new process serves.
pub fn run(upgrader: &Upgrader, inheritance: &Inheritance) -> Result<(), String> {
    let (instance, began) = (&*upgrader.instance, Instant::now());
    check(instance)?;
    let program = inheritance.program.as_ref().map_err(|error| format!("the program's path is not known: {error}"))?;
    log::info!("upgrading to {program:?}");
    let start = || -> io::Result<_> {
        let ((ours, theirs), feeds) = (UnixStream::pair()?, UnixStream::pair()?);
        let mut arguments = std::env::args_os();
        let mut command = Command::new(program);
        command.arg0(arguments.next().unwrap_or_default()).args(arguments).env(VARIABLE, "1");
        Ok((command.stdin(OwnedFd::from(theirs)).spawn()?, Arc::new(Channel(ours)), feeds))
    };
    let (child, channel, feeds) = start().map_err(|error| format!("cannot run {program:?}: {error}"))?;
    let (had_feed, offered) = (instance.store.feed().is_open(), Baseline::of(instance));
    let successor = instance.replication.add_successor(instance.clock.now().ms);
    instance.snapshots.iter().for_each(|snapshots| snapshots.hold_saves(true));
    let mut attempt = Attempt { upgrader, instance, child, channel, successor, feed: None, is_handed_over: false };

    attempt.offer(inheritance, feeds)?;
    let quiesced = attempt.quiesce()?;
    let mut state = describe_state(instance, &quiesced.survey, had_feed);
    settings::describe(instance, &[&inheritance.baseline, &offered], &mut state);
    let ConnectionCounts { plain, unsettled, encrypted, .. } = quiesced.survey;
    let pause = attempt.hand_over(quiesced, &state)?;
    if unsettled > 0 {
        log::warn!("closed {} partway through a long reply", quantity(unsettled, "connection"));
    }
    log::info!(
        "process {} has taken over after {:.2?}, with {}; clients waited {pause:.2?}, and the upgrade closed {}",
        attempt.child.id(),
        began.elapsed(),
        quantity(plain - unsettled, "connection"),
        quantity(encrypted, "TLS connection")
    );
    Ok(())
}

fn check(instance: &Instance) -> Result<(), String> {
    if std::process::id() == 1 {
        return Err("this is process 1, and its container would end with it".into());
    }
    check_role(instance)?;
    let used = instance.store.usage(instance.clock.now()).used_bytes;
    // Each process keeps the latest changes, and the new one gets a copy of the connections' buffers.
    let besides = 2 * instance.store.feed_limit().min(used) + instance.connection_bytes.load(Relaxed);
    match (used + besides + instance.overhead_bytes(), spare_memory()) {
        (needed, spare) if needed > spare => Err(format!(
            "there is no memory for it: it needs {} MiB, and {} are free",
            needed.div_ceil(1 << 20),
            spare >> 20
        )),
        _ => Ok(()),
    }
}

fn check_role(instance: &Instance) -> Result<(), String> {
    if instance.store.role() == Role::Importer {
        return Err("this server follows a Redis, and would have to copy it again".into());
    }
    if instance.replication.access() == Access::Loading {
        return Err("this replica is still loading its copy".into());
    }
    Ok(())
}

fn describe_state(instance: &Instance, survey: &ConnectionCounts, had_feed: bool) -> Record {
    let (mut state, Instance { replication, store, .. }, now) = (step("state"), instance, instance.clock.now());
    state.put_number("last id", survey.last_id).put_number("roma", instance.has_roma_clients());
    state.put_number("replica", store.role() != Role::Primary);
    state.put_number("feeds", had_feed || !replication.replicas().is_empty());
    if let Some(primary) = replication.wanted(replication.role_number()).flatten() {
        state.put("primary", primary.host).put_number("primary port", primary.port);
    }
    if let Some((held, until_ms)) = instance.pause.at(now.ms) {
        state.put_record("pause", |pause| {
            pause.put_number("all", held == instance::PauseMode::All).put_time("until", Deadline(until_ms), now);
        });
    }
    instance
        .snapshots
        .iter()
        .for_each(|snapshots| _ = state.put_record("saves", |saves| snapshots.describe(saves, now)));
    state
}

impl<'a> Attempt<'a> {
    fn offer(&mut self, inheritance: &Inheritance, (ours, theirs): (UnixStream, UnixStream)) -> Result<(), String> {
        let (instance, mut offer) = (self.instance, step("offer"));
        offer.put_number("version", handover::VERSION).put_number("stream version", roles::VERSION);
        offer.put_number("upgrades", instance.upgrades.report().count);
        offer.put_number("memory", instance.store.memory_limit() as u64);
        offer.put("cluster", super::successor::cluster_mark(&instance.config));
        offer.put("folder", text_file::first_folder().unwrap_or_default().as_os_str().as_bytes());
        for (path, contents) in text_file::remembered() {
            offer
                .put_record("file", |file| _ = file.put("path", path.as_os_str().as_bytes()).put("contents", contents));
        }
        settings::describe(instance, &[&inheritance.baseline], &mut offer);
        let lock = instance.snapshots.as_ref().and_then(|snapshots| snapshots.lock());
        let others = [
            ("feed", Some(theirs.as_fd())),
            ("metrics", inheritance.metrics.as_ref().map(AsFd::as_fd)),
            ("lock", lock.as_ref().map(AsFd::as_fd)),
        ];
        let others = others.into_iter().filter_map(|(purpose, descriptor)| Some((purpose, 0, descriptor?)));
        let listeners = inheritance.listeners.iter().map(|(number, socket)| ("listener", *number, socket.as_fd()));
        let mut descriptors = Vec::new();
        for (purpose, number, descriptor) in others.chain(listeners) {
            offer.put_record("descriptor", |record| {
                _ = record.put("purpose", purpose).put_number("number", number as u64)
            });
            descriptors.push(descriptor);
        }
        let sent = self.channel.set_timeout(START_TIMEOUT).and_then(|()| self.channel.send(&offer, &descriptors));
        sent.and_then(|()| self.channel.set_timeout(POLL)).map_err(|error| self.explain(&error))?;
        drop(theirs);

        let began = Instant::now();
        while !self.channel.has_news() {
            self.check_on_server()?;
            if began.elapsed() > START_TIMEOUT {
                return Err(self.explain(&ErrorKind::WouldBlock.into()));
            }
        }
        self.channel.set_timeout(HELD_TIMEOUT).map_err(|error| self.explain(&error))?;
        self.expect("warming")?;
        let (instance, successor) = (Arc::clone(&self.upgrader.instance), Arc::clone(&self.successor));
        let feed = move || replication::feed(&instance, ours.into(), &successor);
        let feed = thread::Builder::new().name("ostia-feed".into()).spawn(feed);
        self.feed = Some(feed.map_err(|error| format!("there is no thread for it: {error}"))?);
        Ok(())
    }

    fn expect(&mut self, wanted: &str) -> Result<(), String> {
        let (answer, _) = self.channel.receive().map_err(|error| self.explain(&error))?;
        judge(&answer, wanted)
    }

    /// Says why talking to the new process has failed. Its own message or exit status is the best explanation, if there is one.
    fn explain(&mut self, error: &io::Error) -> String {
        if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) {
            return "the new program does not answer".into();
        }
        // A process's sockets close a moment before it has ended.
        let is_gone =
            matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset);
        let timeout = if is_gone { HELD_TIMEOUT } else { POLL };
        let last_message = self.channel.set_timeout(timeout).and_then(|()| self.channel.receive());
        if let Some((words, _)) = last_message.ok().filter(|(words, _)| words.fields().text("step") == "failed") {
            return format!("the new program gave up: {}", words.fields().text("reason"));
        }
        let began = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(Some(status)) => return format!("the new program has ended ({status})"),
                Ok(None) if began.elapsed() < timeout => thread::sleep(POLL),
                _ => return format!("cannot bring the new program up to date: {error}"),
            }
        }
    }

    fn check_on_server(&self) -> Result<(), String> {
        if self.upgrader.control.is_stopping() { Err("the server is stopping".into()) } else { Ok(()) }
    }

    fn join_feed(&mut self) -> io::Result<()> {
        self.feed.take().map_or(Ok(()), |feed| feed.join().expect("feeding does not panic"))
    }

    fn wait_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<(), String> {
        while !is_done(self) {
            self.check_on_server()?;
            if self.feed.as_ref().is_some_and(JoinHandle::is_finished) {
                let error = self.join_feed().err().unwrap_or(ErrorKind::UnexpectedEof.into());
                return Err(self.explain(&error));
            }
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// Waits for a moment at which the handover will be quick. The tolerance grows as time passes, so that a busy server gets one too.
    fn quiesce(&mut self) -> Result<Quiesced<'a>, String> {
        let instance = self.instance;
        self.wait_until(|attempt| attempt.successor.offset().is_some())?;
        self.wait_until(|_| instance.snapshots.iter().all(|snapshots| !snapshots.is_writing()))?;
        let warm_at = Instant::now();
        loop {
            let (asked_at, end) = (Instant::now(), instance.store.feed().end().offset);
            self.successor.ask();
            self.wait_until(|attempt| attempt.successor.offset() >= Some(end))?;
            let tolerance = FIRST_TOLERANCE + warm_at.elapsed() / 100;
            let mut rest = POLL;
            if asked_at.elapsed() <= tolerance {
                match self.try_to_quiesce(tolerance)? {
                    Some(quiesced) if quiesced.survey.unsettled == 0 || warm_at.elapsed() > SETTLING => {
                        return Ok(quiesced);
                    }
                    // Clients have waited in vain, and must not do so often.
                    _ => rest = 5 * tolerance,
                }
            }
            let rested_at = Instant::now() + rest;
            self.wait_until(|_| Instant::now() >= rested_at)?;
        }
    }

    fn try_to_quiesce(&self, tolerance: Duration) -> Result<Option<Quiesced<'a>>, String> {
        let replication = &self.instance.replication;
        // The link comes first, as it may be waiting for the loops.
        let link_turn = loop {
            check_role(self.instance).and_then(|()| self.check_on_server())?;
            match replication.link_turn.try_lock() {
                Ok(turn) => break turn,
                Err(_) => replication.break_link(),
            }
            thread::sleep(POLL);
        };
        check_role(self.instance)?;
        let since = Instant::now();
        let held = HeldLoops::within(&self.upgrader.control, tolerance);
        Ok(held.map(|held| Quiesced { survey: held.survey(), held, since, link_turn }))
    }

    /// Returns how long clients have waited.
    fn hand_over(&mut self, quiesced: Quiesced, state: &Record) -> Result<Duration, String> {
        self.successor.finish();
        let sent = self.channel.set_timeout(HELD_TIMEOUT).and_then(|()| quiesced.held.send(&self.channel));
        let answer = sent.and_then(|()| self.channel.send(state, &[])).and_then(|()| self.channel.receive());
        let (answer, _) = match answer {
            Ok(answer) => answer,
            Err(error) => {
                drop(quiesced);
                return Err(self.explain(&error));
            }
        };
        judge(&answer, "ready")?;
        self.commit()?;
        let Quiesced { held, since, link_turn, .. } = quiesced;
        let pause = since.elapsed();
        // Our replicas connect to the new process as soon as their feeds here have ended.
        self.instance.replication.stop();
        drop(link_turn);
        held.leave();
        if let Err(reason) = self.expect("serving") {
            log::error!("after the handover, {reason}");
        }
        Ok(pause)
    }

    fn commit(&mut self) -> Result<(), String> {
        // With this lock held, a signal has either been noted already or will be passed on to the new process.
        let (mut state, pid) = (self.upgrader.state(), Pid::from_child(&self.child));
        if state.is_stopping || self.upgrader.control.is_stopping() {
            return Err("the server is stopping".into());
        }
        // Only a message that was not delivered whole fails, so the new process cannot be serving then.
        self.channel.send(&step("serve"), &[]).map_err(|error| format!("the new program has gone: {error}"))?;
        (state.successor, self.is_handed_over) = (Some(pid), true);
        if state.has_reloaded {
            let _ = kill_process(pid, Signal::HUP);
        }
        if let Err(error) = notify::send(&format!("MAINPID={pid}")) {
            log::warn!("cannot tell systemd of the new process: {error}");
        }
        Ok(())
    }
}

fn judge(answer: &Record, wanted: &str) -> Result<(), String> {
    match answer.fields().text("step") {
        found if found == wanted => Ok(()),
        "failed" => Err(format!("the new program gave up: {}", answer.fields().text("reason"))),
        _ => Err("the new program's answer cannot be understood".into()),
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.successor.dismiss();
        if !self.is_handed_over {
            // It may have ended already.
            let _ = self.child.kill().and_then(|()| self.child.wait());
            self.instance.snapshots.iter().for_each(|snapshots| snapshots.hold_saves(false));
        }
        let _ = self.join_feed();
        self.instance.replication.remove_successor();
    }
}
