//! The Rust worker of `test_scenarios.py`, which says what it does.

use std::{
    collections::BTreeMap,
    env, fs,
    io::Write,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use parking_lot::Mutex;
use shardwright_client::{BoxError, Client, Order, Shards, Worker};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};

const PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone, Default)]
struct Counts(Arc<Mutex<BTreeMap<u32, u64>>>);

impl Shards for Counts {
    async fn acquire(&self, order: &Order) -> Result<(), BoxError> {
        let stored = fs::read_to_string(format!("count{}", order.shard)).unwrap_or_default();
        self.0.lock().insert(order.shard, stored.parse().unwrap_or(0));
        Ok(())
    }

    async fn release(&self, order: &Order) -> Result<(), BoxError> {
        let count = self.0.lock().remove(&order.shard).unwrap_or(0);
        Ok(fs::write(format!("count{}", order.shard), count.to_string())?)
    }
}

async fn serve(worker: Worker, counts: Counts) -> Result<(), BoxError> {
    let mut log = fs::File::options().append(true).open("requests")?;
    let now = || UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    loop {
        sleep(PAUSE).await;
        for shard in 0..4 {
            let before = now();
            let Ok(guard) = worker.guard(shard) else { continue };
            let after = now();
            sleep(PAUSE).await;
            let count = *counts.0.lock().entry(shard).and_modify(|count| *count += 1).or_default();
            log.write_all(format!("{shard} {} {count} {before} {after}\n", guard.epoch()).as_bytes())?;
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let mut stop = signal(SignalKind::terminate())?;
    let mut block = signal(SignalKind::user_defined1())?;
    let jobs = Client::new(env::var("SHARDWRIGHT_ENDPOINTS")?.split(','))?.map("jobs");
    let counts = Counts::default();
    let worker = Worker::builder(jobs, env::args().nth(1).ok_or("no group")?).start(counts.clone()).await?;
    tokio::spawn(serve(worker.clone(), counts));
    tokio::spawn(async move {
        while block.recv().await.is_some() {
            while fs::exists("blocked").unwrap_or(false) {
                std::thread::sleep(PAUSE);
            }
        }
    });
    stop.recv().await;
    Ok(worker.leave().await?)
}
