//! Ids in arguments, and entries in replies.

use bytes::Bytes;
use shardwright_rows::decode;

use crate::{
    data::{Result, stream::Id},
    pb::{Item, stream::Entry},
    resp::Reply,
};

pub const INVALID: &str = "ERR Invalid stream ID specified as stream command argument";

/// An id whose sequence number, if it is left out, is `missing`.
fn parse(arg: &[u8], missing: u64) -> Result<Id> {
    let text = str::from_utf8(arg).ok().filter(|text| text.len() < 128).ok_or(INVALID)?;
    let (millis, sequence) =
        text.split_once('-').map_or((text, None), |(millis, sequence)| (millis, Some(sequence)));
    let number = |text: &str| text.trim_ascii_start().parse::<u64>().or(Err(INVALID));
    Ok(Id::new(number(millis)?, sequence.map_or(Ok(missing), number)?))
}

pub fn exact(arg: &[u8]) -> Result<Id> {
    parse(arg, 0)
}

/// The same, or `-` or `+`.
pub fn or_limit(arg: &[u8], missing: u64) -> Result<Id> {
    match arg {
        b"-" => Ok(Id(0)),
        b"+" => Ok(Id::MAX),
        _ => parse(arg, missing),
    }
}

/// The first id of a range. `(` leaves the given one out.
pub fn first(arg: &[u8]) -> Result<Id> {
    match arg {
        [b'(', rest @ ..] if !rest.is_empty() => {
            Ok(parse(rest, 0)?.next().ok_or("ERR invalid start ID for the interval")?)
        }
        _ => or_limit(arg, 0),
    }
}

pub fn last(arg: &[u8]) -> Result<Id> {
    match arg {
        [b'(', rest @ ..] if !rest.is_empty() => {
            Ok(Id(parse(rest, u64::MAX)?.0.checked_sub(1).ok_or("ERR invalid end ID for the interval")?))
        }
        _ => or_limit(arg, u64::MAX),
    }
}

impl From<Id> for Reply {
    fn from(id: Id) -> Self {
        id.to_string().into()
    }
}

/// An entry, or with no `fields` one that was deleted.
pub fn entry_reply(id: Id, fields: Option<Bytes>) -> Result<Reply> {
    let fields = fields.map(decode::<Entry>).transpose()?;
    Ok(Reply::Array(vec![id.into(), fields.map_or(Reply::NullArray, |entry| Reply::array(entry.fields))]))
}

pub fn entries_reply(items: Vec<Item>) -> Result<Reply> {
    items
        .into_iter()
        .map(|item| entry_reply(Id::of(&item.key), Some(item.value)))
        .collect::<Result<_>>()
        .map(Reply::Array)
}
