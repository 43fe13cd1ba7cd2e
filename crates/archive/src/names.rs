//! The names of the objects in one cluster's folder. They say enough to work out its window without reading any.

use std::fmt;

use shardwright_replica::backup::{Provenance, SavedEntry};
use xxhash_rust::xxh3::xxh3_64;

/// The end of one log entry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub(crate) struct Position {
    #[prost(uint64, tag = "1")]
    pub index: u64,
    /// Tells apart entries that have had this index, in a cluster that was started from older copies of its disks.
    #[prost(fixed64, tag = "2")]
    pub hash: u64,
}

/// The entries after `from`, through `to`. Where the two are equal, a path starts with nothing before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Segment {
    pub from: Position,
    pub to: Position,
    /// Every write that was acknowledged by this time is at or before `to`.
    pub until: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Base {
    /// It has no write from after this time.
    pub time: u64,
    pub at: Position,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub(crate) struct Chunk {
    /// That of the base that uploaded it. So a name that has been deleted is never used again.
    #[prost(uint64, tag = "1")]
    pub time: u64,
    /// The first half of its rows' SHA-256.
    #[prost(fixed64, tag = "2")]
    pub high: u64,
    #[prost(fixed64, tag = "3")]
    pub low: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Name {
    Segment(Segment),
    Base(Base),
    Chunk(Chunk),
    /// `writer` is random.
    Head {
        term: u64,
        writer: u64,
    },
}

impl Position {
    pub fn of(entry: &SavedEntry) -> Self {
        Self { index: entry.index, hash: xxh3_64(&entry.bytes) }
    }
}

impl Chunk {
    pub fn digest(self) -> (u64, u64) {
        (self.high, self.low)
    }
}

pub(crate) fn folder(Provenance { purpose, cluster, .. }: &Provenance) -> String {
    format!("{}.{cluster:016x}", purpose.replace(' ', "-"))
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012}-{:016x}", self.index, self.hash)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segment(Segment { from, to, until }) => write!(f, "log/{from}-{to}-{until}"),
            Self::Base(Base { time, at }) => write!(f, "base/{time}-{at}"),
            Self::Chunk(Chunk { time, high, low }) => write!(f, "chunk/{time}-{high:016x}-{low:016x}"),
            Self::Head { term, writer } => write!(f, "head/{term}-{writer:016x}"),
        }
    }
}

impl Name {
    /// Gives `None` for an object that is not ours.
    pub fn parse(text: &str) -> Option<Self> {
        let (kind, fields) = text.split_once('/')?;
        let fields: Vec<_> = fields.split('-').collect();
        let number = |place: usize| fields.get(place)?.parse().ok();
        let hex = |place: usize| u64::from_str_radix(fields.get(place)?, 16).ok();
        let position = |place| Some(Position { index: number(place)?, hash: hex(place + 1)? });
        let name = match kind {
            "log" => Self::Segment(Segment { from: position(0)?, to: position(2)?, until: number(4)? }),
            "base" => Self::Base(Base { time: number(0)?, at: position(1)? }),
            "chunk" => Self::Chunk(Chunk { time: number(0)?, high: hex(1)?, low: hex(2)? }),
            "head" => Self::Head { term: number(0)?, writer: hex(1)? },
            _ => return None,
        };
        (name.to_string() == text).then_some(name)
    }
}
