//! A node's listening sockets, and how many clients each may take.

use std::{io, net::IpAddr, time::Duration};

use anyhow::{Result, ensure};
use shardwright_host::{
    net::{Address, listen},
    open_file_limit,
};
use tokio::{
    net::{TcpListener, lookup_host},
    time::{Instant, sleep},
};

/// The open files that clients may not use up, unless that is more than half: for storage and for other nodes.
const RESERVED_FILES: usize = 1024;
const NAME_POLL_INTERVAL: Duration = Duration::from_millis(250);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("{cause}. Choose another with {flag}")]
pub struct PortRefused {
    pub cause: String,
    flag: &'static str,
}

/// Binds a port, and gives the address that others should use for it.
///
/// A new container's name may not resolve yet, or may still resolve to the container before it. This waits for that.
pub async fn bind(
    address: &Address,
    flag: &'static str,
    is_protected: bool,
) -> Result<(TcpListener, Address)> {
    let is_name = address.host.parse::<IpAddr>().is_err();
    let mut next_warning = Instant::now();
    let listener = loop {
        let problem = match lookup_host((address.host.as_str(), address.port)).await {
            Err(error) => format!("does not resolve ({error})"),
            Ok(found) => match listen_on_any(found) {
                Ok(listener) => break listener,
                Err(error) if is_name && error.kind() == io::ErrorKind::AddrNotAvailable => {
                    "resolves to no address of this host".to_owned()
                }
                Err(error) => {
                    return Err(
                        PortRefused { cause: format!("cannot listen on {address}: {error}"), flag }.into()
                    );
                }
            },
        };
        if Instant::now() >= next_warning {
            tracing::warn!(
                "waiting for the name {}, which {problem}. If it is wrong, correct {flag}",
                address.host
            );
            next_warning += WARNING_INTERVAL;
        }
        sleep(NAME_POLL_INTERVAL).await;
    };
    let bound = listener.local_addr()?;
    ensure!(
        is_protected || bound.ip().is_loopback(),
        "anyone who can reach {address} could read and change everything. Give it the --secrets-dir that `shardwright init` \
         makes, or pass --insecure"
    );
    Ok((listener, Address { port: bound.port(), ..address.clone() }))
}

fn listen_on_any(addresses: impl Iterator<Item = std::net::SocketAddr>) -> io::Result<TcpListener> {
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in addresses {
        result = result.or_else(|_| listen(address));
    }
    result
}

pub fn is_wildcard(address: &Address) -> bool {
    address.host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
}

pub fn is_loopback(address: &Address) -> bool {
    address.host == "localhost" || address.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// How many clients a port may take: `wanted`, unless that is more than its `percent` of the files that are left for
/// clients.
pub fn connection_limit(port: &Address, wanted: u32, percent: usize) -> usize {
    let files = open_file_limit();
    let share = (files - RESERVED_FILES.min(files / 2)).saturating_mul(percent) / 100;
    if share < wanted as usize {
        tracing::warn!(
            "the limit on open files is {files}, so --max-connections is lowered to {share} for {port}. Raise that \
             limit to take more clients"
        );
    }
    share.min(wanted as usize)
}
