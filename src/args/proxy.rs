//! The options of a proxy, whether it is part of a worker or stands alone.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use humantime::parse_duration;
use shardwright_host::net::Address;
use shardwright_proxy::{Key, PrivatePath, Upstream};

#[derive(Args)]
pub struct RoutingArgs {
    /// Where a request has its key: header:NAME, query:NAME, cookie:NAME, path:N or host
    #[arg(long, env = "SHARDWRIGHT_KEY", value_name = "WHERE")]
    pub key: Option<Key>,
    /// The longest that a request waits for its shard's holder
    #[arg(long, env = "SHARDWRIGHT_HOLD", default_value = "20s", value_parser = parse_duration)]
    pub hold: Duration,
    /// The proxy's PEM certificate; needs --tls-key and --tls-ca. It then uses TLS to the other groups too
    #[arg(long, env = "SHARDWRIGHT_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, env = "SHARDWRIGHT_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
}

#[derive(Args)]
pub struct UpstreamArgs {
    /// One HTTP server for all of this group's shards, in place of a child for each: http://HOST:PORT or h2c://HOST:PORT
    #[arg(long, env = "SHARDWRIGHT_UPSTREAM", value_name = "URL", requires_all = ["proxy", "key"])]
    pub upstream: Option<Upstream>,
    /// Take requests here, and send each to the upstream that holds its key's shard
    #[arg(long, env = "SHARDWRIGHT_PROXY", value_name = "HOST:PORT", requires = "upstream")]
    pub proxy: Option<Address>,
    /// POST each order to PATH/prepare, release, acquire, drop or follow on the upstream
    #[arg(long, env = "SHARDWRIGHT_HOOKS", value_name = "PATH", requires = "upstream")]
    pub hooks: Option<PrivatePath>,
    /// The upstream counts as down while it does not answer a GET of this with 2xx
    #[arg(long, env = "SHARDWRIGHT_HEALTH", value_name = "PATH", requires = "upstream", value_parser = path)]
    pub health: Option<String>,
    #[command(flatten)]
    pub routing: RoutingArgs,
}

#[derive(Args)]
#[command(mut_arg("key", |key| key.required(true)))]
pub struct ProxyArgs {
    /// Take requests here
    #[arg(long, env = "SHARDWRIGHT_PROXY", value_name = "HOST:PORT")]
    pub listen: Address,
    /// Serve /healthz, /readyz and /metrics here
    #[arg(long, env = "SHARDWRIGHT_METRICS", value_name = "HOST:PORT")]
    pub metrics: Option<Address>,
    /// How long requests may go on after SIGTERM
    #[arg(long, env = "SHARDWRIGHT_STOP_TIMEOUT", default_value = "10s", value_parser = parse_duration)]
    pub stop_timeout: Duration,
    #[command(flatten)]
    pub routing: RoutingArgs,
}

fn path(text: &str) -> Result<String, &'static str> {
    let path = format!("/{}", text.trim().trim_start_matches('/'));
    path.parse::<axum::http::uri::PathAndQuery>()
        .ok()
        .filter(|_| !text.contains("://"))
        .map(|_| path)
        .ok_or("write a path, such as /healthz")
}
