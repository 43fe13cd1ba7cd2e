//! The simulated world: virtual time, seeded randomness, and the state of the network.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rand::{
    RngExt, SeedableRng,
    distr::uniform::{SampleRange, SampleUniform},
    rngs::SmallRng,
};
use shardwright_host::{Host, PeerService};
use tokio::{runtime::Builder, time::Instant};
use xxhash_rust::xxh3::Xxh3;

use crate::panics;

/// Virtual time after which a scenario counts as stuck.
const TIME_LIMIT: Duration = Duration::from_secs(900);
/// The wall clock when a world begins.
const EPOCH_MILLIS: u64 = 1_800_000_000_000;

/// How badly the network treats each message.
#[derive(Debug, Clone, Copy, Default)]
pub struct Faults {
    /// The chance that a request is lost, and again that its reply is.
    pub loss: f64,
    /// The chance that a request also arrives a second time, much later.
    pub duplication: f64,
    /// Each message takes up to this long, beyond a millisecond, so messages overtake each other.
    pub delay: Duration,
}

/// What listens at an address.
#[derive(Clone)]
pub(crate) struct Listener {
    pub name: String,
    pub host: Host,
    pub is_dead: Arc<dyn Fn() -> bool + Send + Sync>,
    pub http: axum::Router,
    pub peers: Arc<dyn PeerService>,
}

#[derive(Clone)]
pub struct World(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub started: Instant,
    rng: Mutex<SmallRng>,
    trace: Mutex<Xxh3>,
    pub faults: Mutex<Faults>,
    /// Pairs of process names: what the first sends to the second is lost.
    pub cuts: Mutex<BTreeSet<(String, String)>>,
    pub listeners: Mutex<BTreeMap<String, Listener>>,
}

/// Runs a scenario, and gives a digest of every message and its time. The same seed always gives the same digest.
pub fn simulate(seed: u64, scenario: impl AsyncFnOnce(World)) -> u64 {
    if let Ok(filter) = tracing_subscriber::EnvFilter::try_from_env("SHARDWRIGHT_LOG") {
        tracing_subscriber::fmt().with_env_filter(filter).without_time().try_init().ok();
    }
    panics::listen();
    let mut builder = Builder::new_current_thread();
    builder.enable_time().start_paused(true);
    #[cfg(tokio_unstable)]
    builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()));
    builder.build().unwrap().block_on(async {
        let world = World(Arc::new(Inner {
            started: Instant::now(),
            rng: Mutex::new(SmallRng::seed_from_u64(seed)),
            trace: Mutex::new(Xxh3::new()),
            faults: Mutex::default(),
            cuts: Mutex::default(),
            listeners: Mutex::default(),
        }));
        let watching = async {
            while world.now() < TIME_LIMIT {
                tokio::time::sleep(Duration::from_millis(100)).await;
                panics::check();
            }
        };
        tokio::select! {
            biased;
            () = scenario(world.clone()) => panics::check(),
            () = watching => panic!("seed {seed} was still running after {TIME_LIMIT:?} of virtual time"),
        }
        world.0.listeners.lock().clear();
        world.0.trace.lock().digest()
    })
}

impl World {
    pub fn now(&self) -> Duration {
        self.0.started.elapsed()
    }

    /// What a wall clock that is right reads.
    pub fn unix_millis(&self) -> u64 {
        EPOCH_MILLIS + self.now().as_millis() as u64
    }

    pub fn pick<T: SampleUniform>(&self, range: impl SampleRange<T>) -> T {
        self.0.rng.lock().random_range(range)
    }

    pub fn chance(&self, probability: f64) -> bool {
        probability > 0.0 && self.0.rng.lock().random_bool(probability)
    }

    /// Adds an event and its time to the run's digest.
    pub(crate) fn record(&self, event: &[&[u8]]) {
        let mut trace = self.0.trace.lock();
        trace.update(&self.now().as_micros().to_le_bytes());
        event.iter().for_each(|part| trace.update(part));
    }

    /// A generator of its own for one part of a scenario.
    pub fn fork_rng(&self) -> SmallRng {
        SmallRng::from_rng(&mut *self.0.rng.lock())
    }

    pub fn choose<T: Clone>(&self, items: &[T]) -> T {
        items[self.pick(0..items.len())].clone()
    }

    pub fn set_faults(&self, faults: Faults) {
        *self.0.faults.lock() = faults;
    }

    /// Loses what `from` sends to `to`. Either may be `*`, for every process.
    pub fn cut(&self, from: &str, to: &str) {
        self.0.cuts.lock().insert((from.to_owned(), to.to_owned()));
    }

    /// Cuts `a` off from `b` in both directions.
    pub fn separate(&self, a: &str, b: &str) {
        self.cut(a, b);
        self.cut(b, a);
    }

    pub fn heal(&self) {
        self.0.cuts.lock().clear();
    }

    pub(crate) fn is_cut(&self, from: &str, to: &str) -> bool {
        self.0.cuts.lock().iter().any(|(a, b)| (a == from || a == "*") && (b == to || b == "*") && from != to)
    }
}
