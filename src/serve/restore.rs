//! `restore`: a new cluster's data directory, from a backup or from a surviving node's.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use shardwright_controller::{CACHE_BYTES, PURPOSE};
use shardwright_host::System;
use shardwright_placement::Name;
use shardwright_replica::{
    Fault,
    backup::{Backup, Restore, Source},
    disk::Directory,
};

use super::node::founders;
use crate::{
    args::{Global, RestoreArgs},
    render::{self, text::plain},
};

fn open(path: &Path) -> Result<Arc<Directory>, Fault> {
    Directory::open(path, shardwright_store::LOG_BYTES, CACHE_BYTES).map(Arc::new)
}

/// A backup is read to its end here, before anything is written.
fn source(RestoreArgs { source: path, group, .. }: &RestoreArgs, map: Option<&Name>) -> Result<Source> {
    let is_wanted = |purpose: &str| match group {
        Some(group) => shardwright_store::is_purpose_of(purpose, group),
        None => [PURPOSE, shardwright_store::LONE_PURPOSE].contains(&purpose),
    };
    if path.is_dir() {
        ensure!(path.join("identity").exists(), "{} is not a node's data directory", path.display());
        let source = Source::Node(open(path)?);
        let purpose = source.purpose()?;
        ensure!(
            group.is_none() || is_wanted(&purpose),
            "{} belongs to the {purpose}; check --group",
            path.display()
        );
        return Ok(source);
    }
    let backup = Backup::open(path)?;
    let all = || backup.purposes().collect::<Vec<_>>().join("; the ");
    let in_map = map.zip(group.as_ref()).map(|(map, group)| shardwright_store::purpose(map, group));
    let purpose = match backup.purposes().filter(|purpose| is_wanted(purpose)).collect::<Vec<_>>()[..] {
        [] => bail!("check --group: {} holds only the {}", path.display(), all()),
        [purpose] => purpose.to_owned(),
        ref several => in_map
            .filter(|purpose| several.contains(&purpose.as_str()))
            .with_context(|| format!("choose with --map between the {}", several.join(" and the ")))?,
    };
    Ok(Source::Backup(backup, purpose))
}

/// Whether `directory` is missing or empty, apart from what a newly mounted volume comes with.
fn is_unused(directory: &Path) -> bool {
    let is_of_volume = |name: &str| name == "lost+found" || name.starts_with('.');
    fs::read_dir(directory).map_or(!directory.exists(), |entries| {
        entries.flatten().all(|entry| is_of_volume(&entry.file_name().to_string_lossy()))
    })
}

pub fn restore(global: &Global, args: &RestoreArgs) -> Result<()> {
    let RestoreArgs { data_dir, id, .. } = args;
    let founders = founders(args.bootstrap.as_ref())?;
    ensure!(
        founders.is_empty() || founders.contains_key(id),
        "--bootstrap does not list this node, whose --id is {id}"
    );
    ensure!(is_unused(data_dir), "{} is not empty; choose a new --data-dir", data_dir.display());
    let source = source(args, global.map.as_ref())?;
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
    let restore = Restore {
        host: System::host(Default::default()),
        source,
        target: open(draft.path())?,
        id: *id,
        founders,
    };
    if purpose == PURPOSE {
        shardwright_controller::restore(restore)
    } else {
        shardwright_store::restore(restore)
    }?;
    Directory::relocate(draft.path(), data_dir)?;

    let place = data_dir.display().to_string();
    render::show(global.json, &json!({ "restored": purpose, "data_dir": place, "id": id }), |_| {
        let done =
            plain(&format!("Restored the {purpose} into {place}, as node {id} of a new cluster of {nodes}."));
        let flags = if nodes > 1 { "the same --bootstrap" } else { "no --bootstrap" };
        format!(
            "{done}\nMake sure that no node of the old cluster runs again. Then start this one, with {flags}."
        )
    });
    Ok(())
}
