//! Turns a config and a batch of changes into the next config.
//!
//! A batch runs in phases (revert, groups, shards, one rebalance), so its order does not matter. A batch whose
//! result would depend on its order is refused.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Shard,
    balance::rebalance,
    change::{Change, Refusal},
    config::Config,
    delta::Delta,
    group::Group,
    limits::{MAX_GROUPS, MAX_MAP_SERVER_BYTES},
    name::Name,
    seats::ShardEntry,
};

/// The result of a batch.
#[derive(Debug, Clone)]
pub struct Plan {
    /// The config after it.
    pub config: Config,
    /// How that differs from the config before it. Empty for a no-op.
    pub delta: Delta,
    /// The groups that a Join found already there, or a Leave found absent.
    pub ignored: Vec<Name>,
}

/// Plans a batch. The preview and the real change both call this.
pub fn plan(current: &Config, changes: &[Change]) -> Result<Plan, Refusal> {
    let batch = Batch::sort(changes)?;
    let mut draft =
        Draft { config: batch.base.unwrap_or(current).clone(), ignored: Vec::new(), uneven: batch.rebalance };
    draft.change_groups(&batch.groups)?;
    for &shard in &batch.unpins {
        draft.config.set_pin(shard, false).ok_or_else(|| draft.unknown(shard))?;
    }
    draft.move_shards(&batch.moves)?;
    let Draft { config, mut ignored, .. } = draft;
    ignored.sort();
    Ok(Plan { delta: current.delta_to(&config), config, ignored })
}

/// A batch's changes, sorted into phases and with duplicates removed.
#[derive(Default)]
struct Batch<'a> {
    base: Option<&'a Config>,
    groups: BTreeMap<&'a Name, &'a Change>,
    unpins: BTreeSet<Shard>,
    moves: BTreeMap<Shard, (&'a Name, bool)>,
    rebalance: bool,
}

impl<'a> Batch<'a> {
    fn sort(changes: &'a [Change]) -> Result<Self, Refusal> {
        let mut batch = Self::default();
        for change in changes {
            match change {
                Change::Join(group, _) | Change::Leave(group) | Change::Update { group, .. } => {
                    if batch.groups.insert(group, change).is_some_and(|earlier| earlier != change) {
                        return Err(Refusal::GroupChangedTwice(group.clone()));
                    }
                }
                Change::Move { shard, group, pin } => {
                    if batch.moves.insert(*shard, (group, *pin)).is_some_and(|old| old != (group, *pin)) {
                        return Err(Refusal::ShardChangedTwice(*shard));
                    }
                }
                Change::Unpin(shard) => drop(batch.unpins.insert(*shard)),
                Change::Rebalance => batch.rebalance = true,
                Change::Revert(config) if batch.base.is_none() => batch.base = Some(config),
                Change::Revert(_) => return Err(Refusal::RevertedTwice),
            }
        }
        match batch.unpins.iter().find(|shard| batch.moves.get(shard).is_some_and(|&(_, pin)| pin)) {
            Some(&shard) => Err(Refusal::ShardChangedTwice(shard)),
            None => Ok(batch),
        }
    }
}

/// The next config, while the phases are being applied to it.
struct Draft {
    config: Config,
    ignored: Vec<Name>,
    /// Whether the batch calls for a rebalance.
    uneven: bool,
}

impl Draft {
    fn change_groups(&mut self, changes: &BTreeMap<&Name, &Change>) -> Result<(), Refusal> {
        let mut leaving = Vec::new();
        let mut drained = None;
        for (&name, change) in changes {
            match (change, self.config.group(name)) {
                (Change::Join(_, group), None) => {
                    self.put(name, group.clone())?;
                    self.uneven = true;
                }
                (Change::Join(_, group), Some(old)) if !old.is_like(group) => {
                    return Err(Refusal::JoinedOtherwise(name.clone()));
                }
                (Change::Leave(_), Some(_)) => leaving.push(name),
                (Change::Update { servers, weight, .. }, Some(old)) => {
                    let servers = servers.as_ref().unwrap_or(&old.servers).clone();
                    let weight = weight.unwrap_or(old.weight);
                    self.uneven |= weight != old.weight;
                    if weight == 0 && old.weight > 0 {
                        drained = Some(name);
                    }
                    self.put(name, Group { servers, weight })?;
                }
                (Change::Update { .. }, None) => return Err(Refusal::UnknownGroup(name.clone())),
                _ => self.ignored.push(name.clone()),
            }
        }
        self.uneven |= !leaving.is_empty();
        leaving.into_iter().for_each(|name| self.config.remove_group(name));

        match drained {
            Some(name) if self.config.weights().next().is_none() => {
                Err(Refusal::DrainsLastGroup(name.clone()))
            }
            _ if self.config.group_count() > MAX_GROUPS => Err(Refusal::TooManyGroups),
            _ if self.config.server_bytes() > MAX_MAP_SERVER_BYTES => Err(Refusal::TooManyAddresses),
            _ => Ok(()),
        }
    }

    fn put(&mut self, name: &Name, group: Group) -> Result<(), Refusal> {
        Group::check_servers(&group.servers)
            .map_err(|problem| Refusal::InvalidServers { group: name.clone(), problem })?;
        self.config.put_group(name.clone(), group);
        Ok(())
    }

    /// Applies the moves and then the rebalance, which treats them as pins so as not to undo them.
    fn move_shards(&mut self, moves: &BTreeMap<Shard, (&Name, bool)>) -> Result<(), Refusal> {
        let has_weight = |config: &Config, name: &Name| config.group(name).is_some_and(|g| g.weight > 0);
        let mut seats = Vec::with_capacity(moves.len());
        for (&shard, &(group, pin)) in moves {
            let old = self.config.seats.get(shard).ok_or_else(|| self.unknown(shard))?;
            let slot = self.config.slot_of(group).ok_or_else(|| Refusal::UnknownGroup(group.clone()))?;
            let pin_stands = self.config.target(shard).is_some_and(|old| has_weight(&self.config, old));
            let pinned = pin || (old.pinned() && pin_stands);
            if pinned && !has_weight(&self.config, group) {
                return Err(Refusal::PinsToDrainedGroup { shard, group: group.clone() });
            }
            self.config.seats.set(shard, ShardEntry::new(slot, true));
            seats.push((shard, pinned));
        }
        if self.uneven {
            rebalance(&mut self.config);
        }
        for (shard, _) in seats.into_iter().filter(|&(_, pinned)| !pinned) {
            self.config.set_pin(shard, false);
        }
        Ok(())
    }

    fn unknown(&self, shard: Shard) -> Refusal {
        Refusal::UnknownShard { shard, shards: self.config.shard_count() }
    }
}
