//! `copy`: every key of one Redis server or cluster, to another. It uses only ordinary commands, so either end may be
//! any server that speaks Redis.
//!
//! | Module | Job |
//! |---|---|
//! | `server` | a connection to one end, whether or not that is a cluster |
//! | `read`, `streams` | one key, a piece at a time, as the commands that would make it |
//! | `sinks` | what becomes of the pieces: they are written, or summed up to be compared |
//! | `transfer` | all the keys of one database |
//! | `report` | progress, and the result |

mod read;
mod report;
mod server;
mod sinks;
mod streams;
mod transfer;

use anyhow::{Context, Result, bail, ensure};
use redis::cmd;

use self::{report::Report, server::Server, transfer::Transfer};
use crate::{
    args::{CopyArgs, Global},
    render,
};

/// While a copy is unfinished, the target has this key. It names the source, so that the same command can be run again.
const MARKER: &str = "shardwright:unfinished-copy";

pub async fn run(global: &Global, args: CopyArgs) -> Result<()> {
    let connect = async |role, url: &str, ca: &Option<_>| {
        Server::connect(role, url, ca.as_ref().or(global.tls_ca.as_ref())).await
    };
    let (source, target) = (
        connect("source", &args.source, &args.source_ca).await?,
        connect("target", &args.target, &args.target_ca).await?,
    );
    let report = Report::default();
    let mut transfers = Vec::new();
    for (from, to) in databases(&source, &target, &report).await? {
        transfers.push(
            Transfer::new(source.in_database(from).await?, target.in_database(to).await?, &report).await,
        );
    }

    let unfinished: Option<String> = target.query(cmd("GET").arg(MARKER)).await?;
    let is_resumed = unfinished.is_some_and(|marker| marker.split(' ').next() == Some(&source.name));
    let mut existing = 0;
    for transfer in &transfers {
        existing += transfer.target.key_count().await?;
    }
    let copies = existing == 0 || is_resumed || args.overwrite;
    ensure!(
        copies || args.verify,
        "the target already has {}, and nothing was copied. Add --overwrite to replace those that the source has too, or --verify to compare the two",
        render::text::count(existing as usize, "key")
    );
    if copies {
        mark_unfinished(&source, &target).await?;
        for transfer in &transfers {
            transfer.copy().await.context("the copy is unfinished; run the same command again")?;
        }
        target.query::<()>(cmd("DEL").arg(MARKER)).await?;
    }
    for transfer in transfers.iter().filter(|_| args.verify) {
        transfer.verify(!args.overwrite).await?;
    }
    if source.has_functions().await {
        render::warn("the source has functions (FUNCTION LIST), which are not keys and were not copied");
    }
    report.finish(global.json, copies, args.verify)
}

/// Which database goes to which. With no number in either URL, each goes to that of its own number.
async fn databases(source: &Server, target: &Server, report: &Report) -> Result<Vec<(i64, i64)>> {
    if let Some(from) = source.chosen_database {
        return Ok(vec![(from, target.chosen_database.unwrap_or(0))]);
    }
    let mut pairs = vec![(0, target.chosen_database.unwrap_or(0))];
    for (database, keys) in source.databases().await?.into_iter().filter(|&(database, _)| database > 0) {
        if target.chosen_database.is_none() && target.in_database(database).await.is_ok() {
            pairs.push((database, database));
        } else {
            report.problem(database, None, format!("its {keys} keys have no database to go to; copy it by itself, with /{database} in the source's URL"));
        }
    }
    Ok(pairs)
}

/// Also finds out if the two are one, under different names. Copying a key onto itself could destroy it.
async fn mark_unfinished(source: &Server, target: &Server) -> Result<()> {
    let marker = format!("{} {:x}", source.name, rand::random::<u64>());
    target.query::<()>(cmd("SET").arg(MARKER).arg(&marker)).await.context("the target takes no writes")?;
    if source.query::<Option<String>>(cmd("GET").arg(MARKER)).await? == Some(marker) {
        target.query::<()>(cmd("DEL").arg(MARKER)).await?;
        bail!("the source and the target are the same database, and nothing was copied");
    }
    Ok(())
}
