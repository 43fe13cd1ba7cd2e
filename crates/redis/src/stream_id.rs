//! The id of a stream's entry.

use std::fmt;

use bytes::Bytes;

/// Milliseconds in the high half, and a sequence number in the low.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(pub u128);

impl Id {
    pub const MAX: Self = Self(u128::MAX);

    pub fn new(millis: u64, sequence: u64) -> Self {
        Self(u128::from(millis) << 64 | u128::from(sequence))
    }

    pub fn millis(self) -> u64 {
        (self.0 >> 64) as u64
    }

    pub fn next(self) -> Option<Self> {
        self.0.checked_add(1).map(Self)
    }

    pub fn key(self) -> Bytes {
        self.0.to_be_bytes().to_vec().into()
    }

    pub fn of(key: &[u8]) -> Self {
        Self(key.first_chunk().map_or(0, |bytes| u128::from_be_bytes(*bytes)))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.millis(), self.0 as u64)
    }
}
