//! One end of a copy.

use std::{collections::BTreeSet, fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use redis::{
    Client, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, IntoConnectionInfo, Pipeline, RedisResult,
    TlsCertificates, Value,
    aio::{ConnectionManager, ConnectionManagerConfig},
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    cmd,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Server {
    /// Its address and database, with no password.
    pub name: String,
    /// The number in its URL.
    pub chosen_database: Option<i64>,
    info: ConnectionInfo,
    certificates: Option<TlsCertificates>,
    /// To the node that the URL names.
    node: ConnectionManager,
    cluster: Option<ClusterConnection>,
}

async fn open(
    info: ConnectionInfo,
    certificates: &Option<TlsCertificates>,
) -> RedisResult<ConnectionManager> {
    let client = match certificates {
        Some(certificates) => Client::build_with_tls(info, certificates.clone())?,
        None => Client::open(info)?,
    };
    let config = ConnectionManagerConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(Some(REPLY_TIMEOUT));
    ConnectionManager::new_with_config(client, config.set_number_of_retries(1)).await
}

impl Server {
    /// `ca` is a PEM file of the certificates to trust, in place of the system's.
    pub async fn connect(role: &str, url: &str, ca: Option<&PathBuf>) -> Result<Self> {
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

        let connecting = async {
            let mut node = open(info.clone(), &certificates).await?;
            let facts: String = cmd("INFO").arg("cluster").query_async(&mut node).await?;
            if !facts.contains("cluster_enabled:1") {
                return RedisResult::Ok((node, None));
            }
            let builder = ClusterClient::builder([info.clone()])
                .connection_timeout(CONNECT_TIMEOUT)
                .response_timeout(REPLY_TIMEOUT);
            let builder = certificates
                .clone()
                .into_iter()
                .fold(builder, |builder, certificates| builder.certs(certificates));
            Ok((node, Some(builder.build()?.get_async_connection().await?)))
        };
        let (node, cluster) = connecting.await.map_err(|error| {
            anyhow!(
                "cannot use the {role}, {name}: {}. Check its URL, its password, and whether it needs rediss:// and --{role}-ca",
                error.to_string().trim_end_matches('.')
            )
        })?;
        Ok(Self {
            name,
            chosen_database: has_database.then(|| info.redis_settings().db()),
            info,
            certificates,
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
        ensure!(self.cluster.is_none(), "a cluster has only database 0");
        let info = self.info.clone().set_redis_settings(self.info.redis_settings().clone().set_db(database));
        Ok(Self { node: open(info.clone(), &self.certificates).await?, info, ..self.clone() })
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.cluster.clone() {
            Some(mut cluster) => command.query_async(&mut cluster).await,
            None => command.query_async(&mut self.node.clone()).await,
        }
    }

    /// The commands must all be about one key.
    pub async fn query_all<T: FromRedisValue>(&self, commands: &Pipeline) -> RedisResult<T> {
        match self.cluster.clone() {
            Some(mut cluster) => commands.query_async(&mut cluster).await,
            None => commands.query_async(&mut self.node.clone()).await,
        }
    }

    /// Whether it runs a command, which should only read.
    pub async fn knows(&self, command: &Cmd) -> bool {
        self.query::<Value>(command).await.is_ok()
    }

    pub async fn has_functions(&self) -> bool {
        cmd("FUNCTION")
            .arg("LIST")
            .query_async::<Vec<Value>>(&mut self.node.clone())
            .await
            .is_ok_and(|libraries| !libraries.is_empty())
    }

    /// The databases that have keys, and how many.
    pub async fn databases(&self) -> Result<Vec<(i64, u64)>> {
        let facts: String = cmd("INFO").arg("keyspace").query_async(&mut self.node.clone()).await?;
        let database = |line: &str| {
            let (number, counts) = line.strip_prefix("db")?.split_once(":keys=")?;
            Some((number.parse().ok()?, counts.split(',').next()?.trim().parse().ok()?))
        };
        Ok(facts.lines().filter_map(database).collect())
    }

    /// Each range of slots with its primary's host and port. It is empty unless this is a cluster.
    pub async fn slots(&self) -> Result<BTreeSet<(i64, i64, String, u16)>> {
        if self.cluster.is_none() {
            return Ok(BTreeSet::new());
        }
        let ranges: Vec<Vec<Value>> = cmd("CLUSTER").arg("SLOTS").query_async(&mut self.node.clone()).await?;
        let range = |range: Vec<Value>| {
            let (first, last, primary): (_, _, Vec<Value>) =
                redis::from_redis_value(Value::Array(range.into_iter().take(3).collect()))?;
            let (host, port) = redis::from_redis_value(Value::Array(primary.into_iter().take(2).collect()))?;
            anyhow::Ok((first, last, host, port))
        };
        let slots = ranges.into_iter().map(range).collect::<Result<BTreeSet<_>>>()?;
        let served: i64 = slots.iter().map(|(first, last, ..)| last - first + 1).sum();
        ensure!(
            served == i64::from(shardwright_placement::keys::SLOTS),
            "the cluster at {} serves only {served} of its slots; wait until it is whole",
            self.name
        );
        Ok(slots)
    }

    /// A connection to each node that has keys of its own.
    pub async fn primaries(&self) -> Result<Vec<ConnectionManager>> {
        let mut primaries = Vec::new();
        for (named, port) in
            self.slots().await?.into_iter().map(|(_, _, host, port)| (host, port)).collect::<BTreeSet<_>>()
        {
            let mut address = self.info.addr().clone();
            if let ConnectionAddr::Tcp(host, own_port) | ConnectionAddr::TcpTls { host, port: own_port, .. } =
                &mut address
            {
                // An empty host means the one that was asked.
                *host = if named.is_empty() { host.clone() } else { named };
                *own_port = port;
            }
            primaries.push(open(self.info.clone().set_addr(address), &self.certificates).await?);
        }
        primaries.extend(self.cluster.is_none().then(|| self.node.clone()));
        Ok(primaries)
    }

    pub async fn key_count(&self) -> Result<u64> {
        let mut total = 0;
        for mut primary in self.primaries().await? {
            total += cmd("DBSIZE").query_async::<u64>(&mut primary).await?;
        }
        Ok(total)
    }
}
