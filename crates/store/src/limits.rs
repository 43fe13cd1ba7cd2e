//! The stated limits of the store.

/// A key, a hash field, or a client id of `ONCE`.
pub const MAX_KEY_BYTES: usize = 16 << 10;
/// A string, or the value of a hash field.
pub const MAX_VALUE_BYTES: usize = 16 << 20;
/// One command, or all the commands of a transaction.
pub const MAX_COMMAND_BYTES: usize = 64 << 20;
/// What each argument counts for toward that limit, beside its bytes.
pub const ARGUMENT_OVERHEAD_BYTES: usize = 32;
/// The reply to one command or transaction.
pub const MAX_REPLY_BYTES: usize = 256 << 20;
