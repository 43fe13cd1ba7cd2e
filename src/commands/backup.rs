//! `backup`: the controller, and with `--store` every group of the named maps.
//!
//! A node takes its snapshot when its stream opens. So hand-offs are paused only until every group's stream is open and
//! each shard is served in exactly one of the snapshots. They resume while the data is read.

use std::{
    collections::BTreeSet,
    fs::File,
    io::BufWriter,
    path::{self, Path},
    time::Duration,
};

use anyhow::{Context as _, Result, bail, ensure};
use bytesize::ByteSize;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream::BoxStream};
use serde::Serialize;
use shardwright_client::{Client, Code, GroupStatus, Health, Map, MapSettings, Mode, Name, Status};
use shardwright_proto::{CallError, v1::BackupChunk};
use shardwright_replica::{
    Level,
    backup::{Backup, BackupWriter},
};
use shardwright_store::Report;
use tempfile::NamedTempFile;
use tokio::time::{Instant, sleep, timeout};

use super::{context::Context, members::group_client};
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

pub async fn run(cx: &Context<'_>, file: &Path, stores: BTreeSet<Name>) -> Result<()> {
    let cannot_write = || format!("cannot write {}", file.display());
    ensure!(!file.is_dir(), "{} is a directory; name a file", file.display());
    // An older backup of that name stays until this one is whole.
    let folder = path::absolute(file)?.parent().map(Path::to_owned).with_context(cannot_write)?;
    let draft = NamedTempFile::with_prefix_in(".backup-", &folder).with_context(cannot_write)?;
    let mut signals = Signals::listen()?;

    let mut clusters = vec![open(&cx.client).await?];
    for store in &stores {
        let map = cx.client.map(store.as_str());
        let must_pause = !store_status(&map).await?.map.paused;
        let opening = async {
            hold(&map, must_pause, true).await?;
            open_groups(cx, &map).await
        };
        let groups = signals.unless_interrupted(opening).await;
        hold(&map, must_pause, false)
            .await
            .with_context(|| format!("hand-offs are still held; run `shardwright resume --map {store}`"))?;
        clusters.extend(groups?);
    }
    signals.unless_interrupted(write(draft.as_file(), clusters)).await?;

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
    warn_of_other_stores(cx, &stores).await;
    Ok(())
}

async fn warn_of_other_stores(cx: &Context<'_>, saved: &BTreeSet<Name>) {
    let maps = cx.client.maps().await.unwrap_or_default().into_iter();
    for name in
        maps.filter(|map| map.mode == Mode::Durable).map(|map| map.name).filter(|name| !saved.contains(name))
    {
        let groups =
            cx.client.map(name.as_str()).status().await.map(|status| status.groups).unwrap_or_default();
        if groups.iter().any(|group| Report::from_json(&group.report).is_some()) {
            render::warn(&format!(
                "the data of the store {name} is not in this backup; `--store {name}` saves it"
            ));
        }
    }
}

/// Pauses or resumes the map's hand-offs, unless an operator had already paused them.
async fn hold(map: &Map, is_ours_to_change: bool, paused: bool) -> Result<()> {
    if is_ours_to_change {
        map.configure(MapSettings::new().paused(paused)).await?;
    }
    Ok(())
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
