//! ROLE, WAIT and WAITAOF.

use bytes::Bytes;
use shardwright_redis::{
    commands::args::NOT_AN_INTEGER,
    resp::{self, Reply},
};

use super::Answered;
use crate::node::StoreNode;

/// Every node of a standalone store takes writes.
pub(super) fn is_primary(node: &StoreNode) -> bool {
    node.settings.standalone || node.replica.status().is_leader()
}

/// The host and the Redis port of each node of the group that is up and that `is_wanted`, by id.
pub(super) fn addresses(node: &StoreNode, is_wanted: impl Fn(u64) -> bool) -> Vec<(String, String)> {
    let snapshot = node.published.latest();
    let nodes = snapshot.state.group(&node.settings.group).into_iter().flat_map(|group| &group.nodes);
    let split = nodes.filter(|it| it.up && is_wanted(it.id)).filter_map(|it| it.redis.rsplit_once(':'));
    split.map(|(host, port)| (host.trim_matches(['[', ']']).to_owned(), port.to_owned())).collect()
}

pub(super) fn role(node: &StoreNode) -> Reply {
    let status = node.replica.status().clone();
    if is_primary(node) {
        let others = addresses(node, |id| id != status.id)
            .into_iter()
            .map(|(host, port)| Reply::array([host, port, "0".to_owned()]));
        return Reply::Array(vec!["master".into(), Reply::Integer(0), Reply::array(others)]);
    }
    let (host, port) = addresses(node, |id| Some(id) == status.leader).pop().unwrap_or_default();
    let state = if status.leader.is_some() { "connected" } else { "connect" };
    Reply::Array(vec![
        "slave".into(),
        host.into(),
        Reply::Integer(port.parse().unwrap_or(0)),
        state.into(),
        Reply::Integer(0),
    ])
}

/// A write is answered only once a majority has synced it, so there is nothing to wait for. This gives the size of that
/// majority, less the node that counts as the primary.
pub(super) fn wait(node: &StoreNode, args: &[Bytes]) -> Result<usize, String> {
    resp::integer(&args[0]).ok_or(NOT_AN_INTEGER)?;
    match resp::integer(&args[1]).ok_or("ERR timeout is not an integer or out of range")? {
        ..0 => Err("ERR timeout is negative".to_owned()),
        millis if millis > i64::MAX - node.replica.now() as i64 => {
            Err("ERR timeout is out of range".to_owned())
        }
        _ => Ok(node.replica.status().members.iter().filter(|member| member.voter).count() / 2),
    }
}

pub(super) fn wait_aof(node: &StoreNode, args: &[Bytes]) -> Answered {
    match resp::integer(&args[0]).ok_or(NOT_AN_INTEGER)? {
        0 | 1 => Ok(Reply::array([1, wait(node, &args[1..])?])),
        _ => Err("ERR value is out of range, value must between 0 and 1".to_owned()),
    }
}
