//! `copy`: every key of one Redis server or cluster to another, or to or from an RDB file.
//!
//! Success means that the target has what the source has. So it refuses a source that may lack some of its data, and
//! either reads both ends a second time to compare them, or applies the source's own account of its changes.
//!
//! | Module | Job |
//! |---|---|
//! | `server`, `lanes` | connections to one end, whether or not that is a cluster |
//! | `primaries` | the nodes that have its keys: checking that they have them all, and listing them |
//! | `transfer` | copying and comparing all the keys of one database, by SCAN |
//! | `dumps` | many small keys at once |
//! | `read`, `pages`, `streams` | one key, a piece at a time, as the commands that would make it |
//! | `sinks` | what becomes of the pieces: they are written, or summed up to be compared |
//! | `files`, `follow`, `replica` | RDB files, and a primary's snapshot and stream |
//! | `changes`, `apply` | the commands that those give, and applying each exactly once |
//! | `report` | progress, and the result |

mod apply;
mod changes;
mod dumps;
mod files;
mod follow;
mod lanes;
mod pages;
mod primaries;
mod read;
mod replica;
mod report;
mod server;
mod sinks;
mod streams;
mod transfer;

use std::{os::unix::fs::MetadataExt, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use redis::cmd;

use self::{
    apply::Applier,
    changes::Databases,
    files::Snapshot,
    follow::Follower,
    lanes::Lanes,
    primaries::Primaries,
    report::{Report, Work},
    server::{Server, is_forbidden, is_passing},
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
    let work = tokio::select! {
        work = copy(global, &args, &report) => work?,
        never = report.print_progress() => match never {},
    };
    report.finish(global.json, work)
}

async fn copy(global: &Global, args: &CopyArgs, report: &Report) -> Result<Work> {
    let connect = async |role, url: &str, ca: &Option<_>| {
        let server = Server::connect(role, url, ca.clone().or(global.tls_ca()).as_ref()).await?;
        let primaries = Primaries::find(&server).await.context("nothing was copied")?;
        anyhow::Ok((server, primaries))
    };
    let (source, target) =
        (connect("source", &args.source, &args.source_ca), connect("target", &args.target, &args.target_ca));
    match (files::path_of(&args.source), files::path_of(&args.target)) {
        (None, None) if args.follow => {
            follow(source.await?.0, target.await?, args, report, global.json).await
        }
        (None, None) => copy_and_compare(source.await?, target.await?, args, report).await,
        (Some(_), Some(_)) => {
            bail!("the source and the target are both files; one of them must be a redis:// URL")
        }
        _ if args.follow || args.verify => {
            bail!("--follow and --verify are for two servers, and not for a file")
        }
        (Some(path), None) => load(path, target.await?, args, report).await,
        (None, Some(path)) => {
            ensure!(
                !path.exists() || args.overwrite || args.mirror,
                "{} exists already. Add --overwrite to replace it",
                path.display()
            );
            files::save(&source.await?.0, args.pattern.as_deref(), &path, report)
                .await
                .context("no file was written")?;
            Ok(Work::CopiedAndCompared)
        }
    }
}

async fn marker_in(target: &Server) -> Result<String> {
    Ok(target.query::<Option<_>>(cmd("GET").arg(MARKER)).await?.unwrap_or_default())
}

/// A copy that followed its source and did not finish may have left the target keeping its expired keys.
async fn undo_following(target: &Server) -> Result<()> {
    if marker_in(target).await?.split(' ').any(|word| word.starts_with("following:")) {
        match Lanes::open(target).await?.tell_all(cmd("CONFIG").arg(("SET", "import-mode", "no"))).await {
            // One that refuses the setting cannot have been given it.
            Err(error) if is_passing(&error) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Whether the target's marker says that a copy from the source of this name was begun, and has the word `note` if one is given.
async fn is_resumed(target: &Server, source: &str, note: Option<&str>) -> Result<bool> {
    let marker = marker_in(target).await?;
    Ok(marker.split(' ').next() == Some(source)
        && note.is_none_or(|note| marker.split(' ').any(|word| word == note)))
}

/// How many keys the target has in the databases that a snapshot would go to.
async fn existing_keys(target: &Primaries, databases: Databases) -> Result<usize> {
    let is_used = |database: &i64| databases.are_all() || *database == databases.to.unwrap_or(0);
    Ok(target.databases().await?.into_iter().filter(|it| is_used(&it.0)).map(|it| it.1 as usize).sum())
}

async fn follow(
    source: Server,
    (target, primaries): (Server, Primaries),
    args: &CopyArgs,
    report: &Report,
    json: bool,
) -> Result<Work> {
    let databases = Databases { from: source.chosen_database, to: target.chosen_database };
    let existing = existing_keys(&primaries, databases).await?;
    // Only the same kind of copy may empty the target unasked, because it alone shows that no key there is anyone else's.
    let note = format!("following:{:?}:{:?}", databases.from, databases.to);
    ensure!(
        existing == 0 || args.mirror || is_resumed(&target, &source.name, Some(&note)).await?,
        "the target already has {}, and nothing was copied. Add --mirror to delete them first",
        count(existing, "key")
    );
    let mut applier = Applier::new(&target, report, mark_unfinished(&source, &target, &note).await?, true);
    applier.lanes().await?;
    Follower { source: &source, applier, databases, report, json }
        .run(existing > 0)
        .await
        .map(|()| Work::Followed)
}

async fn load(
    path: PathBuf,
    (target, primaries): (Server, Primaries),
    args: &CopyArgs,
    report: &Report,
) -> Result<Work> {
    ensure!(
        !args.mirror || args.pattern.is_none(),
        "with a file, --mirror empties the target first, so it cannot go with --match"
    );
    let name = std::path::absolute(&path)?.display().to_string().replace(' ', "%20");
    let snapshot = Snapshot {
        path,
        databases: Databases { from: None, to: target.chosen_database },
        pattern: args.pattern.clone(),
    };
    let (keys, existing) = (
        snapshot.count_keys().context("nothing was copied")?,
        existing_keys(&primaries, snapshot.databases).await?,
    );
    // Another file of the same name may lack keys that are in the target by now.
    let file = snapshot.path.metadata()?;
    let note = format!("loading:{}:{}:{}", file.len(), file.mtime(), file.mtime_nsec());
    ensure!(
        existing == 0 || args.mirror || args.overwrite || is_resumed(&target, &name, Some(&note)).await?,
        "the target already has {}, and nothing was copied. Add --mirror to delete them first, or --overwrite to replace \
         only the keys that the file has too",
        count(existing, "key")
    );
    undo_following(&target).await?;
    let marker = format!("{name} {note} {:x}", rand::random::<u64>());
    target.query::<()>(cmd("SET").arg(MARKER).arg(&marker)).await.context("the target takes no writes")?;
    let mut applier = Applier::new(&target, report, marker, false);
    if args.mirror {
        applier.flush(snapshot.databases.are_all()).await?;
    }
    snapshot.load(keys, &mut applier, report).await.context("the copy is unfinished")?;
    applier.finish().await.map(|()| Work::Loaded)
}

async fn copy_and_compare(
    (source, source_primaries): (Server, Primaries),
    (target, target_primaries): (Server, Primaries),
    args: &CopyArgs,
    report: &Report,
) -> Result<Work> {
    let transfer = async |from, to| {
        let ends = (source.in_database(from).await?, target.in_database(to).await?);
        anyhow::Ok(Transfer::new(ends.0, ends.1, args.pattern.as_deref(), report).await)
    };

    let (mut transfers, mut existing) = (Vec::new(), 0);
    let pairs = database_pairs(&source, &source_primaries, &target, report).await?;
    for &(from, to) in &pairs {
        let transfer = transfer(from, to).await?;
        existing += Primaries::find(transfer.target()).await?.key_count().await?;
        transfers.push(transfer);
    }
    // With --verify, the copy that left the marker may still be running.
    let resumes = !args.verify && is_resumed(&target, &source.name, None).await?;
    let copies = existing == 0 || resumes || args.overwrite || args.mirror;
    ensure!(
        copies || args.verify,
        "the target already has {}, and nothing was copied. Add --mirror to make it equal to the source, --overwrite to \
         replace only the keys that the source has too, or --verify to compare the two",
        count(existing as usize, "key")
    );
    if copies {
        undo_following(&target).await?;
        mark_unfinished(&source, &target, "scanning").await?;
        for transfer in &transfers {
            transfer.copy().await.context("the copy is unfinished; run the same command again")?;
        }
        source_primaries
            .check_unchanged()
            .await
            .context("the copy is unfinished; run the same command again")?;
    }
    let ours = if args.pattern.is_none() { source.function_libraries().await? } else { Default::default() };
    let theirs = if ours.is_empty() { Default::default() } else { target.function_libraries().await? };
    for (name, code) in ours.into_iter().filter(|(name, code)| theirs.get(name) != Some(code)) {
        let load = async {
            Lanes::open(&target).await?.tell_all(cmd("FUNCTION").arg(("LOAD", "REPLACE", code))).await
        };
        if let Err(error) =
            if copies { load.await } else { Err(anyhow::anyhow!("it is not in the target, or differs")) }
        {
            report.problem(
                source.database(),
                None,
                format!("the function library {name}: {error:#}. To copy only keys, add --match '*'"),
            );
        }
    }
    if copies && !report.has_problems() {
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
    Ok(if copies { Work::CopiedAndCompared } else { Work::Compared })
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
/// Gives what the marker holds.
async fn mark_unfinished(source: &Server, target: &Server, note: &str) -> Result<String> {
    let in_source = async || match source.query::<Option<String>>(cmd("GET").arg(MARKER)).await {
        Err(error) if is_forbidden(&error) => Ok(None),
        found => found.map(Some),
    };
    ensure!(
        in_source().await?.flatten().is_none(),
        "a copy into the source is unfinished, so it may lack keys, and nothing was copied. Finish that copy, or delete \
         the source's key {MARKER}"
    );
    let marker = format!("{} {note} {:x}", source.name, rand::random::<u64>());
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
    Ok(marker)
}
