//! Changes a cluster's members, on its leader.
//!
//! Each change is a series of steps that skips what is already done, so an interrupted one is finished by asking
//! for it again. A new node votes only once it has caught up, and no step leaves the voters without a majority
//! that answers.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use openraft::{
    ChangeMembers, RaftMetrics, ServerState,
    errors::{ClientWriteError, RaftError},
};
use shardwright_proto::v1;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    core::Core,
    error::MemberError,
    level::Level,
    pb,
    raft::{
        state::read_applied,
        types::{LogId, Peer, Types},
    },
    status::{Member, NodeId},
};

const STEP_TIMEOUT: Duration = Duration::from_secs(5);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MemberChange {
    /// Adds an empty `--learner` node, and makes it a voter once it has caught up.
    Add(NodeId, String),
    Remove(NodeId),
    /// Adds `new`, and swaps it for `old` in one step once it has caught up.
    Replace {
        old: NodeId,
        new: NodeId,
        address: String,
    },
    /// Records that a member, with the same data directory, now listens elsewhere.
    SetAddress(NodeId, String),
    TransferLeader(NodeId),
}

fn stored_through(metrics: &RaftMetrics<Types>, node: NodeId) -> Option<u64> {
    metrics.replication.as_ref()?.get(&node)?.map(|id| id.index)
}

fn refuse<T>(reason: String) -> Result<T, MemberError> {
    Err(MemberError::Refused(reason))
}

/// Each member. Only a leader knows how they are.
pub(crate) fn report(core: &Core, full: &[NodeId]) -> Vec<v1::Member> {
    let metrics = core.raft_metrics();
    let (leads, members) = (metrics.state == ServerState::Leader, core.status.borrow().members.clone());
    let lag =
        |id| metrics.last_log_index.unwrap_or(0).saturating_sub(stored_through(&metrics, id).unwrap_or(0));
    let report = |Member { id, address, voter, .. }| v1::Member {
        id,
        address,
        voter,
        reachable: leads.then(|| core.reaches(&metrics, id)),
        lag: leads.then(|| lag(id)),
        disk_nearly_full: full.contains(&id),
        clock_skew_ms: core.clock.skew_of(id).filter(|_| leads),
        repaired_at_ms: match id == metrics.id {
            true => Some(core.repaired_at_ms),
            false => core.followers.repaired_at_ms(id),
        }
        .filter(|&at| leads && at > 0),
    };
    members.into_iter().map(report).collect()
}

pub(crate) async fn change(core: &Core, change: MemberChange) -> Result<(), MemberError> {
    let _one_at_a_time = core.changing_members.lock().await;
    if !core.status.borrow().is_leader() {
        return Err(MemberError::NotLeader);
    }
    let known = |id| core.membership().get_node(&id).cloned().ok_or(MemberError::NoSuchMember(id));
    match change {
        MemberChange::Add(id, address) => {
            add_learner(core, id, address).await?;
            set_voters(core, Some(id), None).await
        }
        MemberChange::Remove(id) => {
            known(id)?;
            set_voters(core, None, Some(id)).await
        }
        MemberChange::Replace { old, new, .. } if old == new => {
            refuse(format!("a replacement needs a new id, because node {old} may have voted"))
        }
        MemberChange::Replace { old, new, address } => {
            known(old).or_else(|missing| known(new).or(Err(missing)))?;
            add_learner(core, new, address).await?;
            set_voters(core, Some(new), Some(old)).await
        }
        MemberChange::SetAddress(id, address) => {
            let peer = known(id)?;
            if identify(core, id, &address, 0).await? != peer.disk {
                return refuse(format!(
                    "the node at {address} does not have the data directory of member {id}"
                ));
            }
            commit(core, ChangeMembers::SetNodes(BTreeMap::from([(id, Peer { address, ..peer })]))).await
        }
        MemberChange::TransferLeader(id) => {
            known(id)?;
            transfer(core, id).await
        }
    }
}

/// The disk id of node `id` of this cluster at `address`. With an `invitation`, an empty learner joins first.
async fn identify(core: &Core, id: NodeId, address: &str, invitation: u64) -> Result<u64, MemberError> {
    let (purpose, lineage) = (&core.settings.purpose, core.identity.get().lineage);
    // It may have been started only a moment ago.
    let deadline = Instant::now() + STEP_TIMEOUT;
    let hello = async |invitation| loop {
        match core
            .caller
            .hello(id, address, pb::Hello { invitation, purpose: purpose.clone(), lineage })
            .await
        {
            Ok(introduction) => break Ok(introduction),
            Err(_) if Instant::now() < deadline => sleep(POLL_INTERVAL * 10).await,
            Err(error) => {
                break refuse(format!(
                    "cannot reach node {id} at {address}: {error}. Start it first, and give its --listen address"
                ));
            }
        }
    };
    let pb::Introduction { release: version, max_level, .. } = hello(0).await?;
    let level = core.levels.format();
    if Level::new(max_level) < level {
        return refuse(format!(
            "node {id} at {address} runs release {version}, which is too old for this cluster's feature level, \
             {level}. Start it with the new release"
        ));
    }
    let found = hello(invitation).await?.identity.unwrap_or_default();
    if found.node != id || found.purpose != *purpose {
        return refuse(format!(
            "{address} is node {} of the {}, not node {id} of the {purpose}",
            found.node, found.purpose
        ));
    }
    if found.cluster != core.identity.cluster() {
        return refuse(format!(
            "the node at {address} is not of this cluster. Start it empty, with --learner"
        ));
    }
    Ok(found.disk)
}

async fn add_learner(core: &Core, id: NodeId, address: String) -> Result<(), MemberError> {
    match core.membership().get_node(&id) {
        Some(peer) if peer.address != address => {
            return refuse(format!("there already is a member {id}, at {}. Choose another id", peer.address));
        }
        Some(_) => {}
        None => {
            let disk = identify(core, id, &address, core.identity.cluster()).await?;
            force_snapshot(core).await?;
            commit(
                core,
                ChangeMembers::AddNodes(BTreeMap::from([(id, Peer { address, disk, ..Peer::default() })])),
            )
            .await?;
        }
    }
    let goal = core.raft_metrics().last_log_index;
    let caught_up =
        until(core, CATCH_UP_TIMEOUT, |now| stored_through(now, id) >= goal && core.reaches(now, id));
    caught_up
        .await
        .ok_or_else(|| MemberError::Unfinished(format!("node {id} is a learner, and still catching up")))
}

/// Restored and ingested rows came from no log entry. Once the log has lost that part, a new node gets them in a snapshot.
async fn force_snapshot(core: &Core) -> Result<(), MemberError> {
    let applied =
        read_applied(&core.disk.view()).map_err(|error| MemberError::Unfinished(error.to_string()))?;
    let reaches = |id: Option<LogId>| id.is_some_and(|id| id.index >= applied.ingest_index);
    if reaches(core.raft_metrics().purged) {
        return Ok(());
    }
    core.raft.trigger().snapshot().await.ok();
    until(core, STEP_TIMEOUT, |now| reaches(now.snapshot)).await;
    core.raft.trigger().purge_log(applied.ingest_index).await.ok();
    let purged = until(core, STEP_TIMEOUT, |now| reaches(now.purged)).await;
    purged.ok_or_else(|| MemberError::Unfinished("the leader is still taking a snapshot".to_owned()))
}

async fn set_voters(core: &Core, add: Option<NodeId>, remove: Option<NodeId>) -> Result<(), MemberError> {
    let membership = core.membership();
    let voters: BTreeSet<_> = membership.voter_ids().chain(add).filter(|&id| Some(id) != remove).collect();
    if voters.is_empty() {
        return refuse("that is the cluster's last voter".to_owned());
    }
    let down =
        |now: &RaftMetrics<Types>| voters.iter().filter(|&&id| !core.reaches(now, id)).collect::<Vec<_>>();
    // A leader that has only just been elected may not have heard from every member yet.
    if until(core, core.settings.silence_limit() * 2, |now| 2 * down(now).len() < voters.len())
        .await
        .is_none()
    {
        let down = down(&core.raft_metrics());
        let voters: Vec<_> = voters.iter().collect();
        return refuse(format!(
            "that would lose the quorum: of the voters {voters:?}, {down:?} cannot be reached"
        ));
    }
    if remove == Some(core.identity.node) {
        // The next leader removes this node, so that the cluster is never without one.
        transfer_to_best_voter(core).await?;
        return Err(MemberError::NotLeader);
    }
    if !membership.voter_ids().eq(voters.iter().copied()) || membership.get_joint_config().len() > 1 {
        commit(core, ChangeMembers::ReplaceAllVoters(voters)).await?;
    }
    match remove.filter(|id| core.membership().non_write_voter_ids().any(|learner| learner == *id)) {
        Some(learner) => commit(core, ChangeMembers::RemoveNodes(BTreeSet::from([learner]))).await,
        None => Ok(()),
    }
}

async fn commit(core: &Core, change: ChangeMembers<NodeId, Peer>) -> Result<(), MemberError> {
    let id = match timeout(STEP_TIMEOUT, core.raft.change_membership(change, false)).await {
        Ok(Ok(applied)) => Some(applied.log_id),
        Ok(Err(RaftError::APIError(ClientWriteError::ForwardToLeader(_)))) => {
            return Err(MemberError::NotLeader);
        }
        Ok(Err(error)) => return Err(MemberError::Unfinished(error.to_string())),
        Err(_) => return Err(MemberError::Unfinished("a quorum has not confirmed the change".to_owned())),
    };
    until(core, STEP_TIMEOUT, |now| *now.membership_config.log_id() >= id).await;
    Ok(())
}

async fn transfer(core: &Core, to: NodeId) -> Result<(), MemberError> {
    let metrics = core.raft_metrics();
    if to == metrics.id {
        return Ok(());
    }
    if !core.membership().voter_ids().any(|id| id == to) {
        return refuse(format!("node {to} is a learner, and cannot lead"));
    }
    // Writes stop until the transfer ends, so it only starts with a node that can finish it at once.
    let caught_up = |now: &RaftMetrics<Types>| stored_through(now, to) >= metrics.last_log_index;
    if !core.reaches(&metrics, to)
        || until(core, core.settings.silence_limit() * 3, caught_up).await.is_none()
    {
        return refuse(format!("node {to} cannot be reached or is behind, so it cannot lead now"));
    }
    core.raft.trigger().transfer_leader(to).await.ok();
    let moved = until(core, core.settings.silence_limit() * 6, |now| now.current_leader == Some(to)).await;
    moved.ok_or_else(|| MemberError::Unfinished(format!("node {to} has not taken over")))
}

/// Passes leadership to the voter with the most entries, if this node leads and there is another.
pub(crate) async fn transfer_to_best_voter(core: &Core) -> Result<(), MemberError> {
    let metrics = core.raft_metrics();
    let others =
        metrics.membership_config.voter_ids().filter(|&id| id != metrics.id && core.reaches(&metrics, id));
    match others.max_by_key(|&id| stored_through(&metrics, id)) {
        Some(successor) if metrics.state == ServerState::Leader => transfer(core, successor).await,
        _ => Ok(()),
    }
}

/// What a leader puts right unasked: a change of voters that its predecessor left half done, the addresses of members
/// that it has found elsewhere, and its own address when it is the only member.
pub(crate) async fn repair(core: Arc<Core>) {
    loop {
        sleep(core.settings.silence_limit()).await;
        let (true, Ok(_idle)) = (core.status.borrow().is_leader(), core.changing_members.try_lock()) else {
            continue;
        };
        let membership = core.membership();
        let me = membership.get_node(&core.identity.node).cloned().unwrap_or_default();
        let address = core.settings.address.clone();
        let moved = |(&id, peer): (&NodeId, &Peer)| {
            let address = core.moved.lock().get(&id).cloned().filter(|address| *address != peer.address)?;
            Some((id, Peer { address, ..peer.clone() }))
        };
        let moved: BTreeMap<_, _> = membership.nodes().filter_map(moved).collect();
        let change = match &membership.get_joint_config()[..] {
            [_, goal] => ChangeMembers::ReplaceAllVoters(goal.clone()),
            _ if !moved.is_empty() => {
                tracing::info!(nodes = ?moved.keys(), "recording the new addresses that --bootstrap lists");
                ChangeMembers::SetNodes(moved)
            }
            _ if membership.nodes().count() == 1 && me.address != address => {
                ChangeMembers::SetNodes(BTreeMap::from([(core.identity.node, Peer { address, ..me })]))
            }
            _ => continue,
        };
        commit(&core, change).await.ok();
    }
}

async fn until(core: &Core, limit: Duration, holds: impl Fn(&RaftMetrics<Types>) -> bool) -> Option<()> {
    let polling = async {
        while !holds(&core.raft_metrics()) {
            sleep(POLL_INTERVAL).await;
        }
    };
    timeout(limit, polling).await.ok()
}
