//! A key, its record and its value.

use bytes::Bytes;

use crate::pb::{Object, Record, record::Value};

/// One key, looked up once and then read or written.
pub struct Entry {
    /// As it is stored.
    pub key: Bytes,
    pub(super) row: Bytes,
    /// What is stored, even if it has expired.
    pub(super) stored: Option<Record>,
    pub(super) is_live: bool,
}

impl Entry {
    pub fn record(&self) -> Option<&Record> {
        self.stored.as_ref().filter(|_| self.is_live)
    }

    pub fn exists(&self) -> bool {
        self.is_live
    }

    pub fn value(&self) -> Option<&Value> {
        self.record()?.value.as_ref()
    }

    /// Whether its whole value is in its own row.
    pub fn is_inline(&self) -> bool {
        self.record().is_some_and(|it| !it.packed.is_empty() || matches!(it.value, Some(Value::Text(_))))
    }

    /// Zero if it has no deadline, or does not exist.
    pub fn expires_at(&self) -> u64 {
        self.record().map_or(0, |record| record.expires_at)
    }
}

/// The earlier of two deadlines, where zero is never.
pub(super) fn earlier(a: u64, b: u64) -> u64 {
    if a == 0 || b == 0 { a.max(b) } else { a.min(b) }
}

impl Record {
    pub fn hash(&self) -> Option<&Object> {
        if let Some(Value::Hash(hash)) = &self.value { Some(hash) } else { None }
    }

    /// When it stops existing, or zero: at its own deadline, or when the last of its fields expires.
    pub(super) fn end(&self) -> u64 {
        earlier(self.expires_at, self.hash().map_or(0, |hash| hash.last_deadline))
    }

    /// When the sweeper next has to look at it, or zero.
    pub(super) fn due(&self) -> u64 {
        earlier(self.expires_at, self.hash().map_or(0, |hash| hash.first_deadline))
    }
}

impl Value {
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Text(_) | Self::LongText(_) => "string",
            Self::Hash(_) => "hash",
            Self::List(_) => "list",
            Self::Set(_) => "set",
            Self::SortedSet(_) => "zset",
            Self::Stream(_) => "stream",
        }
    }

    pub fn object(&self) -> Option<u64> {
        match self {
            Self::Text(_) => None,
            Self::LongText(object) | Self::Hash(object) => Some(object.id),
            Self::List(tree) | Self::Set(tree) | Self::SortedSet(tree) => Some(tree.object),
            Self::Stream(stream) => stream.entries.map(|tree| tree.object),
        }
    }

    pub fn bytes(&self) -> u64 {
        match self {
            Self::Text(text) => text.len() as u64,
            Self::LongText(object) | Self::Hash(object) => object.bytes,
            Self::List(tree) | Self::Set(tree) | Self::SortedSet(tree) => tree.bytes,
            Self::Stream(stream) => stream.entries.map_or(0, |tree| tree.bytes),
        }
    }
}
