//! Keeps many small keys or values side by side, so that they are allocated and freed a block at a time.

use bytes::{Bytes, BytesMut};

/// A block is freed once every copy in it has been dropped.
#[derive(Default)]
pub struct Arena<const BLOCK_BYTES: usize>(BytesMut);

impl<const BLOCK_BYTES: usize> Arena<BLOCK_BYTES> {
    pub fn copy(&mut self, bytes: &[u8]) -> Bytes {
        if self.0.capacity() < bytes.len() {
            self.0 = BytesMut::with_capacity(BLOCK_BYTES.max(bytes.len()));
        }
        self.0.extend_from_slice(bytes);
        self.0.split().freeze()
    }

    /// Copies only what is small.
    pub fn keep(&mut self, bytes: Bytes) -> Bytes {
        if bytes.len() <= BLOCK_BYTES / 8 { self.copy(&bytes) } else { bytes }
    }
}
