//! A load in words, for a report. It gives the defaults too, which the command line does not show.

use super::{Plan, key_len, named_commands};
use crate::options::{KeyPattern, Load, Weights};

pub fn describe(load: &Load, plan: &Plan) -> String {
    let connections = count(u64::from(load.threads * load.clients), "connection");
    let threads = count(load.threads.into(), "thread");
    let mut parts = vec![
        format!("{} protocol", load.protocol.name()),
        format!("{connections} from {threads} at depth {}", load.pipeline),
        commands(load, plan),
        keys(load, plan),
        values(load),
    ];
    parts.extend(load.expiry_range.map(|range| format!("expiry after {} s", span(range))));
    parts.extend(load.rate.map(|rate| format!("{} a second", count(rate.into(), "request"))));
    let ends = plan.duration.map(|duration| format!("{} s", duration.as_secs_f64())).into_iter();
    let ends: Vec<_> = ends.chain(plan.requests.map(|requests| count(requests, "request"))).collect();
    parts.push(format!("for {}", ends.join(" or ")));
    parts.join("; ")
}

fn commands(load: &Load, plan: &Plan) -> String {
    if load.set_on_miss {
        return "get, and set after each miss".into();
    }
    let named = named_commands(load).unwrap_or_default().into_iter().map(|(_, weight)| weight);
    let literal = (0..load.command.len()).map(|index| load.command_ratio.get(index).copied().unwrap_or(1));
    let weights: Vec<_> = named.chain(literal).map(f64::from).collect();
    let shares = plan.operations.iter().zip(&weights).map(|(operation, weight)| {
        let keys = if operation.keys > 1 { format!(" of {} keys", operation.keys) } else { String::new() };
        format!("{}% {}{keys}", (1e3 * weight / weights.iter().sum::<f64>()).round() / 10.0, operation.name)
    });
    shares.collect::<Vec<_>>().join(", ")
}

fn keys(load: &Load, plan: &Plan) -> String {
    let order = match (&load.trace, load.key_pattern) {
        (Some(trace), _) => return format!("keys of {} B from {}", key_len(load), trace.display()),
        (None, KeyPattern::Uniform) => "uniform".into(),
        (None, KeyPattern::Zipf) => format!("Zipf({})", load.key_zipf_exp),
        (None, KeyPattern::Sequential) => "sequential".into(),
    };
    format!("{} of {} B", count(plan.keys.len() as u64, &format!("{order} key")), key_len(load))
}

fn values(load: &Load) -> String {
    let files: Vec<_> = load.records.iter().map(|file| file.display().to_string()).collect();
    match (&load.data_size_list, load.data_size_range) {
        _ if !files.is_empty() => format!("values from {}", files.join(", ")),
        (Some(Weights(sizes)), _) => {
            let sizes: Vec<_> = sizes.iter().map(|(size, weight)| format!("{size} B (weight {weight})")).collect();
            format!("values of {}", sizes.join(", "))
        }
        (None, Some(range)) if load.data_size_log => format!("values of {} B on a logarithmic scale", span(range)),
        (None, Some(range)) => format!("values of {} B", span(range)),
        (None, None) => format!("values of {} B", load.data_size),
    }
}

fn span((low, high): (u32, u32)) -> String {
    if low == high { low.to_string() } else { format!("{low} to {high}") }
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_has_the_defaults_and_the_options() {
        let cases = [
            (
                "",
                "text protocol; 50 connections from 1 thread at depth 1; 9.1% set, 90.9% get; \
                 100000 uniform keys of 20 B; values of 32 B; for 10 s",
            ),
            (
                "-P resp -t 2 -c 1 -w mget:3 --command PING --key-pattern zipf --data-size-range 8-90 --ttl 5 \
                 --rate 7 -n 4 --test-time 0.5",
                "resp protocol; 2 connections from 2 threads at depth 1; 75% mget of 10 keys, 25% PING; \
                 100000 Zipf(1) keys of 20 B; values of 8 to 90 B; expiry after 5 s; 7 requests a second; \
                 for 0.5 s or 8 requests",
            ),
        ];
        for (options, expected) in cases {
            let load = Load::from_words(options).unwrap();
            assert_eq!(describe(&load, &Plan::new(&load).unwrap()), expected);
        }
    }
}
