//! Clients put unique jobs in a list and in a sorted set and take them out, with plain commands, blocking commands and
//! scripts. The scripts read and then write, so they go wrong if anything comes in between.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures::future::join_all;
use porcupine_rs::Model;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep};

use super::linearizable::{Clock, NEVER, Timed, is_linearizable};
use crate::{
    guarantee,
    redis::{ClusterClient, Value},
};

const CLIENTS: u64 = 4;
/// The checker tries each blocking pop with an unknown outcome in every place, so a key gets no more after these.
const MAX_UNKNOWN_POPS: usize = 4;
const PUSH_BY_SCRIPT: &str =
    "local ahead = redis.call('llen', KEYS[1]) redis.call('rpush', KEYS[1], ARGV[2]) return ahead + 1";
/// It declares another key of the same slot, so nothing keeps other writes off the list while it runs.
const POP_BY_SCRIPT: &str =
    "local job = redis.call('lindex', ARGV[1], 0) redis.call('ltrim', ARGV[1], 1, -1) return job";
const ADD_BY_SCRIPT: &str =
    "redis.call('zadd', KEYS[1], ARGV[1], ARGV[2]) return redis.call('zrank', KEYS[1], ARGV[2]) + 1";
const POP_LOWEST_BY_SCRIPT: &str = "local job = redis.call('zrange', KEYS[1], 0, 0)[1] if job then redis.call('zrem', KEYS[1], job) end return job";

/// A job is a number. In the sorted set it is its own score.
type Job = u64;

#[derive(Debug, Clone)]
enum Call {
    /// To the end of the list, with the length after it.
    Push(Job, usize),
    /// To the sorted set, with its place counted from 1 if the reply gave that.
    Add(Job, Option<usize>),
    Pop(Option<Job>),
    /// A pop whose outcome is unknown.
    MaybePop,
    Read(Vec<Job>),
}

pub struct QueueHistory {
    /// The list and the sorted set.
    keys: [(String, RefCell<Vec<Timed<Call>>>); 2],
    clock: Clock,
    is_over: Cell<bool>,
}

impl QueueHistory {
    /// No key that starts with `prefix` may exist yet.
    pub fn new(prefix: &str) -> Self {
        let keys = ["list", "zset"].map(|kind| (format!("{prefix}{kind}"), RefCell::default()));
        Self { keys, clock: Clock::default(), is_over: Cell::new(false) }
    }

    /// Runs the clients, each pausing for up to `pause` between calls, until [`QueueHistory::stop`].
    pub async fn run(&self, connect: impl Fn() -> ClusterClient, seed: u64, pause: Duration) {
        let mut rng = SmallRng::seed_from_u64(seed);
        join_all((0..CLIENTS).map(|id| self.client(connect(), id, SmallRng::from_rng(&mut rng), pause)))
            .await;
    }

    pub fn stop(&self) {
        self.is_over.set(true);
    }

    pub fn calls(&self) -> usize {
        self.keys.iter().map(|(_, calls)| calls.borrow().len()).sum()
    }

    async fn client(&self, mut redis: ClusterClient, id: u64, mut rng: SmallRng, pause: Duration) {
        for number in (1..).take_while(|_| !self.is_over.get()) {
            let (place, started) = (rng.random_range(0..2), Instant::now());
            let ((key, calls), is_list) = (&self.keys[place], place == 0);
            let job: Job = (rng.random_range(1..10u64) * 1_000_000 + number) * CLIENTS + id;
            let (began, text) = (self.clock.tick(), job.to_string());
            let mut once = async |command: &[&str]| {
                let once = ["ONCE", &format!("{key}-{id}"), &number.to_string()].map(str::to_owned);
                redis
                    .call_on(
                        key.as_bytes(),
                        &once
                            .into_iter()
                            .chain(command.iter().map(|&word| word.to_owned()))
                            .collect::<Vec<_>>(),
                    )
                    .await
            };
            let may_block = calls.borrow().iter().filter(|it| it.ended == NEVER).count() < MAX_UNKNOWN_POPS;
            let call = match (rng.random_range(0..6), is_list) {
                (0, true) => Some(Call::Push(job, count(&once(&["RPUSH", key, &text]).await))),
                (1, true) => Some(Call::Push(
                    job,
                    count(&once(&["EVAL", PUSH_BY_SCRIPT, "1", key, &text, &text]).await),
                )),
                (0, false) => {
                    (count(&once(&["ZADD", key, &text, &text]).await) == 1).then_some(Call::Add(job, None))
                }
                (1, false) => Some(Call::Add(
                    job,
                    Some(count(&once(&["EVAL", ADD_BY_SCRIPT, "1", key, &text, &text]).await)),
                )),
                (2, true) => {
                    Some(popped(&once(&["EVAL", POP_BY_SCRIPT, "1", &format!("{{{key}}}"), key]).await))
                }
                (2, false) => Some(popped(&once(&["EVAL", POP_LOWEST_BY_SCRIPT, "1", key]).await)),
                (3, _) if may_block => match redis
                    .try_call(key.as_bytes(), &[if is_list { "BLPOP" } else { "BZPOPMIN" }, key, "0.3"])
                    .await
                {
                    Some(reply) => (reply != "-CLUSTERDOWN").then(|| popped(&reply)),
                    None => Some(Call::MaybePop),
                },
                (3, _) => Some(popped(&once(&[if is_list { "LPOP" } else { "ZPOPMIN" }, key]).await)),
                _ => Some(self.read(&mut redis, place).await),
            };
            let ended = if matches!(call, Some(Call::MaybePop)) { NEVER } else { self.clock.tick() };
            calls.borrow_mut().extend(call.map(|call| Timed { call, began, ended }));
            sleep(pause.mul_f64(rng.random()).saturating_sub(started.elapsed())).await;
        }
    }

    async fn read(&self, redis: &mut ClusterClient, place: usize) -> Call {
        let reply = redis.call(&[["LRANGE", "ZRANGE"][place], &self.keys[place].0, "0", "-1"]).await;
        assert_eq!(reply.error(), None, "a read failed");
        Call::Read(reply.items().iter().filter_map(job_in).collect())
    }

    /// Call it once the clients have stopped.
    pub async fn check(&self, redis: &mut ClusterClient) {
        for (place, (key, calls)) in self.keys.iter().enumerate() {
            let (began, call) = (self.clock.tick(), self.read(redis, place).await);
            calls.borrow_mut().push(Timed { call, began, ended: self.clock.tick() });
            let holds = is_linearizable::<Queue>(calls.borrow().iter().cloned());
            guarantee!("linearizable queues", holds, "no order fits {key}: {:.3000}", format!("{calls:?}"));
        }
    }
}

fn count(reply: &Value) -> usize {
    reply.integer().unwrap_or_else(|| panic!("a push gave {reply:?}")) as usize
}

fn job_in(reply: &Value) -> Option<Job> {
    String::from_utf8_lossy(reply.bytes()?).parse().ok()
}

/// The job is the reply, or comes last in it, as itself or as its score.
fn popped(reply: &Value) -> Call {
    assert_eq!(reply.error(), None, "a pop failed");
    Call::Pop(job_in(reply.items().last().unwrap_or(reply)))
}

#[derive(Clone)]
struct Queue;

impl Model for Queue {
    type State = Vec<Job>;
    type Op = Call;
    type Metadata = ();

    fn init() -> Vec<Job> {
        Vec::new()
    }

    fn step(jobs: &Vec<Job>, call: &Call) -> (bool, Vec<Job>) {
        let with = |job, at| [&jobs[..at], &[job], &jobs[at..]].concat();
        let rest = || jobs.get(1..).unwrap_or_default().to_vec();
        match *call {
            Call::Push(job, len) => (len == jobs.len() + 1, with(job, jobs.len())),
            Call::Add(job, place) => {
                let at = jobs.partition_point(|&other| other < job);
                (place.is_none_or(|place| place == at + 1), with(job, at))
            }
            Call::Pop(job) => (job.as_ref() == jobs.first(), rest()),
            Call::MaybePop => (true, rest()),
            Call::Read(ref seen) => (seen == jobs, jobs.clone()),
        }
    }
}

#[test]
fn jobs_that_are_lost_repeated_or_out_of_order_are_caught() {
    use Call::*;
    let holds = |calls: &[Call]| {
        let timed = |(at, call): (i64, &Call)| Timed {
            call: call.clone(),
            began: 2 * at,
            ended: if matches!(call, MaybePop) { NEVER } else { 2 * at + 1 },
        };
        is_linearizable::<Queue>((0..).zip(calls).map(timed))
    };
    assert!(
        holds(&[Push(2, 1), Push(1, 2), Pop(Some(2)), Read(vec![1])])
            && holds(&[Add(2, None), Add(1, Some(1)), Pop(Some(1))])
    );
    assert!(holds(&[Push(1, 1), MaybePop, Read(vec![])]) && holds(&[Push(1, 1), MaybePop, Read(vec![1])]));
    assert!(!holds(&[Push(1, 1), Read(vec![])]) && !holds(&[Push(1, 1), Pop(Some(1)), Pop(Some(1))]));
    assert!(!holds(&[Push(2, 1), Push(1, 2), Pop(Some(1))]) && !holds(&[Push(1, 1), Push(2, 1)]));
}
