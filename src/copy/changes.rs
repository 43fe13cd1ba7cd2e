//! Commands on their way to the target, and those that make the keys of an RDB file.

use std::{io, mem};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use redis::Cmd;
use shardwright_redis::{
    commands::glob,
    rdb::{self, Group, Part, Reader, Record},
};

use super::{MARKER, report::shown};

/// A batch is sent once it is this large. A larger value is sent in pieces of this size.
pub const BATCH_BYTES: usize = 512 << 10;
/// Only RESTORE can make an entry pending that is no longer in its stream, so a stream is kept whole for longer.
const WHOLE_STREAM_BYTES: usize = 12 << 20;
/// What an argument counts for, beside its bytes.
const ARGUMENT_BYTES: usize = 32;

pub struct Change {
    /// In the target.
    pub database: i64,
    pub args: Vec<Bytes>,
}

#[derive(Default)]
pub struct Batch {
    /// Each is applied whole: one command, or those of a transaction.
    pub units: Vec<Vec<Change>>,
    pub bytes: usize,
    /// How many keys of a snapshot it completes.
    pub keys: usize,
    /// For changes from a primary's stream: which primary, and its offset after them.
    pub position: Option<(usize, u64)>,
}

/// Which database goes to which. With no number in either URL, each goes to that of its own number.
#[derive(Clone, Copy)]
pub struct Databases {
    pub from: Option<i64>,
    pub to: Option<i64>,
}

impl Databases {
    /// Gives `None` for one that is left out.
    pub fn target_of(self, database: i64) -> Result<Option<i64>> {
        match (self.from, self.to) {
            (None, None) => Ok(Some(database)),
            (Some(from), _) if from != database => Ok(None),
            (None, _) if database != 0 => bail!(
                "database {database} has no database to go to. Leave the number out of the target's URL"
            ),
            (_, to) => Ok(Some(to.unwrap_or(0))),
        }
    }

    pub fn are_all(self) -> bool {
        self.from.or(self.to).is_none()
    }
}

pub fn command(args: &[Bytes]) -> Cmd {
    let mut command = Cmd::new();
    args.iter().for_each(|arg| _ = command.arg(&arg[..]));
    command
}

impl Batch {
    pub fn push(&mut self, unit: Vec<Change>) {
        self.bytes +=
            unit.iter().flat_map(|it| &it.args).map(|arg| arg.len() + ARGUMENT_BYTES).sum::<usize>();
        self.units.push(unit);
    }
}

fn text(value: impl ToString) -> Bytes {
    value.to_string().into()
}

/// The one command that replaces a key with a whole value.
pub fn replacement(key: Bytes, parts: &[Part], deadline: Option<u64>) -> Vec<Bytes> {
    let deadline = deadline.map(|deadline| text(deadline.max(1)));
    match parts {
        [Part::Text(value)] => [text("SET"), key, value.clone()]
            .into_iter()
            .chain(deadline.into_iter().flat_map(|it| [text("PXAT"), it]))
            .collect(),
        _ => vec![
            text("RESTORE"),
            key,
            deadline.unwrap_or(text(0)),
            rdb::payload(parts),
            text("REPLACE"),
            text("ABSTTL"),
        ],
    }
}

/// Turns a snapshot into batches, in memory that does not depend on the sizes of its collections.
pub struct Loader<'a> {
    pub databases: Databases,
    pub pattern: Option<&'a str>,
    pub send: &'a mut dyn FnMut(Batch) -> io::Result<()>,
    pub batch: Batch,
}

impl Loader<'_> {
    pub fn load(mut self, source: impl io::Read) -> Result<()> {
        let mut reader = Reader::open(source)?;
        while let Some(record) = reader.record()? {
            match record {
                Record::Key { database, key, deadline } => {
                    ensure!(
                        key != MARKER || self.pattern.is_some(),
                        "it is of a server that a copy into was unfinished, so it may lack keys. To load what it has, add --match '*'"
                    );
                    let is_wanted = key != MARKER
                        && self.pattern.is_none_or(|pattern| glob::matches(pattern.as_bytes(), &key));
                    let database = if is_wanted { self.databases.target_of(database as i64)? } else { None };
                    let loaded = match database {
                        Some(database) => self.key(&mut reader, database, &key, deadline),
                        None => reader.value(&mut |_| Ok(())),
                    };
                    loaded.with_context(|| format!("key \"{}\"", shown(&key)))?;
                }
                Record::Library(source) if self.pattern.is_none() => {
                    self.add(0, vec![text("FUNCTION"), text("LOAD"), text("REPLACE"), source])?;
                }
                Record::Library(_) => {}
            }
        }
        Ok((self.send)(self.batch)?)
    }

    fn add(&mut self, database: i64, args: Vec<Bytes>) -> io::Result<()> {
        self.batch.push(vec![Change { database, args }]);
        if self.batch.bytes < BATCH_BYTES { Ok(()) } else { (self.send)(mem::take(&mut self.batch)) }
    }

    fn key(
        &mut self,
        reader: &mut Reader<impl io::Read>,
        database: i64,
        key: &Bytes,
        deadline: Option<u64>,
    ) -> io::Result<()> {
        let (mut parts, mut bytes, mut is_begun) = (Vec::new(), 0, false);
        reader.value(&mut |part| {
            let is_of_stream = matches!(part, Part::Entry(..) | Part::Counters { .. } | Part::Group(_));
            bytes += part.size();
            parts.push(part);
            if bytes > if is_of_stream && !is_begun { WHOLE_STREAM_BYTES } else { BATCH_BYTES } {
                if !mem::replace(&mut is_begun, true) {
                    self.add(database, vec![text("DEL"), key.clone()])?;
                }
                bytes = 0;
                pieces(key, mem::take(&mut parts), &mut |args| self.add(database, args))?;
            }
            Ok(())
        })?;
        if is_begun {
            pieces(key, parts, &mut |args| self.add(database, args))?;
            deadline
                .iter()
                .try_for_each(|it| self.add(database, vec![text("PEXPIREAT"), key.clone(), text(it)]))?;
        } else if !parts.is_empty() {
            self.add(database, replacement(key.clone(), &parts, deadline))?;
        }
        self.batch.keys += 1;
        Ok(())
    }
}

/// The commands that add these parts to a key.
fn pieces(
    key: &Bytes,
    parts: Vec<Part>,
    add: &mut dyn FnMut(Vec<Bytes>) -> io::Result<()>,
) -> io::Result<()> {
    let mut call = |name: &str, rest: Vec<Bytes>| {
        add(name.split(' ').map(text).chain([key.clone()]).chain(rest).collect())
    };
    let (mut name, mut elements, mut deadlines) = ("", Vec::new(), Vec::new());
    let mut gather = |command, more: &[Bytes]| {
        name = command;
        elements.extend_from_slice(more);
    };
    for part in parts {
        match part {
            Part::Text(value) => {
                value.chunks(BATCH_BYTES).try_for_each(|it| call("APPEND", vec![value.slice_ref(it)]))?
            }
            Part::Element(element) => gather("RPUSH", &[element]),
            Part::Member(member) => gather("SADD", &[member]),
            Part::Scored(member, score) => gather("ZADD", &[format!("{score:e}").into(), member]),
            Part::Field(field, value, deadline) => {
                deadlines.extend(
                    (deadline != 0).then(|| vec![text(deadline), text("FIELDS"), text(1), field.clone()]),
                );
                gather("HSET", &[field, value]);
            }
            Part::Entry(id, fields) => call("XADD", [vec![text(id)], fields].concat())?,
            Part::Counters { last_id, max_deleted_id, entries_added } => {
                // Making a group is the one way to make a stream with no entries.
                call("XGROUP CREATE", ["shardwright:scratch", "0", "MKSTREAM"].map(text).into())?;
                call("XGROUP DESTROY", vec![text("shardwright:scratch")])?;
                call(
                    "XSETID",
                    vec![
                        text(last_id),
                        text("ENTRIESADDED"),
                        text(entries_added),
                        text("MAXDELETEDID"),
                        text(max_deleted_id),
                    ],
                )?;
            }
            Part::Group(Group { name, last_delivered, entries_read, consumers }) => {
                let read = entries_read.map_or(text(-1), text);
                call("XGROUP CREATE", vec![name.clone(), text(last_delivered), text("ENTRIESREAD"), read])?;
                for consumer in consumers {
                    call("XGROUP CREATECONSUMER", vec![name.clone(), consumer.name.clone()])?;
                    for it in consumer.pending {
                        let claim = format!(
                            "0 {} TIME {} RETRYCOUNT {} FORCE JUSTID",
                            it.id, it.delivered_at, it.deliveries
                        );
                        call(
                            "XCLAIM",
                            [name.clone(), consumer.name.clone()]
                                .into_iter()
                                .chain(claim.split(' ').map(text))
                                .collect(),
                        )?;
                    }
                }
            }
        }
    }
    if !elements.is_empty() {
        call(name, elements)?;
    }
    deadlines.into_iter().try_for_each(|rest| call("HPEXPIREAT", rest))
}
