//! Starts a proxy: on its own for `shardwright proxy`, or as part of a worker.

use std::time::Duration;

use anyhow::{Context, Result};
use prometheus_client::registry::Registry;
use shardwright_client::Router;
use shardwright_host::{
    net::{Address, Security},
    open_file_limit,
};
use shardwright_proxy::{Local, Metrics, Proxy, Settings};
use tokio::net::{TcpListener, UdpSocket};

use crate::{
    args::{Global, ProxyArgs, RoutingArgs, secrets},
    log, probes, process,
    serve::{Certificates, bind, is_wildcard},
};

const MAX_CONNECTIONS: usize = 10_000;

/// A proxy's port, before it serves.
pub struct Port {
    listener: TcpListener,
    pub address: Address,
    security: Security,
    pub metrics: Metrics,
}

impl Port {
    pub async fn open(
        global: &Global,
        args: &RoutingArgs,
        address: &Address,
        flag: &'static str,
    ) -> Result<Self> {
        let in_directory = || {
            let files = global.in_secrets_dir(secrets::CERTIFICATE).zip(global.in_secrets_dir(secrets::KEY));
            files.filter(|(certificate, _)| certificate.exists())
        };
        let mut tls = None;
        if let Some((certificate, key)) =
            args.tls_cert.clone().zip(args.tls_key.clone()).or_else(in_directory)
        {
            let ca = global
                .tls_ca()
                .context("--tls-cert needs --tls-ca, to check the other groups' certificates")?;
            let certificates = Certificates::load([ca, certificate, key])?;
            tls = Some(certificates.tls.clone());
            tokio::spawn(certificates.follow());
        }
        let (listener, address) = bind(address, flag, true).await?;
        Ok(Self { listener, address, security: Security::client(tls), metrics: Metrics::default() })
    }

    /// Where other hosts reach it. For a wildcard, that is the address from which this host reaches the controller.
    pub async fn advertised(&self, global: &Global) -> Result<Address> {
        if !is_wildcard(&self.address) {
            return Ok(self.address.clone());
        }
        for Address { host, port } in global.endpoints.0.iter().map(|it| &it.address) {
            // This sends nothing. It only has the kernel choose a route.
            let socket = UdpSocket::bind((self.address.host.as_str(), 0)).await?;
            if socket.connect((host.as_str(), *port)).await.is_ok() {
                return Ok(Address {
                    host: socket.local_addr()?.ip().to_canonical().to_string(),
                    port: self.address.port,
                });
            }
        }
        anyhow::bail!(
            "cannot tell which address of this host the other workers should use; give it with --servers"
        )
    }

    pub fn serve(
        self,
        args: &RoutingArgs,
        stop_timeout: Duration,
        router: Router,
        local: Option<Local>,
    ) -> Result<Proxy> {
        let Self { listener, address, security, metrics } = self;
        let key = args.key.clone().context("a proxy needs --key")?;
        tracing::info!("taking requests on {address}, by {key}");
        // Each caller's connection may need another, to the next hop.
        let max_connections = MAX_CONNECTIONS.min(open_file_limit() / 5 * 2);
        Ok(Proxy::start(
            listener,
            max_connections,
            Settings { key, router, security, hold: args.hold, stop_timeout, metrics, local },
        )?)
    }
}

impl probes::Subject for Metrics {
    fn check_ready(&self) -> Result<(), &'static str> {
        Ok(())
    }

    fn register(&self, registry: &mut Registry) {
        Self::register(self, registry);
    }
}

pub async fn run(global: &Global, args: ProxyArgs) -> Result<()> {
    let mut signals = process::begin(global.json, log::FILTER)?;
    let starting = async {
        let port = Port::open(global, &args.routing, &args.listen, "--listen").await?;
        let router = global.client()?.map(global.map_or("default")).router().await?;
        if let Some(address) = &args.metrics {
            probes::start(address, "--metrics", port.metrics.clone()).await?;
        }
        port.serve(&args.routing, args.stop_timeout, router, None)
    };
    let proxy = signals.unless_interrupted(starting).await?;
    signals.next().await;
    tokio::select! {
        () = proxy.stop() => {}
        () = signals.next() => {}
    }
    Ok(())
}
