//! `--prepare`, `--follow`, `--ready` and `--alive`: shell commands that run beside a shard's child. They need no lease, so the worker runs them
//! itself, each under a `keeper`.

use std::{
    os::unix::process::ExitStatusExt,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use shardwright_client::{BoxError, Follow, Order};
use tokio::{
    io::AsyncReadExt,
    process::Command,
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};

use super::{
    child::{Run, Subject},
    keeper::kept_command,
};
use crate::args::{ChildArgs, WorkerArgs};

const SECRETS: [&str; 3] = ["SHARDWRIGHT_TOKEN", "SHARDWRIGHT_CLUSTER_SECRET", "SHARDWRIGHT_PASSWORD"];
const READY_INTERVAL: Duration = Duration::from_millis(100);
/// After this long, a child that is not ready is reported as failing. It goes on running, and is asked again.
const READY_PATIENCE: Duration = Duration::from_secs(20);
const ALIVE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_READY_COMMANDS: usize = 16;

/// What every process that the worker starts has in its environment.
#[derive(Clone)]
pub struct Environment {
    pub map: String,
    pub group: String,
    /// Random, and new for each run of the worker. It marks that run's processes.
    pub run: String,
}

pub const RUN_VARIABLE: &str = "SHARDWRIGHT_RUN";

impl Environment {
    pub fn apply(&self, command: &mut Command) {
        command.envs([
            ("SHARDWRIGHT_MAP", &self.map),
            ("SHARDWRIGHT_GROUP", &self.group),
            (RUN_VARIABLE, &self.run),
        ]);
        for secret in SECRETS {
            command.env_remove(secret).env_remove(format!("{secret}_FILE"));
        }
        command
            .env_remove("SHARDWRIGHT_SECRETS_DIR")
            .env_remove("SHARDWRIGHT_TOKENS_FILE")
            .env_remove("SHARDWRIGHT_TLS_KEY");
    }
}

/// What a hook is told: its shard, and the group at the other end with its servers.
struct Call<'a>(Subject, &'a str, &'a [String]);

impl<'a> From<&'a Order> for Call<'a> {
    fn from(order: &'a Order) -> Self {
        Self(order.into(), order.peer.as_deref().unwrap_or_default(), &order.servers)
    }
}

pub struct Hooks {
    prepare: Option<ChildArgs>,
    follow: Option<ChildArgs>,
    pub follow_every: Duration,
    ready: Option<ChildArgs>,
    alive: Option<ChildArgs>,
    environment: Environment,
    ready_commands: Semaphore,
}

impl Hooks {
    pub fn new(args: &WorkerArgs, environment: Environment) -> Self {
        let in_shell = |script: &String| ChildArgs {
            command: vec!["sh".into(), "-c".into(), script.into()],
            ..args.child.clone()
        };
        let [prepare, follow, ready, alive] =
            [&args.prepare, &args.follow, &args.ready, &args.alive].map(|it| it.as_ref().map(in_shell));
        let ready_commands = Semaphore::new(MAX_READY_COMMANDS);
        Self { prepare, follow, follow_every: args.follow_every, ready, alive, environment, ready_commands }
    }

    /// Dropping the future kills the command, with all that it has started.
    async fn run(
        &self,
        args: &ChildArgs,
        Call(subject, peer, servers): Call<'_>,
        is_quiet: bool,
    ) -> Result<(), BoxError> {
        let (mut command, mut socket) = kept_command(args)?;
        self.environment.apply(&mut command);
        subject.tell(&mut command);
        command.envs([("SHARDWRIGHT_PEER", peer), ("SHARDWRIGHT_PEER_SERVERS", &servers.join(","))]);
        if is_quiet {
            command.stdout(Stdio::null());
        }
        let mut run = Run::start(command, is_quiet)?;
        let status = match socket.read_i32().await {
            Ok(status) => ExitStatus::from_raw(status),
            Err(_) => run.exit().await?,
        };
        if !status.success() {
            return Err(run.describe(status).await.into());
        }
        // What it has left in the background may run on.
        tokio::spawn(async move { (run.exit().await, socket) });
        Ok(())
    }

    pub async fn prepare(&self, order: &Order) -> Result<(), BoxError> {
        let Some(prepare) = &self.prepare else { return Ok(()) };
        Ok(self
            .run(prepare, order.into(), false)
            .await
            .map_err(|error| format!("--prepare ended with {error}"))?)
    }

    pub fn can_follow(&self) -> bool {
        self.follow.is_some()
    }

    pub async fn follow(
        &self,
        &Follow { shard, ref name, epoch, ref primary, ref servers, shards, parent, .. }: &Follow,
    ) -> Result<(), BoxError> {
        let Some(follow) = &self.follow else { return Ok(()) };
        let subject = Call(Subject { shard, epoch, name: name.clone(), shards, parent }, primary, servers);
        Ok(self.run(follow, subject, false).await.map_err(|error| format!("--follow ended with {error}"))?)
    }

    pub fn asks_if_alive(&self) -> bool {
        self.alive.is_some()
    }

    pub async fn check_alive(&self, order: &Order) -> Result<(), BoxError> {
        let Some(alive) = &self.alive else { return Ok(()) };
        let _turn = self.ready_commands.acquire().await?;
        let ran = timeout(ALIVE_TIMEOUT, self.run(alive, order.into(), true)).await;
        Ok(ran
            .map_err(|_| format!("--alive took more than {ALIVE_TIMEOUT:?}"))?
            .map_err(|error| format!("--alive ended with {error}"))?)
    }

    /// Waits until the shard's child is ready. It gives up early once `is_failing`.
    pub async fn until_ready(&self, order: &Order, is_failing: impl Fn() -> bool) -> Result<(), BoxError> {
        let Some(ready) = &self.ready else { return Ok(()) };
        let deadline = Instant::now() + READY_PATIENCE;
        loop {
            let turn = self.ready_commands.acquire().await?;
            match self.run(ready, order.into(), true).await {
                Ok(()) => return Ok(()),
                Err(error) if Instant::now() >= deadline || is_failing() => {
                    return Err(format!("--ready ended with {error}").into());
                }
                Err(_) => drop(turn),
            }
            sleep(READY_INTERVAL).await;
        }
    }
}
