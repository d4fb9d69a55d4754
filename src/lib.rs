//! A cache server that speaks memcached's, ROMA's and Redis's protocols on one port.

pub mod clock;
pub mod store;
mod sys;
