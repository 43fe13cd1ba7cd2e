//! The load generator. Each client sends its next request when it has a reply.

use std::{
    collections::BTreeMap,
    fmt,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_testkit::Process;
use tokio::time::timeout;

use super::latencies::Latencies;
use crate::systems::{Driver, VALUE_BYTES};

pub const KEYS: u32 = 10_000;
const WARM_UP: Duration = Duration::from_millis(250);
pub const RUN: Duration = Duration::from_millis(1500);
/// How long a client waits after a run.
const LAST_REPLY: Duration = Duration::from_secs(10);
/// Each figure is the median of this many runs, and the systems take turns.
pub const ROUNDS: usize = 5;

#[derive(Clone, Copy, Default)]
pub struct Measured {
    pub per_second: f64,
    pub median: Duration,
    pub p99: Duration,
    pub cpu: Option<Cpu>,
}

/// The processor time that each request took.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Cpu {
    all_nodes: Duration,
    busiest_node: Duration,
    busiest_thread: Duration,
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2}k/s", self.per_second / 1000.0)?;
        if !self.median.is_zero() {
            write!(f, ", median {:.2?}, p99 {:.2?}", self.median, self.p99)?;
        }
        self.cpu.map_or(Ok(()), |Cpu { all_nodes, busiest_node, busiest_thread }| {
            write!(
                f,
                ", CPU {all_nodes:.1?} (leader {busiest_node:.1?}, busiest thread {busiest_thread:.1?})"
            )
        })
    }
}

impl Measured {
    pub fn median_of(runs: &[Self]) -> Self {
        fn middle<T: PartialOrd + Copy>(values: impl Iterator<Item = T>) -> T {
            let mut values: Vec<_> = values.collect();
            values.sort_by(|a, b| a.partial_cmp(b).expect("no figure is NaN"));
            values[values.len() / 2]
        }
        Self {
            per_second: middle(runs.iter().map(|run| run.per_second)),
            median: middle(runs.iter().map(|run| run.median)),
            p99: middle(runs.iter().map(|run| run.p99)),
            cpu: middle(runs.iter().map(|run| run.cpu)),
        }
    }

    /// Adds what `nodes` spend on a run of [`drive`] that lasts for [`RUN`].
    pub async fn with_cpu(nodes: &[&Process], run: impl Future<Output = Result<Self>>) -> Result<Self> {
        let before: Vec<_> = nodes.iter().map(|node| (node.cpu(), node.cpu_by_thread())).collect();
        let measured = run.await?;
        let requests = (measured.per_second * (WARM_UP + RUN).as_secs_f64()).max(1.0);
        let (by_node, by_thread): (Vec<_>, Vec<_>) = (nodes.iter().zip(before))
            .map(|(node, (total_before, threads_before))| {
                let total = node.cpu() - total_before;
                (total, busiest_thread(total, &threads_before, &node.cpu_by_thread()))
            })
            .unzip();
        let cpu = Cpu {
            all_nodes: by_node.iter().sum::<Duration>().div_f64(requests),
            busiest_node: by_node.into_iter().max().unwrap_or_default().div_f64(requests),
            busiest_thread: by_thread.into_iter().max().unwrap_or_default().div_f64(requests),
        };
        Ok(Self { cpu: Some(cpu), ..measured })
    }
}

/// What the busiest thread spent of a process's `total`. A tokio worker passes from thread to thread when it
/// blocks, so threads that started or ended meanwhile count as one.
fn busiest_thread(
    total: Duration,
    before: &BTreeMap<PathBuf, Duration>,
    after: &BTreeMap<PathBuf, Duration>,
) -> Duration {
    let lasting: Vec<_> = after.iter().filter_map(|(id, now)| Some(*now - *before.get(id)?)).collect();
    let passing = total.saturating_sub(lasting.iter().sum());
    lasting.into_iter().fold(passing, Duration::max)
}

/// Runs `clients` clients for `length`, each on random keys out of `keys`.
pub async fn drive<D: Driver>(
    connect: impl AsyncFn(usize) -> Result<D>,
    clients: usize,
    keys: u32,
    length: Duration,
) -> Result<Measured> {
    let mut drivers = Vec::new();
    for number in 0..clients {
        drivers.push(connect(number).await?);
    }
    let starts = Instant::now() + WARM_UP;
    let client = |mut driver: D| {
        tokio::spawn(async move {
            // With a fixed seed, each run would find the keys of the one before in a cache.
            let mut rng = SmallRng::seed_from_u64(rand::random());
            let mut latencies = Latencies::default();
            let mut value = [0; VALUE_BYTES];
            let may_go_unanswered = driver.may_lack_last_reply();
            let requests = async {
                let mut began = Instant::now();
                while began < starts + length {
                    rng.fill(&mut value);
                    driver.request(rng.random_range(0..keys), &value).await?;
                    let ended = Instant::now();
                    if began >= starts {
                        latencies.push(ended - began);
                    }
                    began = ended;
                }
                anyhow::Ok(())
            };
            match timeout(WARM_UP + length + LAST_REPLY, requests).await {
                Ok(result) => result?,
                Err(_) => ensure!(may_go_unanswered, "a request had no reply {LAST_REPLY:?} after its run"),
            }
            anyhow::Ok(latencies)
        })
    };
    let mut all = Latencies::default();
    for latencies in try_join_all(drivers.into_iter().map(client)).await? {
        all.extend(latencies?);
    }
    Ok(Measured {
        per_second: all.count() as f64 / length.as_secs_f64(),
        median: all.quantile(0.5),
        p99: all.quantile(0.99),
        cpu: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_pass_work_on_count_as_one() {
        let seconds = Duration::from_secs;
        let threads = |times: [(&str, u64); 2]| times.map(|(id, time)| (id.into(), seconds(time))).into();
        let before = threads([("log", 1), ("ended", 4)]);
        assert_eq!(busiest_thread(seconds(10), &before, &threads([("log", 3), ("new", 1)])), seconds(8));
        assert_eq!(busiest_thread(seconds(10), &before, &threads([("log", 8), ("new", 1)])), seconds(7));
    }
}
