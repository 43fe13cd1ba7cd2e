//! From a parsed command to its job or its reply.

use std::{io, time::Duration};

use bytes::Bytes;
use shardwright_redis::{
    commands::{
        refusal_without_keys,
        table::{Action, Control, Local, Spec, Subscription, Topic},
    },
    resp::{Frame, Reply},
};
use tokio::time::Instant;

use super::{Connection, MAX_QUEUED, PendingReply};
use crate::{
    job::{Access, Job, access_of, common_slot, once},
    scripts::is_group_setting,
    server::{all_nodes, group_commands, keyless, script_commands, transaction::LocalCall},
};

impl Connection<'_> {
    /// Takes in one command: queues its job, or its reply if it needs no job.
    pub(super) async fn accept(&mut self, frame: Frame) -> io::Result<()> {
        self.server.node.counters.commands.inc();
        self.commands += 1;
        self.room.note_parsed();
        let planned = self.admit(frame).and_then(|(spec, args)| {
            self.last_command = spec.name;
            self.announce(spec, &args);
            Ok((spec, self.plan(spec, args)?))
        });
        let queued = match planned {
            Ok((spec, Plan::Queue(job))) => {
                self.queue_job(spec, job);
                Ok(None)
            }
            Ok((_, Plan::Reply(reply))) => Ok(Some(reply)),
            // Boxed, so that a connection which never gets here does not hold its large future.
            Ok((spec, Plan::Now(action, args))) => {
                Ok(Some(Box::pin(self.run_now(spec, action, args)).await?))
            }
            Err(error) => Err(error),
        };
        let reply = queued.inspect_err(|_| self.session.transaction.abort()).unwrap_or_else(Some);
        self.pending.extend(reply.map(PendingReply::Ready));
        if self.last_command != "client" && !self.session.transaction.is_open() {
            self.session.tracking.end_exception();
        }
        if self.pending.len() >= MAX_QUEUED { self.answer_pending().await } else { Ok(()) }
    }

    fn plan(&mut self, spec: &'static Spec, mut args: Vec<Bytes>) -> Result<Plan, Reply> {
        let (database, is_standalone) = (self.session.database, self.server.node.settings.standalone);
        let ends_transaction = matches!(
            spec.action,
            Action::Control(Control::Exec | Control::Discard) | Action::Local(Local::Quit | Local::Reset)
        );
        if self.session.transaction.is_open() && !ends_transaction {
            // As in Redis Cluster, a command for another node is redirected when it is queued, and not only at EXEC.
            if spec.uses_keys() || matches!(spec.action, Action::Local(Local::Publish(Topic::ShardChannel))) {
                self.check_route(spec, &args)?;
            }
            return self
                .session
                .transaction
                .queue(spec, args, is_standalone)
                .map(|()| Plan::Reply(Reply::Status("QUEUED")));
        }
        let transaction = &mut self.session.transaction;
        Ok(match (spec.action, access_of(spec, is_standalone)) {
            (Action::Local(command), _) => Plan::Now(Now::Local(command), args),
            (Action::Subscription(change), _) => Plan::Now(Now::Subscription(change), args),
            (Action::Group(_), None) => Plan::Now(Now::Group, args),
            (Action::Control(Control::Script | Control::Function), _) => Plan::Now(Now::Script, args),
            (Action::Control(Control::Sync), _) => Plan::Now(Now::Export, args),
            (Action::Control(Control::Once), _) => Plan::Queue(once(database, args)?),
            (Action::Control(Control::Watch), _) => {
                Plan::Now(Now::Job(Some(transaction.watch(database, args.split_off(1))?), Vec::new()), args)
            }
            (Action::Control(Control::Multi), _) => {
                transaction.begin();
                Plan::Reply(Reply::OK)
            }
            (Action::Control(Control::Discard), _) => {
                transaction.discard().map(|()| Plan::Reply(Reply::OK))?
            }
            (Action::Control(Control::Exec), _) => {
                match transaction.take()?.exec(database, self.server.node.replica.level())? {
                    (Some(job), local_calls) if local_calls.is_empty() => Plan::Queue(job),
                    (job, local_calls) => Plan::Now(Now::Job(job, local_calls), args),
                }
            }
            (_, access) => match (common_slot(database, spec.keys.of(&args))?, access.unwrap_or_default()) {
                (None, Access::Script) => {
                    Plan::Queue(Job { is_keyless: true, ..Job::new(0, args, Access::Script) })
                }
                (None, _) => Plan::Reply(refusal_without_keys(&args)),
                (Some(slot), access) => match spec.wait_limit(&args, || self.server.node.replica.now()) {
                    Some(millis) => Plan::Now(Now::Block(Job::new(slot, args, access), millis), Vec::new()),
                    None => Plan::Queue(Job::new(slot, args, access)),
                },
            },
        })
    }

    async fn run_now(&mut self, spec: &'static Spec, action: Now, args: Vec<Bytes>) -> io::Result<Reply> {
        self.answer_pending().await?;
        self.prepare_for_replies().await?;
        // It may wait for any length of time.
        self.room.release();
        let server = self.server;
        let (reply, took) = match action {
            Now::Block(job, millis) => {
                server.clients.count_call(spec, Default::default());
                return self.block(spec, job, millis).await;
            }
            Now::Local(command) => match self.check_shard_channels(spec, &args).await {
                Ok(()) => self.run_local(command, &args).await,
                Err(error) => (error, Duration::ZERO),
            },
            Now::Subscription(change) => {
                let confirmations = self.change_subscriptions(spec, change, &args).await?;
                server.hub.announced().await;
                (confirmations, Duration::ZERO)
            }
            Now::Group => server.group_commands.run(&args).await,
            Now::Script => {
                let own = script_commands::run(server, &args).await;
                (all_nodes::complete(server, self.session.client.id, &args, own).await, Duration::ZERO)
            }
            Now::Export => (self.export().await?, Duration::ZERO),
            Now::Job(None, local_calls) => {
                (self.finish_transaction(Vec::new(), local_calls).await, Duration::ZERO)
            }
            Now::Job(Some(job), local_calls) => match self.run_timed(job).await {
                (Reply::Array(replies), took) => (self.finish_transaction(replies, local_calls).await, took),
                refused => refused,
            },
        };
        self.note_call(spec, &args, took);
        Ok(reply)
    }

    /// Also gives the time that it took.
    async fn run_local(&mut self, command: Local, args: &[Bytes]) -> (Reply, Duration) {
        if command == Local::Client {
            self.show_activity();
        }
        if group_commands::is_about_slot(args) && !self.server.node.settings.standalone {
            return self.server.group_commands.run(args).await;
        }
        if command == Local::Config && is_group_setting(args) {
            return (script_commands::run(self.server, args).await, Duration::ZERO);
        }
        let started = Instant::now();
        let own = keyless::run(self.server, &mut self.session, command, args);
        let took = started.elapsed();
        if matches!(command, Local::Reset | Local::Monitor) {
            self.server.hub.announced().await;
        }
        (all_nodes::complete(self.server, self.session.client.id, args, own).await, took)
    }

    /// Runs the commands that the job did not have, and puts their replies among its own.
    async fn finish_transaction(&mut self, replies: Vec<Reply>, local_calls: Vec<LocalCall>) -> Reply {
        let (mut all, mut replies) = (Vec::new(), replies.into_iter());
        for LocalCall { command, args, place } in local_calls {
            let (reply, _) = self.run_local(command, &args).await;
            if let Some(place) = place {
                all.extend(replies.by_ref().take(place - all.len()).chain([reply]));
            }
        }
        Reply::array(all.into_iter().chain(replies))
    }
}

enum Plan {
    Queue(Job),
    Reply(Reply),
    /// It is run once the commands before it are answered, and before the next is looked at.
    Now(Now, Vec<Bytes>),
}

enum Now {
    Local(Local),
    Group,
    Subscription(Subscription),
    /// SCRIPT or FUNCTION.
    Script,
    Export,
    /// WATCH, or a transaction with commands that the connection runs itself.
    Job(Option<Job>, Vec<LocalCall>),
    /// With its timeout in milliseconds, or zero for none.
    Block(Job, u64),
}
