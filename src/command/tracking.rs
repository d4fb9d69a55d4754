//! A connection's side of client-side caching, and the key events that only commands know of.

use std::sync::Arc;

use super::Context;
use crate::instance::Client;
use crate::instance::broker::{Event, Recipient, Registration, TrackingMode, TrackingOptions};
use crate::store::{Halt, Key, Scope, Worker};
use crate::sys::sync::pause;

/// Tracking that is on.
#[derive(Clone)]
struct Active {
    registration: Arc<Registration>,
    mode: TrackingMode,
    /// `CLIENT CACHING` has asked for the opposite of the mode's default, for the next command.
    is_excepted: bool,
}

#[derive(Default)]
pub(super) struct TrackingState {
    active: Option<Active>,
    /// How it was before the running transaction changed it. A tracker that is turned off lasts until that commits.
    before: Option<Option<(Active, TrackingOptions)>>,
}

impl TrackingState {
    fn options(&self) -> Option<TrackingOptions> {
        Some(self.active.as_ref()?.registration.tracker.options().clone())
    }

    fn show(&self, client: &Client) {
        let shown = self.options().map(|options| {
            (options.mode == TrackingMode::Broadcast, options.redirect.map_or(0, |target| target.client.id))
        });
        let mut labels = client.labels();
        let listening = &mut labels.get_or_insert_default().listening;
        (listening.is_tracking, listening.has_broken_redirect) = (shown.is_some(), false);
        (listening.is_broadcast, listening.redirect) = shown.unwrap_or_default();
    }

    pub fn settle(&mut self, is_kept: bool, client: &Client) {
        if let Some(before) = self.before.take().filter(|_| !is_kept) {
            self.active = before.map(|(active, options)| {
                active.registration.set_options(options);
                active
            });
            self.show(client);
        }
    }
}

/// The connection's state, to change.
fn edit<'c>(cx: &'c mut Context, client: &Client) -> &'c mut TrackingState {
    let is_undoable = cx.is_in_scope();
    cx.receivers.has_undo |= is_undoable;
    let state = &mut cx.receiver(client).tracking;
    if is_undoable && state.before.is_none() {
        state.before = Some(state.active.clone().zip(state.options()));
    }
    state
}

fn active<'c>(cx: &'c Context, client: &Client) -> Option<&'c Active> {
    cx.known_receiver(client)?.tracking.active.as_ref()
}

/// `None` while tracking is off.
pub fn options(cx: &Context, client: &Client) -> Option<TrackingOptions> {
    cx.known_receiver(client)?.tracking.options()
}

pub fn mode(cx: &Context, client: &Client) -> Option<TrackingMode> {
    Some(active(cx, client)?.mode)
}

pub fn is_excepted(cx: &Context, client: &Client) -> bool {
    active(cx, client).is_some_and(|active| active.is_excepted)
}

/// Turns tracking on, or replaces its options.
pub fn start(cx: &mut Context, client: &Client, options: TrackingOptions) -> Result<(), Halt> {
    let (instance, mode) = (cx.instance, options.mode);
    let owner = Recipient { loop_number: cx.loop_number, client: Arc::clone(&cx.receiver(client).client) };
    let state = edit(cx, client);
    match &mut state.active {
        Some(active) => {
            active.registration.set_options(options);
            active.mode = mode;
        }
        None => {
            let registration = instance.tracking.register(owner, options, &instance.store).into();
            state.active = Some(Active { registration, mode, is_excepted: false });
        }
    }
    state.show(client);
    // Another loop may be in a batch that it began before anybody tracked, and would tell nobody of its writes.
    if !instance.tracking.is_heard_by_all() {
        Worker::atomically(&mut cx.worker, Scope::everything(), |_| instance.tracking.note_heard_by_all())?;
    }
    cx.follow_listeners();
    cx.begin_tracked_request(client);
    Ok(())
}

pub fn stop(cx: &mut Context, client: &Client) {
    if active(cx, client).is_some() {
        let state = edit(cx, client);
        state.active = None;
        state.show(client);
    }
}

/// Tracks the next command's keys if the mode would not, and does not if it would.
pub fn except_next(cx: &mut Context, client: &Client) {
    edit(cx, client).active.iter_mut().for_each(|active| active.is_excepted = true);
}

impl Context<'_> {
    /// Has the rest of this batch follow a change of who listens to the store.
    pub fn follow_listeners(&mut self) {
        self.worker.follow_listeners();
    }

    /// Call it before each request of a connection that may be tracking keys, and [`Self::end_tracked_request`] after.
    pub fn begin_tracked_request(&mut self, client: &Client) {
        self.receivers.is_tracking = active(self, client).is_some();
        self.worker.set_author(if self.receivers.is_tracking { client.id } else { 0 });
    }

    pub fn end_tracked_request(&mut self, client: &Client, ends_exception: bool) {
        self.worker.set_author(0);
        if std::mem::take(&mut self.receivers.is_tracking) && ends_exception {
            self.receiver(client).tracking.active.iter_mut().for_each(|active| active.is_excepted = false);
        }
    }

    /// Whether a command that only reads has to call [`Self::before_reading`].
    #[inline(always)]
    pub fn observes_reads(&self) -> bool {
        self.receivers.is_tracking | self.instance.key_events.wants_misses()
    }

    /// Tracks the key if the client wants that, and publishes a miss if anybody does.
    pub fn before_reading(&mut self, client: &Client, key: &Key) {
        let tracks = |active: &&Active| match active.mode {
            TrackingMode::Default => true,
            TrackingMode::OptIn => active.is_excepted,
            TrackingMode::OptOut => !active.is_excepted,
            TrackingMode::Broadcast => false,
        };
        if let Some(active) = active(self, client).filter(tracks) {
            self.instance.tracking.track(key, &active.registration.tracker);
            pause();
        }
        let is_missing =
            |cx: &mut Self| Worker::with_key(&mut cx.worker, key, |worker| worker.item(key).is_none()).unwrap_or(false);
        if self.instance.key_events.wants_misses() && is_missing(self) {
            self.note_miss(key);
        }
    }

    /// A transaction publishes it when it commits.
    #[cold]
    fn note_miss(&mut self, key: &Key) {
        let events = &self.instance.key_events;
        if !self.is_in_scope() {
            return events.publish(Event::KeyMiss, key);
        }
        if self.defer_bytes(key.bytes.len() + size_of::<[usize; 16]>()) <= self.instance.broker.push_limit() {
            let (events, bytes, id) = (Arc::clone(events), key.bytes.to_vec(), key.id);
            self.worker.before_unlocking(move || events.publish(Event::KeyMiss, &Key { bytes: &bytes, id }));
        }
    }

    /// Names, for key events, what the running command changes from here on. Call it in the command's scope.
    #[inline(always)]
    pub fn name_event(&mut self, event: Event) {
        self.worker.name_changes(event as u8);
    }

    /// For a second event of one change, which the running command has made.
    pub(super) fn add_event(&mut self, event: Event, key: &Key) {
        self.name_event(event);
        self.worker.note_written(key);
    }
}
