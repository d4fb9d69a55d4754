//! The flags by which `ostia top` and `ostia check` get into a server.

use std::path::PathBuf;

use clap::Args;
use rustls::pki_types::ServerName;

use super::values;
use crate::certificates;
use crate::remote::{ClientTls, Target, TargetAddress};

/// Not a flag, because other users can read a command line.
const PASSWORD_VARIABLE: &str = "OSTIA_PASSWORD";

#[derive(Args)]
pub struct RemoteFlags {
    /// Log in as this user, with the password in OSTIA_PASSWORD
    #[arg(short, long)]
    pub user: Option<String>,

    /// Use TLS, trusting the certificates in this PEM file
    #[arg(long, value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,

    /// The name in the server's certificate (default: HOST)
    #[arg(long, value_name = "NAME", requires = "tls_ca")]
    tls_name: Option<String>,

    /// A client certificate
    #[arg(long, value_name = "FILE", requires = "tls_ca")]
    tls_cert: Option<PathBuf>,

    /// Its key, if in another file
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

impl RemoteFlags {
    /// `label` is HOST, HOST:PORT or a path. Without a `password`, the variable's is used.
    pub fn target(self, label: String, default_port: u16, password: Option<String>) -> Result<Target, String> {
        let address = match label.contains('/') {
            true => TargetAddress::Unix(label.clone().into()),
            false => TargetAddress::Tcp(values::addresses(&label, default_port)?),
        };
        let tls = self.tls(&label, &address)?;
        let login = match (self.user, password.or_else(|| std::env::var(PASSWORD_VARIABLE).ok())) {
            (None, None) => None,
            (user, Some(password)) => Some((user.unwrap_or("default".into()), password)),
            (Some(_), None) => return Err(format!("a user needs a password in {PASSWORD_VARIABLE}")),
        };
        Ok(Target { label, address, tls, login })
    }

    fn tls(&self, label: &str, address: &TargetAddress) -> Result<Option<ClientTls>, String> {
        let Some(authorities) = &self.tls_ca else {
            return Ok(None);
        };
        let own = self.tls_cert.as_deref().map(|chain| (chain, self.tls_key.as_deref().unwrap_or(chain)));
        let config = certificates::client_config(authorities, own)?;
        let host = label.split(':').next().unwrap_or_default();
        let name = match (&self.tls_name, address) {
            (Some(name), _) => ServerName::try_from(name.clone()),
            // Only an IPv6 address has more than one colon.
            (None, TargetAddress::Tcp(all)) if label.matches(':').count() > 1 => Ok(all[0].ip().into()),
            (None, _) => ServerName::try_from(host.to_owned()),
        };
        let name = name.map_err(|_| "give the server's host name with --tls-name")?;
        Ok(Some((config, name)))
    }
}
