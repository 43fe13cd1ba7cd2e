//! `status`, when `--endpoints` are the nodes of a standalone store that has no controller.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use shardwright_client::{Cluster, Code, Error, Member};
use shardwright_proto::v1;
use tokio::time::timeout;

use super::context::Context;
use crate::render::{tables, text::plain};

#[derive(Serialize)]
struct StoreStatus {
    healthy: bool,
    verdict: String,
    store: Cluster,
}

/// What to call the cluster at `--endpoints`.
pub async fn subject(cx: &Context<'_>) -> &'static str {
    let answer = timeout(Duration::from_secs(2), cx.client.cluster()).await;
    if matches!(answer, Ok(Ok(Cluster { is_lone_store: true, .. }))) { "store" } else { "controller" }
}

/// Call this when `status` has failed with `error`. It gives that error back unless such a store caused it.
pub async fn status(cx: &Context<'_>, error: anyhow::Error, must_be_healthy: bool) -> Result<()> {
    let is_not_found = error.downcast_ref::<Error>().is_some_and(|it| it.code == Code::NotFound);
    if !is_not_found || subject(cx).await != "store" {
        return Err(error);
    }
    let store = cx.client.cluster().await?;
    let ids = |is_faulty: fn(&Member) -> bool| -> Vec<_> {
        store.members.iter().filter(|it| is_faulty(it)).map(|it| it.id.to_string()).collect()
    };
    let (down, full) = (ids(|it| it.reachable == Some(false)), ids(|it| it.disk_nearly_full));
    let problem = match store.leader {
        None => Some("it has no leader, so it serves nothing. Start a majority of its nodes".to_owned()),
        _ if cx
            .client
            .transport()
            .call(v1::RoutesRequest::default())
            .await?
            .epochs
            .iter()
            .all(|&it| it == 0) =>
        {
            Some("it is not serving yet".to_owned())
        }
        _ if !down.is_empty() => Some(format!(
            "it serves, but node {} is down. Start it, or `member replace` it",
            down.join(" and ")
        )),
        _ if !full.is_empty() => {
            Some(format!("the disk of node {} is nearly full, so it takes no new data", full.join(" and ")))
        }
        _ => {
            let archive = store.archive.as_ref().filter(|it| !it.problem.is_empty());
            archive.map(|it| format!("it serves, but its archive is failing: {}", plain(&it.problem)))
        }
    };
    let verdict =
        problem.as_ref().map_or("Healthy: a standalone store, with no controller.".to_owned(), |it| {
            format!("Not healthy: {it}.")
        });
    let status = StoreStatus { healthy: problem.is_none(), verdict, store };
    cx.show(&status, |it| format!("{}\n\n{}", it.verdict, tables::cluster(&it.store)));
    ensure!(status.healthy || !must_be_healthy, "the store is not healthy");
    Ok(())
}
