//! Reads a stream: its entries, its counters, and its groups with their consumers and pending entries.

use std::collections::BTreeMap;

use anyhow::Result;
use redis::{FromRedisValue, Value, cmd};

use super::{
    server::Server,
    sinks::{Blob, Piece, Sink},
};

const PENDING_PER_PIECE: usize = 500;
/// Making a group is the one way to make a stream with no entries.
const SCRATCH_GROUP: &str = "shardwright:scratch";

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

/// Gives what it had to leave out, if anything.
pub async fn read(server: &Server, key: &[u8], count: u64, sink: &mut impl Sink) -> Result<Option<String>> {
    sink.take(group_command("CREATE", key, [SCRATCH_GROUP, "0", "MKSTREAM"].map(Blob::from))).await?;
    sink.take(group_command("DESTROY", key, [SCRATCH_GROUP.into()])).await?;
    let mut from = "-".to_owned();
    loop {
        let entries: Vec<Value> =
            server.query(cmd("XRANGE").arg(key).arg(&from).arg("+").arg("COUNT").arg(count)).await?;
        let is_last = (entries.len() as u64) < count;
        for entry in entries {
            let (id, fields): (String, Vec<Blob>) = redis::from_redis_value(entry)?;
            from = format!("({id}");
            sink.take(Piece::one("XADD", key, [id.into()].into_iter().chain(fields))).await?;
        }
        if is_last {
            break;
        }
    }

    let stream: Facts = server.query(cmd("XINFO").arg("STREAM").arg(key)).await?;
    let counters =
        options(&stream, &[("ENTRIESADDED", "entries-added"), ("MAXDELETEDID", "max-deleted-entry-id")])?;
    sink.take(Piece::one("XSETID", key, fact(&stream, "last-generated-id")?.into_iter().chain(counters)))
        .await?;
    let mut left_out = 0;
    for group in server.query::<Vec<Facts>>(cmd("XINFO").arg("GROUPS").arg(key)).await? {
        let name: Blob = fact(&group, "name")?.unwrap_or_default();
        let position = fact(&group, "last-delivered-id")?
            .into_iter()
            .chain(options(&group, &[("ENTRIESREAD", "entries-read")])?);
        sink.take(group_command("CREATE", key, [name.clone()].into_iter().chain(position))).await?;
        for consumer in server.query::<Vec<Facts>>(cmd("XINFO").arg("CONSUMERS").arg(key).arg(&name)).await? {
            sink.take(group_command(
                "CREATECONSUMER",
                key,
                [name.clone(), fact(&consumer, "name")?.unwrap_or_default()],
            ))
            .await?;
        }
        left_out += read_pending(server, key, &name, sink).await?;
    }
    Ok((left_out > 0).then(|| format!("{left_out} pending entries were left out, because the entries that they are for have been deleted")))
}

/// Gives how many are for entries that no longer exist. No command can make those.
async fn read_pending(server: &Server, key: &[u8], group: &Blob, sink: &mut impl Sink) -> Result<usize> {
    let (mut from, mut left_out) = ("-".to_owned(), 0);
    loop {
        let pending: Vec<Value> = server
            .query(cmd("XPENDING").arg(key).arg(group).arg(&from).arg("+").arg(PENDING_PER_PIECE))
            .await?;
        if pending.is_empty() {
            return Ok(left_out);
        }
        for one in pending {
            let (id, consumer, idle, deliveries): (String, Blob, u64, u64) = redis::from_redis_value(one)?;
            from = format!("({id}");
            if server.query::<Vec<Value>>(cmd("XRANGE").arg(key).arg(&id).arg(&id)).await?.is_empty() {
                left_out += 1;
                continue;
            }
            let claim = ["0", &id, "FORCE", "JUSTID", "RETRYCOUNT", &deliveries.to_string()].map(Blob::from);
            let piece = Piece::one("XCLAIM", key, [group.clone(), consumer].into_iter().chain(claim));
            sink.take(Piece { changing: vec!["IDLE".into(), idle.to_string().into()], ..piece }).await?;
        }
    }
}
