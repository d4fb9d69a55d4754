//! A replica's thread: it takes up the role, follows the primary over a link, and tries again when that ends.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use super::applier::Applier;
use super::foreign::{self, ResumePoint};
use super::link::{LONGEST_SILENCE, Link, connect, is_pause, note_copying, note_up};
use super::role::{self, Succession};
use crate::certificates;
use crate::instance::Instance;
use crate::instance::replication::LinkPhase;
use crate::primary::Address;
use crate::store::Role;

/// The wait between attempts doubles from the first of these to the second.
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_secs(1);
const READ_BYTES: usize = 256 << 10;

fn take_turn(instance: &Instance) -> MutexGuard<'_, ()> {
    instance.replication.link_turn.lock().expect("a panic ends the process")
}

pub(super) fn take_up_role(instance: &Arc<Instance>, number: u64) {
    let (replication, turn) = (&instance.replication, take_turn(instance));
    let Some(primary) = replication.wanted(number) else { return };
    match &primary {
        None => role::promote(instance, Succession::Forced),
        Some(_) => role::demote(instance),
    }
    replication.settle(number, instance.clock.now().ms);
    drop(turn);
    match primary {
        None => log::info!("this server is now a primary"),
        Some(primary) => keep_following(instance, number, &primary),
    }
}

fn keep_following(instance: &Arc<Instance>, number: u64, primary: &Address) {
    log::info!("this server is now a replica of {primary}");
    let (replication, mut resume_point, mut retry) = (&instance.replication, None, FIRST_RETRY);
    while replication.wanted(number).is_some() {
        let began = Instant::now();
        let error = attempt(instance, number, primary, &mut resume_point).err();
        let error = error.unwrap_or_else(|| io::Error::other("the primary has stopped"));
        let (fault, is_final) = (explained(&error), error.kind() == ErrorKind::Unsupported);
        if !replication.attach(number, None) {
            return;
        }
        replication.report(number, |link| {
            if link.fault.as_ref() != Some(&fault) {
                log::warn!("no link to the primary {primary}: {fault}");
            }
            if link.phase == LinkPhase::Up {
                link.down_since_ms = Some(instance.clock.now().ms);
            }
            (link.phase, link.fault) = (LinkPhase::Connecting, Some(fault));
        });
        if is_final {
            return;
        }
        retry = if began.elapsed() > LAST_RETRY { FIRST_RETRY } else { (2 * retry).min(LAST_RETRY) };
        // Each attempt would cost the primary another copy.
        let is_hopeless = error.kind() == ErrorKind::OutOfMemory;
        std::thread::sleep(if is_hopeless { LONGEST_SILENCE } else { retry });
    }
}

/// The error in printable ASCII, since it may quote the primary.
fn explained(error: &io::Error) -> String {
    let text = match error.kind() {
        ErrorKind::WouldBlock => "it does not answer".into(),
        ErrorKind::UnexpectedEof => "it has closed the connection".into(),
        _ => certificates::explain(error),
    };
    text.chars().map(|letter| if letter == ' ' || letter.is_ascii_graphic() { letter } else { '?' }).collect()
}

/// Returns `Ok` if the primary has ended the stream.
fn attempt(
    instance: &Arc<Instance>,
    number: u64,
    primary: &Address,
    resume_point: &mut Option<ResumePoint>,
) -> io::Result<()> {
    // A change of role can interrupt a socket, but not the making of one. So the turn is taken only afterwards.
    let socket = connect(primary)?;
    let _turn = take_turn(instance);
    if !instance.replication.attach(number, Some(socket.try_clone()?.into())) {
        return Ok(());
    }
    let mut link = Link::open(instance, number, primary, socket)?;
    match link.ask_for_stream()? {
        reply if reply == "+OK" => {
            role::set(instance, Role::Replica);
            *resume_point = None;
            apply(instance, &mut link.stream, |applier| report_progress(instance, number, applier))
        }
        reply if reply.starts_with("-ERR unknown command") => {
            role::set(instance, Role::Importer);
            foreign::follow(&mut link, resume_point)
        }
        reply => Err(io::Error::other(format!("it answers {}", reply.trim_start_matches('-')))),
    }
}

fn report_progress(instance: &Instance, number: u64, applier: &Applier) {
    instance.replication.report(number, |link| {
        link.heard_ms = instance.clock.now().ms;
        if let Some(offset) = applier.offset() {
            note_up(link);
            link.offset = offset;
        } else if applier.is_copying() {
            note_copying(link);
        }
    });
}

/// Makes the store a copy of the one that [feeds](super::feed) the stream, until that ends the stream. Reads of the
/// stream block. Afterwards the store is a replica with no link: [promote](super::promote) it, and open its access.
pub fn follow(instance: &Instance, stream: impl Read + Write) -> io::Result<()> {
    let _turn = take_turn(instance);
    role::demote(instance);
    apply(instance, &mut BufReader::new(stream), |_| ())
}

fn apply<S: Read + Write>(
    instance: &Instance,
    stream: &mut BufReader<S>,
    progress: impl Fn(&Applier),
) -> io::Result<()> {
    let (mut applier, mut buffer, mut len, mut heard_at) =
        (Applier::new(instance), vec![0; READ_BYTES], 0, Instant::now());
    while !applier.has_ended() {
        // A long message gets its room only as it comes.
        if buffer.len() - len < READ_BYTES / 4 {
            buffer.resize(len + len / 2, 0);
        }
        match stream.read(&mut buffer[len..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(read) => len += read,
            Err(error) if is_pause(&error) && heard_at.elapsed() < LONGEST_SILENCE => continue,
            Err(error) => return Err(error),
        }
        let applied = applier.apply(&buffer[..len])?;
        heard_at = Instant::now();
        if applied > 0 {
            buffer.copy_within(applied..len, 0);
            len -= applied;
            if buffer.len() > 4 * READ_BYTES && len < READ_BYTES / 2 {
                buffer.truncate(READ_BYTES);
                buffer.shrink_to_fit();
            }
        }
        // Sentinel must be shown an offset before `WAIT` can count on it.
        progress(&applier);
        if let Some(answer) = applier.answer() {
            stream.get_mut().write_all(&answer).and_then(|()| stream.get_mut().flush())?;
        }
    }
    Ok(())
}
