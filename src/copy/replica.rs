//! Attaches to one primary as its replica, on a thread of its own, and passes on its snapshot and then its stream.

use std::{
    io::{self, BufRead, BufReader, Read},
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::{Bytes, BytesMut};
use redis::{Cmd, cmd};
use shardwright_host::net::{Security, Stream};
use shardwright_redis::{
    commands::args::word,
    resp::{self, Frame, Parser},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    runtime::{Builder, Runtime},
    sync::mpsc,
    time::timeout,
};

use super::{
    apply::InDoubt,
    changes::{Batch, Change, Databases, Loader},
};
use crate::render;

const ACK_INTERVAL: Duration = Duration::from_millis(200);
/// A primary sends something at least every ten seconds.
const SILENCE: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const READ_BYTES: usize = 256 << 10;
const MAX_LINE_BYTES: u64 = 4096;
/// A snapshot of unknown length is between two marks of this size.
const MARK_BYTES: usize = 40;

pub struct Replica {
    pub address: String,
    pub security: Security,
    pub login: Option<Cmd>,
    pub databases: Databases,
    /// Its place among the source's primaries, and whether there are others.
    pub place: usize,
    pub has_siblings: bool,
    /// The offset up to which the target has its stream.
    pub applied: Arc<AtomicU64>,
    pub batches: mpsc::Sender<Result<Batch>>,
}

/// How far the stream has been passed on. It is never within a transaction.
#[derive(Clone)]
struct Position {
    history: String,
    offset: u64,
    database: i64,
}

/// A connection that tells its primary that it is alive whenever it is read.
struct Link<'a> {
    replica: &'a Replica,
    runtime: &'a Runtime,
    stream: Box<dyn Stream>,
    /// What it says: nothing during the handshake, then a line end, and once it has the snapshot its offset.
    heartbeat: fn(u64) -> Vec<u8>,
    last_heartbeat: Instant,
}

impl Link<'_> {
    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.runtime.block_on(async { self.stream.write_all(bytes).await.and(self.stream.flush().await) })
    }
}

impl Read for Link<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let deadline = Instant::now() + SILENCE;
        while Instant::now() < deadline && !self.replica.batches.is_closed() {
            if self.last_heartbeat.elapsed() >= ACK_INTERVAL {
                self.last_heartbeat = Instant::now();
                self.send(&(self.heartbeat)(self.replica.applied.load(Relaxed)))?;
            }
            match self.runtime.block_on(async { timeout(ACK_INTERVAL, self.stream.read(buffer)).await }) {
                Ok(Ok(0)) => return Err(io::ErrorKind::ConnectionAborted.into()),
                Ok(read) => return read,
                Err(_) => {}
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

/// The next line that is not empty.
fn line(link: &mut BufReader<Link<'_>>) -> io::Result<String> {
    let mut line = String::new();
    while line.trim().is_empty() {
        line.clear();
        link.take(MAX_LINE_BYTES).read_line(&mut line)?;
    }
    Ok(line.trim().to_owned())
}

fn call(link: &mut BufReader<Link<'_>>, command: &Cmd) -> io::Result<String> {
    link.get_mut().send(&command.get_packed_command())?;
    line(link)
}

fn is_broken_connection(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() != io::ErrorKind::InvalidData)
}

impl Replica {
    /// Ends when nobody takes its batches any more, or after it has sent an error.
    pub fn run(self) {
        let Err(error) = Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(Into::into)
            .and_then(|it| self.keep_following(&it));
        self.batches.blocking_send(Err(error)).ok();
    }

    fn keep_following(&self, runtime: &Runtime) -> Result<std::convert::Infallible> {
        let (mut position, mut last_contact) = (None, Instant::now());
        loop {
            let error = match self.attach(runtime, &mut position) {
                Ok((link, position)) => {
                    let Err(error) = self.follow(link, position);
                    last_contact = Instant::now();
                    if is_broken_connection(&error) && !self.batches.is_closed() {
                        render::warn(&format!("lost the connection to {} ({error}); resuming", self.address));
                    }
                    error
                }
                Err(error) => error,
            };
            if !is_broken_connection(&error) || last_contact.elapsed() > SILENCE || self.batches.is_closed() {
                return Err(error.context(format!("cannot follow {}", self.address)));
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    fn pass_on(&self, batch: Batch) -> io::Result<()> {
        self.batches.blocking_send(Ok(batch)).or(Err(io::ErrorKind::BrokenPipe.into()))
    }

    /// Goes on from `position`, or if there is none loads a snapshot.
    fn attach<'a, 'p>(
        &'a self,
        runtime: &'a Runtime,
        position: &'p mut Option<Position>,
    ) -> Result<(BufReader<Link<'a>>, &'p mut Position)> {
        let stream = runtime.block_on(self.security.connect(&self.address))?;
        let link = Link {
            replica: self,
            runtime,
            stream,
            heartbeat: |_| Vec::new(),
            last_heartbeat: Instant::now(),
        };
        let mut link = BufReader::with_capacity(READ_BYTES, link);
        // Valkey writes the deadlines of fields only for a replica that says it can read them. Others refuse the option.
        let introduction = [
            cmd("REPLCONF").arg(("capa", "eof", "capa", "psync2")).take(),
            cmd("REPLCONF").arg(("version", "9.0.0")).take(),
        ];
        self.login.iter().chain(&introduction).try_for_each(|command| call(&mut link, command).map(drop))?;
        let (history, next) = position.as_ref().map_or(("?", -1), |it| (&it.history, it.offset as i64 + 1));
        let reply = call(&mut link, cmd("PSYNC").arg(history).arg(next))?;
        let position = match (&reply.split(' ').collect::<Vec<_>>()[..], position) {
            (["+CONTINUE", renamed @ ..], Some(position)) => {
                renamed.iter().for_each(|history| position.history = (*history).to_owned());
                position
            }
            (["+FULLRESYNC", history, _], Some(old)) if *history == old.history => {
                bail!(InDoubt(
                    "the source no longer has the changes that were missed (see its repl-backlog-size)"
                        .to_owned()
                ))
            }
            (["+FULLRESYNC", ..], Some(_)) => {
                bail!(
                    "it has restarted or been replaced, and may have lost its data. The target keeps what it had"
                )
            }
            (["+FULLRESYNC", history, offset], position) => {
                link.get_mut().heartbeat = |_| b"\n".into();
                self.load_snapshot(&mut link).map_err(|error| match is_broken_connection(&error) {
                    true => InDoubt(format!("the snapshot broke off ({error:#})")).into(),
                    false => error,
                })?;
                position.insert(Position {
                    history: (*history).to_owned(),
                    offset: offset.parse()?,
                    database: 0,
                })
            }
            (["-LOADING" | "-NOMASTERLINK" | "-BUSY", ..], _) => bail!(io::Error::other(reply.clone())),
            _ => bail!(
                "it refuses PSYNC ({}). Stop its writers, and copy without --follow",
                reply.escape_debug()
            ),
        };
        link.get_mut().heartbeat = |offset| cmd("REPLCONF").arg("ACK").arg(offset).get_packed_command();
        Ok((link, position))
    }

    fn load_snapshot(&self, link: &mut BufReader<Link<'_>>) -> Result<()> {
        let header = line(link)?;
        ensure!(header.starts_with('$'), "it sent no snapshot, but {}", header.escape_debug());
        let send = &mut |batch| self.pass_on(batch);
        Loader { databases: self.databases, pattern: None, send, batch: Batch::default() }
            .load(&mut *link)?;
        if header.starts_with("$EOF:") {
            link.read_exact(&mut [0; MARK_BYTES])?;
        }
        Ok(())
    }

    fn follow(
        &self,
        mut link: BufReader<Link<'_>>,
        passed_on: &mut Position,
    ) -> Result<std::convert::Infallible> {
        let (mut parser, mut input, mut received) = (Parser::default(), BytesMut::new(), passed_on.offset);
        let (mut database, mut transaction) = (passed_on.database, None::<Vec<Change>>);
        loop {
            let mut batch = Batch::default();
            while let Some(frame) = parser.next(&mut input)? {
                let args = match frame {
                    Frame::Command(args) => args,
                    Frame::TooLarge(error) => bail!("it sent a command that cannot be applied: {error}"),
                };
                match word(&args[0]).as_str() {
                    "select" => {
                        database = args
                            .get(1)
                            .and_then(|it| resp::integer(it))
                            .context("it sent a malformed SELECT")?
                    }
                    "multi" => transaction = Some(Vec::new()),
                    "exec" => batch.push(transaction.take().unwrap_or_default()),
                    // They change no data.
                    "ping" | "replconf" | "publish" | "spublish" => {}
                    _ => match (self.change(database, args)?, &mut transaction) {
                        (change, Some(transaction)) => transaction.extend(change),
                        (change, None) => batch.push(change.into_iter().collect()),
                    },
                }
                if transaction.is_none() {
                    (passed_on.offset, passed_on.database) = (received - input.len() as u64, database);
                }
            }
            self.pass_on(Batch { position: Some((self.place, passed_on.offset)), ..mem::take(&mut batch) })?;
            let bytes = link.fill_buf()?;
            input.extend_from_slice(bytes);
            let count = bytes.len();
            received += count as u64;
            link.consume(count);
        }
    }

    /// Gives `None` for a command on a database that is left out.
    fn change(&self, database: i64, mut args: Vec<Bytes>) -> Result<Option<Change>> {
        let name = word(&args[0]);
        let names_database = name == "copy" && args.iter().skip(3).any(|arg| word(arg) == "db");
        let database = match name.as_str() {
            "restore-asking" => bail!(InDoubt("a slot is moving in the source".to_owned())),
            "flushall" | "flushdb" if self.has_siblings => {
                bail!(InDoubt("one primary of the source was flushed".to_owned()))
            }
            "function" | "script" => Some(0),
            _ if self.databases.are_all() => Some(database),
            "flushall" => {
                args[0] = "FLUSHDB".into();
                Some(self.databases.to.unwrap_or(0))
            }
            _ if names_database || name == "move" || name == "swapdb" => {
                bail!(
                    "it sent {}, which spans databases. Follow them all, with no number in either URL",
                    name.to_uppercase()
                )
            }
            _ => self.databases.target_of(database)?,
        };
        Ok(database.map(|database| Change { database, args }))
    }
}
