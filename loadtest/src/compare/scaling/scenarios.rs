//! The scenarios of the `scaling` suite, as data. Loads are written in this program's own options.

use anyhow::Result;
use serde::Serialize;

use crate::options::Load;
use crate::protocol::Protocol::{self, Resp, Text};

pub const SUITE: &str = "scaling";
/// How many times less processor time for each key N loops should take than the best peer.
pub const LEAD_TARGET: f64 = 3.0;

pub struct Scenario {
    pub name: &'static str,
    pub contrast: Contrast,
    pub data: Data,
    /// The load, as changes to the data's options.
    load: &'static str,
    pub protocols: &'static [Protocol],
    /// The least share of the reference's speed.
    pub target: f64,
}

/// What is measured, against which reference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Contrast {
    /// N loops against N processes of one loop, with a connection for each loop.
    Processes,
    /// One connection to several loops against one connection to one loop.
    LoneConnection,
    /// Many more loops than processors against N loops, with the same connections.
    ManyLoops,
}

/// What a server holds before it is timed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Data {
    /// Every key of a load with these options.
    Keys(&'static str),
    /// As many keys as fit. The load then writes only new ones.
    Full,
}

const STRINGS: Data = Data::Keys("-w set --key-maximum 500000");
const NUMBERS: Data = Data::Keys("-w incr --key-maximum 500000");
const LISTS: Data = Data::Keys("-w sized-insert --key-maximum 10000 --elements 50");

const fn scenario(name: &'static str, contrast: Contrast, data: Data, load: &'static str, target: f64) -> Scenario {
    Scenario { name, contrast, data, load, protocols: &[Text, Resp], target }
}

use Contrast::{LoneConnection, ManyLoops, Processes};

/// Neighbours with the same data share their servers.
pub const SCENARIOS: &[Scenario] = &[
    scenario("uniform-reads", Processes, STRINGS, "-w get", 0.9),
    scenario("zipf-reads", Processes, STRINGS, "-w get --key-pattern zipf", 0.9),
    scenario("hot-key-reads", Processes, STRINGS, "-w get --key-maximum 1", 0.9),
    Scenario { protocols: &[Resp], ..scenario("mget-reads", Processes, STRINGS, "-w mget", 0.9) },
    scenario("overwrites", Processes, STRINGS, "", 0.8),
    scenario("lone-reads", LoneConnection, STRINGS, "-w get", 0.9),
    scenario("lone-overwrites", LoneConnection, STRINGS, "", 0.9),
    scenario("many-loops-reads", ManyLoops, STRINGS, "-w get", 0.7),
    scenario("many-loops-writes", ManyLoops, STRINGS, "", 0.7),
    scenario("counters", Processes, NUMBERS, "", 0.8),
    scenario("list-pushes", Processes, LISTS, "", 0.8),
    scenario("evicting-writes", Processes, Data::Full, "", 0.8),
    scenario("lone-evicting", LoneConnection, Data::Full, "", 0.9),
    scenario("many-loops-evicting", ManyLoops, Data::Full, "", 0.7),
];

impl Data {
    pub fn options(self) -> &'static str {
        match self {
            Self::Keys(options) => options,
            Self::Full => "-w set",
        }
    }
}

impl Scenario {
    pub fn description(&self) -> String {
        let remark = if self.data == Data::Full { "(new keys, into a full cache)" } else { self.load };
        format!("{} {remark}", self.data.options()).trim().to_owned()
    }

    /// On the text protocol, every get names many keys.
    pub fn load(&self, protocol: Protocol) -> Result<Load> {
        let load = if protocol == Text { &self.load.replace("-w get", "-w mget") } else { self.load };
        Ok(Load { protocol, ..Load::from_words(&format!("{} {load} --multi-key-get 50", self.data.options()))? })
    }
}
