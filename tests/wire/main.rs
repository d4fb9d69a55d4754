//! Tests over real sockets. They are modules of one binary, so that it is linked once.

mod support;

mod server;
mod text;
