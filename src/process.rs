//! What a long-running process needs once: a log, signals and enough file descriptors.

use std::{env, io, os::unix::process::CommandExt, process::Command};

use anyhow::{Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::log;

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

/// Starts the log, and raises the limit on open files as far as it goes.
pub fn begin(json: bool, log_filter: &str) -> Result<Signals> {
    log::start(json, log_filter)?;
    // Once this is handled, a write past the limit on a file's size fails, and does not kill the process.
    drop(signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);

    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
    Ok(Signals::listen()?)
}

/// Replaces this process with a new run of the same command. It returns only if that fails.
pub fn restart() {
    log::finish(|| ());
    if let Ok(program) = env::current_exe() {
        _ = Command::new(program).args(env::args_os().skip(1)).exec();
    }
}
