//! XINFO.

use bytes::Bytes;
use shardwright_rows::decode;

use super::{
    groups::{Progress, bad_subcommand, no_such_group},
    ids::{entries_reply, entry_reply},
};
use crate::{
    commands::args::{NO_SUCH_KEY, integer, word},
    data::{
        Keyspace, Result,
        stream::{Consumer, Group, Id, Stream},
    },
    pb::stream::Pending,
    resp::Reply,
};

pub fn xinfo(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let subcommand = word(&args[1]);
    let stream = space.entry(&args[2])?.stream()?.ok_or(NO_SUCH_KEY)?;
    let progress = Progress::of(space, &stream)?;
    let now = space.local_now;
    match (subcommand.as_str(), &args[3..]) {
        ("groups", _) => Ok(Reply::array(groups(space, &stream)?.iter().map(|group| {
            let counts = [("consumers", group.consumers.len.into()), ("pending", group.pending.len.into())];
            Reply::map(
                [("name", group.name.clone().into())]
                    .into_iter()
                    .chain(counts)
                    .chain(place(&progress, group)),
            )
        }))),
        ("consumers", _) => {
            let group = space.group(&stream, &args[3])?.ok_or_else(|| no_such_group(&args[2], &args[3]))?;
            Ok(Reply::array(consumers(space, &stream, &group)?.into_iter().map(|it| {
                let inactive = if it.active_at == 0 { -1 } else { now.saturating_sub(it.active_at) as i64 };
                let idle = now.saturating_sub(it.seen_at);
                Reply::map([
                    ("name", it.name.into()),
                    ("pending", it.pending.len.into()),
                    ("idle", idle.into()),
                    ("inactive", inactive.into()),
                ])
            })))
        }
        (_, []) => {
            let entry = |rank| {
                space
                    .item(&stream.entries, rank)?
                    .map_or(Ok(Reply::Null), |it| entry_reply(Id::of(&it.key), Some(it.value)))
            };
            let ends =
                [("first-entry", entry(0)?), ("last-entry", entry(stream.entries.len.saturating_sub(1))?)];
            Ok(Reply::map(
                totals(&stream, &progress)
                    .into_iter()
                    .chain([("groups", stream.groups.len.into())])
                    .chain(ends),
            ))
        }
        (_, [option]) if word(option) == "full" => full(space, &stream, &progress, 10),
        (_, [option, name, count]) if word(option) == "full" && word(name) == "count" => full(
            space,
            &stream,
            &progress,
            match integer(count)? {
                ..0 => 10,
                0 => u64::MAX,
                count => count as u64,
            },
        ),
        _ => Err(bad_subcommand(args)),
    }
}

fn groups(space: &mut Keyspace<'_>, stream: &Stream) -> Result<Vec<Group>> {
    space
        .items(&stream.groups, 0..stream.groups.len, false)?
        .into_iter()
        .map(|item| stream.group_in(item))
        .collect()
}

fn consumers(space: &mut Keyspace<'_>, stream: &Stream, group: &Group) -> Result<Vec<Consumer>> {
    space
        .items(&group.consumers, 0..group.consumers.len, false)?
        .into_iter()
        .map(|item| stream.consumer_in(item))
        .collect()
}

fn totals(stream: &Stream, progress: &Progress<'_>) -> [(&'static str, Reply); 7] {
    // There is no radix tree. These are what Redis would have with nodes of the default size.
    let nodes = stream.entries.len.div_ceil(100);
    [
        ("length", stream.entries.len.into()),
        ("radix-tree-keys", nodes.into()),
        ("radix-tree-nodes", (nodes + 1).into()),
        ("last-generated-id", stream.last_id.into()),
        ("max-deleted-entry-id", stream.max_deleted_id.into()),
        ("entries-added", stream.entries_added.into()),
        ("recorded-first-entry-id", progress.first_id.into()),
    ]
}

fn place(progress: &Progress<'_>, group: &Group) -> [(&'static str, Reply); 3] {
    [
        ("last-delivered-id", group.last_delivered.into()),
        ("entries-read", group.entries_read.map_or(Reply::Null, Reply::from)),
        ("lag", progress.lag(group).map_or(Reply::Null, Reply::from)),
    ]
}

/// `count` limits each list of entries.
fn full(space: &mut Keyspace<'_>, stream: &Stream, progress: &Progress<'_>, count: u64) -> Result<Reply> {
    let mut described = Vec::new();
    for group in groups(space, stream)? {
        let mut pending = Vec::new();
        for item in space.items(&group.pending, 0..count, false)? {
            let Pending { consumer, delivered_at, deliveries } = decode(item.value)?;
            pending.push(Reply::Array(vec![
                Id::of(&item.key).into(),
                consumer.into(),
                delivered_at.into(),
                deliveries.into(),
            ]));
        }
        let mut members = Vec::new();
        for consumer in consumers(space, stream, &group)? {
            let mut own = Vec::new();
            for id in space.items(&consumer.pending, 0..count, false)?.iter().map(|item| Id::of(&item.key)) {
                let Pending { delivered_at, deliveries, .. } = space.pending(&group, id)?.unwrap_or_default();
                own.push(Reply::Array(vec![id.into(), delivered_at.into(), deliveries.into()]));
            }
            members.push(Reply::map([
                ("name", consumer.name.into()),
                ("seen-time", consumer.seen_at.into()),
                (
                    "active-time",
                    if consumer.active_at == 0 { Reply::Integer(-1) } else { consumer.active_at.into() },
                ),
                ("pel-count", consumer.pending.len.into()),
                ("pending", Reply::Array(own)),
            ]));
        }
        let lists = [
            ("pel-count", group.pending.len.into()),
            ("pending", Reply::Array(pending)),
            ("consumers", Reply::Array(members)),
        ];
        described.push(Reply::map(
            [("name", group.name.clone().into())].into_iter().chain(place(progress, &group)).chain(lists),
        ));
    }
    let lists = [
        ("entries", entries_reply(space.items(&stream.entries, 0..count, false)?)?),
        ("groups", Reply::Array(described)),
    ];
    Ok(Reply::map(totals(stream, progress).into_iter().chain(lists)))
}
