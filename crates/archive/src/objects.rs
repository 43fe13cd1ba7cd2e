//! What the objects hold. Fields may be added; none is ever renumbered or given another meaning.
//!
//! An object is a format byte, a checksum, and a compressed message. The checksum covers the object's name too.

use bytes::Bytes;
use prost::Message;
use shardwright_replica::{Level, backup::Provenance};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{
    error::{Error, Result},
    names::{Chunk, Position},
};

/// A segment's entries. In a chunk, keys and values in turn.
#[derive(Message)]
pub(crate) struct Items {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub items: Vec<Bytes>,
}

/// As [`Provenance`].
#[derive(Clone, Message)]
pub(crate) struct Owner {
    #[prost(string, tag = "1")]
    purpose: String,
    #[prost(fixed64, tag = "2")]
    cluster: u64,
    #[prost(fixed64, tag = "3")]
    lineage: u64,
}

/// What a base holds.
#[derive(Message)]
pub(crate) struct Manifest {
    #[prost(message, required, tag = "1")]
    pub owner: Owner,
    #[prost(message, repeated, tag = "2")]
    pub chunks: Vec<Chunk>,
}

#[derive(Clone, Message)]
pub(crate) struct Head {
    #[prost(message, required, tag = "1")]
    pub owner: Owner,
    /// As `to` and `until` of a segment. While nothing is written, only the time moves on.
    #[prost(message, required, tag = "2")]
    pub at: Position,
    #[prost(uint64, tag = "3")]
    pub until: u64,
    /// The name of the newest base, so that its loss can be named. Empty before the first.
    #[prost(string, tag = "4")]
    pub base: String,
    /// See [`Source::handoff_mark`](crate::Source::handoff_mark). It has not changed since `handoff_time`.
    #[prost(fixed64, tag = "5")]
    pub handoff_mark: u64,
    #[prost(uint64, tag = "6")]
    pub handoff_time: u64,
}

impl From<Provenance> for Owner {
    fn from(Provenance { purpose, cluster, lineage }: Provenance) -> Self {
        Self { purpose, cluster, lineage }
    }
}

impl From<Owner> for Provenance {
    fn from(Owner { purpose, cluster, lineage }: Owner) -> Self {
        Self { purpose, cluster, lineage }
    }
}

fn checksum(name: &str, format: u8, body: &[u8]) -> [u8; 8] {
    xxh3_64_with_seed(body, xxh3_64(name.as_bytes()) ^ u64::from(format)).to_be_bytes()
}

/// `format` is the feature level of the cluster that writes it.
pub(crate) fn seal(name: &str, format: Level, message: &impl Message) -> Vec<u8> {
    let (format, body) = (format.number() as u8, lz4_flex::compress_prepend_size(&message.encode_to_vec()));
    [&[format][..], &checksum(name, format, &body), &body].concat()
}

pub(crate) fn unseal<T: Message + Default>(name: &str, sealed: &[u8]) -> Result<T> {
    let damaged = || Error::Damaged(name.to_owned());
    let ([format, sum @ ..], body) = sealed.split_first_chunk::<9>().ok_or_else(damaged)?;
    if *sum != checksum(name, *format, body) {
        return Err(damaged());
    }
    if u32::from(*format) > Level::LATEST.number() {
        return Err(Error::Newer(name.to_owned()));
    }
    let encoded = lz4_flex::decompress_size_prepended(body).map_err(|_| damaged())?;
    T::decode(Bytes::from(encoded)).map_err(|_| damaged())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_bit_any_other_length_and_any_other_name_is_refused() {
        let sealed = seal("a", Level::THREE, &Items { items: vec!["key".into(), "value".into()] });
        let is_damaged = |name, bytes: &[u8]| matches!(unseal::<Items>(name, bytes), Err(Error::Damaged(_)));
        assert_eq!(unseal::<Items>("a", &sealed).unwrap().items, ["key", "value"]);
        assert!(is_damaged("b", &sealed));
        for (place, bit) in (0..sealed.len()).flat_map(|place| (0..8).map(move |bit| (place, bit))) {
            let mut changed = sealed.clone();
            changed[place] ^= 1 << bit;
            assert!(is_damaged("a", &changed) && is_damaged("a", &sealed[..place]), "at byte {place}");
        }
        assert!(matches!(unseal::<Items>("a", &seal("a", Level::new(99), &())), Err(Error::Newer(_))));
    }
}
