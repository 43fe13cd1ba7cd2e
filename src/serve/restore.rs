//! `restore`: a new cluster's data directory, from a surviving node's.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use shardwright_controller::{CACHE_BYTES, PURPOSE};
use shardwright_host::System;
use shardwright_replica::{Restore, disk::Directory};

use crate::{args::RestoreArgs, render};

pub fn restore(RestoreArgs { source, data_dir, id }: &RestoreArgs) -> Result<()> {
    ensure!(source.join("identity").exists(), "{} is not a node's data directory", source.display());
    let is_empty = fs::read_dir(data_dir).map_or(!data_dir.exists(), |mut entries| entries.next().is_none());
    ensure!(is_empty, "{} is not empty; choose a new --data-dir", data_dir.display());

    // Built beside its place and then renamed, so that an interrupted restore leaves nothing that would start.
    let parent =
        std::path::absolute(data_dir)?.parent().map(Path::to_owned).context("--data-dir has no parent")?;
    fs::create_dir_all(&parent)?;
    let draft = tempfile::TempDir::with_prefix_in(".restoring-", &parent)?;
    let open = |path: &Path| Directory::open(path, shardwright_store::LOG_BYTES, CACHE_BYTES).map(Arc::new);
    let built = draft.path().join("data");
    let restore = Restore {
        host: System::host(Default::default()),
        source: open(source)?,
        target: open(&built)?,
        id: *id,
    };
    let purpose = restore.purpose()?;
    if purpose == PURPOSE {
        shardwright_controller::restore(restore)
    } else {
        shardwright_store::restore(restore)
    }?;
    fs::rename(built, data_dir).with_context(|| format!("cannot create {}", data_dir.display()))?;
    fs::File::open(parent)?.sync_all()?;
    render::print(&format!(
        "Restored the {purpose} into {}, as node {id} of a new cluster.\nMake sure that no node of the old cluster runs again, then start this one.",
        data_dir.display()
    ));
    Ok(())
}
