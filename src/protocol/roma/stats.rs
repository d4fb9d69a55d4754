//! `stats` as ROMA's clients read it: lines of a name and a value, chosen by a regular expression.

use regex_lite::RegexBuilder;

use crate::command::Context;
use crate::protocol::lines::reply::END;
use crate::protocol::stats;

/// With this, no filter takes more than about a millisecond.
const MAX_COMPILED_BYTES: usize = 8 << 10;

/// Writes all of the reply but its last line, and returns that. A filter that cannot be read matches nothing, since
/// the Ruby client takes no error for an answer.
pub fn report(filter: &[u8], cx: &mut Context, out: &mut Vec<u8>) -> &'static [u8] {
    let compile = |filter| RegexBuilder::new(filter).size_limit(MAX_COMPILED_BYTES).build().ok();
    if let Some(filter) = str::from_utf8(filter).ok().and_then(compile) {
        let mut write = |name: &str, value: &str| {
            if filter.is_match(name) {
                [name, " ", value, "\r\n"].into_iter().for_each(|part| out.extend_from_slice(part.as_bytes()));
            }
        };
        stats::report(b"", cx, &mut write).expect("the general figures are never refused");
    }
    END
}
