//! Follows a Redis or a Valkey, as one of its own replicas would: a copy in the RDB format, and then its commands.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use super::link::{Link, is_pause, request};
use super::role;
use crate::command::Context;
use crate::import::{AtomicUnit, Follower, ImportSource, Loader, StopReason, UnitLimits};
use crate::instance::{Instance, LoopState};
use crate::rdb::ReadError;
use crate::store::Worker;

/// Redis's own default. It sends something at least every ten seconds.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const ACKNOWLEDGE_EVERY: Duration = Duration::from_secs(1);
const TIDY_EVERY_MS: u64 = 100;
/// Keys that are left out are logged together, at most this often.
const REPORT_EVERY: Duration = Duration::from_secs(5);
const READ_BYTES: usize = 256 << 10;
const LONGEST_LINE: u64 = 1024;
/// A copy whose length is not known beforehand stands between two equal marks of this length.
const MARK_BYTES: usize = 40;
/// Valkey chooses the format of its copy by this. One that is too old for its keys gets none.
const VALKEY_VERSION: &[u8] = b"9.1.0";

/// Where to resume after a break.
pub struct ResumePoint {
    /// The id of the primary's history, and how many of its bytes have been applied.
    history: String,
    offset: u64,
    follower: Follower,
}

/// The link as a stream that waits out pauses, and meanwhile lets the primary know that we are still there.
struct PrimarySocket<'l, 'a> {
    link: &'l mut Link<'a>,
    stage: ImportStage,
    spoke_at: Instant,
}

#[derive(Clone, Copy)]
enum ImportStage {
    Asking,
    Copying,
    Following { offset: u64 },
}

impl PrimarySocket<'_, '_> {
    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.spoke_at = Instant::now();
        self.link.stream.get_mut().write_all(bytes).and_then(|()| self.link.stream.get_mut().flush())
    }

    fn acknowledge(&mut self) -> io::Result<()> {
        match self.stage {
            ImportStage::Asking => Ok(()),
            ImportStage::Copying => self.send(b"\n"),
            ImportStage::Following { offset } => {
                // So that nobody who has seen the primary count on this offset finds an earlier one here.
                self.link.set_offset(offset);
                self.send(&request(&[b"REPLCONF", b"ACK", offset.to_string().as_bytes()]))
            }
        }
    }
}

impl Read for PrimarySocket<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let began = Instant::now();
        if let ImportStage::Following { offset } = self.stage {
            self.link.set_offset(offset);
        }
        loop {
            if self.link.is_cancelled() {
                return Err(ErrorKind::ConnectionAborted.into());
            }
            // A read times out after about this long too. Acknowledging a little early keeps one from being skipped.
            if self.spoke_at.elapsed() >= ACKNOWLEDGE_EVERY * 9 / 10 {
                self.acknowledge()?;
            }
            match self.link.stream.read(buffer) {
                Err(error) if is_pause(&error) && began.elapsed() < LONGEST_SILENCE => {}
                read => return read,
            }
        }
    }
}

type PrimaryReader<'l, 'a> = BufReader<PrimarySocket<'l, 'a>>;

/// An error of the kind [`ErrorKind::Unsupported`] ends the link for good. After any other it connects again.
pub fn follow(link: &mut Link, kept: &mut Option<ResumePoint>) -> io::Result<()> {
    introduce(link)?;
    let instance = link.instance;
    let mut resume_point = kept.take();
    let mut input = BufReader::with_capacity(
        READ_BYTES,
        PrimarySocket { link, stage: ImportStage::Asking, spoke_at: Instant::now() },
    );
    let outcome = join(&mut input, &mut resume_point).and_then(|()| keep_up(&mut input, &mut resume_point));
    if let Some(resume_point) = &mut resume_point {
        // A loss that fails the import has been reported already, so this only logs.
        let _ = resume_point.follower.losses.report();
    }
    let stage = input.into_inner().stage;
    // Part of a copy is unchecked, and an import that has stopped would only grow more out of date. So neither is kept,
    // for clients to read or for a promotion to make official.
    if matches!(stage, ImportStage::Copying)
        || outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported)
    {
        role::begin_copy(instance, &mut Worker::new(&instance.store, &instance.clock));
    } else {
        *kept = resume_point;
    }
    outcome
}

/// Tells the primary our address and what we can read. It may refuse any of this, and the link still works.
fn introduce(link: &mut Link) -> io::Result<()> {
    link.call(&[b"REPLCONF", b"listening-port", link.listening_port().to_string().as_bytes()])?;
    if let Some(address) = &link.instance.config.replica_announce {
        link.call(&[b"REPLCONF", b"ip-address", address.host.as_bytes()])?;
    }
    link.call(&[b"REPLCONF", b"capa", b"eof", b"capa", b"psync2"])?;
    link.call(&[b"REPLCONF", b"version", VALKEY_VERSION]).map(drop)
}

/// A primary that keeps us waiting sends empty lines, which this passes over.
fn next_line(input: &mut PrimaryReader) -> io::Result<String> {
    loop {
        let mut line = Vec::new();
        if input.take(LONGEST_LINE).read_until(b'\n', &mut line)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if !line.trim_ascii().is_empty() {
            return Ok(String::from_utf8_lossy(line.trim_ascii()).into());
        }
    }
}

fn unexpected(line: &str) -> io::Error {
    io::Error::other(format!("it answers {}", line.trim_start_matches('-')))
}

fn stopped(reason: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::Unsupported, format!("the import has stopped: {reason}"))
}

/// Resumes from the resume point, or else takes a copy. Either way there is a resume point afterwards.
fn join(input: &mut PrimaryReader, resume_point: &mut Option<ResumePoint>) -> io::Result<()> {
    let (history, next) = resume_point
        .as_ref()
        .map_or(("?", "-1".into()), |resume_point| (&resume_point.history, (resume_point.offset + 1).to_string()));
    input.get_mut().send(&request(&[b"PSYNC", history.as_bytes(), next.as_bytes()]))?;
    let line = next_line(input)?;
    let offset = match (&line.split(' ').collect::<Vec<_>>()[..], resume_point.as_mut()) {
        (["+CONTINUE", renamed @ ..], Some(resume_point)) => {
            // A primary that was promoted goes on with the same history under a new id.
            renamed.iter().for_each(|&history| resume_point.history = history.into());
            resume_point.offset
        }
        (&["+FULLRESYNC", history, offset], _) => {
            let offset = offset.parse::<i64>().ok().and_then(|offset| offset.try_into().ok());
            let offset = offset.ok_or_else(|| unexpected(&line))?;
            *resume_point = None;
            *resume_point = Some(ResumePoint { history: history.into(), offset, follower: take_copy(input)? });
            offset
        }
        // Hosted services take the command away.
        (["-ERR", "unknown", "command", ..], _) => return Err(io::Error::other("it does not allow replicas")),
        _ => return Err(unexpected(&line)),
    };
    let wire = input.get_mut();
    wire.stage = ImportStage::Following { offset };
    wire.link.set_offset(offset);
    wire.link.end_copy();
    // After a copy of unknown length, the commands do not come before this.
    wire.acknowledge()
}

fn take_copy(input: &mut PrimaryReader) -> io::Result<Follower> {
    let (header, instance) = (next_line(input)?, input.get_ref().link.instance);
    let mark = header.strip_prefix("$EOF:").filter(|mark| mark.len() == MARK_BYTES);
    let len = header.strip_prefix('$').and_then(|len| len.parse().ok());
    let len = len.or(mark.map(|_| u64::MAX)).ok_or_else(|| unexpected(&header))?;
    input.get_mut().stage = ImportStage::Copying;
    input.get_ref().link.begin_copy();

    let (mut follower, began) = (Follower::new(&instance.config.import_skips), Instant::now());
    let (worker, mut file) = (&mut Worker::new(&instance.store, &instance.clock), input.take(len));
    worker.serve_primary();
    let mut loader = Loader { instance, worker, source: ImportSource::Primary, losses: &mut follower.losses };
    let loaded = loader.load(&mut file, |db, key| _ = follower.left_out.insert((db, key)));
    let loaded = loaded.map_err(|fault| match fault {
        ReadError::Io(error) => error,
        fault => stopped(format_args!("its copy cannot be read: {}", hidden_if_private(instance, &fault))),
    })?;
    let mut end = vec![0; mark.map_or(0, str::len)];
    file.read_exact(&mut end)?;
    if mark.map_or(file.limit() > 0, |mark| mark.as_bytes() != end) {
        return Err(stopped("its copy does not end where it should"));
    }
    follower.losses.report().map_err(stopped)?;
    follower.check().map_err(explain)?;
    follower.db = loaded.stream_db.unwrap_or(0);
    log::info!("imported {loaded} from the primary in {:.2?}", began.elapsed());
    Ok(follower)
}

/// The fault may name a key, and clients can read why the link is down.
fn hidden_if_private(instance: &Instance, fault: &ReadError) -> String {
    if instance.config.allow_dumps {
        return fault.to_string();
    }
    log::error!("the primary's copy cannot be read: {fault}");
    "the log says why".into()
}

fn explain(stop: StopReason) -> io::Error {
    match stop {
        StopReason::CopyAgain(command) => io::Error::other(format!("only a new copy can follow {command}")),
        StopReason::ForGood(reason) => stopped(reason),
    }
}

/// Applies commands until that fails. The resume point stays only if it is still good.
fn keep_up(input: &mut PrimaryReader, kept: &mut Option<ResumePoint>) -> io::Result<()> {
    let (instance, state) = (input.get_ref().link.instance, LoopState::default());
    let (cx, mut unit) = (&mut Context::for_import(instance, &state), AtomicUnit::default());
    let (mut tidied_ms, mut reported_at) = (0, None::<Instant>);
    while let Some(resume_point) = kept {
        let store = &instance.store;
        // A payload can be longer than its value weighs.
        unit.read(input, UnitLimits { word_bytes: 2 * store.value_limit(), unit_bytes: store.memory_limit() })?;
        let is_asked = match resume_point.follower.apply(cx, &unit) {
            Ok(is_asked) => is_asked,
            Err(stop) => {
                let _ = resume_point.follower.losses.report();
                *kept = None;
                return Err(explain(stop));
            }
        };
        resume_point.offset += unit.sent_bytes;
        input.get_mut().stage = ImportStage::Following { offset: resume_point.offset };
        if is_asked {
            input.get_mut().acknowledge()?;
        }
        if !resume_point.follower.losses.is_empty() && reported_at.is_none_or(|then| then.elapsed() >= REPORT_EVERY) {
            reported_at = Some(Instant::now());
            resume_point.follower.losses.report().map_err(stopped)?;
        }
        if cx.now().ms >= tidied_ms + TIDY_EVERY_MS {
            tidied_ms = cx.now().ms;
            cx.tidy();
        }
    }
    Ok(())
}
