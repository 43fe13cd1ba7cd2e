//! The logged operations that deal with a worker that has stopped: lease events, and abandon.

use shardwright_placement::{Change, Name};
use shardwright_proto::{
    Code,
    model::{Health, Mode, Place},
    stored::{self, lease_events::Liveness},
    v1,
};
use shardwright_replica::Level;

use super::{
    changes::check_data_keeps_a_target,
    edit::{Edit, Executor},
};
use crate::failure::Result;

impl Executor<'_> {
    /// How long a group that has died was not heard from. That is a lease, unless its crash was reported.
    pub(super) fn quiet_ms(&self, group: &Name, record: &stored::GroupRecord) -> u64 {
        self.heard.map_or(u64::MAX, |heard| heard.quiet(group).as_millis() as u64).min(record.lease_ms)
    }

    /// Takes groups out of the config when no operator asked for it, remembering which of them were drained.
    pub(super) fn remove_from_config(
        &self,
        edit: &mut Edit,
        groups: &[Name],
        died: bool,
        reason: &str,
    ) -> Result<()> {
        if self.txn.level() >= Level::TWO && edit.map.mode == Mode::Leased && !groups.is_empty() {
            if edit.is_decided {
                self.forget_old_groups(edit)?;
            }
            // One that is away was remembered when it went.
            let present =
                groups.iter().filter(|&group| !edit.map.config.group(group).is_some_and(|it| it.away));
            self.remember_groups(edit, &present.cloned().collect::<Vec<_>>(), died)?;
        }
        let plan = edit.plan(&groups.iter().cloned().map(Change::Leave).collect::<Vec<_>>())?;
        check_data_keeps_a_target(&edit.map, &plan)?;
        for group in &plan.delta.left {
            let group_state = edit.map.ledger.group(group);
            let drained = group_state.is_some_and(|it| {
                it.weight == Some(0) && it.record.asked_weight != Some(0) && !it.is_damped()
            });
            edit.update_former(self.txn, group, |former| {
                (former.drained, former.dismissed) = (drained, false)
            })?;
        }
        edit.commit(plan, reason);
        Ok(())
    }

    /// Applies the leader's decisions that groups have expired, gone silent or been heard again. It ignores a decision
    /// from another term, or about another session, because the group may have renewed or attached since.
    pub fn apply_lease_events(&mut self, request: stored::LeaseEvents) -> Result<()> {
        if request.term != self.stamp.term {
            return Ok(());
        }
        let mut edit = self.edit(&request.map)?;
        let mut expired = Vec::new();
        for event in &request.events {
            let group = Name::new(&event.group)?;
            let Edit { map, clock, .. } = &mut edit;
            let Some(group_state) = map.ledger.group(&group).filter(|it| it.record.session == event.session)
            else {
                continue;
            };
            match event.liveness() {
                Liveness::Expired if map.mode == Mode::Leased || group_state.place() == Place::Left => {
                    expired.push(group)
                }
                Liveness::Expired => {}
                Liveness::Heard => map.ledger.update_group(&group, |record| record.silent = false),
                Liveness::Silent => {
                    if group_state.health() == Health::Up {
                        map.ledger.stop_waiting_for(&group, clock);
                    }
                    map.ledger.update_group(&group, |record| record.silent = true);
                }
            }
        }
        // In a map with standbys, a group keeps its copies for the grace period, as if it were restarting.
        let may_return = |group: &Name| {
            let was_up = edit
                .map
                .ledger
                .group(group)
                .is_some_and(|it| it.health() == Health::Up && it.weight > Some(0));
            was_up && edit.map.info.standbys > 0 && edit.map.info.grace_ms > 0
        };
        let (away, gone): (Vec<_>, Vec<_>) = expired.iter().cloned().partition(may_return);
        if !away.is_empty() {
            self.remember_groups(&mut edit, &away, true)?;
            self.remember_primaries(&mut edit, &away)?;
            let changes: Vec<_> = away.iter().map(|group| Change::Away(group.clone(), true)).collect();
            edit.commit(edit.plan(&changes)?, "the lease expired");
        }
        let reason =
            if edit.map.info.standbys > 0 { "it did not come back in time" } else { "the lease expired" };
        self.remove_from_config(&mut edit, &gone, true, reason)?;
        for group in &expired {
            if self.txn.level() >= Level::TWO
                && edit.map.mode == Mode::Leased
                && let Some(crashed) = edit.map.ledger.group(group).filter(|it| !it.is_expected_to_stop())
            {
                let last_heard = edit.clock.now.saturating_sub(self.quiet_ms(group, &crashed.record));
                edit.map.ledger.blame_death(group, last_heard, &edit.clock);
            }
            edit.revoke_all(group, "the lease expired");
            edit.end_session(group, away.contains(group));
        }
        self.save(edit);
        Ok(())
    }

    /// Removes a durable group for good, and bans its data from attaching again. Without `accept_data_loss`, it only
    /// reports what would be lost.
    pub fn abandon(&mut self, request: v1::AbandonRequest) -> Result<v1::Abandoned> {
        let mut edit = self.edit(&request.map)?;
        let group = Name::new(&request.group)?;
        let Edit { map, clock, .. } = &mut edit;
        if map.mode != Mode::Durable {
            let error = map.error(Code::Conflict, "is not durable, so no group has data to give up");
            return Err(error.with_help(format!("use `shardwright leave {group}{}`", map.flag())).into());
        }
        let group_state = map.ledger.group(&group).ok_or_else(|| self.unknown_group(map, &group))?;
        if group_state.health() == Health::Up {
            let error = map.error(Code::Conflict, format!("still hears from group {group}"));
            return Err(error
                .with_help("`leave` keeps its data; or stop it, and wait for status to show it silent")
                .into());
        }
        let identity = group_state.record.identity.clone();
        let mut revoked = map.ledger.revoke_all(&group, clock);
        revoked.lost.extend(map.ledger.give_up_unclaimed(&group));
        revoked.lost.sort_unstable();
        edit.cause = "its group was abandoned";

        let plan = edit.plan(&[Change::Leave(group.clone())])?;
        check_data_keeps_a_target(&edit.map, &plan)?;
        edit.commit(plan, if request.reason.is_empty() { "abandoned" } else { &request.reason });
        edit.update_former(self.txn, &group, |former| {
            former.banned.extend(Some(identity).filter(|it| !it.is_empty()))
        })?;
        edit.end_session(&group, false);
        edit.map.ledger.grant_claims(&mut edit.clock);
        if request.accept_data_loss {
            self.save(edit);
        }
        Ok(v1::Abandoned { done: request.accept_data_loss, recovered: revoked.recovered, lost: revoked.lost })
    }
}

impl Edit {
    /// Takes every shard from a group whose process is known to serve nothing.
    pub(super) fn revoke_all(&mut self, group: &Name, cause: &'static str) {
        if self.is_decided {
            self.map.ledger.note_last_holder(group);
        }
        self.map.ledger.revoke_all(group, &mut self.clock);
        self.cause = cause;
    }

    /// Ends the group's incarnation, and takes a new session number so that lease events about the old one are ignored.
    pub(super) fn end_session(&mut self, group: &Name, restarting: bool) {
        let session = self.clock.next();
        self.map.ledger.update_group(group, |record| {
            record.session = session;
            record.incarnation = 0;
            record.restarting = restarting;
            record.silent = false;
            record.unreported = false;
        });
    }
}
