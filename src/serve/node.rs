//! From a node's flags to its settings, its socket and its disk.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use shardwright_host::{
    Host, Secret, System, blocking,
    net::{Address, Security, Tls},
};
use shardwright_proto::access::Tokens;
use shardwright_replica::{Level, Origin, Settings, disk::Directory};
use tokio::net::TcpListener;

use super::{
    ports::{bind, is_wildcard},
    reload::Source,
    tokens,
};
use crate::args::{Global, List, NodeArgs, Placed};

/// What differs between a controller node and a store node.
pub struct Role {
    pub purpose: String,
    /// Names the default data directory.
    pub short_name: String,
    pub default_port: u16,
    pub log_bytes: u64,
    pub cache_bytes: u64,
}

/// A node that has its port and its directory, and has not started.
pub struct Prepared {
    pub host: Host,
    pub security: Security,
    pub tokens: Tokens,
    /// The settings that come from files which may change.
    pub reloadable: Vec<Source>,
    pub settings: Settings,
    pub disk: Arc<Directory>,
    pub listener: TcpListener,
    pub bound: Address,
    /// The names that requests may use for it, if they are limited.
    pub names: Option<Vec<String>>,
}

pub async fn prepare(global: &Global, args: &NodeArgs, role: Role) -> Result<Prepared> {
    ensure!(
        !(args.learner && args.bootstrap.is_some()),
        "a node either founds a cluster with --bootstrap or joins one with --learner"
    );
    let heartbeats = Duration::from_millis(5)..=Duration::from_secs(10);
    ensure!(heartbeats.contains(&args.heartbeat), "--heartbeat must be from 5ms to 10s");
    let founders = founders(args.bootstrap.as_ref())?;
    let is_me =
        |address: &Address| [&args.advertise, &args.listen].iter().any(|mine| mine.as_ref() == Some(address));
    let id = args.id.or(founders.iter().find(|(_, address)| is_me(address)).map(|(id, _)| *id));
    let listed = founders.get(&id.unwrap_or(1));
    if !founders.is_empty() && listed.is_none() {
        bail!("--bootstrap does not list this node, whose --id is {}", id.unwrap_or(1));
    }

    let admin = global.admin_token()?;
    let tokens = tokens::load(admin.as_ref(), args.tokens_file.as_deref())?;
    let (tls, tls_source) = tls(global, args)?.unzip();
    let security =
        Security { tls, cluster_secret: args.cluster_secret()?.or(admin.clone()).map(Secret::new) };
    ensure!(
        tokens.is_empty() || security.tls.is_some() || security.cluster_secret.is_some(),
        "the tokens would protect nothing, because anyone could call as a node. Add --cluster-secret-file, or TLS"
    );

    let default = Address { host: "127.0.0.1".to_owned(), port: role.default_port };
    let listen = args.listen.as_ref().or(listed).unwrap_or(&default);
    let (listener, bound) = bind(listen, "--listen", args.insecure || !tokens.is_empty()).await?;
    let address = args.advertise.as_ref().or(listed).unwrap_or(&bound);
    let address = if is_wildcard(address) {
        Address { port: address.port, ..default.clone() }
    } else {
        address.clone()
    };
    let names = (tokens.is_empty() && !args.insecure)
        .then(|| vec!["localhost".to_owned(), bound.host.clone(), address.host.clone()]);

    let default_dir =
        || PathBuf::from("shardwright-data").join(format!("{}-{}", role.short_name, id.unwrap_or(1)));
    let directory = args.data_dir.clone().unwrap_or_else(default_dir);
    let disk = blocking(|| Directory::open(&directory, role.log_bytes, role.cache_bytes))?;
    let disk = Arc::new(disk.with_reserve(args.disk_reserve.map(|size| size.as_u64())));
    let origin = match founders.is_empty() {
        true if args.learner => Origin::Learner,
        true => Origin::Alone,
        false => Origin::Founders(founders.iter().map(|(id, address)| (*id, address.to_string())).collect()),
    };
    let Role { purpose, log_bytes, .. } = role;
    let settings = Settings {
        purpose,
        id,
        address: address.to_string(),
        origin,
        join_if_formed: args.join_if_formed,
        heartbeat: args.heartbeat,
        log_bytes,
        max_level: Level::LATEST,
    };
    let tokens = Tokens::new(tokens);
    let tokens_source = args.tokens_file.clone().map(|file| Source::tokens(tokens.clone(), admin, file));
    let reloadable = tls_source.into_iter().chain(tokens_source).collect();
    let host = System::host(security.clone());
    Ok(Prepared { host, security, tokens, reloadable, settings, disk, listener, bound, names })
}

pub fn founders(bootstrap: Option<&List<Placed>>) -> Result<BTreeMap<u64, Address>> {
    let mut founders = BTreeMap::new();
    for founder in bootstrap.iter().flat_map(|list| &list.0) {
        ensure!(
            founders.values().all(|other| *other != founder.address),
            "--bootstrap lists {} twice",
            founder.address
        );
        ensure!(
            founders.insert(founder.id, founder.address.clone()).is_none(),
            "--bootstrap lists node {} twice",
            founder.id
        );
    }
    Ok(founders)
}

fn tls(global: &Global, args: &NodeArgs) -> Result<Option<(Tls, Source)>> {
    let identity = args.tls_cert.as_deref().zip(args.tls_key.as_deref());
    if identity.is_none() && global.tls_ca.is_none() {
        return Ok(None);
    }
    let (ca, (certificate, key)) = global
        .tls_ca
        .as_ref()
        .zip(identity)
        .context("TLS takes all of --tls-ca, --tls-cert and --tls-key")?;
    let tls = Tls::load(ca, Some((certificate, key)))?;
    Ok(Some((tls.clone(), Source::tls(tls, [ca.clone(), certificate.to_owned(), key.to_owned()]))))
}
