//! Certificates, which can be replaced while the process runs. A connection keeps those that it began with.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use x509_cert::{Certificate, der::Decode};

use crate::reloadable::Reloadable;

/// Clones share their certificates.
#[derive(Clone)]
pub struct Tls(Reloadable<Loaded>);

struct Loaded {
    connector: TlsConnector,
    http2_connector: TlsConnector,
    identity: Option<Identity>,
}

/// A node's own certificate.
struct Identity {
    acceptor: TlsAcceptor,
    /// In Unix seconds: the earliest expiry in its chain.
    expiry: Option<u64>,
    /// Why another node that trusts the same authority would refuse it now, if one would.
    refusal: Option<rustls::Error>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {} for TLS: {cause}", path.display())]
pub struct TlsError {
    path: PathBuf,
    cause: String,
}

fn about<E: ToString>(path: &Path) -> impl Fn(E) -> TlsError {
    move |cause| TlsError { path: path.to_owned(), cause: cause.to_string() }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let all: Vec<_> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(about(path))?;
    if all.is_empty() { Err(about(path)("it holds no PEM certificate")) } else { Ok(all) }
}

fn expiry(certificate: &CertificateDer) -> Option<u64> {
    let parsed = Certificate::from_der(certificate).ok()?;
    Some(parsed.tbs_certificate().validity().not_after.to_unix_duration().as_secs())
}

impl Loaded {
    fn new(client: ClientConfig, identity: Option<Identity>) -> Self {
        let mut http2 = client.clone();
        http2.alpn_protocols = vec![b"h2".to_vec()];
        Self { connector: Arc::new(client).into(), http2_connector: Arc::new(http2).into(), identity }
    }

    fn read(ca: &Path, identity: Option<(&Path, &Path)>) -> Result<Self, TlsError> {
        let mut roots = RootCertStore::empty();
        certificates(ca)?.into_iter().try_for_each(|root| roots.add(root)).map_err(about(ca))?;
        Self::trusting(roots, ca, identity)
    }

    /// `ca` is where the roots are from.
    fn trusting(roots: RootCertStore, ca: &Path, identity: Option<(&Path, &Path)>) -> Result<Self, TlsError> {
        let roots = Arc::new(roots);
        #[allow(deprecated, reason = "ring is the one provider that builds with only a C compiler")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(about(ca))?
            .with_root_certificates(roots.clone());
        let Some((cert_path, key_path)) = identity else {
            return Ok(Self::new(client.with_no_client_auth(), None));
        };

        let chain = certificates(cert_path)?;
        let key = PrivateKeyDer::from_pem_file(key_path).map_err(about(key_path))?;
        let client = client.with_client_auth_cert(chain.clone(), key.clone_key()).map_err(about(key_path))?;
        // Clients need no certificate. A node shows one, and then a cluster secret.
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
            .allow_unauthenticated()
            .build()
            .map_err(about(ca))?;
        let refusal = verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now()).err();
        let expiry = chain.iter().filter_map(expiry).min();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(about(ca))?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .map_err(about(key_path))?;
        server.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self::new(client, Some(Identity { acceptor: Arc::new(server).into(), expiry, refusal })))
    }

    fn refusal(&self) -> Option<&rustls::Error> {
        self.identity.as_ref()?.refusal.as_ref()
    }

    fn expiry(&self) -> Option<u64> {
        self.identity.as_ref()?.expiry
    }
}

impl Tls {
    /// Trusts the authority in `ca`. A node also gives its own certificate and key, which it shows both when it
    /// accepts and when it connects.
    pub fn load(ca: &Path, identity: Option<(&Path, &Path)>) -> Result<Self, TlsError> {
        Ok(Self(Reloadable::new(Loaded::read(ca, identity)?)))
    }

    /// For a client that trusts the authorities which its operating system does.
    pub fn with_system_roots() -> Result<Self, TlsError> {
        let source = Path::new("the system's certificates");
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if roots.is_empty() {
            return Err(about(source)(
                "there are none. Install them, or name a file of authorities (--tls-ca)",
            ));
        }
        Ok(Self(Reloadable::new(Loaded::trusting(roots, source, None)?)))
    }

    /// Uses these files from now on. It changes nothing if they cannot be read, if the certificate has expired, or if
    /// other nodes would refuse it where they took the old one.
    pub fn reload(&self, ca: &Path, certificate: &Path, key: &Path) -> Result<(), TlsError> {
        let new = Loaded::read(ca, Some((certificate, key)))?;
        if new.expiry().is_some_and(|expiry| expiry < UnixTime::now().as_secs()) {
            return Err(about(certificate)("it has expired"));
        }
        if let (Some(refusal), None) = (new.refusal(), self.0.get().refusal()) {
            return Err(about(certificate)(format!("other nodes would refuse it ({refusal})")));
        }
        self.0.set(new);
        Ok(())
    }

    /// When this node's certificate expires, in Unix seconds.
    pub fn expiry(&self) -> Option<u64> {
        self.0.get().expiry()
    }

    pub(super) fn connector(&self) -> TlsConnector {
        self.0.get().connector.clone()
    }

    pub(super) fn http2_connector(&self) -> TlsConnector {
        self.0.get().http2_connector.clone()
    }

    pub(super) fn acceptor(&self) -> Option<TlsAcceptor> {
        Some(self.0.get().identity.as_ref()?.acceptor.clone())
    }
}
