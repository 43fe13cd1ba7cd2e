//! The request for a permit to restart.

use std::collections::BTreeSet;

use shardwright_placement::{Name, some_of};
use shardwright_proto::{Code, Error, MAX_FAILING, model::Mode, v1};

use super::edit::Executor;
use crate::failure::Result;

const DEFAULT_PERMIT_MS: u64 = 600_000;
const LONGEST_PERMIT_MS: u64 = 86_400_000;

impl Executor<'_> {
    pub fn permit(&mut self, request: v1::PermitRequest) -> Result<v1::Permit> {
        let mut edit = self.edit(&request.map)?;
        let (map, group) = (&mut edit.map, Name::new(&request.group)?);
        if map.mode != Mode::Leased {
            let problem =
                format!("is a {} map, and only a leased map knows which copies are ready", map.mode);
            return Err(map.error(Code::Conflict, problem).into());
        }
        if request.timeout_ms > LONGEST_PERMIT_MS {
            return Err(Error::invalid("a permit may last up to a day").into());
        }
        if map.ledger.group(&group).is_none() {
            return Err(self.unknown_group(map, &group).into());
        }
        let holders: Vec<_> =
            map.ledger.permit_holders().filter(|&it| *it != group).map(Name::to_string).collect();
        let can_serve = |other: &Name| self.heard.is_none_or(|heard| heard.can_serve(map, other));
        let mut shards: Vec<_> =
            map.ledger.endangered_by(&group, can_serve).filter(|_| !request.cancel).collect();
        let granted = shards.is_empty() && !request.cancel;
        let verdict = if request.cancel {
            format!("{group} has no permit now.")
        } else if granted {
            format!("{group} may restart.")
        } else {
            let endangered = some_of(shards.iter().map(|&shard| map.label(shard)));
            let ready =
                shards.iter().filter_map(|&shard| map.ledger.entry(shard)).flat_map(|entry| entry.ready());
            let unheard: BTreeSet<_> = ready.filter(|&it| *it != group && !can_serve(it)).collect();
            let cause = match holders.is_empty() {
                _ if !unheard.is_empty() => format!("; there is no word from {}", some_of(unheard.iter())),
                _ if map.info.standbys == 0 => "; the map has no standbys".to_owned(),
                true => String::new(),
                false => format!(" outside the groups with permits ({})", some_of(holders.iter())),
            };
            let noun = if shards.len() == 1 { "shard" } else { "shards" };
            format!("{group} may not restart now: {noun} {endangered} would have no ready copy{cause}.")
        };
        if shards.is_empty() {
            let timeout_ms = if request.timeout_ms == 0 { DEFAULT_PERMIT_MS } else { request.timeout_ms };
            map.ledger.set_permit(&group, if granted { edit.clock.now + timeout_ms } else { 0 });
            self.save(edit);
        }
        shards.truncate(MAX_FAILING);
        Ok(v1::Permit { granted, shards, holders, verdict })
    }
}
