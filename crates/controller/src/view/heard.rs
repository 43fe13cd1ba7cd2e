//! What the leader has heard from one map's groups in its term, and whether each of them can serve.

use std::{sync::Arc, time::Duration};

use imbl::OrdMap;
use shardwright_host::Bug;
use shardwright_placement::{Name, Shard, Window};
use shardwright_proto::{
    model::{Contact, Health},
    v1,
};
use tokio::time::Instant;

use crate::{
    ledger::{Entry, GroupState},
    state::Map,
};

/// A store node that still has no leader says so more often than this.
const LEADERLESS_FOR: Duration = Duration::from_secs(2);

/// A clone is cheap.
#[derive(Clone)]
pub(crate) struct Heard {
    /// When this was taken, and the log's time then.
    pub at: Instant,
    pub unix_millis: u64,
    pub groups: OrdMap<Name, Word>,
    /// Every session from this one on began under this leader.
    pub first_own_session: Option<u64>,
    pub loads: Option<Window>,
}

/// What the leader has heard from one session of one group.
#[derive(Clone)]
pub(crate) struct Word {
    pub session: u64,
    /// When its lease timer last started. An election starts it too.
    pub timer: Instant,
    /// When the leader found that its lease had run out.
    pub expired: Option<Instant>,
    /// The leader refuses its renewals for the rest of its term.
    pub is_refused: bool,
    /// When it last attached or renewed.
    pub renewed: Option<Instant>,
    /// Whether that was a renewal, and so brought any report that it has.
    pub has_reported: bool,
    /// Its latest report, and that report's number.
    pub report: Option<(u64, Arc<str>)>,
    /// The shards that its latest renewal said are failing.
    pub failing: OrdMap<Shard, Reported>,
    /// The latest report of one of its store nodes that has found no majority, and when that came.
    pub leaderless: Option<(Instant, Arc<str>)>,
}

/// A worker's word that a shard is failing.
#[derive(Clone)]
pub(crate) struct Reported {
    pub failure: v1::ShardFailure,
    /// When this leader first heard of it, and when it last heard of another attempt.
    pub since: Instant,
    pub last_attempt: Instant,
}

impl Heard {
    pub fn contact(&self, map: &Map, group: &str) -> Contact {
        let Some(group_state) = map.ledger.group(group).filter(|it| it.health() != Health::Unattached) else {
            return Contact::None;
        };
        // A group that has been quiet for 70% of its lease has missed three renewals.
        let is_overdue = self.quiet(group) > Duration::from_millis(group_state.record.lease_ms * 7 / 10);
        let has_expired = self
            .groups
            .get(group)
            .is_some_and(|it| it.expired.is_some() && it.session == group_state.record.session);
        let is_there =
            !(group_state.is_down() || has_expired || is_overdue || self.leaderless_report(group).is_some());
        // An attach shows in the state a moment before it shows in `groups`.
        let attached_here = self.first_own_session.is_some_and(|first| group_state.record.session >= first);
        match self.renewed(group, group_state) {
            _ if !Bug::TrustStoppedGroup.passes(is_there) => Contact::Lost,
            Some(_) => Contact::Live,
            None if attached_here => Contact::Live,
            None => Contact::Unheard,
        }
    }

    pub fn can_serve(&self, map: &Map, group: &str) -> bool {
        self.contact(map, group) == Contact::Live
    }

    /// When the group's present process was last heard from.
    pub fn renewed(&self, group: &str, group_state: &GroupState) -> Option<Instant> {
        self.groups.get(group).filter(|it| it.session == group_state.record.session)?.renewed
    }

    /// How long the group's lease timer has been running.
    pub fn quiet(&self, group: &str) -> Duration {
        self.groups.get(group).map_or(Duration::ZERO, |it| self.at - it.timer)
    }

    pub fn leaderless_report(&self, group: &str) -> Option<&str> {
        let (at, report) = self.groups.get(group)?.leaderless.as_ref()?;
        (self.at - *at < LEADERLESS_FOR).then_some(report)
    }

    pub fn report(&self, group: &str) -> &str {
        let last = || Some(&*self.groups.get(group)?.report.as_ref()?.1);
        self.leaderless_report(group).or_else(last).unwrap_or_default()
    }

    /// The failures that groups have reported of shards that they still hold at the same epochs.
    pub fn failing<'a>(&'a self, map: &'a Map) -> impl Iterator<Item = (&'a Name, &'a Reported)> {
        self.reported(map, |entry, group, epoch| {
            entry.holder.as_ref().is_some_and(|it| (&it.group, it.epoch) == (group, epoch))
        })
    }

    /// The failures reported by standbys that the ledger still counts as ready.
    pub fn stale<'a>(&'a self, map: &'a Map) -> impl Iterator<Item = (&'a Name, &'a Reported)> {
        self.reported(map, Entry::is_in_sync)
    }

    fn reported<'a>(
        &'a self,
        map: &'a Map,
        applies: fn(&Entry, &Name, u64) -> bool,
    ) -> impl Iterator<Item = (&'a Name, &'a Reported)> {
        let all =
            self.groups.iter().flat_map(|(group, word)| word.failing.values().map(move |it| (group, it)));
        all.filter(move |(group, it)| {
            map.ledger.entry(it.failure.shard).is_some_and(|entry| applies(entry, group, it.failure.epoch))
        })
    }
}
