//! A map's status: its health, its groups, and how its holders differ from its targets.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_placement::Name;
use shardwright_proto::{
    MAX_FAILING, Packer,
    access::{Caller, Need},
    model::{Health, Mode, Place},
    v1,
};

use super::{
    admission::Cost,
    dispatch::{Handle, Service},
    health::assess,
    leases::Leases,
    reads::offload_if_large,
    routes::route,
    waiting::{active_order, handoff},
};
use crate::{
    failure::Result,
    ledger::GroupState,
    machine::{Map, drained_groups},
};

const MAX_HANDOFFS_LISTED: usize = 1000;

impl Handle for v1::StatusRequest {
    fn need(&self) -> Need<'_> {
        Need::Read(&self.map)
    }

    fn cost(&self) -> Cost {
        Cost::WholeMap
    }

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::Status> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        let now = service.node().now().max(snapshot.unix_millis);
        let mut status = offload_if_large(map, || status(map, &service.leases, now));
        if map.mode == Mode::Leased {
            let drained =
                drained_groups(&*snapshot.rows, map)?.into_iter().map(|(name, former)| v1::GroupStatus {
                    name: name.to_string(),
                    place: Place::Left.into(),
                    last_heard_ms: (former.last_heard_at > 0)
                        .then(|| now.saturating_sub(former.last_heard_at)),
                    ..Default::default()
                });
            status.groups.extend(drained);
            status.groups.sort_by(|a, b| a.name.cmp(&b.name));
        }
        Ok(v1::Status { feature_level: service.node().level().number(), ..status })
    }
}

fn status(map: &Map, leases: &Leases, now: u64) -> v1::Status {
    let holders = Packer::assignment((0..map.info.shards).map(|shard| route(map, shard).0));
    let unsettled: Vec<_> =
        map.ledger.unsettled().filter_map(|shard| Some((shard, map.ledger.entry(shard)?))).collect();
    let (in_flight, waiting): (Vec<_>, Vec<_>) =
        unsettled.iter().partition(|(_, entry)| active_order(entry).is_some());
    let listed = in_flight.iter().chain(&waiting).take(MAX_HANDOFFS_LISTED);
    let health = assess(map, leases, now);
    v1::Status {
        map: Some(map.info.clone()),
        settled: unsettled.is_empty(),
        healthy: health.healthy,
        verdict: health.verdict,
        failing: health.failing.into_values().take(MAX_FAILING).collect(),
        groups: groups(map, &holders, leases, now),
        holders: Some(holders),
        handoffs: listed.map(|&&(shard, entry)| handoff(map, shard, entry, now)).collect(),
        in_flight: in_flight.len() as u32,
        unserved: health.unserved,
        unsettled: unsettled.into_iter().map(|(shard, _)| shard).collect(),
        feature_level: 0,
    }
}

fn groups(map: &Map, holders: &v1::Assignment, leases: &Leases, now: u64) -> Vec<v1::GroupStatus> {
    let tally = |numbers: &[u32], names: usize| {
        let mut counts = vec![0; names + 1];
        numbers.iter().for_each(|&number| counts[number as usize] += 1);
        counts.split_off(1)
    };
    let listed = || map.config.groups().map(|(name, _)| name);
    let targets: BTreeMap<_, _> =
        listed().zip(tally(&map.config.packed_owners(), map.config.group_count())).collect();
    let held: BTreeMap<_, _> =
        holders.groups.iter().map(String::as_str).zip(tally(&holders.shards, holders.groups.len())).collect();
    let names: BTreeSet<_> = listed().chain(map.ledger.groups().map(|(name, _)| name)).collect();
    let describe = |name: &Name| {
        let group = map.config.group(name);
        let group_state = map.ledger.group(name);
        let servers =
            group_state.map(|group_state| &group_state.record.servers).or(group.map(|group| &group.servers));
        let heard = leases.heard(map, name);
        let damped = group_state.filter(|it| it.is_damped());
        v1::GroupStatus {
            name: name.to_string(),
            servers: servers.cloned().unwrap_or_default(),
            weight: group.map_or(0, |group| group.weight),
            place: group_state.map_or(Place::Joined, GroupState::place).into(),
            health: group_state.map_or(Health::Unattached, GroupState::health).into(),
            target: targets.get(name).copied().unwrap_or(0),
            held: held.get(name.as_str()).copied().unwrap_or(0),
            orders: group_state.map_or(0, GroupState::order_count) as u32,
            unfinished: map.ledger.unfinished(name) as u32,
            last_heard_ms: heard.renewed.map(|age| age.as_millis() as u64),
            damped_for_ms: damped.map(|it| it.record.damped_until.saturating_sub(now)),
            report: heard.report,
        }
    };
    names.into_iter().map(describe).collect()
}
