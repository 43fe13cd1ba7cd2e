//! Applies what a script did when the leader ran it, if nothing that it read has changed since.

use std::io;

use shardwright_host::Bug;
use shardwright_replica::Txn;

use super::{
    once,
    requests::{Moment, answer, are_unchanged, call},
    state::State,
};
use crate::pb;

/// Tells whether it did. `term` is that of the entry.
pub(super) fn apply(
    state: &State,
    txn: &mut Txn,
    moment: Moment,
    term: u64,
    request: &pb::Request,
) -> io::Result<bool> {
    let (Some((areas, epoch)), Some(effects)) = (state.served_copy(request.slot), &request.effects) else {
        return Ok(false);
    };
    let retry = request.once.as_ref().zip(effects.retry.as_ref());
    if let Some((once, _)) = retry
        && once::recall(txn, areas, moment.now, once, &[])?.is_some()
    {
        return Ok(false);
    }
    let mut space = state.keyspace(txn, areas, request.slot, moment);
    if effects.area != areas.keys || effects.unix_millis > space.now || ![0, term].contains(&effects.term) {
        return Ok(false);
    }
    // This is at the log's time, so a key that has expired since counts as changed: a reader may have seen it gone.
    for check in effects.checks.iter().filter(|_| !Bug::IgnoreScriptConflict.is_planted()) {
        if space.stored_entry(check.key.clone())?.record().map_or(0, |record| record.version) != check.version
        {
            return Ok(false);
        }
    }
    let watches = request.transaction.as_ref().map_or(&[][..], |transaction| &transaction.watches);
    if !are_unchanged(&mut space, (epoch, areas.keys), watches)? {
        return Ok(false);
    }

    space.now = effects.unix_millis;
    for (place, write) in (0..).zip(&effects.writes) {
        (space.seed, space.reply_bytes) = (effects.seed.wrapping_add(place), 0);
        answer(call(&mut space, &write.args))?;
    }
    space.finish();
    retry.map(|(once, record)| once::remember(txn, areas, moment.now, once, record)).transpose()?;
    Ok(true)
}
