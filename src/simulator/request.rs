//! What a client asks for, and its bytes on the wire. One request is one atomic step of the model.

use std::fmt;
use std::io::Write;

use super::reply::{Reader, Reply};
use super::shared::{Abridged, Blob};

/// A command's name and arguments.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Words(pub Vec<Blob>);

impl Words {
    pub fn of(line: &str) -> Self {
        Self(line.split(' ').map(Blob::of).collect())
    }

    pub fn with(mut self, more: impl IntoIterator<Item = Blob>) -> Self {
        self.0.extend(more);
        self
    }

    pub fn slices(&self) -> Vec<&[u8]> {
        self.0.iter().map(|word| word.as_slice()).collect()
    }
}

impl fmt::Debug for Words {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Abridged(&self.0).fmt(f)
    }
}

/// What a script does after its commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScriptEnding {
    Returns,
    /// An error of its own, which keeps its writes.
    Raises,
    /// It asks for more memory than an interpreter may have, which undoes its writes.
    HitsLimit,
}

/// Many keys that are always written together, so that the model can keep them as one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KeyGroup {
    pub name: Blob,
    pub keys: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Request {
    Redis(Words),
    /// A line of the text protocol and its data block.
    Text(Words, Option<Blob>),
    Transaction(Vec<Words>),
    Script {
        commands: Vec<Words>,
        declared: Vec<Blob>,
        ending: ScriptEnding,
    },
    /// Sets every key of a group to one value.
    Fill(KeyGroup, Blob),
    /// Reads every key of a group. The reply lists the different answers, with a miss last.
    Survey(KeyGroup),
    /// Sets new keys one by one, to take up memory. The model does not keep them. Those that are `touched` count as used,
    /// so that they push out even hot keys.
    Ballast {
        keys: KeyGroup,
        bytes: usize,
        ttl_ms: Option<u64>,
        touched: bool,
    },
    Save,
}

/// Runs the commands in `ARGV`, each of which follows its number of words.
const SCRIPT: &str = "local replies, at = {}, 1 \
    while at <= #ARGV do \
        local last = at + ARGV[at] \
        replies[#replies + 1] = redis.pcall(unpack(ARGV, at + 1, last)) \
        at = last + 1 \
    end";

impl KeyGroup {
    fn members(&self) -> Vec<Vec<u8>> {
        (0..self.keys)
            .map(|number| [&self.name, &b":"[..], itoa::Buffer::new().format(number).as_bytes()].concat())
            .collect()
    }
}

fn encode_resp(words: &[&[u8]], out: &mut Vec<u8>) {
    write!(out, "*{}\r\n", words.len()).unwrap();
    for word in words {
        for part in [b"$", itoa::Buffer::new().format(word.len()).as_bytes(), b"\r\n", word, b"\r\n"] {
            out.extend_from_slice(part);
        }
    }
}

impl Request {
    pub fn redis(line: &str) -> Self {
        Self::Redis(Words::of(line))
    }

    pub fn text(line: &str) -> Self {
        Self::Text(Words::of(line), None)
    }

    /// The commands that may name keys which the model keeps.
    pub fn commands(&self) -> &[Words] {
        match self {
            Self::Redis(words) | Self::Text(words, _) => std::slice::from_ref(words),
            Self::Transaction(commands) | Self::Script { commands, .. } => commands,
            Self::Fill(..) | Self::Survey(_) | Self::Ballast { .. } | Self::Save => &[],
        }
    }

    /// Whether it goes through hundreds of keys.
    pub fn is_bulk(&self) -> bool {
        matches!(self, Self::Fill(..) | Self::Survey(_) | Self::Ballast { .. })
    }

    pub fn is_transaction_or_script(&self) -> bool {
        matches!(self, Self::Transaction(_) | Self::Script { .. })
    }

    pub fn is_multi_get(&self) -> bool {
        matches!(self, Self::Text(Words(words), _) if words.len() > 2 && **words[0] == *b"get")
    }

    /// Any other request takes effect in the turn in which it is answered, however often it was put off.
    pub fn spans_turns(&self) -> bool {
        let blocks = matches!(self, Self::Redis(Words(words)) if words[0].starts_with(b"B"));
        blocks || self.is_multi_get() || matches!(self, Self::Ballast { .. } | Self::Save)
    }

    pub fn is_plain_read(&self) -> bool {
        matches!(self, Self::Redis(words) | Self::Text(words, _) if matches!(&words.0[0][..], b"GET" | b"get" | b"mg"))
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Redis(words) => encode_resp(&words.slices(), out),
            Self::Text(words, data) => {
                for line in [&words.slices().join(&b' ')].into_iter().chain(data.as_deref()) {
                    out.extend_from_slice(line);
                    out.extend_from_slice(b"\r\n");
                }
            }
            Self::Transaction(commands) => {
                encode_resp(&[b"MULTI"], out);
                commands.iter().for_each(|command| encode_resp(&command.slices(), out));
                encode_resp(&[b"EXEC"], out);
            }
            Self::Script { commands, declared, ending } => {
                let last = match ending {
                    ScriptEnding::Returns => "return replies",
                    ScriptEnding::Raises => "error('on purpose')",
                    ScriptEnding::HitsLimit => "return string.rep('x', 2^30)",
                };
                let mut words =
                    Words::of("EVAL").with([Blob::of(format!("{SCRIPT} {last}")), Blob::of(declared.len())]);
                words = words.with(declared.iter().cloned());
                for command in commands {
                    words = words.with([Blob::of(command.0.len())]).with(command.0.iter().cloned());
                }
                encode_resp(&words.slices(), out);
            }
            Self::Fill(group, value) => {
                let keys = group.members();
                let pairs = keys.iter().flat_map(|key| [key.as_slice(), value]);
                encode_resp(&[&b"MSET"[..]].into_iter().chain(pairs).collect::<Vec<_>>(), out);
            }
            Self::Survey(group) => {
                let keys = group.members();
                encode_resp(&[&b"MGET"[..]].into_iter().chain(keys.iter().map(Vec::as_slice)).collect::<Vec<_>>(), out);
            }
            Self::Ballast { keys, bytes, ttl_ms, touched } => {
                let (value, ttl) = (vec![b'.'; *bytes], ttl_ms.map(Blob::of));
                for key in keys.members() {
                    match &ttl {
                        Some(ttl) => encode_resp(&[b"SET", &key, &value, b"PX", ttl], out),
                        None => encode_resp(&[b"SET", &key, &value], out),
                    }
                    if *touched {
                        encode_resp(&[b"TOUCH", &key, &key, &key], out);
                    }
                }
            }
            Self::Save => encode_resp(&[b"SAVE"], out),
        }
    }

    /// `None` if the reply is not all there yet.
    pub fn read_reply(&self, output: &mut Reader) -> Option<Reply> {
        match self {
            Self::Text(..) => output.text(),
            Self::Transaction(commands) => {
                for expected in ["OK"].into_iter().chain(commands.iter().map(|_| "QUEUED")) {
                    assert_eq!(output.resp()?, Reply::line(expected), "while queueing {self:?}");
                }
                output.resp()
            }
            Self::Survey(group) => Some(match output.resp()? {
                Reply::Array(mut answers) if answers.len() == group.keys => {
                    answers.sort_by_key(|answer| *answer == Reply::Nil);
                    answers.dedup();
                    Reply::Array(answers)
                }
                other => Reply::Error(format!("not one answer for each key: {other:?}")),
            }),
            Self::Ballast { keys, touched, .. } => {
                let each = 1 + usize::from(*touched);
                let replies = (0..keys.keys * each).map(|_| output.resp()).collect::<Option<Vec<_>>>()?;
                replies
                    .into_iter()
                    .step_by(each)
                    .max_by_key(|reply| (matches!(reply, Reply::Error(_)), !reply.is_refusal()))
            }
            Self::Redis(_) | Self::Script { .. } | Self::Fill(..) | Self::Save => output.resp(),
        }
    }
}
