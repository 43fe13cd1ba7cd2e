//! Carries out writes. Each map has a queue of its own, so planning for one delays no other.
//!
//! A map has one decision in flight at a time. The requests that arrive meanwhile share the next.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use parking_lot::Mutex;
use prost::Message;
use shardwright_host::blocking;
use shardwright_placement::Name;
use shardwright_proto::{
    Code, Error,
    stored::{self, operation::Kind},
    v1::RequestId,
};
use shardwright_replica::Level;
use tokio::sync::oneshot;

use super::replicated::{ReplicatedState, decode_reply};
use crate::{
    failure::{Failure, Result},
    machine::{Applied, Command, Decided, Request, Verdict, decide, position, refusal_for_room},
    policy::{is_heavy, map_of},
    state::retries::refusal,
};

type Waiter = oneshot::Sender<Result<stored::Reply>>;

#[derive(Clone)]
pub(super) struct Writer {
    state: Arc<ReplicatedState>,
    /// A map has an entry while a task works through its requests.
    queues: Arc<Mutex<BTreeMap<Name, Queue>>>,
}

#[derive(Default)]
struct Queue {
    requests: Vec<Request>,
    waiters: Vec<Waiter>,
}

impl Writer {
    pub fn new(state: Arc<ReplicatedState>) -> Self {
        Self { state, queues: Arc::default() }
    }

    /// Carries out an operation, and gives its reply.
    pub async fn write<T: Message + Default>(
        &self,
        actor: &str,
        id: Option<RequestId>,
        operation: Kind,
        load_moves: Option<stored::LoadMoves>,
    ) -> Result<T> {
        let name = Name::new(map_of(&operation))
            .map_err(|error| Error::invalid(format!("{error}; nothing was changed")))?;
        let request =
            Request { operation, id, actor: actor.to_owned(), nonce: self.state.host.random(), load_moves };
        if self.state.replica.level() < Level::THREE {
            if let Some(refusal) =
                refusal_for_room(self.state.replica.require_room().err(), &request.operation)
            {
                return decode_reply(refusal);
            }
            return match self.state.log(Command::operation(request)).await? {
                Applied::Operation(reply) => decode_reply(reply),
                Applied::Decision(_) => unreachable!("an operation was logged"),
            };
        }
        let (waiter, replied) = oneshot::channel();
        {
            let mut queues = self.queues.lock();
            let queue = queues.entry(name.clone()).or_insert_with(|| {
                self.state.host.spawn(self.clone().work_through(name));
                Queue::default()
            });
            queue.requests.push(request);
            queue.waiters.push(waiter);
        }
        decode_reply(replied.await.map_err(|_| shardwright_replica::WriteError::Unknown)??)
    }

    async fn work_through(self, name: Name) {
        let mut queue = Queue::default();
        while self.take_more(&name, &mut queue) {
            match self.decide_and_log(&name, &queue.requests).await {
                Ok(replies) => {
                    queue.requests.drain(..replies.len());
                    for (waiter, reply) in queue.waiters.drain(..replies.len()).zip(replies) {
                        waiter.send(Ok(reply)).ok();
                    }
                }
                Err(failure) => {
                    let error =
                        (!matches!(failure, Failure::NotLeader)).then(|| self.state.to_error(failure));
                    for waiter in std::mem::take(&mut queue).waiters {
                        waiter.send(Err(error.clone().map_or(Failure::NotLeader, Failure::Refused))).ok();
                    }
                }
            }
        }
    }

    /// Tells whether there is anything left to do. If not, the map's next request starts a new task.
    fn take_more(&self, name: &Name, own: &mut Queue) -> bool {
        let mut queues = self.queues.lock();
        if let Some(queue) = queues.get_mut(name) {
            own.requests.append(&mut queue.requests);
            own.waiters.append(&mut queue.waiters);
        }
        if own.requests.is_empty() {
            queues.remove(name);
        }
        !own.requests.is_empty()
    }

    /// Gives the replies to the first few requests, or none if the decision was void.
    async fn decide_and_log(&self, name: &Name, requests: &[Request]) -> Result<Vec<stored::Reply>> {
        let (state, id) = (&self.state, self.state.host.random());
        if !state.local().state.is_ready() {
            state.read().await?;
        }
        let try_deciding = |requests: &[Request]| {
            state.with_trial(name, |trial| {
                let work = || decide(trial, name, requests, id, state.replica.require_room().err());
                let is_heavy = requests.iter().any(|it| is_heavy(&trial.snapshot.state, &it.operation));
                catch_unwind(AssertUnwindSafe(|| if is_heavy { blocking(work) } else { work() })).ok()
            })
        };
        // Deciding changes only a copy, so a request that meets a bug can fail alone.
        let Some(decided) = try_deciding(requests).or_else(|| try_deciding(&requests[..1])) else {
            let error = Error::new(Code::Conflict, "the request met a bug; nothing was changed");
            return Ok(vec![refusal(error.with_help("please report it, with the leader's log"))]);
        };
        let Decided { command, base, map, replies } = decided?;
        let Some(command) = command else {
            return Ok(if position(state.read().await?.state.maps.get(name)) == base {
                replies
            } else {
                Vec::new()
            });
        };
        state.expected.lock().extend(map.map(|map| (id, map)));
        let applied = state.log(command).await;
        state.expected.lock().remove(&id);
        match applied? {
            Applied::Decision(Verdict::Recorded) => Ok(replies),
            Applied::Decision(Verdict::Unsafe(reason)) => {
                tracing::error!(reason, "the replicas refused a decision of this node");
                Err(Error::new(Code::Conflict, format!("{reason}; nothing was changed"))
                    .with_help("this is a bug; please report it")
                    .into())
            }
            _ => state.read().await.map(|_| Vec::new()),
        }
    }
}
