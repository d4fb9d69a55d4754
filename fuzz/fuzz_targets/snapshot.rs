//! Any bytes as a saved file, and as the records of a file whose checksums are right.
#![no_main]

use std::io::Write;

use ostia::command::Context;
use ostia::snapshot::format::{CHUNK_HEADER_BYTES, FileHeader, HEADER_BYTES};
use ostia::snapshot::load;
use ostia::store::WhenFull;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    load_and_check(data, WhenFull::Evict);

    // Skipping the frame lets a real file seed the records.
    let records = data.get(HEADER_BYTES + CHUNK_HEADER_BYTES..).unwrap_or_default();
    let file_bytes = (HEADER_BYTES + CHUNK_HEADER_BYTES + records.len()) as u64;
    let header = FileHeader { file_bytes, memory_limit: 1 << 20, flush_unix_ms: i64::MAX, ..FileHeader::default() };
    let file = [&header.encode()[..], &header.chunk_header(HEADER_BYTES as u64, records), records].concat();
    load_and_check(&file, if data.len().is_multiple_of(2) { WhenFull::Evict } else { WhenFull::Refuse });
});

fn load_and_check(bytes: &[u8], when_full: WhenFull) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let Ok(header) = load::read_header(&file) else { return };
    let instance = ostia_fuzz::instance(when_full);
    let cx = &mut Context::new(&instance, 0);
    // A file that is refused must leave the store sound too.
    let _ = load::load(&file, &header, &instance.store, &instance.clock);
    cx.check();
    ostia_fuzz::upkeep(cx);
    cx.check();
}
