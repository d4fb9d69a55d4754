//! Where a replica finds its primary, and how it gets in.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::{Arc, RwLock};

use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use crate::text_file::check_rereadable;
use crate::{auth, certificates};

/// A name is looked up at each connection. It is fit to be shown in any reply or log line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn new(host: &[u8], port: u16) -> Option<Self> {
        let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"-._:%".contains(byte);
        let is_valid = (1..=255).contains(&host.len()) && host.iter().all(is_name);
        is_valid.then(|| Self { host: String::from_utf8_lossy(host).into(), port })
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(host, port): (&str, &str)| {
            let bracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
            let host = bracketed.or((!host.contains(':')).then_some(host))?;
            Self::new(host.as_bytes(), port.parse().ok().filter(|&port| port != 0)?)
        };
        text.trim().rsplit_once(':').and_then(parse).ok_or("expected HOST:PORT")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { host, port } = self;
        if host.parse::<Ipv6Addr>().is_ok() { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Absolute paths, since a daemon changes its folder.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// Its first line is `user:password`.
    pub login: Option<PathBuf>,
    /// If set, the link uses TLS and trusts these.
    pub authorities: Option<PathBuf>,
    /// The certificate chain and key that the replica shows if it is asked.
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Default)]
pub struct Secrets {
    /// User and password.
    pub login: Option<[Vec<u8>; 2]>,
    pub tls: Option<Arc<ClientConfig>>,
}

#[derive(Default)]
pub struct Credentials {
    files: Files,
    current: RwLock<Secrets>,
    /// The name in the primary's certificate, if that is not its host.
    pub tls_name: Option<ServerName<'static>>,
}

impl Credentials {
    pub fn load(files: Files, tls_name: Option<ServerName<'static>>) -> Result<Self, String> {
        Ok(Self { current: read(&files)?.into(), files, tls_name })
    }

    pub fn secrets(&self) -> Secrets {
        self.current.read().expect("no holder panics").clone()
    }

    /// Reads the files again, for the next connection.
    pub fn reload(&self) {
        let Files { login, authorities, identity } = &self.files;
        let mut paths = login.iter().chain(authorities).chain(identity.iter().flat_map(|(chain, key)| [chain, key]));
        match paths.try_for_each(|path| check_rereadable(path)).and_then(|()| read(&self.files)) {
            Ok(new) => *self.current.write().expect("no holder panics") = new,
            Err(reason) => log::warn!("keeping the old login and certificates for the primary: {reason}"),
        }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Credentials").field("files", &self.files).finish_non_exhaustive()
    }
}

fn read(files: &Files) -> Result<Secrets, String> {
    let identity = files.identity.as_ref().map(|(chain, key)| (&**chain, &**key));
    Ok(Secrets {
        login: files.login.as_deref().map(auth::first_login).transpose()?,
        tls: files.authorities.as_deref().map(|path| certificates::client_config(path, identity)).transpose()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_shown_as_it_is_written() {
        for text in ["cache-1.internal:11211", "10.0.0.1:1", "[::1]:6379"] {
            assert_eq!(text.parse::<Address>().map(|address| address.to_string()), Ok(text.into()));
        }
        for text in ["", "host", ":1", "host:0", "host:65536", "::1:6379", "a b:1", "a\x1b:1", "a,b:1"] {
            assert!(text.parse::<Address>().is_err(), "{text:?}");
        }
    }
}
