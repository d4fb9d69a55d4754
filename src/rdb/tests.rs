use super::payload::{self, Rejection};
use super::*;
use crate::store::Kind;

/// Saved by those releases, after the same commands.
const FILES: [(&str, &[u8]); 2] = [
    ("Redis", include_bytes!("../../tests/fixtures/redis-8.8.rdb")),
    ("Valkey", include_bytes!("../../tests/fixtures/valkey-9.1.rdb")),
];

fn describe(value: &RdbValue) -> String {
    let text = |bytes: &[u8]| match bytes.len() {
        ..20 => bytes.escape_ascii().to_string(),
        len => format!("{}*{len}", bytes[0] as char),
    };
    let mut parts: Vec<_> = value.elements().map(text).collect();
    match value.kind() {
        Kind::String => parts.push(text(value.bytes())),
        Kind::List => {}
        Kind::Map | Kind::Counters => parts = parts.chunks(2).map(|pair| pair.join("=")).collect(),
        Kind::Set => parts.sort(),
        Kind::SortedSet => {
            parts.iter_mut().zip(value.scores()).for_each(|(name, score)| *name += &format!("={score}"));
            parts.sort();
        }
    }
    format!("{:?} {}", value.kind(), parts.join(" "))
}

fn keys(file: impl io::BufRead, limit: usize) -> Result<Vec<String>, ReadError> {
    let (mut reader, mut keys) = (FileReader::open(file, limit)?, Vec::new());
    while let Some(Saved { db, key, value, .. }) = reader.next_key()? {
        assert!(value.iter().all(|value| value.weight() <= limit && value.bytes().len() <= limit));
        keys.push(format!("{db} {}: {}", key.escape_ascii(), value.map_or_else(|why| format!("{why:?}"), describe)));
    }
    keys.sort();
    Ok(keys)
}

fn decoded(body: &[u8], limit: usize) -> String {
    match payload::decode(&payload::seal(body.to_vec()), limit) {
        Ok(value) => describe(&value),
        Err(Rejection::Unreadable(fault)) => fault.to_string(),
        Err(other) => format!("{other:?}"),
    }
}

#[test]
fn real_files_are_read_however_they_arrive() {
    let expected = [
        "0 array: Type(\"an array\")",
        "0 compressed: String a*100",
        "0 expired: String v",
        "0 hash: Map f=v n=1",
        "0 intset: Set -40000 1",
        "0 large-hash: Map f=y*70",
        "0 large-set: Set a y*70",
        "0 large-timed: Type(\"a hash with field expiry\")",
        "0 large-zset: SortedSet a=2 y*70=2 z=-0.25",
        "0 lasting: String v",
        "0 list: List a 5 -4000 70000 1099511627776 x*70",
        "0 number: String -70000",
        "0 set: Set a b",
        "0 stream: Type(\"a stream\")",
        "0 text: String hello",
        "0 timed: Type(\"a hash with field expiry\")",
        "0 untimed: Map f=v",
        "0 zset: SortedSet a=1.5 b=-inf c=3",
        "3 elsewhere: String 3",
    ];
    for (name, file) in FILES {
        let expected = &expected[usize::from(name == "Valkey")..];
        assert_eq!(keys(file, 1 << 20).unwrap(), expected, "{name}");
        assert_eq!(keys(io::BufReader::with_capacity(1, file), 1 << 20).unwrap(), expected, "{name}");
    }
}

#[test]
fn a_value_over_the_limit_is_passed_over_and_reading_goes_on() {
    for (name, file) in FILES {
        let keys = keys(file, 69).unwrap();
        let large: Vec<_> = keys.iter().filter_map(|key| key.strip_suffix(": TooLarge")).collect();
        for key in ["0 compressed", "0 large-hash", "0 large-set", "0 large-zset", "0 list"] {
            assert!(large.contains(&key), "{name}: {keys:?}");
        }
        assert!(keys.contains(&"3 elsewhere: String 3".into()), "{name}");
    }
}

#[test]
fn a_file_that_is_cut_short_or_changed_anywhere_is_refused() {
    let mut random = fastrand::Rng::with_seed(1);
    for (name, file) in FILES {
        for at in 0..file.len() {
            assert!(keys(&file[..at], 1 << 20).is_err(), "{name} cut at {at}");
            let mut changed = file.to_vec();
            changed[at] ^= random.u8(1..);
            assert!(keys(&changed[..], 1 << 20).is_err(), "{name} changed at {at}");
        }
    }
}

#[test]
fn the_encodings_of_earlier_releases_are_read() {
    let ziplist = |count: u8, entries: &[u8]| {
        let len = entries.len() as u8 + 11;
        [&[len, len, 0, 0, 0, 0, 0, 0, 0, count, 0], entries, &[0xff]].concat()
    };
    let numbers =
        b"\0\xf1\0\xfd\0\xfe\x80\0\xc0\0\x80\0\xf0\0\0\x80\0\xd0\0\0\0\x80\0\xe0\xfe\xff\xff\xff\xff\xff\xff\xff";
    let cases = [
        ([&[10], &ziplist(7, numbers)[..]].concat(), "List 0 12 -128 -32768 -8388608 -2147483648 -2"),
        ([&[13], &ziplist(2, b"\0\x40\x01f\xfe\0\0\0\0\x80\0\0\0\x01v")[..]].concat(), "Map f=v"),
        ([&[12], &ziplist(2, b"\0\x01m\0\x031.5")[..]].concat(), "SortedSet m=1.5"),
        ([&[14, 2], &ziplist(1, b"\0\x01a")[..], &ziplist(1, b"\0\x01b")].concat(), "List a b"),
        (b"\x03\x02\x01a\x032.5\x01b\xff".to_vec(), "SortedSet a=2.5 b=-inf"),
        (b"\x01\x02\xc0\xff\x00".to_vec(), "List -1 "),
        (b"\x12\x01\x01\x05plain".to_vec(), "List plain"),
    ];
    for (body, expected) in cases {
        assert_eq!(decoded(&body, 1 << 20), expected);
    }
}

#[test]
fn bad_payloads_are_refused_without_taking_the_memory_that_they_announce() {
    const ENDS: &str = "it ends too soon";
    const NOT_SOUND: &str = "it is damaged: a packed collection is not sound";
    let cases: [(&[u8], &str); 15] = [
        (b"\x00\x81\x7f\xff\xff\xff\xff\xff\xff\xff", ENDS),
        (b"\x01\x81\xff\xff\xff\xff\xff\xff\xff\xff\x01a", ENDS),
        (b"\x00\xc3\x80\x3f\0\0\0\x80\x3f\0\0\0", ENDS),
        (b"\x00\xc3\x02\x80\x3f\0\0\0\0a", "it is damaged: a compressed string does not expand"),
        (b"\x00\xc3\x02\x03\x20\x05", "it is damaged: a compressed string does not expand"),
        (b"\x02\x02\x01a\x01a", "it is damaged: a member or field occurs twice"),
        (b"\x04\x02\x01f\x01a\x01f\x01b", "it is damaged: a member or field occurs twice"),
        (b"\x05\x01\x01a\0\0\0\0\0\0\xf8\x7f", "it is damaged: a score is not a number"),
        (b"\x10\x09\x09\0\0\0\x01\0\x01\x01\xff", "it is damaged: a field has no value, or a member no score"),
        (b"\x14\x09\x09\0\0\0\x02\0\x01\x01\xff", NOT_SOUND),
        (b"\x14\x09\x09\0\0\0\x01\0\x01\x02\xff", NOT_SOUND),
        (b"\x0b\x0a\x02\0\0\0\xff\xff\xff\xff\x01\0", NOT_SOUND),
        (b"\x02\x00", "it is damaged: a collection is empty"),
        (b"\x00\x01ab", "it is damaged: more follows the value"),
        (b"\x63\x00", "its encoding, number 99, is one that ostia does not know"),
    ];
    for (body, expected) in cases {
        assert_eq!(decoded(body, 1 << 30), expected, "{}", body.escape_ascii());
    }
    let mut payload = payload::seal(b"\x00\x01a".to_vec());
    payload[2] = b'b';
    for payload in [&payload[..], b"", b"short"] {
        assert!(matches!(payload::decode(payload, 100), Err(Rejection::Checksum)));
    }
}
