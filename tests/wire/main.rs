//! Tests over real sockets. They are modules of one binary, so that it is linked once.

mod support;

mod collections_model;
mod command_line;
mod delete_prefix;
mod insight;
mod login;
mod meta;
mod metrics;
mod resp;
mod resp_collections;
mod restart;
mod roma;
mod scripts;
mod server;
mod text;
mod tls;
