//! A node that can find no majority tells the controller so, because a group with no leader has nobody else to.

use std::{convert::Infallible, time::Duration};

use futures::future::join_all;
use shardwright_client::Client;
use shardwright_proto::v1;
use shardwright_replica::{Level, Member};
use tokio::time::sleep;

use crate::{
    node::StoreNode,
    pb::{Node, Report},
    peers::describe,
};

const INTERVAL: Duration = Duration::from_millis(250);
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) async fn report(node: &StoreNode, controller: &Client) -> Infallible {
    let group = &*node.settings.group;
    loop {
        node.replica.watch_status().wait_for(|status| status.leader.is_none()).await.ok();
        let (status, topology) =
            (node.replica.status().clone(), node.published.latest().state.topology.clone());
        let last = topology.groups.iter().find(|it| it.store_group == group);
        let survey = async |member: &Member| {
            let up = member.id == status.id || describe(node, group, &member.address).await.is_some();
            let redis = last.and_then(|it| it.node(member.id)).map(|it| it.redis.clone()).unwrap_or_default();
            Node { id: member.id, address: member.address.clone(), redis, up }
        };
        let nodes = join_all(status.members.iter().filter(|it| it.voter).map(survey)).await;
        let level = node.replica.level();
        if level >= Level::THREE && 2 * nodes.iter().filter(|it| it.up).count() <= nodes.len() {
            let report =
                Report { store_group: group.to_owned(), nodes, level: level.number(), ..Default::default() };
            let request = v1::RenewRequest {
                map: node.settings.map.to_string(),
                group: group.to_owned(),
                report: report.to_json(),
                leaderless_identity: node.identity(),
                ..Default::default()
            };
            controller.transport().call_within(request, CALL_TIMEOUT, CALL_TIMEOUT).await.ok();
        }
        sleep(INTERVAL).await;
    }
}
