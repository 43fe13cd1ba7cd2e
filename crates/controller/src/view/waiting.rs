//! Says what a shard that is not settled is waiting for.

use shardwright_placement::{Name, Shard};
use shardwright_proto::{
    model::{Health, Mode, Step},
    v1,
};

use crate::{
    ledger::{Entry, GroupState, Obstacle, Order},
    state::Map,
};

/// A worker may copy for this long before its prepare counts as stuck. Any other step gets the release timeout.
const LONGEST_PREPARE_MS: u64 = 3_600_000;

/// The order that the shard is waiting for. The drop of a staged copy counts only if the target owes it, because only
/// then does it block a hand-off.
pub(crate) fn active_order(entry: &Entry) -> Option<Order<'_>> {
    let matters =
        |group: &Name| entry.pending_drops.iter().any(|pending| pending.group == *group && !pending.staged);
    let is_target = |group: &Name| Some(group) == entry.target.as_ref();
    (entry.orders().find(|it| it.step != Step::Drop || matters(it.group) || is_target(it.group)))
        .or_else(|| entry.follow_orders().min_by_key(|it| !is_target(it.group)))
}

pub(super) fn is_stuck(map: &Map, entry: &Entry, order: Order<'_>, now: u64) -> bool {
    let has_process = map.ledger.group(order.group).is_some_and(|it| it.health() != Health::Unattached);
    let is_copying = order.is_copying() && has_process && entry.is_served();
    now.saturating_sub(order.since)
        > if is_copying { LONGEST_PREPARE_MS } else { map.info.release_timeout_ms }
}

pub(crate) fn handoff(map: &Map, shard: Shard, entry: &Entry, now: u64) -> v1::Handoff {
    let text = |name: Option<&Name>| name.map(Name::to_string).unwrap_or_default();
    let health = |group: &Name| map.ledger.group(group).map_or(Health::Unattached, GroupState::health);
    let is_down = |group: &&Name| map.ledger.group(group).is_some_and(GroupState::is_down);
    let order = active_order(entry);
    let queued = entry.followers.iter().find(|follower| !follower.ready).map(|follower| &follower.group);
    let (waits_on, waits_for) = match (
        order,
        map.ledger.obstacle(entry.holder_name(), entry.destination().or(entry.target.as_ref())),
    ) {
        (Some(order), _) => match Some(order.group).filter(is_down).or(order.peer.filter(is_down)) {
            Some(down) if down == order.group || order.is_copying() => {
                (Some(down.clone()), format!("{down}, which is {}", health(down)))
            }
            _ if order.step == Step::Follow => {
                (Some(order.group.clone()), format!("{} to catch up", order.group))
            }
            _ => (Some(order.group.clone()), format!("{} to {}", order.group, order.step)),
        },
        _ if entry.is_parked() => (None, format!("`shardwright retry {}{}`", map.label(shard), map.flag())),
        _ if entry.unclaimed => match map.ledger.unreported().next() {
            Some(group) => (Some(group.clone()), format!("{group} to say what it holds, after the restore")),
            None => (None, "a group to claim it, after the restore".to_owned()),
        },
        _ if map.mode == Mode::Durable && entry.target.is_none() && entry.removed.is_none() => {
            (None, "a group that can take it to join".to_owned())
        }
        _ if entry.is_served() && map.info.paused && queued.is_some() => {
            (None, "`shardwright resume`".to_owned())
        }
        _ if entry.is_served() && queued.is_some() => {
            (queued.cloned(), format!("{} to catch up on others", text(queued)))
        }
        _ if entry.holder_name() == entry.target.as_ref() => {
            let lacking = entry.wanted().find(|&group| entry.ready().all(|it| it != group));
            (
                lacking.cloned(),
                lacking.map_or("a permit to end".to_owned(), |it| format!("a ready copy on {it}")),
            )
        }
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
        (None, Some(follow)) if follow.step == Step::Follow => (follow.peer, Some(follow.group)),
        (None, None) if entry.is_served() && queued.is_some() => (entry.holder_name(), queued),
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
        error: entry.last_error().cloned(),
        stuck: order.is_some_and(|order| is_stuck(map, entry, order, now)),
    }
}
