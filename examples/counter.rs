//! A sharded service in Rust. Ask it for `/KEY`, and it answers how often it has seen that key, or says whom to ask.
//!
//!     shardwright map create counters --shards 16 --mode leased
//!     cargo run --example counter -- a 127.0.0.1:8001
//!     cargo run --example counter -- b 127.0.0.1:8002
//!     curl -L 127.0.0.1:8001/apples
//!
//! The counts are a cache: a shard starts from zero wherever it arrives.

use std::{
    collections::HashMap,
    env,
    sync::{Arc, Mutex},
};

use axum::{
    extract::{Path, State},
    http::{StatusCode, Uri},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use shardwright_client::{BoxError, Client, Order, Router, Shards, Worker};
use tokio::{
    net::TcpListener,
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

async fn count(
    State((worker, router, counts)): State<(Worker, Router, Counts)>,
    Path(key): Path<String>,
    uri: Uri,
) -> Response {
    let Ok(guard) = worker.guard_key(&key) else {
        return match router.route(&key).servers.first() {
            Some(holder) => Redirect::temporary(&format!("http://{holder}{uri}")).into_response(),
            None => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        };
    };
    // No other worker admits this key, and the shard is not released until the guard is dropped.
    let mut counts = counts.0.lock().unwrap();
    let count = counts.entry(guard.shard()).or_default().entry(key).or_default();
    *count += 1;
    format!("{count}\n").into_response()
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, group, address] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: counter GROUP HOST:PORT".into());
    };
    let endpoints = env::var("SHARDWRIGHT_ENDPOINTS").unwrap_or("127.0.0.1:7400".to_owned());
    let map =
        Client::new(endpoints.split(','))?.map(env::var("SHARDWRIGHT_MAP").unwrap_or("counters".to_owned()));
    let listener = TcpListener::bind(address).await?;
    let mut terminate = signal(SignalKind::terminate())?;

    let (router, counts) = (map.router().await?, Counts::default());
    let worker = Worker::builder(map, group).servers([address]).start(counts.clone()).await?;
    let app = axum::Router::new().route("/{key}", get(count)).with_state((worker.clone(), router, counts));
    tokio::spawn(axum::serve(listener, app).into_future());
    tokio::select! {
        stopped = worker.stopped() => Ok(stopped?),
        _ = terminate.recv() => Ok(worker.leave().await?),
    }
}
