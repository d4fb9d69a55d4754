//! Redis's protocol.

use crate::support::{Transcript, play};

#[test]
fn the_manuals_examples_hold() {
    play(&Transcript::load("redis-manual"));
}

#[test]
fn strings_bits_keys_and_transactions_answer_as_redis_does() {
    play(&Transcript::load("redis-strings"));
}
