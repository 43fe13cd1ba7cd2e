//! Queues, sorted sets, streams and scripts beside Valkey, and a standalone store through a follower.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use shardwright_testkit::{Connection, dial_tcp};

use super::{
    latencies,
    load::{KEYS, Measured, ROUNDS, RUN, drive},
    versus::report,
};
use crate::{
    compat::script,
    systems::{
        Distance, Driver,
        kvrocks::Kvrocks,
        ours,
        resp::{Wait, durably},
        valkey::Valkey,
    },
};

const CLIENTS: usize = 64;
/// A sliding window of 100 requests a minute. Its spaces are tabs, so that it is one word.
const RATE_LIMIT: &str = "local\tnow=redis.call('time')[1]\tredis.call('zremrangebyscore',KEYS[1],0,now-60)\t\
    if\tredis.call('zcard',KEYS[1])>=100\tthen\treturn\t0\tend\t\
    redis.call('zadd',KEYS[1],now,ARGV[1])\tredis.call('expire',KEYS[1],60)\treturn\t1";

/// Sends its commands one at a time. In them `#` is a random number, and `@` a random value of 100 bytes.
struct Commands {
    connection: Connection,
    commands: Vec<String>,
    wait: Wait,
}

impl Driver for Commands {
    fn may_lack_last_reply(&self) -> bool {
        self.wait == Wait::Replica
    }

    async fn request(&mut self, number: u32, value: &[u8]) -> Result<()> {
        let number = number.to_string();
        for command in &self.commands {
            let command = command.replace('#', &number);
            let args: Vec<_> =
                command.split(' ').map(|word| if word == "@" { value } else { word.as_bytes() }).collect();
            let reply = durably(&mut self.connection, &[&args], self.wait).await?.remove(0);
            ensure!(reply.error().is_none() && !reply.is_null(), "{command} gave {reply:?}");
        }
        Ok(())
    }
}

async fn measure(address: &str, wait: Wait, commands: &[&str], numbers: u32) -> Result<Measured> {
    let connect = async |_| {
        let commands = commands.iter().map(|&command| command.to_owned()).collect();
        Ok(Commands { connection: dial_tcp()(address.to_owned()).await?, commands, wait })
    };
    drive(connect, CLIENTS, numbers, RUN).await
}

/// Takes turns between two cases, and prints the second's rate against the first's.
async fn compare(title: &str, run: impl AsyncFn(bool) -> Result<Measured>) -> Result<()> {
    let mut runs = [Vec::new(), Vec::new()];
    for turn in 0..2 * ROUNDS {
        runs[turn % 2].push(run(turn % 2 == 1).await?);
    }
    let [first, second] = runs.map(|runs| Measured::median_of(&runs));
    println!("  {title}: {first} and {second}, {:.2}x", second.per_second / first.per_second);
    Ok(())
}

pub async fn versus_valkey(binary: &Path) -> Result<()> {
    println!("Collections and scripts, clients: {CLIENTS}");
    let mut cluster = ours::store(binary, 1).await;
    let valkey = Valkey::start(&cluster, Distance::Loopback).await;
    let kvrocks = Kvrocks::start(&cluster, Distance::Loopback).await;
    let servers = [&valkey.primary, &kvrocks.primary, &ours::primaries(&cluster).await?];
    let (addresses, waits) = (servers.map(|it| it.addresses[0].clone()), servers.map(|it| it.wait));
    let mut digest = String::new();
    let fields: String = (0..100).map(|field| format!(" field{field} {:0100}", 0)).collect();
    for address in &addresses {
        let mut connection = dial_tcp()(address.clone()).await?;
        let loaded = connection.call(&["SCRIPT", "LOAD", RATE_LIMIT]).await?;
        digest = String::from_utf8(loaded.bytes().context("the script was refused")?.into())?;
        ensure!(connection.run(&format!("HSET hash{fields}")).await.integer() == Some(100));
    }
    for (title, waits, commands) in [
        ("LPUSH and BRPOP", waits, &["LPUSH queue @", "BRPOP queue 10"][..]),
        // With INCR each call changes a score. Valkey logs and syncs nothing for one that does not.
        ("ZADD", waits, &["ZADD board INCR 1 member#"]),
        ("XADD", waits, &["XADD events MAXLEN ~ 10000 * field @"]),
        ("LPUSH to one of many lists", waits, &["LPUSH feed# @"]),
        ("SET that puts off a TTL", waits, &["SET session# @ EX 600"]),
        ("a rate limit's script", waits, &[&format!("EVALSHA {digest} 1 limit# @")]),
        ("HGETALL of 100 fields", [Wait::Never; 3], &["HGETALL hash"]),
    ] {
        // Kvrocks refuses `MAXLEN ~`.
        let peers = if title == "XADD" { &[0][..] } else { &[0, 1] };
        let mut runs = [(); 3].map(|()| Vec::new());
        for &server in peers.iter().chain(&[2]).cycle().take(ROUNDS * (peers.len() + 1)) {
            runs[server].push(measure(&addresses[server], waits[server], commands, KEYS).await?);
        }
        runs.rotate_right(1);
        report(title, &["Valkey", "Kvrocks"][..peers.len()], &runs);
    }
    cluster.stores.clear();
    drop(kvrocks);

    let standalone = ours::standalone(binary, "").await;
    let leader = standalone.store_leader("g0").await;
    let nodes = [leader, (leader + 1) % 3].map(|place| &standalone.stores["g0"][place].1);
    let bullmq = async |is_ours| {
        let url = format!("redis://{}", if is_ours { nodes[0] } else { &addresses[0] });
        let output = script("node", "jobs.cjs").arg("4000").env("REDIS_URL", url).output()?;
        let per_second = String::from_utf8(output.stdout)?
            .trim()
            .parse()
            .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
        Ok(Measured { per_second, ..Default::default() })
    };
    compare("BullMQ's jobs, with no WAITAOF, standalone", bullmq).await?;
    println!("A standalone store's leader and a follower, clients: {CLIENTS}");
    dial_tcp()(nodes[0].clone()).await?.run("SET read value").await;
    for command in ["SET key# @", "GET read"] {
        compare(command, async |is_follower| {
            measure(nodes[usize::from(is_follower)], Wait::Never, &[command], KEYS).await
        })
        .await?;
    }
    Ok(())
}

pub async fn by_size(binary: &Path) -> Result<()> {
    const SIZES: [u32; 2] = [1000, 1_000_000];
    println!("Collections of {} elements and of {}, clients: {CLIENTS}", SIZES[0], SIZES[1]);
    let cluster = ours::store(binary, 1).await;
    let address = ours::primaries(&cluster).await?.addresses.remove(0);
    let mut connection = dial_tcp()(address.clone()).await?;
    for size in SIZES {
        for first in (0..size).step_by(1000) {
            let numbers = first..first + 1000;
            let words = |word: fn(u32) -> String| numbers.clone().map(word).collect::<Vec<_>>().join(" ");
            let mut commands = vec![
                format!("RPUSH {{{size}}}l {}", words(|n| n.to_string())),
                format!("SADD {{{size}}}s {}", words(|n| format!("m{n}"))),
                format!("ZADD {{{size}}}z {}", words(|n| format!("{n} m{n}"))),
            ];
            commands.extend(numbers.map(|n| format!("XADD {{{size}}}x {n}-1 f {n}")));
            let commands: Vec<Vec<_>> = commands.iter().map(|command| command.split(' ').collect()).collect();
            let replies = durably(&mut connection, &commands, Wait::Never).await?;
            ensure!(replies.iter().all(|it| it.error().is_none()), "an element was refused");
        }
    }
    for commands in [
        &["LINDEX {}l #"][..],
        &["LSET {}l # #"],
        &["RPUSH {}l #", "LPOP {}l"],
        &["SISMEMBER {}s m#"],
        &["SREM {}s m#", "SADD {}s m#"],
        &["ZRANK {}z m#"],
        &["ZCOUNT {}z # +inf"],
        &["ZINCRBY {}z 100 m#"],
        &["XRANGE {}x # + COUNT 10"],
    ] {
        let run = async |is_large| {
            let size = SIZES[usize::from(is_large)];
            let commands: Vec<_> =
                commands.iter().map(|command| command.replace("{}", &format!("{{{size}}}"))).collect();
            measure(&address, Wait::Never, &commands.iter().map(String::as_str).collect::<Vec<_>>(), size)
                .await
        };
        compare(&commands.join(", "), run).await?;
    }
    Ok(())
}

/// The processor time of commands that go through whole collections.
pub async fn whole(binary: &Path) -> Result<()> {
    const SIZES: [u32; 2] = [10_000, 100_000];
    println!("The leader's CPU for a command on collections of {} elements and of {}", SIZES[0], SIZES[1]);
    let cluster = ours::store(binary, 1).await;
    let (leader, address) = &cluster.stores["g0"][cluster.store_leader("g0").await];
    let mut connection = dial_tcp()(address.clone()).await?;
    let mut run = async |size: u32, command: &str| {
        let reply = connection.run(&command.replace("{}", &format!("{{{size}}}"))).await;
        ensure!(reply.error().is_none(), "{command} gave {reply:?}");
        Ok(())
    };
    for (size, first) in SIZES.into_iter().flat_map(|size| (0..size).step_by(1000).map(move |it| (size, it)))
    {
        let members: String = (first..first + 1000).map(|n| format!(" m{n}")).collect();
        let pairs: String = (first..first + 1000).map(|n| format!(" {n} m{n}")).collect();
        for (start, elements) in [
            ("ZADD {}y", &pairs),
            ("ZADD {}z", &pairs),
            ("HSET {}h", &pairs),
            ("SADD {}s", &members),
            ("SADD {}t", &members),
            ("RPUSH {}l", &members),
        ] {
            run(size, &format!("{start}{elements}")).await?;
        }
    }
    for command in [
        "ZINTERSTORE {}out 2 {}y {}z",
        "ZUNIONSTORE {}out 2 {}y {}z",
        "ZDIFF 2 {}y {}z",
        "SINTERSTORE {}out {}s {}t",
        "SUNIONSTORE {}out {}s {}t",
        "COPY {}z {}out REPLACE",
        "HGETALL {}h",
        "SORT {}l ALPHA",
    ] {
        let mut times = [Duration::ZERO; 2];
        for (size, time) in SIZES.into_iter().zip(&mut times) {
            // Each size goes through as many elements in all.
            let (before, repeats) = (leader.cpu(), 3 * SIZES[1] / size);
            for _ in 0..repeats {
                run(size, command).await?;
            }
            *time = (leader.cpu() - before) / repeats;
        }
        latencies::compare(command, times[0], times[1]);
    }
    Ok(())
}

pub async fn long_queue(binary: &Path) -> Result<()> {
    const PIPELINE: usize = 100;
    const JOBS_PER_LINE: usize = 1_000_000;
    println!("Ten million jobs through a queue that holds 1,000, from 10 clients in pipelines of {PIPELINE}");
    let cluster = ours::store(binary, 1).await;
    let address = ours::primaries(&cluster).await?.addresses.remove(0);
    let job = "j".repeat(100);
    let (pushes, pops) = ([["LPUSH", "queue", &job]; PIPELINE], [["RPOP", "queue"]; PIPELINE]);
    let client = async |jobs: usize, takes: bool| {
        let mut connection = dial_tcp()(address.clone()).await?;
        for _ in 0..jobs / PIPELINE {
            let pushed = durably(&mut connection, &pushes, Wait::Never).await?;
            let popped =
                durably(&mut connection, &pops[..if takes { PIPELINE } else { 0 }], Wait::Never).await?;
            ensure!(
                pushed.iter().all(|it| it.integer().is_some())
                    && popped.iter().all(|it| it.bytes().is_some()),
                "a job was refused or lost"
            );
        }
        Ok(())
    };
    client(1000, false).await?;
    let mut first = None;
    for million in 1..=10 {
        let started = Instant::now();
        futures::future::try_join_all((0..10).map(|_| client(JOBS_PER_LINE / 10, true))).await?;
        let rate = JOBS_PER_LINE as f64 / started.elapsed().as_secs_f64();
        println!(
            "  million {million}: {:.1}k/s, {:.2}x the first",
            rate / 1000.0,
            rate / *first.get_or_insert(rate)
        );
    }
    Ok(())
}
