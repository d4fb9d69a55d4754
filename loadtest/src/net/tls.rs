//! TLS: the client's settings, and a layer that encrypts for any [`Transport`].

use std::io::{self, BufRead, ErrorKind, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::{Broken, Transport, closed};
use crate::options::Endpoint;

pub struct Connector {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
}

impl Connector {
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        let provider = provider();
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        let builder = match &endpoint.cacert {
            Some(path) => {
                let mut roots = RootCertStore::empty();
                certificates(path)?.into_iter().try_for_each(|root| roots.add(root))?;
                builder.with_root_certificates(roots)
            }
            None if endpoint.tls_skip_verify => {
                builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate(algorithms)))
            }
            None => bail!("--tls needs --cacert FILE or --tls-skip-verify"),
        };
        let mut config = match endpoint.cert.as_ref().zip(endpoint.key.as_ref()) {
            Some((chain, key)) => {
                let key = PrivateKeyDer::from_pem_slice(&read_pem(key)?)
                    .with_context(|| format!("cannot read a key from {key:?}"))?;
                builder.with_client_auth_cert(certificates(chain)?, key)?
            }
            None => builder.with_no_client_auth(),
        };
        // Handshakes are not timed, and Pogocache fails one that resumes a session.
        config.resumption = Resumption::disabled();
        let name = endpoint.sni.as_ref().unwrap_or(&endpoint.server).clone().try_into()?;
        Ok(Self { config: config.into(), name })
    }

    pub fn start(&self) -> Result<Box<ClientConnection>> {
        let mut session = ClientConnection::new(self.config.clone(), self.name.clone())?;
        session.set_buffer_limit(None);
        Ok(session.into())
    }
}

pub fn provider() -> CryptoProvider {
    crypto::aws_lc_rs::default_provider()
}

/// A byte-order mark would hide the block that follows it.
fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
    Ok(String::from_utf8_lossy(&bytes).replace('\u{feff}', "\n").into_bytes())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = CertificateDer::pem_slice_iter(&read_pem(path)?)
        .collect::<Result<_, _>>()
        .with_context(|| format!("cannot read {path:?}"))?;
    ensure!(!all.is_empty(), "{path:?} holds no certificate");
    Ok(all)
}

/// Carries plain bytes over `inner`, through one established session for each connection.
pub struct Encrypted<'a, T> {
    inner: T,
    sessions: Vec<&'a mut ClientConnection>,
    /// By connection.
    outgoing: Vec<Vec<u8>>,
    incoming: Vec<u8>,
}

impl<'a, T> Encrypted<'a, T> {
    pub fn new(inner: T, sessions: Vec<&'a mut ClientConnection>) -> Self {
        Self { inner, outgoing: vec![Vec::new(); sessions.len()], sessions, incoming: Vec::new() }
    }
}

impl<T: Transport> Transport for Encrypted<'_, T> {
    const NAME: &'static str = T::NAME;

    fn outbox(&mut self, connection: usize) -> &mut Vec<u8> {
        &mut self.outgoing[connection]
    }

    fn send(&mut self, connection: usize) -> io::Result<()> {
        let session = &mut self.sessions[connection];
        session.writer().write_all(&self.outgoing[connection])?;
        self.outgoing[connection].clear();
        while session.wants_write() {
            session.write_tls(self.inner.outbox(connection))?;
        }
        self.inner.send(connection)
    }

    fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        self.inner.wait(timeout)
    }

    fn receive(&mut self) -> io::Result<Option<(usize, &[u8])>> {
        let Some((connection, mut records)) = self.inner.receive()? else {
            return Ok(None);
        };
        let session = &mut self.sessions[connection];
        self.incoming.clear();
        while !records.is_empty() {
            session.read_tls(&mut records)?;
            session.process_new_packets().map_err(io::Error::other)?;
            let mut reader = session.reader();
            loop {
                let plain = match reader.fill_buf() {
                    Ok([]) => return Err(Broken::error(connection, closed())),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    plain => plain?,
                };
                self.incoming.extend_from_slice(plain);
                let len = plain.len();
                reader.consume(len);
            }
        }
        Ok(Some((connection, &self.incoming)))
    }
}

/// `--tls-skip-verify`: the server must hold its certificate's key, but anyone may have issued it.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
