//! memcached's classic text protocol.

use crate::support::{Transcript, play};

#[test]
fn the_transcript_passes() {
    play(&Transcript::load("memcached-text"));
}

#[test]
fn what_users_of_other_caches_have_reported_passes() {
    play(&Transcript::load("field"));
}
