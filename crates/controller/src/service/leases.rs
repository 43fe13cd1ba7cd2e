//! The leader's lease timers: when it last heard from each group, and the report that the group last sent.
//!
//! These live only in the leader's memory, so a renewal writes nothing to the log. The leader logs only its decisions,
//! as lease events: a group has expired, has gone silent, or has been heard again. Each event names the group's
//! session, a number that rises whenever a process attaches as the group or its attachment ends.
//!
//! # Why a lease is safe
//!
//! A worker in a leased map serves for nine tenths of a lease, counted from when it *sent* its last successful renewal
//! or its attach. The controller must not give its shards away before then, and three rules ensure that:
//!
//! 1. The leader counts a whole lease from when it *handled* the renewal, which is later. The spare tenth covers clocks
//!    that run at different rates.
//! 2. A renewal succeeds only after a read barrier, so any later leader was elected after the worker sent it. A new
//!    leader starts every timer from zero, so it too waits a whole lease from a later moment.
//! 3. Once the leader has decided that a session has expired, it refuses that session's renewals for the rest of its
//!    term, even before the event is applied. The state machine ignores the event if it is logged in another term, in
//!    which the worker may have renewed, or if the group has a new session by then.
//!
//! A durable map does not rely on timing for safety, because a silent group keeps its shards.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use shardwright_placement::Name;
use shardwright_proto::{
    MAX_FAILING,
    model::{Health, Mode, Place},
    stored::{
        self,
        lease_events::{LeaseEvent, Liveness},
    },
    v1,
};
use shardwright_replica::NotLeader;
use tokio::{sync::watch, time::Instant};

use crate::{
    ledger::{Entry, GroupState},
    machine::{MAX_ERROR_CHARS, Map, State},
};

#[derive(Default)]
pub(super) struct Leases {
    all: Mutex<Contacts>,
    /// Signals each new report.
    pub reported: watch::Sender<()>,
}

/// The lease timers of one term.
#[derive(Default)]
struct Contacts {
    term: u64,
    /// By map number, and then by group.
    maps: BTreeMap<u64, BTreeMap<Name, LeaseTimer>>,
    /// The number of the latest report. The term is in its high bits, so a cursor from an earlier leader is lower than
    /// every report of this term.
    last_report: u64,
}

/// What the leader knows of one session of one group.
struct LeaseTimer {
    session: u64,
    /// When the lease timer last started.
    heard: Instant,
    /// Whether a renewal started the timer. If false, the leader started it without hearing from the group.
    has_renewed: bool,
    /// The leader has decided that the lease has expired, and refuses further renewals.
    expiring: bool,
    /// When a renewal last succeeded.
    renewed: Option<Instant>,
    /// The group's latest report, and its number.
    report: Option<(u64, String)>,
    /// The shards that its latest renewal said are failing.
    failing: BTreeMap<u32, Reported>,
}

/// A worker's word that a shard is failing.
#[derive(Clone)]
pub(super) struct Reported {
    pub failure: v1::ShardFailure,
    /// When this leader first heard of it, and when it last heard of another attempt.
    pub since: Instant,
    pub last_attempt: Instant,
}

/// What the leader has heard from one group.
#[derive(Default)]
pub(super) struct Heard {
    /// How long ago a renewal last succeeded.
    pub renewed: Option<Duration>,
    /// How long the group's lease timer has been running.
    pub quiet: Duration,
    pub report: String,
}

impl Contacts {
    /// Forgets every timer if `term` is new. Fails if `term` is older than the one that the timers belong to.
    fn enter(&mut self, term: u64) -> Result<(), NotLeader> {
        if term > self.term {
            *self = Self { term, maps: BTreeMap::new(), last_report: term << 32 };
        }
        if term == self.term { Ok(()) } else { Err(NotLeader) }
    }

    /// The group's contact, with a new timer if its session is new. Callers may hold snapshots of different ages, so
    /// this returns `None` for a session that is older than the contact's.
    fn contact(&mut self, map: &Map, group: &Name, group_state: &GroupState) -> Option<&mut LeaseTimer> {
        let session = group_state.record.session;
        let fresh = |report| LeaseTimer {
            session,
            heard: Instant::now(),
            has_renewed: false,
            expiring: false,
            renewed: None,
            failing: BTreeMap::new(),
            report,
        };
        let contact =
            self.maps.entry(map.number).or_default().entry(group.clone()).or_insert_with(|| fresh(None));
        if contact.session < session {
            *contact = fresh(contact.report.take());
        }
        (contact.session == session).then_some(contact)
    }
}

impl Leases {
    /// The last term that this node led in.
    pub fn term(&self) -> u64 {
        self.all.lock().term
    }

    /// Extends the group's lease, unless its expiry has been decided. Tells whether it did.
    pub fn record_renewal(
        &self,
        term: u64,
        map: &Map,
        group: &Name,
        group_state: &GroupState,
    ) -> Result<bool, NotLeader> {
        let mut all = self.all.lock();
        all.enter(term)?;
        let Some(contact) = all.contact(map, group, group_state).filter(|contact| !contact.expiring) else {
            return Ok(false);
        };
        contact.heard = Instant::now();
        contact.has_renewed = true;
        Ok(true)
    }

    /// Records a renewal that has succeeded, and what came with it. An empty report keeps the last one.
    pub fn publish(&self, map: &Map, group: &Name, report: &str, failing: &[v1::ShardFailure]) {
        let Contacts { maps, last_report, .. } = &mut *self.all.lock();
        let Some(contact) = maps.get_mut(&map.number).and_then(|groups| groups.get_mut(group)) else {
            return;
        };
        let now = Instant::now();
        contact.renewed = Some(now);
        let note = |failure: &v1::ShardFailure| {
            let known = contact.failing.get(&failure.shard).filter(|it| it.failure.epoch == failure.epoch);
            let reported = Reported {
                since: known.map_or(now, |it| it.since),
                last_attempt: known
                    .filter(|it| it.failure.attempts == failure.attempts)
                    .map_or(now, |it| it.last_attempt),
                failure: v1::ShardFailure {
                    error: failure.error.chars().take(MAX_ERROR_CHARS).collect(),
                    ..*failure
                },
            };
            (failure.shard, reported)
        };
        contact.failing = failing.iter().take(MAX_FAILING).map(note).collect();
        if !report.is_empty() && contact.report.as_ref().is_none_or(|(_, old)| old != report) {
            *last_report += 1;
            contact.report = Some((*last_report, report.to_owned()));
            self.reported.send_replace(());
        }
    }

    pub fn heard(&self, map: &Map, group: &Name) -> Heard {
        let all = self.all.lock();
        let contact = all.maps.get(&map.number).and_then(|groups| groups.get(group));
        contact.map_or_else(Heard::default, |contact| Heard {
            renewed: contact.renewed.map(|at| at.elapsed()),
            quiet: contact.heard.elapsed(),
            report: contact.report.clone().unwrap_or_default().1,
        })
    }

    /// The failures that groups have reported of shards that they still hold at the same epochs.
    pub fn failing(&self, map: &Map) -> Vec<(Name, Reported)> {
        self.reported(map, |entry, group, epoch| {
            entry.holder.as_ref().is_some_and(|grant| (&grant.group, grant.epoch) == (group, epoch))
        })
    }

    /// Those of standbys that still count as ready.
    pub fn stale(&self, map: &Map) -> Vec<(Name, Reported)> {
        self.reported(map, Entry::is_in_sync)
    }

    fn reported(&self, map: &Map, applies: fn(&Entry, &Name, u64) -> bool) -> Vec<(Name, Reported)> {
        let all = self.all.lock();
        let contacts = all.maps.get(&map.number).into_iter().flatten();
        let reported =
            contacts.flat_map(|(group, contact)| contact.failing.values().map(move |it| (group, it)));
        let is_current = |(group, it): &(&Name, &Reported)| {
            map.ledger.entry(it.failure.shard).is_some_and(|entry| applies(entry, group, it.failure.epoch))
        };
        reported.filter(is_current).map(|(group, it)| (group.clone(), it.clone())).collect()
    }

    /// The reports published since `cursor`, and the cursor to ask with next.
    pub fn reports(&self, map: &Map, cursor: u64) -> (BTreeMap<String, String>, u64) {
        let all = self.all.lock();
        let cursor = if cursor > all.last_report { 0 } else { cursor };
        let newer = all.maps.get(&map.number).into_iter().flatten().filter_map(|(group, contact)| {
            let (_, report) = contact.report.as_ref().filter(|(number, _)| *number > cursor)?;
            Some((group.to_string(), report.clone()))
        });
        (newer.collect(), all.last_report)
    }

    /// Restarts every lease timer. The leader calls this after an election or a stall, when a group may have sent
    /// renewals that it could not receive.
    pub fn extend_all(&self) {
        let mut all = self.all.lock();
        for contact in all.maps.values_mut().flat_map(BTreeMap::values_mut) {
            contact.heard = Instant::now();
            contact.has_renewed = false;
        }
    }

    /// The lease events that the leader should propose now. An event is returned on every call until it has been
    /// applied. This also forgets the timers of groups and maps that no longer exist.
    pub fn decide(&self, term: u64, state: &State) -> Vec<stored::LeaseEvents> {
        let mut all = self.all.lock();
        if all.enter(term).is_err() {
            return Vec::new();
        }
        let mut decided = Vec::new();
        let mut kept = BTreeMap::new();
        for map in state.maps.values().filter(|map| map.mode != Mode::Table) {
            let mut events = Vec::new();
            for (group, group_state) in map.ledger.groups() {
                let Some(contact) = all.contact(map, group, group_state) else { continue };
                if let Some(liveness) = contact.decide(map, group_state) {
                    events.push(LeaseEvent {
                        group: group.to_string(),
                        session: contact.session,
                        liveness: liveness.into(),
                    });
                }
            }
            let mut contacts = all.maps.remove(&map.number).unwrap_or_default();
            contacts.retain(|group, contact| {
                contact.session > state.meta.counter || map.ledger.group(group).is_some()
            });
            kept.insert(map.number, contacts);
            decided.extend((!events.is_empty()).then(|| stored::LeaseEvents {
                map: map.name.to_string(),
                term,
                events,
            }));
        }
        // The remaining timers belong to maps that were deleted, or that are newer than `state`. Keep the newer ones.
        kept.extend(all.maps.split_off(&(state.meta.counter + 1)));
        all.maps = kept;
        decided
    }
}

impl LeaseTimer {
    fn decide(&mut self, map: &Map, group_state: &GroupState) -> Option<Liveness> {
        let quiet_for = |millis| self.heard.elapsed() >= Duration::from_millis(millis);
        let lease_ms = match group_state.health() {
            Health::Up | Health::Silent => group_state.record.lease_ms,
            Health::Restarting => map.info.grace_ms,
            Health::Unattached => map.info.lease_ms,
        };
        if map.mode == Mode::Leased {
            self.expiring |= quiet_for(lease_ms);
            return self.expiring.then_some(Liveness::Expired);
        }
        // A durable group never loses its shards to a timer. It expires only once it has left and holds nothing.
        match group_state.record.silent {
            _ if group_state.place() == Place::Left && quiet_for(lease_ms + map.info.grace_ms) => {
                Some(Liveness::Expired)
            }
            true => (self.has_renewed && !quiet_for(lease_ms)).then_some(Liveness::Heard),
            false => (quiet_for(lease_ms)
                && (group_state.health() == Health::Up || group_state.has_handoffs_in_flight()))
            .then_some(Liveness::Silent),
        }
    }
}
