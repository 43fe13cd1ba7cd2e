//! Adds many sorted rows to every replica's tables, without the log or the buffers. So each replica writes them once.
//!
//! The leader sends the rows to all members. Each writes a table, and keeps the ingest's id as a receipt. Then one small entry
//! names that id. A replica that comes to this entry without the receipt lacks the rows, and [refills](crate::refill) its state.
//!
//! An ingest that fails may have reached some members and not others. So it suits only a range that the machine calls
//! [unsettled](crate::Machine::unsettled), and whose rows it will in the end make equal, or drop.

use std::{io, iter, sync::atomic::Ordering::Relaxed, time::Duration};

use bytes::Bytes;
use futures::future::{try_join, try_join_all};
use itertools::Itertools;
use prost::Message;
use shardwright_host::{Bulk, off_thread};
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
/// More than the tags and lengths around an encoded row take.
const ROW_FRAMING_BYTES: usize = 16;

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
    let (id, index) = (core.host.random().max(1), core.log.committed().map_or(0, |last| last.index));
    let guards = guards.into_iter().map(pb::Row::from).collect();
    let head = pb::Ingest { id, index, guards, rows: Vec::new(), is_gentle };
    let members = core.membership();
    let others: Vec<_> = members.nodes().filter(|(member, _)| **member != core.identity.node).collect();
    let (rows, tail) = match others.len() {
        0 => (rows.into_iter().map(pb::Row::from).collect(), Bytes::new()),
        _ => encode(rows).await,
    };
    let deliveries = iter::repeat_n(tail, others.len()).zip(others).map(|(tail, (&member, peer))| {
        core.caller.call_with_tail(member, peer, Call::Ingest(head.clone()), tail, CALL_TIMEOUT)
    });
    try_join(receive(core, pb::Ingest { rows, ..head.clone() }), try_join_all(deliveries)).await?;
    // A member that is added after the entry is sent a snapshot, or else refills.
    let lock = timeout(CALL_TIMEOUT, core.changing_members.lock()).await;
    let lock = lock.ok().filter(|_| core.membership() == members);
    let _lock = lock.ok_or_else(|| io::Error::other("the members are changing"))?;
    let entry = pb::Batch { ingest: id, ..Default::default() }.encode_to_vec();
    proposer::commit(core, Payload::Batch(entry.into())).await.map(drop).map_err(io::Error::other)
}

/// Gives the rows back, with their encoding as the tail of a call. There are megabytes, so it takes a few at a time.
async fn encode(rows: Vec<Row>) -> (Vec<pb::Row>, Bytes) {
    let bytes = rows.iter().map(|(key, value)| key.len() + value.len() + ROW_FRAMING_BYTES).sum::<usize>();
    let (mut done, mut tail) = (Vec::with_capacity(rows.len()), Vec::with_capacity(bytes));
    let rows_in_a_turn = rows.len().div_ceil(bytes / Bulk::TURN_BYTES + 1);
    let (mut rows, mut bulk) = (rows.into_iter().map(pb::Row::from), Bulk::default());
    while rows.len() > 0 {
        let part = Call::Ingest(pb::Ingest {
            rows: rows.by_ref().take(rows_in_a_turn).collect(),
            ..Default::default()
        });
        part.encode(&mut tail);
        let Call::Ingest(part) = part else { unreachable!("it was made as one") };
        done.extend(part.rows);
        bulk.give_way_to_tasks().await;
    }
    (done, tail.into())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn rows_that_are_encoded_as_a_tail_are_decoded_with_their_call() {
        for count in [0, 1, 3000] {
            let row = |number: u32| (number.to_string().into(), vec![7; 1000].into());
            let head = pb::Ingest {
                id: 1,
                index: 2,
                guards: vec![row(0).into()],
                rows: Vec::new(),
                is_gentle: true,
            };
            let request =
                |ingest| pb::Request { node: 3, call: Some(Call::Ingest(ingest)), ..Default::default() };
            let (rows, tail) = encode((0..count).map(row).collect()).await;
            assert!(rows.iter().cloned().eq((0..count).map(|number| row(number).into())));
            let encoded = [&request(head.clone()).encode_to_vec()[..], &tail].concat();
            assert!(pb::Request::decode(&encoded[..]).unwrap() == request(pb::Ingest { rows, ..head }));
        }
    }
}
