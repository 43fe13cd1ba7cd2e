//! A sharded service in Rust. Send it a key on a line, and it answers how often it has seen that key.
//!
//!     shardwright map create counters --shards 16 --mode leased
//!     cargo run --example counter -- a 127.0.0.1:8001
//!     cargo run --example counter -- b 127.0.0.1:8002
//!     echo apples | nc 127.0.0.1 8001
//!
//! The counts are a cache: a shard starts from zero wherever it arrives.

use std::{
    collections::HashMap,
    env,
    sync::{Arc, Mutex},
};

use shardwright_client::{BoxError, Client, Order, Router, Shards, Worker};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    signal::unix::{SignalKind, signal},
};

/// By shard, and then by key.
#[derive(Clone, Default)]
struct Counts(Arc<Mutex<HashMap<u32, HashMap<String, u64>>>>);

impl Shards for Counts {
    async fn acquire(&self, order: &Order) -> Result<(), BoxError> {
        self.0.lock().unwrap().insert(order.shard, HashMap::new());
        Ok(())
    }

    async fn release(&self, order: &Order) -> Result<(), BoxError> {
        self.0.lock().unwrap().remove(&order.shard);
        Ok(())
    }
}

async fn serve(socket: TcpStream, worker: Worker, router: Router, counts: Counts) -> Result<(), BoxError> {
    let (reader, mut writer) = socket.into_split();
    let mut keys = BufReader::new(reader).lines();
    while let Some(key) = keys.next_line().await? {
        let reply = match worker.guard_key(&key) {
            // No other worker admits this key, and the shard is not released until the guard is dropped.
            Ok(guard) => {
                let mut counts = counts.0.lock().unwrap();
                let count = counts.entry(guard.shard()).or_default().entry(key).or_default();
                *count += 1;
                format!("count {count}\n")
            }
            Err(_) => format!("ask {}\n", router.route(&key).servers.first().map_or("later", String::as_str)),
        };
        writer.write_all(reply.as_bytes()).await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, group, address] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: counter GROUP HOST:PORT".into());
    };
    let endpoints = env::var("SHARDWRIGHT_ENDPOINTS").unwrap_or_else(|_| "127.0.0.1:7400".to_owned());
    let map = Client::new(endpoints.split(','))?.map("counters");
    let listener = TcpListener::bind(address).await?;
    let mut terminate = signal(SignalKind::terminate())?;
    let router = map.router().await?;
    let counts = Counts::default();
    let worker = Worker::builder(map, group).servers([address]).start(counts.clone()).await?;
    loop {
        tokio::select! {
            accepted = listener.accept() => drop(tokio::spawn(serve(accepted?.0, worker.clone(), router.clone(), counts.clone()))),
            stopped = worker.stopped() => return Ok(stopped?),
            _ = terminate.recv() => return Ok(worker.leave().await?),
        }
    }
}
