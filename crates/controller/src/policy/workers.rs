//! The operations of the worker protocol: attach, acknowledge and detach.
//! The `ledger` module defines incarnation, session, order and place.
//!
//! A group has at most one incarnation at a time. While it has one, no other caller can acknowledge its orders.

use shardwright_placement::{Change, Group, Labels, Name};
use shardwright_proto::{
    Code, Error, FEATURE_FOLLOW, FEATURE_GROW, FEATURE_NAMES, FEATURE_RESTORED, FromWire,
    model::{Health, Mode, Place, Step},
    stored, v1,
};
use shardwright_replica::Level;

use super::{
    changes::check_data_keeps_a_target,
    edit::{Edit, Executor},
    returns::damping_ms,
};
use crate::failure::{Failure, Result};

const MAX_IDENTITY_BYTES: usize = 128;
pub(crate) const MAX_ERROR_CHARS: usize = 500;

impl Executor<'_> {
    /// Makes the caller the group's process, with a new incarnation and session. In a leased map this also joins the
    /// group to the config.
    pub fn attach(&mut self, request: v1::AttachRequest) -> Result<v1::Attachment> {
        let mut edit = self.edit(&request.map)?;
        edit.map.check_has_handoffs()?;
        let group = Name::new(&request.group)?;
        Group::check_servers(&request.servers).map_err(|problem| {
            edit.map.error(Code::Invalid, format!("cannot take group {group}: {problem}"))
        })?;
        let former = edit.former(self.txn, &group)?.unwrap_or_default();
        let is_restored = edit.is_decided && request.features.iter().any(|it| it == FEATURE_RESTORED);
        if is_restored && replaces_data(&edit, &group, &request) {
            self.give_up_old_data(&mut edit)?;
        }
        check_may_attach(&edit, &group, &request, &former, is_restored)?;

        let claims = self.claims(&mut edit, &request)?;
        let labels: Labels = FromWire::from_wire(request.labels.clone())?;
        let leased = edit.map.mode == Mode::Leased;
        let asked = request.weight.unwrap_or(1);
        let zone: Option<Name> = FromWire::from_wire(request.zone.clone())?;
        let old =
            edit.map.ledger.group(&group).map(|group_state| group_state.record.clone()).unwrap_or_default();
        let (mut damped_until, mut undamped_weight) = (old.damped_until, old.undamped_weight);
        let mut changes = Vec::new();
        let change = match edit.map.config.group(&group) {
            None if leased && request.resume && former.dismissed => {
                return Ok(v1::Attachment { map: Some(edit.map.info), ..Default::default() });
            }
            None if leased => {
                let remembered = former.weight.filter(|_| former.asked_weight == Some(asked));
                let mut weight = if former.drained { 0 } else { remembered.unwrap_or(asked) };
                (damped_until, undamped_weight) = match damping_ms(&edit.map, &former) {
                    wait_ms if wait_ms > 0 && weight > 0 => {
                        (edit.clock.now + wait_ms, std::mem::take(&mut weight))
                    }
                    _ => {
                        changes = self.take_pins(&mut edit, &group, weight)?;
                        (0, 0)
                    }
                };
                let mut joining = Group::new(request.servers.clone()).with_weight(weight);
                (joining.zone, joining.labels) = (zone, labels);
                Some(Change::Join(group.clone(), joining))
            }
            None => None,
            // A weight that an operator set stays until the worker asks for a different weight than it did before. An
            // operator's drain stays even then.
            Some(listed) => {
                let asks_anew = old
                    .asked_weight
                    .is_some_and(|before| before != asked && (listed.weight > 0 || before == 0));
                let servers = Some(request.servers.clone()).filter(|servers| !servers.is_empty());
                let weight = (leased && asks_anew).then_some(asked);
                let stale = listed.labels.keys().filter(|_| !labels.is_empty()).map(|it| (it.clone(), None));
                let labels =
                    stale.chain(labels.iter().map(|(it, value)| (it.clone(), Some(value.clone())))).collect();
                if listed.away {
                    let new_weight = weight.unwrap_or(listed.weight);
                    changes = self.take_pins(&mut edit, &group, new_weight)?;
                    changes.push(Change::Away(group.clone(), false));
                    self.take_primaries(&mut edit, &group, &mut changes)?;
                }
                changes.push(Change::Label(group.clone(), labels));
                Some(Change::Update { group: group.clone(), servers, weight, zone: zone.map(Some) })
            }
        };
        changes.extend(change);
        let plan = edit.plan(&changes)?;
        check_data_keeps_a_target(&edit.map, &plan)?;
        edit.commit(plan, &format!("{group} attached"));

        let incarnation = self.random_id();
        let lease_ms = edit.map.info.lease_ms;
        let session = edit.clock.next();
        let attached_at = if leased && self.txn.level() >= Level::TWO { edit.clock.now } else { 0 };
        let ledger = &mut edit.map.ledger;
        ledger.update_group(&group, |record| {
            *record = stored::GroupRecord {
                servers: if request.servers.is_empty() { record.servers.clone() } else { request.servers },
                session,
                incarnation,
                lease_ms,
                asked_weight: Some(asked),
                identity: request.identity,
                attached_at,
                damped_until,
                undamped_weight,
                follows: request.features.iter().any(|it| it == FEATURE_FOLLOW),
                grows: edit.is_decided && request.features.iter().any(|it| it == FEATURE_GROW),
                permit_until: old.permit_until,
                permit_session: old.permit_session,
                passed_over: old.passed_over,
                failed_trials: if damped_until > 0 { old.failed_trials } else { 0 },
                ..Default::default()
            };
        });
        if leased && request.resume && self.heard.is_some() {
            ledger.reclaim(&group, &mut edit.clock);
        }
        let claims = claims.into_iter().filter(|&(shard, epoch)| ledger.claim(&group, shard, epoch)).count();
        if old.unreported || claims > 0 {
            ledger.grant_claims(&mut edit.clock);
        }
        let map = self.save(edit);
        let name = |shard| map.shard_name(shard).map(Name::to_string).unwrap_or_default();
        let holdings = map
            .ledger
            .holdings(&group)
            .map(|(shard, epoch)| v1::Holding { shard, epoch, name: name(shard) })
            .collect();
        Ok(v1::Attachment { incarnation, lease_ms, map: Some(map.info.clone()), holdings })
    }

    /// Starts a map again from what its restored groups say they hold. The old groups' data is newer, and would win, so
    /// none of it may come back.
    fn give_up_old_data(&self, edit: &mut Edit) -> Result<()> {
        let holders = || edit.map.ledger.groups().filter(|(_, it)| it.has_shards());
        if let Some((group, _)) = holders().find(|(_, it)| it.health() == Health::Up) {
            return Err(old_group_is_there(edit, group));
        }
        let old: Vec<_> = holders().map(|(group, it)| (group.clone(), it.record.identity.clone())).collect();
        for (group, identity) in old.into_iter().filter(|(_, identity)| !identity.is_empty()) {
            edit.update_former(self.txn, &group, |former| former.banned.push(identity))?;
        }
        edit.map.ledger.forget_holders(&edit.map.config, &mut edit.clock);
        Ok(())
    }

    pub fn ack(&mut self, request: v1::AckRequest) -> Result<v1::Acked> {
        let mut edit = self.edit(&request.map)?;
        let Edit { map, clock, .. } = &mut edit;
        map.check_has_handoffs()?;
        let sender: Option<Name> = FromWire::from_wire(request.group)?;
        if request.incarnation != 0 {
            map.attached(sender.as_deref().unwrap_or_default(), request.incarnation)?;
        }
        let mut accepted = 0;
        let mut never_ordered = 0;
        let remembers_orders = map.mode == Mode::Durable && self.txn.level() >= Level::TWO;
        let mut claimed = false;
        let shards = map.info.shards;
        let is_current = |ack: &&v1::Ack| self.heard.is_none() || ack.shards.is_none_or(|it| it == shards);
        for v1::Ack { shard, epoch, step, error, .. } in request.acks.iter().filter(is_current) {
            let error = error.as_ref().map(|error| error.chars().take(MAX_ERROR_CHARS).collect::<String>());
            if *step == v1::Step::Follow as i32 {
                let is_own = request.incarnation != 0
                    && map.ledger.follow_addressee(*shard, *epoch) == sender.as_ref();
                accepted +=
                    u32::from(is_own && map.ledger.ack_follow(*shard, *epoch, error.as_deref(), clock));
                continue;
            }
            let step = Step::from_wire(*step)?;
            map.check_shard(*shard)?;
            // An acquire at epoch 0 answers no order. It is how a script claims a shard after a restore.
            if let (Some(group), 0, Step::Acquire) = (&sender, epoch, step) {
                let wins = map.ledger.group(group).is_some() && map.ledger.claim(group, *shard, clock.next());
                accepted += u32::from(wins);
                claimed |= wins;
                continue;
            }
            let addressee = map.ledger.addressee(*shard, *epoch, step);
            let Some(group) = addressee.filter(|&group| sender.as_ref().is_none_or(|it| it == group)) else {
                let is_late = addressee.is_none()
                    && map.ledger.entry(*shard).is_some_and(|it| it.may_have_ordered(*epoch, step));
                never_ordered += u32::from(remembers_orders && !is_late);
                continue;
            };
            if request.incarnation == 0
                && map.ledger.group(group).is_some_and(|it| it.record.incarnation != 0)
            {
                let problem = format!(
                    "has a process attached as group {group}, and only it can acknowledge its orders"
                );
                return Err(map.error(Code::Conflict, problem).into());
            }
            accepted += u32::from(map.ledger.ack(*shard, *epoch, step, error.as_deref(), clock));
        }
        if claimed {
            map.ledger.grant_claims(clock);
        }
        self.save(edit);
        Ok(v1::Acked { accepted, ignored: request.acks.len() as u32 - accepted, never_ordered })
    }

    /// With `restart`, ends the incarnation and keeps the group's assignment. Without it, takes the group out of the
    /// config, and ends the incarnation only if the group has nothing left to hand off.
    pub fn detach(&mut self, request: v1::DetachRequest) -> Result<v1::Standing> {
        let mut edit = self.edit(&request.map)?;
        edit.map.attached(&request.group, request.incarnation)?;
        let group = Name::new(&request.group)?;
        if !request.restart {
            self.remove_from_config(
                &mut edit,
                std::slice::from_ref(&group),
                false,
                &format!("{group} is stopping"),
            )?;
        }
        if request.restart && edit.map.mode == Mode::Leased {
            edit.revoke_all(&group, "its worker stopped for a restart");
        } else if request.restart {
            edit.map.ledger.stop_waiting_for(&group, &mut edit.clock);
        }
        let place = edit.map.ledger.group(&group).map_or(Place::Left, |group_state| group_state.place());
        if request.restart || place == Place::Left {
            edit.end_session(&group, place != Place::Left);
        }
        self.save(edit);
        Ok(v1::Standing { place: place.into(), ..Default::default() })
    }
}

fn old_group_is_there(edit: &Edit, group: &Name) -> Failure {
    let error = edit.map.error(Code::Conflict, format!("has not let go of the old group {group} yet"));
    error.with_help("stop all of the old groups, start all the restored ones, and wait for one lease").into()
}

/// Whether a process with restored data is the first of its map to come, and its group's old process has gone.
fn replaces_data(edit: &Edit, group: &Name, request: &v1::AttachRequest) -> bool {
    let ledger = &edit.map.ledger;
    let awaits_claims = || ledger.entries().any(|(_, entry)| entry.unclaimed);
    let is_first = match ledger.group(group) {
        Some(old) if old.health() == Health::Up || old.record.unreported => false,
        Some(old) => old.record.identity != request.identity && (old.has_shards() || !awaits_claims()),
        None => !awaits_claims(),
    };
    edit.map.mode == Mode::Durable && !request.resume && !request.holdings.is_empty() && is_first
}

/// Refuses a process whose data is not the group's current data, or whose group already has a live process. In a
/// durable map, a process with the same data may replace a live one.
fn check_may_attach(
    edit: &Edit,
    group: &Name,
    request: &v1::AttachRequest,
    former: &stored::FormerGroup,
    is_restored: bool,
) -> Result<()> {
    let map = &edit.map;
    let identity = &request.identity;
    let refuse = |code, problem: String, help: &str| Err(map.error(code, problem).with_help(help).into());
    if identity.len() > MAX_IDENTITY_BYTES {
        return Err(Error::invalid(format!("an identity is at most {MAX_IDENTITY_BYTES} bytes")).into());
    }
    if map.info.named && !request.features.iter().any(|it| it == FEATURE_NAMES) {
        let problem = "has named shards, and this worker does not know of those".to_owned();
        return refuse(
            Code::Invalid,
            problem,
            "upgrade its client library, or attach with the feature \"names\"",
        );
    }
    if map.ledger.inheritance(group).next().is_some() && !request.features.iter().any(|it| it == FEATURE_GROW)
    {
        let problem = format!("has grown, and this worker cannot divide the shards of group {group}");
        return refuse(Code::Invalid, problem, "start the worker that the group had before");
    }
    if request.map_id != 0 && request.map_id != map.info.id {
        let problem =
            format!("is not the map that the data of group {group} belongs to: it is another of that name");
        return refuse(
            Code::Forbidden,
            problem,
            "check --endpoints, or `shardwright restore` the controller",
        );
    }
    if former.banned.contains(identity) {
        let how = if edit.is_decided { "abandoned or replaced" } else { "abandoned" };
        let problem = format!("has {how} group {group} with this data, which is now out of date");
        return refuse(Code::Forbidden, problem, "start the group again on empty directories");
    }
    let Some(group_state) = map.ledger.group(group) else { return Ok(()) };
    let is_same_data =
        map.mode == Mode::Durable && !identity.is_empty() && *identity == group_state.record.identity;
    let is_bound =
        map.mode == Mode::Durable && !group_state.record.identity.is_empty() && group_state.has_shards();
    if is_bound && !is_same_data && !group_state.record.unreported {
        if is_restored && !request.resume {
            return Err(old_group_is_there(edit, group));
        }
        let problem =
            format!("has shards on group {group} with other data, so this process was wiped or is another");
        return refuse(
            Code::Forbidden,
            problem,
            "use another group name, or --learner to add a store node; only if the data is gone, `shardwright abandon` it",
        );
    }
    if group_state.health() == Health::Up && !is_same_data {
        let problem = format!("already has a process attached as group {group}");
        return refuse(
            Code::Conflict,
            problem,
            "try again when its lease has ended, or use another group name",
        );
    }
    Ok(())
}
