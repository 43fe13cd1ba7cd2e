//! The leader's background loop. It proposes lease events for groups that have expired, gone silent or come back. It
//! also proposes remedies for what keeps failing, moves that even out load, and ticks, which advance the log's time so
//! that timers fire and garbage is deleted.

use std::{sync::Arc, time::Duration};

use shardwright_proto::{
    model::Mode,
    stored::{lease_events::Liveness, operation::Kind, remedies::Eviction},
};
use shardwright_replica::Level;
use tokio::time::{Instant, sleep};

use super::{dispatch::Service, remedies};
use crate::failure::{Failure, Result};

const INTERVAL: Duration = Duration::from_millis(50);
const REMEDY_INTERVAL: Duration = Duration::from_millis(250);
/// A round that comes this late means that the node was stopped or starved, and may have missed renewals.
const STALL: Duration = Duration::from_secs(1);

/// Runs the loop in each term that this node leads. It never returns.
pub(crate) async fn lead(service: Arc<Service>) {
    loop {
        service.node().watch_status().wait_for(|status| status.is_leader()).await.ok();
        if let Err(fault @ Failure::Fault(_)) = lead_one_term(&service).await {
            service.state.to_error(fault);
        }
        service.loads.forget_all();
        sleep(INTERVAL).await;
    }
}

async fn lead_one_term(service: &Service) -> Result<()> {
    let (_, term) = service.state.read_in_term().await?;
    service.leases.extend_all();
    let mut last_round = Instant::now();
    let mut last_remedies = Instant::now();
    while Some(term) == Some(service.node().status()).filter(|it| it.is_leader()).map(|it| it.term) {
        if std::mem::replace(&mut last_round, Instant::now()).elapsed() > STALL {
            service.leases.extend_all();
        }
        let snapshot = service.state.local();
        for events in service.leases.decide(term, &snapshot.state) {
            let map = events.map.clone();
            let changes: Vec<_> = events.events.iter().map(|it| (it.group.clone(), it.liveness())).collect();
            service.decide(Kind::LeaseEvents(events)).await?;
            for (group, liveness) in changes {
                match liveness {
                    Liveness::Expired => {
                        service.metrics.lease_expiries.inc();
                        tracing::warn!(map, group, "a group's lease has expired");
                    }
                    Liveness::Silent => tracing::warn!(map, group, "a group has gone silent"),
                    Liveness::Heard => tracing::info!(map, group, "a silent group is back"),
                }
            }
        }

        let state = &snapshot.state;
        let now = service.node().now().max(snapshot.unix_millis);
        if service.node().level() >= Level::TWO && last_remedies.elapsed() >= REMEDY_INTERVAL {
            last_remedies = Instant::now();
            let leased = state.maps.values().filter(|map| map.mode == Mode::Leased);
            for remedies in
                leased.filter_map(|map| remedies::decide(map, &service.leases, now)).collect::<Vec<_>>()
            {
                for Eviction { shard, group, error, .. } in &remedies.evictions {
                    tracing::warn!(
                        map = remedies.map,
                        shard,
                        group,
                        error,
                        "taking a shard from a group that it keeps failing on"
                    );
                }
                service.metrics.evictions.inc_by(remedies.evictions.len() as u64);
                service.decide(Kind::Remedies(remedies)).await?;
            }
        }
        for map in service.loads.end_rounds(state) {
            service.balance(map).await?;
        }
        let timer_is_due =
            state.maps.values().filter_map(|map| map.ledger.next_timer()).any(|time| time <= now);
        if timer_is_due || state.meta.garbage_start < state.meta.garbage_end {
            service.state.tick().await?;
        }
        drop(snapshot);
        sleep(INTERVAL).await;
    }
    Ok(())
}
