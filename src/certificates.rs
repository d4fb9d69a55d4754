//! TLS settings, and the certificates that can be read again while serving.
//!
//! A connection keeps the certificates of its handshake, so a reload drops none.

use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::{TLS12, TLS13};
use rustls::{RootCertStore, ServerConfig, ServerConnection};

#[derive(Clone, Debug, PartialEq)]
pub enum ClientCertificates {
    NotAsked,
    /// A client may go without, but one that it shows must come from these authorities.
    Optional(PathBuf),
    Required(PathBuf),
}

#[derive(Clone, Debug, PartialEq)]
pub struct TlsSettings {
    pub chain: PathBuf,
    pub key: PathBuf,
    pub clients: ClientCertificates,
    pub tls13_only: bool,
}

#[derive(Debug)]
pub struct Certificates {
    settings: TlsSettings,
    current: RwLock<Arc<ServerConfig>>,
}

impl Certificates {
    pub fn load(settings: TlsSettings) -> Result<Self, String> {
        let current = RwLock::new(server_config(&settings)?);
        Ok(Self { settings, current })
    }

    pub fn settings(&self) -> &TlsSettings {
        &self.settings
    }

    /// Reads the files again, and logs and returns whether that worked. If not, the old certificates stay in use.
    pub fn reload(&self) -> bool {
        let loaded = server_config(&self.settings).map(|new| *self.current.write().expect("no holder panics") = new);
        match &loaded {
            Ok(()) => log::info!("read the certificates again"),
            Err(reason) => log::warn!("keeping the old certificates: {reason}"),
        }
        loaded.is_ok()
    }

    pub fn accept(&self) -> ServerConnection {
        let config = self.current.read().expect("no holder panics").clone();
        ServerConnection::new(config).expect("only a custom fragment size can be refused")
    }
}

fn server_config(settings: &TlsSettings) -> Result<Arc<ServerConfig>, String> {
    let verifier_of =
        |path| authorities(path).map(|roots| WebPkiClientVerifier::builder_with_provider(roots, provider()));
    let verifier = match &settings.clients {
        ClientCertificates::NotAsked => Ok(WebPkiClientVerifier::no_client_auth()),
        ClientCertificates::Optional(path) => verifier_of(path)?.allow_unauthenticated().build(),
        ClientCertificates::Required(path) => verifier_of(path)?.build(),
    };
    let versions = if settings.tls13_only { &[&TLS13][..] } else { &[&TLS13, &TLS12] };
    let config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(versions)
        .expect("ring has ciphers for both versions")
        .with_client_cert_verifier(verifier.map_err(|error| error.to_string())?)
        .with_single_cert(certificates(&settings.chain)?, private_key(&settings.key)?)
        .map_err(|error| {
            let (chain, key) = (settings.chain.display(), settings.key.display());
            format!("cannot use the certificate in {chain} with the key in {key}: {error}")
        })?;
    Ok(Arc::new(config))
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is far lighter to build than aws-lc")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|all| match all.is_empty() {
            true => Err(pem::Error::NoItemsFound),
            false => Ok(all),
        })
        .map_err(|error| unreadable("a certificate", path, error))
}

pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    PrivateKeyDer::from_pem_file(path).map_err(|error| unreadable("an unencrypted private key", path, error))
}

pub fn authorities(path: &Path) -> Result<Arc<RootCertStore>, String> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        roots.add(certificate).map_err(|error| format!("cannot trust {}: {error}", path.display()))?;
    }
    Ok(Arc::new(roots))
}

/// The parser's own messages can quote the file, which may hold a key.
fn unreadable(what: &str, path: &Path, error: pem::Error) -> String {
    let reason = match error {
        pem::Error::Io(error) => error.to_string(),
        pem::Error::NoItemsFound => "it holds none in PEM format".to_owned(),
        _ => "its PEM format is damaged".to_owned(),
    };
    format!("cannot read {what} from {}: {reason}", path.display())
}
