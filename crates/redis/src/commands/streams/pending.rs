//! Entries that were delivered and not acknowledged: listing, acknowledging and claiming them.

use bytes::Bytes;
use shardwright_rows::{Level, decode};

use super::{
    groups::{no_such_key_or_group, touch_consumer},
    ids::{self, entry_reply},
};
use crate::{
    commands::args::{SYNTAX, at_least, excerpt, integer, word},
    data::{
        Entry, Keyspace, Result, check_length, refuse,
        stream::{Group, Id, Stream},
    },
    pb::stream::Pending,
    resp::{self, Reply},
};

/// `context` ends the error for a key or a group that is missing.
pub(super) fn open(
    space: &mut Keyspace<'_>,
    key: &Bytes,
    name: &Bytes,
    context: &str,
) -> Result<(Entry, Stream, Group)> {
    let entry = space.entry(key)?;
    let missing = || no_such_key_or_group(key, name, context);
    let stream = entry.stream()?.ok_or_else(missing)?;
    let group = space.group(&stream, name)?.ok_or_else(missing)?;
    Ok((entry, stream, group))
}

pub fn xack(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let mut entry = space.entry(&args[1])?;
    let Some(mut stream) = entry.stream()? else { return Ok(Reply::Integer(0)) };
    let Some(mut group) = space.group(&stream, &args[2])? else { return Ok(Reply::Integer(0)) };
    let before = group.pending.len;
    let changes = args[3..].iter().map(|id| Ok((ids::exact(id)?, None))).collect::<Result<Vec<_>>>()?;
    space.set_pending(&stream, &mut group, &changes)?;
    if group.pending.len < before {
        space.save_group(&mut stream, &group)?;
        space.save_stream(&mut entry, &stream)?;
    }
    Ok((before - group.pending.len).into())
}

fn summary(space: &mut Keyspace<'_>, stream: &Stream, group: &Group) -> Result<Reply> {
    let len = group.pending.len;
    let (Some(first), Some(last)) =
        (space.id_at(&group.pending, 0)?, space.id_at(&group.pending, len.saturating_sub(1))?)
    else {
        return Ok(Reply::Array(vec![Reply::Integer(0), Reply::Null, Reply::Null, Reply::NullArray]));
    };
    let mut counts = Vec::new();
    for item in space.items(&group.consumers, 0..group.consumers.len, false)? {
        let consumer = stream.consumer_in(item)?;
        counts.extend(
            (consumer.pending.len > 0)
                .then(|| Reply::array([consumer.name, consumer.pending.len.to_string().into()])),
        );
    }
    Ok(Reply::Array(vec![len.into(), first.into(), last.into(), Reply::Array(counts)]))
}

pub fn xpending(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (least_idle, rest) = match &args[3..] {
        [] => {
            return open(space, &args[1], &args[2], "")
                .and_then(|(_, stream, group)| summary(space, &stream, &group));
        }
        rest if !(3..=6).contains(&rest.len()) => return refuse(SYNTAX),
        [option, idle, rest @ ..] if word(option) == "idle" => (integer(idle)?, rest),
        rest => (0, rest),
    };
    let [first, last, count, rest @ ..] = rest else { return refuse(SYNTAX) };
    let count = integer(count)?.max(0) as usize;
    let (first, last) = (ids::first(first)?, ids::last(last)?);
    let (_, stream, group) = open(space, &args[1], &args[2], "")?;
    let tree = match rest.first() {
        Some(name) => {
            space.consumer(&stream, &group, name)?.map(|consumer| consumer.pending).unwrap_or_default()
        }
        None => group.pending,
    };
    let (mut listed, mut ranks) = (Vec::new(), space.ranks_of(&tree, first, last)?);
    while !ranks.is_empty() && listed.len() < count {
        let end = ranks.end.min(ranks.start.saturating_add((count - listed.len()) as u64));
        for item in space.items(&tree, ranks.start..end, false)? {
            let id = Id::of(&item.key);
            let pending = if rest.is_empty() {
                decode(item.value)?
            } else {
                space.pending(&group, id)?.unwrap_or_default()
            };
            let idle = space.local_now.saturating_sub(pending.delivered_at);
            if idle as i64 >= least_idle {
                listed.push(Reply::Array(vec![
                    id.into(),
                    pending.consumer.into(),
                    idle.into(),
                    pending.deliveries.into(),
                ]));
            }
        }
        ranks.start = end;
    }
    Ok(Reply::Array(listed))
}

/// What XCLAIM and XAUTOCLAIM do to each entry.
struct Claim<'a> {
    consumer: &'a Bytes,
    least_idle: u64,
    delivered_at: u64,
    deliveries: Option<u64>,
    force: bool,
    only_ids: bool,
}

enum Verdict {
    Claimed(Id, Pending, Reply),
    Deleted(Id),
}

impl<'a> Claim<'a> {
    fn new(args: &'a [Bytes], now: u64) -> Result<Self> {
        check_length(&args[3])?;
        let invalid = || format!("ERR Invalid min-idle-time argument for {}", word(&args[0]).to_uppercase());
        let least_idle = resp::integer(&args[4]).map_or_else(|| refuse(invalid()), Ok)?.max(0) as u64;
        Ok(Self {
            consumer: &args[3],
            least_idle,
            delivered_at: now,
            deliveries: None,
            force: false,
            only_ids: false,
        })
    }

    fn judge(
        &self,
        space: &mut Keyspace<'_>,
        stream: &Stream,
        id: Id,
        old: Option<Pending>,
    ) -> Result<Option<Verdict>> {
        let Some(fields) = space.find(&stream.entries, &id.key())? else {
            return Ok(old.map(|_| Verdict::Deleted(id)));
        };
        let deliveries = match old {
            Some(old) if space.now.saturating_sub(old.delivered_at) >= self.least_idle => old.deliveries,
            None if self.force => 1,
            _ => return Ok(None),
        };
        let deliveries = self.deliveries.unwrap_or(deliveries + u64::from(!self.only_ids));
        space.count_reply_bytes(if self.only_ids { 0 } else { fields.len() as u64 })?;
        let reply = if self.only_ids { id.into() } else { entry_reply(id, Some(fields))? };
        Ok(Some(Verdict::Claimed(
            id,
            Pending { consumer: self.consumer.clone(), delivered_at: self.delivered_at, deliveries },
            reply,
        )))
    }

    /// Gives the entries that were claimed, and the ids of those that no longer exist.
    fn carry_out(
        &self,
        space: &mut Keyspace<'_>,
        opened: (Entry, Stream, Group),
        verdicts: Vec<Verdict>,
    ) -> Result<[Reply; 2]> {
        let (mut entry, mut stream, mut group) = opened;
        let is_active = verdicts.iter().any(|it| matches!(it, Verdict::Claimed(..)));
        touch_consumer(space, &mut stream, &mut group, self.consumer, is_active)?;
        let (mut claimed, mut deleted) = (Vec::new(), Vec::new());
        let change = |verdict| match verdict {
            Verdict::Claimed(id, pending, reply) => {
                claimed.push(reply);
                (id, Some(pending))
            }
            Verdict::Deleted(id) => {
                deleted.push(id.into());
                (id, None)
            }
        };
        space.set_pending(&stream, &mut group, &verdicts.into_iter().map(change).collect::<Vec<_>>())?;
        space.save_group(&mut stream, &group)?;
        space.save_stream(&mut entry, &stream)?;
        Ok([claimed, deleted].map(Reply::Array))
    }
}

pub fn xclaim(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    let (entry, stream, mut group) = open(space, &args[1], &args[2], "")?;
    let mut claim = Claim::new(args, space.now)?;
    let ids: Vec<_> = args[5..].iter().map_while(|id| ids::exact(id).ok()).collect();
    let (mut options, delivered_before) = (args[5 + ids.len()..].iter(), group.last_delivered);
    while let Some(option) = options.next() {
        let name = word(option);
        let value = if ["idle", "time", "retrycount", "lastid"].contains(&name.as_str()) {
            options.next()
        } else {
            None
        };
        let number = |value: &Bytes| {
            resp::integer(value).map_or_else(
                || refuse(format!("ERR Invalid {} option argument for XCLAIM", name.to_uppercase())),
                Ok,
            )
        };
        let or_now = |time: i64| u64::try_from(time).unwrap_or(u64::MAX).min(space.now);
        match (name.as_str(), value) {
            ("force", _) => claim.force = true,
            ("justid", _) => claim.only_ids = true,
            ("idle", Some(idle)) => {
                claim.delivered_at = or_now((space.now as i64).saturating_sub(number(idle)?))
            }
            ("time", Some(time)) => claim.delivered_at = or_now(number(time)?),
            ("retrycount", Some(count)) => claim.deliveries = u64::try_from(number(count)?).ok(),
            ("lastid", Some(id)) => {
                // Of several, the last counts. Replicas that run the command at level 2 take the highest.
                let least =
                    if space.level() < Level::THREE { group.last_delivered } else { delivered_before };
                group.last_delivered = least.max(ids::exact(id)?);
            }
            _ => return refuse(format!("ERR Unrecognized XCLAIM option '{}'", excerpt(option, 128))),
        }
    }
    let (mut verdicts, mut changed) = (Vec::new(), std::collections::BTreeMap::new());
    for id in ids {
        let old = changed.get(&id).cloned().map_or_else(|| space.pending(&group, id), |it| Ok(Some(it)))?;
        verdicts.extend(claim.judge(space, &stream, id, old)?.inspect(|verdict| {
            if let Verdict::Claimed(_, pending, _) = verdict {
                changed.insert(id, pending.clone());
            }
        }));
    }
    let [claimed, _] = claim.carry_out(space, (entry, stream, group), verdicts)?;
    Ok(claimed)
}

pub fn xautoclaim(space: &mut Keyspace<'_>, args: &[Bytes]) -> Result<Reply> {
    const LOOKS_PER_CLAIM: u64 = 10;
    const BAD_COUNT: &str = "ERR COUNT must be > 0";
    let mut claim = Claim::new(args, space.now)?;
    let first = ids::first(&args[5])?;
    let (mut count, mut options) = (100, args[6..].iter());
    while let Some(option) = options.next() {
        match word(option).as_str() {
            "count" => {
                count = Some(at_least(options.next().ok_or(SYNTAX)?, 1, BAD_COUNT)?)
                    .filter(|&it| it < 1 << 59)
                    .ok_or(BAD_COUNT)?
            }
            "justid" => claim.only_ids = true,
            _ => return refuse(SYNTAX),
        }
    }
    let (entry, stream, group) = open(space, &args[1], &args[2], "")?;
    let (mut verdicts, mut rank) = (Vec::new(), space.count_before(&group.pending, &first.key())?);
    let end = rank + count * LOOKS_PER_CLAIM;
    while (verdicts.len() as u64) < count
        && let Some(item) = space.item(&group.pending, rank)?.filter(|_| rank < end)
    {
        verdicts.extend(claim.judge(space, &stream, Id::of(&item.key), Some(decode(item.value)?))?);
        rank += 1;
    }
    let next = space.id_at(&group.pending, rank)?.unwrap_or_default();
    let [claimed, deleted] = claim.carry_out(space, (entry, stream, group), verdicts)?;
    Ok(Reply::Array(vec![next.into(), claimed, deleted]))
}
