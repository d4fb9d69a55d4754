//! Turns the flags into the server's configuration, and refuses combinations that cannot work.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::extended::Extended;
use super::flags::ServerFlags;
use super::listen::{self, ListenEntry, TlsPrefix};
use crate::auth::Passwords;
use crate::certificates::{Certificates, ClientCertificates, TlsSettings};
use crate::config::{Config, Endpoint, Listen, Speaks};
use crate::process::Launch;
use crate::snapshot;
use crate::store::{Compress, WhenFull};

const DEFAULT_ADDRESS: &str = "127.0.0.1";

/// Also reads the password file and the certificates, which only root may be able to.
pub fn from_flags(flags: ServerFlags) -> Result<Launch, String> {
    let extended = Extended::parse(&flags.extended)?;
    if flags.enable_sasl && flags.auth_file.is_none() {
        return Err("-S needs a password file: give -Y FILE, with user:password lines (sasldb is not read)".into());
    }
    let save_every = flags.save_every.map(Duration::from_secs);
    let entries = if flags.unix_socket.is_some() { Vec::new() } else { entries(&flags)? };
    let mut config = Config {
        listen: listeners(&flags, &entries)?,
        backlog: flags.listen_backlog,
        loops: flags.threads.unwrap_or(Config::default().loops),
        syscalls: flags.io,
        item_limit: flags.max_item_size,
        when_full: if flags.disable_evictions { WhenFull::Refuse } else { WhenFull::Evict },
        compress: if flags.no_compression { Compress::Never } else { Compress::WhenNearlyFull },
        snapshot: flags.memory_file.clone().map(|path| snapshot::SnapshotConfig { path, save_every }),
        allow_flush: !flags.disable_flush_all,
        allow_dumps: !flags.disable_dumping,
        allow_scripts: !flags.no_scripts,
        allow_shutdown: flags.enable_shutdown,
        nodes: flags.nodes.clone(),
        import_skips: flags.import_skip.clone(),
        passwords: flags.auth_file.as_deref().map(Passwords::load).transpose()?,
        certificates: tls_settings(&flags, &extended, &entries)?.map(Certificates::load).transpose()?.map(Arc::new),
        ..Config::default()
    };
    config.cluster = flags.cluster.cluster(&config.listen)?;
    for &(setting, value) in flags.changeable.0.iter().chain(&extended.settings) {
        (setting.configure)(&mut config, value);
    }
    if flags.disable_evictions && config.when_full.evicts() {
        return Err("-M never evicts, so it cannot go with this --maxmemory-policy".into());
    }
    flags.replication.configure(&mut config)?;
    if config.replica_of.is_some() && config.cluster.is_some() {
        return Err("a node of --cluster-nodes cannot be a replica".into());
    }
    if config.item_limit > config.memory_limit / 2 {
        let needed_mib = (2 * config.item_limit).div_ceil(1 << 20);
        return Err(format!("-I may be at most half of -m; lower -I or give -m {needed_mib}"));
    }
    let ignored: Vec<_> = flags.tuning.given().map(String::from).chain(extended.ignored).collect();
    if !ignored.is_empty() {
        log::info!("ignoring what only tunes memcached's internals: {}", ignored.join(", "));
    }
    Ok(Launch {
        config,
        listens_by_default: flags.listen.is_empty() && flags.unix_socket.is_none(),
        import: flags.import_rdb,
        metrics: flags.metrics,
        user: flags.user,
        daemon: flags.daemon,
        keep_log: flags.verbose > 0,
        pid_file: flags.pidfile,
        core_dumps: flags.enable_coredumps,
    })
}

fn entries(flags: &ServerFlags) -> Result<Vec<ListenEntry>, String> {
    let default = [DEFAULT_ADDRESS.to_owned()];
    match listen::entries(if flags.listen.is_empty() { &default } else { &flags.listen }, flags.port)? {
        entries if entries.is_empty() => Err("-l names no address".into()),
        entries => Ok(entries),
    }
}

fn listeners(flags: &ServerFlags, entries: &[ListenEntry]) -> Result<Vec<Listen>, String> {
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
    let mut addresses: Vec<(SocketAddr, bool, Speaks)> = Vec::new();
    for entry in entries {
        if !flags.enable_ssl && entry.tls.is_some_and(|tls| tls != TlsPrefix::Plain) {
            return Err("-l btls: and mtls: need -Z".into());
        }
        for &address in &entry.addresses {
            let wanted =
                (address, flags.enable_ssl && entry.tls != Some(TlsPrefix::Plain), entry.speaks.unwrap_or(speaks));
            if !addresses.contains(&wanted) {
                addresses.push(wanted);
            }
        }
    }
    let listen = |address, speaks, tls| Listen { endpoint: Endpoint::Tcp(address), speaks, tls };
    let mut listeners: Vec<_> = addresses.iter().map(|&(address, tls, speaks)| listen(address, speaks, tls)).collect();
    if let Some(port) = flags.resp_port {
        // One for each host address, with TLS if any of that address's ports has it.
        addresses.sort_by_key(|&(address, tls, _)| (address.ip(), !tls));
        addresses.dedup_by_key(|(address, ..)| address.ip());
        for (mut address, tls, _) in addresses {
            address.set_port(port);
            listeners.push(listen(address, Speaks::Resp, tls));
        }
    }
    Ok(listeners)
}

/// All listeners share one TLS configuration, so their prefixes must come to the same mode.
fn verify_mode(extended: &Extended, entries: &[ListenEntry]) -> Result<u8, String> {
    let mut modes = entries.iter().filter_map(|entry| match entry.tls {
        None => Some(extended.ssl_verify_mode.min(2)),
        Some(TlsPrefix::Plain) => None,
        Some(TlsPrefix::WithoutClientCertificates) => Some(0),
        Some(TlsPrefix::WithClientCertificates) => Some(2),
    });
    let first = modes.next().unwrap_or(extended.ssl_verify_mode);
    if modes.all(|mode| mode == first) {
        return Ok(first);
    }
    Err("all TLS addresses must treat client certificates alike; btls: and mtls: cannot set one apart".into())
}

fn tls_settings(
    flags: &ServerFlags,
    extended: &Extended,
    entries: &[ListenEntry],
) -> Result<Option<TlsSettings>, String> {
    let chain = match (flags.enable_ssl, extended.ssl_chain_cert.clone()) {
        (true, Some(chain)) => chain,
        (true, None) => return Err("-Z needs -o ssl_chain_cert=FILE,ssl_key=FILE".into()),
        // Serving in the clear is not what someone who names these files expects.
        (false, chain) if chain.is_some() || extended.ssl_key.is_some() || extended.ssl_ca_cert.is_some() => {
            return Err("the ssl_ options need -Z".into());
        }
        (false, _) => return Ok(None),
    };
    let clients = match (verify_mode(extended, entries)?, extended.ssl_ca_cert.clone()) {
        (0, _) => ClientCertificates::NotAsked,
        (_, None) => return Err("checking clients' certificates needs ssl_ca_cert=FILE".into()),
        (1, Some(authorities)) => ClientCertificates::Optional(authorities),
        (_, Some(authorities)) => ClientCertificates::Required(authorities),
    };
    let key = extended.ssl_key.clone().unwrap_or_else(|| chain.clone());
    Ok(Some(TlsSettings { chain, key, clients, tls13_only: extended.tls13_only }))
}
