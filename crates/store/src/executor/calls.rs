//! The commands of one job: those that the client sent, and those that its scripts send.

use std::io;

use bytes::Bytes;
use shardwright_redis::{
    acl::User,
    commands::{
        self,
        args::NOT_AN_INTEGER,
        keys,
        table::{self, Action, Eval, GroupCommand, Local, Naming, Spec, Topic},
    },
    data::{Failure, Keyspace},
    limits::{ARGUMENT_OVERHEAD_BYTES, MAX_COMMAND_BYTES},
    lua::{Flags, Invocation, Limits, Stop},
    resp::{self, Reply},
};
use shardwright_replica::Level;

use super::{
    result::{Abort, Done},
    surroundings::Surroundings,
};
use crate::{
    job::{Job, check_level, common_slot, log_flush},
    machine::{NO_SCRIPT, State, are_unchanged, digest_for},
    pb::{self, publications::Publication, transaction::Call},
};

const DIGEST_DIGITS: usize = 40;

pub(super) struct Calls<'a> {
    surroundings: &'a Surroundings,
    state: &'a State,
    space: Keyspace<'a>,
    /// Absent until it has a slot.
    shard: Option<u32>,
    limits: Limits,
    /// Who sent its scripts, and what they may do if that is limited.
    caller: pb::Caller,
    user: Option<User>,
    saw_all_keys: bool,
    /// Its writes are filled in only at level 2.
    effects: pb::Effects,
    /// The database that the last of those is in.
    logged_database: Option<u8>,
    /// How many seeds it has used for anything but those writes.
    seeds: u64,
    publications: Vec<Publication>,
    /// Of its scripts' writes and publications.
    bytes: usize,
}

impl<'a> Calls<'a> {
    pub fn new(
        surroundings: &'a Surroundings,
        state: &'a State,
        mut space: Keyspace<'a>,
        job: &Job,
        limits: Limits,
    ) -> Self {
        state.watch_for_events(&mut space);
        space.is_import = job.request.is_import;
        let caller = job.request.caller.as_deref().cloned().unwrap_or_default();
        Self {
            // Rules that cannot be read allow nothing.
            user: (!caller.permissions.is_empty())
                .then(|| User::parse(&caller.permissions).unwrap_or_default()),
            caller,
            surroundings,
            state,
            shard: state.shard_of(job.slot()).filter(|_| !job.is_keyless).map(|(shard, _)| shard),
            limits,
            saw_all_keys: false,
            effects: pb::Effects { unix_millis: space.now, seed: space.seed, ..Default::default() },
            logged_database: space.database,
            seeds: 0,
            publications: Vec::new(),
            bytes: 0,
            space,
        }
    }

    /// `copy` is the epoch and the area that are served.
    pub fn request(&mut self, request: &pb::Request, copy: (u64, u64)) -> Result<Reply, Abort> {
        let Some(transaction) = &request.transaction else { return self.request_call(&request.args) };
        if !are_unchanged(&mut self.space, copy, &transaction.watches).map_err(io::Error::from)? {
            return Ok(Reply::NullArray);
        }
        let replies = transaction.calls.iter().map(|call| self.request_call(&call.args));
        replies.collect::<Result<_, _>>().map(Reply::Array)
    }

    pub fn finish(self, done: &mut Done) {
        (done.outcome.publications, done.effects) = (self.publications, self.effects);
        (done.keys.is_all, done.earliest_deadline) = (self.saw_all_keys, self.space.earliest_deadline);
        done.outcome.tally = self.space.tally;
        self.space.finish();
    }

    /// A command that the client sent.
    fn request_call(&mut self, args: &[Bytes]) -> Result<Reply, Abort> {
        let counted = self.space.reply_bytes;
        let reply = match table::resolve(args) {
            Ok(Spec { action: Action::Eval(eval), .. }) => self.eval(*eval, args)?,
            Ok(Spec { action: Action::Local(Local::Publish(_)), .. }) => self.script_call(args, true)?,
            Ok(spec) => return self.on_keys(spec, args),
            Err(error) => Reply::Error(error),
        };
        self.space.reply_bytes = counted + reply.size();
        if self.space.reply_bytes > self.space.reply_room {
            Err(Abort::Stopped(Stop::Memory))
        } else {
            Ok(reply)
        }
    }

    fn next_seed(&mut self) -> u64 {
        self.seeds += 1;
        !self.effects.seed.wrapping_add(self.seeds)
    }

    fn eval(&mut self, eval: Eval, args: &[Bytes]) -> Result<Reply, Abort> {
        let refuse = |error: &str| Ok(Reply::error(error));
        let Self { surroundings, state, .. } = *self;
        let function = if eval.by == Naming::Function { state.function(&args[1]) } else { None };
        if eval.by == Naming::Function && function.is_none() {
            return refuse("ERR Function not found");
        }
        if eval.by == Naming::Digest && args[1].len() != DIGEST_DIGITS {
            return refuse(NO_SCRIPT);
        }
        let (keys, arguments) = match resp::integer(&args[2])
            .map(|count| usize::try_from(count).map(|count| args[3..].split_at_checked(count)))
        {
            None if function.is_some() => return refuse("ERR Bad number of keys provided"),
            None => return refuse(NOT_AN_INTEGER),
            Some(Err(_)) => return refuse("ERR Number of keys can't be negative"),
            Some(Ok(None)) => return refuse("ERR Number of keys can't be greater than number of args"),
            Some(Ok(Some(both))) => both,
        };
        let digest =
            function.map_or_else(|| digest_for(eval, &args[1]), |(library, _)| library.digest.clone());
        let source = match eval.by {
            Naming::Source => Some(&args[1]),
            Naming::Digest => state.scripts.get(&digest).map(|script| &script.source),
            Naming::Function => function.map(|(library, _)| &library.source),
        };
        let Some(source) = source else { return refuse(NO_SCRIPT) };
        let flags = match function {
            Some((_, function)) => Flags::declared(&function.flags),
            None => Flags::of(source).map(|(flags, _)| flags).unwrap_or_default(),
        };
        if flags.is_declared && !flags.no_writes && !eval.may_write {
            return refuse("ERR Can not execute a script with write flag using *_ro command.");
        }
        if flags.no_cluster && !state.is_standalone() {
            return refuse("ERR Can not run script on cluster, 'no-cluster' flag is set.");
        }

        self.space.spend(source.len() as u64 >> 10)?;
        let (database, mut halt) = (self.space.database, None);
        let invocation = Invocation {
            digest: &digest,
            source,
            function: function.map(|(_, function)| function.name.as_str()),
            keys,
            args: arguments,
            seed: self.next_seed(),
            limits: self.limits.clone(),
        };
        let mut commands = |args: Vec<Bytes>| {
            self.script_call(&args, eval.may_write && !flags.no_writes).map_err(|why| halt = Some(why)).ok()
        };
        let reply = surroundings.interpreters.run(invocation, &mut commands);
        self.space.database = database;
        reply.map_err(|stop| halt.unwrap_or(Abort::Stopped(stop)))
    }

    /// A command that a script sent.
    fn script_call(&mut self, args: &[Bytes], may_write: bool) -> Result<Reply, Abort> {
        let refuse = |error: &str| Ok(Reply::error(error));
        let spec = match table::resolve(args) {
            Ok(spec) => spec,
            Err(_) if table::find(&args[0]).is_some() => {
                return refuse("ERR Wrong number of args calling command from script");
            }
            Err(_) => return refuse("ERR Unknown command called from script"),
        };
        if let (Action::Local(Local::Acl), [_, subcommand, command @ ..]) = (spec.action, args)
            && subcommand == "dryrun"
        {
            let Ok(spec) = table::resolve(command) else {
                return refuse("ERR Invalid command passed to server.acl_check_cmd()");
            };
            return Ok(if self.check_user(spec, command).is_ok() { Reply::OK } else { Reply::Null });
        }
        if let Err(error) = self.check_user(spec, args) {
            self.surroundings.counters.denied_commands.inc();
            return refuse(&format!("ERR ACL failure in script: {}", error.trim_start_matches("NOPERM ")));
        }
        if let Err(error) = check_level(spec, self.space.level()) {
            return Ok(error);
        }
        match (spec.handler(self.state.is_standalone()), spec.action, &args[1..]) {
            (Some((_, true)), ..) | (_, Action::Local(Local::Publish(_)), _) if !may_write => {
                refuse("ERR Write commands are not allowed from read-only scripts.")
            }
            (Some((_, writes)), ..) => {
                if let Some(full) =
                    spec.adds_data().then(&self.surroundings.require_room).and_then(Result::err)
                {
                    return refuse(&format!("OOM {full}"));
                }
                if let Some(error) = self.check_keys(spec, args)? {
                    return Ok(error);
                }
                if matches!(spec.action, Action::Group(GroupCommand::Flush | GroupCommand::Swap)) {
                    log_flush(spec, self.space.database, &self.caller);
                }
                self.space.reply_bytes = 0;
                let reply = self.on_keys(spec, args)?;
                if writes && !matches!(reply, Reply::Error(_)) {
                    self.count(args)?;
                }
                Ok(reply)
            }
            (_, Action::Local(Local::Time), _) => Ok(Reply::time(self.space.now)),
            (_, Action::Local(Local::Ping), []) => Ok(Reply::Status("PONG")),
            (_, Action::Local(Local::Ping | Local::Echo), [text]) => Ok(text.clone().into()),
            (_, Action::Local(Local::Select), [index]) => {
                Ok(keys::database(index, false).map(|_| Reply::OK).or_else(Failure::into_reply)?)
            }
            (_, Action::Local(Local::Wait), _) => Ok(Reply::Integer(0)),
            (_, Action::Local(Local::Publish(topic)), [channel, payload]) => {
                if topic == Topic::ShardChannel
                    && let Some(error) = self.check_keys(spec, args)?
                {
                    return Ok(error);
                }
                self.count(args)?;
                let publication = Publication {
                    channel: channel.clone(),
                    payload: payload.clone(),
                    sharded: topic == Topic::ShardChannel,
                    ..Default::default()
                };
                let audience = (self.surroundings.audience)(&publication);
                self.publications.push(publication);
                Ok(audience.into())
            }
            _ => refuse("ERR This Valkey command is not allowed from script"),
        }
    }

    fn check_user(&self, spec: &Spec, args: &[Bytes]) -> Result<(), String> {
        self.user.as_ref().map_or(Ok(()), |user| user.check(spec, args))
    }

    /// Gives an error unless the command's keys are in the request's shard.
    fn check_keys(&self, spec: &Spec, args: &[Bytes]) -> Result<Option<Reply>, Abort> {
        let slot = match common_slot(self.space.database, spec.keys.of(args)) {
            Ok(Some(slot)) => slot,
            Ok(None) => return Ok(Some(commands::refusal_without_keys(args))),
            Err(error) => return Ok(Some(error)),
        };
        let own = self.shard.ok_or(Abort::NeedsSlot(slot))?;
        let is_elsewhere = self.state.shard_of(slot).is_none_or(|(shard, _)| shard != own);
        Ok(is_elsewhere
            .then(|| Reply::error("ERR Script attempted to access keys that do not hash to the same slot")))
    }

    fn on_keys(&mut self, spec: &Spec, args: &[Bytes]) -> Result<Reply, Abort> {
        self.saw_all_keys |= matches!(spec.action, Action::Group(_));
        // As in Redis, what is done to whole databases has no events.
        let replaced = self.space.replaced.take_if(|_| matches!(spec.action, Action::Group(_)));
        let is_logged = self.space.level() < Level::THREE && spec.writes();
        if let Some(database) =
            self.space.database.filter(|&it| is_logged && self.logged_database.replace(it) != Some(it))
        {
            self.effects.writes.push(Call { args: vec!["select".into(), database.to_string().into()] });
        }
        // At level 2 each replica runs the write, so its random choices need the same seed everywhere.
        self.space.seed = if is_logged {
            self.effects.seed.wrapping_add(self.effects.writes.len() as u64)
        } else {
            self.next_seed()
        };
        let reply = commands::call_resolved(&mut self.space, spec, args)?;
        if let Some(error) = self.space.spoilt {
            return Err(Abort::Refused(error));
        }
        self.publications.extend(self.state.take_events(&mut self.space, args));
        self.space.replaced = self.space.replaced.take().or(replaced);
        if is_logged && !matches!(reply, Reply::Error(_)) {
            self.effects.writes.push(Call { args: args.to_vec() });
        }
        Ok(reply)
    }

    fn count(&mut self, args: &[Bytes]) -> Result<(), Abort> {
        self.bytes += args.iter().map(|arg| arg.len() + ARGUMENT_OVERHEAD_BYTES).sum::<usize>();
        if self.bytes > MAX_COMMAND_BYTES { Err(Abort::Stopped(Stop::Memory)) } else { Ok(()) }
    }
}
