//! Finds the cluster that `restore` was asked for, in a directory, a file or an archive.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::Path,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Result, bail, ensure};
use shardwright_archive::{Choice, Timeline, choose, common_moment, format_time, parse_time};
use shardwright_controller::{CACHE_BYTES, PURPOSE};
use shardwright_placement::Name;
use shardwright_replica::{
    Fault,
    backup::{Backup, Rebuild, Source},
    disk::Directory,
};
use shardwright_store::{LONE_PURPOSE, is_purpose_of};

use crate::{args::RestoreArgs, render};

pub fn open(path: &Path) -> Result<Arc<Directory>, Fault> {
    Directory::open(path, shardwright_store::LOG_BYTES, CACHE_BYTES).map(Arc::new)
}

pub fn rebuild(purpose: &str, disk: Arc<Directory>) -> io::Result<Rebuild> {
    if purpose == PURPOSE { shardwright_controller::rebuild(disk) } else { shardwright_store::rebuild(disk) }
}

/// What `--group` and `--map` say.
pub struct Wanted<'a> {
    pub group: Option<&'a Name>,
    pub map: Option<&'a Name>,
}

impl Wanted<'_> {
    fn may_be(&self, purpose: &str) -> bool {
        match (self.group, self.map) {
            (Some(group), Some(map)) => purpose == shardwright_store::purpose(map, group),
            (Some(group), None) => is_purpose_of(purpose, group),
            (None, _) => [PURPOSE, LONE_PURPOSE].contains(&purpose),
        }
    }

    /// The one of `purposes` that is meant. They are what `place` holds.
    fn pick(&self, place: &str, purposes: BTreeSet<&str>) -> Result<String> {
        ensure!(!purposes.is_empty(), "{place} is empty; check that it is what the nodes were given");
        match purposes.iter().copied().filter(|purpose| self.may_be(purpose)).collect::<Vec<_>>()[..] {
            [] => bail!(
                "check --group and --map: {place} holds only the {}",
                Vec::from_iter(purposes).join("; the ")
            ),
            [purpose] => Ok(purpose.to_owned()),
            ref several => {
                let flag = if self.group.is_some() { "--map" } else { "--cluster" };
                bail!("choose with {flag} between the {}", several.join(" and the "))
            }
        }
    }

    /// A backup is read to its end here, before anything is written.
    pub fn in_path(&self, path: &Path) -> Result<Source> {
        let place = path.display().to_string();
        if !path.is_dir() {
            let backup = Backup::open(path)?;
            let purpose = self.pick(&place, backup.purposes().collect())?;
            return Ok(Source::Backup(backup, purpose));
        }
        ensure!(
            path.join("identity").exists(),
            "{place} is not a node's data directory. For an archive, write --archive file:///DIRECTORY"
        );
        let source = Source::Node(open(path)?);
        let purpose = source.purpose()?;
        ensure!(
            self.group.is_none() || self.may_be(&purpose),
            "{place} belongs to the {purpose}; check --group"
        );
        Ok(source)
    }

    pub fn in_archive<'a>(&self, all: &'a [Timeline], args: &RestoreArgs) -> Result<Choice<'a>> {
        let id = args.cluster.as_ref().map(|id| id.trim().to_lowercase());
        let has_id =
            |it: &&Timeline| id.as_ref().is_none_or(|id| *id == format!("{:016x}", it.provenance.cluster));
        let mut timelines: Vec<_> = all.iter().filter(has_id).collect();
        ensure!(
            !timelines.is_empty() || all.is_empty(),
            "the archive has no such --cluster; see `shardwright archive list`"
        );
        let purpose =
            self.pick("the archive", timelines.iter().map(|it| &*it.provenance.purpose).collect())?;
        timelines.retain(|it| it.provenance.purpose == purpose);

        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as u64;
        let choice = choose(&timelines, args.at.as_ref().map(|text| parse_time(text, now)).transpose())?;
        if choice.time.is_some() || self.group.is_none() {
            return Ok(choice);
        }
        let Some(time) = common_moment(&groups_beside(choice.timeline, all)?)? else { return Ok(choice) };
        render::warn(&format!(
            "shards were moving when the archive ended, so every group goes back to {}, the last moment that all have",
            format_time(time)
        ));
        Ok(choose(&[choice.timeline], Ok(Some(time)))?)
    }
}

/// The newest timeline of each group of the store that ran at the same time as `own`, which is among them.
fn groups_beside<'a>(own: &'a Timeline, all: &'a [Timeline]) -> Result<Vec<&'a Timeline>> {
    let map_of = |it: &'a Timeline| it.provenance.purpose.split_once(" of map ").map(|(_, map)| map);
    let began = |it: &Timeline| it.window().first().map_or(it.end(), |span| span.from_ms);
    let overlap = |a: &Timeline, b: &Timeline| a.end() >= began(b) && began(a) <= b.end();
    let mut newest = BTreeMap::new();
    for group in all.iter().filter(|it| map_of(it) == map_of(own) && overlap(it, own)) {
        let purpose = &group.provenance.purpose;
        let is_rival = newest.insert(purpose, group).is_some_and(|other| overlap(other, group));
        ensure!(
            !is_rival || *purpose == own.provenance.purpose,
            "several clusters have used this archive as the {purpose}, so give every group the same --at"
        );
    }
    newest.insert(&own.provenance.purpose, own);
    Ok(newest.into_values().collect())
}
