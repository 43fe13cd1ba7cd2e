//! What a client of any of the systems does.

use anyhow::Result;

pub const VALUE_BYTES: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Write,
    Read,
}

/// 16 bytes.
pub fn key(number: u32) -> String {
    format!("key:{number:012}")
}

/// One client of one system.
pub trait Driver: Send + 'static {
    /// One request about key `number`. A wrong reply is an error.
    fn request(&mut self, number: u32, value: &[u8]) -> impl Future<Output = Result<()>> + Send;

    /// Kvrocks sometimes holds a WAIT until another write comes.
    fn may_lack_last_reply(&self) -> bool {
        false
    }
}
