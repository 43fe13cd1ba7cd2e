//! The leader's background loop. It acts on leases that have run out, on what keeps failing, on uneven load, and on the
//! ledgers' timers. Each map's work runs in a task of its own, so none waits for another's.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use shardwright_host::{Task, blocking};
use shardwright_proto::{
    model::Mode,
    stored::{self, lease_events::Liveness, operation::Kind, remedies::Eviction},
};
use shardwright_replica::Level;
use tokio::time::{Instant, sleep};

use super::dispatch::Service;
use crate::{
    failure::{Failure, Result},
    policy::{at_end_of_round, remedies_due, unwilling_groups},
    state::Map,
};

const INTERVAL: Duration = Duration::from_millis(50);
const ROUNDS_PER_REMEDY: u64 = 5;
/// A round that comes this late means that the node was stopped or starved, and may have missed renewals.
const STALL: Duration = Duration::from_secs(1);

/// Runs the loop in each term that this node leads. It never returns.
pub(crate) async fn lead(service: Arc<Service>) {
    loop {
        service.node().watch_status().wait_for(|status| status.is_leader()).await.ok();
        if let Err(fault @ Failure::Fault(_)) = lead_one_term(&service).await {
            service.state.to_error(fault);
        }
        service.state.loads.forget_all();
        sleep(INTERVAL).await;
    }
}

async fn lead_one_term(service: &Arc<Service>) -> Result<()> {
    let (inherited, term) = service.state.read_in_term().await?;
    let leases = &service.state.leases;
    leases.begin(term, &inherited.state)?;
    drop(inherited);
    leases.extend_all();
    let mut last_round = Instant::now();
    let mut busy = BTreeMap::<u64, Task>::new();
    for round in 0.. {
        if Some(term) != Some(service.node().status()).filter(|it| it.is_leader()).map(|it| it.term) {
            break;
        }
        if std::mem::replace(&mut last_round, Instant::now()).elapsed() > STALL {
            leases.extend_all();
        }
        busy.retain(|_, task| !task.is_finished());
        let snapshot = service.state.local();
        leases.keep_only(&snapshot.state);
        let ended = service.state.loads.end_rounds(&snapshot.state);
        for map in snapshot.state.maps.values() {
            let (lease_events, ends_round) = (leases.events(term, map), ended.contains(&map.number));
            if busy.contains_key(&map.number) {
                continue;
            }
            let operation = lease_events.map(Kind::LeaseEvents).or_else(|| due(service, map, round));
            if operation.is_some() || ends_round {
                busy.insert(
                    map.number,
                    service.state.host.task(act(service.clone(), map.clone(), operation)),
                );
            }
        }
        if snapshot.state.meta.garbage_start < snapshot.state.meta.garbage_end {
            service.state.tick().await?;
        }
        drop(snapshot);
        sleep(INTERVAL).await;
    }
    Ok(())
}

fn due(service: &Service, map: &Map, round: u64) -> Option<Kind> {
    let level = service.node().level();
    if map.mode == Mode::Leased && level >= Level::TWO && round.is_multiple_of(ROUNDS_PER_REMEDY) {
        unwilling_groups(map).for_each(|group| service.state.leases.refuse(map, group));
        if let Some(remedies) = remedies_due(map, &service.state.heard(Some(map)), level) {
            return Some(Kind::Remedies(remedies));
        }
    }
    map.ledger.next_timer().filter(|&time| time <= service.state.heard(None).unix_millis)?;
    Some(Kind::Tick(stored::Tick {
        map: if level >= Level::THREE { map.name.to_string() } else { String::new() },
    }))
}

/// Carries out `operation`, or else balances by load. Whatever fails is due again in a later round.
async fn act(service: Arc<Service>, map: Arc<Map>, operation: Option<Kind>) {
    let (operation, moves) = match operation {
        Some(operation) => (operation.clone(), service.state.plan_by_load(&operation).map(|it| it.moves)),
        None => match blocking(|| at_end_of_round(&map, &service.state.heard(Some(&map)))) {
            Some((request, moves)) => (Kind::Batch(request), Some(moves)),
            None => return,
        },
    };
    let moved = moves.as_ref().map_or(0, |it| it.moves.len());
    if let Err(failure) = service.writer.write::<()>("controller", None, operation.clone(), moves).await {
        return drop(service.state.to_error(failure));
    }
    let (name, metrics) = (map.name.as_str(), &service.metrics);
    match operation {
        Kind::LeaseEvents(events) => {
            for event in events.events {
                match event.liveness() {
                    Liveness::Expired => {
                        metrics.lease_expiries.inc();
                        tracing::warn!(map = name, group = event.group, "a group's lease has expired");
                    }
                    Liveness::Silent => {
                        tracing::warn!(map = name, group = event.group, "a group has gone silent")
                    }
                    Liveness::Heard => {
                        tracing::info!(map = name, group = event.group, "a silent group is back")
                    }
                }
            }
        }
        Kind::Remedies(remedies) => {
            for Eviction { shard, group, error, .. } in remedies.evictions {
                metrics.evictions.inc();
                tracing::warn!(
                    map = name,
                    shard,
                    group,
                    error,
                    "taking a shard from a group that it keeps failing on"
                );
            }
        }
        Kind::Batch(batch) => {
            tracing::info!(
                map = name,
                moves = moved,
                reason = batch.options.unwrap_or_default().reason,
                "balancing by load"
            );
            service.state.loads.note_moves(&map, moved);
            metrics.load_moves.inc_by(moved as u64);
        }
        _ => {}
    }
}
