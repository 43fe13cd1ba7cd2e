//! Finds out which release each member runs, and raises the cluster's feature level once they all can follow.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::{
    NodeId,
    core::Core,
    error::{MemberError, WriteError},
    level::Level,
    pb, proposer,
    raft::types::{Payload, Peer},
};

/// The one release that does not say which it is.
pub const FIRST_RELEASE: &str = "0.1.0";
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
        let version = if release.is_empty() { FIRST_RELEASE } else { release };
        Self { version: version.to_owned(), max_level: Level::new(*max_level), level: Level::new(*level) }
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
        proposer::commit(core, Payload::RaiseLevel(goal)).await.map_err(|error| match error {
            WriteError::NotLeader => MemberError::NotLeader,
            error => MemberError::Unfinished(error.to_string()),
        })?;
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
