//! Runs requests that have scripts on a snapshot, one after another, and records what each did.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use bytes::Bytes;
use shardwright_replica::Txn;

use crate::{
    commands::{
        args::NOT_AN_INTEGER,
        keys,
        table::{self, Action, Eval, Local, Spec, Topic},
    },
    data::Keyspace,
    job::{Job, Outcome, common_slot},
    limits::{ARGUMENT_OVERHEAD_BYTES, MAX_COMMAND_BYTES, MAX_REPLY_BYTES},
    lua::{Flags, Interpreters, Invocation, Limits, Stop},
    machine::{self, Moment, Snapshot, State, digest_of, once},
    node::StoreNode,
    pb::{self, effects::Check, publications::Publication, transaction::Call},
    pubsub::Hub,
    resp::{self, Reply},
};

pub(super) const NO_SCRIPT: &str = "NOSCRIPT No matching script.";
const DIGEST_DIGITS: usize = 40;

/// What a rehearsal needs of its node.
pub(super) struct Stage {
    pub node: Arc<StoreNode>,
    pub hub: Arc<Hub>,
    pub interpreters: Interpreters,
}

/// Why a request's rehearsal did not finish. No other can follow it on the same snapshot.
pub(super) enum Halt {
    NotServed,
    Stopped(Stop),
    /// It looks at all the keys, so other writes must be held back.
    NeedsAllKeys,
    /// It named no key, and has used one of this slot.
    NeedsSlot(u16),
    Fault(io::Error),
}

impl From<io::Error> for Halt {
    fn from(error: io::Error) -> Self {
        Self::Fault(error)
    }
}

pub(super) struct Rehearsal<'a> {
    stage: &'a Stage,
    state: &'a State,
    /// It has the writes of the requests so far.
    txn: Txn,
    now: u64,
    /// The term in which other writes are held back for it, or zero.
    term: u64,
    /// The area and the stored key of each check so far.
    checked: BTreeSet<(u64, Bytes)>,
}

/// One request, while it is rehearsed.
struct Recording<'a> {
    stage: &'a Stage,
    state: &'a State,
    space: Keyspace<'a>,
    /// Absent until it has a slot.
    shard: Option<u32>,
    limits: Limits,
    may_see_all_keys: bool,
    effects: pb::Effects,
    /// The database that the last logged write is in.
    logged_database: Option<u8>,
    publications: Vec<Publication>,
    /// Of its writes and its publications.
    bytes: usize,
}

impl<'a> Rehearsal<'a> {
    pub fn new(stage: &'a Stage, snapshot: &'a Snapshot, term: u64) -> Self {
        let now = stage.node.replica.now().max(snapshot.unix_millis);
        let txn = Txn::at_level(snapshot.rows.clone(), stage.node.replica.level());
        Self { stage, state: &snapshot.state, txn, now, term, checked: BTreeSet::new() }
    }

    /// Gives the request to log, and the outcome that holds if it is applied.
    pub fn run(&mut self, job: &Job, limits: Limits) -> Result<(pb::Request, Outcome), Halt> {
        let Self { stage, state, now, term, .. } = *self;
        let request = &job.request;
        let (areas, epoch) = if job.is_keyless {
            Default::default()
        } else {
            state.served_copy(request.slot).ok_or(Halt::NotServed)?
        };
        let moment = Moment { now, local_now: now, seed: stage.node.seed() };
        let mut logged = pb::Request { slot: request.slot, ..Default::default() };
        let effects = pb::Effects {
            term,
            area: areas.keys,
            unix_millis: now.max(areas.clock_floor),
            seed: moment.seed,
            ..Default::default()
        };
        if let Some(once) = &request.once
            && let Some(reply) = once::recall(&mut self.txn, areas, now, once, &request.args)?
        {
            return Ok((pb::Request { effects: Some(Box::new(effects)), ..logged }, reply.into()));
        }

        let mut space = state.keyspace(&mut self.txn, areas, request.slot, moment);
        space.looked_up = Some(BTreeMap::new());
        let shard = state.shard_of(job.slot()).filter(|_| !job.is_keyless).map(|(shard, _)| shard);
        let logged_database = space.database;
        let mut recording = Recording {
            stage,
            state,
            space,
            shard,
            limits,
            may_see_all_keys: term != 0,
            effects,
            logged_database,
            publications: Vec::new(),
            bytes: 0,
        };
        let reply = match &request.transaction {
            None => recording.request_call(&request.args)?,
            Some(transaction)
                if machine::are_unchanged(
                    &mut recording.space,
                    (epoch, areas.keys),
                    &transaction.watches,
                )
                .map_err(io::Error::from)? =>
            {
                logged.transaction = Some(Box::new(pb::Transaction {
                    calls: Vec::new(),
                    watches: transaction.watches.clone(),
                }));
                recording.transaction(&transaction.calls)?
            }
            Some(_) => Reply::NullArray,
        };

        let Recording { mut space, mut effects, publications, .. } = recording;
        let looked_up = space.looked_up.take().into_iter().flatten();
        let unchecked = looked_up.filter(|(key, _)| self.checked.insert((areas.keys, key.clone())));
        effects.checks = unchecked.map(|(key, version)| Check { key, version }).collect();
        space.finish();
        if let Some(once) = &request.once {
            once::remember(
                &mut self.txn,
                areas,
                now,
                once,
                effects.retry.insert(once::record(once, &request.args, &reply)),
            )?;
        }
        let logged = pb::Request { effects: Some(Box::new(effects)), once: request.once.clone(), ..logged };
        Ok((logged, Outcome { publications, ..reply.into() }))
    }
}

impl Recording<'_> {
    fn transaction(&mut self, calls: &[Call]) -> Result<Reply, Halt> {
        let mut bytes = 0;
        let replies = calls.iter().map(|call| {
            let reply = self.request_call(&call.args)?;
            bytes += reply.size();
            if bytes > MAX_REPLY_BYTES { Err(Halt::Stopped(Stop::Memory)) } else { Ok(reply) }
        });
        replies.collect::<Result<_, _>>().map(Reply::Array)
    }

    /// A command that the client sent.
    fn request_call(&mut self, args: &[Bytes]) -> Result<Reply, Halt> {
        match table::resolve(args) {
            Ok(Spec { action: Action::Eval(eval), .. }) => self.eval(*eval, args),
            Ok(spec) => self.on_keys(spec, args),
            Err(error) => Ok(Reply::Error(error)),
        }
    }

    fn eval(&mut self, eval: Eval, args: &[Bytes]) -> Result<Reply, Halt> {
        let refuse = |error: &str| Ok(Reply::error(error));
        if eval.by_digest && args[1].len() != DIGEST_DIGITS {
            return refuse(NO_SCRIPT);
        }
        let (keys, arguments) = match resp::integer(&args[2])
            .map(|count| usize::try_from(count).map(|count| args[3..].split_at_checked(count)))
        {
            None => return refuse(NOT_AN_INTEGER),
            Some(Err(_)) => return refuse("ERR Number of keys can't be negative"),
            Some(Ok(None)) => return refuse("ERR Number of keys can't be greater than number of args"),
            Some(Ok(Some(both))) => both,
        };
        let Self { stage, state, .. } = *self;
        let digest = digest_for(eval, &args[1]);
        let source = if eval.by_digest {
            state.scripts.get(&digest).map(|script| &script.source)
        } else {
            Some(&args[1])
        };
        let Some(source) = source else { return refuse(NO_SCRIPT) };
        let flags = Flags::of(source).map(|(flags, _)| flags).unwrap_or_default();
        if flags.is_declared && !flags.no_writes && !eval.may_write {
            return refuse("ERR Can not execute a script with write flag using *_ro command.");
        }
        if flags.no_cluster && !stage.node.settings.standalone {
            return refuse("ERR Can not run script on cluster, 'no-cluster' flag is set.");
        }

        let (database, mut halt) = (self.space.database, None);
        let invocation = Invocation {
            digest: &digest,
            source,
            keys,
            args: arguments,
            seed: stage.node.seed(),
            limits: self.limits.clone(),
        };
        let mut commands = |args: Vec<Bytes>| {
            self.script_call(&args, eval.may_write && !flags.no_writes).map_err(|why| halt = Some(why)).ok()
        };
        let reply = stage.interpreters.run(invocation, &mut commands);
        self.space.database = database;
        reply.map_err(|stop| halt.unwrap_or(Halt::Stopped(stop)))
    }

    /// A command that a script sent.
    fn script_call(&mut self, args: &[Bytes], may_write: bool) -> Result<Reply, Halt> {
        let refuse = |error: &str| Ok(Reply::error(error));
        let spec = match table::resolve(args) {
            Ok(spec) => spec,
            Err(_) if table::find(&args[0]).is_some() => {
                return refuse("ERR Wrong number of args calling command from script");
            }
            Err(_) => return refuse("ERR Unknown command called from script"),
        };
        match (spec.handler(self.stage.node.settings.standalone), spec.action, &args[1..]) {
            (Some((_, true)), ..) | (_, Action::Local(Local::Publish(_)), _) if !may_write => {
                refuse("ERR Write commands are not allowed from read-only scripts.")
            }
            (Some(_), ..) => match self.stage.node.replica.require_room() {
                Err(full) if spec.adds_data() => refuse(&format!("OOM {full}")),
                _ => self.on_keys(spec, args),
            },
            (_, Action::Local(Local::Time), _) => Ok(Reply::time(self.space.now)),
            (_, Action::Local(Local::Ping), []) => Ok(Reply::Status("PONG")),
            (_, Action::Local(Local::Ping | Local::Echo), [text]) => Ok(text.clone().into()),
            (_, Action::Local(Local::Select), [index]) => {
                Ok(machine::answer(keys::database(index, false).map(|_| Reply::OK))?)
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
                };
                let audience = self.stage.hub.audience(&publication);
                self.publications.push(publication);
                Ok(audience.into())
            }
            _ => refuse("ERR This Valkey command is not allowed from script"),
        }
    }

    /// Gives an error unless the command's keys are in the request's shard.
    fn check_keys(&self, spec: &Spec, args: &[Bytes]) -> Result<Option<Reply>, Halt> {
        let slot = match common_slot(self.space.database, spec.keys.of(args)) {
            Ok(Some(slot)) => slot,
            Ok(None) => return Ok(Some(machine::refusal_without_keys(args))),
            Err(error) => return Ok(Some(error)),
        };
        let own = self.shard.ok_or(Halt::NeedsSlot(slot))?;
        let is_elsewhere = self.state.shard_of(slot).is_none_or(|(shard, _)| shard != own);
        Ok(is_elsewhere
            .then(|| Reply::error("ERR Script attempted to access keys that do not hash to the same slot")))
    }

    fn on_keys(&mut self, spec: &Spec, args: &[Bytes]) -> Result<Reply, Halt> {
        if let Some(error) = self.check_keys(spec, args)? {
            return Ok(error);
        }
        if matches!(spec.action, Action::Group(_)) && !self.may_see_all_keys {
            return Err(Halt::NeedsAllKeys);
        }
        let writes = spec.handler(true).is_some_and(|(_, writes)| writes);
        if let Some(database) =
            self.space.database.filter(|&it| writes && self.logged_database.replace(it) != Some(it))
        {
            self.effects.writes.push(Call { args: vec!["select".into(), database.to_string().into()] });
        }
        // A write must pick on every replica as it does here.
        self.space.seed = if writes {
            self.effects.seed.wrapping_add(self.effects.writes.len() as u64)
        } else {
            self.stage.node.seed()
        };
        self.space.reply_bytes = 0;
        let reply = machine::answer(machine::call(&mut self.space, args))?;
        if writes && !matches!(reply, Reply::Error(_)) {
            self.count(args)?;
            self.effects.writes.push(Call { args: args.to_vec() });
        }
        let checks = self.space.looked_up.as_ref().map_or(0, BTreeMap::len);
        if checks * ARGUMENT_OVERHEAD_BYTES > MAX_COMMAND_BYTES {
            Err(Halt::Stopped(Stop::Memory))
        } else {
            Ok(reply)
        }
    }

    fn count(&mut self, args: &[Bytes]) -> Result<(), Halt> {
        self.bytes += args.iter().map(|arg| arg.len() + ARGUMENT_OVERHEAD_BYTES).sum::<usize>();
        if self.bytes > MAX_COMMAND_BYTES { Err(Halt::Stopped(Stop::Memory)) } else { Ok(()) }
    }
}

/// The digest of the script that the first argument of `eval` is, or names.
pub(super) fn digest_for(eval: Eval, script: &[u8]) -> String {
    if eval.by_digest { normal_digest(script) } else { digest_of(script) }
}

/// A digest as a client gave it, in the form that scripts are kept under.
pub(super) fn normal_digest(given: &[u8]) -> String {
    String::from_utf8_lossy(&given[..given.len().min(41)]).to_ascii_lowercase()
}
