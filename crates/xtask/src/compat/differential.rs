//! Sends the same random commands to the store and to Valkey, as a cluster and standalone, and compares the replies.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, ensure};
use rand::{SeedableRng, rngs::SmallRng};
use shardwright_testkit::{Cluster, Connection, Process, Value, dial_tcp, eventually, free_address};

use super::{
    agreement::{agree, changes_at_random},
    dialogues,
    generator::{self, Generator},
};
use crate::systems::valkey;

/// They describe a node or end a connection, or Valkey does not have them. Other tests cover them.
const NOT_COMPARED: [&str; 14] = [
    "acl", "monitor", "replconf", "sync", "command", "config", "hello", "info", "latency", "once", "quit",
    "role", "slowlog", "waitaof",
];
/// The store documents that these cannot be part of a transaction. In a standalone store the last six can.
const NOT_QUEUED: [&str; 11] = [
    "auth", "function", "client", "cluster", "script", "keys", "scan", "dbsize", "flushall", "flushdb",
    "swapdb",
];

/// The first difference for each command.
type Differences = BTreeMap<String, String>;

pub async fn differential(binary: &Path, seed: u64, commands: u32) -> Result<()> {
    let mut differences = Differences::new();
    for is_standalone in [false, true] {
        let mut cluster = Cluster::start(binary, 1).await;
        cluster.add_store("g", 1, if is_standalone { "--standalone" } else { "" }).await;
        cluster.join_stores(if is_standalone { &[] } else { &["g"] }).await;
        let (_valkey, valkey) = start_valkey(&cluster, is_standalone).await;
        let addresses = [cluster.redis_addresses().remove(0), valkey];
        for protocol in [2, 3] {
            let connect = async |server: usize| {
                let mut connection = dial_tcp()(addresses[server].clone()).await?;
                connection.run(&format!("HELLO {protocol}")).await;
                anyhow::Ok(connection)
            };
            let mut servers = [connect(0).await?, connect(1).await?];
            check_coverage(&mut servers[0]).await?;
            let generator =
                Generator::new(SmallRng::seed_from_u64(4 * seed + protocol + 2 * u64::from(is_standalone)));
            compare(&mut servers, generator, commands / 4, is_standalone, &mut differences).await?;
            compare_dumps(&mut servers).await?;
            let ours = dialogues::play([connect(0).await?, connect(0).await?], protocol).await?;
            let theirs = dialogues::play([connect(1).await?, connect(1).await?], protocol).await?;
            for ((command, ours), (_, theirs)) in
                ours.into_iter().zip(theirs).filter(|(ours, theirs)| ours != theirs)
            {
                differences
                    .insert(command.to_owned(), format!("{command}\n  ours   {ours:?}\n  Valkey {theirs:?}"));
            }
        }
    }
    differences.values().for_each(|difference| println!("{difference}"));
    ensure!(differences.is_empty(), "{} commands differ with --seed {seed}", differences.len());
    println!("differential: {commands} passed, 0 failed");
    Ok(())
}

/// Each server takes what the other dumps, a HyperLogLog in both of its forms included.
async fn compare_dumps(servers: &mut [Connection; 2]) -> Result<()> {
    let many = |count| {
        format!("PFADD {{t}}a {}", (0..count).map(|it: u32| it.to_string()).collect::<Vec<_>>().join(" "))
    };
    for (make, read) in [
        (&*many(300), "PFCOUNT {t}a"),
        (&many(50_000), "PFCOUNT {t}a"),
        ("RPUSH {t}a x 1 -5000 y", "LRANGE {t}a 0 -1"),
        ("SADD {t}a 3 1 2", "SMEMBERS {t}a"),
        ("ZADD {t}a 0.1 x -inf y", "ZRANGE {t}a 0 -1 WITHSCORES"),
        ("HSETEX {t}a PXAT 4102444800000 FIELDS 1 f v", "HPEXPIRETIME {t}a FIELDS 1 f"),
        ("XADD {t}a 5-1 f v", "XRANGE {t}a - +"),
    ] {
        let mut made = Vec::new();
        for server in servers.iter_mut() {
            for command in ["DISCARD", "SELECT 0", "DEL {t}a", make] {
                server.run(command).await;
            }
            made.push((server.run("DUMP {t}a").await, server.run(read).await));
        }
        for (server, (dump, expected)) in servers.iter_mut().zip(made.iter().rev()) {
            let restored = server
                .call(&[b"RESTORE", &b"{t}a"[..], b"0", dump.bytes().unwrap_or_default(), b"REPLACE"])
                .await?;
            ensure!(
                restored.is_ok() && server.run(read).await == *expected && made[0].1 == made[1].1,
                "{read}: {restored:?}"
            );
        }
    }
    Ok(())
}

async fn check_coverage(store: &mut Connection) -> Result<()> {
    let compared: Vec<_> = generator::shapes()
        .chain(dialogues::commands())
        .filter_map(|words| words.split(' ').next())
        .chain(NOT_COMPARED)
        .collect();
    let known = store.run("COMMAND LIST").await;
    let missing: Vec<_> = known
        .items()
        .iter()
        .filter(|name| !compared.iter().any(|it| name.bytes() == Some(it.as_bytes())))
        .collect();
    ensure!(missing.is_empty(), "no shape or dialogue has {missing:?}");
    Ok(())
}

async fn start_valkey(cluster: &Cluster, is_standalone: bool) -> (Process, String) {
    let address = free_address();
    // The store's limit on a value, and collections that keep their order whatever is in them.
    let flags = "--hash-max-listpack-value 1mb --zset-max-listpack-value 1mb --stream-node-max-bytes 0 --cluster-enabled";
    let process = valkey::server(
        cluster,
        "valkey",
        &address,
        &format!("{flags} {}", if is_standalone { "no" } else { "yes" }),
    );
    let mut connection = eventually("Valkey listens", async || dial_tcp()(address.clone()).await.ok()).await;
    connection.run("CLUSTER ADDSLOTSRANGE 0 16383").await;
    eventually("Valkey serves", async || (connection.run("EXISTS k").await == ":0").then_some(())).await;
    (process, address)
}

/// Starts afresh after each difference.
async fn compare(
    servers: &mut [Connection; 2],
    mut generator: Generator,
    count: u32,
    is_standalone: bool,
    differences: &mut Differences,
) -> Result<()> {
    let mut queued = None::<Vec<String>>;
    let mut is_in_step = false;
    for _ in 0..count {
        if !is_in_step {
            for server in servers.iter_mut() {
                for reset in [
                    &["DISCARD"][..],
                    &["UNWATCH"],
                    &["FLUSHALL"],
                    &["FUNCTION", "FLUSH"],
                    &["SELECT", "0"],
                    &["CLIENT", "SETNAME", ""],
                ] {
                    server.call(reset).await?;
                }
            }
            (queued, is_in_step) = (None, true);
        }
        let args = generator.command();
        let mut name = String::from_utf8_lossy(&args[0]).to_lowercase();
        if name == "xadd" && args.iter().any(|arg| arg == b"*") {
            name += " *";
        }
        if name == "hgetall" && args.get(1).is_some_and(|key| key.starts_with(b"{t}e")) {
            name += " E";
        }
        let cannot_queue =
            NOT_QUEUED[..if is_standalone { 5 } else { 11 }].contains(&&*name) || name == "randomkey";
        if queued.is_some() && (cannot_queue || changes_at_random(&name)) {
            continue;
        }
        let [ours, theirs] = [servers[0].call(&args).await?, servers[1].call(&args).await?];
        let mut compared = vec![(&name, &ours, &theirs)];
        if let Some(names) = queued.as_ref().filter(|names| name == "exec" && !names.is_empty())
            && [&ours, &theirs].iter().all(|reply| reply.items().len() == names.len())
        {
            compared = names
                .iter()
                .zip(ours.items())
                .zip(theirs.items())
                .map(|((name, ours), theirs)| (name, ours, theirs))
                .collect();
        }
        if let Some((differing, ours, theirs)) =
            compared.into_iter().find(|(name, ours, theirs)| !agree(name, ours, theirs))
        {
            let shown: Vec<_> =
                args.iter().map(|arg| Value::Blob(b' ', arg[..arg.len().min(120)].to_vec())).collect();
            let difference = format!(
                "{differing} in {shown:?} {queued:?}, standalone: {is_standalone}\n  ours   {ours:?}\n  Valkey {theirs:?}"
            );
            differences.entry(format!("{differing} {:.12}", format!("{theirs:?}"))).or_insert(difference);
            is_in_step = false;
        }
        for server in servers.iter_mut().filter(|_| changes_at_random(&name) && args.len() > 1) {
            server.call(&[b"DEL", &args[1][..]]).await?;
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
