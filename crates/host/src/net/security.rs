//! Opens connections, in either direction, with the TLS settings of this process.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::address::Address;
use crate::secret::Secret;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A connection, plain or encrypted.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// How this process protects its connections. The default is not at all.
#[derive(Clone, Default)]
pub struct Security {
    pub tls: Option<Tls>,
    /// What nodes must know to call each other.
    pub cluster_secret: Option<Secret>,
}

/// Loaded certificates.
#[derive(Clone)]
pub struct Tls {
    connector: TlsConnector,
    acceptor: Option<TlsAcceptor>,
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

impl Tls {
    /// Trusts the authority in `ca`. A node also gives its own certificate and key, which it shows both when it
    /// accepts and when it connects.
    pub fn load(ca: &Path, identity: Option<(&Path, &Path)>) -> Result<Self, TlsError> {
        let mut roots = RootCertStore::empty();
        certificates(ca)?.into_iter().try_for_each(|root| roots.add(root)).map_err(about(ca))?;
        let roots = Arc::new(roots);
        #[allow(deprecated, reason = "ring is the one provider that builds with only a C compiler")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(about(ca))?
            .with_root_certificates(roots.clone());
        let Some((cert_path, key_path)) = identity else {
            return Ok(Self { connector: Arc::new(client.with_no_client_auth()).into(), acceptor: None });
        };

        let chain = certificates(cert_path)?;
        let key = PrivateKeyDer::from_pem_file(key_path).map_err(about(key_path))?;
        let client = client.with_client_auth_cert(chain.clone(), key.clone_key()).map_err(about(key_path))?;
        // Clients need no certificate. Showing one is what marks a caller as a node.
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
            .allow_unauthenticated()
            .build()
            .map_err(about(ca))?;
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(about(ca))?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .map_err(about(key_path))?;
        server.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self { connector: Arc::new(client).into(), acceptor: Some(Arc::new(server).into()) })
    }
}

impl Security {
    pub async fn connect(&self, address: &str) -> io::Result<Box<dyn Stream>> {
        let Address { host, port } = address.parse().map_err(io::Error::other)?;
        let connecting = async {
            let socket = TcpStream::connect((host.as_str(), port)).await?;
            socket.set_nodelay(true)?;
            let Some(tls) = &self.tls else { return Ok(Box::new(socket) as Box<dyn Stream>) };
            let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
            Ok(Box::new(tls.connector.connect(name, socket).await?))
        };
        timeout(CONNECT_TIMEOUT, connecting).await?
    }

    /// Completes an incoming connection, and tells whether TLS lets its caller act as a node.
    pub async fn handshake(&self, socket: TcpStream) -> io::Result<(Box<dyn Stream>, bool)> {
        socket.set_nodelay(true)?;
        let Some(acceptor) = self.tls.as_ref().and_then(|tls| tls.acceptor.as_ref()) else {
            return Ok((Box::new(socket), true));
        };
        let stream = acceptor.accept(socket).await?;
        let certified = stream.get_ref().1.peer_certificates().is_some();
        Ok((Box::new(stream), certified))
    }
}
