//! One version of a map: its groups, and the group that each shard is assigned to.

use std::{collections::BTreeMap, fmt, sync::Arc};

use crate::{
    group::Group,
    keys::Shard,
    limits::MAX_STANDBYS,
    name::Name,
    rule::{Bound, Rule},
    seats::{GroupIndex, NOBODY, Seats, ShardEntry},
    shard_names::ShardNames,
};

/// A map's groups and its assignment. Clones are cheap, and share what they have in common.
///
/// Every assigned shard names one of the groups, and only assigned shards are pinned.
#[derive(Clone)]
pub struct Config {
    roster: Arc<GroupTable>,
    /// The primaries.
    pub(crate) seats: Seats,
    /// A column for each standby that a shard should have. A shard's standbys fill the first ones, in name order.
    pub(crate) standbys: Vec<Seats>,
    pub(crate) names: Option<ShardNames>,
    pub(crate) rules: Arc<BTreeMap<Name, Bound>>,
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
        Self {
            roster: Arc::new(roster),
            seats: Seats::empty(shards),
            standbys: Vec::new(),
            names: None,
            rules: Arc::default(),
        }
    }

    /// A named map with no shards and no groups.
    pub fn named() -> Self {
        Self { names: Some(ShardNames::unused(0)), ..Self::empty(0) }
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

    /// Adds standbys to a config from [`Config::unpack`]. `standbys` has `count` entries for each shard, numbered as
    /// owners are. Gives `None` if they do not fit.
    #[doc(hidden)]
    pub fn unpack_standbys(mut self, count: u32, standbys: &[u32]) -> Option<Self> {
        (count <= MAX_STANDBYS && standbys.len() == count as usize * self.shard_count() as usize)
            .then_some(())?;
        self.set_standby_count(count);
        let mut slots = Vec::new();
        for (shard, row) in (0..).zip(standbys.chunks(count.max(1) as usize)) {
            slots.extend(row.iter().map(|&place| place as GroupIndex).filter(|&slot| slot != NOBODY));
            slots.iter().all(|&slot| slot < self.slot_count()).then_some(())?;
            slots.sort_by_key(|&slot| self.name_in(slot));
            let primary = self.seats.get(shard)?.slot();
            let is_distinct = slots.windows(2).all(|pair| pair[0] != pair[1]) && !slots.contains(&primary);
            (is_distinct && (primary != NOBODY || slots.is_empty())).then_some(())?;
            self.set_standbys(shard, slots.drain(..));
        }
        Some(self)
    }

    /// Names the shards of a config from [`Config::unpack`]. `None` is a number that is not in use. Gives `None` if a
    /// name is there twice, or such a number has a group.
    #[doc(hidden)]
    pub fn unpack_names(mut self, names: Vec<Option<Name>>) -> Option<Self> {
        (names.len() == self.shard_count() as usize).then_some(())?;
        self.names = Some(ShardNames::unused(0));
        for (shard, name) in (0..).zip(names) {
            self.names.as_mut()?.grow();
            match name {
                Some(name) => self.shard_named(&name).is_none().then(|| self.add_shard(shard, name))?,
                None => self.target(shard).is_none().then(|| self.remove_shard(shard))?,
            }
        }
        Some(self)
    }

    /// The standbys in the form that [`Config::unpack_standbys`] takes.
    #[doc(hidden)]
    pub fn packed_standbys(&self) -> Vec<u32> {
        let places = self.places();
        let row = |shard| self.standbys.iter().filter_map(move |column| column.get(shard));
        (0..self.shard_count()).flat_map(row).map(|seat| places[seat.slot()]).collect()
    }

    /// The assignment in the form that [`Config::unpack`] takes, with groups numbered in the order of
    /// [`Config::groups`].
    pub fn packed_owners(&self) -> Vec<u32> {
        let places = self.places();
        self.seats.iter().map(|seat| places[seat.slot()]).collect()
    }

    /// For each slot, its group's position in name order, counted from 1.
    fn places(&self) -> Vec<u32> {
        let mut places = vec![0; self.slot_count()];
        for (place, (slot, _)) in (1..).zip(self.roster.groups.values()) {
            places[*slot] = place;
        }
        places
    }

    /// The number of shards. In a named map, it is one more than the highest number that a shard has had.
    pub fn shard_count(&self) -> u32 {
        self.seats.len()
    }

    /// The rules, in name order.
    pub fn rules(&self) -> impl Iterator<Item = (&Name, &Rule)> {
        self.rules.iter().map(|(name, bound)| (name, &bound.rule))
    }

    /// Whether the map has any rule.
    pub fn has_rules(&self) -> bool {
        !self.rules.is_empty()
    }

    /// Adds or replaces a rule, and moves nothing. The error says what is wrong with its shards.
    #[doc(hidden)]
    pub fn put_rule(&mut self, name: Name, rule: Rule) -> Result<(), String> {
        let bound = Bound::new(rule, self.is_named())?;
        Arc::make_mut(&mut self.rules).insert(name, bound);
        Ok(())
    }

    pub(crate) fn remove_rule(&mut self, name: &str) -> bool {
        Arc::make_mut(&mut self.rules).remove(name).is_some()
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

    /// How many standbys each shard should have.
    pub fn standby_count(&self) -> u32 {
        self.standbys.len() as u32
    }

    /// The groups that keep a warm copy of `shard`, in name order.
    pub fn standbys(&self, shard: Shard) -> impl Iterator<Item = &Name> {
        self.standbys.iter().filter_map(move |column| self.name_in(column.get(shard)?.slot()))
    }

    /// How many shards the group is the primary of.
    pub fn primaries_on(&self, group: &str) -> u32 {
        self.slot_of(group).map_or(0, |slot| self.seats.count(slot))
    }

    /// How many shards the group has a copy of, as their primary or as a standby.
    pub fn copies_on(&self, group: &str) -> u32 {
        self.slot_of(group).map_or(0, |slot| self.copies_in(slot))
    }

    /// Whether shards have names, and come and go.
    pub fn is_named(&self) -> bool {
        self.names.is_some()
    }

    /// The number of shards that exist. In a named map that can be less than [`Config::shard_count`].
    pub fn shards_in_use(&self) -> u32 {
        self.names.as_ref().map_or(self.shard_count(), ShardNames::len)
    }

    /// Whether a shard has this number.
    pub fn has_shard(&self, shard: Shard) -> bool {
        self.seats.get(shard).is_some_and(|seat| seat != ShardEntry::UNUSED)
    }

    /// The name of `shard`, in a named map.
    pub fn shard_name(&self, shard: Shard) -> Option<&Name> {
        self.names.as_ref()?.by_number.get(shard)?.as_ref()
    }

    /// The number of the shard of that name, in a named map.
    pub fn shard_named(&self, name: &str) -> Option<Shard> {
        self.names.as_ref()?.number(name)
    }

    /// Names a number. If it was not in use, the shard has no group.
    pub(crate) fn add_shard(&mut self, shard: Shard, name: Name) {
        let Some(names) = &mut self.names else { return };
        while self.seats.len() <= shard {
            names.grow();
            self.seats.grow(ShardEntry::UNUSED);
            self.standbys.iter_mut().for_each(|column| column.grow(ShardEntry::EMPTY));
        }
        names.set(shard, Some(name));
        if !self.has_shard(shard) {
            self.seats.set(shard, ShardEntry::EMPTY);
        }
    }

    pub(crate) fn remove_shard(&mut self, shard: Shard) {
        let Some(names) = &mut self.names else { return };
        names.set(shard, None);
        self.seats.set(shard, ShardEntry::UNUSED);
        self.set_standbys(shard, []);
    }

    /// Adds empty columns, or drops the last ones.
    pub(crate) fn set_standby_count(&mut self, count: u32) {
        self.standbys.resize(count as usize, Seats::empty(self.seats.len()));
    }

    /// `slots` are in name order.
    pub(crate) fn set_standbys(&mut self, shard: Shard, slots: impl IntoIterator<Item = GroupIndex>) {
        let mut slots = slots.into_iter();
        for column in &mut self.standbys {
            let seat = ShardEntry::new(slots.next().unwrap_or(NOBODY), false);
            if seat != ShardEntry::EMPTY || column.get(shard) != Some(seat) {
                column.set(shard, seat);
            }
        }
    }

    /// Makes `slot` the primary. A standby changes places with the old primary. Any other group takes the place of a
    /// copy in its own zone, or else of the old primary, so the copies are spread as evenly as they were.
    pub(crate) fn set_primary(&mut self, shard: Shard, slot: GroupIndex, pinned: bool) {
        let old = self.seats.get(shard).map_or(NOBODY, ShardEntry::slot);
        self.seats.set(shard, ShardEntry::new(slot, pinned));
        let zone = |slot| self.group(self.name_in(slot)?)?.zone.as_ref();
        let is_beside = |other| zone(slot).is_some() && zone(other) == zone(slot);
        let mut standbys: Vec<_> =
            self.standbys.iter().filter_map(|it| Some(it.get(shard)?.slot())).collect();
        let beside = || standbys.iter().position(|&other| is_beside(other)).filter(|_| !is_beside(old));
        if let Some(replaced) = standbys.iter().position(|&other| other == slot).or_else(beside) {
            standbys[replaced] = old;
            standbys.retain(|&slot| self.name_in(slot).is_some());
            standbys.sort_by_key(|&slot| self.name_in(slot));
            self.set_standbys(shard, standbys);
        }
    }

    /// The groups that have a copy of `shard`, the primary first.
    pub(crate) fn copies_of(&self, shard: Shard) -> impl Iterator<Item = GroupIndex> {
        let seats =
            [&self.seats].into_iter().chain(&self.standbys).filter_map(move |column| column.get(shard));
        seats.map(ShardEntry::slot).filter(|&slot| self.name_in(slot).is_some())
    }

    /// What to call a shard in a message.
    pub(crate) fn label(&self, shard: Shard) -> String {
        self.shard_name(shard).map_or_else(|| shard.to_string(), Name::to_string)
    }

    pub(crate) fn copies_in(&self, slot: GroupIndex) -> u32 {
        self.seats.count(slot) + self.standbys.iter().map(|column| column.count(slot)).sum::<u32>()
    }

    /// The groups with their slots, in name order.
    pub(crate) fn slots(&self) -> impl Iterator<Item = (&Name, GroupIndex, &Group)> {
        self.roster.groups.iter().map(|(name, (slot, group))| (name, *slot, &**group))
    }

    pub(crate) fn shares_groups_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.roster, &other.roster)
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

    pub(crate) fn name_in(&self, slot: GroupIndex) -> Option<&Name> {
        self.roster.names[slot].as_ref()
    }
}

fn server_bytes(group: &Group) -> usize {
    group.servers.iter().map(String::len).sum()
}

impl PartialEq for Config {
    fn eq(&self, other: &Self) -> bool {
        let shape = |config: &Self| (!config.is_named()).then(|| config.shard_count());
        shape(self) == shape(other) && self.delta_to(other).is_empty()
    }
}

impl Eq for Config {}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("groups", &self.groups().collect::<BTreeMap<_, _>>())
            .field("shards", &self.targets().collect::<Vec<_>>())
            .field("pins", &self.pins().collect::<Vec<_>>())
            .field("rules", &self.rules().collect::<Vec<_>>())
            .field("standbys", &self.packed_standbys())
            .field("names", &self.names.iter().flat_map(|names| names.by_number.iter()).collect::<Vec<_>>())
            .finish()
    }
}
