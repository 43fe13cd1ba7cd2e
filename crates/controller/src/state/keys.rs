//! The keys of the controller's rows. Numbers are big-endian, so that keys sort in numeric order.
//!
//! Each comment says what follows the prefix in the key, and which protobuf message the row holds.

use shardwright_placement::Shard;

/// The whole key. Holds `Meta`.
pub(crate) const META: &[u8] = &[1];
/// Followed by the map's name. Holds `Map`.
pub(crate) const MAPS: &[u8] = &[2];
/// Followed by the map's number and a [`RowKind`].
const MAP_ROWS: &[u8] = &[3];
/// Followed by the client's id. Holds `Retry`.
const RETRIES: &[u8] = &[4];
/// Followed by a time and the client's id. Holds nothing. Each `Retry` has one, timed at or before its expiry.
pub(crate) const RETRY_EXPIRIES: &[u8] = &[5];
/// Followed by a position in the queue of garbage. Holds `Garbage`.
const GARBAGE: &[u8] = &[6];

/// The kinds of row that a map has.
#[derive(Clone, Copy)]
pub(crate) enum RowKind {
    /// Followed by the version, inverted so that a forward scan finds the latest at or before it. Holds `Config`.
    Checkpoints = 1,
    /// Followed by the version. Holds `Event`.
    Events = 2,
    /// Followed by the shard. Holds `Shard`.
    Shards = 3,
    /// Followed by the group's name. Holds `GroupRecord`.
    Groups = 4,
    /// Followed by the group's name. Holds `FormerGroup`.
    FormerGroup = 5,
    /// Followed by the shard, and a byte for the place in its ring. Holds `HolderChange`.
    Holders = 6,
}

pub(crate) fn map(name: &str) -> Vec<u8> {
    [MAPS, name.as_bytes()].concat()
}

pub(crate) fn map_rows(number: u64) -> Vec<u8> {
    [MAP_ROWS, &number.to_be_bytes()].concat()
}

pub(crate) fn row(number: u64, kind: RowKind, key: &[u8]) -> Vec<u8> {
    [MAP_ROWS, &number.to_be_bytes(), &[kind as u8], key].concat()
}

pub(crate) fn checkpoint(number: u64, version: u64) -> Vec<u8> {
    row(number, RowKind::Checkpoints, &(!version).to_be_bytes())
}

pub(crate) fn event(number: u64, version: u64) -> Vec<u8> {
    row(number, RowKind::Events, &version.to_be_bytes())
}

pub(crate) fn shard(number: u64, shard: Shard) -> Vec<u8> {
    row(number, RowKind::Shards, &shard.to_be_bytes())
}

pub(crate) fn retry(client: &[u8]) -> Vec<u8> {
    [RETRIES, client].concat()
}

pub(crate) fn retry_expiry(time: u64, client: &[u8]) -> Vec<u8> {
    [RETRY_EXPIRIES, &time.to_be_bytes(), client].concat()
}

pub(crate) fn garbage(number: u64) -> Vec<u8> {
    [GARBAGE, &number.to_be_bytes()].concat()
}
