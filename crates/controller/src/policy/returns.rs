//! What a leased map remembers of a worker that has gone, for when one of that name returns. All of this is from level 2.
//!
//! The weight and the pins that an operator gave the group hold again. And a group whose processes keep dying is
//! *damped*: it joins with no weight, and waits longer each time for its share.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use itertools::Itertools;
use shardwright_placement::{Change, Name, Shard};
use shardwright_proto::stored::FormerGroup;
use shardwright_replica::{Rows, decode};

use super::edit::{Edit, Executor};
use crate::{
    failure::Result,
    state::{
        Map,
        keys::{self, RowKind},
    },
};

/// A process that lasts this long has not died early.
const LONG_LIFE_MS: u64 = 300_000;
const FIRST_WAIT_MS: u64 = 4000;
const LONGEST_WAIT_MS: u64 = 300_000;
/// How long a group is remembered if no operator has decided anything about it. Workers may get a new name at each start.
const MEMORY_MS: u64 = 24 * 3_600_000;
/// Keeps a decision small.
const MAX_FORGOTTEN_AT_ONCE: usize = 1000;

pub(crate) fn former_groups<'a>(
    rows: &'a dyn Rows,
    map: &Map,
) -> impl Iterator<Item = io::Result<(Name, FormerGroup)>> + use<'a> {
    let prefix = keys::row(map.number, RowKind::FormerGroup, &[]);
    rows.scan_prefix(&prefix).map(move |row| {
        let (key, value) = row?;
        Ok((
            Name::new(&String::from_utf8_lossy(&key[prefix.len()..])).map_err(io::Error::other)?,
            decode(value)?,
        ))
    })
}

/// The groups that an operator drained, and whose processes have since gone.
pub(crate) fn drained_groups(rows: &dyn Rows, map: &Map) -> io::Result<Vec<(Name, FormerGroup)>> {
    former_groups(rows, map)
        .filter_ok(|(name, former)| former.drained && map.ledger.group(name).is_none())
        .collect()
}

impl Executor<'_> {
    /// Call it before `groups` are taken out of the config because their processes have stopped, or have `died`.
    pub(super) fn remember_groups(&self, edit: &mut Edit, groups: &[Name], died: bool) -> Result<()> {
        let mut pins = BTreeMap::<Name, Vec<Shard>>::new();
        for shard in edit.map.config.pins() {
            if let Some(group) = edit.map.config.target(shard).filter(|group| groups.contains(group)) {
                pins.entry(group.clone()).or_default().push(shard);
            }
        }
        for group in groups {
            let Some(leaving) = edit.map.ledger.group(group) else { continue };
            let Some(weight) = leaving.weight else { continue };
            let crashed = died && !leaving.is_expected_to_stop();
            let record = leaving.record.clone();
            let is_damped = record.damped_until > 0;
            let pins = pins.remove(group).unwrap_or_default();
            for &shard in &pins {
                edit.map.ledger.annotate(shard, |entry| entry.pinned_to = Some(group.clone()));
            }
            let last_heard_at =
                edit.clock.now.saturating_sub(if died { self.quiet_ms(group, &record) } else { 0 });
            edit.update_former(self.txn, group, |former| {
                former.weight = Some(if is_damped { record.undamped_weight } else { weight });
                former.asked_weight = record.asked_weight;
                former.pins.extend(pins);
                former.last_heard_at = last_heard_at;
                let is_early =
                    crashed && last_heard_at < record.attached_at.max(record.damped_until) + LONG_LIFE_MS;
                former.early_deaths = if is_early { former.early_deaths + 1 } else { 0 };
            })?;
        }
        Ok(())
    }

    /// Forgets groups that went long ago, but for those with a decision of an operator that still holds.
    pub(super) fn forget_old_groups(&self, edit: &mut Edit) -> Result<()> {
        let is_stale = |(name, former): &(Name, FormerGroup)| {
            let has_own_weight = former.weight.is_some() && former.weight != former.asked_weight;
            former.last_heard_at + MEMORY_MS < edit.clock.now
                && !(former.drained || former.dismissed || has_own_weight)
                && former.pins.is_empty()
                && former.banned.is_empty()
                && edit.map.ledger.group(name).is_none()
        };
        let stale = former_groups(self.txn, &edit.map).filter_ok(is_stale).take(MAX_FORGOTTEN_AT_ONCE);
        stale.collect::<io::Result<Vec<_>>>()?.into_iter().for_each(|(name, _)| edit.forget(name));
        Ok(())
    }

    /// Records these groups' primaries, because balancing by load would not give them back when the groups return.
    pub(super) fn remember_primaries(&self, edit: &mut Edit, groups: &[Name]) -> Result<()> {
        for group in groups.iter().filter(|_| edit.is_decided && edit.map.balances_load()).collect::<Vec<_>>()
        {
            let primaries = edit.map.ledger.holdings(group).map(|(shard, _)| shard).collect();
            edit.update_former(self.txn, group, |former| former.primaries = primaries)?;
        }
        Ok(())
    }

    /// Adds the moves that give a returning group those of its primaries that it still has a copy of.
    pub(super) fn take_primaries(
        &self,
        edit: &mut Edit,
        group: &Name,
        changes: &mut Vec<Change>,
    ) -> Result<()> {
        if !edit.is_decided || edit.load_moves.is_none() {
            return Ok(());
        }
        let mut primaries = BTreeSet::new();
        edit.update_former(self.txn, group, |former| primaries.extend(former.primaries.drain(..)))?;
        for change in &*changes {
            if let Change::Move { shard, .. } = change {
                primaries.remove(shard);
            }
        }
        let config = &edit.map.config;
        primaries.retain(|&shard| {
            config.has_shard(shard)
                && !config.is_pinned(shard)
                && config.standbys(shard).any(|it| it == group)
        });
        changes.extend(primaries.into_iter().map(|shard| Change::Move {
            shard,
            group: group.clone(),
            pin: false,
        }));
        changes.push(Change::KeepCopies);
        Ok(())
    }

    /// Gives a damped group its weight and its pins.
    pub(super) fn undamp(&self, edit: &mut Edit, group: &Name) -> Result<()> {
        let damped = edit.map.ledger.group(group).filter(|it| it.is_damped() && it.weight.is_some());
        let Some(weight) = damped.map(|it| it.record.undamped_weight) else { return Ok(()) };
        edit.map.ledger.update_group(group, |record| (record.damped_until, record.trial) = (0, None));
        let mut changes = self.take_pins(edit, group, weight)?;
        changes.push(Change::Update {
            group: group.clone(),
            servers: None,
            weight: Some(weight),
            zone: None,
        });
        edit.commit(edit.plan(&changes)?, &format!("{group} has stayed up"));
        Ok(())
    }

    /// The moves that pin the group's shards to it again, but for those that an operator has moved since.
    pub(super) fn take_pins(&self, edit: &mut Edit, group: &Name, weight: u32) -> Result<Vec<Change>> {
        let mut pins = edit.former(self.txn, group)?.unwrap_or_default().pins;
        if !pins.is_empty() {
            edit.update_former(self.txn, group, |former| former.pins.clear())?;
        }
        pins.retain(|&shard| {
            edit.map.ledger.update(shard, |entry| entry.pinned_to.take_if(|it| it == group).is_some())
                && weight > 0
        });
        Ok(pins.into_iter().map(|shard| Change::Move { shard, group: group.clone(), pin: true }).collect())
    }

    /// What an operator does now overrides what was remembered.
    pub(super) fn forget_overridden(&self, edit: &mut Edit, changes: &[Change]) -> Result<()> {
        for change in changes {
            match change {
                Change::Move { shard, .. } | Change::Unpin(shard) => {
                    edit.map.ledger.annotate(*shard, |entry| entry.pinned_to = None);
                }
                Change::Update { group, weight: Some(_), .. } | Change::Leave(group) => {
                    if edit.map.ledger.group(group).is_some_and(|it| it.is_damped()) {
                        edit.map.ledger.update_group(group, |record| record.damped_until = 0);
                    }
                    if edit.former(self.txn, group)?.is_some() {
                        self.take_pins(edit, group, 0)?;
                        edit.update_former(self.txn, group, |former| {
                            (former.weight, former.early_deaths) = (None, 0)
                        })?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// How long a returning group waits for its share. It does not wait if no other group could take that.
pub(super) fn damping_ms(map: &Map, former: &FormerGroup) -> u64 {
    match former.early_deaths.checked_sub(2) {
        Some(doublings) if map.config.groups().any(|(_, group)| group.weight > 0) => wait_ms(doublings),
        _ => 0,
    }
}

pub(super) fn wait_ms(doublings: u32) -> u64 {
    (FIRST_WAIT_MS << doublings.min(16)).min(LONGEST_WAIT_MS)
}
