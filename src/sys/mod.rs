//! The only place with `unsafe`: small safe wrappers over memory and the kernel.
#![allow(unsafe_code)]

pub mod append;
pub mod arena;
pub mod cpu_time;
pub mod crc64;
pub mod dictionary;
pub mod fork;
pub mod heap;
pub mod lock;
pub mod lua;
pub mod prefetch;
pub mod ring;
pub mod signals;
pub mod slot;
pub mod socket;
pub mod sync;
pub mod table;
pub mod user;
pub mod window;
