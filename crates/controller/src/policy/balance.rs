//! Balancing by load: plans the moves that go with an operation, and those that a round of reports calls for.

use std::collections::BTreeMap;

use shardwright_placement::{Config, Name, Shard, load::Balance};
use shardwright_proto::{
    model::Contact,
    stored::{LoadMoves, load_moves, operation::Kind},
    v1::{self, change},
};

use super::execute::{Trial, map_of};
use crate::{state::Map, view::Heard};

/// What the leader adds to an operation that rebalances a map by load.
#[derive(Default)]
pub(crate) struct ByLoad {
    pub moves: LoadMoves,
    pub loads: BTreeMap<String, v1::LoadChange>,
}

fn is_left_out(map: &Map, heard: &Heard, group: &Name) -> bool {
    heard.contact(map, group) == Contact::Lost
}

fn logged<'a>(map: &Map, moves: impl IntoIterator<Item = (Shard, &'a Name)>) -> LoadMoves {
    let log = |(shard, to): (Shard, &Name)| load_moves::Move {
        shard,
        from: map.config.target(shard).map(Name::to_string).unwrap_or_default(),
        to: to.to_string(),
    };
    LoadMoves { moves: moves.into_iter().map(log).collect() }
}

fn is_rebalance(change: &v1::Change) -> bool {
    matches!(change.kind, Some(change::Kind::Rebalance(_)))
}

fn may_rebalance(operation: &Kind) -> bool {
    use change::Kind::{Grow, Move, Revert, Shards, Unpin, UnpinName};
    let is_exact = |it: &v1::Change| {
        matches!(it.kind, Some(Move(_) | Unpin(_) | UnpinName(_) | Shards(_) | Grow(_) | Revert(_)))
    };
    match operation {
        Kind::Batch(batch) => !batch.changes.iter().all(is_exact),
        Kind::Attach(_) | Kind::Detach(_) | Kind::Abandon(_) | Kind::UpdateMap(_) | Kind::LeaseEvents(_) => {
            true
        }
        Kind::Remedies(remedies) => !remedies.undamped.is_empty(),
        _ => false,
    }
}

fn weights(config: &Config) -> impl Iterator<Item = (&Name, u32)> {
    config.groups().filter(|(_, it)| it.weight > 0 && !it.away).map(|(name, it)| (name, it.weight))
}

/// Plans by load whatever rebalance `operation` causes. With no loads, or too little, it goes by count.
pub(crate) fn plan_by_load(trial: &Trial<'_>, operation: &Kind) -> Option<ByLoad> {
    let map = trial
        .snapshot
        .state
        .map(map_of(operation))
        .ok()
        .filter(|it| it.balances_load() && may_rebalance(operation))?;
    let loads = trial.heard.loads.as_ref()?.typical();
    let before =
        Some(Balance::new(&map.config, &loads, |_| false)).filter(|it| it.busiest() > map.min_load())?;
    let (state, result) = trial.run(operation.clone(), Some(LoadMoves::default()));
    let next = &result.ok().and(state.map(&map.name).ok())?.config;
    // A failover goes to the standbys, whatever their loads, and a return undoes it.
    let goes_or_returns =
        next.groups().any(|(name, new)| map.config.group(name).is_some_and(|old| old.away != new.away));
    let is_asked = matches!(operation, Kind::Batch(batch) if batch.changes.iter().any(is_rebalance));
    if goes_or_returns || !(is_asked || weights(&map.config).ne(weights(next))) {
        return Some(ByLoad::default());
    }

    let has_weight =
        |group: &Option<Name>| next.group(group.as_deref().unwrap_or("")).is_some_and(|it| it.weight > 0);
    let moves = map.config.delta_to(next).moves;
    let orphans = moves.iter().filter(|step| next.standby_count() == 0 && !has_weight(&step.from));
    let is_attaching = |group: &Name| matches!(operation, Kind::Attach(attach) if attach.group == **group);
    let mut after =
        Balance::new(next, &loads, |group| is_left_out(map, trial.heard, group) && !is_attaching(group));
    let moves = after.plan(&orphans.map(|step| step.shard).collect::<Vec<_>>(), usize::MAX);
    let mut loads = BTreeMap::<_, v1::LoadChange>::new();
    before.groups().iter().for_each(|it| loads.entry(it.name.to_string()).or_default().before = it.load);
    after.groups().iter().for_each(|it| loads.entry(it.name.to_string()).or_default().after = it.load);
    Some(ByLoad { moves: logged(map, moves), loads })
}

/// The change that a map's loads call for, if any. It is refused if the map has changed meanwhile.
pub(crate) fn at_end_of_round(map: &Map, heard: &Heard) -> Option<(v1::BatchRequest, LoadMoves)> {
    // Shards that wait for a lost group are not in flight, and must not hold up the others for good.
    let is_moving =
        |shard| map.ledger.entry(shard).is_some_and(|it| !it.names().any(|it| is_left_out(map, heard, it)));
    let may_act = map.balances_load() && !map.info.paused && !map.ledger.misplaced().any(is_moving);
    let window = heard.loads.as_ref().filter(|_| may_act)?;
    let decision = window.decide(&map.config, map.min_load(), |group| is_left_out(map, heard, group))?;
    let request = v1::BatchRequest {
        map: map.name.to_string(),
        options: Some(v1::ChangeOptions {
            if_version: Some(map.info.version),
            if_generation: Some(map.info.generation),
            reason: decision.reason,
            ..Default::default()
        }),
        request: None,
        changes: vec![v1::Change { kind: Some(change::Kind::Rebalance(change::Rebalance {})) }],
    };
    Some((request, logged(map, decision.moves.iter().map(|(shard, to)| (*shard, to)))))
}
