//! Reads one key, a piece at a time, as the commands that would make it.

use std::time::UNIX_EPOCH;

use anyhow::{Result, bail};
use redis::{Cmd, cmd, pipe};

use super::{
    pages::{PAGE_BYTES, Pages},
    server::Server,
    sinks::{Blob, Piece, Sink},
    streams,
};

/// A deadline that an older server gives as a time to live is not exact.
pub const DEADLINE_SLACK_MS: u64 = 2000;

/// Reads keys from one server, with what that turns out to support.
pub struct Reader {
    pub server: Server,
    pub has_exact_deadlines: bool,
    has_sizes: bool,
    has_field_deadlines: bool,
}

pub struct Header {
    pub kind: String,
    /// In Unix milliseconds.
    pub deadline: Option<i64>,
    /// Roughly, or zero if that is not known.
    pub bytes: u64,
}

impl Reader {
    pub async fn new(server: Server) -> Self {
        let key = "shardwright:no-such-key";
        Self {
            has_exact_deadlines: server.knows(cmd("PEXPIRETIME").arg(key)).await,
            has_sizes: server.knows(cmd("MEMORY").arg("USAGE").arg(key)).await,
            has_field_deadlines: server.knows(cmd("HPTTL").arg(key).arg(("FIELDS", 1, "field"))).await,
            server,
        }
    }

    pub fn deadline_command(&self, key: &[u8]) -> Cmd {
        cmd(if self.has_exact_deadlines { "PEXPIRETIME" } else { "PTTL" }).arg(key).take()
    }

    /// From the reply to that.
    pub fn deadline(&self, time: i64) -> Option<i64> {
        let now = || UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
        (time >= 0).then(|| time + if self.has_exact_deadlines { 0 } else { now() })
    }

    /// Gives `None` if the key does not exist.
    pub async fn header(&self, key: &[u8]) -> Result<Option<Header>> {
        let mut asked = pipe();
        asked.cmd("TYPE").arg(key).add_command(self.deadline_command(key));
        if self.has_sizes { asked.cmd("MEMORY").arg("USAGE") } else { asked.cmd("EXISTS") }.arg(key);
        let (kind, time, bytes): (String, i64, Option<u64>) = self.server.query_all(&asked).await?;
        Ok((kind != "none" && time >= -1).then(|| Header {
            kind,
            deadline: self.deadline(time),
            bytes: bytes.unwrap_or(0),
        }))
    }

    pub async fn read(&self, key: &[u8], header: &Header, sink: &mut impl Sink) -> Result<()> {
        let pages = Pages::new(&self.server, header.bytes);
        match header.kind.as_str() {
            "string" => self.string(key, sink).await?,
            "list" => Self::list(key, pages, sink).await?,
            "hash" => return self.scan(key, ["HSCAN", "HSET"], pages, sink).await,
            "set" => return self.scan(key, ["SSCAN", "SADD"], pages, sink).await,
            "zset" => Self::sorted_set(key, pages, sink).await?,
            "stream" => streams::read(&self.server, key, pages, sink).await?,
            other => bail!("it is of type {other}, which cannot be copied"),
        }
        Ok(())
    }

    async fn string(&self, key: &[u8], sink: &mut impl Sink) -> Result<()> {
        for start in (0..).step_by(PAGE_BYTES as usize) {
            let text: Blob =
                self.server.query(cmd("GETRANGE").arg(key).arg(start).arg(start + PAGE_BYTES - 1)).await?;
            let is_last = (text.len() as u64) < PAGE_BYTES;
            sink.take(match start {
                0 => Piece::one("SET", key, [text]),
                _ => Piece::one("SETRANGE", key, [start.to_string().into(), text]),
            })
            .await?;
            if is_last {
                break;
            }
        }
        Ok(())
    }

    async fn list(key: &[u8], mut pages: Pages<'_>, sink: &mut impl Sink) -> Result<()> {
        let mut first = 0;
        loop {
            let (elements, asked): (Vec<Blob>, _) =
                pages.next(|count| cmd("LRANGE").arg(key).arg(first).arg(first + count - 1).take()).await?;
            let len = elements.len() as u64;
            first += len;
            sink.take(Piece { expected: Some(first), ..Piece::many("RPUSH", key, 1, elements) }).await?;
            if len < asked {
                return Ok(());
            }
        }
    }

    async fn sorted_set(key: &[u8], mut pages: Pages<'_>, sink: &mut impl Sink) -> Result<()> {
        let mut first = 0;
        loop {
            let ask =
                |count| cmd("ZRANGE").arg(key).arg(first).arg(first + count - 1).arg("WITHSCORES").take();
            let (members, asked): (Vec<(Blob, f64)>, _) = pages.next(ask).await?;
            let len = members.len() as u64;
            first += len;
            // Servers differ in how they write a score, so it is written anew.
            let pairs =
                members.into_iter().flat_map(|(member, score)| [format!("{:e}", score + 0.0).into(), member]);
            sink.take(Piece::many("ZADD", key, 2, pairs.collect())).await?;
            if len < asked {
                return Ok(());
            }
        }
    }

    async fn scan(
        &self,
        key: &[u8],
        [scan, add]: [&'static str; 2],
        mut pages: Pages<'_>,
        sink: &mut impl Sink,
    ) -> Result<()> {
        let (is_hash, mut cursor) = (scan == "HSCAN", 0u64);
        loop {
            let ((next, items), _): ((_, Vec<Blob>), _) =
                pages.next(|count| cmd(scan).arg(key).arg(cursor).arg("COUNT").arg(count).take()).await?;
            let fields: Vec<_> =
                items.iter().step_by(2).filter(|_| is_hash && self.has_field_deadlines).cloned().collect();
            sink.take(Piece::many(add, key, 1 + usize::from(is_hash), items)).await?;
            if !fields.is_empty() {
                let deadlines: Vec<i64> = self
                    .server
                    .query(cmd("HPEXPIRETIME").arg(key).arg("FIELDS").arg(fields.len()).arg(&fields))
                    .await?;
                for (field, deadline) in
                    fields.into_iter().zip(deadlines).filter(|(_, deadline)| *deadline >= 0)
                {
                    sink.take(Piece::one(
                        "HPEXPIREAT",
                        key,
                        [deadline.to_string().into(), "FIELDS".into(), "1".into(), field],
                    ))
                    .await?;
                }
            }
            cursor = next;
            if cursor == 0 {
                return Ok(());
            }
        }
    }
}
