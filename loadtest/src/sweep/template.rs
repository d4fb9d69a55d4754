//! Turns the requests of a case's line into bytes. This is never timed.

use std::io::Write;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};

use crate::protocol::{Protocol, request};

/// A prime, so that consecutive steps name different members that lie far apart.
const MEMBER_STRIDE: usize = 7919;

/// Values are cut from this. Its letters are random, so that no server gains by compressing them.
static LETTERS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    (0..8 << 20).map(|_| random.alphabetic() as u8).collect()
});

/// What the placeholders stand for.
#[derive(Clone, Copy)]
pub struct Bindings<'a> {
    pub step: usize,
    pub key: usize,
    pub size: usize,
    pub last_reply: &'a [u8],
}

#[derive(Clone)]
enum Word {
    Literal(&'static str),
    WithPlaceholders(&'static str),
    /// Repeated so many times, or without a count once for each element of the data.
    Group(Option<usize>, Vec<Word>),
    /// Ends a line of the text protocol, before a data block.
    LineEnd,
    RequestEnd,
}

/// One or more requests, with placeholders.
#[derive(Clone)]
pub struct Template {
    pub text: &'static str,
    /// The script that an `EVALSHA` names, which has to be loaded first.
    pub script: Option<&'static str>,
    words: Vec<Word>,
}

impl Template {
    pub fn parse(text: &'static str) -> Result<Self> {
        let mut rest = if text == "-" { "" } else { text };
        let mut words = read_words(&mut rest, false)?;
        let mut script = None;
        if let [Word::WithPlaceholders("EVALSHA" | "EVALSHA_RO"), Word::Literal(source), ..] = words[..] {
            (script, words[1]) = (Some(source), Word::WithPlaceholders("@reply"));
        }
        Ok(Self { text, script, words })
    }

    /// Appends the requests to `out`, and counts them.
    pub fn write(&self, protocol: Protocol, bindings: Bindings, out: &mut Vec<u8>) -> Result<usize> {
        let mut requests = vec![Vec::new()];
        expand(&self.words, bindings, 0, &mut requests)?;
        requests.retain(|words| !words.is_empty());
        for words in &requests {
            out.extend(frame(protocol, words)?);
        }
        Ok(requests.len())
    }
}

fn read_words(rest: &mut &'static str, in_group: bool) -> Result<Vec<Word>> {
    let mut words = Vec::new();
    loop {
        *rest = rest.trim_start();
        if let Some(quoted) = rest.strip_prefix('`') {
            let (literal, after) = quoted.split_once('`').context("a quote is not closed")?;
            words.push(Word::Literal(literal));
            *rest = after;
            continue;
        }
        let (word, after) = rest.split_once(' ').unwrap_or((rest, ""));
        *rest = after;
        words.push(match (word, word.strip_suffix("x(")) {
            ("", _) if !in_group => return Ok(words),
            (")", _) if in_group => return Ok(words),
            ("" | ")", _) => bail!("the brackets do not match"),
            (";", _) => Word::RequestEnd,
            ("//", _) => Word::LineEnd,
            (_, Some("@s")) => Word::Group(None, read_words(rest, true)?),
            (_, Some(count)) => Word::Group(Some(count.parse()?), read_words(rest, true)?),
            _ => Word::WithPlaceholders(word),
        });
    }
}

/// Adds words to the last of `requests`. `turn` counts the repetitions of the innermost group.
fn expand(words: &[Word], bindings: Bindings, turn: usize, requests: &mut Vec<Vec<Vec<u8>>>) -> Result<()> {
    for word in words {
        let request = requests.last_mut().expect("there is always a request to add to");
        match word {
            Word::Literal(text) => request.push(text.as_bytes().to_vec()),
            Word::WithPlaceholders(text) => request.push(substitute(text, bindings, turn)?),
            Word::LineEnd => request.push(b"\r\n".to_vec()),
            Word::RequestEnd => requests.push(Vec::new()),
            Word::Group(count, words) => {
                (0..count.unwrap_or(bindings.size)).try_for_each(|turn| expand(words, bindings, turn, requests))?;
            }
        }
    }
    Ok(())
}

fn substitute(word: &str, bindings: Bindings, turn: usize) -> Result<Vec<u8>> {
    let Bindings { step, key, size, last_reply } = bindings;
    match word {
        "@reply" => return Ok(last_reply.to_vec()),
        "@n" => return Ok(word.into()),
        "@v" => return Ok(LETTERS[..size].to_vec()),
        _ if word.starts_with("@v") => return Ok(LETTERS[..word[2..].parse()?].to_vec()),
        _ => {}
    }
    let mut parts = word.split('@');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let number = match part.as_bytes().first() {
            Some(b'k') => key,
            Some(b'i') => step,
            Some(b'j') => turn,
            Some(b's') => size,
            Some(b'h') => size / 2,
            Some(b'm') => (step + turn) * MEMBER_STRIDE % size,
            _ => bail!("`{word}` has an unknown placeholder"),
        };
        write!(bytes, "{number}{}", &part[1..])?;
    }
    Ok(bytes)
}

fn frame(protocol: Protocol, words: &[Vec<u8>]) -> Result<Vec<u8>> {
    let words: Vec<&[u8]> = words.iter().map(Vec::as_slice).collect();
    if protocol == Protocol::Resp {
        return Ok(request::resp(&words));
    }
    let command = match words[..] {
        [ref line @ .., b"\r\n", block] => {
            let line = request::replace(line.join(&b' '), "@n", || block.len().to_string().into());
            [&line[..], b"\r\n", block].concat()
        }
        _ => words.join(&b' '),
    };
    request::frame(protocol, &command, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_becomes_its_requests() {
        let cases = [
            (Protocol::Text, "-", 0, ""),
            (Protocol::Text, "get key:@k ; touch k@i:@m @h", 2, "get key:2\r\ntouch k3:1 2\r\n"),
            (Protocol::Text, "2x( set k@j 0 0 @n // @reply ; )", 2, "set k0 0 0 2\r\nhi\r\nset k1 0 0 2\r\nhi\r\n"),
            (Protocol::Text, "get @sx( @j )", 1, "get 0 1 2 3\r\n"),
            (Protocol::Resp, "ECHO `a @k`", 1, "*2\r\n$4\r\nECHO\r\n$4\r\na @k\r\n"),
            (Protocol::Resp, "EVALSHA `return 1`", 1, "*2\r\n$7\r\nEVALSHA\r\n$2\r\nhi\r\n"),
        ];
        for (protocol, text, count, expected) in cases {
            let (bindings, mut out) = (Bindings { step: 3, key: 2, size: 4, last_reply: b"hi" }, Vec::new());
            let written = Template::parse(text).unwrap().write(protocol, bindings, &mut out).unwrap();
            assert_eq!((written, String::from_utf8(out).unwrap().as_str()), (count, expected), "{text}");
        }
    }
}
