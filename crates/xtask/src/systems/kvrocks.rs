//! A Kvrocks primary with two replicas, all syncing every write.

use std::time::Duration;

use shardwright_host::Task;
use shardwright_testkit::{Cluster, Process, dial_tcp, eventually, free_address};

use super::{
    Distance,
    resp::{Primaries, Wait},
};

pub struct Kvrocks {
    pub nodes: Vec<Process>,
    pub primary: Primaries,
    _nudging: Task<Option<()>>,
}

/// A `WAIT` may miss its acknowledgement, and then ends only with the next write. With a time limit, replies got out of step.
async fn nudge(address: String) -> Option<()> {
    let mut connection = dial_tcp()(address).await.ok()?;
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        connection.call(&["SET", "ready", "1"]).await.ok()?;
    }
}

impl Kvrocks {
    pub async fn start(cluster: &Cluster, distance: Distance) -> Self {
        let addresses = [(); 3].map(|()| free_address());
        let node = |(place, address): (usize, &String)| {
            let name = format!("kvrocks{place}");
            let (host, port) = address.split_once(':').unwrap_or_default();
            let mut command = distance.command(cluster, "kvrocks");
            command.args(["--bind", host, "--port", port, "--dir", &name]);
            command.args(["--rocksdb.write_options.sync", "yes", "--replication-group-sync", "yes"]);
            if place > 0 {
                command.args(["--slaveof", &distance.route_to(&addresses[0]).replace(':', " ")]);
            }
            cluster.spawn(&name, command)
        };
        let nodes = addresses.iter().enumerate().map(node).collect();
        eventually("both replicas of Kvrocks follow", async || {
            let mut connection = dial_tcp()(addresses[0].clone()).await.ok()?;
            connection.run("SET ready 1").await;
            (connection.run("WAIT 2 500").await == ":2").then_some(())
        })
        .await;
        Self {
            nodes,
            _nudging: Task::new(tokio::spawn(nudge(addresses[0].clone()))),
            primary: Primaries { addresses: addresses[..1].into(), places: [0].into(), wait: Wait::Replica },
        }
    }
}
