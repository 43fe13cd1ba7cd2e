//! What an archive is kept of.

use shardwright_replica::Node;

/// A running node.
pub trait Source: Send + Sync + 'static {
    fn node(&self) -> &Node;

    /// For a store group: a number that changes whenever a shard comes or goes, and is 0 while it has none.
    fn handoff_mark(&self) -> u64;
}
