//! `copy`: every key of one Redis server or cluster, to another. It uses only ordinary commands, so either end may be
//! any server that speaks Redis.
//!
//! Success means that the target has what the source has. So it refuses a source that may lack some of its data, and
//! reads both ends a second time to compare them.
//!
//! | Module | Job |
//! |---|---|
//! | `server` | a connection to one end, whether or not that is a cluster |
//! | `primaries` | the nodes that have its keys: checking that they have them all, and listing them |
//! | `read`, `pages`, `streams` | one key, a piece at a time, as the commands that would make it |
//! | `sinks` | what becomes of the pieces: they are written, or summed up to be compared |
//! | `transfer` | all the keys of one database |
//! | `report` | progress, and the result |

mod pages;
mod primaries;
mod read;
mod report;
mod server;
mod sinks;
mod streams;
mod transfer;

use anyhow::{Context, Result, bail, ensure};
use redis::cmd;

use self::{
    primaries::Primaries,
    report::Report,
    server::{Server, is_forbidden},
    transfer::{Extras, Transfer},
};
use crate::{
    args::{CopyArgs, Global},
    render::text::count,
};

/// While a copy is unfinished, the target has this key. It names the source, so that the same command can be run again.
const MARKER: &str = "shardwright:unfinished-copy";

pub async fn run(global: &Global, args: CopyArgs) -> Result<()> {
    let report = Report::default();
    let has_copied = tokio::select! {
        has_copied = copy_and_compare(global, &args, &report) => has_copied?,
        never = report.print_progress() => match never {},
    };
    report.finish(global.json, has_copied)
}

/// Tells whether it copied, or only compared.
async fn copy_and_compare(global: &Global, args: &CopyArgs, report: &Report) -> Result<bool> {
    let connect = async |role, url: &str, ca: &Option<_>| {
        let server = Server::connect(role, url, ca.clone().or(global.tls_ca()).as_ref()).await?;
        let primaries = Primaries::find(&server).await.context("nothing was copied")?;
        anyhow::Ok((server, primaries))
    };
    let (source, source_primaries) = connect("source", &args.source, &args.source_ca).await?;
    let (target, target_primaries) = connect("target", &args.target, &args.target_ca).await?;
    let transfer = async |from, to| {
        let ends = (source.in_database(from).await?, target.in_database(to).await?);
        anyhow::Ok(Transfer::new(ends.0, ends.1, args.pattern.as_deref(), report).await)
    };

    let (mut transfers, mut existing) = (Vec::new(), 0);
    let pairs = database_pairs(&source, &source_primaries, &target, report).await?;
    for &(from, to) in &pairs {
        let transfer = transfer(from, to).await?;
        existing += Primaries::find(&transfer.target).await?.key_count().await?;
        transfers.push(transfer);
    }
    let unfinished: Option<String> = target.query(cmd("GET").arg(MARKER)).await?;
    let is_resumed = unfinished.is_some_and(|marker| marker.split(' ').next() == Some(&source.name));
    let copies = existing == 0 || is_resumed || args.overwrite || args.mirror;
    ensure!(
        copies || args.verify,
        "the target already has {}, and nothing was copied. Add --mirror to make it equal to the source, --overwrite to \
         replace only the keys that the source has too, or --verify to compare the two",
        count(existing as usize, "key")
    );
    if copies {
        mark_unfinished(&source, &target).await?;
        for transfer in &transfers {
            transfer.copy().await.context("the copy is unfinished; run the same command again")?;
        }
        source_primaries
            .check_unchanged()
            .await
            .context("the copy is unfinished; run the same command again")?;
        target.query::<()>(cmd("DEL").arg(MARKER)).await?;
    }

    let extras = match args {
        CopyArgs { mirror: true, .. } => Extras::Delete,
        CopyArgs { overwrite: true, .. } => Extras::Count,
        _ => Extras::Report,
    };
    let compare = async {
        for transfer in &transfers {
            transfer.compare().await?;
            source_primaries.check_unchanged().await?;
            transfer.find_extras(extras).await?;
        }
        let is_whole_server = source.chosen_database.or(target.chosen_database).is_none();
        for (database, keys) in target_primaries.databases().await?.into_iter().filter(|_| is_whole_server) {
            match extras {
                _ if pairs.contains(&(database, database)) => {}
                Extras::Delete => match transfer(database, database).await {
                    Ok(transfer) => transfer.find_extras(extras).await?,
                    Err(_) => report.problem(
                        database,
                        None,
                        "the source has no such database; empty it with FLUSHDB".into(),
                    ),
                },
                _ => report.extra(keys),
            }
        }
        target_primaries.check_unchanged().await
    };
    compare.await.context("the two were not compared to the end; run this again with --verify")?;
    let theirs = target.function_libraries().await;
    for name in
        source.function_libraries().await.iter().filter(|it| !theirs.contains(it) && args.pattern.is_none())
    {
        let reason = format!(
            "the target lacks the function library {name}. Load it there, or copy only keys with --match '*'"
        );
        report.problem(source.database(), None, reason);
    }
    Ok(copies)
}

/// Which database goes to which. With no number in either URL, each goes to that of its own number.
async fn database_pairs(
    source: &Server,
    primaries: &Primaries,
    target: &Server,
    report: &Report,
) -> Result<Vec<(i64, i64)>> {
    if let Some(from) = source.chosen_database {
        return Ok(vec![(from, target.chosen_database.unwrap_or(0))]);
    }
    let mut pairs = vec![(0, target.chosen_database.unwrap_or(0))];
    for (database, keys) in primaries.databases().await?.into_iter().filter(|&(database, _)| database > 0) {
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
    let in_source = async || match source.query::<Option<String>>(cmd("GET").arg(MARKER)).await {
        Err(error) if is_forbidden(&error) => Ok(None),
        found => found.map(Some),
    };
    ensure!(
        in_source().await?.flatten().is_none(),
        "a copy into the source is unfinished, so it may lack keys, and nothing was copied. Finish that copy, or delete \
         the source's key {MARKER}"
    );
    let marker = format!("{} {:x}", source.name, rand::random::<u64>());
    let keys = async |server| Primaries::find(server).await?.key_count().await;
    target.query::<()>(cmd("DEL").arg(MARKER)).await.context("the target takes no writes")?;
    let had_as_many = keys(source).await? == keys(target).await?;
    target.query::<()>(cmd("SET").arg(MARKER).arg(&marker)).await.context("the target takes no writes")?;
    let is_same = match in_source().await? {
        Some(found) => found.as_ref() == Some(&marker),
        // Its user may not read that key, but counts it.
        None => had_as_many && keys(source).await? == keys(target).await?,
    };
    if is_same {
        target.query::<()>(cmd("DEL").arg(MARKER)).await?;
        bail!("the source and the target are the same database, and nothing was copied");
    }
    Ok(())
}
