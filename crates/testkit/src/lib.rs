//! What tests and benchmarks share. Everything here panics when it cannot do its job.

mod cluster;
mod process;
mod redis;

use std::time::Duration;

pub use cluster::Cluster;
pub use process::{Process, free_address};
pub use redis::{ClusterClient, Connection, Dial, Value, dial_tcp};

/// Polls until `probe` finds something. The limit only turns a hang into a failure.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = tokio::time::Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(tokio::time::Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
