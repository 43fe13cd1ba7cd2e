//! The commands about all the keys of a database, as a standalone store runs them. In a cluster the server runs them
//! on each shard.

use std::io;

use bytes::Bytes;
use shardwright_rows::Rows;

use super::{
    args::{SYNTAX, word},
    keys,
    scan::{self, ScanOptions},
};
use crate::{
    data::{Keyspace, Result, keys_in_database, read_stats, refuse},
    limits::ARGUMENT_OVERHEAD_BYTES,
    resp::{self, Reply},
};

/// The cursor and the options of SCAN, or their equivalent for KEYS.
pub fn scan_arguments(args: &[Bytes]) -> Result<(u64, ScanOptions)> {
    match word(&args[0]).as_str() {
        "scan" => Ok((scan::cursor(&args[1])?, ScanOptions::parse(&args[2..], None)?)),
        _ => Ok((
            0,
            ScanOptions { count: usize::MAX, pattern: Some(args[1].clone()), kind: None, values: false },
        )),
    }
}

/// Adds the matching keys from position `from` on to `keys`, and gives the position to go on from if there are more.
pub fn collect(
    space: &mut Keyspace<'_>,
    from: u64,
    options: &ScanOptions,
    budget: &mut usize,
    keys: &mut Vec<Reply>,
) -> Result<Option<u64>> {
    space.scan_keys(from, budget, |key, value| {
        if !options.matches(&key) || options.kind.as_ref().is_some_and(|kind| kind != value.type_name()) {
            return 0;
        }
        let size = key.len() + ARGUMENT_OVERHEAD_BYTES;
        keys.push(Reply::Bulk(key));
        size
    })
}

pub fn scan_reply(args: &[Bytes], next: Option<u64>, keys: Vec<Reply>) -> Reply {
    if word(&args[0]) == "scan" { scan::page(next, keys) } else { Reply::Array(keys) }
}

/// SCAN and KEYS.
pub fn scan(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (from, options) = scan_arguments(args)?;
    let mut keys = Vec::new();
    let next = collect(space, from, &options, &mut { options.count }, &mut keys)?;
    Ok(scan_reply(args, next, keys))
}

pub fn dbsize(space: &mut Keyspace<'_>, _: &[Bytes]) -> Result<Reply> {
    Ok(space.key_count()?.into())
}

pub fn randomkey(space: &mut Keyspace<'_>, _: &[Bytes]) -> Result<Reply> {
    Ok(space.random_key()?.into())
}

pub fn check_flush(args: &[Bytes]) -> Result<()> {
    match &args[1..] {
        [] => Ok(()),
        [option] if ["sync", "async"].contains(&word(option).as_str()) => Ok(()),
        _ => refuse(SYNTAX),
    }
}

/// FLUSHDB and FLUSHALL, key by key.
pub fn flush(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    check_flush(args)?;
    if word(&args[0]) == "flushall" { space.empty_all_databases() } else { space.empty_database() }?;
    Ok(Reply::OK)
}

/// Whether `args` is a flush that leaves no key in any database.
pub fn empties_all_databases(rows: &dyn Rows, area: u64, database: u8, args: &[Bytes]) -> io::Result<bool> {
    let is = |name: &str| {
        args.first().is_some_and(|first| first.eq_ignore_ascii_case(name.as_bytes()))
            && check_flush(args).is_ok()
    };
    Ok(is("flushall")
        || (is("flushdb") && keys_in_database(rows, area, database)? == read_stats(rows, area)?.keys))
}

pub fn swapdb(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    for (arg, which) in args[1..].iter().zip(["first", "second"]) {
        if resp::integer(arg).is_none_or(|number| i32::try_from(number).is_err()) {
            return refuse(format!("ERR invalid {which} DB index"));
        }
    }
    let databases = [keys::database(&args[1], true)?, keys::database(&args[2], true)?];
    if databases[0] != databases[1] {
        space.swap_databases(databases.map(Option::unwrap_or_default))?;
    }
    Ok(Reply::OK)
}

/// SELECT, within a transaction or a script.
pub fn select(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    space.database = keys::database(&args[1], space.database.is_some())?;
    Ok(Reply::OK)
}
