//! Any bytes as RESP arrays and inline commands.
#![no_main]

use ostia::config::Speaks;
use ostia::protocol::resp::Resp;

libfuzzer_sys::fuzz_target!(|data: &[u8]| ostia_fuzz::fuzz_protocol(&Resp::default(), Speaks::Resp, data));
