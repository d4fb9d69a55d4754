//! Any bytes as an RDB file, and as a payload whose checksum is right. What is accepted must survive `DUMP`.
#![no_main]

use ostia::clock::Deadline;
use ostia::command::Context;
use ostia::command::restore::{self, Details};
use ostia::config::Skip;
use ostia::import::{ImportSource, Loader, Losses};
use ostia::rdb::{RdbValue, payload};
use ostia::replies::Replies;
use ostia::store::{Kind, WhenFull, Worker};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let instance = &ostia_fuzz::instance(if data.len().is_multiple_of(2) { WhenFull::Evict } else { WhenFull::Refuse });
    let (cx, limit) = (&mut Context::new(instance, 0), instance.store.value_limit());
    if let Ok(value) = payload::decode(&payload::seal(data.to_vec()), limit) {
        let (key, details) = (cx.key(b"k"), Details { deadline: Deadline::NEVER, idle_secs: None });
        let dumped = cx.with_key(&key, &mut Replies::sharing(Vec::new()), |cx, _| {
            restore::restore(cx, &key, &value, details).ok()?;
            restore::dump(cx, &key, |_| Ok::<_, ()>(())).unwrap()
        });
        if let Ok(Some(dumped)) = dumped {
            assert_eq!(contents(&payload::decode(&dumped, limit).unwrap()), contents(&value));
        }
    }
    let (mut worker, losses) = (Worker::new(&instance.store, &instance.clock), &mut Losses::new(&Skip::ALL));
    // A file that is refused must leave the store sound too.
    let _ = Loader { instance, worker: &mut worker, source: ImportSource::File, losses }.load(data, |_, _| {});
    drop(worker);
    cx.check();
    assert_eq!(cx.usage().tally.evicted, 0);
});

/// Its bytes, and its score if it has one.
type Element<'a> = (&'a [u8], Option<f64>);

fn contents(value: &RdbValue) -> (Kind, Vec<Element<'_>>) {
    let scores = value.scores().iter().copied().map(Some).chain(std::iter::repeat(None));
    let mut elements: Vec<_> = value.elements().zip(scores).collect();
    match value.kind() {
        Kind::String => elements.push((value.bytes(), None)),
        Kind::Set | Kind::SortedSet => elements.sort_by_key(|&(name, _)| name),
        _ => {}
    }
    (value.kind(), elements)
}
