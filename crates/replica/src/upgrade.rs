//! Finds out which release each member runs, and raises the cluster's feature level once they all can follow.

use std::{sync::Arc, time::Duration};

use futures::future::{OptionFuture, join_all};
use openraft::ReadPolicy;
use shardwright_host::Bug;
use shardwright_proto::v1::NodeRelease;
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

/// Asks every member, learners included, for its release and for the level that it has applied. Any node can do this,
/// with or without a leader.
pub(crate) async fn releases(core: &Core) -> Vec<(NodeRelease, Option<Level>)> {
    let ask = async |(&id, peer): (&NodeId, &Peer)| {
        let node = NodeRelease { id, address: peer.address.clone(), ..Default::default() };
        let error = match core.caller.hello(id, &peer.address, pb::Hello::default()).await {
            Ok(it) if it.identity.as_ref().is_some_and(|it| it.disk == peer.disk) => {
                let max_level = Some(Level::new(it.max_level).number());
                return (
                    NodeRelease { release: Some(it.release), max_level, ..node },
                    Some(Level::new(it.level)),
                );
            }
            Ok(_) => "another node answers at its address".to_owned(),
            Err(error) => error.to_string(),
        };
        (NodeRelease { error: Some(error), ..node }, None)
    };
    join_all(core.membership().nodes().map(ask)).await
}

/// Raises the cluster to the highest level that this binary knows. It is safe to repeat. A follower fails with
/// `NotLeader`, but only after it has checked the members, so that it can name a leader that is too old.
pub(crate) async fn finish(core: &Core) -> Result<(), MemberError> {
    let _no_new_members = core.changing_members.lock().await;
    let goal = core.settings.max_level;
    let obstacle = |(it, _): (NodeRelease, _)| match &it.error {
        Some(error) => Some(format!("node {} at {} cannot be reached: {error}", it.id, it.address)),
        None if it.max_level() >= goal.number() => None,
        None => Some(format!("node {} at {} still runs release {}", it.id, it.address, it.release())),
    };
    let obstacles: Vec<_> = releases(core).await.into_iter().filter_map(obstacle).collect();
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
    while let Some((member, _)) = releases(core).await.into_iter().find(|(_, level)| *level < Some(goal)) {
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
