//! The commands with which ROMA's clients fetch the [`RoutingTable`].

use std::borrow::Cow;

use super::reply::{Fault, Reply};
use crate::command::Context;
use crate::instance::Client;
use crate::routing::RoutingTable;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Dump,
    Fingerprint,
    NodeList,
    WhoAmI,
}

impl Command {
    pub(super) fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"routingdump" => Self::Dump,
            b"mklhash" => Self::Fingerprint,
            b"nodelist" => Self::NodeList,
            b"whoami" => Self::WhoAmI,
            _ => return None,
        })
    }

    /// `word` is the first after the name, or empty.
    pub(super) fn run(self, word: &[u8], cx: &Context, client: &Client, reply: &mut Reply) -> Result<(), Fault> {
        const NO_NAME: &[u8] = b"SERVER_ERROR a node id cannot name this address; start the server with --nodes\r\n";
        let table = || match &cx.instance.config.nodes {
            Some(table) => Ok(Cow::Borrowed(table)),
            None => client.local_address().and_then(RoutingTable::of_one).map(Cow::Owned).ok_or(Fault::Line(NO_NAME)),
        };
        match (self, word) {
            (Self::WhoAmI, _) => reply.out.extend(b"ostia"),
            (Self::Fingerprint, _) => reply.out.extend(table()?.fingerprint.bytes()),
            (Self::NodeList, _) => reply.out.extend(table()?.node_list.bytes()),
            (Self::Dump, b"json") => reply.out.extend(table()?.json.as_bytes()),
            (Self::Dump, b"") => {
                let table = table()?;
                reply.number(table.marshal.len())?;
                reply.out.extend(&table.marshal);
            }
            (Self::Dump, _) => {
                return Err(Fault::Line(b"CLIENT_ERROR\r\n"));
            }
        }
        reply.line(if self == Self::Dump { b"\r\nEND\r\n" } else { b"\r\n" })
    }
}
