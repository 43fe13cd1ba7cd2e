//! Whole clusters under faults, in virtual time.

mod clocks;
mod controller;
mod handoff;
mod health;
mod loads;
mod membership;
mod rollbacks;
mod standbys;
mod storage;
mod store;
mod storm;
mod upgrade;

use std::time::Duration;

async fn sleep_ms(millis: u64) {
    tokio::time::sleep(Duration::from_millis(millis)).await;
}
