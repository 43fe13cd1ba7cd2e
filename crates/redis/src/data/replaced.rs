//! What a keyspace notes of the records that it replaces, for notifications and for INFO.

use bytes::Bytes;

use crate::pb::{Record, record::Value};

pub struct Replaced {
    pub database: u8,
    pub key: Bytes,
    pub before: Option<Summary>,
    pub has_expired: bool,
    pub after: Option<Summary>,
}

#[derive(Clone, Copy)]
pub struct Summary {
    /// The letter of its type's events.
    pub class: char,
    /// How many elements it has, if it is a hash or a stream.
    pub len: u64,
    pub deadline: u64,
    /// It is a hash that ends with its last field, and not at a deadline of its own.
    pub is_emptied: bool,
}

#[derive(Default, Clone, Copy)]
pub struct Tally {
    /// The keys that reads looked up, by whether they existed.
    pub hits: u64,
    pub misses: u64,
    pub expired_keys: u64,
    pub expired_fields: u64,
    /// The keys and fields that got a deadline, and the objects that were unlinked.
    pub left_to_sweep: u64,
}

pub(super) fn summary(record: &Record) -> Option<Summary> {
    let (class, len) = match record.value.as_ref()? {
        Value::Text(_) | Value::LongText(_) => ('$', 0),
        Value::Hash(hash) => ('h', hash.fields),
        Value::List(_) => ('l', 0),
        Value::Set(_) => ('s', 0),
        Value::SortedSet(_) => ('z', 0),
        Value::Stream(stream) => ('t', stream.entries?.len),
    };
    Some(Summary { class, len, deadline: record.expires_at, is_emptied: record.end() != record.expires_at })
}
