//! `LCS`.

use crate::command::lcs::{Comparison, operands};
use crate::protocol::resp::call::{Args, Call, integer, is};
use crate::protocol::resp::error::{Error, Outcome, SYNTAX};
use crate::store::Scope;

#[derive(Default)]
struct Options {
    len_only: bool,
    places: bool,
    with_len: bool,
    shortest: usize,
}

impl Options {
    fn parse(words: Args) -> Outcome<Self> {
        let (mut options, mut words) = (Self::default(), words.iter());
        while let Some(word) = words.next() {
            match word {
                _ if is(word, "len") => options.len_only = true,
                _ if is(word, "idx") => options.places = true,
                _ if is(word, "withmatchlen") => options.with_len = true,
                _ if is(word, "minmatchlen") => {
                    options.shortest = integer(words.next().ok_or(SYNTAX)?)?.max(0) as usize
                }
                _ => return Err(SYNTAX),
            }
        }
        if options.len_only && options.places {
            return Err("ERR If you want both the length and indexes, please just use IDX.".into());
        }
        Ok(options)
    }
}

pub fn lcs(call: &mut Call, args: Args) -> Outcome {
    let keys = call.keys_among(args);
    let operands = call.cx.atomically(Scope::keys(&keys), call.out.bytes, |cx, _| operands(cx, &keys[0], &keys[1]))?;
    let operands = operands.map_err(|_| "ERR The specified keys must contain string values")?;
    let Options { len_only, places, with_len, shortest } = Options::parse(&args[3..])?;
    let [a, b] = operands.ok_or(Error::limit("ERR String too long for LCS"))?;
    let mut runs = Comparison::new(&a, &b).runs();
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
