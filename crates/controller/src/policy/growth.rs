//! When a map may grow, and what is remembered by shard number outside its ledger.

use itertools::Itertools;
use shardwright_placement::{Change, Growth, Name, Plan, some_of};
use shardwright_proto::{
    Code,
    model::{Health, Mode},
    v1,
};

use super::{
    edit::{Edit, Executor},
    returns::former_groups,
};
use crate::{failure::Result, ledger::GroupState, state::Map};

impl Executor<'_> {
    /// Call it before a plan is committed. It does nothing unless that grows the map.
    pub(super) fn prepare_growth(&self, edit: &mut Edit, plan: &Plan) -> Result<()> {
        let Some(growth) = plan.delta.growth else { return Ok(()) };
        check_may_grow(&edit.map)?;
        for former in former_groups(self.txn, &edit.map).collect::<Vec<_>>() {
            let (group, former) = former?;
            if !former.pins.is_empty() || !former.primaries.is_empty() {
                edit.update_former(self.txn, &group, |former| {
                    for shards in [&mut former.pins, &mut former.primaries] {
                        *shards = shards.iter().flat_map(|&shard| growth.children(shard)).collect();
                    }
                })?;
            }
        }
        Ok(())
    }

    /// The claims of an attaching group, by the map's present shards.
    ///
    /// A group whose data has more shards than the map shows that the controller was restored from before a growth. The
    /// map then grows again. A claim to a parent is one to each child: the group has handed none of them off, because it
    /// would have had to divide the parent first.
    pub(super) fn claims(&self, edit: &mut Edit, request: &v1::AttachRequest) -> Result<Vec<(u32, u64)>> {
        let shards = edit.map.info.shards;
        let is_durable = edit.map.mode == Mode::Durable && !edit.map.info.named;
        let own = Some(request.shards).filter(|&it| it > 0 && edit.is_decided && is_durable);
        if let Some(own) = own.filter(|&own| own > shards) {
            if !edit.map.ledger.entries().any(|(_, entry)| entry.unclaimed) {
                let problem =
                    format!("has {shards} shards, and the data of group {} has {own}", request.group);
                let help = format!("run `shardwright map grow {} --shards {own}`", edit.map.name);
                return Err(edit.map.error(Code::Conflict, problem).with_help(help).into());
            }
            let plan = edit.plan(&[Change::Grow(own)])?;
            edit.commit(plan, &format!("{} had grown before the restore", request.group));
        }
        let to = edit.map.info.shards;
        let growth = match own.filter(|&own| own < to) {
            Some(from) => Growth::checked(from, to).map_err(|it| edit.map.error(Code::Invalid, it))?,
            None => Growth { from: 1, to: 1 },
        };
        let known = request.holdings.iter().filter(|it| growth.factor() == 1 || it.shard < growth.from);
        // A number that was freed after the backup may since have gone to another name.
        let is_the_same = |it: &&v1::Holding| {
            !edit.is_decided
                || it.name.is_empty()
                || edit.map.shard_name(it.shard).is_some_and(|name| **name == it.name)
        };
        let latest = known.filter(is_the_same).map(|it| (it.shard, it.epoch)).into_grouping_map().max();
        let children =
            |(shard, epoch): (u32, u64)| growth.children(shard.min(u32::MAX - 1)).map(move |it| (it, epoch));
        Ok(latest.into_iter().sorted().flat_map(children).collect())
    }
}

fn check_may_grow(map: &Map) -> Result<()> {
    let groups = |is_wanted: &dyn Fn(&Name, &GroupState) -> bool| -> Vec<_> {
        map.ledger.groups().filter(|(name, it)| is_wanted(name, it)).map(|(name, _)| name).collect()
    };
    let unable = groups(&|_, it| it.health() != Health::Unattached && !it.record.grows);
    if !unable.is_empty() {
        let problem =
            format!("cannot grow, because these workers cannot divide a shard: {}", some_of(unable.iter()));
        let help = "restart each on this release: a service needs a `grow` method, and `shardwright worker` needs \
                    --can-grow in a durable map. A standalone store cannot grow";
        return Err(map.error(Code::Conflict, problem).with_help(help).into());
    }
    // An order names one parent, so nobody may be two growths behind.
    let behind = groups(&|name, _| map.ledger.inheritance(name).next().is_some());
    if !behind.is_empty() {
        let problem = format!(
            "cannot grow again until these have finished the last growth: {}",
            some_of(behind.iter())
        );
        let help = format!("wait with `shardwright status --wait{}`", map.flag());
        return Err(map.error(Code::Conflict, problem).with_help(help).into());
    }
    Ok(())
}
