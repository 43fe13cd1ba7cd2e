//! Timings, and how they are printed.

use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Latencies(Vec<Duration>);

impl Latencies {
    pub async fn time<T>(&mut self, work: impl Future<Output = T>) -> T {
        let started = Instant::now();
        let result = work.await;
        self.0.push(started.elapsed());
        result
    }

    pub fn push(&mut self, latency: Duration) {
        self.0.push(latency);
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// 0.5 is the median, and 1 the longest.
    pub fn quantile(&self, quantile: f64) -> Duration {
        let mut sorted = self.0.clone();
        sorted.sort_unstable();
        sorted[((sorted.len() - 1) as f64 * quantile) as usize]
    }
}

pub fn compare(what: &str, base: Duration, other: Duration) {
    println!("  {what}: {base:.2?} and {other:.2?}, {:.2}x", other.div_duration_f64(base));
}

pub fn compare_memory(what: &str, base: u64, other: u64) {
    println!("  {what}: {} MiB and {} MiB, {:.2}x", base >> 20, other >> 20, other as f64 / base as f64);
}
