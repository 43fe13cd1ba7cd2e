//! XGROUP, and how far a group has read.

use bytes::Bytes;

use super::ids;
use crate::{
    commands::args::{excerpt, integer, word},
    data::{
        Failure, Keyspace, Result, check_length, refuse,
        stream::{Group, Id, Stream},
    },
    resp::Reply,
};

pub(super) fn no_such_group(key: &[u8], group: &[u8]) -> Failure {
    let (key, group) = (excerpt(key, 1024), excerpt(group, 1024));
    Failure::Refused(format!("NOGROUP No such consumer group '{group}' for key name '{key}'"))
}

pub(super) fn no_such_key_or_group(key: &[u8], group: &[u8], context: &str) -> Failure {
    let (key, group) = (excerpt(key, 1024), excerpt(group, 1024));
    Failure::Refused(format!("NOGROUP No such key '{key}' or consumer group '{group}'{context}"))
}

pub(super) fn bad_subcommand(args: &[Bytes]) -> Failure {
    let (command, subcommand) = (word(&args[0]).to_uppercase(), excerpt(&args[1], 128));
    Failure::Refused(format!(
        "ERR unknown subcommand or wrong number of arguments for '{subcommand}'. Try {command} HELP."
    ))
}

/// Counts a group's place in a stream, which deletions can make unknowable.
pub(super) struct Progress<'a> {
    stream: &'a Stream,
    pub first_id: Id,
}

impl<'a> Progress<'a> {
    pub fn of(space: &Keyspace<'_>, stream: &'a Stream) -> Result<Self> {
        Ok(Self { stream, first_id: space.id_at(&stream.entries, 0)?.unwrap_or_default() })
    }

    fn has_deletions_from(&self, id: Id) -> bool {
        self.stream.entries.len > 0 && self.stream.max_deleted_id != Id(0) && self.stream.max_deleted_id >= id
    }

    /// How many entries had been added when `id` was.
    fn entries_up_to(&self, id: Id) -> Option<u64> {
        let Stream { entries, entries_added: added, last_id, max_deleted_id, .. } = *self.stream;
        let is_whole = max_deleted_id == Id(0) || max_deleted_id < self.first_id;
        match () {
            () if added == 0 || id == last_id || (entries.len == 0 && id < last_id) => Some(added),
            () if id != Id(0) && id < max_deleted_id => None,
            () if id > last_id || !is_whole || id > self.first_id => None,
            () => Some(added - entries.len + u64::from(id == self.first_id)),
        }
    }

    /// The group's count of entries read, unless deletions have made it wrong.
    fn trusted(&self, group: &Group) -> Option<u64> {
        group.entries_read.filter(|_| {
            group.last_delivered >= self.first_id && !self.has_deletions_from(group.last_delivered)
        })
    }

    pub fn advance(&self, group: &mut Group, id: Id) {
        group.entries_read = self.trusted(group).map(|read| read + 1).or_else(|| self.entries_up_to(id));
        group.last_delivered = id;
    }

    pub fn lag(&self, group: &Group) -> Option<i64> {
        let added = self.stream.entries_added;
        // As in Valkey, entries that were trimmed before the group read them still count.
        let counted =
            group.entries_read.filter(|_| added > 0 && !self.has_deletions_from(group.last_delivered));
        let read = counted.or_else(|| self.entries_up_to(group.last_delivered))?;
        Some(added as i64 - read as i64)
    }
}

/// MKSTREAM, if it is allowed, and ENTRIESREAD.
fn options(args: &[Bytes], may_create: bool) -> Result<(bool, Option<u64>)> {
    let (mut creates, mut read, mut options) = (false, None, args[5..].iter());
    while let Some(option) = options.next() {
        match word(option).as_str() {
            "mkstream" if may_create => creates = true,
            "entriesread" => match integer(options.next().ok_or_else(|| bad_subcommand(args))?)? {
                ..-1 => return refuse("ERR value for ENTRIESREAD must be positive or -1"),
                count => read = u64::try_from(count).ok(),
            },
            _ => return Err(bad_subcommand(args)),
        }
    }
    Ok((creates, read))
}

pub fn xgroup(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let subcommand = word(&args[1]);
    let (creates, entries_read) =
        if args.len() > 5 { options(args, subcommand == "create")? } else { (false, None) };
    args[3..args.len().min(5)].iter().try_for_each(|name| check_length(name))?;
    let (mut entry, name) = (space.entry(&args[2])?, &args[3]);
    let stream = entry.stream()?;
    if stream.is_none() && !creates {
        return refuse(
            "ERR The XGROUP subcommand requires the key to exist. Note that for CREATE you may want to use the MKSTREAM \
             option to create an empty stream automatically.",
        );
    }
    let last_id = stream.as_ref().map_or(Id(0), |stream| stream.last_id);
    let group = stream.as_ref().map(|stream| space.group(stream, name)).transpose()?.flatten();
    // An option may be given only once. Redis says so only after it has looked for the key and the group.
    let is_too_long = args.len() > if subcommand == "create" { 8 } else { 7 };
    if is_too_long && (subcommand == "create" || group.is_some()) {
        return Err(bad_subcommand(args));
    }
    if subcommand == "create" {
        let id = if *args[4] == *b"$" { last_id } else { ids::exact(&args[4])? };
        if group.is_some() {
            return refuse("BUSYGROUP Consumer Group name already exists");
        }
        let mut stream = stream.map_or_else(|| space.new_stream(), Ok)?;
        let group = stream.new_group(name.clone(), id, entries_read);
        space.save_group(&mut stream, &group)?;
        return space.save_stream(&mut entry, &stream).map(|()| Reply::OK);
    }
    let (Some(mut stream), Some(mut group)) = (stream, group) else {
        return if subcommand == "destroy" { Ok(false.into()) } else { Err(no_such_group(&args[2], name)) };
    };
    let reply = match subcommand.as_str() {
        "destroy" => {
            for item in space.items(&group.consumers, 0..group.consumers.len, false)? {
                space.clear_tree(stream.consumer_in(item)?.pending)?;
            }
            [group.pending, group.consumers].into_iter().try_for_each(|tree| space.clear_tree(tree))?;
            space.delete(&mut stream.groups, name.clone())?;
            return space.save_stream(&mut entry, &stream).map(|()| true.into());
        }
        "setid" => {
            group.last_delivered = if *args[4] == *b"$" { last_id } else { ids::or_limit(&args[4], 0)? };
            group.entries_read = entries_read;
            Reply::OK
        }
        _ => match (space.consumer(&stream, &group, &args[4])?, subcommand == "createconsumer") {
            (None, true) => space
                .save_consumer(&mut group, &stream.new_consumer(args[4].clone(), space.now))
                .map(|()| true)?
                .into(),
            (Some(consumer), false) => {
                let own = space.items(&consumer.pending, 0..consumer.pending.len, false)?;
                space.edit(&mut group.pending, own.into_iter().map(|item| (item.key, None)).collect())?;
                space.clear_tree(consumer.pending)?;
                space.delete(&mut group.consumers, consumer.name.clone())?;
                consumer.pending.len.into()
            }
            _ => return Ok(Reply::Integer(0)),
        },
    };
    space.save_group(&mut stream, &group)?;
    space.save_stream(&mut entry, &stream).map(|()| reply)
}

/// Notes that a consumer was heard from, and creates it if need be. With `is_active`, it was given entries.
pub(super) fn touch_consumer(
    space: &mut Keyspace<'_>,
    stream: &mut Stream,
    group: &mut Group,
    name: &Bytes,
    is_active: bool,
) -> Result<()> {
    let mut consumer =
        space.consumer(stream, group, name)?.unwrap_or_else(|| stream.new_consumer(name.clone(), space.now));
    consumer.seen_at = space.now;
    consumer.active_at = if is_active { space.now } else { consumer.active_at };
    space.save_consumer(group, &consumer)
}
