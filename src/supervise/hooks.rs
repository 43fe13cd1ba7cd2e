//! `--prepare` and `--ready`: shell commands that run beside a shard's child. They need no lease, so the worker runs them
//! itself.

use std::{process::Stdio, time::Duration};

use shardwright_client::{BoxError, Order};
use tokio::{
    process::Command,
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::child::{Run, own_command};
use crate::args::ChildArgs;

const SECRETS: [&str; 3] = ["SHARDWRIGHT_TOKEN", "SHARDWRIGHT_CLUSTER_SECRET", "SHARDWRIGHT_PASSWORD"];
const READY_INTERVAL: Duration = Duration::from_millis(100);
/// After this long, a child that is not ready is reported as failing. It goes on running, and is asked again.
const READY_PATIENCE: Duration = Duration::from_secs(20);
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
    }
}

pub struct Hooks {
    prepare: Option<ChildArgs>,
    ready: Option<ChildArgs>,
    environment: Environment,
    ready_commands: Semaphore,
}

impl Hooks {
    pub fn new(
        prepare: Option<String>,
        ready: Option<String>,
        child: &ChildArgs,
        environment: Environment,
    ) -> Self {
        let in_shell = |script: String| ChildArgs {
            command: vec!["sh".into(), "-c".into(), script.into()],
            ..child.clone()
        };
        let ready_commands = Semaphore::new(MAX_READY_COMMANDS);
        Self { prepare: prepare.map(in_shell), ready: ready.map(in_shell), environment, ready_commands }
    }

    /// Dropping the future kills the command.
    async fn run(&self, args: &ChildArgs, order: &Order, is_quiet: bool) -> Result<(), BoxError> {
        let mut command = own_command("child", args)?;
        self.environment.apply(&mut command);
        command.envs([
            ("SHARDWRIGHT_SHARD", order.shard.to_string()),
            ("SHARDWRIGHT_EPOCH", order.epoch.to_string()),
            ("SHARDWRIGHT_PEER", order.peer.as_deref().unwrap_or_default().to_owned()),
            ("SHARDWRIGHT_PEER_SERVERS", order.servers.join(",")),
        ]);
        if is_quiet {
            command.stdout(Stdio::null());
        }
        let mut run = Run::start(command, is_quiet)?;
        let status = run.exit().await?;
        if status.success() { Ok(()) } else { Err(run.describe(status).await.into()) }
    }

    pub async fn prepare(&self, order: &Order) -> Result<(), BoxError> {
        let Some(prepare) = &self.prepare else { return Ok(()) };
        Ok(self.run(prepare, order, false).await.map_err(|error| format!("--prepare ended with {error}"))?)
    }

    /// Waits until the shard's child is ready. It gives up early once `is_failing`.
    pub async fn until_ready(&self, order: &Order, is_failing: impl Fn() -> bool) -> Result<(), BoxError> {
        let Some(ready) = &self.ready else { return Ok(()) };
        let deadline = Instant::now() + READY_PATIENCE;
        loop {
            let turn = self.ready_commands.acquire().await?;
            match self.run(ready, order, true).await {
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
