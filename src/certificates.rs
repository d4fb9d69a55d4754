//! TLS settings, and the certificates that can be read again while serving.
//!
//! A connection keeps the certificates of its handshake, so a reload drops none.

use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};

use memchr::memmem;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, RootCertStore, ServerConfig, ServerConnection};

use crate::text_file::{check_rereadable, read_secret};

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

impl TlsSettings {
    fn paths(&self) -> impl Iterator<Item = &Path> {
        let authorities = match &self.clients {
            ClientCertificates::NotAsked => None,
            ClientCertificates::Optional(path) | ClientCertificates::Required(path) => Some(path),
        };
        [&self.chain, &self.key].into_iter().chain(authorities).map(PathBuf::as_path)
    }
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
        let loaded = self.settings.paths().try_for_each(check_rereadable).and_then(|()| server_config(&self.settings));
        let loaded = loaded.map(|new| *self.current.write().expect("no holder panics") = new);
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
        .expect("the provider has ciphers for both versions")
        .with_client_cert_verifier(verifier.map_err(|error| error.to_string())?)
        .with_cert_resolver(identity(&settings.chain, &settings.key)?);
    Ok(Arc::new(config))
}

/// For connecting to a server that these authorities vouch for. `own` is a chain and its key, to show if asked.
pub fn client_config(trusted: &Path, own: Option<(&Path, &Path)>) -> Result<Arc<ClientConfig>, String> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("the provider has ciphers for both versions")
        .with_root_certificates(authorities(trusted)?);
    Ok(Arc::new(match own {
        None => builder.with_no_client_auth(),
        Some((chain, key)) => builder.with_client_cert_resolver(identity(chain, key)?),
    }))
}

/// A certificate chain with its key. rustls would refuse to show a certificate of version 1, which is for the peer to judge.
pub fn identity(chain_path: &Path, key_path: &Path) -> Result<Arc<SingleCertAndKey>, String> {
    let (chain, key) = (certificates(chain_path)?, private_key(key_path)?);
    let unusable = |reason| {
        let (chain, key) = (chain_path.display(), key_path.display());
        format!("cannot use the certificate in {chain} with the key in {key}: {reason}")
    };
    let key = provider().key_provider.load_private_key(key);
    let key = key.map_err(|_| unusable("the key must be RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519"))?;
    if key.public_key().is_some_and(|public| memmem::find(&chain[0], &public).is_none()) {
        return Err(unusable("the first certificate was made for another key"));
    }
    Ok(Arc::new(CertifiedKey::new(chain, key).into()))
}

/// The cause and the cure of a failed handshake, where the library names it by a code.
pub fn explain(error: &dyn std::fmt::Display) -> String {
    const EXPLANATIONS: [(&str, &str); 3] = [
        (
            "UnsupportedCertVersion",
            "the peer's certificate is of X.509 version 1, which cannot be checked; issue it again with an extension, \
             such as subjectAltName in the -extfile of `openssl x509 -req`",
        ),
        (
            "CaUsedAsEndEntity",
            "the peer's certificate is marked as an authority; issue it again with basicConstraints=CA:FALSE",
        ),
        (
            "UnsupportedSignatureAlgorithm",
            "the peer's certificate or its authority uses an algorithm that is not supported, such as SHA-1; \
             use P-256, P-384, P-521, Ed25519 or RSA, with SHA-256, SHA-384 or SHA-512",
        ),
    ];
    let text = error.to_string();
    EXPLANATIONS.iter().find(|(code, _)| text.contains(code)).map_or(text, |(_, words)| (*words).to_owned())
}

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// The provider seeds its random number generator at first use, which takes about 20 ms. Call this after any fork
/// and before the loops start, so that the first handshake does not hold up a loop's other clients.
pub fn seed_random_numbers() {
    // A failure would show again in each handshake.
    let _ = provider().secure_random.fill(&mut [0]);
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    read(path)
        .and_then(|text| CertificateDer::pem_slice_iter(&text).collect::<Result<Vec<_>, _>>())
        .and_then(|all| match all.is_empty() {
            true => Err(pem::Error::NoItemsFound),
            false => Ok(all),
        })
        .map_err(|error| unreadable("a certificate", path, error))
}

pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, String> {
    read(path)
        .and_then(|text| PrivateKeyDer::from_pem_slice(&text))
        .map_err(|error| unreadable("an unencrypted private key", path, error))
}

pub fn authorities(path: &Path) -> Result<Arc<RootCertStore>, String> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        roots.add(certificate).map_err(|error| format!("cannot trust {}: {error}", path.display()))?;
    }
    Ok(Arc::new(roots))
}

fn read(path: &Path) -> Result<Vec<u8>, pem::Error> {
    let bytes = read_secret(path).map_err(pem::Error::Io)?;
    // A block must begin a line. A byte-order mark hides it, and so does `cat` after a file with no final newline.
    let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "\n");
    Ok(text.replace("----------BEGIN ", "-----\n-----BEGIN ").into_bytes())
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
