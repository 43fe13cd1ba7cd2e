//! Says what a shard that is not settled is waiting for.

use shardwright_placement::{Name, Shard};
use shardwright_proto::{
    model::{Health, Step},
    v1,
};

use crate::{
    ledger::{Entry, GroupState, Obstacle},
    machine::Map,
};

/// The order that the shard is waiting for. The drop of a staged copy counts only if the target owes it, because only
/// then does it block a hand-off.
pub(super) fn active_order(entry: &Entry) -> Option<crate::ledger::Order<'_>> {
    let matters =
        |group: &Name| entry.pending_drops.iter().any(|pending| pending.group == *group && !pending.staged);
    entry
        .orders()
        .find(|it| it.step != Step::Drop || matters(it.group) || Some(it.group) == entry.target.as_ref())
}

pub(super) fn handoff(map: &Map, shard: Shard, entry: &Entry, now: u64) -> v1::Handoff {
    let text = |name: Option<&Name>| name.map(Name::to_string).unwrap_or_default();
    let health = |group: &Name| map.ledger.group(group).map_or(Health::Unattached, GroupState::health);
    let is_down = |group: &&Name| map.ledger.group(group).is_some_and(GroupState::is_down);
    let order = active_order(entry);
    let (waits_on, waits_for) = match (order, map.ledger.obstacle(entry.holder_name(), entry.target.as_ref()))
    {
        (Some(order), _) => match Some(order.group).filter(is_down).or(order.peer.filter(is_down)) {
            Some(down) if down == order.group || order.step == Step::Prepare => {
                (Some(down.clone()), format!("{down}, which is {}", health(down)))
            }
            _ => (Some(order.group.clone()), format!("{} to {}", order.group, order.step)),
        },
        _ if entry.is_parked() => (None, format!("`shardwright retry {shard}{}`", map.flag())),
        _ if entry.unclaimed => match map.ledger.unreported().next() {
            Some(group) => (Some(group.clone()), format!("{group} to say what it holds, after the restore")),
            None => (None, "a group to claim it, after the restore".to_owned()),
        },
        (_, Some(Obstacle::NoProcess(group))) => {
            (Some(group.clone()), format!("{group}, which is {}", health(&group)))
        }
        _ if entry.timer().is_some() => (None, "its next attempt".to_owned()),
        (_, Some(Obstacle::AtCap(group))) => {
            (Some(group.clone()), format!("{group} to finish other hand-offs"))
        }
        (_, Some(Obstacle::Paused)) => (None, "`shardwright resume`".to_owned()),
        (_, Some(Obstacle::OldLeases)) => (None, "leases from before the restore to end".to_owned()),
        (_, Some(Obstacle::TooFewGroups { present, wanted })) => {
            (None, format!("{wanted} groups; {present} are there"))
        }
        (_, None) => (None, "its turn".to_owned()),
    };
    let (from, to) = match (&entry.handoff, order) {
        (Some(handoff), _) => (handoff.from.as_ref(), handoff.to.as_ref()),
        (None, Some(drop)) if entry.holder_name() == entry.target.as_ref() => {
            (Some(drop.group), entry.holder_name())
        }
        (None, _) => (entry.holder_name(), entry.target.as_ref()),
    };
    v1::Handoff {
        shard,
        from: text(from),
        to: text(to),
        step: order.map(|order| order.step.into()),
        epoch: order.map_or(0, |order| order.epoch),
        age_ms: order.map_or(0, |order| now.saturating_sub(order.since)),
        waits_on: text(waits_on.as_ref()),
        waits_for,
        error: entry.failure.as_ref().map(|failure| failure.error.clone()),
    }
}
