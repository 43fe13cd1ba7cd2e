//! A child process that does not outlive its test.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicU32, Ordering},
    },
    time::Duration,
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

/// A loopback address that no other test uses, with a port below the ephemeral range.
pub fn free_address() -> String {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let next = NEXT.fetch_add(1, Ordering::Relaxed);
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    // Linux answers on all of 127/8, so there each process has an address of its own.
    match cfg!(target_os = "linux") {
        true => format!("127.{}.{middle}.{low}:{}", high + 1, 12_000 + next),
        false => format!("127.0.0.1:{}", 12_000 + u16::from(low) * 70 + next),
    }
}

pub struct Process {
    command: Command,
    child: Child,
    log: PathBuf,
    /// Its process id, across restarts.
    pub(crate) id: Arc<AtomicU32>,
}

fn send_output_to(log: &Path, command: &mut Command) {
    let file = File::options().create(true).append(true).open(log).unwrap();
    command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
}

impl Process {
    /// Its output is appended to `log`.
    pub fn start(mut command: Command, log: &Path) -> Self {
        send_output_to(log, &mut command);
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()));
        Self { id: Arc::new(child.id().into()), child, command, log: log.to_owned() }
    }

    /// Starts it again with the same command line, killing it first if it runs.
    pub fn restart(&mut self) {
        self.kill();
        self.child = self.command.spawn().unwrap();
        self.id.store(self.child.id(), Ordering::Relaxed);
    }

    /// Starts it again with the same arguments, environment and directory, as another program.
    pub fn restart_as(&mut self, program: &Path) {
        let mut command = Command::new(program);
        command.args(self.command.get_args());
        for (name, value) in self.command.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if let Some(directory) = self.command.get_current_dir() {
            command.current_dir(directory);
        }
        send_output_to(&self.log, &mut command);
        self.command = command;
        self.restart();
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    fn signal(&mut self, signal: Signal) {
        // Once it has been waited for, its id may be another process's.
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    pub fn hang_up(&mut self) {
        self.signal(Signal::HUP);
    }

    /// Returns once every thread has stopped. The signal alone lets them run on until one of them has taken it.
    pub fn pause(&mut self) {
        self.signal(Signal::STOP);
        let states = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        if !self.has_exited() {
            waitid(WaitId::Pid(Pid::from_child(&self.child)), states).unwrap();
        }
    }

    pub fn resume(&mut self) {
        self.signal(Signal::CONT);
    }

    /// Sends SIGTERM.
    pub fn ask_to_stop(&mut self) {
        self.signal(Signal::TERM);
    }

    /// The same, and waits for it to exit.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.ask_to_stop();
        self.exited().await
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub async fn exited(&mut self) -> ExitStatus {
        crate::waiting::eventually("a process exits", async || self.child.try_wait().unwrap()).await
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// A size from `/proc`, such as `VmRSS` or `VmHWM`, in bytes.
    pub fn memory(&self, field: &str) -> u64 {
        self.try_memory(field).expect("the process runs")
    }

    /// The same, for a process that may just have ended.
    pub fn try_memory(&self, field: &str) -> Option<u64> {
        Some(self.figure("status", field)? << 10)
    }

    /// The bytes that it has read from the disk itself, and not from the kernel's cache.
    pub fn disk_read_bytes(&self) -> u64 {
        self.figure("io", "read_bytes").expect("the process runs")
    }

    fn figure(&self, file: &str, field: &str) -> Option<u64> {
        let lines = fs::read_to_string(format!("/proc/{}/{file}", self.child.id())).ok()?;
        lines.lines().find(|line| line.starts_with(field))?.split_whitespace().nth(1)?.parse().ok()
    }

    /// The processor time that it has used, from `/proc`.
    pub fn cpu(&self) -> Duration {
        cpu_of(Path::new(&format!("/proc/{}", self.child.id()))).expect("the process runs")
    }

    /// The same for each of its threads.
    pub fn cpu_by_thread(&self) -> BTreeMap<PathBuf, Duration> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).expect("the process runs");
        threads.flatten().filter_map(|thread| Some((thread.path(), cpu_of(&thread.path())?))).collect()
    }
}

fn cpu_of(directory: &Path) -> Option<Duration> {
    let stat = fs::read_to_string(directory.join("stat")).ok()?;
    let ticks = stat.rsplit(')').next()?.split_whitespace().skip(11).take(2);
    Some(Duration::from_millis(ticks.map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>() * 10))
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.log.display(), self.log());
        }
    }
}
