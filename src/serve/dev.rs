//! `dev`: a controller, three store groups and a standalone store, of three nodes each, in one process on loopback.

use std::{net::TcpListener, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use bytesize::ByteSize;
use futures::future::join_all;
use itertools::Itertools;
use shardwright_client::{Client, Group, Health, Name};
use shardwright_host::net::Address;
use tokio::time::{sleep, timeout};

use super::{
    ports::PortRefused,
    roles::{Running, run, start_controller, start_store},
};
use crate::{
    args::{ControllerArgs, DevArgs, Global, List, NodeArgs, Placed, StoreArgs},
    process, render,
};

const NODES: u16 = 3;
const JOINED: [&str; 2] = ["g1", "g2"];
const SPARE: &str = "g3";
const STORE_MAP: &str = "kv";
/// The name of the standalone store's map, and of its group.
const STANDALONE: &str = "redis";
/// Only warnings, and none about `--max-connections`, which `dev` does not have.
const LOG_FILTER: &str = "off,shardwright=warn,shardwright::serve::ports=off";
const POLL: Duration = Duration::from_millis(50);
const READY_TIMEOUT: Duration = Duration::from_secs(60);

fn loopback(port: u16) -> Address {
    Address { host: "127.0.0.1".to_owned(), port }
}

/// The ports of a cluster's nodes.
type Ports = Vec<u16>;

fn consecutive(first: u16) -> Ports {
    (first..first + NODES).collect()
}

/// The first ports from `first` on that nothing listens on.
fn next_free(first: u16, except: &[u16]) -> Ports {
    let is_free = |port: &u16| !except.contains(port) && TcpListener::bind(("127.0.0.1", *port)).is_ok();
    (first..=u16::MAX).filter(is_free).take(NODES.into()).collect()
}

/// What the nodes share.
struct Setup<'a> {
    directory: &'a Path,
    /// Random, and made only if there is a token, as is the password.
    cluster_secret: Option<String>,
    password: Option<String>,
}

fn founders(name: &str, ports: Ports, setup: &Setup) -> Vec<NodeArgs> {
    let all: Vec<_> = (1..).zip(ports).map(|(id, port)| Placed { id, address: loopback(port) }).collect();
    let founder = |node: &Placed| {
        let mut args =
            NodeArgs::founder(node.id, all.clone(), setup.directory.join(format!("{name}-{}", node.id)));
        args.cluster_secret.clone_from(&setup.cluster_secret);
        args
    };
    all.iter().map(founder).collect()
}

pub async fn dev(global: &Global, args: DevArgs) -> Result<()> {
    let mut signals = process::begin(global.json, LOG_FILTER)?;
    let scratch =
        args.data_dir.is_none().then(|| tempfile::TempDir::with_prefix("shardwright-dev-")).transpose()?;
    let directory =
        args.data_dir.as_deref().or(scratch.as_ref().map(|it| it.path())).unwrap_or(Path::new("."));
    let mut global = global.clone();
    global.endpoints = List((0..NODES).map(|n| loopback(args.port + n).into()).collect());
    global.map = Some(Name::new(STORE_MAP)?);

    let is_guarded = global.token().is_some() && global.in_secrets_dir("").is_none();
    let secret = || is_guarded.then(|| format!("{:032x}", rand::random::<u128>()));
    let setup = Setup { directory, cluster_secret: secret(), password: secret() };
    let (nodes, standalone_port) = start(&global, &args, &setup).await.map_err(|error| {
        let advice = "Move dev's 12 ports with --port, or its 9 for Redis with --redis-port";
        match error.downcast::<PortRefused>() {
            Ok(PortRefused { cause, .. }) => anyhow!("{cause}. {advice}"),
            Err(error) => error,
        }
    })?;
    let client = global.client()?;
    let ready = async {
        join_all(nodes.chunks(NODES.into()).map(raise_level)).await;
        join_store(&client).await?;
        wait_for_standalone(&client).await
    };
    tokio::select! {
        ready = timeout(READY_TIMEOUT, ready) => ready.context("the store did not come up")??,
        () = signals.next() => return Ok(()),
    }
    render::print(&welcome(&args, standalone_port, &setup));
    run(nodes, &mut signals).await
}

/// Also gives the standalone store's first port for Redis.
async fn start(global: &Global, args: &DevArgs, setup: &Setup<'_>) -> Result<(Vec<Running>, u16)> {
    let mut nodes = Vec::new();
    for node in founders("controller", consecutive(args.port), setup) {
        nodes.push(start_controller(global, &ControllerArgs { public_origin: None, node }).await?);
    }
    for (place, group) in (0..).zip(JOINED.into_iter().chain([SPARE])) {
        let founders = founders(group, consecutive(args.port + (place + 1) * NODES), setup);
        nodes.extend(
            start_group(global, setup, group, founders, consecutive(args.redis_port + place * NODES)).await?,
        );
    }
    let ports = next_free(args.port + 4 * NODES, &[]);
    let redis_ports = next_free(args.redis_port + 3 * NODES, &ports);
    let first = *redis_ports.first().context("no port is free for the standalone store")?;
    let mut global = global.clone();
    global.map = Some(Name::new(STANDALONE)?);
    nodes.extend(
        start_group(&global, setup, STANDALONE, founders(STANDALONE, ports, setup), redis_ports).await?,
    );
    Ok((nodes, first))
}

async fn start_group(
    global: &Global,
    setup: &Setup<'_>,
    group: &str,
    founders: Vec<NodeArgs>,
    redis_ports: Ports,
) -> Result<Vec<Running>> {
    let mut nodes = Vec::new();
    for (node, redis_port) in founders.into_iter().zip(redis_ports) {
        let store = StoreArgs {
            group: Some(Name::new(group)?),
            standalone: group == STANDALONE,
            redis: loopback(redis_port),
            advertise_redis: None,
            cache: Some(ByteSize::mib(16)),
            migration_rate: None,
            accept_rollback: false,
            password: setup.password.clone(),
            password_file: None,
            acl_file: None,
            node,
        };
        nodes.push(start_store(global, &store).await?);
    }
    Ok(nodes)
}

/// A `--data-dir` may be from an older release. All of a cluster's nodes are in this process, so it is safe to raise.
async fn raise_level(cluster: &[Running]) {
    loop {
        for node in cluster.iter().map(Running::node) {
            if node.status().is_leader() && node.finish_upgrade().await.is_ok() {
                return;
            }
        }
        sleep(POLL).await;
    }
}

/// Waits for the groups to register, and joins them the first time.
async fn join_store(client: &Client) -> Result<()> {
    let map = client.map(STORE_MAP);
    let registered = |status: &shardwright_client::Status| {
        status.groups.iter().filter(|group| group.health == Health::Up && !group.report.is_null()).count()
            > JOINED.len()
    };
    while !map.status().await.is_ok_and(|status| registered(&status)) {
        sleep(POLL).await;
    }
    if map.info().await?.version == 0 {
        map.join(JOINED.map(|group| (group, Group::default()))).await?;
        map.settled().await?;
    }
    Ok(())
}

/// It creates its map and joins it by itself.
async fn wait_for_standalone(client: &Client) -> Result<()> {
    let map = client.map(STANDALONE);
    while !map.info().await.is_ok_and(|info| info.version > 0) {
        sleep(POLL).await;
    }
    Ok(map.settled().await.map(drop)?)
}

fn welcome(args: &DevArgs, standalone_port: u16, setup: &Setup) -> String {
    let password = setup
        .password
        .as_ref()
        .map(|it| format!("\n  password    {it} (for both stores)"))
        .unwrap_or_default();
    let DevArgs { port, redis_port, .. } = *args;
    let controllers = (0..NODES).map(|n| loopback(port + n).to_string()).join(", ");
    let kept = if args.data_dir.is_some() { "" } else { " (removed on exit; --data-dir keeps it)" };
    let cli = if port == 7400 {
        "shardwright".to_owned()
    } else {
        format!("shardwright --endpoints {}", loopback(port))
    };
    format!(
        "Shardwright is ready. Ctrl-C stops it.

  controller  {controllers} (gRPC and HTTP)
  dashboard   http://127.0.0.1:{port}/
  store       127.0.0.1:{redis_port} to {last_redis} (Redis Cluster): groups g1 and g2, and the spare {SPARE}
  standalone  redis://127.0.0.1:{standalone_port} (plain Redis, in the map {STANDALONE}){password}
  data        {directory}{kept}

Try, in another terminal:

  {cli} join 100=s1:80 200=s2:80
  {cli} query
  curl http://127.0.0.1:{port}/v1/maps/default/config

  valkey-cli -c -p {redis_port} set greeting hello
  {cli} join {SPARE} --map {STORE_MAP} --wait
  {cli} status --map {STORE_MAP}",
        last_redis = redis_port + 3 * NODES - 1,
        directory = setup.directory.display(),
    )
}
