//! Decides when scripts are rehearsed.
//!
//! The scripts that arrive together make a *round*. They are rehearsed in turn, each on top of the one before, and logged
//! as one command. So scripts never conflict with each other, and they share an fsync. Other writes can conflict with
//! them. When that happens, the next rounds hold all other writes back, so that no script starves.
//!
//! A script that turns out to be slow leaves its round, and starts again on a thread of its own.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prost::Message;
use shardwright_host::{Task, has_other_threads};
use shardwright_replica::WriteError;
use tokio::{
    sync::{RwLock, RwLockReadGuard, Semaphore, mpsc, oneshot},
    task::{spawn_blocking, yield_now},
};

use super::rehearsal::{Halt, Rehearsal, Stage};
use crate::{
    job::{Attempt, Job, Outcome},
    lua::{KillSwitch, Limits, Stop},
    machine::{Answer, BATCH_REPLY_BYTES},
    node::StoreNode,
    pb::{self, command::Kind},
    pubsub::Hub,
    resp::Reply,
};

const TIME_LIMIT: Duration = Duration::from_secs(5);
/// A script is slow once it has taken either of these. A round takes no more scripts after that time.
const QUICK_TIME: Duration = Duration::from_millis(25);
const QUICK_STEPS: u64 = 1_000_000;
const MAX_SLOW_SCRIPTS: usize = 4;
const MAX_ROUND_BATCHES: usize = 512;
/// How many rounds hold other writes back after a conflict.
const EXCLUSIVE_ROUNDS: u32 = 32;

pub(crate) struct Scripts {
    pub(super) shared: Arc<Shared>,
    queue: mpsc::UnboundedSender<Submission>,
    slow_turns: Semaphore,
    /// A slow script takes this before its turn, so that no SCRIPT KILL which sees the turn can miss it.
    kill_switch: Mutex<KillSwitch>,
    _task: Task,
}

pub(super) struct Shared {
    pub stage: Stage,
    /// Held by every write on its way through the log: shared, or by one that must not meet any other.
    gate: RwLock<()>,
}

/// Part of one client's pipeline.
type Batch = Arc<[Job]>;
type Submission = (Batch, oneshot::Sender<Verdict>);

/// What a round made of a batch.
enum Verdict {
    Done(Attempt),
    /// The rest are about its first job.
    Halted(Halt),
    Conflict,
    NotReached,
}

/// Which other writes a round holds back.
#[derive(Clone, Copy, PartialEq)]
enum Isolation {
    None,
    Exclusive,
    /// It also makes sure that no write of an earlier leader is still to come.
    AllKeys,
}

/// How long a script may run.
enum Allowance {
    /// Briefly, because others wait behind it.
    Quick,
    /// Up to the limit, or until SCRIPT KILL.
    Full(KillSwitch),
}

/// The scripts of some batches, up to the first that did not finish.
#[derive(Default)]
struct Rehearsed {
    requests: Vec<pb::Request>,
    outcomes: Vec<Outcome>,
    halt: Option<Halt>,
}

impl Scripts {
    pub fn new(node: Arc<StoreNode>, hub: Arc<Hub>) -> Self {
        let host = node.host.clone();
        let shared = Arc::new(Shared {
            stage: Stage { node, hub, interpreters: Default::default() },
            gate: RwLock::new(()),
        });
        let (queue, queued) = mpsc::unbounded_channel();
        let _task = host.task(shared.clone().run_rounds(queued));
        Self {
            shared,
            queue,
            slow_turns: Semaphore::new(MAX_SLOW_SCRIPTS),
            kill_switch: Mutex::default(),
            _task,
        }
    }

    /// Every other write of a client holds this until it is applied.
    pub async fn admit_write(&self) -> RwLockReadGuard<'_, ()> {
        self.shared.gate.read().await
    }

    /// Runs jobs whose keys this node serves.
    pub async fn run(&self, batch: &[Job]) -> Attempt {
        if !self.prepare(batch).await {
            return Attempt::NOT_RUN;
        }
        let (reply, replied) = oneshot::channel();
        self.queue.send((batch.into(), reply)).ok();
        match replied.await {
            Ok(Verdict::Done(attempt)) => attempt,
            Ok(Verdict::Halted(Halt::NeedsAllKeys)) => self.run_alone(&batch[0], Isolation::AllKeys).await,
            Ok(_) => self.run_alone(&batch[0], Isolation::None).await,
            Err(_) => Attempt::Unknown,
        }
    }

    async fn run_alone(&self, job: &Job, mut isolation: Isolation) -> Attempt {
        let killed = self.kill_switch.lock().clone();
        let _turn = self.slow_turns.acquire().await;
        loop {
            let started = tokio::time::Instant::now();
            let round =
                self.shared.round(vec![[job.clone()].into()], isolation, Allowance::Full(killed.clone()));
            isolation = match round.await.pop() {
                Some(Verdict::Done(attempt)) => return attempt,
                Some(Verdict::Halted(Halt::Stopped(stop))) => {
                    return Attempt::Ran(vec![Outcome { took: started.elapsed(), ..self.stopped(stop) }]);
                }
                Some(Verdict::Halted(Halt::NeedsAllKeys)) => Isolation::AllKeys,
                _ if isolation == Isolation::AllKeys => isolation,
                _ => Isolation::Exclusive,
            };
        }
    }

    /// Runs a job that names no key, which any node can. Fails with the slot of the first key that it uses.
    pub async fn run_keyless(&self, job: &Job) -> Result<Outcome, u16> {
        let batch: Batch = [job.clone()].into();
        self.prepare(&batch).await;
        let started = tokio::time::Instant::now();
        let mut rehearsed = self.shared.rehearse(vec![batch.clone()], 0, Allowance::Quick).await;
        if matches!(rehearsed.halt, Some(Halt::Stopped(_))) {
            let killed = self.kill_switch.lock().clone();
            let _turn = self.slow_turns.acquire().await;
            rehearsed = self.shared.rehearse(vec![batch], 0, Allowance::Full(killed)).await;
        }
        match (rehearsed.outcomes.pop(), rehearsed.halt) {
            (Some(outcome), _) => Ok(outcome),
            (_, Some(Halt::NeedsSlot(slot))) => Err(slot),
            (_, Some(Halt::Stopped(stop))) => Ok(Outcome { took: started.elapsed(), ..self.stopped(stop) }),
            _ => Ok(self.stopped(Stop::Interrupted)),
        }
    }

    fn stopped(&self, stop: Stop) -> Outcome {
        self.shared.stage.node.counters.stopped_scripts.inc();
        let error = match stop {
            Stop::Time => "ERR the script ran for longer than the limit of 5 seconds, and wrote nothing",
            Stop::Memory => {
                "ERR the script passed the limit of 128 MiB of memory or 64 MiB of writes, and wrote nothing"
            }
            Stop::Killed => "ERR Script killed by user with SCRIPT KILL.",
            Stop::Interrupted => "ERR the script was interrupted, and wrote nothing",
        };
        Reply::error(error).into()
    }

    /// Stops the slow scripts that this node is running, and tells whether there were any.
    pub fn kill(&self) -> bool {
        let were_any = self.slow_turns.available_permits() < MAX_SLOW_SCRIPTS;
        std::mem::take(&mut *self.kill_switch.lock()).store(true, Relaxed);
        were_any
    }
}

/// Runs `work` on another thread, if there is one.
pub(super) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    if has_other_threads() { spawn_blocking(work).await.ok() } else { Some(work()) }
}

impl Shared {
    async fn run_rounds(self: Arc<Self>, mut queued: mpsc::UnboundedReceiver<Submission>) {
        let mut waiting = VecDeque::new();
        let mut exclusive_rounds = 0u32;
        loop {
            if waiting.is_empty() {
                let Some(first) = queued.recv().await else { return };
                waiting.push_back(first);
            }
            // Scripts that are already on this node's sockets join in.
            yield_now().await;
            waiting.extend(std::iter::from_fn(|| queued.try_recv().ok()));
            let round: Vec<_> = waiting.drain(..waiting.len().min(MAX_ROUND_BATCHES)).collect();
            let isolation = if exclusive_rounds > 0 { Isolation::Exclusive } else { Isolation::None };
            exclusive_rounds = exclusive_rounds.saturating_sub(1);
            let verdicts = self
                .round(round.iter().map(|(batch, _)| batch.clone()).collect(), isolation, Allowance::Quick)
                .await;
            let mut again = VecDeque::new();
            for ((batch, reply), verdict) in round.into_iter().zip(verdicts) {
                match verdict {
                    Verdict::Conflict => exclusive_rounds = EXCLUSIVE_ROUNDS,
                    Verdict::NotReached => {}
                    verdict => {
                        reply.send(verdict).ok();
                        continue;
                    }
                }
                again.push_back((batch, reply));
            }
            again.append(&mut waiting);
            waiting = again;
        }
    }

    /// Rehearses and logs.
    async fn round(
        self: &Arc<Self>,
        batches: Vec<Batch>,
        isolation: Isolation,
        allowance: Allowance,
    ) -> Vec<Verdict> {
        let node = &self.stage.node;
        let not_run = || batches.iter().map(|_| Verdict::Done(Attempt::NOT_RUN)).collect();
        let exclusive = if isolation == Isolation::None { None } else { Some(self.gate.write().await) };
        let Ok(term) = (if isolation == Isolation::AllKeys { node.replica.barrier().await } else { Ok(0) })
        else {
            return not_run();
        };
        let Rehearsed { requests, mut outcomes, mut halt } =
            self.rehearse(batches.clone(), term, allowance).await;
        let rehearsed = requests.len();
        let written = if requests.is_empty() {
            Ok(Answer::Done)
        } else {
            let _shared = if exclusive.is_none() { Some(self.gate.read().await) } else { None };
            node.write(Kind::Requests(pb::Requests { requests })).await
        };
        let is_unknown = match written {
            Ok(Answer::Replies(applied)) => {
                outcomes.truncate(applied.len());
                false
            }
            Ok(_) => false,
            Err(WriteError::Unknown) => true,
            Err(_) => return not_run(),
        };

        let (applied, mut outcomes, mut first) = (outcomes.len(), outcomes.into_iter(), 0);
        let verdict = |batch: &Batch| {
            let start = first;
            first = start + batch.len();
            match start {
                _ if start < applied && is_unknown => Verdict::Done(Attempt::Unknown),
                _ if start < applied => {
                    Verdict::Done(Attempt::Ran(outcomes.by_ref().take(batch.len()).collect()))
                }
                _ if start < rehearsed => {
                    node.counters.script_conflicts.inc();
                    Verdict::Conflict
                }
                _ => match halt.take_if(|_| start == rehearsed) {
                    Some(Halt::NotServed) => Verdict::Done(Attempt::NOT_RUN),
                    Some(halt) => Verdict::Halted(halt),
                    None => Verdict::NotReached,
                },
            }
        };
        batches.iter().map(verdict).collect()
    }

    async fn rehearse(self: &Arc<Self>, batches: Vec<Batch>, term: u64, allowance: Allowance) -> Rehearsed {
        let shared = self.clone();
        // The simulator has no real time, and counts only steps.
        let started = has_other_threads().then(Instant::now);
        let work = move || {
            let Stage { node, .. } = &shared.stage;
            let snapshot = node.published.latest();
            let mut rehearsal = Rehearsal::new(&shared.stage, &snapshot, term);
            let (mut rehearsed, mut bytes) = (Rehearsed::default(), 0);
            let (steps, time, killed) = match allowance {
                Allowance::Quick => (QUICK_STEPS, QUICK_TIME, KillSwitch::default()),
                Allowance::Full(killed) => (u64::MAX, TIME_LIMIT, killed),
            };
            for job in batches.iter().flat_map(|batch| batch.iter()) {
                let deadline = started.map(|_| Instant::now() + time);
                let began = tokio::time::Instant::now();
                match rehearsal.run(job, Limits { steps, deadline, killed: killed.clone() }) {
                    Ok((request, outcome)) => {
                        bytes += request.encoded_len() + outcome.reply.size();
                        rehearsed.requests.push(request);
                        rehearsed.outcomes.push(Outcome { took: began.elapsed(), ..outcome });
                    }
                    Err(Halt::Fault(error)) => {
                        node.replica.fail(error.into());
                        rehearsed.halt = Some(Halt::NotServed);
                    }
                    Err(halt) => rehearsed.halt = Some(halt),
                }
                if rehearsed.halt.is_some()
                    || bytes >= BATCH_REPLY_BYTES
                    || started.is_some_and(|at| at.elapsed() > QUICK_TIME)
                {
                    break;
                }
            }
            rehearsed
        };
        off_thread(work).await.unwrap_or_else(|| Rehearsed {
            halt: Some(Halt::Stopped(Stop::Interrupted)),
            ..Default::default()
        })
    }
}
