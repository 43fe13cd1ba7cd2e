//! The client of a controller: its settings, and the requests that are not about any one map.

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use shardwright_host::{
    Host, Secret, System,
    net::{Endpoint, Security, Tls},
};
use shardwright_proto::{
    Error, FromWire, Rpc,
    model::{Cluster, MapInfo, Overview, Upgrade},
    v1,
};

use crate::{credentials::Credentials, nodes::Nodes, settings::NewMap, transport::Transport};

/// A client of one controller. It connects when first used. Clones share their connections, and any number of
/// tasks may call at once.
#[derive(Clone)]
pub struct Client(Arc<Transport>);

/// Settings for a [`Client`].
#[must_use]
pub struct ClientBuilder {
    endpoints: Vec<String>,
    timeout: Duration,
    token: Option<Secret>,
    token_file: Option<PathBuf>,
    user: Option<String>,
    tls_ca: Option<PathBuf>,
    host: Option<Host>,
}

impl Client {
    /// A client with the default settings. Each endpoint is the `HOST:PORT` of a controller node. One is enough
    /// for as long as it is up. `https://HOST:PORT` means TLS, with the system's authorities.
    pub fn new(endpoints: impl IntoIterator<Item = impl Into<String>>) -> Result<Self, Error> {
        Self::builder(endpoints).build()
    }

    /// Returns a builder, for a client with other settings.
    pub fn builder(endpoints: impl IntoIterator<Item = impl Into<String>>) -> ClientBuilder {
        let endpoints = endpoints.into_iter().map(Into::into).collect();
        ClientBuilder {
            endpoints,
            timeout: Duration::from_secs(10),
            token: None,
            token_file: None,
            user: None,
            tls_ca: None,
            host: None,
        }
    }

    /// Creates a map.
    pub async fn create_map(&self, map: NewMap) -> Result<MapInfo, Error> {
        self.call(map.0).await
    }

    /// The maps that the token may read, in name order. A map in a mode that only a later release knows is left out,
    /// with a warning in the log.
    pub async fn maps(&self) -> Result<Vec<MapInfo>, Error> {
        let readable = |map: v1::Map| {
            let name = map.name.clone();
            MapInfo::from_wire(map)
                .inspect_err(|error| tracing::warn!(map = name, %error, "skipping a map"))
                .ok()
        };
        Ok(self.0.call(v1::ListMapsRequest {}).await?.maps.into_iter().filter_map(readable).collect())
    }

    /// The controller's feature level, and the release that each of its nodes runs.
    pub async fn upgrade_status(&self) -> Result<Upgrade, Error> {
        self.call(v1::UpgradeStatusRequest {}).await
    }

    /// Raises the controller to the highest feature level that its release knows. No node can go back to an older
    /// release after that. It fails with [`Code::Conflict`](crate::Code::Conflict) while any node runs an older release
    /// or cannot be reached, and is safe to repeat. Store groups are raised by `shardwright upgrade finish`.
    pub async fn finish_upgrade(&self) -> Result<Upgrade, Error> {
        self.call(v1::FinishUpgradeRequest {}).await
    }

    /// Sets the controller's replicated time back to what its nodes' clocks say, after wrong clocks have taken it into
    /// the future. It is safe to repeat.
    pub async fn reset_clock(&self) -> Result<Cluster, Error> {
        self.call(v1::ResetClockRequest {}).await
    }

    /// Every map's health and every cluster's nodes. This answers even when there is no leader.
    pub async fn overview(&self) -> Result<Overview, Error> {
        self.call(v1::OverviewRequest {}).await
    }

    /// The controller's nodes. This answers even when there is no leader.
    pub async fn cluster(&self) -> Result<Cluster, Error> {
        self.call(v1::ClusterRequest {}).await
    }

    #[doc(hidden)]
    pub async fn call<R: Rpc, T: FromWire<R::Reply>>(&self, request: R) -> Result<T, Error> {
        T::from_wire(self.0.call(request).await?)
    }

    #[doc(hidden)]
    pub fn transport(&self) -> &Transport {
        &self.0
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

impl ClientBuilder {
    /// How long a call may take, with all its retries. The default is 10 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        // Capped, so that adding `Duration::MAX` to the current time cannot overflow.
        Self { timeout: timeout.min(Duration::from_secs(u32::MAX.into())), ..self }
    }

    /// The bearer token to send.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(Secret::new(token)), ..self }
    }

    /// Takes the token from a file, and reads that again whenever the controller refuses the token. Of several
    /// lines it takes the first. A worker then keeps trying, so its token can be rotated while it runs.
    pub fn token_file(self, path: impl Into<PathBuf>) -> Self {
        Self { token_file: Some(path.into()), ..self }
    }

    /// Who the history should say made this client's changes. The controller takes it on trust.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Connects with TLS, trusting the certificates in this PEM file.
    pub fn tls_ca(self, path: impl Into<PathBuf>) -> Self {
        Self { tls_ca: Some(path.into()), ..self }
    }

    #[doc(hidden)]
    pub fn host(self, host: Host) -> Self {
        Self { host: Some(host), ..self }
    }

    /// Checks the settings. It does not connect.
    pub fn build(self) -> Result<Client, Error> {
        let invalid = |error: &dyn fmt::Display| Error::invalid(error.to_string());
        let given = self.endpoints.iter().filter(|endpoint| !endpoint.trim().is_empty());
        let endpoints: Vec<Endpoint> =
            given.map(|it| it.parse()).collect::<Result<_, _>>().map_err(|error| invalid(&error))?;
        let wants_tls = Endpoint::want_tls(&endpoints).map_err(|error| invalid(&error))?;
        let tls = match self.tls_ca {
            Some(ca) => Some(Tls::load(&ca, None)),
            None => wants_tls.then(Tls::with_system_roots),
        };
        let tls = tls.transpose().map_err(|error| invalid(&error))?;
        let host = self.host.unwrap_or_else(|| System::host(Security::client(tls)));
        let endpoints: Vec<_> = endpoints.iter().map(|it| it.address.to_string()).collect();
        let nodes = Nodes::new(host.clone(), &endpoints).ok_or_else(|| invalid(&"no endpoint was given"))?;

        let credentials = Credentials::new(self.token, self.token_file, self.user)?;
        Ok(Client(Arc::new(Transport::new(host, nodes, credentials, self.timeout))))
    }
}
