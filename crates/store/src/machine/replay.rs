//! Applies a log of feature level 1 or 2, which holds commands, with today's code for each.
//!
//! The budgets here decided what such an entry did, so they never change.

use std::io;

use shardwright_host::blocking;
use shardwright_redis::{
    commands::{call, keyspace::empties_all_databases, table},
    resp::Reply,
};
use shardwright_replica::{Stamp, Txn};

use super::{
    obey::Answer,
    once,
    requests::{BATCH_REPLY_BYTES, Moment, are_unchanged, run},
    state::State,
};
use crate::pb::{self, command::Kind};

/// Once the replies of one entry are this large, its other requests are not run.
const ENTRY_REPLY_BYTES: usize = 16 << 20;

/// How far the entry that is being applied has got.
#[derive(Default)]
pub(super) struct Replay {
    index: u64,
    requests: u64,
    reply_bytes: usize,
}

impl Replay {
    pub fn apply(
        &mut self,
        state: &mut State,
        txn: &mut Txn,
        stamp: Stamp,
        command: Kind,
    ) -> io::Result<Answer> {
        let now = stamp.unix_millis;
        let Kind::Requests(pb::Requests { requests }) = command else { return state.obey(txn, now, command) };
        if self.index != stamp.index {
            *self = Self { index: stamp.index, ..Default::default() };
        }
        let (mut replies, mut bytes) = (Vec::with_capacity(requests.len()), 0);
        for request in &requests {
            if bytes >= BATCH_REPLY_BYTES || self.reply_bytes >= ENTRY_REPLY_BYTES {
                break;
            }
            self.requests += 1;
            let seed = (stamp.index << 24).wrapping_add(self.requests);
            let moment = Moment { is_replay: true, ..Moment::at(now, seed) };
            let mut work = || run_one(state, txn, moment, stamp.term, request);
            let Some(reply) = if may_take_long(request) { blocking(work) } else { work() }? else { break };
            bytes += reply.size();
            replies.push(reply);
        }
        self.reply_bytes += bytes;
        Ok(Answer::Replies(replies))
    }
}

fn may_take_long(request: &pb::Request) -> bool {
    let of_transaction = request.transaction.iter().flat_map(|it| &it.calls);
    let calls = of_transaction.chain(request.effects.iter().flat_map(|it| &it.writes)).map(|it| &it.args);
    calls.chain([&request.args]).filter_map(|args| table::find(args.first()?)).any(table::Spec::scans)
}

/// Gives `None` if the request was not run. `term` is that of the entry.
fn run_one(
    state: &mut State,
    txn: &mut Txn,
    moment: Moment,
    term: u64,
    request: &pb::Request,
) -> io::Result<Option<Reply>> {
    let Some((areas, epoch)) = state.served_copy(request.slot) else { return Ok(None) };
    let Some(effects) = &request.effects else {
        if state.is_standalone() && empties_all_databases(txn, areas.keys, request.slot as u8, &request.args)?
        {
            return once::at_most_once(txn, areas, moment.now, request, |txn| {
                state.flush_all(txn, moment.now)
            })
            .map(Some);
        }
        return Ok(run(state, txn, moment, request)?.map(|executed| executed.result));
    };
    let retry = request.once.as_ref().zip(effects.retry.as_ref());
    if let Some((once, _)) = retry
        && once::recall(txn, areas, moment.now, once, &[])?.is_some()
    {
        return Ok(None);
    }
    let mut space = state.keyspace(txn, areas, request.slot, moment);
    if effects.area != areas.keys || effects.unix_millis > space.now || ![0, term].contains(&effects.term) {
        return Ok(None);
    }
    // This is at the log's time, so a key that has expired since counts as changed: a reader may have seen it gone.
    for check in &effects.checks {
        if space.stored_entry(check.key.clone())?.record().map_or(0, |record| record.version) != check.version
        {
            return Ok(None);
        }
    }
    let watches = request.transaction.as_ref().map_or(&[][..], |transaction| &transaction.watches);
    if !are_unchanged(&mut space, (epoch, areas.keys), watches)? {
        return Ok(None);
    }

    space.now = effects.unix_millis;
    for (place, write) in (0..).zip(&effects.writes) {
        (space.seed, space.reply_bytes) = (effects.seed.wrapping_add(place), 0);
        call(&mut space, &write.args)?;
    }
    space.finish();
    retry.map(|(once, record)| once::remember(txn, areas, moment.now, once, record)).transpose()?;
    Ok(Some(Reply::OK))
}
