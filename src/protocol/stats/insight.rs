//! The groups of statistics that memcached lacks: hot keys, prefixes, slow requests and errors.

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::{StatWriter, shown_address};
use crate::command::Context;
use crate::insight::{NamedCount, RankBy};

/// Keys are for people to read here, so `user:7` stays as it is. Bytes beyond ASCII are always encoded.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'"').add(b'\'').add(b'\\');
/// The log can be set to hold far more than one reply should.
const MOST_SLOW_REQUESTS: usize = 128;

pub(super) fn hot_keys(cx: &Context, report: &mut StatWriter) {
    for (by, measure) in RankBy::NAMED {
        for (rank, hot) in (1..).zip(cx.instance.insight.hot_keys(measure, cx.now().ms)) {
            report.add(format_args!("{by}:{rank}:key"), percent_encode(&hot.key, ESCAPED));
            report.add(format_args!("{by}:{rank}:db"), hot.database);
            report.add(format_args!("{by}:{rank}:per_second"), format_args!("{:.1}", hot.per_second));
        }
    }
}

pub(super) fn prefixes(cx: &Context, report: &mut StatWriter) {
    for (rank, prefix) in (1..).zip(cx.instance.insight.prefixes(cx.now().ms)) {
        prefix.named().for_each(|(name, value)| report.add(format_args!("{rank}:{name}"), value));
    }
}

/// The newest is first. What an entry lacks is left out, since a line cannot hold an empty value.
pub(super) fn slow_log(cx: &Context, report: &mut StatWriter) {
    for (rank, slow) in (1..).zip(cx.instance.insight.slow_log.newest(MOST_SLOW_REQUESTS)) {
        let escaped = |bytes: &[u8]| percent_encode(bytes, ESCAPED).to_string();
        let figures = [
            ("id", slow.id.to_string()),
            ("time", slow.unix_secs.to_string()),
            ("duration_us", slow.duration_us.to_string()),
            ("lock_wait_us", slow.lock_wait_us.to_string()),
            ("protocol", slow.request.protocol.as_str().into()),
            ("command", slow.request.command),
            ("requests", slow.requests.to_string()),
            ("db", slow.db.to_string()),
            ("key", escaped(&slow.request.key.unwrap_or_default())),
            ("script", slow.request.script.unwrap_or_default()),
            ("client_id", slow.client_id.to_string()),
            ("addr", shown_address(slow.peer)),
            ("client_name", escaped(&slow.client_name)),
        ];
        for (name, value) in figures.into_iter().filter(|(_, value)| !value.is_empty()) {
            report.add(format_args!("{rank}:{name}"), value);
        }
    }
}

pub(super) fn latency(cx: &Context, report: &mut StatWriter) {
    let (slow_log, times) = (&cx.instance.insight.slow_log, cx.instance.insight.service_times());
    report.add("slow_requests", slow_log.total());
    slow_log.threshold_us().into_iter().for_each(|us| report.add("slow_threshold_us", us));
    report.add("samples", times.count());
    times.cumulative().for_each(|(bound, count)| report.add(format_args!("within_ns:{}", bound.as_nanos()), count));
}

pub(super) fn counts(counts: &[NamedCount], report: &mut StatWriter) {
    for NamedCount { protocol, name, count } in counts {
        report.add(format_args!("{}:{name}", protocol.as_str()), count);
    }
}
