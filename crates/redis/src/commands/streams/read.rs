//! XREAD and XREADGROUP. They answer at once here, and the server makes them wait.

use bytes::Bytes;

use super::{
    groups::{Progress, touch_consumer},
    ids::{self, entries_reply, entry_reply},
    pending::open,
};
use crate::{
    commands::args::{SYNTAX, integer, word},
    data::{
        Keyspace, Result, check_length, refuse,
        stream::{Group, Id, Stream},
    },
    pb::stream::Pending,
    resp::{self, Reply},
};

pub struct Read<'a> {
    /// In milliseconds. Zero is for ever.
    pub block: Option<u64>,
    count: u64,
    /// The group and the consumer.
    reader: Option<(&'a Bytes, &'a Bytes)>,
    needs_ack: bool,
    keys: &'a [Bytes],
    ids: &'a [Bytes],
}

impl<'a> Read<'a> {
    pub fn parse(args: &'a [Bytes], now: u64) -> Result<Self> {
        let command = word(&args[0]);
        let of_group = command == "xreadgroup";
        let only_for_groups = |option| {
            refuse(format!(
                "ERR The {option} option is only supported by XREADGROUP. You called XREAD instead."
            ))
        };
        let mut read =
            Self { block: None, count: u64::MAX, reader: None, needs_ack: true, keys: &[], ids: &[] };
        let mut options = &args[1..];
        while let [option, rest @ ..] = options {
            options = rest.get(1..).unwrap_or_default();
            match (word(option).as_str(), rest) {
                ("block", [millis, ..]) => match resp::integer(millis)
                    .ok_or("ERR timeout is not an integer or out of range")?
                {
                    ..0 => return refuse("ERR timeout is negative"),
                    millis if millis > i64::MAX - now as i64 => return refuse("ERR timeout is out of range"),
                    millis => read.block = Some(millis as u64),
                },
                ("count", [count, ..]) => {
                    read.count = Some(integer(count)?).filter(|&it| it > 0).map_or(u64::MAX, |it| it as u64)
                }
                ("group", [_, _, ..]) if !of_group => return only_for_groups("GROUP"),
                ("group", [group, consumer, rest @ ..]) => {
                    (read.reader, options) = (Some((group, consumer)), rest)
                }
                ("noack", _) if !of_group => return only_for_groups("NOACK"),
                ("noack", _) => (read.needs_ack, options) = (false, rest),
                ("streams", [_, ..]) if !rest.len().is_multiple_of(2) => {
                    let symbol = if of_group { '>' } else { '$' };
                    return refuse(format!(
                        "ERR Unbalanced '{command}' list of streams: for each stream key an ID or '{symbol}' must be specified."
                    ));
                }
                ("streams", [_, ..]) if of_group && read.reader.is_none() => {
                    return refuse("ERR Missing GROUP option for XREADGROUP");
                }
                ("streams", [_, ..]) => {
                    (read.keys, read.ids) = rest.split_at(rest.len() / 2);
                    return Ok(read);
                }
                _ => break,
            }
        }
        refuse(SYNTAX)
    }

    fn limited(&self, ranks: std::ops::Range<u64>) -> std::ops::Range<u64> {
        ranks.start..ranks.end.min(ranks.start.saturating_add(self.count))
    }
}

fn ranks_after(space: &Keyspace<'_>, tree: &crate::pb::Tree, id: Id) -> Result<std::ops::Range<u64>> {
    id.next().map_or(Ok(0..0), |first| space.ranks_of(tree, first, Id::MAX))
}

/// The id that XREAD gives the entries after.
fn start(stream: &Stream, id: &[u8]) -> Result<Id> {
    match id {
        b"$" => Ok(stream.last_id),
        b"+" => Ok(Id(stream.last_id.0.saturating_sub(1))),
        b">" => refuse(
            "ERR The > ID can be specified only when calling XREADGROUP using the GROUP <group> <consumer> option.",
        ),
        _ => ids::exact(id),
    }
}

fn found(streams: Vec<Reply>) -> Reply {
    if streams.is_empty() { Reply::NullArray } else { Reply::Keyed(streams) }
}

pub fn xread(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let read = Read::parse(args, space.now)?;
    let mut streams = Vec::new();
    for (key, id) in read.keys.iter().zip(read.ids) {
        let stream = space.entry(key)?.stream()?.unwrap_or_default();
        let ranks = read.limited(ranks_after(space, &stream.entries, start(&stream, id)?)?);
        if !ranks.is_empty() {
            streams.extend([key.clone().into(), entries_reply(space.items(&stream.entries, ranks, false)?)?]);
        }
    }
    Ok(found(streams))
}

/// An XREAD that is to wait, with each `$` and `+` replaced by the id that it stands for now.
pub fn with_fixed_ids(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Vec<Bytes>> {
    let read = Read::parse(args, space.now)?;
    let mut fixed = args[..args.len() - read.ids.len()].to_vec();
    for (key, id) in read.keys.iter().zip(read.ids) {
        let stream = space.entry(key)?.stream()?.unwrap_or_default();
        fixed.push(if read.reader.is_some() { id.clone() } else { start(&stream, id)?.to_string().into() });
    }
    Ok(fixed)
}

pub fn xreadgroup(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let read = Read::parse(args, space.now)?;
    let (name, consumer) = read.reader.ok_or(SYNTAX)?;
    check_length(consumer)?;
    let open = |space: &mut Keyspace<'_>, key| open(space, key, name, " in XREADGROUP with GROUP option");

    // Whatever could refuse it comes first, the size of the reply too.
    let mut starts = Vec::new();
    let counted = space.reply_bytes;
    for (key, id) in read.keys.iter().zip(read.ids) {
        let (_, stream, group) = open(space, key)?;
        let start = match &id[..] {
            b">" => None,
            b"$" | b"+" => {
                let id = char::from(id[0]);
                return refuse(format!(
                    "ERR The {id} ID is meaningless in the context of XREADGROUP: you want to read the history of this consumer \
                     by specifying a proper ID, or use the > ID to get new messages. The {id} ID would just return an empty result set."
                ));
            }
            _ => Some(ids::exact(id)?).filter(|&id| id != Id::MAX),
        };
        match start {
            None => drop(space.items(
                &stream.entries,
                read.limited(ranks_after(space, &stream.entries, group.last_delivered)?),
                false,
            )?),
            Some(start) => drop(history(space, &read, &stream, &group, start)?),
        }
        starts.push(start);
    }

    let (mut streams, total) = (Vec::new(), space.reply_bytes);
    for (key, start) in read.keys.iter().zip(starts) {
        space.reply_bytes = counted;
        let (mut entry, mut stream, mut group) = open(space, key)?;
        let entries = match start {
            None => deliver_new(space, &read, &mut stream, &mut group, consumer)?,
            Some(start) => {
                touch_consumer(space, &mut stream, &mut group, consumer, false)?;
                let (mut entries, mut changes) = (Vec::new(), Vec::new());
                for (id, fields) in history(space, &read, &stream, &group, start)? {
                    if let Some(old) = space.pending(&group, id)?.filter(|_| fields.is_some()) {
                        let again =
                            Pending { delivered_at: space.now, deliveries: old.deliveries + 1, ..old };
                        changes.push((id, Some(again)));
                    }
                    entries.push(entry_reply(id, fields)?);
                }
                space.set_pending(&stream, &mut group, &changes)?;
                Some(Reply::Array(entries))
            }
        };
        streams.extend(entries.into_iter().flat_map(|entries| [key.clone().into(), entries]));
        space.save_group(&mut stream, &group)?;
        space.save_stream(&mut entry, &stream)?;
    }
    space.reply_bytes = total;
    Ok(found(streams))
}

/// The consumer's pending entries after `start`, each with its fields unless it was deleted.
fn history(
    space: &mut Keyspace<'_>,
    read: &Read<'_>,
    stream: &Stream,
    group: &Group,
    start: Id,
) -> Result<Vec<(Id, Option<Bytes>)>> {
    let consumer = read.reader.map(|(_, name)| space.consumer(stream, group, name)).transpose()?.flatten();
    let pending = consumer.map(|consumer| consumer.pending).unwrap_or_default();
    let ids = space.items(&pending, read.limited(ranks_after(space, &pending, start)?), false)?;
    let look_up = |item: crate::pb::Item| {
        let fields = space.find(&stream.entries, &item.key)?;
        space.count_reply_bytes(fields.as_ref().map_or(0, Bytes::len) as u64)?;
        Ok((Id::of(&item.key), fields))
    };
    ids.into_iter().map(look_up).collect()
}

fn deliver_new(
    space: &mut Keyspace<'_>,
    read: &Read<'_>,
    stream: &mut Stream,
    group: &mut Group,
    consumer: &Bytes,
) -> Result<Option<Reply>> {
    let items = space.items(
        &stream.entries,
        read.limited(ranks_after(space, &stream.entries, group.last_delivered)?),
        false,
    )?;
    touch_consumer(space, stream, group, consumer, read.needs_ack && !items.is_empty())?;
    let progress = Progress::of(space, stream)?;
    let ids = items.iter().map(|item| Id::of(&item.key));
    ids.clone().for_each(|id| progress.advance(group, id));
    if read.needs_ack {
        let pending = Pending { consumer: consumer.clone(), delivered_at: space.now, deliveries: 1 };
        space.set_pending(stream, group, &ids.map(|id| (id, Some(pending.clone()))).collect::<Vec<_>>())?;
    }
    (!items.is_empty()).then(|| entries_reply(items)).transpose()
}
