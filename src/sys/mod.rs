//! The only place with `unsafe`: small safe wrappers over memory and the kernel.
#![allow(unsafe_code)]

pub mod arena;
pub mod cpu_time;
pub mod fork;
pub mod heap;
pub mod lua;
pub mod page_table;
pub mod prefetch;
pub mod ring;
