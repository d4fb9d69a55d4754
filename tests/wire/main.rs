//! Tests over real sockets. They are modules of one binary, so that it is linked once.

mod support;

mod admin;
mod binary;
mod collections_model;
mod command_line;
mod delete_prefix;
mod full_cache;
mod insight;
mod io_fallback;
mod login;
mod meta;
mod metrics;
mod misbehaving;
mod resp;
mod resp_collections;
mod restart;
mod roma;
mod scripts;
mod server;
mod soak;
mod text;
mod tls;
