//! A hash map for a [buffer](super::buffer), which only ever gains keys.
//!
//! A usual one moves all its entries whenever it doubles. With half a million that takes a tenth of a second, and every
//! write waits. Here the entries stay where they are, in blocks, and only a small index grows.

use ahash::RandomState;
use hashbrown::HashTable;

use super::versions::Versions;

const BLOCK_ENTRIES: usize = 512;

#[derive(Default)]
pub(super) struct KeyMap {
    index: HashTable<Slot>,
    /// In the order that they were added.
    blocks: Vec<Vec<Versions>>,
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

impl KeyMap {
    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// The entry that was added after so many others.
    pub fn at(&self, place: usize) -> &Versions {
        &self.blocks[place / BLOCK_ENTRIES][place % BLOCK_ENTRIES]
    }

    pub fn at_mut(&mut self, place: usize) -> &mut Versions {
        &mut self.blocks[place / BLOCK_ENTRIES][place % BLOCK_ENTRIES]
    }

    pub fn hash(&self, key: &[u8]) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    /// Brings the entries with these hashes into the processor's cache. Each pass reads one step further, and no read in it
    /// depends on another, so they wait for memory side by side.
    pub fn prefetch(&self, hashes: &[u32]) {
        let slot = |&hash| self.index.find(widened(hash), |slot| slot.hash == hash);
        let places: Vec<_> = hashes.iter().filter_map(slot).map(|slot| slot.place as usize).collect();
        self.prefetch_places(places.into_iter());
    }

    pub fn prefetch_places(&self, places: impl Iterator<Item = usize>) {
        places.for_each(|place| self.at(place).touch());
    }

    pub fn place_of(&self, hash: u32, key: &[u8]) -> Option<usize> {
        let is_it = |slot: &Slot| slot.hash == hash && self.at(slot.place as usize).newest.key() == key;
        self.index.find(widened(hash), is_it).map(|slot| slot.place as usize)
    }

    /// Its key must be new.
    pub fn add(&mut self, hash: u32, versions: Versions) {
        let place = self.len();
        if place.is_multiple_of(BLOCK_ENTRIES) {
            self.blocks.push(Vec::with_capacity(BLOCK_ENTRIES));
        }
        self.blocks[place / BLOCK_ENTRIES].push(versions);
        self.index
            .insert_unique(widened(hash), Slot { hash, place: place as u32 }, |slot| widened(slot.hash));
    }
}

#[cfg(test)]
mod tests {
    use super::{super::shared_row::SharedRow, *};

    #[test]
    fn each_key_keeps_its_place_even_if_another_has_its_hash() {
        let mut map = KeyMap::default();
        let keys = || (0..3 * BLOCK_ENTRIES).map(|number| number.to_string().into_bytes()).enumerate();
        let hash = |key: &[u8]| u32::from(key[0]);
        for (_, key) in keys() {
            assert_eq!(map.place_of(hash(&key), &key), None);
            map.add(hash(&key), Versions::new(0, SharedRow::new(&key, None)));
        }
        assert!(
            keys().all(|(place, key)| map.place_of(hash(&key), &key) == Some(place)
                && map.at(place).newest.key() == key)
        );
    }
}
