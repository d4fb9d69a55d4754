//! What the generator needs from Linux, behind safe types. All of its `unsafe` is here.
#![allow(unsafe_code)]

pub mod process;
pub mod ring;
#[path = "../../../src/sys/ring.rs"]
pub mod server_ring;
