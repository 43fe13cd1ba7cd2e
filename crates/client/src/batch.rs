//! Changes that are made together.

use std::collections::BTreeMap;

use shardwright_placement::{Group, Rule};
use shardwright_proto::v1::{
    self,
    change::{self, Kind},
};

/// Changes that make one version, with at most one rebalance. Their order does not matter, and if one is refused
/// then all are. Pass it to [`Map::apply`](crate::Map::apply) or [`Map::plan`](crate::Map::plan).
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Batch {
    pub(crate) changes: Vec<v1::Change>,
    pub(crate) options: v1::ChangeOptions,
}

impl Batch {
    /// A batch with no changes.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, kind: Kind) -> Self {
        self.changes.push(v1::Change { kind: Some(kind) });
        self
    }

    /// Adds a group. One that is already there as given is ignored.
    pub fn join(self, name: impl Into<String>, group: Group) -> Self {
        self.with(Kind::Join(change::Join { groups: [(name.into(), (&group).into())].into() }))
    }

    /// Removes a group. An unknown one is ignored.
    pub fn leave(self, group: impl Into<String>) -> Self {
        self.with(Kind::Leave(change::Leave { groups: vec![group.into()] }))
    }

    /// Reassigns one shard. A later rebalance may undo that.
    pub fn move_shard(self, shard: u32, group: impl Into<String>) -> Self {
        self.with(Kind::Move(change::Move { shard, group: group.into(), pin: false, name: String::new() }))
    }

    /// Reassigns one shard, and keeps it there until it is unpinned or its group leaves or drains.
    pub fn pin(self, shard: u32, group: impl Into<String>) -> Self {
        self.with(Kind::Move(change::Move { shard, group: group.into(), pin: true, name: String::new() }))
    }

    /// Ends a shard's pin.
    pub fn unpin(self, shard: u32) -> Self {
        self.with(Kind::Unpin(shard))
    }

    /// Changes a group's servers, its weight, or both. A new weight rebalances, and weight 0 drains the group.
    pub fn update(self, group: impl Into<String>, servers: Option<Vec<String>>, weight: Option<u32>) -> Self {
        self.update_with_zone(group, servers, weight, None)
    }

    /// As [`Batch::update`], and also changes the group's zone if one is given. An empty one is no zone.
    pub fn update_with_zone(
        self,
        group: impl Into<String>,
        servers: Option<Vec<String>>,
        weight: Option<u32>,
        zone: Option<String>,
    ) -> Self {
        let servers = servers.map(|servers| v1::Servers { servers });
        self.with(Kind::Update(change::Update {
            group: group.into(),
            weight,
            servers,
            zone,
            ..Default::default()
        }))
    }

    /// Sets some of a group's labels. An empty value removes one. Shards move if a rule calls for it.
    pub fn label(
        self,
        group: impl Into<String>,
        labels: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let labels: BTreeMap<_, _> =
            labels.into_iter().map(|(label, value)| (label.into(), value.into())).collect();
        if labels.is_empty() {
            return self;
        }
        self.with(Kind::Update(change::Update { group: group.into(), labels, ..Default::default() }))
    }

    /// Adds a rule for where shards may go, or replaces the one of that name. It is refused if it cannot be met.
    pub fn add_rule(self, name: impl Into<String>, rule: &Rule) -> Self {
        self.with(Kind::Rules(change::Rules { add: [(name.into(), rule.into())].into(), remove: Vec::new() }))
    }

    /// Removes a rule. An unknown one is ignored.
    pub fn remove_rule(self, name: impl Into<String>) -> Self {
        self.with(Kind::Rules(change::Rules { remove: vec![name.into()], ..Default::default() }))
    }

    /// Divides each shard so that there are `shards`, a multiple of the number now. No key changes group. It must be
    /// the batch's only change, and cannot be reverted.
    pub fn grow(self, shards: u32) -> Self {
        self.with(Kind::Grow(shards))
    }

    /// Sets how many standbys each shard has, from 0 to 4.
    pub fn standbys(self, count: u32) -> Self {
        self.with(Kind::Standbys(count))
    }

    /// Adds shards to a named map: on `group`, or else on the groups that are furthest under their share. A name that
    /// exists is ignored.
    pub fn add_shards(self, names: impl IntoIterator<Item = impl Into<String>>, group: Option<&str>) -> Self {
        let (add, group) =
            (names.into_iter().map(Into::into).collect(), group.unwrap_or_default().to_owned());
        self.with(Kind::Shards(change::Shards { add, group, remove: Vec::new() }))
    }

    /// Removes shards from a named map. Their holders release and drop them. An unknown name is ignored.
    pub fn remove_shards(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let remove = names.into_iter().map(Into::into).collect();
        self.with(Kind::Shards(change::Shards { remove, ..Default::default() }))
    }

    /// Lets shards that have data be removed from a durable map.
    pub fn accept_data_loss(mut self) -> Self {
        self.options.accept_data_loss = true;
        self
    }

    /// [`Batch::move_shard`], or with `pin` [`Batch::pin`], for a shard of a named map.
    pub fn move_named(self, name: impl Into<String>, group: impl Into<String>, pin: bool) -> Self {
        self.with(Kind::Move(change::Move { shard: u32::MAX, group: group.into(), pin, name: name.into() }))
    }

    /// [`Batch::unpin`], for a shard of a named map.
    pub fn unpin_named(self, name: impl Into<String>) -> Self {
        self.with(Kind::UnpinName(name.into()))
    }

    /// Evens out the map.
    pub fn rebalance(self) -> Self {
        self.with(Kind::Rebalance(change::Rebalance {}))
    }

    /// Goes back to an older version, as a new one. The batch's other changes apply on top.
    pub fn revert(self, version: u64) -> Self {
        self.with(Kind::Revert(version))
    }

    /// Refuses the batch unless `version` is the newest.
    pub fn if_version(mut self, version: u64) -> Self {
        self.options.if_version = Some(version);
        self
    }

    /// Refuses the batch if the map was restored or recreated since `generation` was read.
    pub fn if_generation(mut self, generation: u64) -> Self {
        self.options.if_generation = Some(generation);
        self
    }

    /// Says why, for the history.
    pub fn reason(mut self, reason: impl Into<String>) -> Self {
        self.options.reason = reason.into();
        self
    }

    /// Refuses a likely mistake: leaving a group that the map never had, or joining a group with no servers when it is
    /// registered with another map.
    pub fn strict(mut self) -> Self {
        self.options.strict = true;
        self
    }
}
