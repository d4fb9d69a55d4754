//! The flags of `ostia top`.

use std::time::Duration;

use clap::Args;

use super::remote::RemoteFlags;
use super::values;

#[derive(Args)]
pub struct TopFlags {
    /// HOST, HOST:PORT, or the path of a Unix socket
    #[arg(default_value = "127.0.0.1:11211")]
    address: String,

    #[command(flatten)]
    remote: RemoteFlags,

    /// Seconds between updates
    #[arg(short, long, value_name = "SECONDS", default_value = "1")]
    #[arg(value_parser = values::between(1, 3600u64))]
    interval: u64,
}

impl TopFlags {
    pub fn run(self) -> Result<(), String> {
        let target = self.remote.target(self.address, values::DEFAULT_PORT, None)?;
        crate::top::run(target, Duration::from_secs(self.interval))
    }
}
