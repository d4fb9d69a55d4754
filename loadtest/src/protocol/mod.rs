//! The four wire formats: how a command is framed and how a reply is taken apart. No I/O.

pub mod reply;
pub mod request;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// A wire format. The aliases are memtier_benchmark's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[value(alias = "memcache_text")]
    Text,
    #[value(alias = "memcache_meta")]
    Meta,
    #[value(alias = "memcache_binary")]
    Binary,
    #[value(aliases = ["redis", "resp2"])]
    Resp,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Meta => "meta",
            Self::Binary => "binary",
            Self::Resp => "resp",
        }
    }
}
