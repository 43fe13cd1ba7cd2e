//! The process that stands between this program and a hook, or a copy in a drill, so that nothing of that outlives it.
//!
//! Its standard input is a socket. It writes the command's exit status there, and stays while anything that the command
//! started still runs. When this program closes the socket, or dies, it kills all of that.

use std::{
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    thread,
};

use anyhow::Result;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_current_process_group, kill_process, wait};
use tokio::process::Command;

use super::{child::own_command, descendants::Tree};
use crate::args::ChildArgs;

/// A command that runs `args` under a keeper, and the other end of that keeper's socket.
pub fn kept_command(args: &ChildArgs) -> io::Result<(Command, tokio::net::UnixStream)> {
    let (ours, keepers) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let mut command = own_command("keeper", args)?;
    command.stdin(OwnedFd::from(keepers));
    Ok((command, ours.try_into()?))
}

pub fn keep(args: &ChildArgs) -> Result<()> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(getpid()))?;
    let mut worker = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // In this process's group, which is all that can be found of it elsewhere than on Linux.
    let command = own_command("child", args)?.as_std_mut().process_group(getpid().as_raw_pid()).spawn()?;
    let command = Pid::from_child(&command);

    let mut closing = worker.try_clone()?;
    thread::spawn(move || {
        _ = closing.read(&mut [0]);
        while let [_, descendants @ ..] = &Tree::scan().with_descendants(vec![getpid()])[..]
            && !descendants.is_empty()
        {
            descendants.iter().for_each(|&process| _ = kill_process(process, Signal::KILL));
        }
        kill_current_process_group(Signal::KILL)
    });
    while let Ok(Some((process, status))) = wait(WaitOptions::empty()) {
        if process == command {
            worker.write_all(&status.as_raw().to_be_bytes()).ok();
        }
    }
    Ok(())
}
