//! Any bytes as memcached's text and meta commands and ROMA's, or as whatever protocol they are taken for.
#![no_main]

use ostia::config::Speaks;
use ostia::protocol::text::Text;

libfuzzer_sys::fuzz_target!(|data: &[u8]| ostia_fuzz::fuzz_protocol(&Text::default(), Speaks::Any, data));
