//! Bugs that the simulator switches on, to prove that its checks would catch them. A release build has none.
//!
//! A bug has no code of its own. The product passes a safeguard through this seam, as a check or as a step, and the bug
//! switches that safeguard off.

use std::cell::Cell;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bug {
    /// A node that believes that it leads answers reads, whatever the others say.
    ReadWithoutQuorum,
    /// The log reports an entry as stored before it is synced.
    AckBeforeFsync,
    /// A hand-off does not copy the records of `ONCE`.
    LeaveRetriesBehind,
    /// A copy lacks the rows that were deleted or changed after they had been sent.
    MissLateChanges,
    /// A holder takes a release at any epoch for the release of this hand-off.
    IgnoreEpoch,
    /// A controller node renews leases until it hears of a later term.
    RenewOnDeposedLeader,
    /// A leader stamps entries with its own wall clock, whatever the other nodes say.
    TrustOwnClock,
    /// A node stores the entry that raises the feature level in a directory that is still marked with the old format.
    KeepOldFormat,
    /// A slow job's writes are kept although a key that it read has changed since.
    IgnoreScriptConflict,
    /// The executor answers a job before its entry is committed.
    ReplyBeforeCommit,
    /// A replica applies row changes on other rows than they were computed on, such as those of a deposed leader.
    IgnoreBase,
    /// A new leader's executor starts from the rows that it had before it caught up.
    StartFromOldRows,
    /// The log turns to row changes although a replica has other rows.
    RaiseUnequalReplicas,
    /// The executor goes on serving a shard after it has proposed the shard's freeze.
    WriteAfterFreeze,
    /// A standby counts as ready from the moment that it is told to follow.
    ReadyBeforeFollowing,
    /// A group that has stopped counts as able to serve, so shards wait for it.
    TrustStoppedGroup,
    /// A holder that cannot acquire a shard keeps it, although an operator has assigned it elsewhere.
    IgnoreDrain,
    /// A step that never ends does not count against a map's health.
    MissStuckShard,
    /// A worker leaves its parents' gates open when the map grows.
    ServeParentAfterGrowth,
    /// A replica goes on without the rows of an ingest that it has missed.
    IgnoreReceipt,
    /// A replica takes an ingest although newer rows have been logged since.
    IngestLate,
    /// A holder sends no change of a row that its first pass has yet to send, although a failed ingest may have had it.
    ForgetFailedIngest,
}

thread_local! {
    static PLANTED: Cell<Option<Bug>> = const { Cell::new(None) };
}

impl Bug {
    /// Those that the storm finds. Scripted cases show the others.
    pub const ALL: [Self; 10] = [
        Self::AckBeforeFsync,
        Self::LeaveRetriesBehind,
        Self::MissLateChanges,
        Self::IgnoreEpoch,
        Self::RenewOnDeposedLeader,
        Self::TrustOwnClock,
        Self::KeepOldFormat,
        Self::ReplyBeforeCommit,
        Self::WriteAfterFreeze,
        Self::ReadyBeforeFollowing,
    ];

    /// Switches on `bug`, and no other, for the code that runs on this thread.
    pub fn plant(bug: Option<Self>) {
        PLANTED.set(bug);
    }

    /// The result of a safety check. It always passes while this bug is planted.
    #[inline]
    pub fn passes(self, check: bool) -> bool {
        check || self.is_planted()
    }

    /// Takes a step, which this bug leaves out when `condition` holds.
    #[inline]
    pub fn skips_if(self, condition: bool, step: impl FnOnce()) {
        if !(condition && self.is_planted()) {
            step();
        }
    }

    #[inline]
    fn is_planted(self) -> bool {
        cfg!(debug_assertions) && PLANTED.get() == Some(self)
    }
}
