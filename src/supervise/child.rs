//! One child, and the process group that it leads.

use std::{
    io,
    os::unix::process::CommandExt,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, kill_process_group, test_kill_process_group, waitpgid};
use tokio::{
    process::{Child, Command},
    time::sleep,
};

use crate::args::ChildArgs;

const POLL: Duration = Duration::from_millis(5);

/// A command that runs this program's `subcommand`, in a process group of its own.
pub fn own_command(subcommand: &str, args: &ChildArgs) -> io::Result<Command> {
    // On Linux this works even after an upgrade has replaced the file.
    let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    let stop_timeout = humantime::format_duration(args.stop_timeout).to_string();
    command
        .arg0("shardwright")
        .args([subcommand, "--stop-timeout", &stop_timeout, "--"])
        .args(&args.command)
        .process_group(0);
    Ok(command)
}

/// Turns this process into the user's command, which the kernel kills if the watchdog dies.
pub fn become_child(args: &ChildArgs) -> Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let (program, arguments) = args.command.split_first().context("no command was given")?;
    Err(std::process::Command::new(program).args(arguments).exec())
        .context(format!("cannot run {}", program.display()))
}

pub struct ProcessGroup {
    leader: Child,
    pub id: Pid,
}

impl ProcessGroup {
    pub fn start(args: &ChildArgs, shard: u32, epoch: u64) -> io::Result<Self> {
        let variables = [("SHARDWRIGHT_SHARD", shard.to_string()), ("SHARDWRIGHT_EPOCH", epoch.to_string())];
        let leader = own_command("child", args)?.envs(variables).stdin(Stdio::null()).spawn()?;
        let id = leader
            .id()
            .and_then(|id| Pid::from_raw(id as i32))
            .ok_or_else(|| io::Error::other("it has no id"))?;
        Ok(Self { leader, id })
    }

    pub async fn leader_exit(&mut self) -> io::Result<ExitStatus> {
        self.leader.wait().await
    }

    /// Sends SIGTERM, then SIGKILL when `time_is_up`, and returns once no process of the group runs.
    pub async fn end(mut self, time_is_up: impl Future<Output = ()>) {
        kill_process_group(self.id, Signal::TERM).ok();
        tokio::select! {
            () = self.emptied() => return,
            () = time_is_up => {}
        }
        kill_process_group(self.id, Signal::KILL).ok();
        self.emptied().await;
    }

    async fn emptied(&mut self) {
        self.leader.wait().await.ok();
        loop {
            // Reap the group's orphans, which the watchdog inherits. A zombie would still count as a member of the
            // group.
            while let Ok(Some(_)) = waitpgid(self.id, WaitOptions::NOHANG) {}
            if test_kill_process_group(self.id).is_err() {
                return;
            }
            sleep(POLL).await;
        }
    }
}
