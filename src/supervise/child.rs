//! One run of a user's command, with all the processes that it starts.

use std::{
    collections::HashSet,
    io,
    os::unix::process::CommandExt,
    pin::pin,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::FutureExt;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getpgid, getrlimit, kill_process, kill_process_group,
    setrlimit, test_kill_process_group, waitpid,
};
use serde::{Deserialize, Serialize};
use shardwright_client::{Name, Order};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStderr, Command},
    sync::watch,
    time::timeout,
};

use super::{
    descendants::{Started, Tree},
    last_lines::LastLines,
};
use crate::args::ChildArgs;

/// A longer line of standard error counts as several.
const MAX_LINE_BYTES: u64 = 8192;
/// How long to wait for a command's last words, if something that it started keeps its standard error open.
const LAST_WORDS_WAIT: Duration = Duration::from_millis(100);

/// A command that runs this program's `subcommand`, in a process group of its own.
pub fn own_command(subcommand: &str, args: &ChildArgs) -> io::Result<Command> {
    // On Linux this works even after an upgrade has replaced the file.
    let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    let stop_timeout = humantime::format_duration(args.stop_timeout).to_string();
    command
        .arg0("shardwright")
        .args([subcommand, "--stop-timeout", &stop_timeout])
        .args(args.open_files.map(|limit| format!("--open-files={limit}")))
        .arg("--")
        .args(&args.command)
        .stdin(Stdio::null())
        .process_group(0);
    Ok(command)
}

/// What a command is told about its shard.
#[derive(Default, Serialize, Deserialize)]
pub struct Subject {
    pub shard: u32,
    pub epoch: u64,
    pub name: Option<Name>,
    pub shards: Option<u32>,
    pub parent: Option<u32>,
}

impl From<&Order> for Subject {
    fn from(&Order { shard, epoch, ref name, shards, parent, .. }: &Order) -> Self {
        Self { shard, epoch, name: name.clone(), shards, parent }
    }
}

impl Subject {
    pub fn tell(&self, command: &mut Command) {
        for (variable, value) in [
            ("SHARDWRIGHT_SHARD", Some(self.shard.to_string())),
            ("SHARDWRIGHT_EPOCH", Some(self.epoch.to_string())),
            ("SHARDWRIGHT_SHARD_NAME", self.name.as_ref().map(Name::to_string)),
            ("SHARDWRIGHT_SHARD_COUNT", self.shards.map(|it| it.to_string())),
            ("SHARDWRIGHT_PARENT", self.parent.map(|it| it.to_string())),
        ] {
            command.env_remove(variable).envs(value.map(|value| (variable, value)));
        }
    }
}

/// Turns this process into the user's command, which the kernel kills if its parent dies.
pub fn become_child(args: &ChildArgs) -> Result<()> {
    #[cfg(target_os = "linux")]
    {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        super::descendants::mark_this_process()?;
    }
    if let Some(limit) = args.open_files {
        setrlimit(Resource::Nofile, Rlimit { current: Some(limit), ..getrlimit(Resource::Nofile) })?;
    }
    let (program, arguments) = args.command.split_first().context("no command was given")?;
    Err(std::process::Command::new(program).args(arguments).exec())
        .context(format!("cannot run {}", program.display()))
}

/// A process that this one has started.
pub struct Run {
    leader: Child,
    started: Started,
    last_lines: watch::Receiver<LastLines>,
}

impl Run {
    /// With `is_quiet`, its standard error is only read for its last lines, and not passed on.
    pub fn start(mut command: Command, is_quiet: bool) -> io::Result<Self> {
        let mut leader = command.stderr(Stdio::piped()).spawn()?;
        let id = leader
            .id()
            .and_then(|id| Pid::from_raw(id as i32))
            .ok_or_else(|| io::Error::other("it has no id"))?;
        let (sender, last_lines) = watch::channel(LastLines::default());
        leader.stderr.take().map(|stderr| tokio::spawn(read_stderr(stderr, sender, is_quiet)));
        Ok(Self { leader, started: Started::new(id), last_lines })
    }

    /// Its process, which leads its process group.
    pub fn id(&self) -> Pid {
        self.started.0
    }

    pub async fn exit(&mut self) -> io::Result<ExitStatus> {
        self.leader.wait().await
    }

    /// How it exited, and the last lines of its standard error.
    pub async fn describe(&mut self, status: ExitStatus) -> String {
        timeout(LAST_WORDS_WAIT, self.last_lines.wait_for(|_| false)).await.ok();
        match self.last_lines.borrow().summary().as_str() {
            "" => status.to_string(),
            line => format!("{status}: {line}"),
        }
    }

    /// Sends SIGTERM, then SIGKILL when `time_is_up`, and returns once nothing that the command started runs. Only the
    /// watchdog may call this.
    pub async fn end(&mut self, time_is_up: impl Future<Output = ()>) {
        let mut time_is_up = pin!(time_is_up.fuse());
        let mut signal = Signal::TERM;
        let mut told = HashSet::new();
        kill_process_group(self.id(), signal).ok();
        loop {
            if time_is_up.as_mut().now_or_never().is_some() {
                signal = Signal::KILL;
                kill_process_group(self.id(), signal).ok();
            }
            let has_exited = !matches!(self.leader.try_wait(), Ok(None));
            let leader = (!has_exited).then_some(self.id());
            let roots = |tree: &Tree| tree.orphans_of(self.id()).into_iter().chain(leader).collect();
            let remaining = Tree::read(|tree| tree.with_descendants(roots(tree))).await;
            if has_exited && remaining.is_empty() && test_kill_process_group(self.id()).is_err() {
                return;
            }
            for process in remaining {
                let has_had_it = signal == Signal::TERM
                    && (getpgid(Some(process)) == Ok(self.id()) || !told.insert(process));
                if !has_had_it {
                    kill_process(process, signal).ok();
                }
                if has_exited {
                    waitpid(Some(process), WaitOptions::NOHANG).ok();
                }
            }
        }
    }
}

async fn read_stderr(stderr: ChildStderr, last_lines: watch::Sender<LastLines>, is_quiet: bool) {
    let mut reader = BufReader::new(stderr);
    let mut ours = tokio::io::stderr();
    let mut line = Vec::new();
    while (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.is_ok_and(|bytes| bytes > 0) {
        last_lines.send_modify(|lines| lines.push(&line));
        if !is_quiet {
            ours.write_all(&line).await.ok();
            ours.flush().await.ok();
        }
        line.clear();
    }
}
