//! Passes over what ostia has no place for: streams, arrays and modules' data. None of them states its size.

use std::io::BufRead;

use super::ReadError;
use super::input::Input;

const STREAM_ID_BYTES: u64 = 16;
const TIME_BYTES: u64 = 8;

/// Each `revision` of the layout, from 1 to 5, adds to the one before.
pub fn stream(input: &mut Input<impl BufRead>, revision: u8) -> Result<(), ReadError> {
    // The entries, in listpacks under their first ids.
    input.repeat(|input| input.skip_string().and_then(|()| input.skip_string()))?;
    // The length and the last id; later also the first id, the highest deleted one, and the number ever added.
    input.skip_lengths(if revision >= 2 { 8 } else { 3 })?;
    input.repeat(|input| consumer_group(input, revision))?;
    if revision >= 4 {
        // What keeps producers from adding an entry twice: two settings, each producer's ids, and two counts.
        input.skip_lengths(2)?;
        input.repeat(|input| {
            input.skip_string()?;
            input.repeat(|input| input.skip_string().and_then(|()| input.skip_lengths(2)))
        })?;
        input.skip_lengths(2)?;
    }
    Ok(())
}

fn consumer_group(input: &mut Input<impl BufRead>, revision: u8) -> Result<(), ReadError> {
    input.skip_string()?;
    input.skip_lengths(if revision >= 2 { 3 } else { 2 })?;
    // The entries that are pending, and then the consumers with theirs.
    input.repeat(|input| input.skip(STREAM_ID_BYTES + TIME_BYTES).and_then(|()| input.skip_lengths(1)))?;
    input.repeat(|input| {
        input.skip_string()?;
        input.skip(if revision >= 3 { 2 * TIME_BYTES } else { TIME_BYTES })?;
        input.repeat(|input| input.skip(STREAM_ID_BYTES))
    })?;
    // The entries that consumers have given back.
    if revision >= 5 { input.repeat(|input| input.skip(STREAM_ID_BYTES)) } else { Ok(()) }
}

pub fn array(input: &mut Input<impl BufRead>) -> Result<(), ReadError> {
    let (count, has_next_index) = (input.length()?, input.length()? != 0);
    input.skip_lengths(has_next_index.into())?;
    (0..count).try_for_each(|_| match (input.length()?, input.length()?) {
        (_, 0 | 3) => input.skip_string(),
        (_, 1 | 2) => input.skip(8),
        _ => Err(ReadError::Damaged("an array's element has no known form")),
    })
}

/// A module writes numbers and strings, each after a tag, and a zero ends them.
pub fn module_data(input: &mut Input<impl BufRead>) -> Result<(), ReadError> {
    loop {
        match input.length()? {
            0 => return Ok(()),
            1 | 2 => input.skip_lengths(1)?,
            3 => input.skip(4)?,
            4 => input.skip(8)?,
            5 => input.skip_string()?,
            _ => return Err(ReadError::Damaged("a module's data has no known form")),
        }
    }
}

pub fn key_metadata(input: &mut Input<impl BufRead>) -> Result<(), ReadError> {
    input.repeat(|input| input.skip(4).and_then(|()| module_data(input)))
}
