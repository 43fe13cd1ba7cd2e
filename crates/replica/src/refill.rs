//! Replaces a node's state with a copy of another member's, because it is damaged or differs from theirs.
//!
//! The node leaves a note on its disk and stops. When it starts again, it fetches the copy before Raft runs. That is safe
//! because the state holds no promise: the node's votes and the entries that it has acknowledged are in its log, which
//! stays. The copy is of a committed index, and is never older than the log reaches. The old state stays on the disk until
//! the copy is whole.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use prost::Message;
use shardwright_host::blocking;
use shardwright_rows::{View, decode, successor};
use tokio::time::{Instant, sleep};

use crate::{
    caller::{CALL_TIMEOUT, Caller, unexpected},
    chunks::{Chunks, checked_rows},
    disk::Disk,
    error::Fault,
    level::{Level, Levels},
    pb::{self, reply::Answer, request::Call},
    raft::{
        codec::peers,
        log::{Log, LogHold},
        state::read_applied,
        types::Peer,
    },
};

/// How long a node looks for a member that can give it a copy. They may all be starting.
const SEARCH_TIME: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A copy that nobody has read for this long is let go.
const LOAN_TIME: Duration = Duration::from_secs(30);

pub(crate) fn read_note(disk: &dyn Disk) -> io::Result<pb::Refill> {
    decode(disk.refill_note()?.unwrap_or_default())
}

pub(crate) fn write_note(disk: &dyn Disk, note: &pb::Refill) -> io::Result<()> {
    blocking(|| disk.set_refill_note(note.encode_to_vec().into()))
}

/// Turns damage to the state into a request for a refill, if the node knows of others. Gives the fault to stop with.
pub(crate) fn ask_if_damaged(disk: &dyn Disk, note: &pb::Refill, fault: Fault) -> Fault {
    match fault {
        Fault::DamagedState(reason) if !note.sources.is_empty() => {
            let asked = write_note(disk, &pb::Refill { reason: reason.clone(), ..note.clone() });
            if asked.is_ok() { Fault::NeedsRefill(reason) } else { Fault::DamagedState(reason) }
        }
        fault => fault,
    }
}

/// What a starting node has, before it has a state.
pub(crate) struct Refill<'a> {
    pub disk: &'a dyn Disk,
    pub log: &'a Log,
    pub levels: &'a Levels,
    pub caller: &'a Caller,
}

impl Refill<'_> {
    pub async fn run(&self, note: pb::Refill) -> Result<(), Fault> {
        tracing::warn!("{}; copying the state from another node", note.reason);
        let deadline = Instant::now() + SEARCH_TIME;
        let mut obstacle = "its cluster has no other node".to_owned();
        // Each refill starts with another source, because the last may have been too far behind to have an ingest.
        for (tries, source) in (1..).zip(note.sources.iter().cycle().skip(note.count as usize)) {
            let (id, peer) = peers(vec![source.clone()]).pop_first().unwrap_or_default();
            match self.copy_from(id, &peer).await? {
                Ok(()) => {
                    tracing::info!(source = id, "the state is whole again");
                    let unix_millis = self.caller.host.unix_millis();
                    let done =
                        pb::Refill { reason: String::new(), count: note.count + 1, unix_millis, ..note };
                    return Ok(write_note(self.disk, &done)?);
                }
                Err(error) => obstacle = format!("node {id} gave no copy: {error}"),
            }
            if tries >= note.sources.len() && Instant::now() >= deadline {
                break;
            }
            sleep(RETRY_PAUSE).await;
        }
        Err(Fault::DamagedState(format!("{}, and {obstacle}", note.reason)))
    }

    /// The outer error is this node's, and the inner one the source's.
    async fn copy_from(&self, id: u64, peer: &Peer) -> Result<io::Result<()>, Fault> {
        let mut fetch = pb::Fetch {
            transfer: self.caller.host.random(),
            min_index: self.log.marks().purged.map_or(0, |purged| purged.index),
            ..Default::default()
        };
        let mut staging = self.disk.stage()?;
        let applied = loop {
            let (call, is_first) = (Call::Fetch(fetch.clone()), fetch.from.is_empty());
            let chunk = match self.caller.call_for_chunk(id, peer, call, CALL_TIMEOUT * 3, is_first).await {
                Ok(Answer::Chunk(chunk)) => chunk,
                other => return Ok(other.and(Err(unexpected()))),
            };
            let Some(last) = chunk.rows.last() else { break chunk.end.unwrap_or_default() };
            fetch.from = successor(&last.key).into();
            blocking(|| staging.add(checked_rows(chunk.rows)?))?;
        };
        // Raft must not find a state of a later term than any that it has heard of.
        self.log.raise_term(applied.last.unwrap_or_default().term, id).await?;
        blocking(|| self.levels.raise_format(Level::new(applied.level)).and_then(|()| staging.install()))?;
        Ok(Ok(()))
    }
}

/// The views that other nodes are copying, by transfer.
#[derive(Default)]
pub(crate) struct Loans(Mutex<BTreeMap<u64, Loan>>);

struct Loan {
    view: View,
    last_read: Instant,
    /// The borrower needs the entries that follow its copy.
    _hold: LogHold,
}

impl Loans {
    pub fn read(&self, disk: &Arc<dyn Disk>, log: &Log, fetch: pb::Fetch) -> io::Result<pb::SnapshotChunk> {
        let new = || Loan { view: disk.view(), last_read: Instant::now(), _hold: log.hold() };
        let loan = self.0.lock().remove(&fetch.transfer).or_else(|| fetch.from.is_empty().then(new));
        let loan = loan.ok_or_else(|| io::Error::other("it has let go of the copy"))?;
        let applied = read_applied(&loan.view)?;
        if applied.last.is_none_or(|last| last.index < fetch.min_index) {
            return Err(io::Error::other("it is behind this node"));
        }
        let rows = Chunks::starting_at(loan.view.clone(), &fetch.from).read()?;
        if !rows.is_empty() {
            self.0.lock().insert(fetch.transfer, Loan { last_read: Instant::now(), ..loan });
        }
        let rows = rows.into_iter().map(pb::Row::from).collect();
        Ok(pb::SnapshotChunk { rows, end: Some(applied), ..Default::default() })
    }

    pub fn end_forgotten(&self) {
        self.0.lock().retain(|_, loan| loan.last_read.elapsed() < LOAN_TIME);
    }
}
