//! A row in memory, which the buffers and the cache share.
//!
//! Among many rows, most of a lookup's time goes in waiting for memory. So the key, the value and the count of their
//! holders are in one allocation, and comparing the key brings in the rest.

use std::{iter, sync::Arc};

use bytes::{BufMut, Bytes};

/// The key's length in two bytes, and whether the row exists.
const HEADER_BYTES: usize = 3;

/// A key with its value, or with its deletion.
#[derive(Clone)]
pub(super) struct SharedRow(Arc<[u8]>);

impl SharedRow {
    /// It copies both, because a slice would keep the whole message or block that it came in alive.
    pub fn new(key: &[u8], value: Option<&[u8]>) -> Self {
        let mut packed: Arc<[u8]> =
            iter::repeat_n(0, HEADER_BYTES + key.len() + value.map_or(0, <[u8]>::len)).collect();
        let mut rest = Arc::make_mut(&mut packed);
        rest.put_u16(key.len().try_into().expect("a row's key is under 64 KiB"));
        rest.put_u8(value.is_some().into());
        rest.put_slice(key);
        rest.put_slice(value.unwrap_or_default());
        Self(packed)
    }

    fn value_start(&self) -> usize {
        HEADER_BYTES + usize::from(u16::from_be_bytes([self.0[0], self.0[1]]))
    }

    pub fn key(&self) -> &[u8] {
        &self.0[HEADER_BYTES..self.value_start()]
    }

    pub fn exists(&self) -> bool {
        self.0[HEADER_BYTES - 1] != 0
    }

    pub fn value_len(&self) -> usize {
        self.0.len() - self.value_start()
    }

    pub fn into_value(self) -> Option<Bytes> {
        self.exists().then(|| Bytes::from_owner(Value(self)))
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        let bytes = 2 * size_of::<usize>() + self.0.len();
        // The allocator has four sizes between one power of two and the next.
        bytes.next_multiple_of(bytes.next_power_of_two() / 8)
    }
}

struct Value(SharedRow);

impl AsRef<[u8]> for Value {
    fn as_ref(&self) -> &[u8] {
        &self.0.0[self.0.value_start()..]
    }
}
