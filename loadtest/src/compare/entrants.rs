//! Which servers take part in a scenario, and over which protocols.
//!
//! ostia's figures are divided by those of a reference: a peer, or in some scenarios ostia itself, run in another way.

use std::fmt;

use anyhow::Result;

use super::scenarios::{Against, Scenario};
use super::servers::Program;
use crate::options::Load;
use crate::protocol::Protocol;
use crate::workload::named_commands;

/// A server, and the protocol in which it is spoken to.
#[derive(Clone, Copy)]
pub struct Entrant {
    pub program: Program,
    pub protocol: Protocol,
    pub is_reference: bool,
}

impl fmt::Display for Entrant {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} ({})", self.program.name(), self.protocol.name())
    }
}

/// ostia, the baseline and the no-store server on each wanted protocol, then the references, if they have the commands.
pub fn entrants(
    scenario: &Scenario,
    load: &Load,
    protocols: &[Protocol],
    installed: &[Program],
) -> Result<Vec<Entrant>> {
    let mut entrants = Vec::new();
    for &protocol in scenario.protocols.iter().filter(|protocol| protocols.contains(protocol)) {
        let builds = installed.iter().filter(|program| program.is_ostia());
        entrants.extend(builds.map(|&program| Entrant { program, protocol, is_reference: false }));
        entrants.extend(scenario.has_no_store.then_some(Entrant {
            program: Program::NoStore,
            protocol,
            is_reference: false,
        }));
    }
    let references = match scenario.against {
        Against::Peers(named) => named.iter().copied().filter(|peer| installed.contains(peer)).collect(),
        Against::OwnText | Against::OneLoop => vec![Program::Ostia],
    };
    entrants.extend(references.into_iter().map(|program| Entrant {
        program,
        protocol: program.protocols()[0],
        is_reference: true,
    }));
    let commands = named_commands(load)?;
    entrants
        .retain(|entrant| commands.iter().all(|(command, _)| entrant.program.has_command(command, entrant.protocol)));
    Ok(entrants)
}
