//! Runs a connection's commands on keys, in order, as many at a time as can go together.

use std::{collections::VecDeque, io};

use shardwright_replica::{Txn, WriteError};

use super::{
    routing::{Hold, NO_LEADER, Way, way},
    session::Session,
    shared::Door,
};
use crate::{
    data::Keyspace,
    limits::ARGUMENT_OVERHEAD_BYTES,
    machine::{self, Answer, RUN_REPLY_BYTES, Snapshot},
    pb::{self, command::Kind},
    resp::Reply,
};

const UNKNOWN: &str = "UNKNOWN the write was not confirmed by a quorum, and may or may not have taken effect";
const OVERLOADED: &str = "ERR too many writes are waiting; this one was not applied";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effect {
    Reads,
    Writes,
    /// The request's arguments are the keys to watch. It never shares a lot with a write.
    Watches,
}

pub(super) struct Job {
    pub request: pb::Request,
    pub effect: Effect,
    /// The replies of a transaction's commands that need no data, each with its place.
    pub local_replies: Vec<(usize, Reply)>,
}

impl Job {
    pub fn new(slot: u16, args: Vec<bytes::Bytes>, effect: Effect) -> Self {
        Self {
            request: pb::Request { slot: slot.into(), args, ..Default::default() },
            effect,
            local_replies: Vec::new(),
        }
    }

    fn slot(&self) -> u16 {
        self.request.slot as u16
    }

    fn complete(self, mut reply: Reply) -> Reply {
        if let Reply::Array(replies) = &mut reply
            && !self.local_replies.is_empty()
        {
            let mut logged = std::mem::take(replies).into_iter();
            for (place, local) in self.local_replies {
                replies.extend(logged.by_ref().take(place - replies.len()).chain([local]));
            }
            replies.extend(logged);
        }
        reply
    }
}

impl Door {
    /// Answers some of the first jobs, at least one, and takes them off the queue.
    pub(super) async fn run_jobs(
        &self,
        session: &mut Session,
        jobs: &mut VecDeque<Job>,
        hold: &mut Hold,
    ) -> Vec<Reply> {
        loop {
            let (first, count) = self.next_lot(session, jobs);
            let reason = match first {
                Way::Moved(moved) => return Self::turn_away(session, jobs, moved),
                Way::Hold(reason) => reason,
                Way::Here => {
                    let lot = &jobs.make_contiguous()[..count];
                    let replies = match lot.iter().rposition(|job| job.effect == Effect::Writes) {
                        Some(last) => self.write_lot(&lot[..=last]).await,
                        None => self.read_lot(session, lot).await,
                    };
                    if !replies.is_empty() {
                        return jobs
                            .drain(..replies.len())
                            .zip(replies)
                            .map(|(job, reply)| job.complete(reply))
                            .collect();
                    }
                    NO_LEADER
                }
            };
            if !hold.wait(self).await {
                return Self::turn_away(session, jobs, Reply::error(reason));
            }
        }
    }

    fn turn_away(session: &mut Session, jobs: &mut VecDeque<Job>, reply: Reply) -> Vec<Reply> {
        session.turned_away.extend(jobs.pop_front().map(|job| (job.slot(), reply.clone())));
        vec![reply]
    }

    pub(super) fn way(&self, session: &Session, snapshot: &Snapshot, slot: u16) -> Way {
        match session.turned_away.get(&slot) {
            Some(reply) => Way::Moved(reply.clone()),
            None => way(&snapshot.state, &self.settings.group, &self.replica.status(), slot),
        }
    }

    /// The way of the first job, and how many jobs from the first on run here.
    fn next_lot(&self, session: &Session, jobs: &VecDeque<Job>) -> (Way, usize) {
        let snapshot = self.published.latest();
        let mut ways = jobs.iter().map(|job| self.way(session, &snapshot, job.slot()));
        match ways.next() {
            Some(Way::Here) => (Way::Here, 1 + ways.take_while(|way| matches!(way, Way::Here)).count()),
            other => (other.unwrap_or(Way::Hold(NO_LEADER)), 0),
        }
    }

    /// Gives no reply for the jobs that certainly did not run. Reads among the writes go through the log too.
    async fn write_lot(&self, lot: &[Job]) -> Vec<Reply> {
        let requests = lot.iter().map(|job| job.request.clone()).collect();
        match self.write(Kind::Requests(pb::Requests { requests })).await {
            Ok(Answer::Replies(replies)) => replies,
            Err(WriteError::NotLeader) => Vec::new(),
            Err(WriteError::Overloaded) => vec![Reply::error(OVERLOADED); lot.len()],
            _ => {
                self.unknown_outcomes.inc_by(lot.len() as u64);
                vec![Reply::error(UNKNOWN); lot.len()]
            }
        }
    }

    async fn read_lot(&self, session: &mut Session, lot: &[Job]) -> Vec<Reply> {
        let read = self.read(|snapshot, local_now| {
            let (mut txn, mut replies, mut bytes) =
                (Txn::new(snapshot.rows.clone()), Vec::with_capacity(lot.len()), 0);
            for job in lot {
                let (reply, needs_later_time) = match job.effect {
                    Effect::Watches => match watch(snapshot, &mut txn, local_now, job, session)? {
                        Some(needs_later_time) => (Reply::OK, needs_later_time),
                        None => break,
                    },
                    _ => match machine::run(
                        &snapshot.state,
                        &mut txn,
                        snapshot.unix_millis,
                        local_now,
                        &job.request,
                    )? {
                        Some(ran) => (ran.reply, ran.needs_later_time),
                        None => break,
                    },
                };
                if needs_later_time {
                    return Ok(None);
                }
                bytes += reply.size();
                replies.push(reply);
                if bytes >= RUN_REPLY_BYTES {
                    break;
                }
            }
            Ok(Some(replies))
        });
        read.await.unwrap_or_default()
    }

    /// A linearizable read, or `None` if this node cannot prove that it leads.
    ///
    /// `look` gets the local time, and gives `None` if it met a key that has expired by that time and not yet by the
    /// log's. The time is then committed, so that the key stays expired whatever clock comes next, and it looks again.
    pub(super) async fn read<T>(
        &self,
        mut look: impl FnMut(&Snapshot, u64) -> io::Result<Option<T>>,
    ) -> Option<T> {
        self.replica.barrier().await.ok()?;
        if let Some(found) = self.or_fail(look(&self.published.latest(), self.host.unix_millis()))? {
            return Some(found);
        }
        self.write(Kind::Requests(pb::Requests::default())).await.ok()?;
        self.or_fail(look(&self.published.latest(), 0))?
    }
}

/// Gives `None` if the shard is not served here, and otherwise whether the time must be committed first.
fn watch(
    snapshot: &Snapshot,
    txn: &mut Txn,
    local_now: u64,
    job: &Job,
    session: &mut Session,
) -> io::Result<Option<bool>> {
    let Some((_, shard)) = snapshot.state.shard_of(job.slot()) else { return Ok(None) };
    let Some(areas) = shard.served() else { return Ok(None) };
    let mut space = Keyspace::new(txn, areas.keys, snapshot.unix_millis.max(areas.clock_floor));
    space.local_now = local_now.max(space.now);
    for key in &job.request.args {
        let entry = space.entry(key).map_err(|failure| io::Error::other(format!("{failure:?}")))?;
        if space.needs_later_time {
            return Ok(Some(true));
        }
        let seen = pb::Watch {
            key: key.to_vec().into(),
            area: areas.keys,
            version: space.version(&entry)?,
            epoch: shard.serving,
        };
        session.watched.keys.entry(seen.key.clone()).or_insert_with(|| {
            session.watched.bytes += key.len() + 4 * ARGUMENT_OVERHEAD_BYTES;
            seen
        });
    }
    Ok(Some(false))
}
