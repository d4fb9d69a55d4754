//! The flags of `ostia top`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use super::values;
use crate::certificates;
use crate::top::{Address, Target};

/// Not a flag, because other users can read a command line.
const PASSWORD_VARIABLE: &str = "OSTIA_PASSWORD";

#[derive(Args)]
pub struct TopFlags {
    /// HOST, HOST:PORT, or the path of a Unix socket
    #[arg(default_value = "127.0.0.1:11211")]
    address: String,

    /// Log in as this user, with the password in OSTIA_PASSWORD
    #[arg(short, long)]
    user: Option<String>,

    /// Use TLS, trusting the certificates in this PEM file
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// The name in the server's certificate (default: HOST)
    #[arg(long, value_name = "NAME", requires = "tls_ca")]
    tls_name: Option<String>,

    /// A client certificate
    #[arg(long, value_name = "FILE", requires = "tls_ca")]
    tls_cert: Option<PathBuf>,

    /// Its key, if in another file
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Seconds between updates
    #[arg(short, long, value_name = "SECONDS", default_value = "1")]
    #[arg(value_parser = values::between(1, 3600u64))]
    interval: u64,
}

impl TopFlags {
    pub fn run(self) -> Result<(), String> {
        let address = match self.address.contains('/') {
            true => Address::Unix(self.address.clone().into()),
            false => Address::Tcp(values::addresses(&self.address, values::DEFAULT_PORT)?),
        };
        let target = Target { tls: self.tls(&address)?, login: self.login()?, label: self.address, address };
        crate::top::run(target, Duration::from_secs(self.interval))
    }

    fn login(&self) -> Result<Option<(String, String)>, String> {
        match (self.user.clone(), std::env::var(PASSWORD_VARIABLE)) {
            (None, Err(_)) => Ok(None),
            (user, Ok(password)) => Ok(Some((user.unwrap_or("default".into()), password))),
            (Some(_), Err(_)) => Err(format!("--user needs a password in {PASSWORD_VARIABLE}")),
        }
    }

    fn tls(&self, address: &Address) -> Result<Option<(Arc<ClientConfig>, ServerName<'static>)>, String> {
        let Some(authorities) = &self.tls_ca else {
            return Ok(None);
        };
        let builder = ClientConfig::builder_with_provider(certificates::provider())
            .with_safe_default_protocol_versions()
            .expect("ring has ciphers for both versions")
            .with_root_certificates(certificates::authorities(authorities)?);
        let config = match &self.tls_cert {
            None => builder.with_no_client_auth(),
            Some(chain) => {
                let key = certificates::private_key(self.tls_key.as_ref().unwrap_or(chain))?;
                builder
                    .with_client_auth_cert(certificates::certificates(chain)?, key)
                    .map_err(|error| format!("cannot use {}: {error}", chain.display()))?
            }
        };
        let host = self.address.split(':').next().unwrap_or_default();
        let name = match (&self.tls_name, address) {
            (Some(name), _) => ServerName::try_from(name.clone()),
            // Only an IPv6 address has more than one colon.
            (None, Address::Tcp(all)) if self.address.matches(':').count() > 1 => Ok(all[0].ip().into()),
            (None, _) => ServerName::try_from(host.to_owned()),
        };
        let name = name.map_err(|_| "give the server's host name with --tls-name")?;
        Ok(Some((Arc::new(config), name)))
    }
}
