//! Writes a script's result as a reply.

use super::Reply;
use crate::script::{Part, Sink};

impl Sink for Reply<'_> {
    fn write(&mut self, part: Part) -> Result<(), String> {
        let text_bytes = match part {
            Part::BigNumber(text)
            | Part::Bulk(text)
            | Part::Verbatim { text, .. }
            | Part::Status(text)
            | Part::Error(text) => text.len(),
            _ => 0,
        };
        self.check_budget(text_bytes).map_err(|error| error.line)?;
        match part {
            Part::Null => self.null(),
            Part::Boolean(truth) => self.boolean(truth),
            Part::Integer(number) => self.int(number),
            Part::Double(number) => self.score(number),
            Part::BigNumber(digits) => self.numeral(b'(', digits),
            Part::Bulk(text) => self.bulk(text),
            Part::Verbatim { format, text } => self.verbatim(format, text),
            Part::Status(line) => self.status(line),
            Part::Error(line) => self.error(line),
            Part::Array(len) => self.array(len),
            Part::Set(len) => self.set(len),
            Part::Map(pairs) => self.map(pairs),
        }
        Ok(())
    }
}
