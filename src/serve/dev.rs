//! `dev`: a three-node controller and three store groups of three nodes, in one process on loopback.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use bytesize::ByteSize;
use futures::future::join_all;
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
const POLL: Duration = Duration::from_millis(50);
const READY_TIMEOUT: Duration = Duration::from_secs(60);

fn loopback(port: u16) -> Address {
    Address { host: "127.0.0.1".to_owned(), port }
}

/// The founders of the cluster whose ports start at `first_port`.
fn founders(name: &str, first_port: u16, directory: &Path) -> Vec<NodeArgs> {
    let all: Vec<_> =
        (0..NODES).map(|n| Placed { id: u64::from(n) + 1, address: loopback(first_port + n) }).collect();
    all.iter()
        .map(|node| NodeArgs::founder(node.id, all.clone(), directory.join(format!("{name}-{}", node.id))))
        .collect()
}

pub async fn dev(global: &Global, args: DevArgs) -> Result<()> {
    let mut signals = process::begin(global.json, "warn")?;
    let scratch =
        args.data_dir.is_none().then(|| tempfile::TempDir::with_prefix("shardwright-dev-")).transpose()?;
    let directory =
        args.data_dir.as_deref().or(scratch.as_ref().map(|it| it.path())).unwrap_or(Path::new("."));
    let mut global = global.clone();
    global.endpoints = List((0..NODES).map(|n| loopback(args.port + n)).collect());
    global.map = Some(Name::new(STORE_MAP)?);

    let nodes = start(&global, &args, directory).await.map_err(|error| {
        let advice = "Move dev's 12 ports with --port, or its 9 for Redis with --redis-port";
        match error.downcast::<PortRefused>() {
            Ok(PortRefused { cause, .. }) => anyhow!("{cause}. {advice}"),
            Err(error) => error,
        }
    })?;
    let client = global.client()?;
    let ready = async {
        join_all(nodes.chunks(NODES.into()).map(raise_level)).await;
        join_store(&client).await
    };
    tokio::select! {
        ready = timeout(READY_TIMEOUT, ready) => ready.context("the store did not come up")??,
        () = signals.next() => return Ok(()),
    }
    render::print(&welcome(&args, directory));
    run(nodes, &mut signals).await
}

async fn start(global: &Global, args: &DevArgs, directory: &Path) -> Result<Vec<Running>> {
    let mut nodes = Vec::new();
    for node in founders("controller", args.port, directory) {
        nodes.push(start_controller(global, &ControllerArgs { public_origin: None, node }).await?);
    }
    let mut redis_port = args.redis_port;
    for (place, group) in (1..).zip(JOINED.into_iter().chain([SPARE])) {
        for node in founders(group, args.port + place * NODES, directory) {
            let store = StoreArgs {
                group: Name::new(group)?,
                redis: loopback(redis_port),
                advertise_redis: None,
                cache: ByteSize::mib(16),
                migration_rate: None,
                accept_rollback: false,
                password: None,
                password_file: None,
                node,
            };
            nodes.push(start_store(global, &store).await?);
            redis_port += 1;
        }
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

fn welcome(args: &DevArgs, directory: &Path) -> String {
    let DevArgs { port, redis_port, .. } = *args;
    let controllers = (0..NODES).map(|n| loopback(port + n).to_string()).collect::<Vec<_>>().join(", ");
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
  data        {directory}{kept}

Try, in another terminal:

  {cli} join 100=s1:80 200=s2:80
  {cli} query
  curl http://127.0.0.1:{port}/v1/maps/default/config

  valkey-cli -c -p {redis_port} set greeting hello
  {cli} join {SPARE} --map {STORE_MAP} --wait
  {cli} status --map {STORE_MAP}",
        last_redis = redis_port + 3 * NODES - 1,
        directory = directory.display(),
    )
}
