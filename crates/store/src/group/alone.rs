//! A standalone store that has no controller. Its one shard never moves, so its leader grants it to itself.

use std::convert::Infallible;

use crate::{
    node::StoreNode,
    pb::{Binding, command::Kind, transition::Step},
};

/// Serves the shard of a new group, or of one that was restored.
pub(super) async fn take_the_shard(node: &StoreNode) -> Infallible {
    loop {
        let state = node.published.latest().state.clone();
        let step = match state.shards.first() {
            None => node.command(Kind::Bind(Binding { map_id: 0, shards: 1, standalone: true })).await,
            Some(shard) if shard.serving == 0 => node.step(1, 0, shard.epoch + 1, Step::Acquire(false)).await,
            Some(_) => return std::future::pending().await,
        };
        if let Err(error) = step {
            tracing::warn!(error, "the store is not serving yet");
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    }
}
