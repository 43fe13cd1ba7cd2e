//! A command or a transaction on its way to being run, and what comes back.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use bytes::Bytes;
use shardwright_placement::keys::slot_of_key;
use shardwright_redis::{
    commands::table::{self, Action, Spec},
    data::Tally,
    limits::MAX_KEY_BYTES,
    resp::{self, Reply},
};
use shardwright_replica::{Level, LevelTooLow};
use tokio::sync::OwnedSemaphorePermit;

pub(crate) use crate::pb::forwarded::Access;
use crate::pb::{self, forwarded_outcomes, publications::Publication};

const MAX_CLIENT_ID_BYTES: usize = 256;

/// One command or one transaction, on keys of one slot or of one database.
#[derive(Clone)]
pub(crate) struct Job {
    pub request: pb::Request,
    pub access: Access,
    /// It is a script in a cluster, and names no key. Its slot is that of the first key that it uses.
    pub is_keyless: bool,
    /// An earlier attempt at it may have taken effect.
    pub is_in_doubt: bool,
    /// Of a blocked command: set once its client has left. If it has not run by then, it takes nothing.
    pub has_left: Option<Arc<AtomicBool>>,
}

/// The result of one job.
pub(crate) struct Outcome {
    pub reply: Reply,
    /// The version of each key of a WATCH.
    pub watches: Vec<pb::Watch>,
    /// What a script published, if that is left to the client's own node to send out.
    pub publications: Vec<Publication>,
    /// The executor has sent out what it published.
    pub has_published: bool,
    /// A large reply's part of the node's memory for them.
    pub room: Option<OwnedSemaphorePermit>,
    /// The time spent running it, without its waits for the log or for other commands.
    pub took: Duration,
    pub tally: Tally,
    /// If this node's executor ran it: the id of the entry that it depends on.
    pub entry: u64,
}

/// One try at running a batch of jobs.
pub(crate) enum Attempt {
    /// For the first so many jobs. The others were certainly not run.
    Ran(Vec<Outcome>),
    /// They may or may not have taken effect.
    Unknown,
    /// The same, but the group's leader can tell.
    InDoubt(Box<Doubt>),
}

/// Jobs that were run here, and whose log entries are not known to have been applied.
pub(crate) struct Doubt {
    pub chain: pb::Chain,
    pub outcomes: Vec<Outcome>,
}

impl Doubt {
    /// The outcomes that count if the chain ended at the entry `end`. The other jobs had no effect.
    pub fn outcomes_through(mut self, end: u64) -> Vec<Outcome> {
        self.outcomes.truncate(self.outcomes.partition_point(|it| it.entry <= end));
        self.outcomes
    }
}

impl Attempt {
    pub const NOT_RUN: Self = Self::Ran(Vec::new());
}

impl Job {
    pub fn new(slot: u16, args: Vec<Bytes>, access: Access) -> Self {
        Self::of(pb::Request { slot: slot.into(), args, ..Default::default() }, access)
    }

    pub fn of(request: pb::Request, access: Access) -> Self {
        Self { request, access, is_keyless: false, is_in_doubt: false, has_left: None }
    }

    pub fn slot(&self) -> u16 {
        self.request.slot as u16
    }

    pub fn may_write(&self) -> bool {
        matches!(self.access, Access::Write | Access::Script)
    }

    /// Whether it may change a key. Unlike [`Self::may_write`], this is not so for a read under ONCE, or for EVAL_RO.
    pub fn has_writes(&self) -> bool {
        self.calls().filter_map(|args| table::find(args.first()?)).any(Spec::may_write)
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

/// How a command that names keys is run on its own.
pub(crate) fn access_of(spec: &Spec, is_standalone: bool) -> Option<Access> {
    Some(match (spec.action, spec.handler(is_standalone)) {
        (Action::Eval(_), _) => Access::Script,
        (_, None) => return None,
        (_, Some((_, true))) => Access::Write,
        (action, _) if spec.scans() || matches!(action, Action::Group(_)) => Access::Scan,
        _ => Access::Read,
    })
}

/// Nodes of the release before do not know the newer commands.
pub(crate) fn check_level(spec: &Spec, current: Level) -> Result<(), Reply> {
    if spec.level <= current.max(Level::TWO) {
        return Ok(());
    }
    Err(Reply::Error(format!(
        "ERR {}: {}",
        spec.name.to_uppercase(),
        LevelTooLow { needed: spec.level, current }
    )))
}

/// A script that is run again logs its flush again.
pub(crate) fn log_flush(spec: &Spec, database: Option<u8>, caller: &pb::Caller) {
    let (command, user, client) = (spec.name.to_uppercase(), &caller.user, &caller.address);
    tracing::warn!(%command, database = database.unwrap_or(0), ?user, %client, "a client asked to empty or swap a database");
}

/// `ONCE client number COMMAND ARG…`
pub(crate) fn once(database: Option<u8>, mut args: Vec<Bytes>) -> Result<Job, Reply> {
    let inner = args.split_off(3);
    let number = resp::integer(&args[2]).and_then(|number| u64::try_from(number).ok());
    let number = number
        .ok_or_else(|| Reply::error("ERR the request number of ONCE must be an integer, 0 or higher"))?;
    if args[1].len() > MAX_CLIENT_ID_BYTES {
        return Err(Reply::Error(format!(
            "ERR the client id of ONCE may be up to {MAX_CLIENT_ID_BYTES} bytes"
        )));
    }
    let spec = table::resolve(&inner).map_err(Reply::Error)?;
    let Some(slot) = common_slot(database, spec.keys.of(&inner))?.filter(|_| spec.uses_keys()) else {
        return Err(Reply::error("ERR ONCE takes a command that reads or writes keys"));
    };
    let mut job = Job::new(slot, inner, access_of(spec, false).unwrap_or_default().max(Access::Write));
    job.request.once = Some(pb::Once { client: args.swap_remove(1), number, internal: false });
    Ok(job)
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
        Self {
            reply,
            watches: Vec::new(),
            publications: Vec::new(),
            has_published: false,
            room: None,
            took: Duration::ZERO,
            tally: Tally::default(),
            entry: 0,
        }
    }
}

impl From<Attempt> for forwarded_outcomes::Attempt {
    fn from(attempt: Attempt) -> Self {
        let Attempt::Ran(outcomes) = attempt else { return Self { unknown: true, outcomes: Vec::new() } };
        let flat = |Outcome { reply, watches, publications, took, .. }| forwarded_outcomes::Outcome {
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
            watches,
            publications,
            ..Reply::from(reply.unwrap_or_default()).into()
        };
        if attempt.unknown {
            Self::Unknown
        } else {
            Self::Ran(attempt.outcomes.into_iter().map(outcome).collect())
        }
    }
}
