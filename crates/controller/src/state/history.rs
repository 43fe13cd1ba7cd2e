//! Stores a map's versions: an event with the delta of each version, and now and then a checkpoint of the whole config.
//!
//! A checkpoint is written once the events since the last one add up to the size of the config. So checkpoints at most
//! double what a change costs, and rebuilding any version reads at most two configs' worth, however long the history
//! is.

use std::io;

use prost::Message;
use shardwright_placement::{Config, Delta};
use shardwright_proto::{Code, Error, FromWire, pack_config, unpack_config, v1};
use shardwright_replica::{Rows, Txn, decode, prefix_end};

use super::{
    keys::{self, RowKind},
    map::{Map, first_config},
};
use crate::failure::Result;

/// Keeps small maps from writing a checkpoint for every few events.
const MIN_REPLAY_BYTES: u64 = 16 << 10;
/// A guess at the length of a shard's name.
const NAME_BYTES: usize = 24;

/// Stores the events that led to the map's newest version.
pub(crate) fn append(txn: &mut Txn, map: &mut Map, events: Vec<v1::Event>) {
    for event in events {
        map.replay_bytes += event.encoded_len() as u64;
        txn.put(keys::event(map.number, event.version), event.encode_to_vec());
    }
    let config = &map.config;
    let shard_bytes = 1 + config.standby_count() as usize + if config.is_named() { NAME_BYTES } else { 0 };
    let size =
        config.shard_count() as usize * shard_bytes + 32 * config.group_count() + config.server_bytes();
    if map.replay_bytes >= MIN_REPLAY_BYTES.max(size as u64) {
        checkpoint(txn, map, &map.config, map.info.version);
        map.replay_bytes = 0;
    }
}

pub(crate) fn checkpoint(txn: &mut Txn, map: &Map, config: &Config, version: u64) {
    txn.put(keys::checkpoint(map.number, version), pack_config(config, version, 0).encode_to_vec());
}

/// Rebuilds a version from the latest checkpoint at or before it, and the events since. The caller must know that the
/// version exists and has not been compacted.
pub(crate) fn rebuild(rows: &dyn Rows, map: &Map, version: u64) -> io::Result<Config> {
    let end = prefix_end(&keys::row(map.number, RowKind::Checkpoints, &[]));
    let (mut at, mut config) = match rows.scan(&keys::checkpoint(map.number, version), &end).next() {
        Some(row) => {
            let stored: v1::Config = decode(row?.1)?;
            (stored.version, unpack_config(stored).map_err(io::Error::other)?)
        }
        None => (0, first_config(&map.info)),
    };
    let broken =
        || io::Error::other(format!("the history of map {} is broken before version {version}", map.name));
    for row in rows.scan(&keys::event(map.number, at + 1), &keys::event(map.number, version + 1)) {
        let event: v1::Event = decode(row?.1)?;
        config.apply(&Delta::from_wire(event.delta).map_err(io::Error::other)?).ok_or_else(broken)?;
        at = map.versions_around(at + 1).1;
    }
    if at == version { Ok(config) } else { Err(broken()) }
}

pub(crate) fn check_kept(map: &Map, version: u64) -> std::result::Result<(), Error> {
    let v1::Map { oldest_version: oldest, version: newest, .. } = map.info;
    if version > newest {
        return Err(map.error(Code::NotFound, format!("has no version {version} (its newest is {newest})")));
    }
    if let (last, next) = map.versions_around(version)
        && last != next
    {
        let problem =
            format!("has no version {version}: it was restored to version {last}, which {next} follows");
        return Err(map.error(Code::NotFound, problem));
    }
    if version < oldest {
        let problem = format!("no longer has version {version}: versions before {oldest} were compacted");
        return Err(map
            .error(Code::Compacted, problem)
            .with_help("query the newest version, and go on from there"));
    }
    Ok(())
}

pub(crate) fn config(rows: &dyn Rows, map: &Map, version: u64) -> Result<Config> {
    check_kept(map, version)?;
    Ok(if version == map.info.version { map.config.clone() } else { rebuild(rows, map, version)? })
}

/// The event that made `version`, which is at least 1.
pub(crate) fn event(rows: &dyn Rows, map: &Map, version: u64) -> Result<v1::Event> {
    check_kept(map, version)?;
    let missing = || io::Error::other(format!("version {version} of map {} is missing", map.name));
    let event: v1::Event = decode(rows.get(&keys::event(map.number, version))?.ok_or_else(missing)?)?;
    Ok(v1::Event { generation: map.info.generation, ..event })
}
