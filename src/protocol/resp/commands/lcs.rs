//! `LCS`.

use crate::command::lcs::Comparison;
use crate::command::string;
use crate::protocol::resp::call::{Args, Call, integer, is};
use crate::protocol::resp::error::{Outcome, SYNTAX};
use crate::store::{Key, Scope};

pub fn lcs(call: &mut Call, args: Args) -> Outcome {
    let keys = call.keys(args);
    let (a, b) = call
        .cx
        .atomically(Scope::Keys(&keys), 0, |cx| {
            let mut copy = |key: &Key| string::value_or_empty(cx, key).map(|value| value.to_cow().into_owned());
            copy(&keys[0]).and_then(|a| Ok((a, copy(&keys[1])?)))
        })
        .map_err(|_| "ERR The specified keys must contain string values")?;
    let (mut len_only, mut places, mut with_len, mut shortest) = (false, false, false, 0);
    let mut options = args[3..].iter();
    while let Some(option) = options.next() {
        match option {
            _ if is(option, "len") => len_only = true,
            _ if is(option, "idx") => places = true,
            _ if is(option, "withmatchlen") => with_len = true,
            _ if is(option, "minmatchlen") => shortest = integer(options.next().ok_or(SYNTAX)?)?.max(0) as usize,
            _ => return Err(SYNTAX),
        }
    }
    if len_only && places {
        return Err("ERR If you want both the length and indexes, please just use IDX.".into());
    }
    let mut runs = Comparison::new(&a, &b).ok_or("ERR String too long for LCS")?.runs();
    let (len, out) = (runs.iter().map(|run| run.len).sum(), &mut call.out);
    if places {
        runs.retain(|run| run.len >= shortest);
        out.map(2);
        out.bulk("matches");
        out.array(runs.len());
        for run in &runs {
            out.array(2 + usize::from(with_len));
            for start in [run.in_a, run.in_b] {
                out.array(2);
                out.count(start);
                out.count(start + run.len - 1);
            }
            if with_len {
                out.count(run.len);
            }
        }
        out.bulk("len");
    }
    if places || len_only {
        out.count(len);
    } else {
        out.bulk(runs.iter().rev().flat_map(|run| &a[run.in_a..][..run.len]).copied().collect::<Vec<u8>>());
    }
    Ok(())
}
