//! From a node's flags to its settings, its socket and its disk.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use shardwright_archive::Bucket;
use shardwright_host::{
    Host, System, blocking,
    net::{Address, Security},
};
use shardwright_replica::{Level, Origin, Settings, disk::Directory};
use tokio::net::TcpListener;

use super::{
    credentials::Credentials,
    ports::{bind, is_wildcard},
    reload::{Certificates, Files},
};
use crate::args::{Global, List, NodeArgs, Placed, secrets};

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
    pub files: Files,
    pub settings: Settings,
    pub disk: Arc<Directory>,
    pub listener: TcpListener,
    pub bound: Address,
    /// The names that requests may use for it, if they are limited.
    pub names: Option<Vec<String>>,
    /// And how far back it is to reach.
    pub archive: Option<(Bucket, Duration)>,
}

pub async fn prepare(
    global: &Global,
    args: &NodeArgs,
    role: Role,
    credentials: Credentials,
) -> Result<Prepared> {
    ensure!(
        !(args.learner && args.bootstrap.is_some()),
        "a node either founds a cluster with --bootstrap or joins one with --learner"
    );
    let heartbeats = Duration::from_millis(5)..=Duration::from_secs(10);
    ensure!(heartbeats.contains(&args.heartbeat), "--heartbeat must be from 5ms to 10s");
    let bucket = args.archiving.archive.as_deref().map(Bucket::open).transpose()?;
    let reserve_bytes = args.disk_reserve.map_or(0, |size| size.as_u64());
    let archive = bucket.map(|bucket| (bucket.with_reserve(reserve_bytes), args.archiving.archive_keep));
    let founders = founders(args.bootstrap.as_ref())?;
    let is_me =
        |address: &Address| [&args.advertise, &args.listen].iter().any(|mine| mine.as_ref() == Some(address));
    let id = args.id.or(founders.iter().find(|(_, address)| is_me(address)).map(|(id, _)| *id));
    let listed = founders.get(&id.unwrap_or(1));
    if !founders.is_empty() && listed.is_none() {
        bail!("--bootstrap does not list this node, whose --id is {}", id.unwrap_or(1));
    }

    let certificates = certificates(global, args)?;
    let tls = certificates.as_ref().map(|it| it.tls.clone());
    let security = Security { tls, cluster_secrets: credentials.cluster_secrets.clone() };
    let needs_token = credentials.tokens.get().is_some();

    let default = Address { host: "127.0.0.1".to_owned(), port: role.default_port };
    let listen = args.listen.as_ref().or(listed).unwrap_or(&default);
    let (listener, bound) = bind(listen, "--listen", args.insecure || needs_token).await?;
    let address = args.advertise.as_ref().or(listed).unwrap_or(&bound);
    let address = if is_wildcard(address) {
        Address { port: address.port, ..default.clone() }
    } else {
        address.clone()
    };
    let names = (!needs_token && !args.insecure)
        .then(|| vec!["localhost".to_owned(), bound.host.clone(), address.host.clone()]);

    let default_dir =
        || PathBuf::from("shardwright-data").join(format!("{}-{}", role.short_name, id.unwrap_or(1)));
    let directory = args.data_dir.clone().unwrap_or_else(default_dir);
    let disk = blocking(|| Directory::open_for_node(&directory, role.log_bytes, role.cache_bytes))?;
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
        scrub_every: Some(args.scrub_every).filter(|every| !every.is_zero()),
        max_level: Level::LATEST,
    };
    let files = Files { certificates, credentials, users: None };
    let host = System::host(security.clone());
    Ok(Prepared { host, security, files, settings, disk, listener, bound, names, archive })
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

fn certificates(global: &Global, args: &NodeArgs) -> Result<Option<Certificates>> {
    let certificate = args.tls_cert.clone().or_else(|| global.in_secrets_dir(secrets::CERTIFICATE));
    let key = args.tls_key.clone().or_else(|| global.in_secrets_dir(secrets::KEY));
    match [global.tls_ca(), certificate, key] {
        [None, None, None] => Ok(None),
        [Some(ca), Some(certificate), Some(key)] => Certificates::load([ca, certificate, key]).map(Some),
        _ => bail!("TLS takes all of --tls-ca, --tls-cert and --tls-key, or --secrets-dir"),
    }
}
