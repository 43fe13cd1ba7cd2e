//! The leader's side of balancing by load: it plans the moves, and logs them with the operation that they belong to.

use std::collections::BTreeMap;

use shardwright_host::blocking;
use shardwright_placement::{Config, Name, Shard, load::Balance};
use shardwright_proto::{
    stored::{LoadMoves, load_moves, operation::Kind},
    v1::{self, change},
};

use super::dispatch::Service;
use crate::{
    failure::{Failure, Result},
    machine::{Map, preview_config},
};

/// What the leader adds to an operation that rebalances a map by load.
#[derive(Default)]
pub(super) struct ByLoad {
    pub moves: Option<LoadMoves>,
    pub loads: BTreeMap<String, v1::LoadChange>,
}

/// A silent group is left out.
pub(super) fn is_left_out(map: &Map, group: &Name) -> bool {
    map.ledger.group(group).is_some_and(|it| it.is_down())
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

/// The map of an operation that may rebalance it.
fn map_of(operation: &Kind) -> Option<&str> {
    use change::Kind::{Move, Shards, Unpin, UnpinName};
    let is_exact = |it: &v1::Change| matches!(it.kind, Some(Move(_) | Unpin(_) | UnpinName(_) | Shards(_)));
    match operation {
        Kind::Batch(batch) => (!batch.changes.iter().all(is_exact)).then_some(&batch.map),
        Kind::Attach(v1::AttachRequest { map, .. })
        | Kind::Detach(v1::DetachRequest { map, .. })
        | Kind::Abandon(v1::AbandonRequest { map, .. })
        | Kind::UpdateMap(v1::UpdateMapRequest { map, .. }) => Some(map),
        Kind::LeaseEvents(events) => Some(&events.map),
        Kind::Remedies(remedies) => (!remedies.undamped.is_empty()).then_some(&remedies.map),
        _ => None,
    }
}

fn weights(config: &Config) -> impl Iterator<Item = (&Name, u32)> {
    config.groups().filter(|(_, it)| it.weight > 0 && !it.away).map(|(name, it)| (name, it.weight))
}

impl Service {
    /// Plans by load whatever rebalance `operation` causes. With no loads, or too little, it goes by count.
    pub(super) fn plan_by_load(&self, operation: &Kind) -> ByLoad {
        let snapshot = self.state.local();
        let map = map_of(operation)
            .and_then(|name| snapshot.state.map(name).ok())
            .filter(|map| map.balances_load());
        let Some((map, window)) = map.and_then(|map| Some((map, self.loads.window(map)?))) else {
            return ByLoad::default();
        };
        blocking(|| {
            let loads = window.typical();
            let before = Balance::new(&map.config, &loads, |_| false);
            let term = self.node().status().term;
            let next = (before.busiest() > map.min_load())
                .then(|| preview_config(&snapshot, self.node().level(), term, operation.clone(), &map.name));
            let Some(next) = next.flatten() else { return ByLoad::default() };

            // A failover goes to the standbys, whatever their loads.
            let fails_over =
                next.groups().any(|(name, it)| it.away && map.config.group(name).is_some_and(|it| !it.away));
            let is_asked = matches!(operation, Kind::Batch(batch) if batch.changes.iter().any(is_rebalance));
            if fails_over || !(is_asked || weights(&map.config).ne(weights(&next))) {
                return ByLoad { moves: Some(LoadMoves::default()), ..ByLoad::default() };
            }
            let has_weight = |group: &Option<Name>| {
                next.group(group.as_deref().unwrap_or("")).is_some_and(|it| it.weight > 0)
            };
            let moves = map.config.delta_to(&next).moves;
            let orphans = moves.iter().filter(|step| next.standby_count() == 0 && !has_weight(&step.from));
            let is_attaching =
                |group: &Name| matches!(operation, Kind::Attach(attach) if attach.group == **group);
            let mut after =
                Balance::new(&next, &loads, |group| is_left_out(map, group) && !is_attaching(group));
            let moves = after.plan(&orphans.map(|step| step.shard).collect::<Vec<_>>(), usize::MAX);

            let mut loads = BTreeMap::<_, v1::LoadChange>::new();
            before
                .groups()
                .iter()
                .for_each(|it| loads.entry(it.name.to_string()).or_default().before = it.load);
            after
                .groups()
                .iter()
                .for_each(|it| loads.entry(it.name.to_string()).or_default().after = it.load);
            ByLoad { moves: Some(logged(map, moves)), loads }
        })
    }

    /// Logs one of the leader's own decisions.
    pub(super) async fn decide(&self, operation: Kind) -> Result<()> {
        let moves = self.plan_by_load(&operation).moves;
        self.state.propose("controller", None, operation, moves).await
    }

    /// Makes the moves that a map's loads call for, at the end of a round.
    pub(super) async fn balance(&self, map: &Map) -> Result<()> {
        // Shards that wait for a silent group are not in flight, and must not hold up the others for good.
        let is_moving =
            |shard| map.ledger.entry(shard).is_some_and(|it| !it.names().any(|it| is_left_out(map, it)));
        let may_act = map.balances_load() && !map.info.paused && !map.ledger.misplaced().any(is_moving);
        let Some(window) = self.loads.window(map).filter(|_| may_act) else { return Ok(()) };
        let decide = || window.decide(&map.config, map.min_load(), |group| is_left_out(map, group));
        let Some(decision) = blocking(decide) else { return Ok(()) };

        let request = v1::BatchRequest {
            map: map.name.to_string(),
            options: Some(v1::ChangeOptions {
                if_version: Some(map.info.version),
                if_generation: Some(map.info.generation),
                reason: decision.reason.clone(),
                ..Default::default()
            }),
            request: None,
            changes: vec![v1::Change { kind: Some(change::Kind::Rebalance(change::Rebalance {})) }],
        };
        let moves = logged(map, decision.moves.iter().map(|(shard, to)| (*shard, to)));
        match self.state.propose::<v1::Outcome>("controller", None, Kind::Batch(request), Some(moves)).await {
            Ok(_) => {
                tracing::info!(map = %map.name, moves = decision.moves.len(), decision.reason, "balancing by load");
                self.loads.note_moves(map, decision.moves.len());
                self.metrics.load_moves.inc_by(decision.moves.len() as u64);
                Ok(())
            }
            // The map has changed meanwhile, and the next round will look again.
            Err(Failure::Refused(_)) => Ok(()),
            Err(failure) => Err(failure),
        }
    }
}
