//! Copies or compares all the keys of one database, many at a time.

use anyhow::{Error, Result};
use futures::TryStreamExt;
use redis::{RedisError, cmd};
use tokio::sync::Semaphore;

use super::{
    MARKER,
    primaries::Primaries,
    read::{Header, Reader},
    report::Report,
    server::{Server, is_forbidden_key, is_passing, retrying},
    sinks::{Blob, Digest, Writer},
};

const KEYS_AT_ONCE: usize = 256;
/// The keys in hand count for their sizes, up to this in all. A larger one has it to itself.
const MEMORY_BYTES: u32 = 16 << 20;
/// A deadline that an older server gives as a time to live is not exact.
const DEADLINE_SLACK_MS: u64 = 2000;

pub struct Transfer<'a> {
    source: Reader,
    pub target: Server,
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
            source: Reader::new(source).await,
            target,
            pattern,
            memory: Semaphore::new(MEMORY_BYTES as usize),
            report,
        }
    }

    /// Calls `visit` with each key of `server`. It gives what is wrong with the key, if anything.
    async fn each_key(
        &self,
        server: &Server,
        doing: &'static str,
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
            problem
                .into_iter()
                .for_each(|problem| self.report.problem(self.source.server.database(), Some(&key), problem));
            bar.inc(1);
            Ok(())
        };
        let keys =
            primaries.scan(self.pattern).try_filter(|key| std::future::ready(key != MARKER.as_bytes()));
        keys.map_ok(one).try_buffer_unordered(KEYS_AT_ONCE).try_collect::<()>().await?;
        bar.finish_and_clear();
        Ok(())
    }

    async fn room_for(&self, header: &Header) -> Result<impl Sized> {
        Ok(self.memory.acquire_many(header.bytes.min(MEMORY_BYTES.into()) as u32).await?)
    }

    pub async fn copy(&self) -> Result<()> {
        let copy = async |key: &[u8]| {
            let Some(header) = self.source.header(key).await? else { return Ok(None) };
            let _room = self.room_for(&header).await?;
            let mut writer = Writer::new(&self.target, key);
            let written = async {
                let left_out = self.source.read(key, &header, &mut writer).await?;
                writer.finish(header.deadline).await.map(|()| left_out)
            };
            let left_out = match written.await {
                // A part of a key would pass for the whole.
                Err(error) if !is_passing(&error) && writer.bytes > 0 => {
                    self.target.query::<()>(cmd("DEL").arg(key)).await.ok();
                    return Err(error);
                }
                written => written?,
            };
            self.report.copied(writer.bytes);
            Ok(left_out)
        };
        self.each_key(&self.source.server, "copying", copy).await
    }

    pub async fn compare(&self) -> Result<()> {
        let target = Reader::new(self.target.clone()).await;
        let compare = async |key: &[u8]| {
            if self.report.has_problem(self.source.server.database(), key) {
                return Ok(None);
            }
            let difference = self.difference(&target, key).await?;
            // The key may have expired between the two readings.
            let difference = if difference.is_some() { self.difference(&target, key).await? } else { None };
            self.report.compared();
            Ok(difference.map(str::to_owned))
        };
        self.each_key(&self.source.server, "comparing", compare).await
    }

    pub async fn find_extras(&self, extras: Extras) -> Result<()> {
        let visit = async |key: &[u8]| {
            let exists = async |server: &Server| server.query::<bool>(cmd("EXISTS").arg(key)).await;
            let is_in_source = match (exists(&self.source.server).await, extras) {
                (Err(error), Extras::Count) if is_forbidden_key(&error) => false,
                (found, _) => found?,
            };
            if is_in_source || !exists(&self.target).await? {
                return Ok(None);
            }
            match extras {
                Extras::Report => return Ok(Some("it is only in the target".to_owned())),
                Extras::Count => self.report.extra(1),
                Extras::Delete => self.report.deleted(self.target.query(cmd("DEL").arg(key)).await?),
            }
            Ok(None)
        };
        self.each_key(&self.target, "looking for extra keys", visit).await
    }

    async fn difference(&self, target: &Reader, key: &[u8]) -> Result<Option<&'static str>> {
        let (ours, theirs) = match tokio::try_join!(self.source.header(key), target.header(key))? {
            (None, _) => return Ok(None),
            (_, None) => return Ok(Some("it is not in the target")),
            (Some(ours), Some(theirs)) if ours.kind != theirs.kind => {
                return Ok(Some("it has another type in the target"));
            }
            (Some(ours), Some(theirs)) => (ours, theirs),
        };
        let slack =
            if self.source.has_exact_deadlines && target.has_exact_deadlines { 0 } else { DEADLINE_SLACK_MS };
        if ours.deadline.unwrap_or(0).abs_diff(theirs.deadline.unwrap_or(0)) > slack {
            return Ok(Some("it has another time to live in the target"));
        }
        let _room = self.room_for(&ours).await?;
        let mut digests = (Digest::default(), Digest::default());
        let left_out = tokio::try_join!(
            self.source.read(key, &ours, &mut digests.0),
            target.read(key, &theirs, &mut digests.1)
        )?;
        if left_out != (None, None) {
            return Ok(Some("its fields have times to live, which are not compared"));
        }
        Ok((digests.0 != digests.1).then_some("it has another value in the target"))
    }
}
