//! What must grow slowly or not at all: the cost of a Move, a new name and a Join with the map, and a node's memory and
//! start-up with its history.

use std::{hint::black_box, path::Path, time::Duration};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use shardwright_client::{Batch, Map, Mode, NewMap};
use shardwright_placement::{Change, Config, Group, Name, Rule, plan};
use shardwright_testkit::Cluster;

use super::latencies::{Latencies, compare, compare_memory};
use crate::systems::ours;

const MOVES: u32 = 3000;
const WRITERS: u32 = 100;
/// A start replays the log since it was last compacted, so the restarts are spread over a few of those cycles.
const RESTARTS: usize = 15;
const VERSIONS_BETWEEN_RESTARTS: u32 = 4000;

async fn flip(map: &Map, shard: u32, turn: u32) -> Result<()> {
    ensure!(map.move_shard(shard, ["b", "a"][turn as usize % 2]).await?.changed, "a Move changed nothing");
    Ok(())
}

pub async fn move_cost(binary: &Path) -> Result<()> {
    println!("Move, one client, three nodes: 10 shards and 1,048,576");
    let cluster = Cluster::start(binary, 3).await;
    let mut cases = Vec::new();
    for shards in [10, 1 << 20] {
        cases.push((ours::table(&cluster, shards).await?, shards, Latencies::default()));
    }
    for turn in 0..MOVES {
        for (map, shards, latencies) in &mut cases {
            latencies.time(flip(map, turn / 2 * 7919 % *shards, turn)).await?;
        }
    }
    compare("median", cases[0].2.quantile(0.5), cases[1].2.quantile(0.5));
    compare("p99", cases[0].2.quantile(0.99), cases[1].2.quantile(0.99));
    Ok(())
}

pub async fn name_cost(binary: &Path) -> Result<()> {
    println!("Adding one name, one client, three nodes: to 10 shards and to 500,000");
    let cluster = Cluster::start(binary, 3).await;
    let mut cases = Vec::new();
    for shards in [10, 500_000] {
        let map = cluster.client.map(format!("m{shards}"));
        cluster.client.create_map(NewMap::named(map.name(), Mode::Table)).await?;
        map.join(["a", "b", "c"].map(|group| (group, Group::default()))).await?;
        for part in (0..shards).map(|number| format!("tenant-{number}")).collect::<Vec<_>>().chunks(50_000) {
            map.apply(Batch::new().add_shards(part, None)).await?;
        }
        cases.push((map, Latencies::default()));
    }
    for turn in 0..MOVES / 2 {
        for (map, latencies) in &mut cases {
            let name = format!("tenant-{}-new", turn * 7919);
            ensure!(latencies.time(map.apply(Batch::new().add_shards([&name], None))).await?.changed);
            map.apply(Batch::new().remove_shards([name])).await?;
        }
    }
    compare("median", cases[0].1.quantile(0.5), cases[1].1.quantile(0.5));
    compare("p99", cases[0].1.quantile(0.99), cases[1].1.quantile(0.99));
    Ok(())
}

pub async fn history(binary: &Path) -> Result<()> {
    println!("History, one node: 100,000 versions and 1,000,000");
    let mut cluster = Cluster::start(binary, 1).await;
    let map = ours::table(&cluster, WRITERS).await?;
    let mut results = Vec::<(u64, u64, Duration)>::new();
    let write = async |versions: u32| {
        let writer = async |shard| {
            // An even number, so that the shard ends where it began.
            for turn in 0..(versions / WRITERS).next_multiple_of(2) {
                flip(&map, shard, turn).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..WRITERS).map(writer)).await
    };
    for versions in [100_000, 1_000_000] {
        write(versions - map.info().await?.version as u32).await?;
        let working = cluster.controllers[0].memory("VmRSS");
        let mut restarts = Latencies::default();
        for _ in 0..RESTARTS {
            write(VERSIONS_BETWEEN_RESTARTS).await?;
            cluster.controllers[0].restart();
            // Polled here, because the client's own backoff would blur the time.
            let listening = async {
                while tokio::net::TcpStream::connect(&cluster.addresses[0]).await.is_err() {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                map.query().await
            };
            restarts.time(listening).await?;
        }
        results.push((working, cluster.controllers[0].memory("VmRSS"), restarts.quantile(0.5)));
    }
    compare_memory("memory while writing", results[0].0, results[1].0);
    compare_memory("memory after a restart", results[0].1, results[1].1);
    compare("kill -9 to the first query, median", results[0].2, results[1].2);
    Ok(())
}

/// Each rule keeps a hundredth of the shards on a tenth of the groups.
pub async fn rules() -> Result<()> {
    const SHARDS: u32 = 1_000_000;
    println!("Planning a Join of 1,000 groups and {SHARDS} shards, with no rule and with 100");
    let pool = |number: u32| anyhow::Ok((Name::new("pool")?, Name::new(&format!("p{}", number % 10))?));
    let join = |number: u32| {
        let (label, value) = pool(number)?;
        Ok(Change::Join(Name::new(&format!("g{number}"))?, Group::default().with_label(label, value)))
    };
    let rule = |number: u32| {
        let ((label, value), first) = (pool(number)?, number * (SHARDS / 100));
        let rule = Rule::on([format!("{first}-{}", first + SHARDS / 100 - 1)]).require(label, value);
        Ok(Change::Rule(Name::new(&format!("r{number}"))?, Some(rule)))
    };
    let plain = plan(&Config::empty(SHARDS), &(0..1000).map(join).collect::<Result<Vec<_>>>()?)?.config;
    let ruled = plan(&plain, &(0..100).map(rule).collect::<Result<Vec<_>>>()?)?.config;
    let (newcomer, mut times) = ([join(1000)?], [Latencies::default(), Latencies::default()]);
    for _ in 0..20 {
        for (config, times) in [&plain, &ruled].into_iter().zip(&mut times) {
            ensure!(!times.time(async { plan(config, &newcomer) }).await?.delta.moves.is_empty());
        }
    }
    compare("median", times[0].quantile(0.5), times[1].quantile(0.5));
    Ok(())
}

pub async fn planner() -> Result<()> {
    const GROUPS: usize = 10_000;
    println!("One pass that copies and counts the assignment, and planning a Join; {GROUPS} groups");
    let join = |number: usize| Ok(Change::Join(Name::new(&format!("g{number}"))?, Group::default()));
    let founders = (0..GROUPS).map(join).collect::<Result<Vec<_>>>()?;
    let newcomer = [join(GROUPS)?];
    for shards in [250_000, 500_000, 1_000_000] {
        let config = plan(&Config::empty(shards), &founders)?.config;
        let owners = config.packed_owners();
        let mut passes = Latencies::default();
        let mut plans = Latencies::default();
        let pass = || {
            let copy = black_box(&owners).clone();
            let mut counts = vec![0u32; GROUPS + 1];
            copy.iter().for_each(|&owner| counts[owner as usize] += 1);
            (copy, counts)
        };
        for _ in 0..50 {
            black_box(passes.time(async { pass() }).await);
            ensure!(
                plans.time(async { plan(&config, &newcomer) }).await?.delta.moves.len()
                    == shards as usize / (GROUPS + 1)
            );
        }
        compare(&format!("{shards} shards, median"), passes.quantile(0.5), plans.quantile(0.5));
    }
    Ok(())
}
