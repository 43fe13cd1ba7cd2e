//! Redis's file format, RDB, and the payloads of DUMP and RESTORE, which hold one value in that format.
//!
//! It reads what Redis 5 to 8 and Valkey 7 to 9 write. A value is read a [`Part`] at a time, and memory is taken only for
//! bytes that have arrived, whatever length they claim.
//!
//! | Module | Job |
//! |---|---|
//! | `file` | the records of a file |
//! | `input` | lengths, strings and the checksum |
//! | `values`, `streams` | reading each encoding of each type |
//! | `compact` | the small encodings: listpacks, ziplists and sets of integers |
//! | `output` | writing |

mod compact;
mod file;
mod input;
mod output;
mod streams;
#[cfg(test)]
mod tests;
mod values;

use std::io;

use bytes::Bytes;
use crc::{CRC_64_REDIS, Crc, Table};

pub use self::{
    file::{Reader, Record},
    output::{Writer, libraries_payload, payload},
};
use crate::stream_id::Id;

pub static CHECKSUM: Crc<u64, Table<16>> = Crc::<u64, Table<16>>::new(&CRC_64_REDIS);

/// The last version that Redis and Valkey share.
pub const COMMON_VERSION: u16 = 11;
/// Valkey 9's. It is written only for fields that expire.
pub const VALKEY_VERSION: u16 = 80;
/// A later Redis may add types, which are then refused one by one.
const LAST_REDIS_VERSION: u16 = 79;
/// A payload ends with its version and its checksum.
const FOOTER_BYTES: usize = 10;
/// What the compressed strings of a payload may expand to.
const MAX_EXPANDED_BYTES: u64 = crate::limits::MAX_CHANGED_BYTES as u64;

/// A piece of a value.
#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    Text(Bytes),
    Element(Bytes),
    Member(Bytes),
    Scored(Bytes, f64),
    /// With its value, and its deadline or zero.
    Field(Bytes, Bytes, u64),
    /// A stream has its entries, then its counters, and then its groups.
    Entry(Id, Vec<Bytes>),
    Counters {
        last_id: Id,
        max_deleted_id: Id,
        entries_added: u64,
    },
    Group(Group),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    pub name: Bytes,
    pub last_delivered: Id,
    pub entries_read: Option<u64>,
    pub consumers: Vec<Consumer>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Consumer {
    pub name: Bytes,
    pub seen_at: u64,
    /// Zero if it has never been given an entry.
    pub active_at: u64,
    pub pending: Vec<Pending>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Pending {
    pub id: Id,
    pub delivered_at: u64,
    pub deliveries: u64,
}

/// Takes each part of a value in turn.
pub type Visit<'a> = dyn FnMut(Part) -> io::Result<()> + 'a;

impl Part {
    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        let own = |text: &Bytes| text.len() + size_of::<Bytes>();
        size_of::<Self>()
            + match self {
                Self::Text(text) | Self::Element(text) | Self::Member(text) | Self::Scored(text, _) => {
                    text.len()
                }
                Self::Field(field, value, _) => field.len() + value.len(),
                Self::Entry(_, fields) => fields.iter().map(own).sum(),
                Self::Counters { .. } => 0,
                Self::Group(group) => {
                    group
                        .consumers
                        .iter()
                        .map(|it| own(&it.name) + size_of_val(&it.pending[..]))
                        .sum::<usize>()
                        + group.name.len()
                }
            }
    }
}

/// A payload whose version and checksum are right.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    pub version: u16,
    body: &'a [u8],
}

impl<'a> Payload<'a> {
    pub fn open(bytes: &'a [u8]) -> Option<Self> {
        let (body, footer) = bytes.split_last_chunk::<FOOTER_BYTES>()?;
        let (summed, sum) = bytes.split_last_chunk()?;
        let version = u16::from_le_bytes([footer[0], footer[1]]);
        (version <= VALKEY_VERSION && CHECKSUM.checksum(summed) == u64::from_le_bytes(*sum))
            .then_some(Self { version, body })
    }

    fn input(self) -> input::Input<&'a [u8]> {
        let mut input = input::Input::new(self.body, self.version, MAX_EXPANDED_BYTES);
        input.room = MAX_EXPANDED_BYTES;
        input
    }

    pub fn read(self, visit: &mut Visit<'_>) -> io::Result<()> {
        let mut input = self.input();
        let kind = input.byte()?;
        input.value(kind, visit)
    }

    pub fn parts(self) -> io::Result<Vec<Part>> {
        let (mut parts, mut bytes) = (Vec::new(), 0);
        self.read(&mut |part| {
            bytes += part.size();
            parts.push(part);
            ensure(bytes as u64 <= MAX_EXPANDED_BYTES, "a value is larger than the limit of 128 MiB")
        })?;
        Ok(parts)
    }

    /// The sources in a payload of FUNCTION DUMP.
    pub fn libraries(self) -> io::Result<Vec<Bytes>> {
        let (mut input, mut sources) = (self.input(), Vec::new());
        while let Ok(opcode) = input.byte() {
            ensure(
                opcode == file::LIBRARY && sources.len() < crate::limits::MAX_FUNCTIONS,
                "it is not a list of libraries",
            )?;
            sources.push(input.string()?);
        }
        Ok(sources)
    }
}

fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

fn ensure(holds: bool, why: &str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(invalid(why)) }
}
