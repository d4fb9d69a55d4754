//! Turns the flags into the server's configuration, and refuses combinations that cannot work.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::extended::Extended;
use super::flags::Flags;
use super::values;
use crate::auth::Passwords;
use crate::certificates::{Certificates, ClientCertificates, TlsSettings};
use crate::config::{Config, Endpoint, Listen, Speaks};
use crate::process::Launch;
use crate::snapshot;
use crate::store::WhenFull;

const DEFAULT_ADDRESS: &str = "127.0.0.1";
/// memcached's mark on an address that stays plain under `-Z`.
const PLAIN_PREFIX: &str = "notls:";

/// Also reads the password file and the certificates, which only root may be able to.
pub fn from_flags(flags: Flags) -> Result<Launch, String> {
    let extended = Extended::parse(&flags.extended)?;
    if flags.max_item_size > flags.memory_limit / 2 {
        let needed_mib = (2 * flags.max_item_size).div_ceil(1 << 20);
        return Err(format!("-I may be at most half of -m; lower -I or give -m {needed_mib}"));
    }
    if flags.enable_sasl && flags.auth_file.is_none() {
        return Err("-S needs a password file: give -Y FILE, with user:password lines (sasldb is not read)".into());
    }
    let save_every = flags.save_every.map(Duration::from_secs);
    let config = Config {
        listen: listeners(&flags)?,
        backlog: flags.listen_backlog,
        loops: flags.threads.unwrap_or(Config::default().loops),
        syscalls: flags.io,
        spin: Duration::from_micros(flags.spin),
        memory_limit: flags.memory_limit,
        item_limit: flags.max_item_size,
        when_full: if flags.disable_evictions { WhenFull::Refuse } else { WhenFull::Evict },
        max_connections: flags.conn_limit,
        connection_memory: flags.connection_memory,
        idle_timeout: extended.idle_timeout,
        snapshot: flags.memory_file.clone().map(|path| snapshot::Settings { path, save_every }),
        allow_flush: !flags.disable_flush_all,
        allow_dumps: !flags.disable_dumping,
        allow_scripts: !flags.no_scripts,
        script_time_limit: Duration::from_millis(flags.script_time_limit),
        allow_shutdown: flags.enable_shutdown,
        nodes: flags.nodes.clone(),
        passwords: flags.auth_file.as_deref().map(Passwords::load).transpose()?,
        certificates: tls_settings(&flags, &extended)?.map(Certificates::load).transpose()?.map(Arc::new),
    };
    let ignored: Vec<_> = flags.tuning.given().map(String::from).chain(extended.ignored).collect();
    if !ignored.is_empty() {
        log::info!("ignoring what only tunes memcached's internals: {}", ignored.join(", "));
    }
    Ok(Launch {
        config,
        listens_by_default: flags.listen.is_empty() && flags.unix_socket.is_none(),
        metrics: flags.metrics,
        user: flags.user,
        daemon: flags.daemon,
        keep_log: flags.verbose > 0,
        pid_file: flags.pidfile,
        core_dumps: flags.enable_coredumps,
    })
}

fn listeners(flags: &Flags) -> Result<Vec<Listen>, String> {
    let speaks = flags.protocol;
    // Distributions' files keep their -l and -p lines when -s is added, and count on it to turn TCP off.
    if let Some(path) = flags.unix_socket.clone() {
        if flags.resp_port.is_some() {
            return Err("--resp-port needs TCP, which -s turns off".into());
        }
        if flags.enable_ssl {
            return Err("-Z needs TCP, which -s turns off".into());
        }
        return Ok(vec![Listen { endpoint: Endpoint::Unix { path, mode: flags.unix_mask }, speaks, tls: false }]);
    }
    let default = [DEFAULT_ADDRESS.to_owned()];
    let mut addresses: Vec<(SocketAddr, bool)> = Vec::new();
    for given in if flags.listen.is_empty() { &default[..] } else { &flags.listen } {
        let plain = given.strip_prefix(PLAIN_PREFIX);
        for address in values::addresses(plain.unwrap_or(given), flags.port)? {
            let entry = (address, flags.enable_ssl && plain.is_none());
            if !addresses.contains(&entry) {
                addresses.push(entry);
            }
        }
    }
    let listen = |address, speaks, tls| Listen { endpoint: Endpoint::Tcp(address), speaks, tls };
    let mut listeners: Vec<_> = addresses.iter().map(|&(address, tls)| listen(address, speaks, tls)).collect();
    if let Some(port) = flags.resp_port {
        // One for each host address, with TLS if any of that address's ports has it.
        addresses.sort_by_key(|&(address, tls)| (address.ip(), !tls));
        addresses.dedup_by_key(|(address, _)| address.ip());
        for (mut address, tls) in addresses {
            address.set_port(port);
            listeners.push(listen(address, Speaks::Resp, tls));
        }
    }
    Ok(listeners)
}

fn tls_settings(flags: &Flags, extended: &Extended) -> Result<Option<TlsSettings>, String> {
    let chain = match (flags.enable_ssl, extended.ssl_chain_cert.clone()) {
        (true, Some(chain)) => chain,
        (true, None) => return Err("-Z needs -o ssl_chain_cert=FILE,ssl_key=FILE".into()),
        // Serving in the clear is not what someone who names these files expects.
        (false, chain) if chain.is_some() || extended.ssl_key.is_some() || extended.ssl_ca_cert.is_some() => {
            return Err("the ssl_ options need -Z".into());
        }
        (false, _) => return Ok(None),
    };
    let clients = match (extended.ssl_verify_mode, extended.ssl_ca_cert.clone()) {
        (0, _) => ClientCertificates::NotAsked,
        (_, None) => return Err("-o ssl_verify_mode needs ssl_ca_cert=FILE".into()),
        (1, Some(authorities)) => ClientCertificates::Optional(authorities),
        (_, Some(authorities)) => ClientCertificates::Required(authorities),
    };
    let key = extended.ssl_key.clone().unwrap_or_else(|| chain.clone());
    Ok(Some(TlsSettings { chain, key, clients, tls13_only: extended.tls13_only }))
}
