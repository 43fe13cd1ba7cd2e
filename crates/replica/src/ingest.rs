//! Adds many sorted rows to every replica's tables, without the log or the buffers. So each replica writes them once.
//!
//! The leader sends the rows to all members. Each writes a table, and keeps the ingest's id as a receipt. Then one small entry
//! names that id. A replica that comes to this entry without the receipt lacks the rows, and [refills](crate::refill) its state.
//!
//! An ingest that fails may have reached some members and not others. So it suits only a range that the machine calls
//! [unsettled](crate::Machine::unsettled), and whose rows it will in the end make equal, or drop.

use std::{io, sync::atomic::Ordering::Relaxed, time::Duration};

use futures::future::try_join_all;
use itertools::Itertools;
use prost::Message;
use shardwright_host::off_thread;
use shardwright_rows::Row;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    caller::CALL_TIMEOUT,
    chunks::checked_rows,
    core::Core,
    disk::Ingest,
    level::Level,
    pb::{self, request::Call},
    proposer,
    raft::types::Payload,
};

/// The longest that an ingest waits for the leader's merges to catch up. Under load they may never be done.
const MERGE_WAIT: Duration = Duration::from_secs(1);

/// An archive is a copy of the log, so it needs every row to be in there.
pub(crate) fn is_possible(core: &Core) -> bool {
    let metrics = core.raft_metrics();
    core.levels.applied() >= Level::THREE
        && !core.is_archived.load(Relaxed)
        && core.membership().nodes().all(|(&id, _)| core.reaches(&metrics, id))
}

/// On the leader.
pub(crate) async fn send(core: &Core, rows: Vec<Row>, guards: Vec<Row>, is_gentle: bool) -> io::Result<()> {
    let deadline = Instant::now() + MERGE_WAIT;
    while core.usage.lock().is_behind_ingests && Instant::now() < deadline {
        sleep(core.settings.heartbeat).await;
    }
    let on_wire = |rows: Vec<Row>| rows.into_iter().map(pb::Row::from).collect();
    let (id, index) = (core.host.random().max(1), core.log.committed().map_or(0, |last| last.index));
    let ingest = pb::Ingest { id, index, guards: on_wire(guards), rows: on_wire(rows), is_gentle };
    let members = core.membership();
    let deliveries = members.nodes().map(async |(&member, peer)| match member == core.identity.node {
        true => receive(core, ingest.clone()).await,
        false => core.caller.call(member, peer, Call::Ingest(ingest.clone()), CALL_TIMEOUT).await.map(drop),
    });
    try_join_all(deliveries).await?;
    // A member that is added after the entry is sent a snapshot, or else refills.
    let lock = timeout(CALL_TIMEOUT, core.changing_members.lock()).await;
    let lock = lock.ok().filter(|_| core.membership() == members);
    let _lock = lock.ok_or_else(|| io::Error::other("the members are changing"))?;
    let entry = pb::Batch { ingest: id, ..Default::default() }.encode_to_vec();
    proposer::commit(core, Payload::Batch(entry.into())).await.map(drop).map_err(io::Error::other)
}

/// On each member.
pub(crate) async fn receive(core: &Core, ingest: pb::Ingest) -> io::Result<()> {
    let (rows, guards) = (checked_rows(ingest.rows)?, checked_rows(ingest.guards)?);
    if !rows.iter().tuple_windows().all(|(before, after)| before.0 < after.0) {
        return Err(io::Error::other("the rows are not in order"));
    }
    timeout(CALL_TIMEOUT, core.raft.wait(None).applied_index_at_least(Some(ingest.index), "an ingest"))
        .await?
        .map_err(io::Error::other)?;
    // Otherwise a crash could leave rows in a range that neither this node's state nor its log has heard of.
    core.log.sync().await?;
    let ingest = Ingest { id: ingest.id, rows, guards, is_gentle: ingest.is_gentle };
    let (disk, bytes) = (core.disk.clone(), ingest.bytes());
    let written = off_thread(move || disk.ingest(ingest)).await;
    let written = written.unwrap_or_else(|| Err(io::Error::other("an ingest panicked")));
    if !written.inspect_err(|error| core.fail_storage(error))? {
        return Err(io::Error::other("its state has moved on, or its disk has too little room"));
    }
    core.metrics.ingested_bytes.inc_by(bytes);
    Ok(())
}
