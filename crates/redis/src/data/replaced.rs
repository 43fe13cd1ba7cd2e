//! What a keyspace notes of the records that it replaces, for notifications and for INFO.

use bytes::Bytes;

use super::keyspace::{Entry, Keyspace};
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
}

fn summary(record: &Record) -> Option<Summary> {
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

impl Keyspace<'_> {
    pub(super) fn note_replacement(&mut self, entry: &Entry, new: Option<&Record>) {
        let has_expired = entry.stored.as_ref().is_some_and(|old| self.has_passed(old.end()));
        let before = entry.stored.as_ref().and_then(summary);
        match before.filter(|_| has_expired) {
            Some(Summary { is_emptied: true, len, .. }) => self.tally.expired_fields += len,
            expired => self.tally.expired_keys += u64::from(expired.is_some()),
        }
        if let Some(replaced) = &mut self.replaced {
            let mut key = entry.key.clone();
            let database = self.database.map_or(0, |_| key.split_to(1)[0]);
            replaced.push(Replaced { database, key, before, has_expired, after: new.and_then(summary) });
        }
    }
}
