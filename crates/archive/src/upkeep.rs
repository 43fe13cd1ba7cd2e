//! Takes bases, and deletes what has expired, for one term of one leader.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, future::OptionFuture, stream};
use shardwright_host::{Backoff, blocking};
use shardwright_proto::v1::Span;
use tokio::time::{Instant, sleep};

use crate::{
    chunks::chunks_of,
    error::{Error, Result},
    names::{Base, Chunk, Name},
    objects::{Items, Manifest},
    shipper::{Checkpoint, Shipped, Term},
    timeline::{READS_AT_ONCE, Timeline},
};

const POLL: Duration = Duration::from_millis(100);
const LONGEST_BASE_INTERVAL: Duration = Duration::from_secs(24 * 3600);
const LONGEST_SURVEY_INTERVAL: Duration = Duration::from_secs(3600);
/// A restore replays at most this much of the log, or as much as the state takes if that is more.
const MAX_REPLAY_BYTES: u64 = 1 << 30;
/// After reading a chunk, a base rests for this many times as long, so that it takes a small part of one core.
const REST_FACTOR: u32 = 9;

pub(crate) struct Upkeep<'a> {
    term: &'a Term<'a>,
    keep: Duration,
    /// By digest: those of the newest base, and those that this leader has uploaded since. No leader deletes them.
    chunks: BTreeMap<(u64, u64), Chunk>,
    next_survey: Instant,
    /// When a base is next to read the chunks that it uses again.
    next_reading: Instant,
    /// Why the last survey could not delete what has expired. That keeps no base from being taken.
    delete_error: Option<String>,
}

impl<'a> Upkeep<'a> {
    pub fn new(term: &'a Term<'a>, keep: Duration) -> Self {
        Self {
            term,
            keep,
            chunks: BTreeMap::new(),
            next_survey: Instant::now(),
            next_reading: Instant::now(),
            delete_error: None,
        }
    }

    pub async fn run(&mut self, host: &shardwright_host::Host) -> Infallible {
        let new_backoff = || Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
        let mut backoff = new_backoff();
        loop {
            let error = self.step().await.err().map(|error| error.to_string());
            self.term.report(|progress| progress.other_error = error.clone().or(self.delete_error.clone()));
            match error {
                Some(error) => {
                    tracing::warn!(error, "the archive could not be read, or take a base");
                    self.term.checkpoint.lock().take();
                    backoff.pause(host).await;
                }
                None => {
                    backoff = new_backoff();
                    sleep(POLL).await;
                }
            }
        }
    }

    async fn step(&mut self) -> Result<()> {
        let shipped = self.term.shipped.lock().clone();
        if shipped.at.is_none() {
            return Ok(());
        }
        if Instant::now() >= self.next_survey {
            self.survey(&shipped).await?;
            self.next_survey = Instant::now() + LONGEST_SURVEY_INTERVAL.min(self.keep / 4);
            return Ok(());
        }
        let checkpoint = self.term.checkpoint.lock().take();
        match checkpoint {
            Some(checkpoint) => self.take_base(checkpoint, shipped.starts).await?,
            None => _ = self.term.wants_checkpoint.fetch_or(self.is_base_due(&shipped), Relaxed),
        }
        Ok(())
    }

    fn is_base_due(&self, shipped: &Shipped) -> bool {
        let node = self.term.node();
        shipped.base.is_none_or(|base| {
            let age = Duration::from_millis(node.now().saturating_sub(base.time));
            let is_old = age >= LONGEST_BASE_INTERVAL.min(self.keep / 4) && shipped.at != Some(base.at);
            is_old || shipped.bytes_since_base > MAX_REPLAY_BYTES.max(node.tap().usage().state_bytes)
        })
    }

    /// `starts` says which path the checkpoint is on.
    async fn take_base(&mut self, Checkpoint { view, base }: Checkpoint, starts: u64) -> Result<()> {
        let (term, node) = (self.term, self.term.node());
        term.wants_checkpoint.store(false, Relaxed);
        let bytes_before = term.shipped.lock().bytes_since_base;
        let mut manifest = Manifest { owner: node.tap().provenance().into(), chunks: Vec::new() };
        let (mut chunks, must_read) = (chunks_of(view, base.time), Instant::now() >= self.next_reading);
        loop {
            let started = Instant::now();
            let Some((fresh, rows)) = blocking(|| chunks.next()).transpose()? else { break };
            let rested = sleep(started.elapsed() * REST_FACTOR);
            if !self.has(fresh, must_read).await? {
                term.folder.put(Name::Chunk(fresh), node.level(), &rows).await?;
                self.chunks.insert(fresh.digest(), fresh);
            }
            manifest.chunks.push(self.chunks[&fresh.digest()]);
            rested.await;
        }
        term.folder.put(Name::Base(base), node.level(), &manifest).await?;
        if must_read {
            // Well before the next base that is due by age, which counts from this one's start.
            self.next_reading = Instant::now() + LONGEST_BASE_INTERVAL.min(self.keep / 4) / 2;
        }
        self.chunks = manifest.chunks.into_iter().map(|chunk| (chunk.digest(), chunk)).collect();

        let mut shipped = term.shipped.lock();
        if shipped.starts == starts {
            shipped.bytes_since_base -= bytes_before;
            if shipped.base.replace(base).is_none() {
                term.report(|progress| progress.window.push(Span { from_ms: base.time, to_ms: base.time }));
            }
        }
        Ok(())
    }

    /// Gives the bases that are needed, newest first, and their chunks. One that is not whole is taken out of the graph,
    /// so that the one before it stays.
    async fn keep_whole_bases(
        &mut self,
        timeline: &mut Timeline,
        cutoff: u64,
    ) -> Result<(Vec<Base>, BTreeSet<Chunk>)> {
        loop {
            let kept = timeline.graph.bases_needed(cutoff);
            let reading = stream::iter(kept.clone()).map(|base| {
                let folder = self.term.folder.clone();
                async move {
                    match folder.get::<Manifest>(Name::Base(base)).await {
                        Err(Error::Missing(_) | Error::Damaged(_)) => Ok((base, None)),
                        manifest => manifest.map(|it| (base, Some(it.chunks))),
                    }
                }
            });
            let is_there = |chunk: &Chunk| timeline.listing.contains_key(&Name::Chunk(*chunk));
            let (mut used, mut broken, mut newest) = (BTreeSet::new(), Vec::new(), None);
            let mut manifests = reading.buffered(READS_AT_ONCE);
            while let Some((base, chunks)) = manifests.try_next().await? {
                match chunks.filter(|chunks| chunks.iter().all(is_there)) {
                    Some(chunks) => {
                        used.extend(&chunks);
                        newest.get_or_insert(chunks);
                    }
                    None => broken.push(base),
                }
            }
            if broken.is_empty() {
                // Those of a base that was never finished are used again too.
                let unfinished = timeline.listing.keys().filter_map(|name| match name {
                    Name::Chunk(chunk) if kept.first().is_none_or(|base| chunk.time > base.time) => {
                        Some(*chunk)
                    }
                    _ => None,
                });
                let reusable = newest.into_iter().flatten().chain(unfinished);
                self.chunks = reusable.map(|chunk| (chunk.digest(), chunk)).collect();
                return Ok((kept, used));
            }
            tracing::error!(base = %Name::Base(broken[0]), "a base in the archive is not whole, and is given up");
            timeline.graph.bases.retain(|base| !broken.contains(base));
        }
    }

    /// Whether the archive has a chunk with these rows. Now and then that is tested, or damage would pass from base to base.
    async fn has(&self, fresh: Chunk, must_read: bool) -> Result<bool> {
        let Some(&known) = self.chunks.get(&fresh.digest()) else { return Ok(false) };
        match OptionFuture::from(must_read.then(|| self.term.folder.get::<Items>(Name::Chunk(known)))).await {
            Some(Err(loss @ (Error::Missing(_) | Error::Damaged(_)))) => {
                tracing::error!("{loss}, and the new base has its own copy");
                Ok(false)
            }
            read => read.transpose().map(|_| true),
        }
    }

    /// Finds what the archive really has, which may be less than was put there, and deletes what has expired.
    async fn survey(&mut self, before: &Shipped) -> Result<()> {
        let term = self.term;
        let mut timeline = Timeline::read(term.folder.clone()).await?;
        let cutoff = term.node().now().saturating_sub(self.keep.as_millis() as u64);
        let (kept, used) = self.keep_whole_bases(&mut timeline, cutoff).await?;

        // A later leader lists after this barrier. So it builds on the newest base here or a later one, and none of
        // the deletes below can take anything from it, however late they arrive.
        if term.node().barrier().await.is_err() {
            return Ok(());
        }
        // A week has some 600,000 segments, which takes too long for a thread that serves clients.
        let expired = blocking(move || {
            note_survey(term, &timeline, &kept, before);
            expired(&timeline, &kept, &used, cutoff)
        });
        let (bases, rest): (Vec<_>, Vec<_>) =
            expired.into_iter().partition(|name| matches!(name, Name::Base(_)));

        // Bases first, so that none is ever left without its chunks.
        let deleted = async {
            term.folder.delete(bases).await?;
            term.folder.delete(rest).await
        }
        .await;
        self.delete_error = deleted.err().map(|error| format!("what has expired was not deleted: {error}"));
        Ok(())
    }
}

/// Tells the shipper which of the `kept` bases its log follows, and reports the window.
fn note_survey(term: &Term, timeline: &Timeline, kept: &[Base], before: &Shipped) {
    let leads_here =
        |base: &Base| before.at.is_some_and(|at| timeline.graph.reachable(&[*base]).contains(&at));
    let base = kept.iter().copied().take(READS_AT_ONCE).find(leads_here);
    {
        let mut shipped = term.shipped.lock();
        if shipped.starts == before.starts {
            if shipped.base.is_none()
                && let Some(base) = base
            {
                let path = timeline.graph.path(base, u64::MAX);
                shipped.bytes_since_base = path.iter().map(|&it| timeline.listing[&Name::Segment(it)]).sum();
            }
            shipped.base = base;
        }
    }
    let mut window = timeline.window();
    let oldest = kept.last().map_or(0, |base| base.time);
    window.retain(|span| span.to_ms >= oldest);
    window.iter_mut().for_each(|span| span.from_ms = span.from_ms.max(oldest));
    term.report(|progress| progress.window = window);
}

/// What no restore to `cutoff` or later needs. `kept` has the bases that one may, newest first, and `used` their chunks.
fn expired(timeline: &Timeline, kept: &[Base], used: &BTreeSet<Chunk>, cutoff: u64) -> Vec<Name> {
    let reachable = timeline.graph.reachable(kept);
    let newest_time = kept.first().map_or(0, |base| base.time);
    let is_expired = |name: &Name| match *name {
        Name::Base(base) => !kept.contains(&base),
        // A later chunk may belong to a base that is not finished.
        Name::Chunk(chunk) => chunk.time < newest_time && chunk.time <= cutoff && !used.contains(&chunk),
        Name::Segment(segment) => segment.until < cutoff && !reachable.contains(&segment.from),
        Name::Head { .. } => match timeline.heads.iter().find(|(it, _)| it == name) {
            Some((_, head)) => head.until < cutoff,
            // It is damaged, or was not there a moment ago. Only an earlier leader's is of no more use.
            None => timeline.heads.iter().any(|(it, _)| it > name),
        },
    };
    timeline.listing.keys().copied().filter(is_expired).collect()
}
