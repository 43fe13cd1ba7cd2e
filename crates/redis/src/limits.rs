//! The stated limits of the store. Replicas of two releases must agree, so one that was raised goes by feature level.

use shardwright_rows::Level;

/// A key, or the name of a stream's group or consumer.
pub const MAX_KEY_BYTES: usize = 16 << 10;
/// One argument of a command.
pub const MAX_VALUE_BYTES: usize = 16 << 20;
/// One command, or all the commands of a transaction. Also a string that BITOP reads or writes.
pub const MAX_COMMAND_BYTES: usize = 64 << 20;
/// What each argument counts for toward that limit, beside its bytes.
pub const ARGUMENT_OVERHEAD_BYTES: usize = 32;
/// The reply to one command or transaction.
pub const MAX_REPLY_BYTES: usize = 256 << 20;
/// A reply that is stored, so that its request can be sent again.
pub const MAX_STORED_REPLY_BYTES: usize = 64 << 20;
/// The rows that one command, transaction or script changes.
pub const MAX_CHANGED_BYTES: usize = 128 << 20;

/// In all of a group's libraries.
pub const MAX_FUNCTIONS: usize = 1000;

pub const PANICKED: &str =
    "ERR the command met a bug in the server, and wrote nothing; please report it, with the server's log";

/// A hash's field, or a member of a set or a sorted set.
pub fn max_member_bytes(level: Level) -> usize {
    if level >= Level::THREE { 4 << 20 } else { MAX_KEY_BYTES }
}

/// A string that is built up by APPEND, SETRANGE or the commands on bits.
pub fn max_string_bytes(level: Level) -> usize {
    if level >= Level::THREE { 512 << 20 } else { MAX_VALUE_BYTES }
}
