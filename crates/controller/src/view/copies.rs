//! How well a map with standbys is covered: the shards that have too few ready copies, or all of them in one zone.

use shardwright_placement::{Name, Shard, some_of};
use shardwright_proto::model::{Contact, Mode};

use super::heard::Heard;
use crate::state::Map;

#[derive(Default)]
pub(crate) struct Coverage {
    pub short: Vec<Shard>,
    pub one_zone: Vec<Shard>,
    /// Why the map is unhealthy, if it is for want of copies.
    pub problem: Option<String>,
    /// What is amiss, but may be meant. It continues "Settled, but …".
    pub remark: Option<String>,
}

/// It reads only the shards that lack a copy which the config names, unless a group is lost or they are too few.
pub(super) fn coverage(map: &Map, heard: &Heard) -> Coverage {
    let wanted = map.info.standbys as usize + 1;
    let groups: Vec<_> = map.config.groups().filter(|(_, group)| group.weight > 0).collect();
    if wanted == 1 || groups.is_empty() {
        return Coverage::default();
    }
    let zone = |group: &Name| map.config.group(group)?.zone.as_ref();
    let only_zone =
        zone(groups[0].0).filter(|&first| groups.iter().all(|(name, _)| zone(name) == Some(first)));
    let is_lost = |group: &Name| heard.contact(map, group) == Contact::Lost;
    let has_lost_copies = map.ledger.groups().any(|(name, it)| it.has_shards() && is_lost(name));
    let suspects: Vec<_> = match groups.len() < wanted || only_zone.is_some() || has_lost_copies {
        true => (0..map.config.shard_count()).filter(|&shard| map.config.has_shard(shard)).collect(),
        false => map.ledger.incomplete().collect(),
    };
    let mut coverage = Coverage::default();
    let mut ready = Vec::new();
    for shard in suspects {
        ready.clear();
        match map.mode {
            Mode::Table => {
                ready.extend(map.config.target(shard).into_iter().chain(map.config.standbys(shard)))
            }
            _ => ready.extend(map.ledger.entry(shard).into_iter().flat_map(|entry| entry.ready())),
        }
        ready.retain(|group| !has_lost_copies || !is_lost(group));
        coverage.short.extend((ready.len() < wanted).then_some(shard));
        let first = ready.first().and_then(|group| zone(group));
        coverage
            .one_zone
            .extend((first.is_some() && ready.iter().all(|it| zone(it) == first)).then_some(shard));
    }

    let short = format!("{} of {} shards have too few ready copies", coverage.short.len(), map.info.shards);
    let cold: Vec<_> =
        groups.iter().filter(|(name, _)| map.ledger.group(name).is_some_and(|it| it.is_cold())).collect();
    if !coverage.short.is_empty() && groups.len() < wanted {
        coverage.problem =
            Some(format!("Degraded: {short}: {wanted} groups are needed, and the map has {}.", groups.len()));
    } else if !coverage.short.is_empty() && !cold.is_empty() {
        coverage.remark =
            Some(format!("{short}: no worker follows on {}", some_of(cold.iter().map(|(name, _)| name))));
    } else if !coverage.short.is_empty() {
        coverage.remark = Some(short);
    } else if let Some(zone) = only_zone.filter(|_| !coverage.one_zone.is_empty()) {
        coverage.remark = Some(format!("every copy is in zone {zone}"));
    }
    coverage
}
