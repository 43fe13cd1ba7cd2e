//! What a worker and its watchdog say to each other: lines of JSON on a socket.

use std::{io, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    net::{UnixStream, unix::OwnedReadHalf},
    sync::mpsc,
};

use super::child::Subject;

#[derive(Serialize, Deserialize)]
pub enum ToWatchdog {
    /// No child may be alive after this uptime.
    LeasedUntil(Duration),
    /// Whose lease to end, and the options to reach the controller with, if the worker dies.
    Attached {
        options: Vec<String>,
        map: String,
        group: String,
        incarnation: u64,
    },
    /// An epoch of 0 starts the upstream, which has no shard of its own.
    Start(Subject),
    Stop {
        shard: u32,
    },
}

#[derive(Serialize, Deserialize)]
pub enum ToWorker {
    /// The process group that now runs a shard, if one does.
    Running {
        shard: u32,
        group: Option<i32>,
    },
    Stopped {
        shard: u32,
    },
    /// The shard's command has ended unasked. `error` is set once that has happened too often to be chance.
    Exited {
        shard: u32,
        error: Option<String>,
    },
    /// It has since run for long enough.
    Recovered {
        shard: u32,
    },
}

pub struct Inbox(Lines<BufReader<OwnedReadHalf>>);

impl Inbox {
    /// `None` once the other process is gone.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Option<T> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }
}

/// Splits the socket into a sender and an inbox. Sending never waits, so a suspended reader blocks nothing. Dropping
/// every sender closes the socket.
pub fn open<T: Serialize + Send + 'static>(
    socket: std::os::unix::net::UnixStream,
) -> io::Result<(mpsc::UnboundedSender<T>, Inbox)> {
    socket.set_nonblocking(true)?;
    let (reader, mut writer) = UnixStream::from_std(socket)?.into_split();
    let (sender, mut queued) = mpsc::unbounded_channel::<T>();
    tokio::spawn(async move {
        while let Some(message) = queued.recv().await {
            let line = serde_json::to_string(&message)? + "\n";
            writer.write_all(line.as_bytes()).await?;
        }
        io::Result::Ok(())
    });
    Ok((sender, Inbox(BufReader::new(reader).lines())))
}
