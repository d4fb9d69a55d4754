//! The flags for being a replica, or having one.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, ValueHint};
use rustls::pki_types::ServerName;

use super::values;
use crate::config::Config;
use crate::primary::{Address, Credentials, Files};

#[derive(Args)]
#[command(next_help_heading = "Replication")]
pub struct ReplicationFlags {
    /// Start as a replica of this server
    #[arg(long, value_name = "HOST:PORT", env = "OSTIA_REPLICA_OF")]
    replica_of: Option<Address>,

    /// Where Sentinel reaches this replica, behind NAT
    #[arg(long, value_name = "HOST:PORT")]
    replica_announce: Option<Address>,

    /// Changes kept for replicas (default: -m / 16, 16 to 256)
    #[arg(long, value_name = "MIB", value_parser = values::memory_limit)]
    replication_buffer: Option<usize>,

    /// Log in to a primary with its first user:password line
    #[arg(long, value_name = "FILE", value_parser = values::path, value_hint = ValueHint::FilePath)]
    primary_auth_file: Option<PathBuf>,

    /// Use TLS to a primary, trusting these certificates
    #[arg(long, value_name = "FILE", value_parser = values::path, value_hint = ValueHint::FilePath)]
    primary_tls_ca: Option<PathBuf>,

    /// The name in its certificate (default: HOST)
    #[arg(long, value_name = "NAME", requires = "primary_tls_ca", value_parser = server_name)]
    primary_tls_name: Option<ServerName<'static>>,
}

fn server_name(value: &str) -> Result<ServerName<'static>, &'static str> {
    ServerName::try_from(value.trim().to_owned()).map_err(|_| "expected a host name or an IP address")
}

impl ReplicationFlags {
    /// Reads the files that they name. A replica that serves TLS shows the same certificate to its primary.
    pub fn configure(self, config: &mut Config) -> Result<(), String> {
        let own = config.certificates.as_ref().map(|certificates| certificates.settings());
        let identity = own.filter(|_| self.primary_tls_ca.is_some()).map(|own| (own.chain.clone(), own.key.clone()));
        let files = Files { login: self.primary_auth_file, authorities: self.primary_tls_ca, identity };
        config.primary_credentials = Arc::new(Credentials::load(files, self.primary_tls_name)?);
        (config.replica_of, config.replica_announce) = (self.replica_of, self.replica_announce);
        config.replication_buffer = self.replication_buffer;
        Ok(())
    }
}
