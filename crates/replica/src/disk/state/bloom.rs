//! A Bloom filter with all the bits of a key in one word, which one thread fills while others ask it.
//!
//! It is far larger than the processor's cache. A usual filter would wait for memory once for each bit, and a shared one
//! cannot even begin the next key meanwhile.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ahash::RandomState;

const BITS_PER_KEY: u64 = 4;

/// With a key for each of its bytes, it is wrong about 3 or 4 in 100 new keys.
pub(super) struct Bloom {
    words: Vec<AtomicU64>,
    hasher: RandomState,
}

impl Bloom {
    pub fn new(bytes: u64) -> Self {
        Self { words: (0..bytes.div_ceil(8)).map(|_| 0.into()).collect(), hasher: RandomState::new() }
    }

    pub fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.hash_one(key)
    }

    /// The high half of the hash picks the word, and the low half the bits.
    fn place(&self, hash: u64) -> (&AtomicU64, u64) {
        let word = &self.words[(((hash >> 32) * self.words.len() as u64) >> 32) as usize];
        (word, (0..BITS_PER_KEY).fold(0, |bits, number| bits | 1 << ((hash >> (6 * number)) % 64)))
    }

    pub fn may_contain(&self, key: &[u8]) -> bool {
        let (word, bits) = self.place(self.hash(key));
        word.load(Relaxed) & bits == bits
    }

    /// Gives how many of them seemed new. Only one thread may call it at a time.
    pub fn insert(&self, hashes: impl IntoIterator<Item = u64>) -> u64 {
        let insert = |hash| {
            let (word, bits) = self.place(hash);
            let old = word.load(Relaxed);
            word.store(old | bits, Relaxed);
            u64::from(old & bits != bits)
        };
        hashes.into_iter().map(insert).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_filter_has_all_its_keys_and_few_others() {
        const KEYS: u64 = 1 << 16;
        let bloom = Bloom { hasher: RandomState::with_seeds(1, 2, 3, 4), ..Bloom::new(KEYS) };
        let key = |number: u64| format!("key:{number}").into_bytes();
        let insert = || bloom.insert((0..KEYS).map(|number| bloom.hash(&key(number))));
        assert!(insert() > KEYS * 98 / 100 && insert() == 0);
        let found =
            |numbers: std::ops::Range<u64>| numbers.filter(|&it| bloom.may_contain(&key(it))).count() as u64;
        assert!(found(0..KEYS) == KEYS && found(KEYS..2 * KEYS) < KEYS * 4 / 100);
    }
}
