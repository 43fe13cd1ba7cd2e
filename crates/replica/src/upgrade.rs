//! Finds out which release each member runs, and raises the cluster's feature level once they all can follow.

use std::{sync::Arc, time::Duration};

use futures::future::{OptionFuture, join_all};
use openraft::ReadPolicy;
use shardwright_host::Bug;
use tokio::time::{Instant, sleep};

use crate::{
    audit::Pace,
    compare::{self, Verdict},
    core::Core,
    error::MemberError,
    level::Level,
    pb, proposer,
    raft::types::{Payload, Peer},
    status::NodeId,
};

/// How long the leader waits for every member to apply a raise.
const APPLY_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What a node says of its binary and its state.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Release {
    pub version: String,
    /// The highest level that its binary knows.
    pub max_level: Level,
    /// The level that it has applied.
    pub level: Level,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemberRelease {
    pub id: NodeId,
    pub address: String,
    /// Its answer, or why it gave none.
    pub release: Result<Release, String>,
}

impl From<&pb::Introduction> for Release {
    fn from(pb::Introduction { release, max_level, level, .. }: &pb::Introduction) -> Self {
        Self { version: release.clone(), max_level: Level::new(*max_level), level: Level::new(*level) }
    }
}

/// Asks every member, learners included. Any node can do this, with or without a leader.
pub(crate) async fn releases(core: &Core) -> Vec<MemberRelease> {
    let ask = async |(&id, peer): (&NodeId, &Peer)| {
        let release = match core.caller.hello(id, &peer.address, pb::Hello::default()).await {
            Ok(answer) if answer.identity.as_ref().is_some_and(|it| it.disk == peer.disk) => {
                Ok((&answer).into())
            }
            Ok(_) => Err("another node answers at its address".to_owned()),
            Err(error) => Err(error.to_string()),
        };
        MemberRelease { id, address: peer.address.clone(), release }
    };
    join_all(core.membership().nodes().map(ask)).await
}

/// Raises the cluster to the highest level that this binary knows. It is safe to repeat. A follower fails with
/// `NotLeader`, but only after it has checked the members, so that it can name a leader that is too old.
pub(crate) async fn finish(core: &Core) -> Result<(), MemberError> {
    let _no_new_members = core.changing_members.lock().await;
    let goal = core.settings.max_level;
    let obstacles: Vec<_> = releases(core).await.iter().filter_map(|member| member.obstacle(goal)).collect();
    if !obstacles.is_empty() {
        return Err(MemberError::Refused(obstacles.join("; ")));
    }
    if !core.status.borrow().is_leader() {
        return Err(MemberError::NotLeader);
    }
    if core.levels.applied() < goal {
        check_rows_are_equal(core).await?;
        proposer::commit(core, Payload::RaiseLevel(goal)).await?;
        tracing::info!(level = goal.number(), "raised the cluster's feature level");
    }

    let deadline = Instant::now() + APPLY_TIMEOUT;
    let is_behind = |member: &MemberRelease| !member.release.as_ref().is_ok_and(|it| it.level >= goal);
    while let Some(member) = releases(core).await.into_iter().find(is_behind) {
        if Instant::now() >= deadline {
            let problem =
                format!("the cluster is at level {goal}, but node {} has not applied that", member.id);
            return Err(MemberError::Unfinished(problem));
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// From level 3 a store logs the rows that a command changed on the leader. Those are right only on the same rows, and a
/// replica that has differed unnoticed would turn them into nonsense. Replicas that are equal here stay equal until the
/// raise, because they now run the same commands with the same release. One that differs is told to refill.
async fn check_rows_are_equal(core: &Core) -> Result<(), MemberError> {
    let (_, hashes) = compare::hashes(core, Pace::Full).await?;
    if let Some((id, error)) = hashes.iter().find_map(|(id, hash)| Some((id, hash.as_ref().err()?))) {
        return Err(MemberError::Unfinished(format!(
            "node {id} could not be compared with the others: {error}"
        )));
    }
    let mut verdict = None;
    Bug::RaiseUnequalReplicas.skips_if(true, || verdict = Some(compare::repair(core, &hashes)));
    match OptionFuture::from(verdict).await {
        None | Some(Verdict::Equal) => Ok(()),
        Some(Verdict::NoMajority) => Err(MemberError::Refused(
            "the nodes have different data, and no majority agrees; restore the right one with `shardwright restore`".to_owned(),
        )),
        Some(Verdict::Refilling(id)) => Err(MemberError::Unfinished(format!(
            "node {id} had other data than the rest of its cluster, and is copying theirs"
        ))),
    }
}

/// A cluster that was at level 1 goes to level 2 as soon as it has a leader.
pub(crate) async fn leave_level_1(core: Arc<Core>) {
    while core.levels.applied() < core.settings.max_level.min(Level::TWO) {
        // A node is at level 1 too until it has applied the entry that says otherwise.
        let leads = core.status.borrow().is_leader();
        if leads
            && core.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.is_ok()
            && core.levels.applied() == Level::ONE
        {
            proposer::commit(&core, Payload::RaiseLevel(Level::TWO)).await.ok();
        }
        sleep(POLL_INTERVAL).await;
    }
}

impl MemberRelease {
    /// Why the cluster cannot be raised to `goal`, if this member is a reason.
    fn obstacle(&self, goal: Level) -> Option<String> {
        let Self { id, address, release } = self;
        match release {
            Ok(release) if release.max_level >= goal => None,
            Ok(release) => Some(format!("node {id} at {address} still runs release {}", release.version)),
            Err(error) => Some(format!("node {id} at {address} cannot be reached: {error}")),
        }
    }
}
