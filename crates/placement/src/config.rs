//! One version of a map: its groups, and the group that each shard is assigned to.

use std::{collections::BTreeMap, fmt, sync::Arc};

use crate::{
    Shard,
    delta::{Delta, Move},
    group::Group,
    name::Name,
    seats::{GroupIndex, NOBODY, Seats, ShardEntry},
};

/// A map's groups and its assignment. Clones are cheap, and share what they have in common.
///
/// Every assigned shard names one of the groups, and only assigned shards are pinned.
#[derive(Clone)]
pub struct Config {
    roster: Arc<GroupTable>,
    pub(crate) seats: Seats,
}

/// A config's groups. Each has a slot, a small number that the shard table stores in place of its name.
#[derive(Clone)]
struct GroupTable {
    groups: BTreeMap<Name, (GroupIndex, Arc<Group>)>,
    /// Indexed by slot.
    names: Vec<Option<Name>>,
    free: Vec<GroupIndex>,
    server_bytes: usize,
}

impl Config {
    /// A map of `shards` shards with no groups.
    pub fn empty(shards: u32) -> Self {
        let roster =
            GroupTable { groups: BTreeMap::new(), names: vec![None], free: Vec::new(), server_bytes: 0 };
        Self { roster: Arc::new(roster), seats: Seats::empty(shards) }
    }

    /// A config from its parts. `owners` has, for each shard, 0 for no group or a position in `groups` counted from 1.
    /// Gives `None` if the parts do not fit together.
    pub fn unpack(groups: Vec<(Name, Group)>, owners: &[u32], pins: &[Shard]) -> Option<Self> {
        let mut config = Self::empty(u32::try_from(owners.len()).ok()?);
        let count = groups.len();
        groups.into_iter().for_each(|(name, group)| config.put_group(name, group));
        if config.group_count() != count || owners.iter().any(|&owner| owner as usize > count) {
            return None;
        }
        for (shard, &owner) in (0..).zip(owners).filter(|&(_, &owner)| owner != 0) {
            config.seats.set(shard, ShardEntry::new(owner as GroupIndex, false));
        }
        pins.iter().try_for_each(|&shard| config.set_pin(shard, true))?;
        Some(config)
    }

    /// The assignment in the form that [`Config::unpack`] takes, with groups numbered in the order of
    /// [`Config::groups`].
    pub fn packed_owners(&self) -> Vec<u32> {
        let mut places = vec![0; self.slot_count()];
        for (place, (slot, _)) in (1..).zip(self.roster.groups.values()) {
            places[*slot] = place;
        }
        self.seats.iter().map(|seat| places[seat.slot()]).collect()
    }

    /// The number of shards.
    pub fn shard_count(&self) -> u32 {
        self.seats.len()
    }

    /// The number of groups.
    pub fn group_count(&self) -> usize {
        self.roster.groups.len()
    }

    /// The groups, in name order.
    pub fn groups(&self) -> impl Iterator<Item = (&Name, &Group)> {
        self.roster.groups.iter().map(|(name, (_, group))| (name, &**group))
    }

    /// The group of that name.
    pub fn group(&self, name: &str) -> Option<&Group> {
        self.roster.groups.get(name).map(|(_, group)| &**group)
    }

    /// The group that `shard` is assigned to.
    pub fn target(&self, shard: Shard) -> Option<&Name> {
        self.name_in(self.seats.get(shard)?.slot())
    }

    /// Each shard's group, in shard order.
    pub fn targets(&self) -> impl Iterator<Item = Option<&Name>> {
        self.seats.iter().map(|seat| self.name_in(seat.slot()))
    }

    /// Whether rebalancing must leave `shard` where it is.
    pub fn is_pinned(&self, shard: Shard) -> bool {
        self.seats.get(shard).is_some_and(ShardEntry::pinned)
    }

    /// The pinned shards, ascending.
    pub fn pins(&self) -> impl Iterator<Item = Shard> {
        (0..).zip(self.seats.iter()).filter(|(_, seat)| seat.pinned()).map(|(shard, _)| shard)
    }

    /// What turns this config into `next`, which has as many shards.
    pub fn delta_to(&self, next: &Self) -> Delta {
        let mut delta = Delta::default();
        // For each of our slots, the same group's slot in `next`. `None` if the two configs share one roster.
        let mut successors = None;
        if !Arc::ptr_eq(&self.roster, &next.roster) {
            let slots = successors.insert(vec![GroupIndex::MAX; self.slot_count()]);
            slots[NOBODY] = NOBODY;
            let mut ours = self.roster.groups.iter().peekable();
            for (name, (slot, group)) in &next.roster.groups {
                while let Some((gone, _)) = ours.next_if(|(ours, _)| *ours < name) {
                    delta.left.push(gone.clone());
                }
                match ours.next_if(|(ours, _)| *ours == name) {
                    None => drop(delta.joined.insert(name.clone(), Group::clone(group))),
                    Some((_, (old_slot, old))) => {
                        slots[*old_slot] = *slot;
                        if old != group {
                            delta.updated.insert(name.clone(), Group::clone(group));
                        }
                    }
                }
            }
            delta.left.extend(ours.map(|(gone, _)| gone.clone()));
        }
        for (first, before, after) in self.seats.unshared(&next.seats) {
            for (shard, (old, new)) in (first..).zip(before.iter().zip(after)) {
                if successors.as_ref().map_or(old.slot(), |slots| slots[old.slot()]) != new.slot() {
                    let from = self.name_in(old.slot()).cloned();
                    let to = next.name_in(new.slot()).cloned();
                    delta.moves.push(Move { shard, from, to });
                }
                match (old.pinned(), new.pinned()) {
                    (false, true) => delta.pinned.push(shard),
                    (true, false) => delta.unpinned.push(shard),
                    _ => {}
                }
            }
        }
        delta
    }

    /// Advances by a delta that was computed from an equal config. Gives `None`, and leaves this config
    /// partly changed, if the delta names a shard or a group that does not exist.
    #[must_use]
    pub fn apply(&mut self, delta: &Delta) -> Option<()> {
        for (name, group) in delta.joined.iter().chain(&delta.updated) {
            self.put_group(name.clone(), group.clone());
        }
        delta.unpinned.iter().try_for_each(|&shard| self.set_pin(shard, false))?;
        for Move { shard, to, .. } in &delta.moves {
            let slot = to.as_ref().map_or(Some(NOBODY), |name| self.slot_of(name))?;
            self.seats.set(*shard, ShardEntry::new(slot, self.seats.get(*shard)?.pinned()));
        }
        delta.pinned.iter().try_for_each(|&shard| self.set_pin(shard, true))?;
        delta.left.iter().for_each(|name| self.remove_group(name));
        Some(())
    }

    pub(crate) fn set_pin(&mut self, shard: Shard, pinned: bool) -> Option<()> {
        let slot = self.seats.get(shard)?.slot();
        (slot != NOBODY || !pinned).then(|| self.seats.set(shard, ShardEntry::new(slot, pinned)))
    }

    pub(crate) fn put_group(&mut self, name: Name, group: Group) {
        let roster = Arc::make_mut(&mut self.roster);
        roster.server_bytes += server_bytes(&group);
        if let Some((_, old)) = roster.groups.get_mut(&name) {
            roster.server_bytes -= server_bytes(old);
            *old = Arc::new(group);
            return;
        }
        let slot = roster.free.pop().unwrap_or(roster.names.len());
        roster.names.resize(roster.names.len().max(slot + 1), None);
        roster.names[slot] = Some(name.clone());
        roster.groups.insert(name, (slot, Arc::new(group)));
    }

    /// Frees the group's slot. The caller must reassign its shards before adding another group, which may reuse the
    /// slot.
    pub(crate) fn remove_group(&mut self, name: &str) {
        let roster = Arc::make_mut(&mut self.roster);
        if let Some((slot, group)) = roster.groups.remove(name) {
            roster.names[slot] = None;
            roster.free.push(slot);
            roster.server_bytes -= server_bytes(&group);
        }
    }

    pub(crate) fn slot_of(&self, name: &str) -> Option<GroupIndex> {
        self.roster.groups.get(name).map(|(slot, _)| *slot)
    }

    pub(crate) fn slot_count(&self) -> usize {
        self.roster.names.len()
    }

    /// The slot and weight of each group that has weight, in name order.
    pub(crate) fn weights(&self) -> impl Iterator<Item = (GroupIndex, u64)> {
        let all = self.roster.groups.values().map(|(slot, group)| (*slot, u64::from(group.weight)));
        all.filter(|&(_, weight)| weight > 0)
    }

    /// The total length of all server addresses.
    pub fn server_bytes(&self) -> usize {
        self.roster.server_bytes
    }

    fn name_in(&self, slot: GroupIndex) -> Option<&Name> {
        self.roster.names[slot].as_ref()
    }
}

fn server_bytes(group: &Group) -> usize {
    group.servers.iter().map(String::len).sum()
}

impl PartialEq for Config {
    fn eq(&self, other: &Self) -> bool {
        self.shard_count() == other.shard_count() && self.delta_to(other).is_empty()
    }
}

impl Eq for Config {}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("groups", &self.groups().collect::<BTreeMap<_, _>>())
            .field("shards", &self.targets().collect::<Vec<_>>())
            .field("pins", &self.pins().collect::<Vec<_>>())
            .finish()
    }
}
