//! What `SRANDMEMBER`, `ZRANDMEMBER` and `HRANDFIELD` have in common.

use super::arguments::signed_count;
use crate::command::random::{Draw, Population};
use crate::protocol::resp::call::{Args, is};
use crate::protocol::resp::error::{Outcome, SYNTAX};
use crate::protocol::resp::reply::Reply;

const EMPTY_BULK_BYTES: usize = "$0\r\n\r\n".len();

pub struct DrawRequest {
    /// Without a count, the reply is one name and not an array.
    draw: Option<Draw>,
    with_pairs: bool,
}

impl DrawRequest {
    /// Reads `[count [OPTION]]`, where the option asks for each name's score or value too.
    #[inline]
    pub fn new(words: Args, option: &str) -> Outcome<Self> {
        let Some((count, options)) = words.split_first() else { return Ok(Self { draw: None, with_pairs: false }) };
        let (repeats, count) = signed_count(count)?;
        let with_pairs = match options {
            [] => false,
            [word] if is(word, option) => true,
            _ => return Err(SYNTAX),
        };
        if with_pairs && count > i64::MAX as usize / 2 {
            return Err("ERR value is out of range".into());
        }
        Ok(Self { draw: Some(if repeats { Draw::Repeating(count) } else { Draw::Distinct(count) }), with_pairs })
    }

    /// `second` writes the other half of a pair.
    #[inline]
    pub fn answer<'a, P: Population<'a>>(
        self,
        from: Option<P>,
        out: &mut Reply,
        second: impl Fn(P::Member, &mut Reply) -> Outcome,
    ) -> Outcome {
        let size = from.map_or(0, P::size);
        match self.draw {
            Some(draw) => {
                let (count, bytes) =
                    (draw.count(size), from.map_or(0, |from| draw.repeated_bytes(from, self.with_pairs)));
                // Repeats can make a reply of any length, which is better refused before it is built.
                out.check_budget(count.min(1 << 48) * EMPTY_BULK_BYTES + bytes.min(1 << 48))?;
                out.array(if self.with_pairs && !out.resp3 { 2 * count } else { count });
            }
            None if size == 0 => out.null(),
            None => {}
        }
        let Some(from) = from else { return Ok(()) };
        self.draw.unwrap_or(Draw::Distinct(1)).run(from, |member| {
            if self.with_pairs && out.resp3 {
                out.array(2);
            }
            out.stored(P::name(member))?;
            if self.with_pairs { second(member, out) } else { Ok(()) }
        })
    }
}
