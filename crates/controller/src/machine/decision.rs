//! The leader runs a map's operations on a copy of the state, and logs the rows that they changed. A replica checks that
//! decision, and records it.
//!
//! # Why that is safe
//!
//! A decision names the generation and revision of the map that it was made against, and every change to a map raises
//! its revision. So one that is applied was made on the very state that it is applied to, and its replies are those
//! that the operations would get at that place in the log. Any other is void, and the leader decides again. It also names
//! its term, because a lease that one leader has waited out may have been renewed by the next.
//!
//! Maps are decided side by side. They share only the counter, which must rise within each map, and the generations and
//! retry records, which a replica checks too.

use std::{collections::BTreeMap, io, sync::Arc};

use parking_lot::Mutex;
use shardwright_host::blocking;
use shardwright_placement::Name;
use shardwright_proto::{
    Code, Error,
    stored::{
        self,
        decision::{Answer, Row},
        operation::Kind,
    },
};
use shardwright_replica::{DiskFull, Stamp, Txn, decode};
use xxhash_rust::xxh3::xxh3_64;

use super::command::{Command, Request, encode, is_final};
use crate::{
    policy::{Executor, Trial, to_reply},
    state::{Map, State, keys, retries},
};

/// A decision takes no further operation once its rows are this large.
const FULL_BYTES: usize = 1 << 20;

/// By the id of each decision that this node has in flight, the map that it gives. It saves building that again.
pub(crate) type Expected = Mutex<BTreeMap<u64, Arc<Map>>>;

pub(crate) struct Decided {
    /// `None` if it changes nothing. Its replies then hold if the map is still at `base` after a read barrier.
    pub command: Option<Command>,
    pub base: (u64, u64),
    pub map: Option<Arc<Map>>,
    /// For the first few requests, or all of them.
    pub replies: Vec<stored::Reply>,
}

pub(crate) enum Verdict {
    Recorded,
    /// Its map, its term or a retry record has changed since it was made.
    Void,
    Unsafe(String),
}

pub(crate) fn position(map: Option<&Arc<Map>>) -> (u64, u64) {
    map.map_or((0, 0), |map| (map.info.generation, map.info.revision))
}

/// While a disk is `full`, the reply to an operation that would add to a map's history.
pub(crate) fn refusal_for_room(full: Option<DiskFull>, operation: &Kind) -> Option<stored::Reply> {
    let full = full.filter(|_| matches!(operation, Kind::Batch(_) | Kind::CreateMap(_)))?;
    let error = Error::new(Code::Conflict, format!("{full}; nothing was changed"));
    Some(retries::refusal(error.with_help("`shardwright compact` deletes old history")))
}

pub(crate) fn decide(
    trial: &Trial<'_>,
    name: &Name,
    requests: &[Request],
    id: u64,
    full: Option<DiskFull>,
) -> io::Result<Decided> {
    let Trial { snapshot, level, term, heard } = *trial;
    let mut state = snapshot.state.clone();
    let [mut txn, mut records] = [(); 2].map(|()| Txn::at_level(snapshot.rows.clone(), level));
    let stamp = Stamp { unix_millis: heard.unix_millis, term, ..Stamp::default() };
    retries::expire(&mut records, &mut state.meta, heard.unix_millis)?;
    let (mut replies, mut answers) = (Vec::new(), Vec::new());
    for Request { operation, id, actor, nonce, load_moves } in requests {
        if txn.changed_bytes() > FULL_BYTES {
            break;
        }
        let fingerprint = id.as_ref().map_or(0, |_| xxh3_64(&encode(operation.clone())));
        // A retry gets its first reply even from a full disk, whose refusal would say that nothing was changed.
        let earlier =
            id.as_ref().map_or(Ok(None), |id| retries::look_up(&records, &state.meta, id, fingerprint))?;
        if let Some(reply) = earlier.or_else(|| refusal_for_room(full, operation)) {
            replies.push(reply);
            continue;
        }
        let (load_moves, executor) =
            (load_moves.clone().map(Arc::new), Executor::new(&mut state, &mut txn, stamp));
        let reply = to_reply(
            Executor { actor, nonce: *nonce, load_moves, heard: Some(heard), ..executor }
                .execute(operation.clone()),
        )?;
        if id.is_some() && is_final(matches!(operation, Kind::Attach(_)), &reply) {
            let answer = Answer { request: id.clone(), fingerprint, reply: Some(reply.clone()) };
            if replies.len() + 1 < requests.len() {
                retries::record(&mut records, &mut state.meta, answer.clone(), heard.unix_millis)?;
            }
            answers.push(answer);
        }
        replies.push(reply);
    }

    let (before, changes) = (snapshot.state.meta, txn.into_changes());
    let (generation, revision) = position(snapshot.state.maps.get(name));
    let decision = stored::Decision {
        map: name.to_string(),
        term,
        generation,
        revision,
        last_generation: (state.meta.generation != before.generation).then_some(before.generation),
        dropped: changes.dropped.iter().map(|it| stored::Garbage { start: it.start, end: it.end }).collect(),
        rows: changes.rows.into_iter().map(|(key, value)| Row { key, value }).collect(),
        counter: state.meta.counter,
        answers,
        id,
    };
    let command =
        (!decision.rows.is_empty() || !decision.answers.is_empty()).then(|| Command::decision(&decision));
    Ok(Decided { command, base: (generation, revision), map: state.maps.get(name).cloned(), replies })
}

pub(super) fn apply(
    state: &mut State,
    txn: &mut Txn,
    stamp: Stamp,
    decision: stored::Decision,
    expected: &Expected,
) -> io::Result<Verdict> {
    let name = Name::new(&decision.map).map_err(io::Error::other)?;
    let old = state.maps.get(&name).cloned();
    let mut is_current = decision.term == stamp.term
        && (decision.generation, decision.revision) == position(old.as_ref())
        && decision.last_generation.is_none_or(|it| it == state.meta.generation);
    for Answer { request, fingerprint, .. } in &decision.answers {
        is_current &=
            retries::look_up(txn, &state.meta, &request.clone().unwrap_or_default(), *fingerprint)?.is_none();
    }
    if !is_current {
        return Ok(Verdict::Void);
    }

    let key = keys::map(&name);
    let written = decision.rows.iter().find(|row| row.key == key).map(|row| row.value.clone());
    let record: Option<stored::Map> = written.clone().flatten().map(decode).transpose()?;
    let mut new = expected.lock().remove(&decision.id);
    if let Some((old, record)) =
        old.as_ref().zip(record.clone()).filter(|(old, record)| old.number == record.number)
    {
        let map = match new.take() {
            Some(map) => map,
            None => Arc::new(old.absorb(record, &decision.rows)?),
        };
        if let Some((shard, reason)) =
            map.ledger.violation(&old.ledger, map.growth_since(old), stamp.unix_millis)
        {
            return Ok(Verdict::Unsafe(format!(
                "shard {} of map {name} cannot change hands: {reason}",
                old.label(shard)
            )));
        }
        new = Some(map);
    }

    txn.write_all(decision.rows.into_iter().map(|Row { key, value }| (key, value)).collect());
    decision.dropped.into_iter().for_each(|range| txn.drop_range(range.start, range.end));
    if let Some(record) = record {
        let map = match new {
            Some(map) => map,
            None => Arc::new(blocking(|| Map::load(txn, record))?),
        };
        state.maps.insert(name.clone(), map);
    } else if written.is_some() {
        state.maps.remove(&name);
    }
    state.meta.counter = state.meta.counter.max(decision.counter);
    if decision.last_generation.is_some() {
        state.meta.generation = position(state.maps.get(&name)).0.max(state.meta.generation + 1);
    }
    for answer in decision.answers {
        retries::record(txn, &mut state.meta, answer, stamp.unix_millis)?;
        retries::expire(txn, &mut state.meta, stamp.unix_millis)?;
    }
    Ok(Verdict::Recorded)
}
