//! A map's status: its health, its groups, and how its holders differ from its targets.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use itertools::Itertools;
use shardwright_placement::{Name, load::Balance};
use shardwright_proto::{
    MAX_FAILING, Packer,
    access::Caller,
    model::{Health, Mode, Place},
    pack_names, v1,
};

use super::{
    dispatch::{Handle, Service, needs},
    reads::offload_if_large,
    routes::{all_standbys, route},
};
use crate::{
    failure::Result,
    ledger::GroupState,
    policy::drained_groups,
    state::Map,
    view::{
        Heard, MapView,
        problems::Onsets,
        waiting::{active_order, handoff},
    },
};

const MAX_HANDOFFS_LISTED: usize = 1000;
const BUSIEST_LISTED: usize = 10;

impl Handle for v1::StatusRequest {
    needs!(Read(map), WholeMap);

    async fn answer(&self, service: &Service, _: &Caller) -> Result<v1::Status> {
        let snapshot = service.state.read().await?;
        let map = snapshot.state.map(&self.map)?;
        let heard = service.state.heard(Some(map));
        let mut status = offload_if_large(map, || {
            let mut status = status(map, &heard, &service.onsets);
            heard.loads.iter().for_each(|window| add_loads(&mut status, map, &window.typical()));
            status
        });
        if map.mode == Mode::Leased {
            let drained =
                drained_groups(&*snapshot.rows, map)?.into_iter().map(|(name, former)| v1::GroupStatus {
                    name: name.to_string(),
                    place: Place::Left.into(),
                    last_heard_ms: (former.last_heard_at > 0)
                        .then(|| heard.unix_millis.saturating_sub(former.last_heard_at)),
                    ..Default::default()
                });
            status.groups.extend(drained);
            status.groups.sort_by(|a, b| a.name.cmp(&b.name));
        }
        Ok(v1::Status { feature_level: service.node().level().number(), ..status })
    }
}

fn status(map: &Map, heard: &Heard, onsets: &Onsets) -> v1::Status {
    let holders = Packer::assignment((0..map.config.shard_count()).map(|shard| route(map, shard).0));
    let unsettled: Vec<_> =
        map.ledger.unsettled().filter_map(|shard| Some((shard, map.ledger.entry(shard)?))).collect();
    let (in_flight, waiting): (Vec<_>, Vec<_>) =
        unsettled.iter().partition(|(_, entry)| active_order(entry).is_some());
    let listed = in_flight.iter().chain(&waiting).take(MAX_HANDOFFS_LISTED);
    let health = MapView::of(map, heard);
    v1::Status {
        map: Some(map.info.clone()),
        settled: unsettled.is_empty(),
        healthy: health.healthy,
        verdict: health.verdict,
        problems: onsets.date(health.problems),
        failing: health.failing.into_values().take(MAX_FAILING).collect(),
        groups: groups(map, &holders, heard),
        holders: Some(holders),
        handoffs: listed.map(|&&(shard, entry)| handoff(map, shard, entry, heard.unix_millis)).collect(),
        in_flight: in_flight.len() as u32,
        unserved: health.unserved,
        unsettled: unsettled.into_iter().map(|(shard, _)| shard).collect(),
        standbys: all_standbys(map),
        short: health.coverage.short,
        one_zone: health.coverage.one_zone,
        names: map.info.named.then(|| pack_names((0..map.config.shard_count()).map(|it| map.shard_name(it)))),
        ..Default::default()
    }
}

fn add_loads(status: &mut v1::Status, map: &Map, loads: &[u32]) {
    let balance = Balance::new(&map.config, loads, |_| false);
    let total: u128 = balance.groups().iter().map(|group| u128::from(group.load)).sum();
    let weight: u128 = balance.groups().iter().map(|group| u128::from(group.weight)).sum();
    for group in balance.groups() {
        if let Ok(place) = status.groups.binary_search_by_key(&group.name.as_str(), |it| &it.name) {
            status.groups[place].load = Some(group.load);
            status.groups[place].load_share = Some((total * u128::from(group.weight) / weight) as u64);
        }
    }
    status.loads = loads.to_vec();
    status.loads.resize(map.config.shard_count() as usize, 0);
    let loaded = (0..).zip(loads).filter(|&(shard, &load)| load > 0 && map.config.has_shard(shard));
    let busiest = loaded.k_smallest_by_key(BUSIEST_LISTED, |&(shard, &load)| (Reverse(load), shard));
    status.busiest.extend(busiest.map(|(shard, &load)| v1::BusyShard {
        shard,
        group: map.config.target(shard).map(Name::to_string).unwrap_or_default(),
        load: load.into(),
        hot: balance.is_hot(shard),
    }));
}

fn groups(map: &Map, holders: &v1::Assignment, heard: &Heard) -> Vec<v1::GroupStatus> {
    let now = heard.unix_millis;
    let mut counts = vec![0; holders.groups.len() + 1];
    holders.shards.iter().for_each(|&number| counts[number as usize] += 1);
    let held: BTreeMap<_, _> = holders.groups.iter().map(String::as_str).zip(counts.split_off(1)).collect();
    let listed = map.config.groups().map(|(name, _)| name);
    let names: BTreeSet<_> = listed.chain(map.ledger.groups().map(|(name, _)| name)).collect();
    let describe = |name: &Name| {
        let group = map.config.group(name);
        let group_state = map.ledger.group(name);
        let servers =
            group_state.map(|group_state| &group_state.record.servers).or(group.map(|group| &group.servers));
        // A backup takes a durable group that was heard from, and has no report, for one that is not a store's.
        let word = heard.groups.get(name).filter(|word| word.has_reported || map.mode != Mode::Durable);
        let renewed = word.and_then(|word| word.renewed);
        let damped = group_state.filter(|it| it.is_damped());
        let standbys = map.config.copies_on(name) - map.config.primaries_on(name);
        let permit = group_state.filter(|it| it.has_permit());
        v1::GroupStatus {
            name: name.to_string(),
            servers: servers.cloned().unwrap_or_default(),
            weight: group.map_or(0, |group| group.weight),
            place: group_state.map_or(Place::Joined, GroupState::place).into(),
            health: group_state.map_or(Health::Unattached, GroupState::health).into(),
            target: map.config.primaries_on(name),
            held: held.get(name.as_str()).copied().unwrap_or(0),
            orders: group_state.map_or(0, GroupState::order_count) as u32,
            unfinished: map.ledger.unfinished(name) as u32,
            last_heard_ms: renewed.map(|at| (heard.at - at).as_millis() as u64),
            contact: heard.contact(map, name).into(),
            on_probation: group_state.is_some_and(GroupState::is_on_probation),
            damped_for_ms: damped.map(|it| it.record.damped_until.saturating_sub(now)),
            report: heard.report(name).to_owned(),
            zone: group.and_then(|group| group.zone.as_deref()).unwrap_or_default().to_owned(),
            away: group.is_some_and(|group| group.away),
            standbys,
            ready_standbys: group_state.map_or(standbys, |it| it.ready_standbys),
            cold: map.info.standbys > 0 && group_state.is_some_and(GroupState::is_cold),
            permit_for_ms: permit.map(|it| it.record.permit_until.saturating_sub(now)),
            ..Default::default()
        }
    };
    names.into_iter().map(describe).collect()
}
