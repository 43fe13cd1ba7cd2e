//! `member` and `reset-clock`: the nodes of the controller, or of a store group. Both answer the same requests.

use std::time::Duration;

use anyhow::{Context as _, Result};
use shardwright_client::{Client, Cluster, GroupStatus, Name};
use shardwright_proto::{
    FromWire,
    v1::{
        self,
        members_request::{Change, Node, Replace},
    },
};
use shardwright_store::Report;

use super::context::Context;
use crate::{
    args::{MemberCommand, Placed},
    render::{tables, text::duration},
};

/// A new node may have much to catch up on.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(600);
const CHANGE_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);

/// A client of the store group `group`, or else of the controller.
async fn cluster_client(cx: &Context<'_>, group: Option<Name>) -> Result<Client> {
    let Some(group) = group else { return Ok(cx.client.clone()) };
    let status = cx.client.map(cx.global.map_or("kv")).status().await?;
    let found = status.groups.iter().find(|it| it.name == group);
    group_client(
        cx,
        found.with_context(|| format!("map {} has no group {group}; check --map", status.map.name))?,
    )
}

pub async fn reset_clock(cx: &Context<'_>, group: Option<Name>) -> Result<()> {
    let client = cluster_client(cx, group).await?;
    let ahead_ms = client.cluster().await?.time_ahead_ms;
    cx.show(&client.reset_clock().await?, |_| match ahead_ms {
        0 => "The cluster's time was not ahead of its nodes' clocks. Nothing to do.".to_owned(),
        _ => format!("Set the cluster's time back by {}.", duration(ahead_ms)),
    });
    Ok(())
}

pub async fn run(cx: &Context<'_>, command: MemberCommand, group: Option<Name>) -> Result<()> {
    let client = cluster_client(cx, group).await?;
    let node = |Placed { id, address }| Node { id, address: address.to_string() };
    let before = client.cluster().await?;
    let change = match command {
        MemberCommand::List => {
            cx.show(&before, tables::cluster);
            return Ok(());
        }
        MemberCommand::Add { node: new } => Change::Add(node(new)),
        MemberCommand::Remove { id } => Change::Remove(id),
        MemberCommand::Replace { old, new } => Change::Replace(Replace { old, new: Some(node(new)) }),
        MemberCommand::SetAddress { node: moved } => Change::SetAddress(node(moved)),
        MemberCommand::TransferLeader { id } => Change::TransferLeader(id),
    };
    let removed = match &change {
        Change::Remove(id) | Change::Replace(Replace { old: id, .. }) => Some(*id),
        _ => None,
    };
    let patience = if before.leader.is_some() { CHANGE_TIMEOUT } else { client.transport().timeout };
    let request = v1::MembersRequest { change: Some(change) };
    let timeout = cx.global.timeout.unwrap_or(patience);
    let after =
        Cluster::from_wire(client.transport().call_within(request, CHANGE_ATTEMPT_TIMEOUT, timeout).await?)?;
    cx.show(&client.cluster().await.unwrap_or(after), |cluster| {
        let stop =
            removed.map(|id| format!("\nNode {id} is no longer a member, and is not told so. Stop it."));
        tables::cluster(cluster) + &stop.unwrap_or_default()
    });
    Ok(())
}

/// A client of a store group's own nodes, leader first.
pub fn group_client(cx: &Context<'_>, group: &GroupStatus) -> Result<Client> {
    let unknown = || {
        format!(
            "group {} is not a store group, or has had no leader since the controller's last election",
            group.name
        )
    };
    let mut report = Report::from_json(&group.report).with_context(unknown)?;
    report.nodes.sort_by_key(|node| node.id != report.leader);
    Ok(cx.global.client_of(report.nodes.into_iter().map(|node| node.address).collect())?.build()?)
}
