//! Reads an archive back.

use std::{collections::BTreeSet, io};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use shardwright_replica::backup::{Rebuild, Replay, SavedEntry};

use crate::{
    bucket::Folder,
    choose::Choice,
    chunks::chunks_of,
    error::{Error, Result},
    names::{Base, Name},
    objects::{Items, Manifest},
    timeline::Timeline,
};

const DOWNLOADS_AT_ONCE: usize = 4;

fn download(folder: &Folder, names: Vec<Name>) -> impl Stream<Item = Result<Items>> {
    stream::iter(names).map(|name| folder.get(name)).buffered(DOWNLOADS_AT_ONCE)
}

async fn load(folder: &Folder, manifest: &Manifest, mut rebuild: Rebuild) -> Result<Replay> {
    let mut chunks = download(folder, manifest.chunks.iter().copied().map(Name::Chunk).collect());
    while let Some(Items { items }) = chunks.try_next().await? {
        rebuild.add(items.as_chunks().0.iter().map(|[key, value]| (key.clone(), value.clone())))?;
    }
    Ok(rebuild.install()?)
}

fn entries_of(segment: Items) -> io::Result<Vec<SavedEntry>> {
    segment.items.into_iter().map(SavedEntry::read).collect()
}

/// Makes the state that the cluster had at the chosen moment.
pub async fn restore(Choice { timeline, time, base }: &Choice<'_>, rebuild: Rebuild) -> Result<()> {
    let (folder, time) = (&timeline.folder, time.unwrap_or(u64::MAX));
    let mut replay = load(folder, &folder.get(Name::Base(*base)).await?, rebuild).await?;
    let mut segments =
        download(folder, timeline.graph.path(*base, time).into_iter().map(Name::Segment).collect());
    while let Some(segment) = segments.try_next().await? {
        let mut entries = entries_of(segment)?;
        let first_too_late = entries.iter().position(|entry| entry.unix_millis > time);
        entries.truncate(first_too_late.unwrap_or(usize::MAX));
        replay.apply(entries)?;
        if first_too_late.is_some() {
            break;
        }
    }
    Ok(())
}

#[derive(Debug, Default)]
pub struct Verified {
    /// How many bases were equal to what was rebuilt.
    pub bases: usize,
    pub entries: usize,
    /// Each is a sentence that names an object.
    pub problems: Vec<String>,
}

/// Reads every object that a restore could need. It replays the log from the oldest base of each path, and compares
/// the result with each later base that it passes. `scratch` gives empty storage.
pub async fn verify(
    timeline: &Timeline,
    mut scratch: impl FnMut() -> io::Result<Rebuild>,
) -> Result<Verified> {
    let mut check = Check { timeline, found: Verified::default(), seen: BTreeSet::new() };
    check.found.problems = timeline.losses();
    for &base in &timeline.graph.bases {
        if !check.seen.contains(&Name::Base(base)) {
            let replayed = check.replay_from(base, scratch()?).await;
            check.note(replayed)?;
        }
    }
    Ok(check.found)
}

struct Check<'a> {
    timeline: &'a Timeline,
    found: Verified,
    /// The bases that have been compared, and the chunks that have been read.
    seen: BTreeSet<Name>,
}

impl Check<'_> {
    /// Records a fault of one object, and passes on any other.
    fn note(&mut self, result: Result<()>) -> Result<()> {
        match result {
            Err(fault @ (Error::Missing(_) | Error::Damaged(_) | Error::Refused(_))) => {
                let problem = fault.to_string();
                if !self.found.problems.contains(&problem) {
                    self.found.problems.push(problem);
                }
                Ok(())
            }
            result => result,
        }
    }

    async fn replay_from(&mut self, first: Base, rebuild: Rebuild) -> Result<()> {
        let Timeline { folder, graph, .. } = self.timeline;
        let manifest: Manifest = folder.get(Name::Base(first)).await?;
        let mut replay = load(folder, &manifest, rebuild).await?;
        self.seen.extend(manifest.chunks.into_iter().map(Name::Chunk));
        let path = graph.path(first, u64::MAX);
        let mut segments = download(folder, path.iter().copied().map(Name::Segment).collect());
        for at in [first.at].into_iter().chain(path.iter().map(|segment| segment.to)) {
            if at != first.at
                && let Some(segment) = segments.try_next().await?
            {
                self.found.entries += segment.items.len();
                replay.apply(entries_of(segment)?)?;
            }
            for &base in graph.bases.iter().filter(|base| base.at == at) {
                let compared = self.compare(base, &replay).await;
                self.note(compared)?;
            }
        }
        Ok(())
    }

    async fn compare(&mut self, base: Base, replay: &Replay) -> Result<()> {
        let (folder, name) = (&self.timeline.folder, Name::Base(base));
        self.seen.insert(name);
        let manifest: Manifest = folder.get(name).await?;
        let rebuilt =
            chunks_of(replay.view(), 0).map(|chunk| Ok(chunk?.0.digest())).collect::<io::Result<Vec<_>>>()?;
        if !manifest.chunks.iter().map(|chunk| chunk.digest()).eq(rebuilt) {
            return Err(Error::Refused(format!(
                "{} differs from what the log before it gives",
                folder.label(&name)
            )));
        }
        let unread =
            manifest.chunks.into_iter().map(Name::Chunk).filter(|&it| self.seen.insert(it)).collect();
        download(folder, unread).try_for_each(async |_| Ok(())).await?;
        self.found.bases += 1;
        Ok(())
    }
}
