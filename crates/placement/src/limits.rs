//! The stated limits of a map.

/// Shards in a map.
pub const MAX_SHARDS: u32 = 1 << 20;
/// Groups in a map.
pub const MAX_GROUPS: usize = 1 << 16;
/// Servers in a group.
pub const MAX_SERVERS: usize = 64;
/// Bytes in one server address.
pub const MAX_SERVER_BYTES: usize = 512;
/// Bytes in all the server addresses of a map. With the limits above, a config always fits in a message.
pub const MAX_MAP_SERVER_BYTES: usize = 64 << 20;
/// Characters in a name.
pub const MAX_NAME_CHARS: usize = 128;
/// Standbys of a shard.
pub const MAX_STANDBYS: u32 = 4;
/// Shards that one change adds or removes.
pub const MAX_SHARDS_CHANGED: usize = 50_000;
/// Labels of a group.
pub const MAX_LABELS: usize = 16;
/// Rules in a map.
pub const MAX_RULES: usize = 256;
/// Names, prefixes and ranges in a rule.
pub const MAX_RULE_ITEMS: usize = 10_000;
/// Shards that a map's rules keep apart, all together.
pub const MAX_APART_SHARDS: usize = 1024;
/// Groups in a map that has rules.
pub const MAX_GROUPS_WITH_RULES: usize = 2048;
