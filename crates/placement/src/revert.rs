//! The config that a revert starts from.

use crate::{
    config::Config,
    new_shards,
    seats::{NOBODY, ShardEntry},
};

/// The `old` config, with the shards that exist now. A revert neither brings back a removed shard nor removes one.
///
/// A shard that is newer than `old` stays on its primary if `old` has that group.
pub(crate) fn to(old: &Config, current: &Config) -> Config {
    let mut config = old.clone();
    let is_same = |shard| old.shard_name(shard) == current.shard_name(shard);
    let renamed: Vec<_> = match current.is_named() {
        true => (0..old.shard_count().max(current.shard_count())).filter(|&shard| !is_same(shard)).collect(),
        false => return config,
    };
    renamed.iter().filter(|&&shard| old.has_shard(shard)).for_each(|&shard| config.remove_shard(shard));
    let mut newer = Vec::new();
    for shard in renamed {
        let Some(name) = current.shard_name(shard) else { continue };
        config.add_shard(shard, name.clone());
        let slot = current.target(shard).and_then(|group| config.slot_of(group)).unwrap_or(NOBODY);
        config.seats.set(shard, ShardEntry::new(slot, false));
        newer.push(shard);
    }
    new_shards::place(&mut config, &newer);
    config
}
