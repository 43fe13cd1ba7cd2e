//! Shards of a leased map that fail on one holder after another, or crash them. All of this is from level 2.
//!
//! Each such holder counts as one failure of the shard. At three the shard is *parked*: nobody gets it for a long while.
//!
//! A worker that crashes does not say which shard caused it, so the crash counts against each shard that it had only just
//! acquired. After two crashes a shard is a *suspect*. A group gets suspects one at a time, so a third crash counts only
//! against the one that came last, and the innocent shards that moved along with it are served.

use shardwright_placement::{Name, Shard};
use shardwright_proto::model::Step;

use super::{
    entry::{Entry, FailureHistory},
    state::{Clock, Ledger},
};

const FAILURES_TO_PARK: usize = 3;
/// Failures are forgotten after this long with no new one.
const MEMORY_MS: u64 = 600_000;
const FIRST_PARK_MS: u64 = 300_000;
const LONGEST_PARK_MS: u64 = 3_600_000;
/// A shard is not blamed for a death if its holder was heard from this long after acquiring it.
const PROOF_OF_LIFE_MS: u64 = 1000;
/// Suspects are granted this far apart, or closer if they would not all fit within `ALL_SUSPECTS_MS`.
const SUSPECT_SPACING_MS: u64 = 500;
const ALL_SUSPECTS_MS: u64 = 4000;

impl Entry {
    /// The groups that it has lately failed or died on.
    pub fn failed_groups(&self, now: u64) -> &[String] {
        let recent = self.history.as_ref().filter(|it| it.parked || now < it.at + MEMORY_MS);
        recent.map_or(&[], |history| &history.groups)
    }

    fn count_failure(&mut self, group: &Name, error: String, now: u64) -> &mut FailureHistory {
        if self.failed_groups(now).is_empty() {
            self.history = None;
        }
        let history = self.history.get_or_insert_default();
        history.groups.push(group.to_string());
        history.groups.drain(..history.groups.len().saturating_sub(FAILURES_TO_PARK));
        history.error = error;
        history.at = now;
        history
    }

    fn park(&mut self, now: u64) {
        let history = self.history.get_or_insert_default();
        history.parked = true;
        history.not_before = now + (FIRST_PARK_MS << history.times_parked.min(16)).min(LONGEST_PARK_MS);
        history.times_parked += 1;
    }

    /// The shard's timer has fired. A shard that was parked keeps its failures, so that one more parks it again.
    pub(super) fn end_wait(&mut self, clock: &Clock) {
        if let Some(history) = self.history.as_mut().filter(|it| (1..=clock.now).contains(&it.not_before)) {
            history.not_before = 0;
            if std::mem::take(&mut history.parked) {
                history.at = clock.now;
            }
        }
    }

    /// Its holder has lived to hand it on. That clears it of earlier deaths, unless it was held too briefly to tell.
    pub(super) fn forget_deaths(&mut self, now: u64) {
        if self.holder.as_ref().is_some_and(|grant| grant.since + PROOF_OF_LIFE_MS < now) {
            self.history.take_if(|history| history.deaths as usize >= history.groups.len());
        }
    }

    /// Its target has changed, so this cancels the time at which the old target was to get it.
    pub(super) fn unschedule_suspect(&mut self) {
        if let Some(history) = self.history.as_mut().filter(|it| !it.parked) {
            history.is_scheduled = false;
            history.not_before = 0;
        }
    }

    /// Whether `group` holds it at `epoch`, or is preparing to while nobody does. Between two attempts the epoch is 0.
    pub fn is_with(&self, group: &Name, epoch: u64) -> bool {
        match (&self.holder, &self.handoff) {
            (Some(holder), handoff) => {
                (&holder.group, holder.epoch) == (group, epoch)
                    && handoff.as_ref().is_none_or(|it| it.step == Step::Acquire)
            }
            (None, Some(handoff)) => handoff.to.as_ref() == Some(group) && handoff.epoch == epoch,
            (None, None) => epoch == 0 && self.target.as_ref() == Some(group) && self.failure.is_some(),
        }
    }
}

impl Ledger {
    /// Records that `shard` keeps failing on `group`, and parks it if that was its last chance. Tells whether it did.
    pub fn count_failure(
        &mut self,
        shard: Shard,
        group: &Name,
        error: String,
        has_alternative: bool,
        clock: &Clock,
    ) -> bool {
        self.update(shard, |entry| {
            let is_out = entry.count_failure(group, error, clock.now).groups.len() >= FAILURES_TO_PARK
                || !has_alternative;
            if is_out {
                entry.park(clock.now);
            }
            is_out
        })
    }

    /// Has a failing holder give the shard up, even if it has not managed to acquire it. The next holder is granted it
    /// once this one has acknowledged its release.
    pub fn evict(&mut self, shard: Shard, clock: &mut Clock) {
        self.update(shard, |entry| {
            entry.failure = None;
            if let Some(acquire) = entry.handoff.take_if(|handoff| handoff.step == Step::Acquire) {
                entry.order_drop(acquire.from, acquire.epoch, false, clock);
                entry.order(Step::Release, clock.next(), acquire.to, None, clock);
            } else if entry.holder.is_none() {
                entry.turn_back(clock);
            } else if entry.is_replicated() && entry.handoff.is_none() {
                // No target could catch up with a primary that is failing.
                entry.order(Step::Release, clock.next(), entry.holder_name().cloned(), None, clock);
            }
        });
        self.set_release_deadline(shard, clock);
    }

    /// Counts the death of `group`, which was last heard from at `last_heard`, against the shards that may have caused it.
    pub fn blame_death(&mut self, group: &Name, last_heard: u64, clock: &Clock) {
        let mut young = Vec::new();
        for shard in self.shards_of(group) {
            let Some(entry) = self.entry(shard).filter(|entry| !entry.is_parked()) else { continue };
            let Some(grant) = entry.holder.as_ref().filter(|grant| grant.group == *group) else { continue };
            if grant.since + PROOF_OF_LIFE_MS >= last_heard {
                young.push((
                    shard,
                    grant.since,
                    entry.failed_groups(clock.now).len() + 1 >= FAILURES_TO_PARK,
                ));
            } else {
                self.update(shard, |entry| entry.history.take_if(|history| history.deaths > 0));
            }
        }
        let latest = young.iter().filter(|(.., is_suspect)| *is_suspect).map(|&(_, since, _)| since).max();
        let came_last = |&&(_, since, is_suspect): &&(Shard, u64, bool)| is_suspect && Some(since) == latest;
        let has_one_culprit = young.iter().filter(came_last).count() == 1;
        let spacing_ms = (ALL_SUSPECTS_MS / young.len().max(1) as u64).clamp(1, SUSPECT_SPACING_MS);
        for candidate @ &(shard, _, is_suspect) in &young {
            let is_culprit = has_one_culprit && came_last(&candidate);
            self.update(shard, |entry| {
                if is_culprit || !is_suspect {
                    entry
                        .count_failure(
                            group,
                            format!("{group} died soon after it acquired this shard"),
                            clock.now,
                        )
                        .deaths += 1;
                }
                entry.history.iter_mut().for_each(|history| history.spacing_ms = spacing_ms);
                if is_culprit {
                    entry.park(clock.now);
                }
            });
        }
    }

    /// Called as `shard` is about to be granted to `to`. Tells whether it has to wait, as a suspect.
    pub(super) fn delay_suspect(&mut self, shard: Shard, to: &Name, clock: &Clock) -> bool {
        let suspect =
            self.entry(shard).filter(|entry| entry.failed_groups(clock.now).len() + 1 >= FAILURES_TO_PARK);
        let Some(&FailureHistory { deaths: 1.., is_scheduled, spacing_ms, .. }) =
            suspect.and_then(|entry| entry.history.as_deref())
        else {
            return false;
        };
        let mut grant_at = clock.now;
        if !is_scheduled {
            self.update_group(to, |record| {
                grant_at = grant_at.max(record.next_suspect_at);
                record.next_suspect_at = grant_at + spacing_ms;
            });
        }
        let must_wait = grant_at > clock.now;
        self.update(shard, |entry| {
            let history = entry.history.get_or_insert_default();
            history.is_scheduled = must_wait;
            history.not_before = if must_wait { grant_at } else { 0 };
        });
        must_wait
    }
}
