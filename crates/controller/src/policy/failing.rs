//! When something is to be done about a leased map's failing shards, stale standbys and damped groups.

use std::{collections::BTreeMap, time::Duration};

use shardwright_placement::Name;
use shardwright_proto::{
    MAX_FAILING,
    model::Step,
    stored::{Remedies, remedies::Eviction},
};

use shardwright_replica::Level;

use super::{
    remedies::can_evict,
    rescues::{self, FAILED_STEPS},
};
use crate::{
    state::Map,
    view::{Heard, Reported},
};

/// A shard that a worker reports is taken from it once another attempt has failed this long after the first report, or
/// else once it has been failing for the longer time.
const RETRYING_FOR: Duration = Duration::from_secs(5);
const FAILING_FOR: Duration = Duration::from_secs(30);

/// The groups that are being drained, and keep failing to release a shard. Only the end of its lease takes that from one.
pub(crate) fn unwilling_groups(map: &Map) -> impl Iterator<Item = &Name> {
    let holders = map.ledger.failed().filter_map(|(_, entry)| {
        let is_releasing = entry.failure.as_ref().is_some_and(|it| it.error.contains(" release"));
        entry.holder_name().filter(|&it| is_releasing && entry.keeps_failing(Some(it), FAILED_STEPS))
    });
    holders.filter(|group| map.ledger.group(group).is_some_and(|it| it.weight <= Some(0)))
}

pub(crate) fn remedies_due(map: &Map, heard: &Heard, level: Level) -> Option<Remedies> {
    let has_weight = || map.config.groups().any(|(_, group)| group.weight > 0);
    let damped = map.ledger.groups().filter(|(_, it)| it.is_damped() && it.weight.is_some());
    let waited = damped.filter(|(name, it)| match it.is_on_probation() {
        _ if !has_weight() => true,
        true => rescues::has_passed_trial(map, heard, name, it),
        false => it.record.damped_until <= heard.unix_millis,
    });
    let undamped: Vec<_> = waited.map(|(group, _)| group.to_string()).collect();

    // Each failing shard, with its eviction if it has been failing for long enough.
    let mut failing = BTreeMap::new();
    let mut add = |shard, group: &Name, epoch, error: &str, is_due: bool| {
        let eviction = (is_due && can_evict(map, Some(heard), shard, group, epoch)).then(|| Eviction {
            shard,
            group: group.to_string(),
            epoch,
            error: error.to_owned(),
        });
        let known: &mut Option<Eviction> = failing.entry(shard).or_default();
        *known = known.take().or(eviction);
    };
    for (group, it) in heard.failing(map) {
        let is_due = it.last_attempt - it.since >= RETRYING_FOR || heard.at - it.since >= FAILING_FOR;
        add(it.failure.shard, group, it.failure.epoch, &it.failure.error, is_due);
    }
    for (shard, entry) in map.ledger.failed().filter(|(_, entry)| !entry.is_served()) {
        let order = entry.orders().find(|order| matches!(order.step, Step::Prepare | Step::Acquire));
        match (order, &entry.failure, &entry.target) {
            (Some(order), Some(failure), _) => {
                add(shard, order.group, order.epoch, &failure.error, failure.count >= FAILED_STEPS)
            }
            (None, Some(failure), Some(target)) => {
                add(shard, target, 0, &failure.error, failure.count >= FAILED_STEPS)
            }
            (_, _, Some(target)) if entry.is_parked() => add(shard, target, 0, "", false),
            _ => {}
        }
    }
    // When every shard fails, the cause is in neither the shards nor the groups, and moving them would only do harm.
    let is_everywhere = map.info.shards > 1 && failing.len() == map.info.shards as usize;
    let evictions: Vec<_> =
        failing.into_values().flatten().filter(|_| !is_everywhere).take(MAX_FAILING).collect();
    // A standby also loses touch when its primary dies, and is then as ready as any. So its word counts only once the
    // primary has been heard from since.
    let primary_lives = |(_, it): &(&Name, &Reported)| {
        let primary = map.ledger.entry(it.failure.shard).and_then(|entry| entry.holder_name());
        primary.and_then(|name| heard.renewed(name, map.ledger.group(name)?)).is_some_and(|at| at > it.since)
    };
    let stale = heard.stale(map).filter(primary_lives).take(MAX_FAILING).map(|(group, it)| Eviction {
        shard: it.failure.shard,
        group: group.to_string(),
        epoch: it.failure.epoch,
        error: it.failure.error.clone(),
    });
    let stale: Vec<_> = stale.collect();
    let needs_rescue = level >= Level::THREE && rescues::due(map, heard).next().is_some();
    (needs_rescue || !evictions.is_empty() || !undamped.is_empty() || !stale.is_empty()).then(|| Remedies {
        stale,
        map: map.name.to_string(),
        evictions,
        undamped,
    })
}
