//! openraft's state machine: applies entries to a machine's rows.
//!
//! The applied index is a row too, written in every commit, so any view of the rows is a complete snapshot.
//! Building one therefore only syncs the state, which is what allows the log before it to go.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use futures::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{ApplyResponder, EntryResponder, RaftStateMachine},
};
use prost::Message;
use shardwright_host::{Bug, Bulk, blocking, offload_if_large};
use shardwright_rows::{Changes, Txn, View, decode};

use super::{
    log,
    types::{Entry, LogId, Payload, SnapshotMeta, StoredMembership, Types, level_of},
};
use crate::{
    audit::{Audits, Pace},
    chunks::Chunks,
    disk::{Disk, Staging},
    error::Fault,
    level::{Level, Levels},
    machine::{AnyMachine, ClockReset, Replies, Stamp},
    pb, refill,
};

pub(crate) const APPLIED_KEY: &[u8] = &[0];
/// Entries stop sharing a commit once they have written this much.
const COMMIT_BYTES: usize = 256 << 10;

const TERM_STARTS_KEPT: usize = 8;

pub(crate) type Snapshot = openraft::type_config::alias::SnapshotOf<Types, SnapshotRows>;

pub(crate) enum SnapshotRows {
    Outgoing(View),
    Incoming(Box<dyn Staging>),
}

pub(crate) struct StateMachine {
    disk: Arc<dyn Disk>,
    /// The disk that has the receipts for this state's ingests. It is another only in a restore.
    pub receipts: Arc<dyn Disk>,
    machine: Box<dyn AnyMachine>,
    view: View,
    applied: pb::Applied,
    levels: Arc<Levels>,
    bulk: Bulk,
    pub audits: Arc<Audits>,
    /// The size of all entries applied since start-up, which paces log compaction.
    pub applied_bytes: Arc<AtomicU64>,
    /// The log's time, as of the last commit.
    pub log_millis: Arc<AtomicU64>,
}

pub(crate) fn read_applied(view: &View) -> io::Result<pb::Applied> {
    decode(view.get(APPLIED_KEY)?.unwrap_or_default())
}

/// The index of the last log entry that went into `view`.
pub fn applied_index(view: &View) -> io::Result<u64> {
    Ok(read_applied(view)?.last.map_or(0, |last| last.index))
}

fn snapshot_of(view: View) -> io::Result<Snapshot> {
    Ok(Snapshot { meta: read_applied(&view)?.try_into()?, snapshot: SnapshotRows::Outgoing(view) })
}

type Waiter = (ApplyResponder<Types>, Option<Replies>);

impl StateMachine {
    pub fn open(disk: Arc<dyn Disk>, levels: Arc<Levels>, machine: Box<dyn AnyMachine>) -> io::Result<Self> {
        let view = disk.view();
        let applied = pb::Applied::default();
        let mut state = Self {
            receipts: disk.clone(),
            disk,
            levels,
            machine,
            view,
            applied,
            bulk: Bulk::default(),
            audits: Arc::default(),
            applied_bytes: Arc::default(),
            log_millis: Arc::default(),
        };
        state.reload()?;
        Ok(state)
    }

    pub fn last_applied(&self) -> Option<LogId> {
        self.applied.last.map(Into::into)
    }

    pub fn members(&self) -> impl Iterator<Item = pb::Member> + use<> {
        self.applied.membership.clone().unwrap_or_default().members.into_iter()
    }

    fn reload(&mut self) -> io::Result<()> {
        self.view = self.disk.view();
        self.applied = read_applied(&self.view)?;
        self.levels.set_applied(self.level());
        self.audits.skip_through(self.applied.last.map_or(0, |last| last.index));
        self.log_millis.store(self.applied.unix_millis, Ordering::Relaxed);
        self.machine.load(&self.view)?;
        self.machine.publish(&self.view, &Default::default(), self.stamp());
        Ok(())
    }

    fn level(&self) -> Level {
        Level::new(self.applied.level)
    }

    fn stamp(&self) -> Stamp {
        let pb::LogId { term, index } = self.applied.last.unwrap_or_default();
        Stamp { index, term, unix_millis: self.applied.unix_millis }
    }

    /// Also tells whether the entry asks for an audit.
    fn apply_entry(&mut self, txn: &mut Txn, entry: Entry) -> io::Result<(Option<Replies>, Option<Pace>)> {
        let id = pb::LogId::from(entry.log_id);
        let starts_term = self.applied.last.replace(id).is_some_and(|last| last.term != id.term);
        if starts_term && self.level() >= Level::TWO {
            let starts = &mut self.applied.term_starts;
            starts.push(id);
            starts.drain(..starts.len().saturating_sub(TERM_STARTS_KEPT));
        }
        self.applied.level = self.level().max(level_of(&entry)).to_field();
        txn.set_level(self.level());
        match entry.payload {
            EntryPayload::Blank | EntryPayload::Normal(Payload::RaiseLevel(_)) => {}
            EntryPayload::Membership(membership) => {
                self.applied.membership_id = self.applied.last;
                self.applied.membership = Some((&membership).into());
            }
            EntryPayload::Normal(Payload::Batch(batch)) => {
                let batch: pb::Batch = decode(batch)?;
                if batch.ingest != 0 {
                    self.require_ingest(batch.ingest)?;
                    self.applied.ingest_index = id.index;
                }
                if batch.reset_clock {
                    let from = std::mem::replace(&mut self.applied.unix_millis, batch.unix_millis);
                    self.machine.reset_clock(txn, ClockReset { from, to: batch.unix_millis });
                }
                self.applied.unix_millis = self.applied.unix_millis.max(batch.unix_millis);
                let stamp = self.stamp();
                let audit = batch.audit.then_some(if batch.is_scrub { Pace::Background } else { Pace::Full });
                return Ok((Some(self.machine.apply_all(txn, stamp, batch.commands)?), audit));
            }
        }
        Ok((None, None))
    }

    fn require_ingest(&self, id: u64) -> Result<(), Fault> {
        if Bug::IgnoreReceipt.passes(self.receipts.has_ingested(id)) {
            return Ok(());
        }
        let mut note = refill::read_note(&*self.disk)?;
        // A new member may get this far before it has noted the others.
        if note.sources.is_empty() {
            note.sources = self.members().collect();
        }
        let lack = Fault::DamagedState(
            "this node lacks rows of a shard that the other nodes were sent directly".into(),
        );
        self.disk.set_fault(refill::ask_if_damaged(&*self.disk, &note, lack.clone()));
        Err(lack)
    }

    /// Commits, shows the result to readers, and only then answers the writers.
    fn commit(&mut self, mut txn: Txn, waiters: &mut Vec<Waiter>) -> io::Result<()> {
        txn.put(APPLIED_KEY, self.applied.encode_to_vec());
        let bytes = txn.changed_bytes();
        let changes = txn.into_changes();
        offload_if_large(bytes, || self.disk.commit(&changes))?;
        if self.level() > self.levels.applied() {
            // Synced, so that a node which has once reported this level still has it after a crash.
            blocking(|| self.disk.sync_state())?;
            self.levels.set_applied(self.level());
        }
        self.view = self.disk.view();
        let stamp = self.stamp();
        self.log_millis.store(stamp.unix_millis, Ordering::Relaxed);
        self.machine.publish(&self.view, &changes, stamp);
        waiters.drain(..).for_each(|(waiter, replies)| waiter.send(replies));
        Ok(())
    }

    /// The rows, without what may rightly differ between replicas.
    pub(super) fn rows_to_compare(&self) -> View {
        if self.level() < Level::THREE {
            return self.view.clone();
        }
        // Each founder writes the first entry from its own --bootstrap, and may spell an address in its own way.
        let mut applied = self.applied.clone();
        applied.membership.iter_mut().flat_map(|it| &mut it.members).for_each(|it| it.address.clear());
        let rows = [(APPLIED_KEY.into(), Some(applied.encode_to_vec().into()))].into();
        Arc::new(Changes { rows, dropped: self.machine.unsettled() }).over(self.view.clone())
    }

    /// Applies entries that are already at hand, in one commit.
    pub fn replay(&mut self, entries: Vec<Entry>) -> io::Result<()> {
        let mut txn = Txn::new(self.view.clone());
        entries.into_iter().try_for_each(|entry| self.apply_entry(&mut txn, entry).map(drop))?;
        self.commit(txn, &mut Vec::new())
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = SnapshotRows;
    type SnapshotBuilder = Syncer;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let meta = SnapshotMeta::try_from(self.applied.clone())?;
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut open = None;
        let mut waiters = Vec::new();
        while let Some((entry, waiter)) = entries.try_next().await? {
            if waiter.is_none() {
                // A follower applies one entry while it stores the next, and only the storing holds up a commit.
                self.bulk.give_way_briefly();
            }
            let mut txn = open.take().unwrap_or_else(|| Txn::new(self.view.clone()));
            let index = entry.log_id.index;
            self.applied_bytes.fetch_add(log::size(&entry) as u64, Ordering::Relaxed);
            let (replies, audit) = self.apply_entry(&mut txn, entry)?;
            waiters.extend(waiter.map(|waiter| (waiter, replies)));
            if audit.is_none() && txn.changed_bytes() <= COMMIT_BYTES {
                open = Some(txn);
                continue;
            }
            self.commit(txn, &mut waiters)?;
            if let Some(pace) = audit {
                self.audits.start(index, self.rows_to_compare(), pace);
            }
            tokio::task::yield_now().await;
        }
        open.map_or(Ok(()), |txn| self.commit(txn, &mut waiters))
    }

    async fn get_snapshot_builder(&mut self) -> Syncer {
        Syncer { disk: self.disk.clone(), view: self.view.clone() }
    }

    async fn install_snapshot(&mut self, _: &SnapshotMeta, rows: SnapshotRows) -> io::Result<()> {
        blocking(|| {
            match rows {
                SnapshotRows::Incoming(staging) => staging.install()?,
                SnapshotRows::Outgoing(view) => copy(view, self.disk.stage()?)?,
            }
            self.reload()
        })
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        self.applied.last.map(|_| snapshot_of(self.view.clone())).transpose()
    }
}

/// Makes the rows of `view` another disk's state.
pub(crate) fn copy(view: View, mut staging: Box<dyn Staging>) -> io::Result<()> {
    let mut chunks = Chunks::new(view);
    loop {
        match chunks.read()? {
            rows if rows.is_empty() => return staging.install(),
            rows => staging.add(rows)?,
        }
    }
}

pub(crate) struct Syncer {
    disk: Arc<dyn Disk>,
    view: View,
}

impl RaftSnapshotBuilder<Types> for Syncer {
    type SnapshotData = SnapshotRows;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        blocking(|| self.disk.sync_state())?;
        snapshot_of(self.view.clone())
    }
}
