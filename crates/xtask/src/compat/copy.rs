//! `shardwright copy`, from Valkey to each form of the store and back.

use std::{path::Path, process::Stdio, time::Instant};

use anyhow::{Result, ensure};
use shardwright_testkit::{Cluster, Connection, Value, dial_tcp, free_address};

use super::follow;
use crate::systems::{ours, valkey};

/// Makes the keys numbered from ARGV[1] to ARGV[2], of every type. One in ten thousand is large.
const FILL: &str = r"
for n = tonumber(ARGV[1]), tonumber(ARGV[2]) do
  local key, size = 'key:\255' .. n, n % 10000 < 6 and 2500 or 3
  for i = 1, size do
    local text = string.rep('v', i % 7 * 150 * math.min(size - 3, 1)) .. i .. '\0' .. n
    local adds = {{'append', key, text}, {'hset', key, i, text}, {'rpush', key, text}, {'sadd', key, text},
      {'zadd', key, i == 2 and '-inf' or n / (i + 6), text}, {'xadd', key, i .. '-' .. n, 'field', text}}
    redis.call(unpack(adds[n % 6 + 1]))
  end
  if n % 60 == 5 then
    redis.call('xgroup', 'create', key, 'group', 0)
    redis.call('xgroup', 'createconsumer', key, 'group', 'idle')
    redis.call('xreadgroup', 'group', 'group', 'busy', 'count', 2, 'streams', key, '>')
    redis.call('xdel', key, '3-' .. n)
  end
  if n % 60 == 11 then redis.call('xtrim', key, 'maxlen', 0) end
  if n % 7 == 0 then redis.call('expire', key, 100000 + n) end
end";

/// Reads back what `--verify` also checks, so that the two do not share a mistake.
const SAMPLES: [&[&str]; 6] = [
    &["GET"],
    &["HLEN"],
    &["LRANGE", "0", "-1"],
    &["SCARD"],
    &["ZRANGE", "0", "-1", "WITHSCORES"],
    &["XRANGE", "-", "+"],
];

async fn fill(server: &mut Connection, keys: u32) -> Result<()> {
    for from in (0..keys).step_by(1000) {
        let filled = server
            .call(&["EVAL", FILL, "0", &from.to_string(), &(keys.min(from + 1000) - 1).to_string()])
            .await?;
        ensure!(filled.error().is_none(), "{filled:?}");
    }
    Ok(())
}

/// Measures a copy of small keys, and a cut-over under writes.
pub async fn cut_over(binary: &Path, keys: u32) -> Result<()> {
    follow::small_keys(binary, keys / 4).await?;
    let ((store, leader), address) = (follow::new_store(binary).await, free_address());
    let _valkey = valkey::server(&store, "source", &address, "");
    fill(&mut follow::connect(&address).await, keys).await?;
    follow::follow(&store, &address, &leader, "standalone").await
}

pub async fn copy(binary: &Path, keys: u32) -> Result<()> {
    let plain = ours::standalone(binary, "").await;
    let mut sharded = Cluster::start(binary, 1).await;
    for group in ["g1", "g2"] {
        sharded.add_store(group, 1, "").await;
    }
    sharded.join_stores(&["g1", "g2"]).await;
    let (first, last) = (free_address(), free_address());
    let _valkeys = [("first", &first), ("last", &last)]
        .map(|(name, address)| valkey::server(&plain, name, address, "--enable-debug-command yes"));
    let (mut original, mut returned) = (follow::connect(&first).await, follow::connect(&last).await);
    fill(&mut original, keys).await?;
    let stops =
        [first.clone(), plain.redis_addresses().remove(0), sharded.redis_addresses().remove(0), last.clone()];
    let [from, to] = [&stops[0], &stops[1]].map(|address| format!("redis://{address}"));
    interrupt(&plain, &format!("copy {from} {to}"), &stops[1]).await?;
    for (leg, name) in
        stops.windows(2).zip(["Valkey to a standalone store", "that to a cluster", "that to Valkey"])
    {
        let words = format!("copy redis://{} redis://{}", leg[0], leg[1]);
        let (mut process, started, mut peak) =
            (plain.spawn("copy", plain.command(&words)), Instant::now(), 0);
        while !process.has_exited() {
            peak = peak.max(process.try_memory("VmHWM").unwrap_or(0));
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        ensure!(process.exited().await.success(), "{}", process.log());
        println!(
            "{name}: {:.0} keys a second, in {} MiB",
            f64::from(keys) / started.elapsed().as_secs_f64(),
            peak >> 20
        );
    }
    let words = format!("copy {from} redis://{last}");
    ensure!(
        plain
            .run(&format!("{words} --verify"))
            .await
            .contains(&format!("Compared {keys} keys: they are equal"))
    );
    ensure!(returned.run("DBSIZE").await.integer() == Some(keys.into()));
    for number in 0..keys.min(600) {
        let [ours, theirs] = [sample(&mut returned, number).await?, sample(&mut original, number).await?];
        ensure!(ours == theirs, "key {number} was {theirs:?}, and came back as {ours:?}");
    }
    follow::follow(&plain, &first, &stops[1], "standalone").await?;
    follow::follow(&plain, &first, &stops[2], "sharded").await?;
    follow::files(&plain, &first, &stops[1]).await?;
    follow::edges(&plain, &stops[1], &stops[2]).await?;
    original.run("FUNCTION FLUSH").await;
    refusals(&plain, &words, &to, [&mut original, &mut returned]).await?;
    super::copy_hazards::run(&plain).await?;
    println!("copy: {keys} keys went there and back");
    Ok(())
}

async fn sample(server: &mut Connection, number: u32) -> Result<Vec<Value>> {
    let (key, read) =
        ([&b"key:\xff"[..], number.to_string().as_bytes()].concat(), SAMPLES[number as usize % 6]);
    let mut replies = Vec::new();
    for words in [read, &["PEXPIRETIME"], &["XPENDING", "group"]] {
        let args =
            [words[0].as_bytes(), &key].into_iter().chain(words[1..].iter().map(|word| word.as_bytes()));
        replies.push(server.call(&args.collect::<Vec<_>>()).await?);
    }
    Ok(replies)
}

/// Kills a copy once it has written something.
async fn interrupt(cluster: &Cluster, words: &str, target: &str) -> Result<()> {
    let mut process = cluster.command(words).stderr(Stdio::null()).spawn()?;
    let mut target = dial_tcp()(target.to_owned()).await?;
    while target.run("DBSIZE").await.integer() < Some(2) {
        ensure!(process.try_wait()?.is_none(), "the copy ended before it could be interrupted");
    }
    process.kill()?;
    ensure!(!process.wait()?.success(), "the copy finished before it could be interrupted");
    Ok(())
}

async fn refusals(
    cluster: &Cluster,
    words: &str,
    store: &str,
    [source, target]: [&mut Connection; 2],
) -> Result<()> {
    let fails = async |words: &str, expected: &[&str]| {
        let output = cluster.try_run(words).await;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.code() == Some(1)
                && expected.iter().all(|it| said.contains(it))
                && !said.contains("secret"),
            "`{words}` said {said}"
        );
        Ok(())
    };
    fails(words, &["already has", "--overwrite"]).await?;
    fails(&format!("copy {store} {store} --overwrite"), &["the same database"]).await?;
    fails(&format!("copy redis://:secret@{} {store}", free_address()), &["cannot use the source"]).await?;
    fails(&format!("copy localhost:6379 {store}"), &["is not a URL"]).await?;

    for (server, commands) in [
        (&mut *source, ["FLUSHALL", "RPUSH order a b", "SET lasts 1"]),
        (target, ["FLUSHALL", "RPUSH order b a", "MSET extra 1"]),
    ] {
        for command in commands {
            server.run(command).await;
        }
    }
    fails(
        &format!("{words} --verify"),
        &["\"order\" of database 0: it has another value", "\"lasts\"", "only in the target"],
    )
    .await?;
    for command in
        ["SETRANGE huge 17000000 x", "HSETEX timed EX 1000 FIELDS 1 f v", "SELECT 3", "SET third 3"]
    {
        source.run(command).await;
    }
    let to_store = format!("{} {store} --overwrite", words.rsplit_once(' ').unwrap_or_default().0);
    source.call(&["SADD", "wide", &"x".repeat(5 << 20)]).await?;
    fails(&to_store, &["key \"wide\""]).await?;
    let mut store = dial_tcp()(store.replace("redis://", "")).await?;
    ensure!(
        store.run("EXISTS wide lasts").await == ":1"
            && store.run("HPERSIST timed FIELDS 1 f").await == "*[:1]"
            && store.run("GETRANGE huge 17000000 -1").await == "$x"
            && store.run("SELECT 3").await.is_ok()
            && store.run("GET third").await == "$3"
    );
    Ok(())
}
