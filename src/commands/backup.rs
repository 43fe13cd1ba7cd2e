//! `backup`: the controller, and every group of each store.
//!
//! A node takes its snapshot when its stream opens. The streams are opened again until each shard is served in exactly
//! one of the snapshots. That soon happens, because a group releases no shard for a moment after a stream has opened.
//! Nothing else is held, so a backup that is killed leaves nothing to undo.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufWriter, ErrorKind},
    num::NonZeroUsize,
    path::{self, Path},
    time::Duration,
};

use anyhow::{Context as _, Result, bail, ensure};
use bytesize::ByteSize;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream::BoxStream};
use serde::Serialize;
use shardwright_client::{Client, Code, GroupStatus, Health, Map, Mode, Name, Status};
use shardwright_proto::{CallError, v1::BackupChunk};
use shardwright_replica::{
    Level,
    backup::{Backup, BackupWriter},
};
use shardwright_store::Report;
use tokio::time::{Instant, sleep, timeout};

use super::{
    backup_files::{Series, new_draft},
    context::Context,
    members::group_client,
};
use crate::{
    process::Signals,
    render::{self, text::ranges},
};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long to wait for a group that has no shards. The next attempt leaves it out, unless the controller still counts
/// it as up.
const EMPTY_GROUP_PATIENCE: Duration = Duration::from_secs(2);

/// One cluster's state, of which only the first chunk has been read.
struct Opened {
    format: Level,
    epochs: Vec<u64>,
    chunks: BoxStream<'static, Result<BackupChunk>>,
}

#[derive(Serialize)]
struct Saved<'a> {
    file: String,
    bytes: u64,
    holds: Vec<&'a str>,
}

/// With no `stores`, it saves them all.
pub async fn run(
    cx: &Context<'_>,
    file: &Path,
    stores: Option<BTreeSet<Name>>,
    keep: Option<NonZeroUsize>,
) -> Result<()> {
    ensure!(!file.is_dir(), "{} is a directory; name a file", file.display());
    let folder = path::absolute(file)?.parent().map(Path::to_owned).unwrap_or_default();
    let mut signals = Signals::listen()?;
    let Some(keep) = keep else { return signals.unless_interrupted(save(cx, &folder, file, &stores)).await };

    let series = Series::new(&folder, file);
    let is_full = |error: &anyhow::Error| {
        let kinds = [ErrorKind::StorageFull, ErrorKind::QuotaExceeded];
        error
            .chain()
            .any(|cause| cause.downcast_ref::<io::Error>().is_some_and(|it| kinds.contains(&it.kind())))
    };
    let newest = loop {
        let file = series.next_file();
        match signals.unless_interrupted(save(cx, &folder, &file, &stores)).await {
            // The newest is never given up for one that may fail.
            Err(error)
                if is_full(&error)
                    && let [oldest, _, ..] = &series.files()?[..] =>
            {
                render::warn(&format!("the disk is full, so {} is deleted to make room", oldest.display()));
                fs::remove_file(oldest)?;
            }
            saved => break saved.map(|()| file)?,
        }
    };
    let others = series.files()?.into_iter().rev().filter(|file| *file != newest);
    Ok(others.skip(keep.get() - 1).try_for_each(fs::remove_file)?)
}

async fn save(cx: &Context<'_>, folder: &Path, file: &Path, stores: &Option<BTreeSet<Name>>) -> Result<()> {
    let cannot_write = || format!("cannot write {}", file.display());
    // An older backup of that name stays until this one is whole.
    let draft = new_draft(folder).with_context(cannot_write)?;
    let stores = match stores {
        Some(chosen) => chosen.clone(),
        None => all_stores(cx).await?,
    };
    let mut clusters = vec![open(&cx.client).await?];
    for store in &stores {
        clusters.extend(open_groups(cx, &cx.client.map(store.as_str())).await?);
    }
    write(draft.as_file(), clusters).await?;

    let backup = Backup::open(draft.path())?;
    let bytes = draft.as_file().metadata()?.len();
    draft.persist(file).with_context(cannot_write)?;
    File::open(folder)?.sync_all()?;
    cx.show(
        &Saved { file: file.display().to_string(), bytes, holds: backup.purposes().collect() },
        |saved| {
            format!("Wrote {} to {}:\n  the {}", ByteSize(bytes), saved.file, saved.holds.join("\n  the "))
        },
    );
    Ok(())
}

/// The maps whose data is in store groups. Their reports show that, and a new leader of the controller has none yet.
async fn all_stores(cx: &Context<'_>) -> Result<BTreeSet<Name>> {
    let deadline = Instant::now() + cx.client.transport().timeout;
    let mut stores = BTreeSet::new();
    for name in
        cx.client.maps().await?.into_iter().filter(|map| map.mode == Mode::Durable).map(|map| map.name)
    {
        loop {
            let groups = cx.client.map(name.as_str()).status().await?.groups;
            if groups.iter().any(|group| Report::from_json(&group.report).is_some()) {
                stores.extend(groups.iter().any(has_shards).then_some(name));
                break;
            }
            let is_unheard = |it: &&GroupStatus| {
                has_shards(it) && it.health != Health::Unattached && it.last_heard_ms.is_none()
            };
            let Some(unheard) = groups.iter().find(is_unheard) else { break };
            ensure!(
                Instant::now() < deadline,
                "group {} of map {name} has not been heard from, and may be a store's. No backup was written. Start it, or \
                 choose what to save with --store or --controller-only",
                unheard.name
            );
            sleep(RETRY_PAUSE).await;
        }
    }
    Ok(stores)
}

async fn store_status(map: &Map) -> Result<Status> {
    let status = map.status().await.map_err(|error| match error.code {
        Code::NotFound => {
            error.with_help("--store takes a store's map, such as kv, and saves all of its groups")
        }
        _ => error,
    })?;
    ensure!(status.map.mode == Mode::Durable, "map {} is not a store's; check --store", map.name());
    Ok(status)
}

async fn open(client: &Client) -> Result<Opened> {
    let broke_off = |status| {
        anyhow::Error::from(CallError::from(status).into_error(false)).context("the backup broke off")
    };
    let mut chunks = client.transport().backup(Level::LATEST.number()).await?.map_err(broke_off).boxed();
    let first = chunks.try_next().await?.context("a node sent an empty backup")?;
    Ok(Opened {
        // A later format is checked by `restore`, from the rows themselves.
        format: Level::new(first.format).min(Level::LATEST),
        epochs: first.epochs.clone(),
        chunks: futures::stream::iter([Ok(first)]).chain(chunks).boxed(),
    })
}

fn has_shards(group: &GroupStatus) -> bool {
    group.unfinished + group.target > 0
}

/// Opens a backup stream on each store group. A hand-off that was already in flight can make a shard show in no group
/// or in two, and then this tries again.
async fn open_groups(cx: &Context<'_>, map: &Map) -> Result<Vec<Opened>> {
    let deadline = Instant::now() + cx.client.transport().timeout;
    loop {
        let status = store_status(map).await?;
        let groups = status.groups.iter().filter(|it| {
            has_shards(it) || Report::from_json(&it.report).is_some() && it.health == Health::Up
        });
        let opening = groups.map(async |group| {
            let patience = if has_shards(group) { Duration::MAX } else { EMPTY_GROUP_PATIENCE };
            async { timeout(patience, open(&group_client(cx, group)?)).await.context("it does not answer")? }
                .await
                .with_context(|| format!("cannot back up group {}", group.name))
        });
        let problem = match try_join_all(opening).await {
            Ok(opened) => {
                let copies =
                    |shard: u32| opened.iter().filter(|it| it.epochs.get(shard as usize) > Some(&0)).count();
                match &(0..status.map.shards).filter(|&shard| copies(shard) != 1).collect::<Vec<_>>()[..] {
                    [] => return Ok(opened),
                    shards => format!("no single group serves shards {}", ranges(shards)),
                }
            }
            Err(error) => format!("{error:#}"),
        };
        if Instant::now() >= deadline {
            bail!("{problem}. No backup was written. See `shardwright status --map {}`", map.name());
        }
        sleep(RETRY_PAUSE).await;
    }
}

async fn write(file: &File, clusters: Vec<Opened>) -> Result<()> {
    let format = clusters.iter().map(|cluster| cluster.format).max().unwrap_or_default();
    let mut writer = BackupWriter::new(BufWriter::new(file), format)?;
    for Opened { mut chunks, .. } in clusters {
        while let Some(chunk) = chunks.try_next().await? {
            writer.add(&chunk.part).context("cannot write the backup")?;
        }
    }
    writer.finish().and_then(|()| file.sync_all()).context("cannot write the backup")
}
