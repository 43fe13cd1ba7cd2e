//! `restore`: a new cluster's data directory, from an archive, a backup or a surviving node's.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use shardwright_archive::{Bucket, Timeline, format_time};
use shardwright_controller::PURPOSE;
use shardwright_host::System;
use shardwright_replica::{
    backup::{Restore, Source},
    disk::Directory,
};

use super::sources::{Wanted, open, rebuild};
use crate::{
    args::{Global, RestoreArgs},
    process::Signals,
    render::{self, text::plain},
    serve::founders,
};

/// Whether `directory` is missing or empty, apart from what a newly mounted volume comes with.
fn is_unused(directory: &Path) -> bool {
    let is_of_volume = |name: &str| name == "lost+found" || name.starts_with('.');
    fs::read_dir(directory).map_or(!directory.exists(), |entries| {
        entries.flatten().all(|entry| is_of_volume(&entry.file_name().to_string_lossy()))
    })
}

pub async fn run(global: &Global, args: &RestoreArgs) -> Result<()> {
    let RestoreArgs { data_dir, id, .. } = args;
    let founders = founders(args.bootstrap.as_ref())?;
    ensure!(
        founders.is_empty() || founders.contains_key(id),
        "--bootstrap does not list this node, whose --id is {id}"
    );
    ensure!(is_unused(data_dir), "{} is not empty; choose a new --data-dir", data_dir.display());
    let wanted = Wanted { group: args.group.as_ref(), map: global.map.as_ref() };
    let timelines = match &args.archive {
        Some(url) => Timeline::all(&Bucket::open(url)?).await?,
        None => Vec::new(),
    };
    let (source, choice) = match &args.source {
        Some(path) => (wanted.in_path(path)?, None),
        None => {
            let choice = wanted.in_archive(&timelines, args)?;
            (Source::Rebuilt(choice.timeline.provenance.clone()), Some(choice))
        }
    };
    let purpose = source.purpose()?;

    // Built in a folder of its own and then moved up, so that an interrupted restore leaves nothing that would start.
    let cannot_create = || format!("cannot write in {}; this user must be able to", data_dir.display());
    DirBuilder::new().recursive(true).mode(0o700).create(data_dir).with_context(cannot_create)?;
    let draft = tempfile::Builder::new()
        .prefix(Directory::DRAFT)
        .rand_bytes(0)
        .tempdir_in(data_dir)
        .with_context(cannot_create)?;
    let nodes = founders.len().max(1);
    let founders = founders.into_iter().map(|(id, address)| (id, address.to_string())).collect();
    let target = open(draft.path())?;
    if let Some(choice) = &choice {
        let rebuilding = async {
            let rebuilt = shardwright_archive::restore(choice, rebuild(&purpose, target.clone())?).await;
            rebuilt.context("nothing was restored; `shardwright archive verify` lists all that is wrong")
        };
        Signals::listen()?.unless_interrupted(rebuilding).await?;
    }
    let restore = Restore { host: System::host(Default::default()), source, target, id: *id, founders };
    if purpose == PURPOSE {
        shardwright_controller::restore(restore)
    } else {
        shardwright_store::restore(restore)
    }?;
    Directory::relocate(draft.path(), data_dir)?;

    let place = data_dir.display().to_string();
    let at = choice.map(|it| format_time(it.time.unwrap_or(it.timeline.end())));
    render::show(global.json, &json!({ "restored": purpose, "data_dir": place, "id": id, "at": at }), |_| {
        let moment = at.as_ref().map(|at| format!(", as it was at {at},")).unwrap_or_default();
        let done =
            format!("Restored the {purpose}{moment} into {place}, as node {id} of a new cluster of {nodes}.");
        let is_relative = args.at.as_ref().is_some_and(|text| text.trim().to_lowercase().ends_with("ago"));
        let same = at
            .as_ref()
            .filter(|_| is_relative)
            .map(|at| format!("\nGive every other node and group --at {at}."));
        let flags = if nodes > 1 { "the same --bootstrap" } else { "no --bootstrap" };
        format!(
            "{}{}\nMake sure that no node of the old cluster runs again. Then start this one, with {flags}.",
            plain(&done),
            same.unwrap_or_default()
        )
    });
    Ok(())
}
