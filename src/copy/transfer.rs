//! Copies or compares all the keys of one database.
//!
//! Small keys go a page at a time, with DUMP. Any that this does not settle, for whatever reason, go one by one with
//! ordinary commands, and that alone decides what is reported of them.

use anyhow::{Error, Result};
use futures::{TryStreamExt, stream};
use redis::{RedisError, Value, cmd};
use shardwright_redis::rdb::Payload;
use tokio::sync::Semaphore;

use super::{
    MARKER,
    changes::{command, replacement},
    dumps::{Dump, Dumper},
    primaries::{Primaries, SCAN_COUNT},
    read::{DEADLINE_SLACK_MS, Header, Reader},
    report::Report,
    server::{Server, is_forbidden_key, is_passing, retrying},
    sinks::{Blob, Digest, Writer},
};

const PAGES_AT_ONCE: usize = 4;
const KEYS_AT_ONCE: usize = 256;
/// The keys in hand count for their sizes, up to this in all. A larger one has it to itself.
const MEMORY_BYTES: u32 = 16 << 20;

pub struct Transfer<'a> {
    source: Dumper,
    target: Dumper,
    pattern: Option<&'a str>,
    memory: Semaphore,
    report: &'a Report,
}

/// What becomes of a key that only the target has.
#[derive(Clone, Copy)]
pub enum Extras {
    Report,
    Count,
    Delete,
}

fn is_forbidden(error: &Error) -> bool {
    error.downcast_ref::<RedisError>().is_some_and(is_forbidden_key)
}

impl<'a> Transfer<'a> {
    pub async fn new(source: Server, target: Server, pattern: Option<&'a str>, report: &'a Report) -> Self {
        Self {
            source: Dumper::new(Reader::new(source).await),
            target: Dumper::new(Reader::new(target).await),
            pattern,
            memory: Semaphore::new(MEMORY_BYTES as usize),
            report,
        }
    }

    pub fn target(&self) -> &Server {
        &self.target.reader.server
    }

    /// Calls `sift` with each page of the keys of `server`, and `visit` with each key that it gives back. That gives what
    /// is wrong with the key, if anything.
    async fn each_key(
        &self,
        server: &Server,
        doing: &'static str,
        sift: impl AsyncFn(&[Blob]) -> Result<Vec<Blob>>,
        visit: impl AsyncFn(&[u8]) -> Result<Option<String>>,
    ) -> Result<()> {
        let primaries = retrying(async || Primaries::find(server).await).await?;
        let bar = self.report.bar(doing, primaries.key_count().await?);
        let one = async |key: Blob| {
            let problem = match retrying(async || visit(&key).await).await {
                Err(error) if is_forbidden(&error) => {
                    Some("the user may not use it. Leave such keys out with --match".to_owned())
                }
                Err(error) if is_passing(&error) => return Err(error),
                visited => visited.unwrap_or_else(|error| Some(error.to_string())),
            };
            problem.into_iter().for_each(|problem| {
                self.report.problem(self.source.reader.server.database(), Some(&key), problem)
            });
            bar.inc(1);
            Ok(())
        };
        let keys =
            primaries.scan(self.pattern).try_filter(|key| std::future::ready(key != MARKER.as_bytes()));
        let page = async |keys: Vec<Blob>| {
            let count = keys.len();
            let left = sift(&keys).await.unwrap_or(keys);
            bar.inc((count - left.len()) as u64);
            anyhow::Ok(stream::iter(left.into_iter().map(anyhow::Ok)))
        };
        let pages = keys
            .try_chunks(SCAN_COUNT)
            .map_err(|error| error.1)
            .map_ok(page)
            .try_buffer_unordered(PAGES_AT_ONCE);
        pages.try_flatten().map_ok(one).try_buffer_unordered(KEYS_AT_ONCE).try_collect::<()>().await?;
        self.report.end_bar();
        Ok(())
    }

    /// Gives the keys that it has not copied.
    async fn copy_small(&self, keys: &[Blob]) -> Result<Vec<Blob>> {
        let (chunks, mut left) = self.source.by_size(keys).await?;
        let mut copied = (0, 0);
        for keys in chunks {
            let mut writes = Vec::new();
            for (key, dump) in keys.iter().zip(self.source.dump(&keys).await?) {
                let write = dump.ok().flatten().and_then(|Dump { payload, deadline }| {
                    let parts = Payload::open(&payload)?.parts().ok()?;
                    let write =
                        command(&replacement(key.clone().into(), &parts, deadline.map(|it| it as u64)));
                    Some(((key, payload.len() as u64), (&key[..], vec![write])))
                });
                write.map_or_else(|| left.push(key.clone()), |write| writes.push(write));
            }
            let (sent, writes): (Vec<_>, Vec<_>) = writes.into_iter().unzip();
            for ((key, bytes), replies) in sent.into_iter().zip(self.target.ask(writes).await?) {
                if replies == [Value::Okay] {
                    copied = (copied.0 + 1, copied.1 + bytes)
                } else {
                    left.push(key.clone())
                }
            }
        }
        self.report.copied(copied.0, copied.1);
        Ok(left)
    }

    /// Gives the keys that it has not found equal.
    async fn compare_small(&self, keys: &[Blob]) -> Result<Vec<Blob>> {
        let (chunks, mut left) = self.source.by_size(keys).await?;
        for chunk in chunks {
            let (chunks, large) = self.target.by_size(&chunk).await?;
            left.extend(large);
            for keys in chunks {
                let (ours, theirs) = tokio::try_join!(self.source.dump(&keys), self.target.dump(&keys))?;
                let is_equal = |pair: &(_, _)| match pair {
                    (Ok(Some::<Dump>(ours)), Ok(Some::<Dump>(theirs))) => {
                        self.agree(ours.deadline, theirs.deadline)
                            && ours.fingerprint() == theirs.fingerprint()
                    }
                    _ => false,
                };
                left.extend(
                    keys.into_iter()
                        .zip(ours.into_iter().zip(theirs))
                        .filter(|it| !is_equal(&it.1))
                        .map(|it| it.0),
                );
            }
        }
        self.report.compared(keys.len() - left.len());
        Ok(left)
    }

    async fn not_known_in_source(&self, keys: &[Blob]) -> Result<Vec<Blob>> {
        let replies =
            self.source.ask(keys.iter().map(|key| (&key[..], vec![cmd("EXISTS").arg(key).take()]))).await?;
        Ok(keys
            .iter()
            .zip(replies)
            .filter(|(_, replies)| *replies != [Value::Int(1)])
            .map(|(key, _)| key.clone())
            .collect())
    }

    fn agree(&self, ours: Option<i64>, theirs: Option<i64>) -> bool {
        let is_exact = self.source.reader.has_exact_deadlines && self.target.reader.has_exact_deadlines;
        ours.unwrap_or(0).abs_diff(theirs.unwrap_or(0)) <= if is_exact { 0 } else { DEADLINE_SLACK_MS }
    }

    async fn room_for(&self, header: &Header) -> Result<impl Sized> {
        Ok(self.memory.acquire_many(header.bytes.min(MEMORY_BYTES.into()) as u32).await?)
    }

    pub async fn copy(&self) -> Result<()> {
        let copy = async |key: &[u8]| {
            let Some(header) = self.source.reader.header(key).await? else { return Ok(None) };
            let _room = self.room_for(&header).await?;
            let mut writer = Writer::new(self.target(), key);
            let written = async {
                self.source.reader.read(key, &header, &mut writer).await?;
                writer.finish(header.deadline).await
            };
            match written.await {
                // A part of a key would pass for the whole.
                Err(error) if !is_passing(&error) && writer.bytes > 0 => {
                    self.target().query::<()>(cmd("DEL").arg(key)).await.ok();
                    return Err(error);
                }
                written => written?,
            }
            self.report.copied(1, writer.bytes);
            Ok(None)
        };
        self.each_key(&self.source.reader.server, "copying", async |keys| self.copy_small(keys).await, copy)
            .await
    }

    pub async fn compare(&self) -> Result<()> {
        let compare = async |key: &[u8]| {
            if self.report.has_problem(self.source.reader.server.database(), key) {
                return Ok(None);
            }
            let difference = self.difference(key).await?;
            // The key may have expired between the two readings.
            let difference = if difference.is_some() { self.difference(key).await? } else { None };
            self.report.compared(1);
            Ok(difference.map(str::to_owned))
        };
        self.each_key(
            &self.source.reader.server,
            "comparing",
            async |keys| self.compare_small(keys).await,
            compare,
        )
        .await
    }

    pub async fn find_extras(&self, extras: Extras) -> Result<()> {
        let visit = async |key: &[u8]| {
            let exists = async |server: &Server| server.query::<bool>(cmd("EXISTS").arg(key)).await;
            let is_in_source = match (exists(&self.source.reader.server).await, extras) {
                (Err(error), Extras::Count) if is_forbidden_key(&error) => false,
                (found, _) => found?,
            };
            if is_in_source || !exists(self.target()).await? {
                return Ok(None);
            }
            match extras {
                Extras::Report => return Ok(Some("it is only in the target".to_owned())),
                Extras::Count => self.report.extra(1),
                Extras::Delete => self.report.deleted(self.target().query(cmd("DEL").arg(key)).await?),
            }
            Ok(None)
        };
        self.each_key(
            self.target(),
            "looking for extra keys",
            async |keys| self.not_known_in_source(keys).await,
            visit,
        )
        .await
    }

    async fn difference(&self, key: &[u8]) -> Result<Option<&'static str>> {
        let target = &self.target.reader;
        let (ours, theirs) = match tokio::try_join!(self.source.reader.header(key), target.header(key))? {
            (None, _) => return Ok(None),
            (_, None) => return Ok(Some("it is not in the target")),
            (Some(ours), Some(theirs)) if ours.kind != theirs.kind => {
                return Ok(Some("it has another type in the target"));
            }
            (Some(ours), Some(theirs)) => (ours, theirs),
        };
        if !self.agree(ours.deadline, theirs.deadline) {
            return Ok(Some("it has another time to live in the target"));
        }
        let _room = self.room_for(&ours).await?;
        let mut digests = (Digest::default(), Digest::default());
        tokio::try_join!(
            self.source.reader.read(key, &ours, &mut digests.0),
            target.read(key, &theirs, &mut digests.1)
        )?;
        Ok((digests.0 != digests.1).then_some("it has another value in the target"))
    }
}
