use super::*;
use crate::store::{Key, KeyId};

fn start(key: &[u8]) -> KeyStart {
    let hash = std::hash::BuildHasher::hash_one(&foldhash::quality::FixedState::default(), key);
    KeyStart::of(Key { bytes: key, id: KeyId::from_bits(hash) })
}

/// Fills in `%d` with a number, `%x` and `%h` with 32 and 4 hexadecimal digits, `%w` with a word and `%t` with a token.
fn key(template: &str, random: &mut fastrand::Rng) -> KeyStart {
    let mut parts = template.split('%');
    let mut key = parts.next().unwrap().to_owned();
    for (kind, rest) in parts.map(|part| part.split_at(1)) {
        match kind {
            "d" => key += &random.u32(..1_000_000).to_string(),
            "x" => key += &format!("{:032x}", random.u128(..)),
            "h" => key += &format!("{:04x}", random.u16(..)),
            "w" => key.extend((0..7).map(|_| random.lowercase())),
            _ => key.extend((0..20).map(|_| random.alphanumeric())),
        }
        key += rest;
    }
    start(key.as_bytes())
}

fn requested(keys: impl Iterator<Item = KeyStart>) -> Prefixes {
    let mut prefixes = Prefixes::default();
    prefixes.add(keys.map(|key| (key, Figure::Requests, 1.0)), 0);
    prefixes
}

/// Each pattern with its share of the requests, if that is at least 1%.
fn shares(prefixes: Prefixes) -> Vec<(String, f64)> {
    let rows = prefixes.into_rows(0);
    let total: f64 = rows.iter().map(|row| row.requests_per_second).sum();
    let shares = rows.into_iter().map(|row| (row.pattern, row.requests_per_second / total));
    shares.filter(|row| row.1 >= 0.01).collect()
}

const NAMINGS: [(&str, &str); 20] = [
    ("user:%d:profile", "user:*:profile"),
    ("user:%w:cart", "user:*:cart"),
    ("session:%x", "session:*"),
    ("token:%t", "token:*"),
    ("job:%h%h-%h-%h-%h-%h%h%h", "job:*"),
    ("order:%d:%d:lines", "order:*:lines"),
    (":1:django.contrib.sessions.cache%x", ":1:django.contrib.sessions.*"),
    (":1:views.decorators.cache.cache_page..GET.%x.%x", ":1:views.decorators.cache.cache_page..GET.*"),
    ("views/products/%d-%d/%x", "views/products/*"),
    ("/img/%w.png", "/img/*.png"),
    ("rate_limit_%d", "rate_limit_*"),
    ("app:prod:i18n:%w", "app:prod:i18n:*"),
    ("{team:%d}:feed", "{team:*}:feed"),
    ("search?q=%w", "search*"),
    ("item%d", "item*"),
    ("k%d", "k*"),
    ("%w:followers", "*:followers"),
    ("%d:likes", "*:likes"),
    ("%x", "*"),
    ("%w", "*"),
];

#[test]
fn keys_are_grouped_as_people_name_them() {
    for (template, pattern) in NAMINGS {
        let mut random = fastrand::Rng::with_seed(1);
        let shares = shares(requested((0..20_000).map(|_| key(template, &mut random))));
        assert!(shares[0].0 == pattern && shares[0].1 > 0.9, "{template}: {shares:?}");
    }
}

#[test]
fn all_those_namings_are_told_apart_in_one_cache_of_bounded_size() {
    let mut random = fastrand::Rng::with_seed(1);
    let prefixes = requested((0..200_000).map(|at| key(NAMINGS[at % NAMINGS.len()].0, &mut random)));
    assert!(prefixes.traffic.nodes() <= 513);
    let shares = shares(prefixes);
    for (_, pattern) in NAMINGS {
        let truth = NAMINGS.iter().filter(|naming| naming.1 == pattern).count() as f64 / NAMINGS.len() as f64;
        assert!(shares.iter().any(|row| row.0 == pattern && (row.1 - truth).abs() < 0.01), "{pattern}: {shares:?}");
    }
}

#[test]
fn a_new_prefix_gets_in_among_endless_others() {
    let mut random = fastrand::Rng::with_seed(1);
    let template = |at| if at > 100_000 && at % 25 == 0 { "new:%d" } else { "%w:%w" };
    let shares = shares(requested((0..200_000).map(|at| key(template(at), &mut random))));
    assert!(shares.iter().any(|row| row.0 == "new:*" && row.1 > 0.019), "{shares:?}");
}

#[test]
fn a_crowd_of_names_is_taken_for_ids() {
    let mut random = fastrand::Rng::with_seed(1);
    let names: Vec<String> = (0..60).map(|_| (0..5).map(|_| random.lowercase()).collect()).collect();
    let keys = (0..6000).map(|at| key(&format!("user:{}:post:%d", names[at % 60]), &mut random));
    assert_eq!(shares(requested(keys)), [("user:*:post:*".into(), 1.0)]);
}

#[test]
fn no_row_has_a_word_of_one_key_however_hot() {
    let cases =
        [(["secret", "1"], "*"), (["secret:data", "1"], "*"), (["session:secret:data", "session:1"], "session:*")];
    for (keys, pattern) in cases {
        let keys = (0..100).map(|at| start(keys[usize::from(at == 0)].as_bytes()));
        assert_eq!(shares(requested(keys)), [(pattern.into(), 1.0)]);
    }
}

#[test]
fn any_bytes_give_few_and_plain_patterns_that_add_up() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut key = |_| {
        start(
            &(0..random.usize(..120)).map(|_| random.choice(*b"ab1::_{\"\\\r\n *,=\xff").unwrap()).collect::<Vec<_>>(),
        )
    };
    let rows = requested((0..50_000).map(&mut key)).into_rows(0);
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"*:_{".contains(&byte);
    assert!(rows.len() <= tree::MOST_ROWS && rows.iter().all(|row| row.pattern.bytes().all(is_plain)), "{rows:?}");
    assert_eq!(rows.iter().map(|row| row.requests_per_second).sum::<f64>(), 50_000.0);
}

#[test]
fn traffic_fades() {
    let mut prefixes = Prefixes::default();
    for second in 0..200 {
        let key = format!("{}:{second}", if second < 100 { "old" } else { "new" });
        prefixes.add([(start(key.as_bytes()), Figure::Requests, 500.0)].into_iter(), second * 1000);
    }
    let rows = prefixes.clone().into_rows(200_000);
    assert!(rows[0].pattern == "new:*" && (rows[0].requests_per_second - 500.0).abs() < 5.0, "{rows:?}");
    (200..500).for_each(|second| prefixes.add([].into_iter(), second * 1000));
    assert_eq!(prefixes.into_rows(500_000), []);
}
