//! Crowds the leaders of a controller and of a store group. Each must go on answering, keep its term, and stay within
//! the memory that the operations page states.

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use shardwright_testkit::{Cluster, Connection, Process, eventually};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

use crate::systems::ours;

const CONNECTIONS: usize = 10_000;
const MEMORY_LIMIT: u64 = 2 << 30;
/// Of each kind of ill-behaved client. What each kind asks for adds up to more than the limit.
const RUDE: usize = 600;
const SIEGE: Duration = Duration::from_secs(10);

pub async fn run(binary: &Path) -> Result<()> {
    let cluster = ours::store(binary, 1).await;
    let before = ours::terms(&cluster).await;
    store(&cluster).await?;
    controller(&cluster).await?;
    ensure!(ours::terms(&cluster).await == before, "there was an election");
    println!("overload: 2 passed, 0 failed");
    Ok(())
}

/// Opens more connections than a node takes, and sends `greeting` on all at once. Gives those whose reply starts with
/// `welcome`. The others must have been refused.
async fn crowd(address: &str, greeting: &[u8], welcome: &[u8; 10]) -> Result<Vec<TcpStream>> {
    let opened = stream::iter(0..CONNECTIONS + 50).then(|_| TcpStream::connect(address));
    let greet = async |mut socket: TcpStream| {
        let mut reply = [0; 10];
        socket.write_all(greeting).await.ok()?;
        socket.read_exact(&mut reply).await.ok().filter(|_| reply == *welcome).map(|_| socket)
    };
    let replies = join_all(opened.try_collect::<Vec<_>>().await?.into_iter().map(greet));
    let admitted: Vec<_> = timeout(Duration::from_secs(120), replies).await?.into_iter().flatten().collect();
    ensure!((CONNECTIONS - 50..=CONNECTIONS).contains(&admitted.len()), "{} were answered", admitted.len());
    Ok(admitted)
}

/// Sends each of `requests` on many connections, and reads nothing.
async fn besiege(sockets: &mut [TcpStream], requests: &[&[u8]]) {
    let rude = sockets.iter_mut().zip(requests.iter().cycle()).take(RUDE * requests.len());
    let sending = join_all(rude.map(|(socket, request)| timeout(SIEGE, socket.write_all(request))));
    futures::join!(sending, sleep(SIEGE));
}

fn check_memory(role: &str, node: &Process) -> Result<()> {
    let peak = node.memory("VmHWM");
    println!("the {role}'s leader peaked at {} MiB", peak >> 20);
    ensure!(peak <= MEMORY_LIMIT, "that is more than {} MiB", MEMORY_LIMIT >> 20);
    Ok(())
}

async fn store(cluster: &Cluster) -> Result<()> {
    let (node, address) = &cluster.stores["g0"][cluster.store_leader("g0").await];
    let mut polite = Connection::new(TcpStream::connect(address).await?);
    ensure!(polite.call(&["SET", "large", &"v".repeat(4 << 20)]).await?.is_ok());
    ensure!(polite.run("SET small text").await.is_ok());

    let mut sockets = crowd(address, b"GET small\r\n", b"$4\r\ntext\r\n").await?;
    let unfinished = |bytes: usize| {
        [format!("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n${bytes}\r\n").into_bytes(), vec![0; 4 << 20]].concat()
    };
    let allowed = unfinished(16 << 20);
    let too_large = unfinished(17 << 20);
    besiege(
        &mut sockets,
        &[&b"GET large\r\n".repeat(50), &b"GETEX large\r\n".repeat(2), &allowed, &too_large],
    )
    .await;
    let is_served = async || (polite.run("INCR count").await.integer() == Some(1)).then_some(());
    eventually("a polite client is served", is_served).await;
    check_memory("store", node)
}

async fn controller(cluster: &Cluster) -> Result<()> {
    let leader = cluster.leader().await;
    let map = ours::table(cluster, 1000).await?;
    // A config of 8 MB that is quick to encode.
    let servers: Vec<_> = (0..64).map(|number| format!("{number:0500}")).collect();
    map.join((0..250).map(|number| (format!("g{number}"), shardwright_client::Group::new(&servers)))).await?;

    let head = |line: &str, bytes: usize| {
        format!("{line} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {bytes}\r\n\r\n")
    };
    let greeting = head("GET /v1/maps/default/config", 0);
    let mut sockets = crowd(&cluster.addresses[leader], greeting.as_bytes(), b"HTTP/1.1 2").await?;
    let unfinished =
        |bytes| [head("POST /v1/maps/default/join", bytes).into_bytes(), vec![b' '; 4 << 20]].concat();
    let query = head(&format!("GET /v1/maps/{}/config", map.name()), 0);
    besiege(&mut sockets, &[query.as_bytes(), &unfinished(64 << 20), &unfinished(65 << 20)]).await;
    ensure!(map.move_shard(0, "b").await?.changed);
    check_memory("controller", &cluster.controllers[leader])
}
