//! A hash map for a [buffer](super::buffer), which only ever gains keys.
//!
//! A usual one moves all its entries whenever it doubles. With half a million that takes a tenth of a second, and every
//! write waits. Here the entries stay where they are, in blocks, and only a small index grows.

use ahash::RandomState;
use bytes::{Bytes, BytesMut};
use hashbrown::HashTable;

const BLOCK_ENTRIES: usize = 512;
/// Keys are copied side by side into blocks of this size.
const KEY_BLOCK_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct KeyMap<V> {
    index: HashTable<Slot>,
    /// In the order that they were added.
    blocks: Vec<Vec<(Bytes, V)>>,
    key_block: BytesMut,
    hasher: RandomState,
}

struct Slot {
    /// So that the index can grow without reading any key.
    hash: u32,
    place: u32,
}

/// The index goes by both the highest bits of a hash and the lowest.
fn widened(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl<V: Default> KeyMap<V> {
    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// The entry that was added after so many others.
    pub fn at(&self, place: usize) -> &(Bytes, V) {
        &self.blocks[place / BLOCK_ENTRIES][place % BLOCK_ENTRIES]
    }

    pub fn value_at(&mut self, place: usize) -> &mut V {
        &mut self.blocks[place / BLOCK_ENTRIES][place % BLOCK_ENTRIES].1
    }

    fn find(&self, hash: u32, key: &[u8]) -> Option<usize> {
        let is_it = |slot: &Slot| slot.hash == hash && self.at(slot.place as usize).0 == key;
        self.index.find(widened(hash), is_it).map(|slot| slot.place as usize)
    }

    pub fn get(&self, key: &[u8]) -> Option<&V> {
        self.find(self.hasher.hash_one(key) as u32, key).map(|place| &self.at(place).1)
    }

    /// The place of `key`, which is added with the default value if it is new.
    pub fn place_for(&mut self, key: &[u8]) -> usize {
        let hash = self.hasher.hash_one(key) as u32;
        self.find(hash, key).unwrap_or_else(|| self.add(hash, key))
    }

    fn add(&mut self, hash: u32, key: &[u8]) -> usize {
        let place = self.len();
        if place.is_multiple_of(BLOCK_ENTRIES) {
            self.blocks.push(Vec::with_capacity(BLOCK_ENTRIES));
        }
        if self.key_block.capacity() < key.len() {
            self.key_block = BytesMut::with_capacity(KEY_BLOCK_BYTES.max(key.len()));
        }
        self.key_block.extend_from_slice(key);
        self.blocks[place / BLOCK_ENTRIES].push((self.key_block.split().freeze(), V::default()));
        self.index
            .insert_unique(widened(hash), Slot { hash, place: place as u32 }, |slot| widened(slot.hash));
        place
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_keeps_its_place_and_its_value_even_if_another_has_its_hash() {
        let mut map = KeyMap::<usize>::default();
        let keys = || {
            (0..3 * BLOCK_ENTRIES).map(|number| (number, number.to_string().repeat(number % 50 + 1) + "."))
        };
        for (number, key) in keys().chain(keys()) {
            assert_eq!(map.place_for(key.as_bytes()), number);
            *map.value_at(number) += number;
        }
        assert!(keys().all(|(number, key)| map.get(key.as_bytes()) == Some(&(2 * number))));
        assert!(keys().all(|(number, key)| map.at(number).0 == key));

        let place = map.add(7, b"one");
        assert_eq!((map.find(7, b"one"), map.find(7, b"other")), (Some(place), None));
    }
}
