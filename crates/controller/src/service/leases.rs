//! The leader's lease timers: when it last heard from each group, and the report that the group last sent.
//!
//! These live only in the leader's memory, so a renewal writes nothing to the log. The leader acts on them
//! through lease events: a group has expired, has gone silent, or has been heard again. Each event names the group's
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
//!    term, even before the event is applied. The event is void if it is logged in another term, in
//!    which the worker may have renewed, or if the group has a new session by then.
//!
//! A durable map does not rely on timing for safety, because a silent group keeps its shards.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use imbl::OrdMap;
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
    ledger::GroupState,
    policy::MAX_ERROR_CHARS,
    state::{Map, State},
    view::{Reported, Word, is_left_out},
};

/// A group may be missing from a state only because that is a moment old.
const FORGET_AFTER: Duration = Duration::from_secs(1);

type Words = OrdMap<Name, Word>;

#[derive(Default)]
pub(super) struct Leases {
    all: Mutex<Term>,
    /// Signals each new report.
    pub reported: watch::Sender<()>,
}

/// What has been heard in one term.
#[derive(Default)]
struct Term {
    number: u64,
    /// By map number.
    maps: BTreeMap<u64, Words>,
    /// The number of the latest report. The term is in its high bits, so a cursor from an earlier leader is lower than
    /// every report of this term.
    last_report: u64,
    /// Known once the leader has applied all that earlier leaders logged.
    first_own_session: Option<u64>,
}

impl Term {
    /// Forgets every timer if `term` is new. Fails if `term` is older than the one that the timers belong to.
    fn enter(&mut self, term: u64) -> Result<(), NotLeader> {
        if term > self.number {
            *self = Self { number: term, last_report: term << 32, ..Self::default() };
        }
        if term == self.number { Ok(()) } else { Err(NotLeader) }
    }

    /// The group's word, with a new timer if its session is new. Callers may hold snapshots of different ages, so this
    /// gives `None` for a session that is older than the word's.
    fn word(&mut self, map: &Map, group: &Name) -> Option<&mut Word> {
        let session = map.ledger.group(group)?.record.session;
        let fresh = |report| Word {
            session,
            timer: Instant::now(),
            expired: None,
            is_refused: false,
            renewed: None,
            has_reported: false,
            report,
            failing: OrdMap::new(),
            leaderless: None,
        };
        let word =
            self.maps.entry(map.number).or_default().entry(group.clone()).or_insert_with(|| fresh(None));
        if word.session < session {
            *word = fresh(word.report.take());
        }
        (word.session == session).then_some(word)
    }
}

impl Leases {
    /// The last term that this node led in.
    pub fn term(&self) -> u64 {
        self.all.lock().number
    }

    /// `state` must have all that earlier leaders logged.
    pub fn begin(&self, term: u64, state: &State) -> Result<(), NotLeader> {
        let mut all = self.all.lock();
        all.enter(term)?;
        all.first_own_session.get_or_insert(state.meta.counter + 1);
        Ok(())
    }

    pub fn first_own_session(&self, term: u64) -> Option<u64> {
        let all = self.all.lock();
        all.first_own_session.filter(|_| all.number == term)
    }

    pub fn words(&self, term: u64, map: &Map) -> Words {
        let all = self.all.lock();
        all.maps.get(&map.number).filter(|_| all.number == term).cloned().unwrap_or_default()
    }

    /// Extends the group's lease, unless its renewals are refused. Tells whether it did.
    pub fn record_renewal(&self, term: u64, map: &Map, group: &Name) -> Result<bool, NotLeader> {
        let mut all = self.all.lock();
        all.enter(term)?;
        Ok(all.word(map, group).filter(|it| !it.is_refused).map(|it| it.timer = Instant::now()).is_some())
    }

    /// Lets the lease of the group's present process run out.
    pub fn refuse(&self, map: &Map, group: &Name) {
        self.all.lock().word(map, group).into_iter().for_each(|it| it.is_refused = true);
    }

    /// For a process that has just crashed, and is known to serve nothing.
    pub fn end_now(&self, term: u64, map: &Map, group: &Name) -> Result<(), NotLeader> {
        let mut all = self.all.lock();
        all.enter(term)?;
        if let Some(word) = all.word(map, group).filter(|_| map.mode == Mode::Leased) {
            (word.is_refused, word.timer, word.expired) = (true, Instant::now(), Some(Instant::now()));
        }
        Ok(())
    }

    pub fn note_attach(&self, map: &Map, group: &Name) {
        self.all
            .lock()
            .word(map, group)
            .into_iter()
            .for_each(|it| it.renewed = it.renewed.or(Some(it.timer)));
    }

    /// Records a renewal that has succeeded, and what came with it. An empty report keeps the last one.
    pub fn publish(&self, map: &Map, group: &Name, report: &str, failing: &[v1::ShardFailure]) {
        let mut all = self.all.lock();
        let (now, number) = (Instant::now(), all.last_report + 1);
        let Some(word) = all.word(map, group) else { return };
        (word.renewed, word.has_reported) = (Some(now), true);
        let note = |failure: &v1::ShardFailure| {
            let known = word.failing.get(&failure.shard).filter(|it| it.failure.epoch == failure.epoch);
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
        word.failing = failing.iter().take(MAX_FAILING).map(note).collect();
        if !report.is_empty() && word.report.as_ref().is_none_or(|(_, old)| **old != *report) {
            (word.report, word.leaderless) = (Some((number, report.into())), None);
            all.last_report = number;
            self.reported.send_replace(());
        }
    }

    /// Records that a node of a store group has found no majority, unless the others are known to do without it.
    pub fn note_leaderless(&self, map: &Map, group: &Name, report: &str) {
        let mut all = self.all.lock();
        let Some(word) = all.word(map, group) else { return };
        let is_led =
            word.renewed.is_some_and(|at| at.elapsed() < Duration::from_millis(map.info.lease_ms / 2));
        if !(is_led && word.report.as_ref().is_some_and(|(_, leaders)| is_left_out(report, leaders))) {
            word.leaderless = Some((Instant::now(), report.into()));
        }
    }

    /// The reports published since `cursor`, and the cursor to ask with next.
    pub fn reports(&self, map: &Map, cursor: u64) -> (BTreeMap<String, String>, u64) {
        let all = self.all.lock();
        let cursor = if cursor > all.last_report { 0 } else { cursor };
        let newer = all.maps.get(&map.number).into_iter().flatten().filter_map(|(group, word)| {
            let (_, report) = word.report.as_ref().filter(|(number, _)| *number > cursor)?;
            Some((group.to_string(), report.to_string()))
        });
        (newer.collect(), all.last_report)
    }

    /// Restarts every lease timer. The leader calls this after an election or a stall, when a group may have sent
    /// renewals that it could not receive.
    pub fn extend_all(&self) {
        for words in self.all.lock().maps.values_mut() {
            *words = words
                .iter()
                .map(|(group, word)| (group.clone(), Word { timer: Instant::now(), ..word.clone() }))
                .collect();
        }
    }

    /// Forgets the maps that have been deleted.
    pub fn keep_only(&self, state: &State) {
        let numbers: BTreeSet<_> = state.maps.values().map(|map| map.number).collect();
        let latest = numbers.last().copied().unwrap_or(0);
        self.all.lock().maps.retain(|number, _| numbers.contains(number) || *number > latest);
    }

    /// The lease events that the leader should propose now. An event is returned on every call until it has been
    /// applied. This also forgets the timers of groups that no longer exist.
    pub fn events(&self, term: u64, map: &Map) -> Option<stored::LeaseEvents> {
        let mut all = self.all.lock();
        all.enter(term).ok()?;
        let mut events = Vec::new();
        for (group, group_state) in map.ledger.groups() {
            let Some(word) = all.word(map, group) else { continue };
            let session = word.session;
            let event = |it: Liveness| LeaseEvent { group: group.to_string(), session, liveness: it.into() };
            events.extend(liveness(word, map, group_state).map(event));
        }
        let words = all.maps.get_mut(&map.number)?;
        let is_gone = |(group, word): &(&Name, &Word)| {
            map.ledger.group(group).is_none() && word.timer.elapsed() > FORGET_AFTER
        };
        for group in words.iter().filter(is_gone).map(|(group, _)| group.clone()).collect::<Vec<_>>() {
            words.remove(&group);
        }
        (!events.is_empty() && knows_who_is_left(map, words)).then(|| stored::LeaseEvents {
            map: map.name.to_string(),
            term,
            events,
        })
    }
}

/// Groups that die together do not expire together. So where a map wants a number of groups, an expiry waits until that
/// many have renewed since, or until each of the others has renewed or expired too.
fn knows_who_is_left(map: &Map, words: &Words) -> bool {
    let word =
        |(name, it): (&Name, &GroupState)| words.get(name).filter(|word| word.session == it.record.session);
    let Some(first) = map.ledger.groups().filter_map(|it| word(it)?.expired).min() else { return true };
    let others = map
        .weighted()
        .filter(|(_, it)| it.health() == Health::Up)
        .filter_map(word)
        .filter(|it| it.expired.is_none());
    let (alive, unknown): (Vec<_>, Vec<_>) = others.partition(|it| it.renewed >= Some(first));
    unknown.is_empty() || alive.len() >= map.info.min_groups as usize
}

fn liveness(word: &mut Word, map: &Map, group_state: &GroupState) -> Option<Liveness> {
    let timer = word.timer;
    let quiet_for = |millis| timer.elapsed() >= Duration::from_millis(millis);
    let lease_ms = match group_state.health() {
        Health::Up | Health::Silent => group_state.record.lease_ms,
        Health::Restarting => map.info.grace_ms,
        Health::Unattached => map.info.lease_ms,
    };
    if map.mode == Mode::Leased {
        if quiet_for(lease_ms) {
            (word.is_refused, word.expired) = (true, word.expired.or(Some(Instant::now())));
        }
        return word.expired.map(|_| Liveness::Expired);
    }
    // A durable group never loses its shards to a timer. It expires only once it has left and holds nothing.
    match group_state.record.silent {
        _ if group_state.place() == Place::Left && quiet_for(lease_ms + map.info.grace_ms) => {
            Some(Liveness::Expired)
        }
        true => (word.renewed >= Some(timer) && !quiet_for(lease_ms)).then_some(Liveness::Heard),
        false => (quiet_for(lease_ms)
            && (group_state.health() == Health::Up || group_state.has_handoffs_in_flight()))
        .then_some(Liveness::Silent),
    }
}
