//! Copies or compares all the keys of one database, many at a time.

use std::time::Duration;

use anyhow::{Error, Result, ensure};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use redis::{ErrorKind, RedisError, ServerErrorKind, aio::ConnectionManager, cmd};
use tokio::{sync::Semaphore, time::sleep};

use super::{
    MARKER,
    read::{Header, Reader},
    report::Report,
    server::Server,
    sinks::{Blob, Digest, Disturbed, Writer},
};

const KEYS_AT_ONCE: usize = 256;
/// The keys in hand count for their sizes, up to this in all. A larger one has it to itself.
const MEMORY_BYTES: u32 = 16 << 20;
const SCAN_COUNT: u32 = 1000;
/// A key is tried this often, which outlasts an election at either end.
const ATTEMPTS: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// A deadline that an older server gives as a time to live is not exact.
const DEADLINE_SLACK_MS: u64 = 2000;

pub struct Transfer<'a> {
    source: Reader,
    pub target: Server,
    memory: Semaphore,
    report: &'a Report,
}

/// Whether it is about a connection or a leader, and not about the key.
fn is_passing(error: &Error) -> bool {
    let of_server = |error: &RedisError| match error.kind() {
        ErrorKind::Server(ServerErrorKind::ResponseError | ServerErrorKind::ExecAbort)
        | ErrorKind::Parse
        | ErrorKind::UnexpectedReturnType => {
            ["MOVED", "CLUSTERDOWN", "OOM"].iter().any(|code| error.to_string().contains(code))
        }
        _ => error.code() != Some("WRONGTYPE"),
    };
    error.is::<Disturbed>() || error.downcast_ref().is_some_and(of_server)
}

async fn retrying<T>(work: impl AsyncFn() -> Result<T>) -> Result<T> {
    for attempt in 0..ATTEMPTS - 1 {
        match work().await {
            Err(error) if is_passing(&error) => sleep(FIRST_PAUSE * (1 << attempt)).await,
            done => return done,
        }
    }
    work().await
}

fn scan(primary: ConnectionManager) -> impl Stream<Item = Result<Blob>> {
    let page = move |cursor: Option<u64>| {
        let primary = primary.clone();
        async move {
            let Some(cursor) = cursor else { return anyhow::Ok(None) };
            let ask = async || {
                Ok(cmd("SCAN")
                    .arg(cursor)
                    .arg("COUNT")
                    .arg(SCAN_COUNT)
                    .query_async(&mut primary.clone())
                    .await?)
            };
            let (next, keys): (u64, Vec<Blob>) = retrying(ask).await?;
            Ok(Some((stream::iter(keys).map(Ok), Some(next).filter(|&next| next != 0))))
        }
    };
    stream::try_unfold(Some(0), page).try_flatten()
}

impl<'a> Transfer<'a> {
    pub async fn new(source: Server, target: Server, report: &'a Report) -> Self {
        Self {
            source: Reader::new(source).await,
            target,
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
        let ranges = async || {
            anyhow::Ok(
                server.slots().await?.into_iter().map(|(first, last, ..)| (first, last)).collect::<Vec<_>>(),
            )
        };
        let before = ranges().await?;
        let bar = self.report.bar(doing, server.key_count().await?);
        let one = async |key: Blob| {
            let problem = match retrying(async || visit(&key).await).await {
                Err(error) if is_passing(&error) => return Err(error),
                visited => visited.unwrap_or_else(|error| Some(error.to_string())),
            };
            problem
                .into_iter()
                .for_each(|problem| self.report.problem(self.source.server.database(), Some(&key), problem));
            bar.inc(1);
            Ok(())
        };
        let keys = stream::iter(server.primaries().await?)
            .flat_map(scan)
            .try_filter(|key| std::future::ready(key != MARKER.as_bytes()));
        keys.map_ok(one).try_buffer_unordered(KEYS_AT_ONCE).try_collect::<()>().await?;
        bar.finish_and_clear();
        ensure!(
            ranges().await? == before,
            "slots moved in the cluster at {} meanwhile, so keys may have been missed",
            server.name
        );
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

    pub async fn verify(&self, minds_extra_keys: bool) -> Result<()> {
        let target = Reader::new(self.target.clone()).await;
        let compare = async |key: &[u8]| {
            let difference = self.difference(&target, key).await?;
            // The key may have expired between the two readings.
            let difference = if difference.is_some() { self.difference(&target, key).await? } else { None };
            self.report.compared();
            Ok(difference.map(str::to_owned))
        };
        self.each_key(&self.source.server, "comparing", compare).await?;
        let is_extra = async |key: &[u8]| {
            let is_extra = !self.source.server.query::<bool>(cmd("EXISTS").arg(key)).await?
                && self.target.query(cmd("EXISTS").arg(key)).await?;
            Ok(is_extra.then(|| "it is only in the target".to_owned()))
        };
        if minds_extra_keys {
            self.each_key(&self.target, "looking for extra keys", is_extra).await
        } else {
            Ok(())
        }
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
        if ours.deadline.unwrap_or(0).abs_diff(theirs.deadline.unwrap_or(0)) > DEADLINE_SLACK_MS {
            return Ok(Some("it has another time to live in the target"));
        }
        let _room = self.room_for(&ours).await?;
        let mut digests = (Digest::default(), Digest::default());
        tokio::try_join!(
            self.source.read(key, &ours, &mut digests.0),
            target.read(key, &theirs, &mut digests.1)
        )?;
        Ok((digests.0 != digests.1).then_some("it has another value in the target"))
    }
}
