//! What a long-running process needs once: a log, signals and enough file descriptors.

use std::io::{self, IsTerminal};

use anyhow::{Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// SIGTERM and SIGINT.
pub struct Signals([Signal; 2]);

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn unless_interrupted<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            result = work => result,
            () = self.next() => Err(anyhow!("interrupted")),
        }
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Logs our own events at `level` to standard error, unless `SHARDWRIGHT_LOG` has another filter. The libraries'
/// logs are off: they report every missed heartbeat, and whatever matters reaches us as an error.
pub fn begin(json: bool, level: &str) -> Result<Signals> {
    let filter = EnvFilter::try_from_env("SHARDWRIGHT_LOG")
        .unwrap_or_else(|_| format!("off,shardwright={level}").into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).with_target(false);
    if json {
        log.json().init()
    } else {
        log.with_ansi(io::stderr().is_terminal()).init()
    }

    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
    Ok(Signals::listen()?)
}
