//! Keeps a node from starting among nodes that it cannot share a cluster with.

use futures::future::join_all;

use crate::{caller::Caller, error::Fault, level::Level, pb, settings::Settings, status::NodeId};

/// This release does not share a cluster at level 1 with an earlier one. `members` are the others that the disk knows.
pub(crate) async fn check(
    caller: &Caller,
    settings: &Settings,
    members: impl Iterator<Item = (NodeId, String)>,
) -> Result<(), Fault> {
    let ask = async |(id, address): (NodeId, String)| {
        let theirs = caller.hello(id, &address, pb::Hello::default()).await.ok()?;
        (Level::new(theirs.level) == Level::ONE && Level::new(theirs.max_level) < settings.max_level)
            .then_some(id)
    };
    let earlier = join_all(members.map(ask)).await.into_iter().flatten().next();
    earlier.map_or(Ok(()), |id| Err(Fault::LevelOne(id)))
}
