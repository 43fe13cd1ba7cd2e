//! Limits the harm done by a node that starts from an older copy of its directory, as after a rollback of its machine.
//!
//! Such a node has forgotten entries that it acknowledged, and cannot know that by itself. It catches up like any slow
//! follower. The danger is an election before then: with a node that never had those entries, it makes a majority that
//! lacks committed writes. There are two defences.
//!
//! - A node asks the others what they know to be committed when it starts, and hears it from any leader. It neither votes
//!   for a candidate that lacks that entry, nor stands while it lacks it. No such candidate could have won rightly.
//! - If nobody could tell it, and a leader without those entries is elected, then a node that has them stops instead of
//!   following. Its directory is the one to restore from.

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use futures::future::join_all;
use parking_lot::Mutex;

use crate::{
    caller::Caller,
    pb,
    raft::{
        log::Log,
        types::{LogId, Membership},
    },
};

/// Decides which candidates this node may support, itself included.
#[derive(Default)]
pub(crate) struct VoteGuard {
    has_asked: AtomicBool,
    /// The last entry that any node is known to have seen committed.
    committed: Mutex<Option<LogId>>,
}

impl VoteGuard {
    pub fn committed(&self) -> Option<LogId> {
        *self.committed.lock()
    }

    pub fn learn(&self, committed: Option<LogId>) {
        let mut known = self.committed.lock();
        *known = committed.max(*known);
    }

    /// Asks each member once. Until this has returned, the node supports no candidate.
    pub async fn ask(&self, caller: &Caller, me: &pb::Identity, members: &Membership) {
        let others = members.nodes().filter(|&(&id, _)| id != me.node);
        let asking = others.map(|(&id, peer)| caller.hello(id, &peer.address, pb::Hello::default()));
        for answer in join_all(asking).await.into_iter().flatten() {
            if answer.identity.is_some_and(|it| it.cluster == me.cluster) {
                self.learn(answer.committed.map(Into::into));
            }
        }
        self.has_asked.store(true, Relaxed);
    }

    /// Fails unless a candidate whose log ends at `last` may be supported.
    pub fn check(&self, last: Option<LogId>) -> io::Result<()> {
        if !self.has_asked.load(Relaxed) {
            return Err(io::Error::other("it is still starting"));
        }
        if last < self.committed() {
            return Err(io::Error::other("the candidate lacks committed entries"));
        }
        Ok(())
    }
}

/// Whether the sender of `append` leads a history that lacks entries which this node holds as committed.
pub(crate) fn append_diverges(log: &Log, append: &pb::Append) -> io::Result<bool> {
    let leader = append.vote.unwrap_or_default();
    let marks = log.marks();
    let own = marks.vote.unwrap_or_default();
    // A term has one leader, and a leader that restarts needs a new term. Otherwise two different entries could have the
    // same id.
    let is_second_leader = own.committed && own.term == leader.term && own.node != leader.node
        || marks
            .followed
            .is_some_and(|it| it.term == leader.term && ![0, it.process].contains(&append.process));
    // A deposed leader may have entries that were never committed, so only what it calls committed is evidence.
    let sent = || append.entries.iter().filter_map(|entry| entry.id);
    let last_overlapping = sent().rfind(|id| log.committed().is_some_and(|held| id.index <= held.index));
    let in_its_log = [append.previous, last_overlapping, sent().next_back()]
        .into_iter()
        .filter(|_| leader.term >= own.term);
    Ok(is_second_leader || any_contradicts(log, in_its_log.chain([append.committed]).flatten())?)
}

/// The same for a snapshot, all of which is committed.
pub(crate) fn snapshot_diverges(log: &Log, snapshot: &pb::Applied) -> io::Result<bool> {
    any_contradicts(log, snapshot.term_starts.iter().copied().chain(snapshot.last))
}

/// Whether any of these entries cannot be in one log with those that `log` holds as committed.
fn any_contradicts(log: &Log, entries: impl Iterator<Item = pb::LogId>) -> io::Result<bool> {
    let Some(held) = log.committed().map(pb::LogId::from) else { return Ok(false) };
    for entry in entries {
        // Terms never fall along a log.
        let is_out_of_order = entry.index <= held.index && entry.term > held.term
            || entry.index >= held.index && entry.term < held.term;
        // A log that has the committed entry has the right entries before it, too.
        let differs = entry.index < held.index
            && entry.term < held.term
            && log.term_at(held.index)? == Some(held.term)
            && log.term_at(entry.index)?.is_some_and(|term| term != entry.term);
        if is_out_of_order || differs {
            return Ok(true);
        }
    }
    Ok(false)
}
