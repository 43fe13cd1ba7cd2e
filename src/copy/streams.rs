//! Reads a stream: its entries, its counters, and its groups with their consumers and pending entries.
//!
//! An entry can be pending after it was trimmed or deleted, and no command makes one so. Such an entry is added with no
//! content, claimed, and then removed again.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use redis::{FromRedisValue, Value, cmd};

use super::{
    pages::Pages,
    server::Server,
    sinks::{Blob, Piece, Sink},
};

const PENDING_PER_PIECE: usize = 500;
/// Making a group is the one way to make a stream with no entries.
const SCRATCH_GROUP: &str = "shardwright:scratch";

type Id = (u64, u64);
/// An entry's id, its consumer, how long it has been idle, and how often it was delivered.
type Pending = (String, Blob, u64, u64);

fn parse_id(text: &str) -> Result<Id> {
    let (time, sequence) = text.split_once('-').with_context(|| format!("{text:?} is not a stream's id"))?;
    Ok((time.parse()?, sequence.parse()?))
}

fn id_text((time, sequence): Id) -> Blob {
    format!("{time}-{sequence}").into()
}

/// A reply of XINFO.
type Facts = BTreeMap<String, Value>;

/// Gives `None` for a fact that is null, or that an older server does not have.
fn fact<T: FromRedisValue>(facts: &Facts, name: &str) -> Result<Option<T>> {
    Ok(redis::from_redis_value_ref(facts.get(name).unwrap_or(&Value::Nil))?)
}

/// Each of the facts that there are, after its option.
fn options(facts: &Facts, options: &[(&str, &str)]) -> Result<Vec<Blob>> {
    let mut words = Vec::new();
    for (option, name) in options {
        words.extend(
            fact::<String>(facts, name)?
                .into_iter()
                .flat_map(|value| [option.as_bytes().into(), value.into()]),
        );
    }
    Ok(words)
}

fn group_command(subcommand: &str, key: &[u8], words: impl IntoIterator<Item = Blob>) -> Piece {
    Piece::one("XGROUP", subcommand.as_bytes(), [key.to_vec()].into_iter().chain(words))
}

pub async fn read(server: &Server, key: &[u8], pages: Pages<'_>, sink: &mut impl Sink) -> Result<()> {
    sink.take(group_command("CREATE", key, [SCRATCH_GROUP, "0", "MKSTREAM"].map(Blob::from))).await?;
    sink.take(group_command("DESTROY", key, [SCRATCH_GROUP.into()])).await?;
    let groups: Vec<Facts> = server.query(cmd("XINFO").arg("GROUPS").arg(key)).await?;
    let mut gone = BTreeSet::new();
    for group in &groups {
        let note_if_gone = async |(id, ..): Pending| {
            let entries: Vec<Value> = server.query(cmd("XRANGE").arg(key).arg(&id).arg(&id)).await?;
            gone.extend(entries.is_empty().then_some(parse_id(&id)?));
            Ok(())
        };
        each_pending(server, key, &fact(group, "name")?.unwrap_or_default(), note_if_gone).await?;
    }
    let first = read_entries(key, pages, gone.clone(), sink).await?;
    for group in &groups {
        read_group(server, key, group, sink).await?;
    }

    // Trimming leaves no mark in the counters, as it left none in the source.
    let is_trimmed = |id: &&Id| first.is_none_or(|first| **id < first);
    if gone.first().as_ref().is_some_and(is_trimmed) {
        let limit = first.map_or(["MAXLEN".into(), "0".into()], |first| ["MINID".into(), id_text(first)]);
        sink.take(Piece::one("XTRIM", key, limit)).await?;
    }
    sink.take(Piece::many(
        "XDEL",
        key,
        1,
        gone.iter().filter(|id| !is_trimmed(id)).map(|&id| id_text(id)).collect(),
    ))
    .await?;
    let stream: Facts = server.query(cmd("XINFO").arg("STREAM").arg(key)).await?;
    let counters =
        options(&stream, &[("ENTRIESADDED", "entries-added"), ("MAXDELETEDID", "max-deleted-entry-id")])?;
    sink.take(Piece::one("XSETID", key, fact(&stream, "last-generated-id")?.into_iter().chain(counters)))
        .await
}

/// Adds those that are `gone` among them. Gives the id of the first that is not.
async fn read_entries(
    key: &[u8],
    mut pages: Pages<'_>,
    mut gone: BTreeSet<Id>,
    sink: &mut impl Sink,
) -> Result<Option<Id>> {
    let stand_in = |id| Piece::one("XADD", key, [id_text(id), Blob::new(), Blob::new()]);
    let (mut from, mut first) = ("-".to_owned(), None);
    loop {
        let ask = |count| cmd("XRANGE").arg(key).arg(&from).arg("+").arg("COUNT").arg(count).take();
        let (entries, asked): (Vec<Value>, _) = pages.next(ask).await?;
        let is_last = (entries.len() as u64) < asked;
        for entry in entries {
            let (text, fields): (String, Vec<Blob>) = redis::from_redis_value(entry)?;
            let id = parse_id(&text)?;
            for earlier in gone.extract_if(..id, |_| true) {
                sink.take(stand_in(earlier)).await?;
            }
            first.get_or_insert(id);
            from = format!("({text}");
            sink.take(Piece::one("XADD", key, [text.into()].into_iter().chain(fields))).await?;
        }
        if is_last {
            break;
        }
    }
    for later in gone {
        sink.take(stand_in(later)).await?;
    }
    Ok(first)
}

async fn read_group(server: &Server, key: &[u8], group: &Facts, sink: &mut impl Sink) -> Result<()> {
    let name: Blob = fact(group, "name")?.unwrap_or_default();
    let position = fact(group, "last-delivered-id")?
        .into_iter()
        .chain(options(group, &[("ENTRIESREAD", "entries-read")])?);
    sink.take(group_command("CREATE", key, [name.clone()].into_iter().chain(position))).await?;
    for consumer in server.query::<Vec<Facts>>(cmd("XINFO").arg("CONSUMERS").arg(key).arg(&name)).await? {
        sink.take(group_command(
            "CREATECONSUMER",
            key,
            [name.clone(), fact(&consumer, "name")?.unwrap_or_default()],
        ))
        .await?;
    }
    let claim = async |(id, consumer, idle, deliveries): Pending| {
        let claim = ["0", &id, "FORCE", "JUSTID", "RETRYCOUNT", &deliveries.to_string()].map(Blob::from);
        let piece = Piece::one("XCLAIM", key, [name.clone(), consumer].into_iter().chain(claim));
        sink.take(Piece { changing: vec!["IDLE".into(), idle.to_string().into()], ..piece }).await
    };
    each_pending(server, key, &name, claim).await
}

async fn each_pending(
    server: &Server,
    key: &[u8],
    group: &Blob,
    mut visit: impl AsyncFnMut(Pending) -> Result<()>,
) -> Result<()> {
    let mut from = "-".to_owned();
    loop {
        let page: Vec<Value> = server
            .query(cmd("XPENDING").arg(key).arg(group).arg(&from).arg("+").arg(PENDING_PER_PIECE))
            .await?;
        if page.is_empty() {
            return Ok(());
        }
        for pending in page {
            let pending: Pending = redis::from_redis_value(pending)?;
            from = format!("({}", pending.0);
            visit(pending).await?;
        }
    }
}
