//! A program that the drill starts, suspends and kills, with all its descendants.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io,
    net::{TcpListener, UdpSocket},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    net::UnixStream,
    process::Child,
    time::{Instant, sleep},
};

use crate::{
    args::ChildArgs,
    supervise::{Tree, is_stopped, kept_command},
};

/// These would send a copy to some other controller, or make it expect TLS.
const FOREIGN_SETTINGS: [&str; 9] = [
    "TOKEN",
    "TOKEN_FILE",
    "TLS_CA",
    "TLS_CERT",
    "TLS_KEY",
    "SECRETS_DIR",
    "SERVERS",
    "STATE_DIR",
    "ARCHIVE",
];
const LAST_LINES: usize = 5;

/// A free port below the ephemeral range, which stays this drill's while its program is down.
pub struct Port {
    pub number: u16,
    /// Other drills look for this.
    _claim: UdpSocket,
}

impl Port {
    pub fn find() -> Result<Self> {
        let claim = |number| {
            let _claim = UdpSocket::bind(("127.0.0.1", number)).ok()?;
            TcpListener::bind(("127.0.0.1", number)).ok().map(|_| Self { number, _claim })
        };
        (0..1000)
            .find_map(|_| claim(rand::random_range(20_000..32_000)))
            .context("no port on loopback is free")
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.number)
    }
}

pub struct Program {
    args: ChildArgs,
    /// With none, it gets no variable of Shardwright's at all.
    variables: Vec<(&'static str, String)>,
    log: PathBuf,
    running: Option<Running>,
    pub started_at: Instant,
}

struct Running {
    keeper: Child,
    /// The keeper writes here when the program exits, and kills all that is left when this closes.
    socket: UnixStream,
    has_exited: bool,
}

impl Program {
    pub fn new(command: Vec<OsString>, variables: Vec<(&'static str, String)>, log: PathBuf) -> Self {
        let args = ChildArgs { stop_timeout: Duration::ZERO, open_files: None, command };
        Self { args, variables, log, running: None, started_at: Instant::now() }
    }

    pub async fn start(&mut self) -> io::Result<()> {
        self.kill().await;
        let (mut command, socket) = kept_command(&self.args)?;
        for (name, _) in env::vars_os() {
            let setting = name.to_str().and_then(|name| name.strip_prefix("SHARDWRIGHT_"));
            if setting.is_some_and(|it| self.variables.is_empty() || FOREIGN_SETTINGS.contains(&it)) {
                command.env_remove(name);
            }
        }
        let log = File::create(&self.log)?;
        command.envs(self.variables.iter().cloned()).stdout(log.try_clone()?).stderr(log);
        self.running = Some(Running { keeper: command.spawn()?, socket, has_exited: false });
        self.started_at = Instant::now();
        Ok(())
    }

    /// Whether it has ended by itself, or by a signal, since it was last started.
    pub fn has_exited(&mut self) -> bool {
        self.running.as_mut().is_some_and(|it| {
            it.has_exited |= it.socket.try_read(&mut [0; 4]).is_ok();
            it.has_exited
        })
    }

    /// Returns once nothing of it is left.
    pub async fn kill(&mut self) {
        if let Some(Running { mut keeper, socket, .. }) = self.running.take() {
            drop(socket);
            keeper.wait().await.ok();
        }
    }

    /// The program itself comes first.
    fn processes(&self) -> Vec<Pid> {
        let keeper = self.running.as_ref().and_then(|it| Pid::from_raw(it.keeper.id()? as i32));
        Tree::scan().with_descendants(keeper.into_iter().collect()).into_iter().skip(1).collect()
    }

    /// Sends SIGTERM to the program, and once that has exited, to all that is left: it may have been a mere wrapper.
    pub async fn terminate(&mut self, deadline: Instant) {
        let mut told = Vec::new();
        while let processes @ [_, ..] = &self.processes()[..]
            && Instant::now() < deadline
        {
            for &process in &processes[..if self.has_exited() { processes.len() } else { 1 }] {
                if !told.contains(&process) {
                    told.push(process);
                    _ = kill_process(process, Signal::TERM);
                }
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Tells whether every process has stopped, which it waits a while for.
    pub async fn suspend(&self) -> bool {
        for _ in 0..1000 {
            let running: Vec<_> = self.processes().into_iter().filter(|&it| !is_stopped(it)).collect();
            if running.is_empty() {
                return true;
            }
            running.into_iter().for_each(|process| _ = kill_process(process, Signal::STOP));
            sleep(Duration::from_millis(2)).await;
        }
        false
    }

    pub fn resume(&self) {
        self.processes().into_iter().for_each(|process| _ = kill_process(process, Signal::CONT));
    }

    /// The end of what it has printed since it last started.
    pub fn last_lines(&self) -> Vec<String> {
        let text = fs::read(&self.log).unwrap_or_default();
        let lines = text
            .trim_ascii_end()
            .rsplit(|&byte| byte == b'\n')
            .filter(|line| !line.is_empty())
            .take(LAST_LINES);
        let mut lines: Vec<_> =
            lines.map(|line| String::from_utf8_lossy(line).chars().take(300).collect()).collect();
        lines.reverse();
        lines
    }
}
