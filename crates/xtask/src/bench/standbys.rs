//! What standbys cost to plan, and what they save in a failover.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use shardwright_client::{Batch, MapSettings, Mode, NewMap, Status};
use shardwright_placement::{Change, Config, Group, Name, plan};
use shardwright_testkit::{Cluster, eventually};
use tokio::time::sleep;

use super::latencies::{Latencies, compare};

const LEASE: Duration = Duration::from_secs(2);
const KILLS: u32 = 5;

fn zoned(number: u32) -> Result<(Name, Group)> {
    Ok((Name::new(&format!("g{number}"))?, Group::default().in_zone(Name::new(&format!("z{}", number % 3))?)))
}

pub async fn run(binary: &Path) -> Result<()> {
    planning().await?;
    failover(binary).await?;
    leases_while_planning(binary).await
}

async fn planning() -> Result<()> {
    println!("Planning a Join in 3 zones: no standbys and 2");
    let mut medians = Vec::new();
    for (shards, groups) in [(100_000, 1000), (1_000_000, 10_000)] {
        let join = |number| zoned(number).map(|(name, group)| Change::Join(name, group));
        let mut cases = Vec::new();
        for standbys in [0, 2] {
            let founders = (0..groups).map(join).chain([Ok(Change::Standbys(standbys))]);
            cases.push((
                plan(&Config::empty(shards), &founders.collect::<Result<Vec<_>>>()?)?.config,
                Latencies::default(),
            ));
        }
        for newcomer in groups..groups + 21 {
            for (config, plans) in &mut cases {
                let changes = [join(newcomer)?];
                let delta = plans.time(async { plan(config, &changes) }).await?.delta;
                ensure!(delta.copies_made().all(|(_, group)| **group == format!("g{newcomer}")));
            }
        }
        let [plain, replicated] = [0, 1].map(|case| cases[case].1.quantile(0.5));
        compare(&format!("{shards} shards, {groups} groups, median"), plain, replicated);
        medians.push(replicated);
    }
    compare("with standbys: the smaller and the larger", medians[0], medians[1]);
    Ok(())
}

async fn failover(binary: &Path) -> Result<()> {
    println!(
        "From kill -9 of a worker to its shards being served, with a prepare of 5 s and a lease of 2 s; {KILLS} kills"
    );
    let cluster = Cluster::start(binary, 3).await;
    let mut longest = Vec::new();
    for standbys in [0, 1] {
        let name = format!("m{standbys}");
        let settings = MapSettings::new().lease(LEASE).standbys(standbys);
        cluster.client.create_map(NewMap::new(&name, 12, Mode::Leased).settings(settings)).await?;
        let map = cluster.client.map(&name);
        let until = async |holds: &dyn Fn(&Status) -> bool| {
            eventually("it holds", async || map.status().await.ok().filter(holds)).await
        };
        let mut workers = ["a", "b", "c"].map(|group| {
            let mut command = cluster.command(&format!("worker --map {name} --group {group}"));
            command.args(["--prepare", "sleep 5", "--follow", "sleep 5", "--", "sleep", "600"]);
            cluster.spawn(&format!("{name}-{group}"), command)
        });
        let mut latencies = Latencies::default();
        for kill in 0..KILLS {
            until(&|it| {
                it.settled && it.healthy && it.groups.iter().filter(|group| group.held == 4).count() == 3
            })
            .await;
            sleep(LEASE / 5 / KILLS * kill).await;
            let victim = kill as usize % 3;
            workers[victim].kill();
            let is_served = |it: &Status| {
                it.unserved == 0 && it.holders.iter().flatten().all(|it| **it != *["a", "b", "c"][victim])
            };
            latencies.time(until(&is_served)).await;
            workers[victim].restart();
        }
        longest.push(latencies.quantile(1.0));
    }
    compare("longest: no standby and 1", longest[0], longest[1]);
    compare("the lease, and the longest with a standby", LEASE, longest[1]);
    Ok(())
}

async fn leases_while_planning(binary: &Path) -> Result<()> {
    println!(
        "Another map's worker, with a lease of 1 s, while 1,000,000 shards get 2 standbys on 10,000 groups"
    );
    let cluster = Cluster::start(binary, 3).await;
    cluster.run("map create small --shards 4 --mode leased --lease 1s").await;
    let worker = cluster.spawn("worker", cluster.command("worker --map small --group a -- sleep 600"));
    cluster.until_shared_by("small", 1).await;
    cluster.run("map create large --shards 1000000 --standbys 2").await;
    let (term, map) = (cluster.client.cluster().await?.term, cluster.client.map("large"));
    for groups in [0..10_000, 10_000..10_001, 10_001..10_002] {
        let joins = groups.clone().map(zoned).collect::<Result<Vec<_>>>()?;
        let started = Instant::now();
        map.apply(
            joins.into_iter().fold(Batch::new(), |batch, (name, group)| batch.join(name.as_str(), group)),
        )
        .await?;
        println!("  {} joined in {:.1?}", groups.len(), started.elapsed());
    }
    let log = worker.log();
    println!("  elections: {}", cluster.client.cluster().await?.term - term);
    println!("  lapses of the lease: {}", log.matches("lost its shards").count());
    Ok(())
}
