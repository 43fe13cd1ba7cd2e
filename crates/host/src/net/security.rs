//! Opens connections, in either direction, with the TLS settings of this process.

use std::{io, time::Duration};

use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{address::Address, tls::Tls};
use crate::secret::{Secret, Secrets};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// An idle connection ends a minute after its other end has vanished.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(10))
    .with_retries(3);

/// A connection, plain or encrypted.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// How this process protects its connections. The default is not at all.
#[derive(Clone)]
pub struct Security {
    pub tls: Option<Tls>,
    /// A node must know one of these to call another. If there are none, no caller counts as a node.
    pub cluster_secrets: Secrets,
}

impl Default for Security {
    fn default() -> Self {
        Self { tls: None, cluster_secrets: Secrets::new(vec![Secret::new(Secret::NONE)]) }
    }
}

fn configure(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE)
}

/// The certificate must be for `name`, or else for the address's host.
async fn connect(
    address: &str,
    name: Option<&str>,
    tls: Option<TlsConnector>,
) -> io::Result<Box<dyn Stream>> {
    let Address { host, port } = address.parse().map_err(io::Error::other)?;
    let connecting = async {
        let socket = TcpStream::connect((host.as_str(), port)).await?;
        configure(&socket)?;
        let Some(tls) = tls else { return Ok(Box::new(socket) as Box<dyn Stream>) };
        let name = ServerName::try_from(name.unwrap_or(&host).to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(tls.connect(name, socket).await?))
    };
    timeout(CONNECT_TIMEOUT, connecting).await?
}

impl Security {
    /// For a process that is not a node.
    pub fn client(tls: Option<Tls>) -> Self {
        Self { tls, cluster_secrets: Secrets::default() }
    }

    pub async fn connect(&self, address: &str) -> io::Result<Box<dyn Stream>> {
        connect(address, None, self.tls.as_ref().map(Tls::connector)).await
    }

    /// The same, for a caller that has resolved `name` itself.
    pub async fn connect_as(&self, address: &str, name: &str) -> io::Result<Box<dyn Stream>> {
        connect(address, Some(name), self.tls.as_ref().map(Tls::connector)).await
    }

    /// Connects, offering `h2` by ALPN, which a proxy may route by.
    pub async fn connect_http2(&self, address: &str) -> io::Result<Box<dyn Stream>> {
        connect(address, None, self.tls.as_ref().map(Tls::http2_connector)).await
    }

    /// Completes an incoming connection, and tells whether TLS lets its caller act as a node.
    pub async fn handshake(&self, socket: TcpStream) -> io::Result<(Box<dyn Stream>, bool)> {
        configure(&socket)?;
        let Some(acceptor) = self.tls.as_ref().and_then(Tls::acceptor) else {
            return Ok((Box::new(socket), true));
        };
        let stream = acceptor.accept(socket).await?;
        let certified = stream.get_ref().1.peer_certificates().is_some();
        Ok((Box::new(stream), certified))
    }
}
