//! What the leader does unasked: it ends leases, notes silent groups, and moves the log's time on for timers.

use std::{sync::Arc, time::Duration};

use shardwright_proto::stored::{operation::Kind, verdicts::Finding};
use tokio::time::{Instant, sleep};

use super::dispatch::{Service, encode};
use crate::failure::{Failure, Result};

const INTERVAL: Duration = Duration::from_millis(50);
/// A round that comes this late means that the node was stopped or starved, and may have missed renewals.
const STALL: Duration = Duration::from_secs(1);

pub(crate) async fn lead(service: Arc<Service>) {
    loop {
        service.replica.watch_status().wait_for(|status| status.is_leader()).await.ok();
        if let Err(fault @ Failure::Fault(_)) = lead_one_term(&service).await {
            service.explain(fault);
        }
        sleep(INTERVAL).await;
    }
}

async fn lead_one_term(service: &Service) -> Result<()> {
    let (_, term) = service.read_in_term().await?;
    service.leases.pardon();
    let mut last_round = Instant::now();
    while Some(term) == Some(service.replica.status()).filter(|it| it.is_leader()).map(|it| it.term) {
        if std::mem::replace(&mut last_round, Instant::now()).elapsed() > STALL {
            service.leases.pardon();
        }
        let snapshot = service.published.latest();
        for verdicts in service.leases.judge(term, &snapshot.state) {
            let map = verdicts.map.clone();
            let findings: Vec<_> =
                verdicts.verdicts.iter().map(|it| (it.group.clone(), it.finding())).collect();
            service.propose::<()>("controller", None, encode(Kind::Verdicts(verdicts))).await?;
            for (group, finding) in findings {
                match finding {
                    Finding::Expired => {
                        service.counters.lease_expiries.inc();
                        tracing::warn!(map, group, "a group's lease has expired");
                    }
                    Finding::Silent => tracing::warn!(map, group, "a group has gone silent"),
                    Finding::Heard => tracing::info!(map, group, "a silent group is back"),
                }
            }
        }

        let (state, now) = (&snapshot.state, service.host.unix_millis().max(snapshot.unix_millis));
        let timer_is_due =
            state.maps.values().filter_map(|map| map.ledger.next_timer()).any(|time| time <= now);
        if timer_is_due || state.meta.garbage_start < state.meta.garbage_end {
            service.tick().await?;
        }
        drop(snapshot);
        sleep(INTERVAL).await;
    }
    Ok(())
}
