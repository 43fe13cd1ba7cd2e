//! Sends the same random commands to the store and to Valkey in cluster mode, and compares the replies.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, ensure};
use rand::{SeedableRng, rngs::SmallRng};
use shardwright_testkit::{Cluster, Connection, Process, Value, dial_tcp, eventually, free_address};

use super::generator;
use crate::systems::valkey;

pub async fn differential(binary: &Path, seed: u64, commands: u32) -> Result<()> {
    let mut cluster = Cluster::start(binary, 1).await;
    cluster.add_store("g", 1, "").await;
    cluster.join_stores(&["g"]).await;
    let (_valkey, valkey) = start_valkey(&cluster).await;

    let mut differences = BTreeMap::new();
    for protocol in [2, 3] {
        let mut servers =
            [dial_tcp()(cluster.redis_addresses().remove(0)).await?, dial_tcp()(valkey.clone()).await?];
        for server in &mut servers {
            server.run(&format!("HELLO {protocol}")).await;
        }
        compare(&mut servers, SmallRng::seed_from_u64(seed + protocol), commands / 2, &mut differences)
            .await?;
    }
    differences.values().for_each(|difference| println!("{difference}"));
    ensure!(differences.is_empty(), "{} commands differ with --seed {seed}", differences.len());
    println!("differential: {commands} passed, 0 failed");
    Ok(())
}

async fn start_valkey(cluster: &Cluster) -> (Process, String) {
    let address = free_address();
    // The store's limit on a value, and a hash that keeps its order whatever is in it.
    let flags = "--cluster-enabled yes --proto-max-bulk-len 16mb --hash-max-listpack-value 1mb";
    let process = valkey::server(cluster, "valkey", &address, flags);
    let mut connection = eventually("Valkey listens", async || dial_tcp()(address.clone()).await.ok()).await;
    connection.run("CLUSTER ADDSLOTSRANGE 0 16383").await;
    eventually("Valkey serves", async || (connection.run("EXISTS k").await == ":0").then_some(())).await;
    (process, address)
}

/// Records the first difference for each command, and starts afresh after each.
async fn compare(
    servers: &mut [Connection; 2],
    mut rng: SmallRng,
    count: u32,
    differences: &mut BTreeMap<String, String>,
) -> Result<()> {
    let mut queued = None::<Vec<String>>;
    let mut is_in_step = false;
    for _ in 0..count {
        if !is_in_step {
            for server in servers.iter_mut() {
                for reset in [&["DISCARD"][..], &["UNWATCH"], &["FLUSHALL"], &["CLIENT", "SETNAME", ""]] {
                    server.call(reset).await?;
                }
            }
            queued = None;
        }
        let args = generator::command(&mut rng);
        let name = String::from_utf8_lossy(&args[0]).to_lowercase();
        // The store documents that these cannot be part of a transaction.
        if queued.is_some()
            && ["keys", "scan", "dbsize", "flushall", "auth", "client", "cluster"].contains(&name.as_str())
        {
            continue;
        }
        let ours = servers[0].call(&args).await?;
        let theirs = servers[1].call(&args).await?;
        is_in_step = match (name.as_str(), &queued) {
            ("exec", Some(names))
                if !theirs.items().is_empty() && ours.items().len() == theirs.items().len() =>
            {
                names
                    .iter()
                    .zip(ours.items().iter().zip(theirs.items()))
                    .all(|(name, (ours, theirs))| agree(name, ours, theirs))
            }
            _ => agree(&name, &ours, &theirs),
        };
        if !is_in_step {
            let shown: Vec<_> =
                args.iter().map(|arg| Value::Blob(b' ', arg[..arg.len().min(30)].to_vec())).collect();
            differences
                .entry(name.clone())
                .or_insert(format!("{shown:?} {queued:?}\n  ours   {ours:?}\n  Valkey {theirs:?}"));
        }
        match name.as_str() {
            _ if theirs == "+QUEUED" => queued.get_or_insert_default().push(name),
            "multi" if theirs == "+OK" => queued = Some(Vec::new()),
            "exec" => queued = None,
            "discard" if theirs == "+OK" => queued = None,
            _ => {}
        }
    }
    Ok(())
}

/// Equal, but for the order of keys and for the time that passed between the two calls.
fn agree(command: &str, ours: &Value, theirs: &Value) -> bool {
    let sorted = |keys: &Value| {
        let mut keys = keys.items().to_vec();
        keys.sort();
        keys
    };
    match (command, ours, theirs) {
        ("keys", Value::Items(..), Value::Items(..)) => sorted(ours) == sorted(theirs),
        ("scan", Value::Items(_, ours), Value::Items(_, theirs)) => {
            ours[0] == theirs[0] && sorted(&ours[1]) == sorted(&theirs[1])
        }
        (
            "ttl" | "pttl" | "expiretime" | "pexpiretime",
            Value::Line(b':', ours),
            Value::Line(b':', theirs),
        ) => {
            let slack = if command.starts_with('p') { 5000 } else { 5 };
            ours == theirs
                || ours
                    .parse::<u64>()
                    .ok()
                    .zip(theirs.parse().ok())
                    .is_some_and(|(a, b)| a.abs_diff(b) <= slack)
        }
        _ => ours == theirs,
    }
}
