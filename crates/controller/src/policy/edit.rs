//! One operation's changes to one map.
//!
//! They are made on a clone of the map, and written to the rows only by `Executor::save`. So an operation that is
//! refused part of the way through changes nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use prost::Message;
use shardwright_placement::{Change, Name, Plan, Refusal, Shard, plan, plan_around};
use shardwright_proto::{Code, Error, model::Mode, stored, v1};
use shardwright_replica::{Level, Rows, Stamp, Txn, decode};

use crate::{
    failure::Result,
    ledger::{Clock, Entry, Grant},
    state::{
        Map, State, history, holders,
        keys::{self, RowKind},
    },
    view::Heard,
};

/// Ids and incarnations stay below 2⁵³, so that JSON numbers carry them exactly.
const JSON_SAFE: u64 = (1 << 53) - 1;

/// What an operation runs against.
pub(crate) struct Executor<'a> {
    pub state: &'a mut State,
    pub txn: &'a mut Txn,
    pub stamp: Stamp,
    pub actor: &'a str,
    pub nonce: u64,
    pub load_moves: Option<Arc<stored::LoadMoves>>,
    /// What the leader has heard from the operation's map. `None` where every replica runs the operation itself.
    pub heard: Option<&'a Heard>,
}

/// A working copy of one map, with the history events and former-group records that saving it will write.
pub(super) struct Edit {
    pub map: Map,
    pub clock: Clock,
    /// Why a holder that loses a shard loses it.
    pub cause: &'static str,
    /// Whether the leader alone is deciding this.
    pub is_decided: bool,
    before: Arc<Map>,
    actor: String,
    pub load_moves: Option<Arc<stored::LoadMoves>>,
    events: Vec<v1::Event>,
    former: BTreeMap<Name, Option<stored::FormerGroup>>,
}

impl<'a> Executor<'a> {
    pub fn new(state: &'a mut State, txn: &'a mut Txn, stamp: Stamp) -> Self {
        Self { state, txn, stamp, actor: "", nonce: 0, load_moves: None, heard: None }
    }

    /// An id that is random and never zero. It comes from the command's nonce, so every replica gets the same one.
    pub fn random_id(&self) -> u64 {
        (self.nonce & JSON_SAFE).max(1)
    }

    pub(super) fn edit(&self, map: &str) -> Result<Edit> {
        Ok(self.edit_from(self.state.map(map)?.clone()))
    }

    pub(super) fn edit_from(&self, before: Arc<Map>) -> Edit {
        Edit {
            map: Map::clone(&before),
            clock: Clock {
                now: self.stamp.unix_millis,
                counter: self.state.meta.counter,
                is_decided: self.heard.is_some(),
            },
            before,
            cause: "",
            is_decided: self.heard.is_some(),
            actor: self.actor.to_owned(),
            load_moves: self.load_moves.clone(),
            events: Vec::new(),
            former: BTreeMap::new(),
        }
    }

    /// Starts the hand-offs that the edit made possible, writes the rows that changed, and puts the new map in the
    /// state.
    pub(super) fn save(&mut self, edit: Edit) -> Arc<Map> {
        let Edit { mut map, mut clock, before, events, former, cause, is_decided, .. } = edit;
        if map.no_grants_until <= clock.now {
            map.no_grants_until = 0;
        }
        if map.mode != Mode::Table {
            map.ledger.set_rules(map.rules());
            map.ledger.advance(&mut clock);
            if self.txn.level() >= Level::TWO {
                record_changes(&mut map, &before, clock.now);
            }
            if is_decided {
                record_holders(self.txn, &mut map, &before, clock.now, cause);
            }
        }
        self.state.meta.counter = clock.counter;
        map.info.revision += 1;

        history::append(self.txn, &mut map, events);
        let mut write = |key: Vec<u8>, old: Option<Vec<u8>>, new: Option<Vec<u8>>| {
            if new != old {
                self.txn.write(key, new.map(Into::into));
            }
        };
        for (shard, old, new) in map.ledger.entries_since(&before.ledger) {
            let row = |entry: Option<&Entry>| {
                Some(entry?.to_stored().encode_to_vec()).filter(|row| !row.is_empty())
            };
            write(keys::shard(map.number, shard), row(old), row(new));
        }
        for (group, old, new) in map.ledger.groups_since(&before.ledger) {
            let [old, new] = [old, new]
                .map(|group_state| group_state.map(|group_state| group_state.record.encode_to_vec()));
            write(keys::row(map.number, RowKind::Groups, group.as_bytes()), old, new);
        }
        for (group, former) in former {
            let key = keys::row(map.number, RowKind::FormerGroup, group.as_bytes());
            self.txn.write(key, former.map(|former| former.encode_to_vec().into()));
        }
        self.txn.put(keys::map(&map.name), map.record().encode_to_vec());
        let map = Arc::new(map);
        self.state.maps.insert(map.name.clone(), map.clone());
        map
    }
}

/// Notes when each shard of a leased map was granted, and what was ordered for each shard of a durable one.
fn record_changes(map: &mut Map, before: &Map, now: u64) {
    let is_leased = map.mode == Mode::Leased;
    let after = map.ledger.clone();
    for (shard, old, _) in after.entries_since(&before.ledger).filter(|(.., new)| new.is_some()) {
        map.ledger.annotate(shard, |entry| match &mut entry.holder {
            Some(grant)
                if is_leased
                    && grant.since == 0
                    && old.is_none_or(|it| it.holder.as_ref() != Some(grant)) =>
            {
                grant.since = now
            }
            _ if is_leased => {}
            _ => entry.remember_orders(old),
        });
    }
}

fn record_holders(txn: &mut Txn, map: &mut Map, before: &Map, unix_millis: u64, cause: &str) {
    let (after, none) = (map.ledger.clone(), Entry::default());
    if let Some(growth) = map.growth_since(before) {
        for (shard, Grant { group, epoch, .. }) in
            after.entries().filter_map(|(it, entry)| Some((it, entry.holder.as_ref()?)))
        {
            let cause = format!("divided from shard {} of {}", growth.parent(shard), growth.from);
            let change = v1::HolderChange { unix_millis, group: group.to_string(), epoch: *epoch, cause };
            holders::record(txn, map.number, shard, 0, &change);
            map.ledger.annotate(shard, |entry| entry.holder_changes = 1);
        }
        return;
    }
    for (shard, old, new) in after.entries_since(&before.ledger) {
        let old = old.unwrap_or(&none);
        let Some(new) = new.filter(|it| it.holder_changes == old.holder_changes) else {
            holders::forget(txn, map.number, shard, old.holder_changes);
            continue;
        };
        let [was, is] = [old, new].map(|it| it.holder.as_ref().map(|grant| (&grant.group, grant.epoch)));
        let from = new.handoff.as_ref().and_then(|it| it.from.as_ref());
        let cause = match (was, is, from) {
            _ if was == is => continue,
            (_, None, _) if cause.is_empty() => "it was released".to_owned(),
            (_, None, _) => cause.to_owned(),
            (_, _, Some(from)) => format!("handed off by {from}"),
            (Some((was, _)), Some((is, _)), _) if was == is => "its hand-off was called off".to_owned(),
            (Some((was, _)), ..) if !cause.is_empty() => format!("took over from {was}: {cause}"),
            _ => "nobody held it".to_owned(),
        };
        let (group, epoch) = is.map(|(group, epoch)| (group.to_string(), epoch)).unwrap_or_default();
        holders::record(
            txn,
            map.number,
            shard,
            new.holder_changes,
            &v1::HolderChange { unix_millis, group, epoch, cause },
        );
        map.ledger.annotate(shard, |entry| entry.holder_changes = entry.holder_changes.wrapping_add(1));
    }
}

impl Edit {
    /// Plans the controller's own changes. A move that a rule forbids is left out.
    pub fn plan(&self, changes: &[Change]) -> std::result::Result<Plan, Error> {
        self.plan_exactly(&[changes, &[Change::SkipUnlawful]].concat())
    }

    pub fn plan_exactly(&self, changes: &[Change]) -> std::result::Result<Plan, Error> {
        let is_busy = |shard| self.map.ledger.entry(shard).is_some();
        let moves = self.load_moves.as_ref().filter(|_| self.map.balances_load());
        let mut changes = changes.to_vec();
        changes.extend(moves.map(|_| Change::KeepPrimaries));
        changes.extend((!self.is_decided).then_some(Change::TakeRuns));
        let planned = plan_around(&self.map.config, &changes, is_busy);
        match moves {
            None => planned,
            Some(moves) => planned.and_then(|kept| self.add_moves(kept, &changes, moves)),
        }
        .map_err(|refusal| explain(&self.map, &refusal))
    }

    /// Adds those of the leader's moves that still make sense. The config may have changed since it planned them.
    fn add_moves(
        &self,
        kept: Plan,
        changes: &[Change],
        moves: &stored::LoadMoves,
    ) -> std::result::Result<Plan, Refusal> {
        let moved =
            |change: &Change| if let Change::Move { shard, .. } = change { Some(*shard) } else { None };
        let asked_for: BTreeSet<Shard> = changes.iter().filter_map(moved).collect();
        let (before, after) = (&self.map.config, &kept.config);
        let to_change = |&stored::load_moves::Move { shard, ref from, ref to }: &_| {
            let is_as_it_was = before.target(shard).is_some_and(|group| **group == **from);
            let may_move = after.has_shard(shard) && !after.is_pinned(shard) && !asked_for.contains(&shard);
            let may_take = after.group(to).is_some_and(|group| group.weight > 0 && !group.away);
            (is_as_it_was && may_move && may_take).then_some(Change::Move {
                shard,
                group: Name::new(to).ok()?,
                pin: false,
            })
        };
        let moves = moves.moves.iter().filter_map(to_change).chain([Change::SkipUnlawful]);
        let config = plan(after, &moves.collect::<Vec<_>>())?.config;
        Ok(Plan { delta: before.delta_to(&config), config, ignored: kept.ignored })
    }

    /// Makes a plan the next version, unless it changes nothing.
    pub fn commit(&mut self, plan: Plan, reason: &str) -> v1::Outcome {
        let map = &mut self.map;
        let changed = !plan.delta.is_empty();
        let delta = Some(v1::Delta::from(&plan.delta));
        if changed {
            (map.config, map.breaches) = (plan.config, Arc::default());
            map.info.version = map.versions_around(map.info.version + 1).1;
            map.info.grown_from.extend(plan.delta.growth.map(|it| (map.info.version, it.from)));
            (map.info.shards, map.info.standbys) = (map.config.shards_in_use(), map.config.standby_count());
            if map.mode != Mode::Table {
                map.ledger.follow(&plan.delta, &mut self.clock);
            }
            self.events.push(v1::Event {
                version: map.info.version,
                generation: 0,
                unix_millis: self.clock.now,
                actor: self.actor.clone(),
                reason: reason.to_owned(),
                delta: delta.clone(),
            });
        }
        let ignored = plan.ignored.iter().map(Name::to_string).collect();
        v1::Outcome {
            version: map.info.version,
            generation: map.info.generation,
            changed,
            delta,
            ignored,
            ..Default::default()
        }
    }

    /// What is remembered of a group, if it was ever in the map and left.
    pub fn former(&self, rows: &dyn Rows, group: &Name) -> io::Result<Option<stored::FormerGroup>> {
        match self.former.get(group) {
            Some(former) => Ok(former.clone()),
            None => rows
                .get(&keys::row(self.map.number, RowKind::FormerGroup, group.as_bytes()))?
                .map(decode)
                .transpose(),
        }
    }

    pub fn update_former(
        &mut self,
        rows: &dyn Rows,
        group: &Name,
        note: impl FnOnce(&mut stored::FormerGroup),
    ) -> io::Result<()> {
        let mut former = self.former(rows, group)?.unwrap_or_default();
        note(&mut former);
        self.former.insert(group.clone(), Some(former));
        Ok(())
    }

    pub fn forget(&mut self, group: Name) {
        self.former.insert(group, None);
    }
}

/// Turns the planner's refusal into an API error, with a suggestion of what to do.
fn explain(map: &Map, refusal: &Refusal) -> Error {
    let flag = map.flag();
    let (code, help) = match refusal {
        Refusal::UnknownGroup(group) => {
            let help = format!("add it with `shardwright join {group}=HOST:PORT{flag}`");
            return map.no_such_group(group).with_help(help);
        }
        Refusal::JoinedInAnotherZone(group) => {
            (Code::Conflict, format!("change it with `shardwright update {group} --zone …{flag}`"))
        }
        Refusal::NotNamed => {
            (Code::Conflict, "make another with `shardwright map create NAME --named`".to_owned())
        }
        Refusal::UnusedNumber(_) => {
            (Code::NotFound, format!("`shardwright shard list{flag}` lists its shards"))
        }
        Refusal::GroupIsAway(_) => (Code::Conflict, "start its worker, or choose another group".to_owned()),
        Refusal::TooManyNames => (Code::TooLarge, "send them in parts".to_owned()),
        Refusal::JoinedOtherwise(group) => (
            Code::Conflict,
            format!("change it with `shardwright update {group} --servers … --weight …{flag}`"),
        ),
        Refusal::JoinedWithOtherLabels(group) => {
            (Code::Conflict, format!("change it with `shardwright update {group} --label …{flag}`"))
        }
        Refusal::DrainsLastGroup(_) => (Code::Conflict, "join another group first".to_owned()),
        Refusal::PinsToDrainedGroup { group, .. } => {
            (Code::Conflict, format!("give it weight with `shardwright update {group} --weight 1{flag}`"))
        }
        Refusal::GroupChangedTwice(_)
        | Refusal::ShardChangedTwice(_)
        | Refusal::RevertedTwice
        | Refusal::NameChangedTwice(_)
        | Refusal::RuleChangedTwice(_)
        | Refusal::GrowsWithOthers
        | Refusal::StandbysSetTwice => {
            (Code::Invalid, "a batch has no order, so send these as two changes".to_owned())
        }
        Refusal::GrowsNamed => (Code::Conflict, format!("use `shardwright shard add{flag}`")),
        Refusal::RevertsGrowth(_) => {
            (Code::Conflict, "choose a later version, or `move` the shards".to_owned())
        }
        Refusal::BreaksRule { .. } | Refusal::ApartTwice { .. } => {
            (Code::Conflict, format!("`shardwright rule list{flag}` shows the rules"))
        }
        Refusal::CannotMeetRule { .. } => (
            Code::Conflict,
            "add or label groups, or unpin the shard; with --prefer, a rule may give way".to_owned(),
        ),
        Refusal::CannotGrow { .. }
        | Refusal::InvalidRule { .. }
        | Refusal::UnknownShard { .. }
        | Refusal::InvalidServers { .. }
        | Refusal::TooManyStandbys(_) => {
            return map.error(Code::Invalid, refusal);
        }
        Refusal::TooManyLabels(_)
        | Refusal::TooManyForRules { .. }
        | Refusal::TooManyGroups
        | Refusal::TooManyAddresses
        | Refusal::TooManyShards => {
            return map.error(Code::TooLarge, refusal);
        }
    };
    let update =
        if matches!(refusal, Refusal::JoinedOtherwise(_)) { ", so this needs an update" } else { "" };
    map.error(code, format!("{refusal}{update}")).with_help(help)
}
