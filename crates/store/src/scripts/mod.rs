//! The scripts that EVALSHA can call, and the SCRIPT command. They are in the group's replicated state, so they outlast
//! an election.

mod functions;
mod settings;

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use shardwright_host::off_thread;
use shardwright_redis::{
    commands::{
        args::{unknown_subcommand, word, wrong_arity},
        table::{self, Action, Naming, Spec},
    },
    resp::{self, Reply},
};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

pub(crate) use self::settings::{group_settings, is_group_setting};
use crate::{
    executor::{Allowance, Basis, Halt, Surroundings},
    job::{Job, Outcome},
    machine::{Answer, NO_SCRIPT, State, digest_for, digest_of, normal_digest},
    node::StoreNode,
    pb::{
        LibraryChange, Script, ScriptChange, ScriptQuery, command::Kind, library_change::OnConflict,
        peer_reply, peer_request::Call,
    },
    peers::call_peer,
};

/// The sequence to give a script that came with EVAL. The state machine gives it its real one.
const NOT_LOADED: u64 = 1;
const COPY_BYTES: usize = 1 << 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a change waits for a leader, and then for this node to have applied it.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(2);
/// How many slow scripts that name no key run at once.
const SLOW_KEYLESS: usize = 2;

pub(crate) struct Scripts {
    node: Arc<StoreNode>,
    surroundings: Arc<Surroundings>,
    keyless_turns: Semaphore,
}

impl Scripts {
    pub fn new(node: Arc<StoreNode>, surroundings: Arc<Surroundings>) -> Self {
        Self { node, surroundings, keyless_turns: Semaphore::new(SLOW_KEYLESS) }
    }

    /// Runs a job that names no key, which any node can. Fails with the slot of the first key that it uses.
    pub async fn run_keyless(&self, job: &Job) -> Result<Outcome, u16> {
        self.prepare(std::slice::from_ref(job)).await;
        let (node, snapshot) = (&self.node, self.node.published.latest());
        let (state, rows) = (snapshot.state.clone().into(), snapshot.rows.clone());
        let now = node.replica.now().max(snapshot.unix_millis);
        let basis = Basis { state, rows, level: node.replica.level(), now, seed: node.seed() };
        let quick = Allowance::Quick { work: node.settings.quick_work, may_read_disk: true };
        let mut result = Some(basis.run(&self.surroundings, job, &quick));
        if matches!(result, Some(Err(Halt::NeedsFullAllowance))) {
            let full = Allowance::Full(self.surroundings.kill_switch.lock().clone());
            let (surroundings, job, _turn) =
                (self.surroundings.clone(), job.clone(), self.keyless_turns.acquire().await);
            result = off_thread(move || basis.run(&surroundings, &job, &full)).await;
        }
        match result {
            Some(Ok(done)) => Ok(done.outcome),
            Some(Err(Halt::NeedsSlot(slot))) => Err(slot),
            _ => Ok(Reply::error("ERR the script was interrupted, and wrote nothing").into()),
        }
    }

    /// Stops the slow scripts that this node is running, and tells whether there were any.
    pub fn kill(&self) -> bool {
        let switch = std::mem::take(&mut *self.surroundings.kill_switch.lock());
        switch.store(true, Relaxed);
        Arc::strong_count(&switch) > 1
    }

    fn kill_command(&self) -> Result<Reply, Reply> {
        if self.kill() {
            Ok(Reply::OK)
        } else {
            Err(Reply::error("NOTBUSY No scripts in execution right now."))
        }
    }

    fn source(&self, digest: &str) -> Option<Script> {
        self.node.published.latest().state.scripts.get(digest).cloned()
    }

    /// Keeps the new scripts of a batch for later calls by digest. Tells whether a script that is still missing is known to be.
    pub async fn prepare(&self, batch: &[Job]) -> bool {
        let mut is_missing = false;
        for args in batch.iter().flat_map(Job::calls) {
            let Some(Spec { action: Action::Eval(eval), .. }) = table::find(&args[0]) else { continue };
            if eval.by == Naming::Function {
                is_missing |= self.node.published.latest().state.function(&args[1]).is_none();
                continue;
            }
            let has_its_keys =
                resp::integer(&args[2]).is_some_and(|count| (0..=args.len() as i64 - 3).contains(&count));
            match self.source(&digest_for(*eval, &args[1])) {
                Some(_) => {}
                None if !has_its_keys => {}
                None if eval.by == Naming::Digest => is_missing = true,
                // If this fails, so does the script, or else a later call gets NOSCRIPT.
                None => drop(self.add(Script { source: args[1].clone(), sequence: NOT_LOADED }).await),
            }
        }
        // A new leader may not have applied the load yet.
        !is_missing || self.node.replica.barrier().await.is_ok()
    }

    async fn add(&self, script: Script) -> Result<String, Reply> {
        let digest = digest_of(&script.source);
        let (surroundings, name, source) = (self.surroundings.clone(), digest.clone(), script.source.clone());
        if let Some(error) =
            off_thread(move || surroundings.interpreters.check(&name, &source)).await.flatten()
        {
            return Err(error);
        }
        self.node.replica.require_room().map_err(|full| Reply::Error(format!("OOM {full}")))?;
        self.change(ScriptChange { scripts: vec![script], ..Default::default() }, || {
            self.source(&digest).is_some()
        })
        .await?;
        Ok(digest)
    }

    /// Has the leader log a change, which is safe to repeat, and waits until it `is_applied` here.
    async fn change(&self, change: ScriptChange, is_applied: impl Fn() -> bool) -> Result<(), Reply> {
        let node = &*self.node;
        let deadline = Instant::now() + CHANGE_TIMEOUT;
        loop {
            let status = node.replica.status().clone();
            let logged = match status.leader_address() {
                _ if status.is_leader() => change_here(node, change.clone()).await.map_err(str::to_owned),
                Some(leader) => match call_peer(
                    node,
                    &node.settings.group,
                    leader,
                    Call::ChangeScripts(change.clone()),
                    CALL_TIMEOUT,
                )
                .await
                {
                    Ok(answer) => answer.map(|answer| answer == peer_reply::Answer::Done(true)),
                    Err(_) => Ok(false),
                },
                None => Ok(false),
            };
            if logged.map_err(|reason| Reply::Error(format!("ERR {reason}")))? {
                break;
            }
            if Instant::now() >= deadline {
                return Err(Reply::error("CLUSTERDOWN The cluster is down"));
            }
            sleep(10 * RETRY_PAUSE).await;
        }
        // Another change may undo it first, so this does not wait long.
        let deadline = Instant::now() + CALL_TIMEOUT;
        while !node.replica.status().is_leader() && !is_applied() && Instant::now() < deadline {
            sleep(RETRY_PAUSE).await;
        }
        Ok(())
    }

    /// Runs SCRIPT, FUNCTION, or a CONFIG SET for which [`is_group_setting`] holds, in this node's group.
    pub async fn run(&self, args: &[Bytes]) -> Reply {
        if self.node.replica.status().is_leader() && args.get(1).is_some_and(|it| word(it) != "kill") {
            self.node.replica.barrier().await.ok();
        }
        let answered = match args {
            [_, _, name, value] if is_group_setting(args) => self.configure(name, value).await,
            [name, _, ..] if word(name) == "function" => self.function_command(args).await,
            [_, _, ..] => self.script_command(args).await,
            _ => Err(Reply::Error(wrong_arity("script"))),
        };
        answered.unwrap_or_else(|error| error)
    }

    async fn script_command(&self, args: &[Bytes]) -> Result<Reply, Reply> {
        let subcommand = word(&args[1]);
        match (&*subcommand, &args[2..]) {
            ("load", [source]) => {
                self.add(Script { source: source.clone(), sequence: 0 }).await.map(Reply::from)
            }
            ("exists", digests @ [_, ..]) => {
                Ok(Reply::array(digests.iter().map(|digest| self.source(&normal_digest(digest)).is_some())))
            }
            ("show", [digest]) => {
                Ok(self.source(&normal_digest(digest)).ok_or(Reply::error(NO_SCRIPT))?.source.into())
            }
            ("flush", options)
                if options.len() <= 1 && options.iter().all(|it| matches!(&*word(it), "sync" | "async")) =>
            {
                let is_empty = || self.node.published.latest().state.scripts.is_empty();
                self.change(ScriptChange { flush: true, ..Default::default() }, is_empty)
                    .await
                    .map(|()| Reply::OK)
            }
            ("flush", _) => Err(Reply::error("ERR SCRIPT FLUSH only support SYNC|ASYNC option")),
            ("kill", []) => self.kill_command(),
            ("load" | "exists" | "show" | "kill" | "help", _) => {
                Err(Reply::Error(wrong_arity(&format!("script|{subcommand}"))))
            }
            _ => Err(Reply::Error(unknown_subcommand("SCRIPT", &args[1]))),
        }
    }
}

/// Tells whether this node logged the change. If not, the caller tries again.
pub(crate) async fn change_here(node: &StoreNode, change: ScriptChange) -> Result<bool, &'static str> {
    match node.executor.command(Kind::Scripts(change)).await {
        Ok(Answer::Refused(reason)) => Err(reason),
        written => Ok(written.is_ok()),
    }
}

/// Some of the scripts that another group lacks.
pub(crate) fn missing_from(node: &StoreNode, query: &ScriptQuery) -> ScriptChange {
    let (snapshot, known) = (node.published.latest(), query.known.iter().collect::<BTreeSet<_>>());
    let missing = snapshot
        .state
        .scripts
        .iter()
        .filter(|(digest, _)| !known.contains(digest))
        .map(|(_, script)| script.clone());
    let mut bytes = 0;
    let has_room = |script: &Script| {
        bytes += script.source.len();
        bytes - script.source.len() < COPY_BYTES
    };
    let mut change = ScriptChange { scripts: missing.take_while(has_room).collect(), ..Default::default() };
    if query.wants_libraries {
        let State { meta, libraries, .. } = &snapshot.state;
        // A standalone store moves as a whole. In a cluster the other group may have been given a newer version.
        let (flush, load) = (node.settings.standalone, libraries.values().cloned().collect());
        change.libraries =
            Some(LibraryChange { flush, load, on_conflict: OnConflict::Keep.into(), ..Default::default() });
        change.events = Some(meta.events).filter(|&events| flush || events != 0);
        change.is_importing = flush.then_some(meta.is_importing);
    }
    change
}

/// Adds another group's scripts to this one's. It gives up at the first failure. The libraries and settings come with the
/// first scripts, which clears `wants_libraries`.
pub(crate) async fn copy_from(node: &StoreNode, group: &str, address: &str, wants_libraries: &mut bool) {
    let mut known: Vec<_> = node.published.latest().state.scripts.keys().cloned().collect();
    loop {
        let query = Call::Scripts(ScriptQuery { known: known.clone(), wants_libraries: *wants_libraries });
        let Ok(Ok(peer_reply::Answer::Scripts(mut change))) =
            call_peer(node, group, address, query, CALL_TIMEOUT).await
        else {
            return;
        };
        known.extend(change.scripts.iter().map(|script| digest_of(&script.source)));
        let (state, is_last) = (node.published.latest().state.clone(), change.scripts.is_empty());
        change
            .libraries
            .take_if(|it| state.libraries_after(it).ok().is_none_or(|after| after == state.libraries));
        change.events.take_if(|it| *it == state.meta.events);
        change.is_importing.take_if(|it| *it == state.meta.is_importing);
        let is_empty = change == ScriptChange::default();
        change.is_from_holder = *wants_libraries;
        let changed = if is_empty { Ok(true) } else { change_here(node, change).await };
        // A refusal would only be repeated.
        *wants_libraries &= changed == Ok(false);
        if is_empty || is_last || changed != Ok(true) {
            return;
        }
    }
}
