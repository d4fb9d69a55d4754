//! Well-framed commands of every protocol on a few keys, amid eviction, expiry and changes of the memory limit.
//! The store's invariants must hold throughout.
#![no_main]

use std::collections::BTreeSet;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use ostia::command::Context;
use ostia::config::Speaks;
use ostia::protocol::binary::opcode::OPCODES;
use ostia::protocol::resp::COMMANDS;
use ostia::store::WhenFull;
use ostia_fuzz::Connection;

const TRANSCRIPTS: [&str; 7] = [
    include_str!("../../tests/transcripts/memcached-text.wire"),
    include_str!("../../tests/transcripts/memcached-meta.wire"),
    include_str!("../../tests/transcripts/redis-strings.wire"),
    include_str!("../../tests/transcripts/roma-alist.wire"),
    include_str!("../../tests/transcripts/roma-map.wire"),
    include_str!("../../tests/transcripts/roma-mapcount.wire"),
    include_str!("../../tests/transcripts/roma-decided.wire"),
];
const EXTREMES: [i128; 8] =
    [i64::MIN as i128, i64::MAX as i128, u64::MAX as i128, u32::MAX as i128, i32::MAX as i128, -1, 2_592_001, 1 << 21];

/// The words that the transcripts send after this mark.
fn words(mark: &str, wanted: impl Fn(usize, &str) -> bool) -> Vec<&'static str> {
    let lines = TRANSCRIPTS.iter().flat_map(|text| text.lines()).filter_map(|line| line.strip_prefix(mark));
    let words = lines.flat_map(|line| line.split(' ').enumerate()).filter(|&(at, word)| wanted(at, word));
    words.map(|(_, word)| word).collect::<BTreeSet<_>>().into_iter().collect()
}

static TEXT_COMMANDS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    const CLASSIC: &str = "get gets gat gats set add replace append prepend cas incr decr touch delete mg ms md ma me";
    words("> ", |at, word| at == 0 && (word.contains('_') || CLASSIC.split(' ').any(|name| name == word)))
});
static TEXT_WORDS: LazyLock<Vec<&str>> = LazyLock::new(|| words("> ", |at, _| at > 1));
static RESP_WORDS: LazyLock<Vec<&str>> = LazyLock::new(|| words("$ ", |at, _| at > 1));

fn pick<T: Copy>(choices: &[T], number: impl Into<usize>) -> T {
    choices[number.into() % choices.len()]
}

fn key(number: u8) -> Vec<u8> {
    vec![b'a' + number % 4; if number >= 240 { usize::from(number) + 5 } else { 1 }]
}

#[derive(Arbitrary, Debug)]
enum Word<'a> {
    Key(u8),
    Small(i8),
    Extreme(u8),
    Known(u16),
    /// Lengths rise in powers of two, so short values are as likely as long ones.
    Run {
        byte: u8,
        len: u16,
        shift: u8,
    },
    Bytes(&'a [u8]),
}

impl Word<'_> {
    fn bytes(&self, known: &[&str]) -> Vec<u8> {
        match *self {
            Self::Key(number) => key(number),
            Self::Small(number) => number.to_string().into(),
            Self::Extreme(number) => pick(&EXTREMES, number).to_string().into(),
            Self::Known(number) => pick(known, number).into(),
            Self::Run { byte, len, shift } => vec![byte; usize::from(len >> (shift % 16))],
            Self::Bytes(bytes) => bytes.into(),
        }
    }
}

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    /// The data block's length goes among the words, at `len_at` from their end.
    Text {
        command: u8,
        key: u8,
        words: Vec<Word<'a>>,
        data: Option<Word<'a>>,
        len_at: u8,
    },
    Resp {
        second_connection: bool,
        command: u8,
        key: Option<u8>,
        words: Vec<Word<'a>>,
    },
    Binary {
        operation: u8,
        key: u8,
        extras: [u8; 20],
        value: Word<'a>,
    },
    /// Adds many elements to a list or a map.
    Grow {
        key: u8,
        is_map: bool,
        count: u8,
        value: Word<'a>,
    },
    /// Stores many other keys.
    Crowd {
        count: u8,
        value_len: u16,
        ttl_secs: u8,
    },
    Wait {
        ms: u16,
    },
    Upkeep,
    Compress,
    Limit {
        is_low: bool,
    },
}

fn text(words: &[Vec<u8>], data: Option<&[u8]>, cx: &mut Context) {
    let mut connection = Connection::new(Speaks::Text);
    connection.send(&[&words.join(&b' ')[..], b"\r\n", data.unwrap_or_default(), b"\r\n"].concat(), cx);
    connection.close(cx);
}

fn run(step: &Step, number: usize, resp: &mut [Connection; 2], cx: &mut Context) {
    let decimal = |number: usize| number.to_string().into_bytes();
    match step {
        Step::Text { command, key: name, words, data, len_at } => {
            let mut line = vec![pick(&TEXT_COMMANDS, *command).into(), key(*name)];
            line.extend(words.iter().map(|word| word.bytes(&TEXT_WORDS)));
            let data = data.as_ref().map(|data| data.bytes(&TEXT_WORDS));
            if let Some(data) = &data {
                line.insert(line.len() - usize::from(*len_at) % (words.len() + 1), decimal(data.len()));
            }
            text(&line, data.as_deref(), cx);
        }
        Step::Resp { second_connection, command, key: name, words } => {
            let mut all: Vec<Vec<u8>> =
                COMMANDS[usize::from(*command) % COMMANDS.len()].name.split('|').map(Vec::from).collect();
            all.extend(name.map(key).into_iter().chain(words.iter().map(|word| word.bytes(&RESP_WORDS))));
            let mut request = format!("*{}\r\n", all.len()).into_bytes();
            all.iter().for_each(|word| request.extend([b"$", &*decimal(word.len()), b"\r\n", word, b"\r\n"].concat()));
            resp[usize::from(*second_connection)].send(&request, cx);
        }
        Step::Binary { operation, key: name, extras, value } => {
            let ((operation, opcode, _), key, value) =
                (pick(OPCODES, *operation), key(*name), value.bytes(&TEXT_WORDS));
            let shapes = [0, 4, 8, 20].into_iter().flat_map(|extras| [(extras, value.len()), (extras, 0)]);
            let (extras_len, value_len) =
                { shapes }.find(|&(extras, value)| operation.takes(extras, key.len(), value)).unwrap_or((0, 0));
            let body = [&extras[..extras_len], &key, &value[..value_len]].concat();
            let header = [0x80, opcode, (key.len() >> 8) as u8, key.len() as u8, extras_len as u8, 0, 0, 0];
            let mut connection = Connection::new(Speaks::Binary);
            connection.send(&[&header[..], &(body.len() as u32).to_be_bytes(), &[0; 12], &body].concat(), cx);
            connection.close(cx);
        }
        Step::Grow { key: name, is_map, count, value } => {
            let value = value.bytes(&TEXT_WORDS);
            for field in 0..usize::from(*count) {
                let head = match is_map {
                    true => vec!["map_set".into(), key(*name), decimal(number * 256 + field), "0 0".into()],
                    false => vec!["alist_push".into(), key(*name)],
                };
                text(&[head, vec![decimal(value.len())]].concat(), Some(&value), cx);
            }
        }
        Step::Crowd { count, value_len, ttl_secs } => {
            let value = vec![b'v'; usize::from(*value_len) / 4];
            for other in 0..usize::from(*count) {
                let line = format!("set crowd{} 0 {ttl_secs} {}", number % 8 * 256 + other, value.len());
                text(&[line.into()], Some(&value), cx);
            }
        }
        Step::Wait { ms } => cx.instance.clock.advance((*ms).into()),
        Step::Upkeep => {
            cx.upkeep_step();
            cx.check();
        }
        Step::Compress => {
            cx.tick();
            ostia_fuzz::compress(cx);
        }
        Step::Limit { is_low } => _ = cx.instance.store.set_memory_limit(if *is_low { 512 << 10 } else { 2 << 20 }),
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Step>)| {
    let (evicts, steps) = input;
    let instance = ostia_fuzz::instance(if evicts { WhenFull::Evict } else { WhenFull::Refuse });
    let cx = &mut Context::new(&instance, 0);
    let mut resp = [(); 2].map(|()| Connection::new(Speaks::Resp));
    if steps.iter().any(|step| matches!(step, Step::Compress)) {
        ostia_fuzz::train(cx);
    }
    steps.iter().enumerate().for_each(|(number, step)| run(step, number, &mut resp, cx));
    cx.check();
    resp.into_iter().for_each(|connection| connection.close(cx));
    ostia_fuzz::upkeep(cx);
    cx.check();
    if evicts {
        let usage = cx.usage();
        // A server this small would not compress. Here it is made to, and zstd's own memory can fill the limit.
        let is_zstd_alone = usage.item_bytes == 0 && usage.compression.overhead_bytes > usage.limit_bytes / 2;
        assert!(
            usage.used_bytes <= usage.limit_bytes || is_zstd_alone,
            "{} bytes over a limit of {}",
            usage.used_bytes,
            usage.limit_bytes
        );
    }
});
