//! Requests about the controller's own Raft cluster: members, upgrades, the clock, audits and backups.

use futures::Stream;
use shardwright_proto::{
    Code, Error,
    access::{Caller, Need},
    v1::*,
};
use shardwright_replica::{WriteError, api};

use super::{
    dispatch::{Handle, Service, needs},
    watch::Streamed,
};
use crate::failure::{Failure, Result};

fn not_leader_or(error: Error) -> Failure {
    if error.code == Code::Unavailable { Failure::NotLeader } else { error.into() }
}

impl Handle for ClusterRequest {
    needs!(ReadCluster);

    /// With no leader, a node answers from its own view, because that is when an operator most needs an answer.
    fn answer_anywhere(&self, service: &Service) -> Option<Result<Cluster>> {
        let leaderless = service.node().status().leader.is_none();
        leaderless.then(|| Ok(api::describe(service.node())))
    }

    async fn answer(&self, service: &Service, _: &Caller) -> Result<Cluster> {
        Ok(api::describe(service.node()))
    }

    fn amend(service: &Service, _: &Caller, answer: Result<Cluster>) -> Result<Cluster> {
        match answer {
            Err(Failure::NotLeader) => Ok(api::describe(service.node())),
            answer => answer.map(|cluster| Cluster { id: service.node().status().id, ..cluster }),
        }
    }
}

impl Handle for NodeRequest {
    const NEEDS_LEADER: bool = false;

    needs!(ReadCluster);

    async fn answer(&self, service: &Service, _: &Caller) -> Result<NodeState> {
        Ok(api::node_state(service.node()))
    }
}

impl Handle for MembersRequest {
    needs!(Admin);

    async fn answer(&self, service: &Service, _: &Caller) -> Result<Cluster> {
        api::change_members(service.node(), self).await.map_err(not_leader_or)
    }
}

impl Handle for UpgradeStatusRequest {
    const NEEDS_LEADER: bool = false;

    needs!(ReadCluster);

    async fn answer(&self, service: &Service, _: &Caller) -> Result<Upgrade> {
        Ok(api::upgrade_status(service.node()).await)
    }
}

impl Handle for FinishUpgradeRequest {
    /// A leader of an older release does not know this request, so a follower checks for that before it forwards.
    const NEEDS_LEADER: bool = false;

    needs!(Admin);

    async fn answer(&self, service: &Service, _: &Caller) -> Result<Upgrade> {
        api::finish_upgrade(service.node()).await.map_err(not_leader_or)
    }
}

impl Handle for ResetClockRequest {
    needs!(Admin);

    async fn answer(&self, service: &Service, _: &Caller) -> Result<Cluster> {
        api::reset_clock(service.node()).await.map_err(not_leader_or)
    }
}

impl Handle for AuditRequest {
    needs!(Admin);

    async fn answer(&self, service: &Service, _: &Caller) -> Result<Audit> {
        api::audit(service.node()).await.map_err(|_: WriteError| Failure::NotLeader)
    }
}

pub async fn backup(
    service: &Service,
    caller: &Caller,
) -> Streamed<impl Stream<Item = Streamed<BackupChunk>> + use<>> {
    caller.authorize(Need::Admin)?;
    let export =
        service.node().export().await.map_err(|not_leader| service.state.to_error(not_leader.into()))?;
    Ok(caller.while_allowed(None, api::backup_chunks(export, Vec::new())))
}
