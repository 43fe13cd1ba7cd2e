//! Redis's wire format: requests in, and replies out in RESP2 or RESP3.

pub mod double;
mod flat;
mod inline;
mod parser;
mod reply;

pub use parser::{Frame, Parser, ProtocolError};
pub use reply::{Protocol, Reply};

/// The Redis version that clients should assume.
pub const COMPATIBLE_VERSION: &str = "7.2.4";

/// A whole number, spelt the one way that Redis accepts: no sign but `-`, no spaces and no leading zero.
pub fn integer(text: &[u8]) -> Option<i64> {
    match text {
        [b'0'] | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => std::str::from_utf8(text).ok()?.parse().ok(),
        _ => None,
    }
}
