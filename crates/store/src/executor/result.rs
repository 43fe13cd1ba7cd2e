//! What comes of running a job.

use std::io;

use bytes::Bytes;
use shardwright_redis::{lua::Stop, resp::Reply};
use shardwright_replica::Changes;

use super::claims::Keys;
use crate::{
    job::Outcome,
    pb::{self, Areas},
};

/// Why a job has no result yet.
pub(crate) enum Halt {
    NotServed,
    /// For this row, or else for a scan.
    NeedsDisk(Option<Bytes>),
    NeedsFullAllowance,
    /// It named no key, and has used one of this slot.
    NeedsSlot(u16),
    Fault(io::Error),
}

/// A job's result, which holds if its changes are committed.
pub(crate) struct Done {
    pub outcome: Outcome,
    pub(super) areas: Areas,
    pub(super) changes: Changes,
    /// Roughly the size of those.
    pub(super) bytes: usize,
    /// At level 2, what to log in their place.
    pub(super) effects: pb::Effects,
    /// After a full allowance, the keys that it looked up.
    pub(super) keys: Keys,
    /// The first moment at which one of those expires.
    pub(super) earliest_deadline: u64,
    /// It is a flush of all keys, which is still to be done.
    pub(super) flushes: bool,
    /// It is a retry, and this is the first attempt's reply.
    pub(super) is_recalled: bool,
}

impl Done {
    pub(super) fn without_changes(areas: Areas, reply: Reply) -> Self {
        Self {
            outcome: reply.into(),
            areas,
            changes: Changes::default(),
            bytes: 0,
            effects: pb::Effects::default(),
            keys: Keys::default(),
            earliest_deadline: u64::MAX,
            flushes: false,
            is_recalled: false,
        }
    }

    pub(super) fn recalled(areas: Areas, reply: Reply) -> Self {
        Self { is_recalled: true, ..Self::without_changes(areas, reply) }
    }
}

/// Why a job ended early.
pub(super) enum Abort {
    Stopped(Stop),
    Refused(&'static str),
    NeedsSlot(u16),
    Failed(io::Error),
}

impl From<io::Error> for Abort {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}
