//! Bugs that the simulator switches on, to prove that its checks would catch them. A release build has none.

use std::cell::Cell;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bug {
    /// A node that believes that it leads answers reads without asking a quorum.
    ReadWithoutBarrier,
    /// The log reports an entry as stored before it is synced.
    AckBeforeFsync,
    /// A hand-off does not copy the records of `ONCE`.
    LeaveRetriesBehind,
    /// The old holder deletes its copy before the new one has installed its own.
    DeleteBeforeInstall,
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
    /// The executor goes on serving a shard after it has proposed the shard's freeze.
    WriteAfterFreeze,
    /// A standby counts as ready from the moment that it is told to follow.
    ReadyBeforeFollowing,
}

thread_local! {
    static PLANTED: Cell<Option<Bug>> = const { Cell::new(None) };
}

impl Bug {
    /// Those that the storm finds. A scripted case shows the other.
    pub const ALL: [Self; 12] = [
        Self::ReadWithoutBarrier,
        Self::AckBeforeFsync,
        Self::LeaveRetriesBehind,
        Self::DeleteBeforeInstall,
        Self::IgnoreEpoch,
        Self::RenewOnDeposedLeader,
        Self::TrustOwnClock,
        Self::KeepOldFormat,
        Self::IgnoreScriptConflict,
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
    pub fn is_planted(self) -> bool {
        cfg!(debug_assertions) && PLANTED.get() == Some(self)
    }
}
