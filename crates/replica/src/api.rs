//! A node's administration in the public API's messages. The controller and the store both offer it.

use futures::Stream;
use http::{HeaderMap, HeaderValue, StatusCode};
use prometheus_client::{encoding::text, registry::Registry};
use shardwright_host::{net::Address, vitals};
use shardwright_proto::{
    Code, Error, headers,
    v1::{self, members_request::Change},
};

use crate::{
    backup::Export,
    error::{MemberError, WriteError},
    level::Level,
    membership::MemberChange,
    node::Node,
};

/// The cluster as this node sees it.
pub fn describe(node: &Node) -> v1::Cluster {
    let members = node.members();
    let status = node.status().clone();
    v1::Cluster {
        id: status.id,
        leader: status.leader,
        term: status.term,
        level: node.level().number(),
        time_ahead_ms: node.time_ahead_ms(),
        is_lone_store: false,
        archive: node.archive(),
        cluster_id: if status.cluster == 0 { String::new() } else { format!("{:016x}", status.cluster) },
        members,
    }
}

pub fn node_state(node: &Node) -> v1::NodeState {
    v1::NodeState { id: node.status().id, problems: vitals::SETTINGS_PROBLEMS.lock().clone() }
}

/// Has a follower's answer name its leader, which the caller may never have heard of.
pub fn name_leader(node: &Node, answer: &mut HeaderMap) {
    let status = node.status();
    let leader = status.leader_address().filter(|_| !status.is_leader());
    if let Some(address) = leader.and_then(|address| HeaderValue::from_str(address).ok()) {
        answer.insert(headers::LEADER, address);
    }
}

/// Fails with [`Code::Unavailable`] if the leader has to be asked instead.
pub async fn change_members(node: &Node, request: &v1::MembersRequest) -> Result<v1::Cluster, Error> {
    let place = |node: &v1::members_request::Node| match node.address.parse::<Address>() {
        Ok(address) => Ok((node.id, address.to_string())),
        Err(error) => Err(Error::invalid(error.to_string())),
    };
    let change = match request.change.as_ref().ok_or_else(|| Error::invalid("the request names no change"))? {
        Change::Add(node) => place(node).map(|(id, address)| MemberChange::Add(id, address))?,
        Change::Remove(id) => MemberChange::Remove(*id),
        Change::Replace(replace) => {
            let (new, address) = place(&replace.new.clone().unwrap_or_default())?;
            MemberChange::Replace { old: replace.old, new, address }
        }
        Change::SetAddress(node) => place(node).map(|(id, address)| MemberChange::SetAddress(id, address))?,
        Change::TransferLeader(id) => MemberChange::TransferLeader(*id),
    };
    node.change_members(change).await.map_err(to_error)?;
    Ok(describe(node))
}

/// Fails with [`Code::Unavailable`] if the leader has to be asked instead.
pub async fn reset_clock(node: &Node) -> Result<v1::Cluster, Error> {
    node.reset_clock().await.map_err(to_error)?;
    Ok(describe(node))
}

/// The answer to a health or readiness probe.
pub fn probe(checked: Result<(), &str>) -> (StatusCode, String) {
    match checked {
        Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
        Err(problem) => (StatusCode::SERVICE_UNAVAILABLE, format!("{problem}\n")),
    }
}

fn to_error(error: MemberError) -> Error {
    match error {
        MemberError::NotLeader => Error::new(Code::Unavailable, error.to_string()),
        MemberError::NoSuchMember(_) => Error::new(Code::NotFound, error.to_string())
            .with_help("`shardwright member list` shows the members"),
        MemberError::Refused(_) => Error::new(Code::Conflict, error.to_string()),
        MemberError::Unfinished(_) => Error::new(Code::Unknown, error.to_string()),
    }
}

/// The cluster's feature level and each member's release. Any node can answer.
pub async fn upgrade_status(node: &Node) -> v1::Upgrade {
    let (nodes, levels): (_, Vec<_>) = node.releases().await.into_iter().unzip();
    v1::Upgrade { level: levels.into_iter().flatten().fold(node.level(), Level::max).number(), nodes }
}

/// Fails with [`Code::Unavailable`] if the leader has to be asked instead.
pub async fn finish_upgrade(node: &Node) -> Result<v1::Upgrade, Error> {
    node.finish_upgrade().await.map_err(to_error)?;
    Ok(upgrade_status(node).await)
}

pub async fn audit(node: &Node) -> Result<v1::Audit, WriteError> {
    let (index, hashes) = node.audit().await?;
    let replica = |(id, hash): (u64, Result<u64, String>)| v1::ReplicaHash {
        id,
        hash: hash.as_ref().ok().map(|hash| format!("{hash:016x}")),
        error: hash.err(),
    };
    Ok(v1::Audit { index, replicas: hashes.into_iter().map(replica).collect() })
}

/// `epochs` go in the first chunk.
pub fn backup_chunks(
    export: Export,
    mut epochs: Vec<u64>,
) -> impl Stream<Item = Result<v1::BackupChunk, Error>> {
    let format = export.format.to_field();
    futures::stream::iter(export.map(move |part| match part {
        Ok(part) => Ok(v1::BackupChunk { part, format, epochs: std::mem::take(&mut epochs) }),
        Err(error) => Err(Error::new(Code::Unavailable, format!("the node cannot read its state: {error}"))),
    }))
}

/// The content type of [`render_metrics`].
pub const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn render_metrics(registry: &Registry) -> String {
    let mut rendered = String::new();
    text::encode(&mut rendered, registry).expect("writing to a string cannot fail");
    rendered
}
