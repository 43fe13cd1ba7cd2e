//! The scripts that EVALSHA can call. They belong to the group, and not to a shard.

use prost::Message;
use shardwright_redis::{
    commands::table::{Eval, Naming},
    data::layout,
};
use shardwright_replica::Txn;

use super::state::State;
use crate::pb::{Script, ScriptChange};

pub(crate) const NO_SCRIPT: &str = "NOSCRIPT No matching script.";
pub(crate) const NOT_HELD: &str = "the store is moving to another group, and nothing was changed; try again";
/// Of the scripts that came only with EVAL, the oldest are forgotten beyond these.
const KEPT_EVALS: Quota = Quota { scripts: 500, bytes: 16 << 20 };
/// SCRIPT LOAD is refused beyond these.
const MAX_LOADED: Quota = Quota { scripts: 10_000, bytes: 64 << 20 };
const TOO_MANY: &str = "the limit is 10,000 loaded scripts, of 64 MiB in all; remove them with SCRIPT FLUSH";

struct Quota {
    scripts: usize,
    bytes: usize,
}

impl Quota {
    fn covers<'a>(&self, scripts: impl Iterator<Item = &'a Script>) -> bool {
        let (count, bytes) =
            scripts.fold((0, 0), |(count, bytes), script| (count + 1, bytes + script.source.len()));
        count <= self.scripts && bytes <= self.bytes
    }
}

pub(crate) fn digest_of(source: &[u8]) -> String {
    sha1_smol::Sha1::from(source).hexdigest()
}

/// The digest of the script that the first argument of `eval` is, or names.
pub(crate) fn digest_for(eval: Eval, script: &[u8]) -> String {
    if eval.by == Naming::Digest { normal_digest(script) } else { digest_of(script) }
}

/// A digest as a client gave it, in the form that scripts are kept under.
pub(crate) fn normal_digest(given: &[u8]) -> String {
    String::from_utf8_lossy(&given[..given.len().min(41)]).to_ascii_lowercase()
}

fn row(digest: &str) -> Vec<u8> {
    [layout::SCRIPTS, digest.as_bytes()].concat()
}

impl State {
    pub(super) fn change_scripts(&mut self, txn: &mut Txn, change: ScriptChange) -> Result<(), &'static str> {
        // The target copies these once the store is frozen, so a later change here would be lost.
        let must_last =
            change.libraries.is_some() || change.events.is_some() || change.is_importing.is_some();
        if must_last && !change.is_from_holder && self.is_standalone() && self.served_copy(0).is_none() {
            return Err(NOT_HELD);
        }
        change.libraries.iter().try_for_each(|libraries| self.change_libraries(txn, libraries))?;
        self.meta.events = change.events.unwrap_or(self.meta.events);
        self.meta.is_importing = change.is_importing.unwrap_or(self.meta.is_importing);
        if change.flush {
            std::mem::take(&mut self.scripts).keys().for_each(|digest| txn.delete(row(digest)));
        }
        for Script { source, sequence } in change.scripts {
            let (digest, is_loaded) = (digest_of(&source), sequence == 0);
            if self.scripts.get(&digest).is_some_and(|known| known.sequence == 0 || !is_loaded) {
                continue;
            }
            let sequence = if is_loaded {
                0
            } else {
                self.scripts.values().map(|script| script.sequence).max().unwrap_or(0) + 1
            };
            // A slice would keep its whole log entry in memory.
            let script = Script { source: source.to_vec().into(), sequence };
            if is_loaded
                && !MAX_LOADED.covers(self.scripts.values().filter(|it| it.sequence == 0).chain([&script]))
            {
                return Err(TOO_MANY);
            }
            txn.put(row(&digest), script.encode_to_vec());
            self.scripts.insert(digest, script);
            while !KEPT_EVALS.covers(self.scripts.values().filter(|it| it.sequence > 0)) {
                let oldest =
                    self.scripts.iter().filter(|(_, it)| it.sequence > 0).min_by_key(|(_, it)| it.sequence);
                let digest = oldest.map(|(digest, _)| digest.clone()).unwrap_or_default();
                txn.delete(row(&digest));
                self.scripts.remove(&digest);
            }
        }
        Ok(())
    }
}
