//! A Valkey primary with two replicas, all syncing every write.

use shardwright_testkit::{Cluster, Process, dial_tcp, eventually, free_address};

use super::{
    Distance,
    resp::{Primaries, Wait},
};

pub struct Valkey {
    pub nodes: Vec<Process>,
    pub primary: Primaries,
}

/// One server with nothing saved by default, in the directory `name`.
pub fn server(cluster: &Cluster, name: &str, address: &str, flags: &str) -> Process {
    server_at(Distance::Loopback, cluster, name, address, flags)
}

fn server_at(distance: Distance, cluster: &Cluster, name: &str, address: &str, flags: &str) -> Process {
    let (host, port) = address.split_once(':').unwrap_or_default();
    std::fs::create_dir(cluster.path(name)).expect("the cluster's directory can be written");
    let mut command = distance.command(cluster, "valkey-server");
    command.args(["--bind", host, "--port", port, "--save", "", "--protected-mode", "no"]);
    command.args(flags.split_whitespace()).current_dir(cluster.path(name));
    cluster.spawn(name, command)
}

impl Valkey {
    pub async fn start(cluster: &Cluster, distance: Distance) -> Self {
        let addresses = [(); 3].map(|()| free_address());
        let node = |(place, address): (usize, &String)| {
            let role = if place == 0 {
                String::new()
            } else {
                format!("--replicaof {}", distance.route_to(&addresses[0]).replace(':', " "))
            };
            let flags = format!("--appendonly yes --appendfsync always --repl-diskless-sync-delay 0 {role}");
            server_at(distance, cluster, &format!("valkey{place}"), address, &flags)
        };
        let nodes = addresses.iter().enumerate().map(node).collect();
        eventually("both replicas of Valkey follow", async || {
            let mut connection = dial_tcp()(addresses[0].clone()).await.ok()?;
            connection.run("SET ready 1").await;
            (connection.run("WAITAOF 1 2 500").await == "*[:1, :2]").then_some(())
        })
        .await;
        Self {
            nodes,
            primary: Primaries {
                addresses: addresses[..1].into(),
                places: [0].into(),
                wait: Wait::AppendOnlyFile,
            },
        }
    }
}
