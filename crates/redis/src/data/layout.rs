//! Where everything is stored. Numbers are big-endian, so that keys sort as they do.

use std::ops::Range;

use shardwright_placement::keys::slot_of_key;
use xxhash_rust::xxh3::xxh3_64;

/// `Meta`.
pub const META: &[u8] = &[1];
/// Then the shard's number: `Shard`.
pub const SHARDS: &[u8] = &[2];
/// `Topology`.
pub const TOPOLOGY: &[u8] = &[3];
/// Then the area's number: the key within it from which rows remain.
pub const DROPPED: &[u8] = &[4];
/// Then the area's number and a [`RowKind`].
pub const AREAS: &[u8] = &[5];
/// Level 2. Then the shard's number: the number of the next chunk for its staged copy.
const NEXT_CHUNKS: &[u8] = &[6];
/// Level 2. Then a script's SHA-1, in hexadecimal: `Script`.
pub const SCRIPTS: &[u8] = &[7];
/// Level 3. `Head`.
pub const HEAD: &[u8] = &[8];
/// Level 3. Then a library's name: `Library`.
pub const LIBRARIES: &[u8] = &[9];
/// Level 3. `ChainEnds`.
pub const CHAIN_ENDS: &[u8] = &[10];
pub const AREA_PREFIX_BYTES: usize = 9;

/// The kinds of row in an area.
#[derive(Clone, Copy)]
pub enum RowKind {
    /// `Stats`. In a standalone store, each database also has its number of keys under its number plus one.
    Stats = 1,
    /// By position and key: `Record`.
    Keys = 2,
    /// By object id, and then by piece number, by position and field, or by [`PAGES`], tree and page.
    Objects = 3,
    /// By deadline and key: nothing or, if that deadline is a field's, the key's own.
    Expiries = 4,
    /// By object id: the key within the object from which rows remain.
    Unlinked = 5,
    /// By a few bits of a key's hash: `Deletions`.
    Deletions = 6,
    /// Level 3. By the position that a run of slots ends at: the position from which its keys remain.
    Departed = 7,
}

/// A position fits in a SCAN cursor that even a double can hold: a slot, and this many bits of hash.
pub const HASH_BITS: u32 = 38;
/// It sorts after the position of any field.
pub const PAGES: u8 = 0xff;
const DELETION_BUCKETS: u64 = 1024;
/// A standalone store has all its keys in one area.
const STANDALONE_DELETION_BUCKETS: u64 = 8192;

pub fn shard(number: u32) -> Vec<u8> {
    [SHARDS, &number.to_be_bytes()].concat()
}

pub fn next_chunk(shard: u32) -> Vec<u8> {
    [NEXT_CHUNKS, &shard.to_be_bytes()].concat()
}

/// Level 3. `Cursor`, for the same copy.
pub fn copy_cursor(shard: u32) -> Vec<u8> {
    [NEXT_CHUNKS, &shard.to_be_bytes(), &[0]].concat()
}

pub fn dropped(area: u64) -> Vec<u8> {
    [DROPPED, &area.to_be_bytes()].concat()
}

pub fn in_area(area: u64, key: &[u8]) -> Vec<u8> {
    [AREAS, &area.to_be_bytes(), key].concat()
}

/// A row of `kind`, under a number and then any bytes.
pub fn row(area: u64, kind: RowKind, number: u64, rest: &[u8]) -> Vec<u8> {
    let mut row = Vec::with_capacity(AREA_PREFIX_BYTES + 1 + 8 + rest.len());
    for part in [AREAS, &area.to_be_bytes(), &[kind as u8], &number.to_be_bytes(), rest] {
        row.extend_from_slice(part);
    }
    row
}

/// The number and the rest of a key that [`row`] made.
pub fn split(key: &[u8]) -> (u64, &[u8]) {
    let (front, rest) = key.split_at((AREA_PREFIX_BYTES + 1 + 8).min(key.len()));
    (front.last_chunk().map_or(0, |number| u64::from_be_bytes(*number)), rest)
}

pub fn parts(key: &bytes::Bytes) -> (u64, bytes::Bytes) {
    let (number, rest) = split(key);
    (number, key.slice_ref(rest))
}

pub fn page(area: u64, tree: &crate::pb::Tree, page: u64) -> Vec<u8> {
    let mut rest = [PAGES; 17];
    rest[1..9].copy_from_slice(&tree.number.to_be_bytes());
    rest[9..].copy_from_slice(&page.to_be_bytes());
    row(area, RowKind::Objects, tree.object, &rest)
}

pub fn field_position(field: &[u8]) -> u64 {
    xxh3_64(field) >> (64 - HASH_BITS)
}

pub fn key_position(key: &[u8]) -> u64 {
    (u64::from(slot_of_key(key)) << HASH_BITS) | field_position(key)
}

/// The positions of the keys in `slots`.
pub fn positions(slots: &Range<u16>) -> Range<u64> {
    u64::from(slots.start) << HASH_BITS..u64::from(slots.end) << HASH_BITS
}

/// In a standalone store a key is stored after the number of its database.
pub fn stored_key(database: Option<u8>, key: &bytes::Bytes) -> bytes::Bytes {
    database.map_or_else(|| key.clone(), |database| [&[database], &key[..]].concat().into())
}

/// There, the database stands in for the slot.
pub fn position_in_database(stored: &[u8]) -> u64 {
    (u64::from(stored.first().copied().unwrap_or(0)) << HASH_BITS) | field_position(stored)
}

/// The stored key that a row is the record of, if it is one.
pub fn key_of(row: &[u8]) -> Option<&[u8]> {
    let is_record = row.starts_with(AREAS) && row.get(AREA_PREFIX_BYTES) == Some(&(RowKind::Keys as u8));
    row.get(AREA_PREFIX_BYTES + 1 + 8..).filter(|_| is_record)
}

pub fn database_keys(area: u64, database: u8) -> Vec<u8> {
    row(area, RowKind::Stats, u64::from(database) + 1, &[])
}

pub fn deletions(area: u64, key: &[u8], is_standalone: bool) -> Vec<u8> {
    row(
        area,
        RowKind::Deletions,
        xxh3_64(key) % if is_standalone { STANDALONE_DELETION_BUCKETS } else { DELETION_BUCKETS },
        &[],
    )
}
