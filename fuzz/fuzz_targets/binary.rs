//! Any bytes as memcached's binary protocol.
#![no_main]

use ostia::config::Speaks;
use ostia::protocol::binary::Binary;

libfuzzer_sys::fuzz_target!(|data: &[u8]| ostia_fuzz::fuzz_protocol(&Binary, Speaks::Binary, data));
