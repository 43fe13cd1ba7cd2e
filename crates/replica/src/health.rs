//! Whether a node is making progress, for its health and readiness probes.

use std::time::Duration;

use tokio::time::Instant;

const SYNC_LIMIT: Duration = Duration::from_secs(5);
const APPLY_LIMIT: Duration = Duration::from_secs(60);
const HOUSEKEEPING_LIMIT: Duration = Duration::from_secs(10);
/// A node is caught up while it has applied all that was committed this long ago.
const LAG_LIMIT: Duration = Duration::from_secs(5);

/// A count of work done, and of work asked for.
#[derive(Clone, Copy)]
pub(crate) struct Backlog {
    pub done: u64,
    pub wanted: u64,
}

/// What housekeeping has seen of the node's work.
pub(crate) struct Progress {
    last_round: Instant,
    syncing: Stall,
    applying: Stall,
    /// A committed index that is not applied yet, and when this node first knew of it.
    goal: Option<(u64, Instant)>,
    /// The latest moment whose commits have all been applied.
    caught_up_with: Option<Instant>,
}

#[derive(Default)]
struct Stall {
    done: u64,
    since: Option<Instant>,
}

impl Stall {
    fn observe(&mut self, Backlog { done, wanted }: Backlog) {
        let since = self.since.filter(|_| done == self.done).unwrap_or_else(Instant::now);
        *self = Self { done, since: (done < wanted).then_some(since) };
    }

    fn exceeds(&self, limit: Duration) -> bool {
        self.since.is_some_and(|since| since.elapsed() > limit)
    }
}

impl Progress {
    pub fn new() -> Self {
        let (syncing, applying) = Default::default();
        Self { last_round: Instant::now(), syncing, applying, goal: None, caught_up_with: None }
    }

    pub fn observe(&mut self, syncing: Backlog, applying: Backlog) {
        self.last_round = Instant::now();
        self.syncing.observe(syncing);
        self.applying.observe(applying);
    }

    /// Tells whether the node is caught up. `committed` is the cluster's index, if the node is in touch with a leader.
    pub fn compare(&mut self, applied: u64, committed: Option<u64>) -> bool {
        let latest = committed.map(|index| (index, Instant::now()));
        for (index, known_at) in self.goal.into_iter().chain(latest) {
            if applied >= index {
                self.caught_up_with = Some(known_at);
                self.goal = None;
            } else {
                self.goal.get_or_insert((index, known_at));
            }
        }
        self.caught_up_with.is_some_and(|moment| moment.elapsed() < LAG_LIMIT)
    }

    pub fn check(&self) -> Result<(), &'static str> {
        if self.syncing.exceeds(SYNC_LIMIT) {
            Err("a write to the log is not finishing")
        } else if self.applying.exceeds(APPLY_LIMIT) {
            Err("committed entries are not being applied")
        } else if self.last_round.elapsed() > HOUSEKEEPING_LIMIT {
            Err("its housekeeping has stalled")
        } else {
            Ok(())
        }
    }
}
