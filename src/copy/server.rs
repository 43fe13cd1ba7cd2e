//! One end of a copy.

use std::{collections::BTreeMap, fs, path::PathBuf, time::Duration};

use anyhow::{Context, Error, Result, anyhow};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, FromRedisValue,
    IntoConnectionInfo, Pipeline, RedisError, RedisResult, ServerErrorKind, TlsCertificates, Value,
    aio::{ConnectionLike, ConnectionManager, ConnectionManagerConfig, MultiplexedConnection},
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    cmd,
};
use shardwright_host::net::{Address, Security, Tls};
use tokio::time::sleep;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// Work is tried this often, which outlasts an election at either end.
const ATTEMPTS: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Server {
    /// `source` or `target`.
    pub role: &'static str,
    /// Its address and database, with no password.
    pub name: String,
    /// The number in its URL.
    pub chosen_database: Option<i64>,
    info: ConnectionInfo,
    certificates: Option<TlsCertificates>,
    /// The file that those are from.
    ca: Option<PathBuf>,
    /// To the node that the URL names.
    node: ConnectionManager,
    cluster: Option<ClusterConnection>,
}

/// What a node says of itself, by the names that INFO uses.
pub type Facts = BTreeMap<String, String>;

#[derive(Debug, thiserror::Error)]
#[error("it changed in the target while it was copied")]
pub struct Disturbed;

/// Whether it is about a connection or a leader, and not about the key.
pub fn is_passing(error: &Error) -> bool {
    let of_server = |error: &RedisError| match error.kind() {
        ErrorKind::Server(ServerErrorKind::ResponseError | ServerErrorKind::ExecAbort)
        | ErrorKind::Parse
        | ErrorKind::UnexpectedReturnType => {
            ["MOVED", "CLUSTERDOWN", "OOM"].iter().any(|code| error.to_string().contains(code))
        }
        _ => error.code() != Some("WRONGTYPE") && !is_forbidden(error),
    };
    error.is::<Disturbed>() || error.downcast_ref().is_some_and(of_server)
}

pub async fn retrying<T>(work: impl AsyncFn() -> Result<T>) -> Result<T> {
    for attempt in 0..ATTEMPTS - 1 {
        match work().await {
            Err(error) if is_passing(&error) => sleep(FIRST_PAUSE * (1 << attempt)).await,
            done => return done,
        }
    }
    work().await
}

pub fn is_forbidden(error: &RedisError) -> bool {
    error.code() == Some("NOPERM")
}

/// Whether the user may run the command, but not on that key.
pub fn is_forbidden_key(error: &RedisError) -> bool {
    is_forbidden(error) && error.detail().is_some_and(|detail| detail.contains("to access"))
}

pub async fn facts(node: &mut impl ConnectionLike) -> RedisResult<Facts> {
    let text: String = match cmd("INFO").query_async(node).await {
        // Any user may send HELLO.
        Err(error) if is_forbidden(&error) => {
            let hello: BTreeMap<String, Value> = cmd("HELLO").arg(2).query_async(node).await?;
            let has = |name, value: &str| hello.get(name) == Some(&Value::BulkString(value.into()));
            let role = if has("role", "master") { "master" } else { "slave" };
            format!("role:{role}\ncluster_enabled:{}", u8::from(has("mode", "cluster")))
        }
        text => text?,
    };
    Ok(text
        .lines()
        .filter_map(|line| line.split_once(':'))
        .map(|(name, value)| (name.into(), value.into()))
        .collect())
}

fn client(info: ConnectionInfo, certificates: &Option<TlsCertificates>) -> RedisResult<Client> {
    match certificates {
        Some(certificates) => Client::build_with_tls(info, certificates.clone()),
        None => Client::open(info),
    }
}

/// Connects to the node that `info` names, and to its cluster if it has one.
async fn open(
    info: &ConnectionInfo,
    certificates: &Option<TlsCertificates>,
) -> RedisResult<(ConnectionManager, Option<ClusterConnection>)> {
    let config = ConnectionManagerConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(Some(REPLY_TIMEOUT))
        .set_number_of_retries(1);
    let mut node = ConnectionManager::new_with_config(client(info.clone(), certificates)?, config).await?;
    if facts(&mut node).await?.get("cluster_enabled").is_none_or(|it| it != "1") {
        return Ok((node, None));
    }
    let builder = ClusterClient::builder([info.clone()])
        .database_id(info.redis_settings().db())
        .connection_timeout(CONNECT_TIMEOUT)
        .response_timeout(REPLY_TIMEOUT);
    let builder =
        certificates.clone().into_iter().fold(builder, |builder, certificates| builder.certs(certificates));
    Ok((node, Some(builder.build()?.get_async_connection().await?)))
}

impl Server {
    /// `ca` is a PEM file of the certificates to trust, in place of the system's.
    pub async fn connect(role: &'static str, url: &str, ca: Option<&PathBuf>) -> Result<Self> {
        let malformed = || {
            anyhow!(
                "the {role} is not a URL such as redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], or rediss://… for TLS. Write / in a password as %2F, # as %23 and ? as %3F"
            )
        };
        let url = redis::parse_redis_url(url.trim()).filter(|url| url.has_host()).ok_or_else(malformed)?;
        let has_database = !url.path().trim_matches('/').is_empty();
        let info = url.into_connection_info().map_err(|_| malformed())?;
        let ca = ca.filter(|_| matches!(info.addr(), ConnectionAddr::TcpTls { .. }));
        let root_cert =
            ca.map(|ca| fs::read(ca).with_context(|| format!("cannot read {}", ca.display()))).transpose()?;
        let certificates = root_cert.map(|pem| TlsCertificates { client_tls: None, root_cert: Some(pem) });
        let name = format!("{}/{}", info.addr(), info.redis_settings().db());

        let (node, cluster) = open(&info, &certificates).await.map_err(|error| {
            anyhow!(
                "cannot use the {role}, {name}: {}. Check its URL, its password, and whether it needs rediss:// and --{role}-ca",
                error.to_string().trim_end_matches('.')
            )
        })?;
        Ok(Self {
            role,
            name,
            chosen_database: has_database.then(|| info.redis_settings().db()),
            info,
            certificates,
            ca: ca.cloned(),
            node,
            cluster,
        })
    }

    pub fn database(&self) -> i64 {
        self.info.redis_settings().db()
    }

    pub async fn in_database(&self, database: i64) -> Result<Self> {
        if database == self.database() {
            return Ok(self.clone());
        }
        let info = self.info.clone().set_redis_settings(self.info.redis_settings().clone().set_db(database));
        let (node, cluster) = open(&info, &self.certificates).await?;
        Ok(Self { node, cluster, info, ..self.clone() })
    }

    pub fn is_cluster(&self) -> bool {
        self.cluster.is_some()
    }

    /// The host and port of the node that the URL names.
    pub fn address(&self) -> (String, u16) {
        match self.info.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                (host.clone(), *port)
            }
            other => (other.to_string(), 0),
        }
    }

    /// A connection to one of its nodes that is not opened again if it breaks.
    pub async fn open_node(&self, (host, port): &(String, u16)) -> RedisResult<MultiplexedConnection> {
        let mut address = self.info.addr().clone();
        if let ConnectionAddr::Tcp(own_host, own_port)
        | ConnectionAddr::TcpTls { host: own_host, port: own_port, .. } = &mut address
        {
            (*own_host, *own_port) = (host.clone(), *port);
        }
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(Some(REPLY_TIMEOUT));
        let client = client(self.info.clone().set_addr(address), &self.certificates)?;
        client.get_multiplexed_async_connection_with_config(&config).await
    }

    /// For a connection of the caller's own to one of its nodes: the address, its TLS, and the command that logs in.
    pub fn raw_access(&self, (host, port): &(String, u16)) -> Result<(String, Security, Option<Cmd>)> {
        let load = || self.ca.as_ref().map_or_else(Tls::with_system_roots, |ca| Tls::load(ca, None));
        let tls = matches!(self.info.addr(), ConnectionAddr::TcpTls { .. }).then(load).transpose()?;
        let settings = self.info.redis_settings();
        let login =
            settings.password().map(|password| cmd("AUTH").arg(settings.username()).arg(password).take());
        Ok((
            Address { host: host.clone(), port: *port }.to_string(),
            Security { tls, ..Security::default() },
            login,
        ))
    }

    /// Asks the node that the URL names, even in a cluster.
    pub async fn query_node<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        command.query_async(&mut self.node.clone()).await
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.cluster.clone() {
            Some(mut cluster) => command.query_async(&mut cluster).await,
            None => self.query_node(command).await,
        }
    }

    /// The commands must all be about one key.
    pub async fn query_all<T: FromRedisValue>(&self, commands: &Pipeline) -> RedisResult<T> {
        let replies = match self.cluster.clone() {
            Some(mut cluster) => commands.query_async(&mut cluster).await,
            None => commands.query_async(&mut self.node.clone()).await,
        };
        // The error of a pipeline or a transaction wraps those of its commands.
        let first_cause =
            |error: &RedisError| Some(error.clone().into_server_errors()?.first()?.1.clone().into());
        replies.map_err(|error| first_cause(&error).unwrap_or(error))
    }

    /// Whether it runs a command, which should only read. A user who may not read its key may still read others.
    pub async fn knows(&self, command: &Cmd) -> bool {
        self.query::<Value>(command).await.err().is_none_or(|error| is_forbidden_key(&error))
    }

    /// The source of each library, by its name. A server or a user that does not have FUNCTION LIST has none to give.
    pub async fn function_libraries(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        let list = async || Ok(self.query_node(cmd("FUNCTION").arg(("LIST", "WITHCODE"))).await?);
        let all: Vec<BTreeMap<String, Value>> = match retrying(list).await {
            Err(error) if error.downcast_ref().is_some_and(is_forbidden) => {
                crate::render::warn(&format!(
                    "the {}'s user may not list functions, so any that it has are left out",
                    self.role
                ));
                Vec::new()
            }
            Err(error) if error.to_string().contains("unknown command") => Vec::new(),
            all => all.with_context(|| format!("cannot list the {}'s functions", self.role))?,
        };
        let both = |mut it: BTreeMap<String, Value>| {
            ["library_name", "library_code"].map(|name| it.remove(name).unwrap_or(Value::Nil))
        };
        all.into_iter()
            .map(|library| Ok(redis::from_redis_value(Value::Array(both(library).into()))?))
            .collect()
    }
}
