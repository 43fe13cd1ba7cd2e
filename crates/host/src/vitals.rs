//! Figures about the process as a whole, which each node in it exports as metrics.

use std::sync::atomic::AtomicU64;

/// Log lines that their destination did not take.
pub static LOST_LOG_LINES: AtomicU64 = AtomicU64::new(0);
/// Connections that came while their port was at its limit.
pub static REFUSED_CONNECTIONS: AtomicU64 = AtomicU64::new(0);
/// How many settings, of TLS and the tokens, are not what their files say, because the files cannot be used.
pub static FAILING_RELOADS: AtomicU64 = AtomicU64::new(0);
/// When the certificate in use expires, in Unix seconds. Zero if there is none.
pub static CERTIFICATE_EXPIRY: AtomicU64 = AtomicU64::new(0);
