//! Uploads the committed log, a second at a time, for one term of one leader.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use shardwright_replica::{
    MAX_SKEW_MS, Node, View, applied_index,
    backup::{ArchiveProgress, SavedEntry},
};
use tokio::time::timeout;

use crate::{
    bucket::Folder,
    error::{Error, Result},
    names::{Base, Name, Position, Segment},
    objects::{Head, Items},
    source::Source,
};

const SEGMENT_BYTES: usize = 8 << 20;
/// A new leader goes on from the furthest of the last few leaders.
const HEADS_READ: usize = 4;
const BARRIER_TIMEOUT: Duration = Duration::from_secs(1);

/// The state at the end of a segment, for a base.
pub(crate) struct Checkpoint {
    pub view: View,
    pub base: Base,
}

/// What the shipper and the upkeep of one term share.
pub(crate) struct Term<'a> {
    pub source: &'a dyn Source,
    pub folder: Folder,
    /// Holding a view costs memory and disk, so the shipper hands one over only when asked, or when a path starts.
    pub wants_checkpoint: AtomicBool,
    pub checkpoint: Mutex<Option<Checkpoint>>,
    pub shipped: Mutex<Shipped>,
}

#[derive(Clone, Default)]
pub(crate) struct Shipped {
    /// Absent until the first round.
    pub at: Option<Position>,
    /// How many paths this leader has started.
    pub starts: u64,
    /// The newest base on the present path, if one is known.
    pub base: Option<Base>,
    pub bytes_since_base: u64,
}

impl Term<'_> {
    pub fn node(&self) -> &Node {
        self.source.node()
    }

    pub fn report(&self, change: impl FnOnce(&mut ArchiveProgress)) {
        if let Some(progress) = &mut *self.node().tap().progress.lock() {
            change(progress);
        }
    }

    fn entry(&self, index: u64) -> Result<Option<SavedEntry>> {
        Ok(self.node().tap().entries(index..index + 1, 1)?.pop())
    }
}

pub(crate) struct Shipper<'a> {
    term: &'a Term<'a>,
    name: Name,
    /// Absent until the last leader's has been looked for. The flag says whether it is a position in this log.
    head: Option<(Head, bool)>,
}

impl<'a> Shipper<'a> {
    pub fn new(term: &'a Term<'a>, name: Name) -> Self {
        Self { term, name, head: None }
    }

    /// The furthest head, and whether its entry is in this node's log.
    async fn last_head(&self) -> Result<(Head, bool)> {
        let mut best = (Head::default(), false);
        for &name in self.term.folder.list("head").await?.keys().rev().take(HEADS_READ) {
            let head: Head = match self.term.folder.get(name).await {
                Err(Error::Missing(_) | Error::Damaged(_)) => continue,
                head => head?,
            };
            // An idle node purges its log to the very end.
            let is_ours = match self.term.entry(head.at.index)? {
                Some(entry) => Position::of(&entry) == head.at,
                None => self.term.entry(head.at.index + 1)?.is_some(),
            };
            if (is_ours, head.at, head.until) > (best.1, best.0.at, best.0.until) {
                best = (head, is_ours);
            }
        }
        best.0.owner = self.term.node().tap().provenance().into();
        Ok(best)
    }

    /// Uploads all that this node has applied. It may be cancelled at any point.
    pub async fn round(&mut self) -> Result<()> {
        let (term, node) = (self.term, self.term.node());
        if self.head.is_none() {
            self.head = Some(self.last_head().await?);
        }
        let Some((head, is_linked)) = &mut self.head else { return Ok(()) };
        // A node that no longer leads still has committed entries to give, but cannot say that there are no others.
        let asked_at = node.now();
        let proven_until =
            timeout(BARRIER_TIMEOUT, node.barrier()).await.is_ok_and(|it| it.is_ok()).then_some(asked_at);
        if proven_until.is_some() && head.until > asked_at + MAX_SKEW_MS && node.log_nothing().await.is_ok() {
            tracing::warn!("the cluster's clock has gone back, so the archive starts again from a new base");
            (head.until, *is_linked) = (0, false);
        }
        let (view, handoff_mark, time) = (node.tap().view(), term.source.handoff_mark(), node.now());
        let last = applied_index(&view)?;
        let mut view = (term.wants_checkpoint.load(Relaxed) || !*is_linked).then_some(view);

        if head.handoff_mark != handoff_mark {
            let noted = Head { handoff_mark, handoff_time: time, ..head.clone() };
            // First, so that no segment ever has a hand-off that the head does not own up to.
            if *is_linked {
                term.folder.put(self.name, node.level(), &noted).await?;
            }
            *head = noted;
        }
        while *is_linked && head.at.index < last {
            node.tap().keep_log_after(Some(head.at.index));
            let entries = node.tap().entries(head.at.index + 1..last + 1, SEGMENT_BYTES)?;
            let Some(end) = entries.last().filter(|_| entries[0].index == head.at.index + 1) else {
                tracing::error!("the log has moved on without the archive, whose window now has a gap");
                *is_linked = false;
                break;
            };
            let logged_until = entries.iter().map(|entry| entry.unix_millis).max().unwrap_or(0).min(time);
            let until = proven_until.filter(|_| end.index == last).unwrap_or(logged_until).max(head.until);
            let segment = Segment { from: head.at, to: Position::of(end), until };
            let items = Items { items: entries.into_iter().map(|entry| entry.bytes).collect() };
            let bytes = term.folder.put(Name::Segment(segment), node.level(), &items).await?;
            (head.at, head.until) = (segment.to, until);
            term.shipped.lock().bytes_since_base += bytes as u64;
        }
        node.tap().keep_log_after(Some(last));
        if !*is_linked {
            let (Some(until), true) = (proven_until, view.is_some()) else { return Ok(()) };
            // An idle cluster's log may have been purged to its end.
            let Some(entry) = term.entry(last)? else {
                node.log_nothing().await.ok();
                return Ok(());
            };
            let at = Position::of(&entry);
            term.folder
                .put(Name::Segment(Segment { from: at, to: at, until }), node.level(), &Items::default())
                .await?;
            (head.at, head.until, head.base, *is_linked) = (at, until, String::new(), true);
            term.wants_checkpoint.store(true, Relaxed);
            let mut shipped = term.shipped.lock();
            *shipped = Shipped { starts: shipped.starts + 1, ..Shipped::default() };
        }
        head.until = head.until.max(proven_until.unwrap_or(0));
        if let Some(base) = term.shipped.lock().base {
            head.base = Name::Base(base).to_string();
        }
        term.folder.put(self.name, node.level(), head).await?;

        let mut shipped = term.shipped.lock();
        shipped.at = Some(head.at);
        if let Some(view) =
            view.take().filter(|_| head.at.index == last && term.wants_checkpoint.swap(false, Relaxed))
        {
            *term.checkpoint.lock() = Some(Checkpoint { view, base: Base { time, at: head.at } });
        }
        term.report(|progress| {
            progress.caught_up_at = head.until;
            let open_span = progress.window.last_mut().filter(|_| shipped.base.is_some());
            open_span.into_iter().for_each(|span| span.to_ms = span.to_ms.max(head.until));
        });
        Ok(())
    }
}
