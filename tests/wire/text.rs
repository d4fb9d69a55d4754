//! memcached's classic text protocol.

use crate::support::{Transcript, play};

#[test]
fn the_transcript_passes() {
    play(&Transcript::load("memcached-text"));
}
