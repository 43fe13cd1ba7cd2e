//! A standalone store in memory, with no node around it. The fuzzer runs commands and scripts on these.

use std::sync::Arc;

use bytes::Bytes;
use shardwright_redis::{
    commands::table::{self, Action, Control},
    data::layout::{self, RowKind},
    limits::{MAX_CHANGED_BYTES, MAX_REPLY_BYTES, PANICKED},
    lua::{Interpreters, Invocation, Limits},
    resp::Reply,
};
use shardwright_replica::{Command, Level, Rows, View, transcript::Player};

use super::{
    draft::{Draft, Footing},
    result::{Done, Halt},
    run::{Allowance, Basis, QUICK_WORK},
    surroundings::Surroundings,
};
use crate::{
    job::{Job, access_of, common_slot, once},
    machine::{Answer, StoreMachine},
    pb::{self, command::Kind, transition::Step},
    published::Published,
};

/// Few, so that a fuzzer gets through many scripts.
const SCRIPT_STEPS: u64 = 20_000;

/// A leader's draft, and a replica that applies its entries.
pub struct InMemoryStore {
    pub(super) draft: Draft,
    pub(super) replica: Player<StoreMachine>,
    published: Arc<Published>,
    surroundings: Surroundings,
}

impl Default for InMemoryStore {
    fn default() -> Self {
        let published = Arc::new(Published::default());
        let mut replica = Player::new(StoreMachine::new(published.clone()));
        replica.level = Level::LATEST;
        replica.apply(1, Kind::Changes(pb::RowChanges { id: 1, ..Default::default() }).encode());
        let surroundings = Surroundings {
            interpreters: Interpreters::default(),
            kill_switch: Default::default(),
            counters: Default::default(),
            audience: Box::new(|_| 0),
            require_room: Box::new(|| Ok(())),
        };
        let draft = Draft::new(Footing { level: Level::LATEST, term: 1, head: 1 }, &published.latest());
        let mut store = Self { draft, replica, published, surroundings };
        store.obey(Kind::Bind(pb::Binding { map_id: 1, shards: 1, standalone: true }));
        store.obey(Kind::Transition(pb::Transition {
            shard: 0,
            epoch: 1,
            step: Some(Step::Acquire(false)),
            shards: 0,
        }));
        store
    }
}

impl InMemoryStore {
    /// Gives `None` unless it is a command on keys, perhaps under ONCE. Panics if it would stop a node, if it meets a bug,
    /// if it passes a limit on memory, or if it changed keys although it is a read or was refused.
    pub fn run(&mut self, args: &[Bytes]) -> Option<Reply> {
        let job = Self::job(args).filter(|job| {
            !matches!(table::find(&job.request.args[0]).map(|it| it.action), Some(Action::Eval(_)))
        })?;
        self.draft.now += 1;
        let done = self.try_on(&self.draft.basis(self.draft.now), &job);
        let reply = &done.outcome.reply;
        assert_ne!(*reply, Reply::error(PANICKED), "{args:?}");
        assert!(reply.size() <= MAX_REPLY_BYTES && done.bytes <= MAX_CHANGED_BYTES, "{args:?} took too much");
        assert!(
            done.changes.is_empty() || (job.has_writes() && !matches!(reply, Reply::Error(_))),
            "{args:?} changed rows, and gave {reply:?}"
        );
        let changes =
            |kind: RowKind| done.changes.rows.keys().any(|row| row[layout::AREA_PREFIX_BYTES] == kind as u8);
        assert!(
            changes(RowKind::Keys) || !changes(RowKind::Objects),
            "{args:?} changed a key, and not its record"
        );
        Some(self.commit_job(&job, done))
    }

    /// Runs a script in a new interpreter. Gives `None` if it ran out of steps or of memory.
    pub fn eval(&mut self, source: &[u8], args: &[Bytes]) -> Option<Reply> {
        let limits = Limits { steps: SCRIPT_STEPS, deadline: None, killed: None };
        let invocation = Invocation { digest: "", source, function: None, keys: &[], args, seed: 1, limits };
        Interpreters::default().run(invocation, &mut |args| self.run(&args)).ok()
    }

    pub(super) fn job(args: &[Bytes]) -> Option<Job> {
        let spec = table::resolve(args).ok()?;
        if matches!(spec.action, Action::Control(Control::Once)) {
            return once(Some(0), args.to_vec()).ok();
        }
        common_slot(Some(0), spec.keys.of(args)).ok()?;
        Some(Job::new(0, args.to_vec(), access_of(spec, true)?))
    }

    /// Gives `None` if it would count as slow. It keeps no change.
    #[cfg(test)]
    pub(super) fn run_quickly(&self, args: &[Bytes]) -> Option<Reply> {
        let quick = Allowance::Quick { work: QUICK_WORK, may_read_disk: true };
        Some(self.draft.basis(0).run(&self.surroundings, &Self::job(args)?, &quick).ok()?.outcome.reply)
    }

    pub(super) fn try_on(&self, basis: &Basis, job: &Job) -> Done {
        let quick =
            basis.run(&self.surroundings, job, &Allowance::Quick { work: QUICK_WORK, may_read_disk: false });
        let result = quick.or_else(|halt| match halt {
            Halt::Fault(_) => Err(halt),
            _ => basis.run(&self.surroundings, job, &Allowance::Full(Default::default())),
        });
        result.unwrap_or_else(|_| panic!("{:?} would stop a node", job.request.args))
    }

    pub(super) fn commit_job(&mut self, job: &Job, done: Done) -> Reply {
        let (step, outcome) = self.draft.conclude(job, done).expect("rows in memory cannot fail");
        self.draft.keep(step);
        self.commit();
        outcome.reply
    }

    pub(super) fn obey(&mut self, kind: Kind) {
        let (step, _) = self.draft.obey(kind).expect("rows in memory cannot fail");
        self.draft.keep(step);
        self.commit();
    }

    /// The replica must come to the same rows as the leader.
    fn commit(&mut self) {
        let expected: View = self.draft.basis(0).rows;
        let entry = self.draft.seal();
        let Kind::Changes(pb::RowChanges { rows, .. }) = entry.clone() else { return };
        assert!(matches!(self.replica.apply(self.draft.now, entry.encode()).0, Answer::Done));
        assert!(rows.iter().all(|row| self.replica.rows.get(&row.key).ok() == expected.get(&row.key).ok()));
        self.draft.advance(&self.published.latest());
    }
}
