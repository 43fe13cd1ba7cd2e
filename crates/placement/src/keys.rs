//! From a key to its shard. `docs/api.md` specifies this for other languages, with test vectors.

use std::ops::Range;

use crc::{CRC_16_XMODEM, Crc};

/// A shard's number within its map, counted from 0.
pub type Shard = u32;

/// The number of Redis Cluster slots.
pub const SLOTS: u32 = 16_384;

static CRC16: Crc<u16> = Crc::<u16>::new(&CRC_16_XMODEM);

/// The shard of `key` in a map of `shards` shards.
///
/// Up to 16,384 shards this follows the key's Redis Cluster slot, so that it holds for the store's maps.
/// Larger maps need more than a slot's 14 bits and use CRC-32.
pub fn shard_of_key(key: &[u8], shards: u32) -> Shard {
    if shards <= SLOTS {
        return shard_of_slot(slot_of_key(key), shards);
    }
    ((u64::from(crc32fast::hash(hashed_part(key))) * u64::from(shards)) >> 32) as Shard
}

/// The Redis Cluster slot of `key`.
pub fn slot_of_key(key: &[u8]) -> u16 {
    CRC16.checksum(hashed_part(key)) % SLOTS as u16
}

/// The shard that `slot` lies in, in a map of at most 16,384 shards.
pub fn shard_of_slot(slot: u16, shards: u32) -> Shard {
    u32::from(slot) * shards / SLOTS
}

/// The slots that lie in `shard`, in a map of at most 16,384 shards.
pub fn slots_of_shard(shard: Shard, shards: u32) -> Range<u16> {
    let first = |shard: Shard| (shard * SLOTS).div_ceil(shards) as u16;
    first(shard)..first(shard + 1)
}

/// The hash tag, which is the text between the first `{` and the next `}` unless that is empty; or else the key.
fn hashed_part(key: &[u8]) -> &[u8] {
    let tag = key.iter().position(|&b| b == b'{').and_then(|open| {
        let rest = &key[open + 1..];
        Some(&rest[..rest.iter().position(|&b| b == b'}')?])
    });
    tag.filter(|tag| !tag.is_empty()).unwrap_or(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_and_shards_are_inverse() {
        for shards in [1, 3, 10, 256, 10_000, SLOTS] {
            let slots =
                (0..shards).flat_map(|shard| slots_of_shard(shard, shards).map(move |slot| (slot, shard)));
            assert!(slots.eq((0..SLOTS as u16).map(|slot| (slot, shard_of_slot(slot, shards)))));
        }
    }
}
