//! A command or a transaction on its way to being run, and what comes back.

use std::time::Duration;

use bytes::Bytes;
use shardwright_placement::keys::slot_of_key;

pub(crate) use crate::pb::forwarded::Access;
use crate::{
    limits::MAX_KEY_BYTES,
    pb::{self, forwarded_outcomes, publications::Publication},
    resp::Reply,
};

/// One command or one transaction, on keys of one slot or of one database.
#[derive(Clone)]
pub(crate) struct Job {
    pub request: pb::Request,
    pub access: Access,
    /// It is a script in a cluster, and names no key. Its slot is that of the first key that it uses.
    pub is_keyless: bool,
    /// An earlier attempt at it may have taken effect.
    pub is_in_doubt: bool,
}

/// The result of one job.
pub(crate) struct Outcome {
    pub reply: Reply,
    /// The version of each key of a WATCH.
    pub watches: Vec<pb::Watch>,
    /// What a script published. The client's own node sends it out, in order with the client's other messages.
    pub publications: Vec<Publication>,
    /// The time spent running it, without its waits for the log or for other commands.
    pub took: Duration,
}

/// One try at running a batch of jobs.
pub(crate) enum Attempt {
    /// For the first so many jobs. The others were certainly not run.
    Ran(Vec<Outcome>),
    /// They may or may not have taken effect.
    Unknown,
}

impl Attempt {
    pub const NOT_RUN: Self = Self::Ran(Vec::new());
}

impl Job {
    pub fn new(slot: u16, args: Vec<Bytes>, access: Access) -> Self {
        Self::of(pb::Request { slot: slot.into(), args, ..Default::default() }, access)
    }

    pub fn of(request: pb::Request, access: Access) -> Self {
        Self { request, access, is_keyless: false, is_in_doubt: false }
    }

    pub fn slot(&self) -> u16 {
        self.request.slot as u16
    }

    pub fn may_write(&self) -> bool {
        matches!(self.access, Access::Write | Access::Script)
    }

    /// Its one command, or those of its transaction.
    pub fn calls(&self) -> impl Iterator<Item = &[Bytes]> {
        let queued = self.request.transaction.iter().flat_map(|transaction| &transaction.calls);
        queued
            .map(|call| &call.args[..])
            .chain(self.request.transaction.is_none().then_some(&self.request.args[..]))
    }
}

/// How many of `jobs` can run together, from the first on: scripts, or reads, or writes with the reads between them.
/// The last of them tells which it is.
pub(crate) fn batch_len(jobs: &[Job]) -> usize {
    let leading = |is_in: fn(&Job) -> bool| jobs.iter().take_while(|job| is_in(job)).count();
    let loggable = leading(|job| matches!(job.access, Access::Read | Access::Write));
    match jobs[..loggable].iter().rposition(Job::may_write) {
        Some(last_write) => last_write + 1,
        None => leading(|job| !job.may_write()).max(leading(|job| job.access == Access::Script)),
    }
}

/// The one slot that all of `keys` are in, if there are any. In a standalone store that is the `database`.
pub(crate) fn common_slot<'a>(
    database: Option<u8>,
    keys: impl Iterator<Item = &'a Bytes>,
) -> Result<Option<u16>, Reply> {
    let mut common = database.map(u16::from);
    for key in keys {
        if key.len() > MAX_KEY_BYTES {
            return Err(Reply::error("ERR a key is larger than the limit of 16 KiB"));
        }
        let slot = database.map_or_else(|| slot_of_key(key), u16::from);
        if *common.get_or_insert(slot) != slot {
            return Err(Reply::error("CROSSSLOT Keys in request don't hash to the same slot"));
        }
    }
    Ok(common)
}

impl From<Reply> for Outcome {
    fn from(reply: Reply) -> Self {
        Self { reply, watches: Vec::new(), publications: Vec::new(), took: Duration::ZERO }
    }
}

impl From<Attempt> for forwarded_outcomes::Attempt {
    fn from(attempt: Attempt) -> Self {
        let Attempt::Ran(outcomes) = attempt else { return Self { unknown: true, outcomes: Vec::new() } };
        let flat = |Outcome { reply, watches, publications, took }| forwarded_outcomes::Outcome {
            micros: took.as_micros() as u64,
            reply: Some((&reply).into()),
            watches,
            publications,
        };
        Self { unknown: false, outcomes: outcomes.into_iter().map(flat).collect() }
    }
}

impl From<forwarded_outcomes::Attempt> for Attempt {
    fn from(attempt: forwarded_outcomes::Attempt) -> Self {
        let outcome = |forwarded_outcomes::Outcome { reply, watches, publications, micros }| Outcome {
            took: Duration::from_micros(micros),
            reply: reply.unwrap_or_default().into(),
            watches,
            publications,
        };
        if attempt.unknown {
            Self::Unknown
        } else {
            Self::Ran(attempt.outcomes.into_iter().map(outcome).collect())
        }
    }
}
