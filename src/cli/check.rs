//! The flags of `ostia check`.

use std::path::PathBuf;

use clap::Args;
use percent_encoding::percent_decode_str;

use super::remote::RemoteFlags;
use super::values;
use crate::check::{self, Findings, ServerKind};

const REDIS_PORT: u16 = 6379;
/// Where systems keep the authorities that they trust.
const SYSTEM_AUTHORITIES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

#[derive(Args)]
pub struct CheckFlags {
    /// redis://HOST[:PORT], rediss://... for TLS, memcached://HOST[:PORT], or redis:///PATH for a Unix socket
    url: String,

    #[command(flatten)]
    remote: RemoteFlags,
}

#[derive(Debug, PartialEq)]
struct Url<'a> {
    kind: ServerKind,
    is_tls: bool,
    user: Option<String>,
    password: Option<String>,
    address: &'a str,
}

/// An error does not quote the URL, which may hold a password.
fn parse(url: &str) -> Result<Url<'_>, &'static str> {
    let (kind, is_tls, rest) = match url.trim().split_once("://") {
        Some(("redis" | "valkey", rest)) => (ServerKind::Redis, false, rest),
        Some(("rediss" | "valkeys", rest)) => (ServerKind::Redis, true, rest),
        Some(("memcached" | "memcache", rest)) => (ServerKind::Memcached, false, rest),
        _ => return Err("the address must start with redis://, rediss:// or memcached://"),
    };
    let (login, place) = rest.rsplit_once('@').filter(|_| !rest.starts_with('/')).unwrap_or(("", rest));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let decoded = |part: &str| (!part.is_empty()).then(|| percent_decode_str(part).decode_utf8_lossy().into_owned());
    // A database or options after the host change nothing here.
    let ends: &[char] = if place.starts_with('/') { &['?'] } else { &['/', '?'] };
    let address = place.split(ends).next().filter(|address| !address.is_empty()).ok_or("the address has no host")?;
    Ok(Url { kind, is_tls, user: decoded(user), password: decoded(password), address })
}

impl CheckFlags {
    pub fn run(self) -> Result<Findings, String> {
        let (url, mut remote) = (parse(&self.url)?, self.remote);
        remote.user = remote.user.or(url.user);
        if url.is_tls && remote.tls_ca.is_none() {
            let system = SYSTEM_AUTHORITIES.into_iter().map(PathBuf::from).find(|path| path.exists());
            remote.tls_ca = Some(system.ok_or("give the certificates to trust with --tls-ca")?);
        }
        let port = if url.kind == ServerKind::Redis { REDIS_PORT } else { values::DEFAULT_PORT };
        check::run(url.kind, &remote.target(url.address.into(), port, url.password)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_as_applications_write_them() {
        let cases = [
            ("redis://cache", None, None, "cache"),
            ("redis://:p%40ss@cache:1/3?timeout=5", None, Some("p@ss"), "cache:1"),
            ("rediss://app:a:b/@c@[::1]:2", Some("app"), Some("a:b/@c"), "[::1]:2"),
            ("memcached://app@cache/", Some("app"), None, "cache"),
            ("redis:///run/redis@1/socket?db=1", None, None, "/run/redis@1/socket"),
        ];
        for (text, user, password, address) in cases {
            let url = parse(text).unwrap();
            assert_eq!(
                (url.user.as_deref(), url.password.as_deref(), url.address),
                (user, password, address),
                "{text}"
            );
        }
        for text in ["cache:6379", "http://cache", "redis://", "redis://:secret@"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
