//! Redis's protocol: RESP2, RESP3 and inline commands.
//!
//! [`COMMANDS`] describes each command and names its handler in `commands`. A handler reads its arguments, calls
//! the command layer and writes the reply. `call` makes the checks that all commands share.

mod call;
mod commands;
mod error;
mod handover;
mod inline;
mod limits;
mod listening;
mod lookup;
mod out_of_scope;
mod parse;
pub(crate) mod replay;
mod reply;
mod script_result;
mod shebang;
mod slots;
mod table;
mod transaction;

pub use crate::REDIS_VERSION;
pub use commands::config::{parse as parse_setting, show as show_setting};
use error::Error;
pub use lookup::{Command, KeySpec, find};
pub use out_of_scope::part_with;
pub use parse::{Request, parse};
use reply::Reply;
pub use table::COMMANDS;

use std::sync::atomic::Ordering::Relaxed;

use call::Call;
use limits::first_request_limit;
use listening::PushState;
use transaction::Transaction;

use super::driver::{Flow, Parsed, Protocol, Resume};
use super::login::Login;
use super::pause::Pausable;
use crate::command::Context;
use crate::instance::replication::Access;
use crate::instance::{Client, Counter, PauseMode};
use crate::replies::Replies;
use crate::store::Key;

/// What `CLIENT REPLY` has asked for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ReplyMode {
    #[default]
    On,
    Off,
    /// For this many requests, counting the running one.
    Skip(u8),
}

#[derive(Default)]
pub struct Resp {
    db: u8,
    resp3: bool,
    replies: ReplyMode,
    listening: PushState,
    /// There is a transaction, it is listening, or replies are not on. It spares `GET` and `SET` from asking all that.
    is_in_a_mode: bool,
    /// The server is a cluster's node, which counts as a mode.
    is_routed: bool,
    /// How many arguments of a refused request are still to be thrown away.
    to_skip: u32,
    /// Present from `WATCH` or `MULTI` until the transaction ends.
    transaction: Option<Box<Transaction>>,
}

impl Resp {
    pub(super) fn heap_bytes(&self) -> usize {
        self.transaction.as_ref().map_or(0, |transaction| transaction.heap_bytes())
    }

    /// Call it before the first request.
    pub(super) fn begin(&mut self, cx: &Context) {
        self.is_routed = cx.instance.is_cluster_node();
        self.is_in_a_mode = self.is_routed;
    }

    /// Whether `GET` and `SET` may take their short path although there is a mode: it is only that of a cluster's
    /// node, and the key is that node's.
    #[inline(never)]
    fn is_only_routed(&self, key: &Key, cx: &Context) -> bool {
        !self.has_own_mode()
            && !cx.observes_reads()
            && cx.instance.config.cluster.as_ref().is_some_and(|cluster| cluster.owns(key.bytes))
    }

    fn has_own_mode(&self) -> bool {
        self.transaction.is_some() || self.replies != ReplyMode::On || self.listening.is_on
    }

    pub(super) fn close(mut self, cx: &mut Context) {
        self.end_transaction(cx);
    }

    /// While misses are published, `GET` takes the path of other commands, which looks for them.
    #[inline(always)]
    pub(super) fn follow_key_events(&mut self, cx: &Context) {
        self.is_in_a_mode |= cx.instance.key_events.wants_misses();
    }

    /// A replica's `GET` and `SET` take the path of other commands, which refuses what it must.
    #[inline(always)]
    pub(super) fn follow_access(&mut self, cx: &Context) {
        self.is_in_a_mode |= cx.access != Access::Open;
    }

    fn select(&mut self, db: u8, cx: &mut Context, client: &Client) {
        (self.db, cx.db) = (db, db);
        client.db.store(db, Relaxed);
    }

    fn choose_version(&mut self, resp3: bool, client: &Client) {
        self.resp3 = resp3;
        client.resp_version.store(2 + u8::from(resp3), Relaxed);
    }

    /// Follows a request that ran in a mode, or entered one. Its reply starts at `replied`.
    fn update_mode(&mut self, is_answered: bool, client: &Client, out: &mut Replies, replied: usize) {
        if self.replies != ReplyMode::On && !self.listening.has_pushed {
            out.truncate(replied);
        }
        if let (ReplyMode::Skip(count), true) = (self.replies, is_answered) {
            self.replies = if count > 1 { ReplyMode::Skip(count - 1) } else { ReplyMode::On };
        }
        client.set_transaction(self.transaction.as_ref().map_or((None, 0), |transaction| transaction.sizes()));
        self.is_in_a_mode = self.is_routed || self.has_own_mode();
    }

    #[inline(never)]
    fn execute_other(
        &mut self,
        request: &Request,
        key: Option<&Key>,
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Flow {
        let replied = out.len();
        if self.listening.is_on {
            cx.begin_tracked_request(client);
        }
        let mut call = Call::new(self, cx, client, out);
        match *request {
            Request::Get { key: name } => call.dispatch(Some(lookup::GET), &[b"GET", name], key),
            Request::Set { key: name, value } => call.dispatch(Some(lookup::SET), &[b"SET", name, value], key),
            Request::Array { command, words, .. } => {
                let mut args = call::ArgList::new();
                words.for_each(|word| args.push(word));
                call.dispatch(command, &args, key);
            }
            Request::Inline(line) => match inline::split(line) {
                Some(words) if words.is_empty() => {}
                Some(words) => call.dispatch_inline(&words.iter().map(Vec::as_slice).collect::<Vec<_>>()),
                None => call.hang_up("unbalanced quotes in request"),
            },
            Request::TooLarge { to_skip } => {
                call.state.to_skip = to_skip;
                call.cx.counters.count(Counter::StoresTooLarge);
                call.reject(None, error::TOO_LARGE);
            }
            Request::Skipped => call.state.to_skip -= 1,
            Request::Empty => {}
            Request::Broken(fault) => call.hang_up(&fault.to_string()),
        }
        let (command, flow) = (call.command, call.flow);
        if self.is_in_a_mode || self.has_own_mode() {
            let is_answered = !flow.repeats() && !matches!(request, Request::Skipped | Request::Empty);
            self.update_mode(is_answered, client, out, replied);
            if self.listening.is_on {
                self.update_listening((command, flow), cx, client, out);
            }
        }
        self.follow_key_events(cx);
        // This request may have changed the role.
        cx.follow_role();
        self.follow_access(cx);
        flow
    }
}

impl Pausable for Resp {
    fn is_held(&self, request: &Request, held: PauseMode, cx: &Context) -> bool {
        let named = |name: Option<&[u8]>, word: Option<&[u8]>| {
            let command = find(name?)?;
            let command = word.and_then(|word| command.subcommand(word)).unwrap_or(command);
            Some((command.name, command.may_write_given(word.unwrap_or_default(), cx)))
        };
        let command = match *request {
            Request::Set { .. } => return true,
            Request::Array { mut words, .. } => named(words.next(), words.next()),
            Request::Inline(line) => inline::split(line)
                .and_then(|words| named(words.first().map(Vec::as_slice), words.get(1).map(Vec::as_slice))),
            _ => None,
        };
        match command.map(|(name, _)| name) {
            // Unlike Redis, which leaves no way to end a pause of all requests.
            Some("client|pause" | "client|unpause") => false,
            _ if held == PauseMode::All => true,
            Some("exec") => self.transaction.as_ref().is_some_and(|transaction| transaction.may_write(cx)),
            _ => command.is_some_and(|(_, may_write)| may_write),
        }
    }
}

impl Protocol for Resp {
    type Request<'a> = Request<'a>;

    #[inline(always)]
    fn parse<'a>(&self, input: &'a [u8], resume: &mut Resume, cx: &Context) -> Parsed<Request<'a>> {
        if self.to_skip > 0 { parse::skip(input) } else { parse(input, resume, || first_request_limit(input, cx)) }
    }

    #[inline(always)]
    fn parse_common<'a>(&self, input: &'a [u8], _: &Context) -> Option<(Request<'a>, usize)> {
        if self.to_skip > 0 { None } else { parse::get_or_set(input) }
    }

    #[inline(always)]
    fn key<'a>(request: &Self::Request<'a>) -> Option<&'a [u8]> {
        match *request {
            Request::Get { key } | Request::Set { key, .. } => Some(key),
            Request::Array { key, .. } => key,
            _ => None,
        }
    }

    #[inline]
    fn member<'a>(request: &Self::Request<'a>) -> Option<&'a [u8]> {
        let Request::Array { command, mut words, .. } = *request else { return None };
        words.nth(command?.member_at?.get().into())
    }

    #[inline(always)]
    fn is_quick(request: &Request) -> bool {
        matches!(
            request,
            Request::Get { .. }
                | Request::Set { .. }
                | Request::Array { command: Some(Command { is_quick: true, .. }), .. }
        )
    }

    #[inline(always)]
    fn execute(
        &mut self,
        request: &Request,
        key: Option<&Key>,
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Flow {
        match (*request, key) {
            (Request::Get { .. }, Some(key)) if !self.is_in_a_mode || self.is_only_routed(key, cx) => {
                lookup::set_last_command(client, Some(lookup::GET));
                Call::new(self, cx, client, out).answer(lookup::GET, |call| commands::strings::get_key(call, key))
            }
            (Request::Set { value, .. }, Some(key)) if !self.is_in_a_mode || self.is_only_routed(key, cx) => {
                lookup::set_last_command(client, Some(lookup::SET));
                Call::new(self, cx, client, out)
                    .answer(lookup::SET, |call| commands::strings::set_plain(call, key, value))
            }
            _ => self.execute_other(request, key, cx, client, out),
        }
    }

    #[inline(always)]
    fn db(&self) -> u8 {
        self.db
    }

    #[inline(always)]
    fn may_batch(&self) -> bool {
        self.to_skip == 0
    }
}

impl Login for Resp {
    const TOO_LARGE: &'static [u8] = b"-ERR Protocol error: unauthenticated request too large\r\n";

    fn before_login(&mut self, request: &Request, cx: &mut Context, client: &Client, out: &mut Replies) -> Flow {
        let is_open = |command: Option<&Command>| command.is_some_and(Command::needs_no_login);
        let allowed = match *request {
            Request::Array { command, .. } => is_open(command),
            Request::Inline(line) => {
                inline::split(line).is_none_or(|words| words.first().is_none_or(|name| is_open(find(name))))
            }
            Request::Empty | Request::Broken(_) => true,
            _ => false,
        };
        if allowed {
            return self.execute_other(request, None, cx, client, out);
        }
        cx.counters.count(Counter::Unauthenticated);
        Call::new(self, cx, client, out).reject(None, Error::fixed("NOAUTH Authentication required."));
        Flow::Next
    }
}
