//! Finds the controller's map for this group, and checks that it is the one that the group's data belongs to.

use shardwright_client::{Batch, Client, Code, Group, Map, Mode, NewMap};
use shardwright_placement::keys::SLOTS;

use crate::{node::StoreNode, pb::Binding};

const DEFAULT_SHARDS: u32 = 256;

/// Why a group is not attached to the controller.
#[derive(Debug, thiserror::Error)]
pub(super) enum AttachError {
    /// The group tries again, and goes on serving its shards meanwhile.
    #[error("{0}")]
    Retry(String),
    /// The node stops.
    #[error("{0}")]
    Fatal(String),
}

impl From<shardwright_client::Error> for AttachError {
    fn from(error: shardwright_client::Error) -> Self {
        Self::Retry(error.message)
    }
}

/// Creates the map if neither it nor any data of this group exists yet.
pub(super) async fn find_map(node: &StoreNode, controller: &Client) -> Result<Binding, AttachError> {
    let name = &*node.settings.map;
    let standalone = node.settings.standalone;
    let bound = node.published.latest().state.meta.binding;
    let info = match controller.map(name).info().await {
        Err(error) if error.code == Code::NotFound && bound.is_none() => {
            match controller
                .create_map(NewMap::new(name, if standalone { 1 } else { DEFAULT_SHARDS }, Mode::Durable))
                .await
            {
                Err(error) if error.code == Code::Conflict => controller.map(name).info().await,
                created => created,
            }
        }
        found => found,
    };
    let found = info.as_ref().map(|info| Binding { map_id: info.id, shards: info.shards, standalone });
    let is_another_map = found.map_or_else(
        |error| error.code == Code::NotFound,
        |found| Some(found) != bound.map(|it| Binding { shards: found.shards, ..it }),
    );
    if bound.is_some() && is_another_map {
        return Err(AttachError::Retry(format!(
            "this controller does not have the map {name} that the group's data belongs to. Check --endpoints, or \
             `shardwright restore` the controller"
        )));
    }
    match info? {
        info if info.named => Err(AttachError::Fatal(format!(
            "a store hashes its keys, and {name} is a named map. Choose another --map"
        ))),
        info if standalone && info.shards != 1 => Err(AttachError::Fatal(format!(
            "a standalone store needs a map of its own, with one shard, and {name} has {}. Choose another --map",
            info.shards
        ))),
        info if info.mode == Mode::Durable && info.shards <= SLOTS => {
            Ok(Binding { map_id: info.id, shards: info.shards, standalone })
        }
        info => Err(AttachError::Fatal(format!(
            "a store needs a durable map of at most {SLOTS} shards, and {name} is a {} map of {}. Choose another --map",
            info.mode, info.shards
        ))),
    }
}

/// The first group of a standalone store takes its one shard without waiting for an operator.
pub(super) async fn join_if_first(
    node: &StoreNode,
    map: &Map,
    servers: &[String],
) -> Result<(), AttachError> {
    if !node.settings.standalone || map.info().await?.version > 0 {
        return Ok(());
    }
    let join = Batch::new().join(&*node.settings.group, Group::new(servers)).if_version(0);
    match map.apply(join.reason("the first group of a standalone store")).await {
        Err(error) if error.code == Code::Forbidden => {
            tracing::warn!(%error, "this group may not join its map; `shardwright join` it")
        }
        joined => drop(joined?),
    }
    Ok(())
}
