//! What the generator needs from Linux, behind safe types. All of its `unsafe` is here.
//!
//! Two of the modules are the server's own files, so that their code is written once.
#![allow(unsafe_code)]

pub mod process;
pub mod ring;
#[allow(dead_code, reason = "the server uses the rest")]
#[path = "../../../src/sys/ring.rs"]
pub mod server_ring;
#[allow(dead_code, reason = "the server uses the rest")]
#[path = "../../../src/sys/signals.rs"]
mod signals;
