//! Tests over real sockets. They are modules of one binary, so that it is linked once.

mod support;

mod admin;
mod atomicity;
mod binary;
mod check;
mod clients;
mod collections_model;
mod command_line;
mod delete_prefix;
mod full_cache;
mod insight;
mod io_fallback;
mod large_values;
mod login;
mod memory_limit;
mod meta;
mod metrics;
mod misbehaving;
mod prefixes;
mod resp;
mod resp_collections;
mod resp_statistics;
mod restart;
mod roma;
mod saves;
mod scripts;
mod server;
mod settings;
mod several_loops;
mod slow_clients;
mod slow_log;
mod soak;
mod text;
mod time;
mod tls;
