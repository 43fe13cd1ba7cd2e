//! The keys of the controller's rows. Numbers are big-endian, so that keys sort in numeric order.
//!
//! Each comment says what follows the prefix in the key, and which protobuf message the row holds.

use shardwright_placement::Shard;

/// The whole key. Holds `Meta`.
pub(super) const META: &[u8] = &[1];
/// Followed by the map's name. Holds `Map`.
pub(super) const MAPS: &[u8] = &[2];
/// Followed by the map's number and a [`RowKind`].
const MAP_ROWS: &[u8] = &[3];
/// Followed by the client's id. Holds `Retry`.
const RETRIES: &[u8] = &[4];
/// Followed by a time and the client's id. Holds nothing. Each `Retry` has one, timed at or before its expiry.
pub(super) const RETRY_EXPIRIES: &[u8] = &[5];
/// Followed by a position in the queue of garbage. Holds `Garbage`.
const GARBAGE: &[u8] = &[6];

/// The kinds of row that a map has.
#[derive(Clone, Copy)]
pub(super) enum RowKind {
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
}

pub(super) fn map(name: &str) -> Vec<u8> {
    [MAPS, name.as_bytes()].concat()
}

pub(super) fn map_rows(number: u64) -> Vec<u8> {
    [MAP_ROWS, &number.to_be_bytes()].concat()
}

pub(super) fn row(number: u64, kind: RowKind, key: &[u8]) -> Vec<u8> {
    [MAP_ROWS, &number.to_be_bytes(), &[kind as u8], key].concat()
}

pub(super) fn checkpoint(number: u64, version: u64) -> Vec<u8> {
    row(number, RowKind::Checkpoints, &(!version).to_be_bytes())
}

pub(super) fn event(number: u64, version: u64) -> Vec<u8> {
    row(number, RowKind::Events, &version.to_be_bytes())
}

pub(super) fn shard(number: u64, shard: Shard) -> Vec<u8> {
    row(number, RowKind::Shards, &shard.to_be_bytes())
}

pub(super) fn retry(client: &[u8]) -> Vec<u8> {
    [RETRIES, client].concat()
}

pub(super) fn retry_expiry(time: u64, client: &[u8]) -> Vec<u8> {
    [RETRY_EXPIRIES, &time.to_be_bytes(), client].concat()
}

pub(super) fn garbage(number: u64) -> Vec<u8> {
    [GARBAGE, &number.to_be_bytes()].concat()
}
