//! Applies stale and random commands, which a well-behaved leader would not propose, and checks that they do no harm.

use std::sync::Arc;

use prost::Message;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_proto::{
    model::Mode,
    stored::{self, lease_events, operation::Kind},
    v1,
};
use shardwright_replica::{Level, Machine, Stamp, Txn, View, disk::MemoryRows};

use super::{Applied, Command, ControllerMachine, Request, Verdict, decide};
use crate::{
    policy::{Trial, former_groups, map_of},
    state::{Published, State},
    view::Heard,
};

pub(super) struct Fixture {
    machine: ControllerMachine,
    pub published: Arc<Published>,
    pub rows: MemoryRows,
    pub level: Level,
    pub unix_millis: u64,
}

impl Fixture {
    pub fn new() -> Self {
        let machine = ControllerMachine::default();
        Self {
            published: machine.published.clone(),
            machine,
            rows: MemoryRows::default(),
            level: Level::ONE,
            unix_millis: 1000,
        }
    }

    /// As if the controller had just been restored from a backup of its rows.
    pub fn restore(&mut self) {
        let mut txn = Txn::new(Arc::new(self.rows.clone()));
        super::mark_restored(&mut txn, false).unwrap();
        self.rows.apply(&txn.into_changes());
        let view: View = Arc::new(self.rows.clone());
        self.machine.load(&view).unwrap();
        self.machine.publish(&view, &Default::default(), Stamp::default());
    }

    fn log(&mut self, term: u64, command: Command) -> Applied {
        let mut txn = Txn::at_level(Arc::new(self.rows.clone()), self.level);
        let stamp = Stamp { index: 1, term, unix_millis: self.unix_millis };
        let command = shardwright_replica::Command::encode(command);
        let applied = self.machine.apply(&mut txn, stamp, command).expect("no command may stop a node");
        let changes = txn.into_changes();
        self.rows.apply(&changes);
        self.machine.publish(&(Arc::new(self.rows.clone()) as View), &changes, stamp);
        applied
    }

    fn decide(&self, term: u64, operation: Kind) -> super::Decided {
        let name = map_of(&operation).parse().unwrap();
        let snapshot = self.published.latest();
        let heard = Heard {
            at: tokio::time::Instant::now(),
            unix_millis: self.unix_millis,
            groups: Default::default(),
            first_own_session: None,
            loads: None,
        };
        decide(
            &Trial { snapshot: &snapshot, level: self.level, term, heard: &heard },
            &name,
            &[request(operation)],
            1,
            None,
        )
        .unwrap()
    }

    /// Tells whether the operation was carried out. At level 3 it is decided, and then applied as a follower would.
    pub fn apply(&mut self, term: u64, operation: Kind) -> bool {
        let is_decided = self.level >= Level::THREE && self.published.latest().state.is_ready();
        let reply = if is_decided && let Ok(name) = map_of(&operation).parse::<shardwright_placement::Name>()
        {
            let mut decided = self.decide(term, operation.clone());
            let applied = decided.command.map(|command| self.log(term, command));
            assert!(matches!(applied, None | Some(Applied::Decision(Verdict::Recorded))), "{operation:?}");
            let facts = |map: Option<&Arc<crate::state::Map>>| {
                map.map(|it| (it.record(), it.config.clone(), it.ledger.clone()))
            };
            assert_eq!(
                facts(self.published.latest().state.maps.get(&name)),
                facts(decided.map.as_ref()),
                "{operation:?}"
            );
            decided.replies.remove(0)
        } else {
            let Applied::Operation(reply) = self.log(term, Command::operation(request(operation))) else {
                unreachable!()
            };
            reply
        };
        matches!(reply.result, Some(stored::reply::Result::Done(_)))
    }
}

fn request(operation: Kind) -> Request {
    Request { operation, id: None, actor: String::new(), nonce: 7, load_moves: None }
}

fn create(map: &str) -> Kind {
    Kind::CreateMap(v1::CreateMapRequest {
        map: map.into(),
        shards: 2,
        mode: Mode::Leased.into(),
        ..Default::default()
    })
}

#[test]
fn a_decision_is_void_once_its_map_or_its_term_has_changed_but_not_another_map() {
    let mut fixture = Fixture::new();
    fixture.level = Level::THREE;
    assert!(fixture.apply(1, create("a")) && fixture.apply(1, create("b")));
    let attach = |map: &str, group: &str| {
        Kind::Attach(v1::AttachRequest { map: map.into(), group: group.into(), ..Default::default() })
    };
    let operations =
        [attach("a", "x"), attach("a", "x"), attach("b", "x"), attach("a", "y"), create("c"), create("d")];
    let decided = operations.map(|operation| fixture.decide(1, operation).command.unwrap());
    let terms = [2, 1, 1, 1, 1, 1];
    let log = |(term, command)| matches!(fixture.log(term, command), Applied::Decision(Verdict::Recorded));
    assert_eq!(
        terms.into_iter().zip(decided).map(log).collect::<Vec<_>>(),
        [false, true, true, false, true, false]
    );
}

#[test]
fn a_replica_refuses_a_decision_that_would_give_a_shard_two_holders_or_an_old_epoch() {
    let mut fixture = Fixture::new();
    fixture.level = Level::THREE;
    fixture.apply(1, create("a"));
    fixture.apply(
        1,
        Kind::Attach(v1::AttachRequest { map: "a".into(), group: "x".into(), ..Default::default() }),
    );
    let map = |fixture: &Fixture| fixture.published.latest().state.map("a").unwrap().clone();
    let epoch = map(&fixture).ledger.orders_of("x", 0).next().unwrap().1.epoch;
    let acks = [v1::Step::Prepare, v1::Step::Acquire].map(|step| v1::Ack {
        shards: None,
        shard: 0,
        epoch,
        step: step.into(),
        error: None,
    });
    fixture.apply(
        1,
        Kind::Ack(v1::AckRequest {
            map: "a".into(),
            group: "x".into(),
            incarnation: 7,
            acks: acks.into(),
            request: None,
        }),
    );
    let before = map(&fixture);
    for (group, epoch, reason) in
        [("y", epoch + 100, "may still serve it"), ("x", epoch - 1, "would not rise")]
    {
        let holder = Some(stored::shard::Grant { group: group.into(), epoch, since: 0 });
        let rows = [
            (crate::state::keys::map("a"), before.record().encode_to_vec()),
            (
                crate::state::keys::shard(before.number, 0),
                stored::Shard { holder, ..Default::default() }.encode_to_vec(),
            ),
        ];
        let rows = rows
            .map(|(key, value)| stored::decision::Row { key: key.into(), value: Some(value.into()) })
            .into();
        let v1::Map { generation, revision, .. } = before.info;
        let decision =
            stored::Decision { map: "a".into(), term: 1, generation, revision, rows, ..Default::default() };
        let applied = fixture.log(1, Command::decision(&decision));
        assert!(matches!(applied, Applied::Decision(Verdict::Unsafe(it)) if it.contains(reason)));
        assert_eq!(map(&fixture).ledger, before.ledger);
    }
}

#[test]
fn an_expiry_is_void_in_another_term_or_for_another_session() {
    let mut fixture = Fixture::new();
    let map = "jobs".to_owned();
    let mode = Mode::Leased.into();
    fixture.apply(
        1,
        Kind::CreateMap(v1::CreateMapRequest { map: map.clone(), shards: 2, mode, ..Default::default() }),
    );
    fixture.apply(
        1,
        Kind::Attach(v1::AttachRequest { map: map.clone(), group: "a".into(), ..Default::default() }),
    );
    let session = |fixture: &Fixture| {
        Some(fixture.published.latest().state.map("jobs").ok()?.ledger.group("a")?.record.session)
    };
    let attached = session(&fixture).unwrap();
    let expiry = |term, session| {
        let event = lease_events::LeaseEvent {
            group: "a".into(),
            session,
            liveness: lease_events::Liveness::Expired.into(),
        };
        Kind::LeaseEvents(stored::LeaseEvents { map: map.clone(), term, events: vec![event] })
    };
    // Decided in term 1, and proposed once the same node leads again.
    fixture.apply(3, expiry(1, attached));
    fixture.apply(3, expiry(3, attached - 1));
    assert_eq!(session(&fixture), Some(attached));
    fixture.apply(3, expiry(3, attached));
    assert_eq!(session(&fixture), None);
}

#[test]
fn a_group_that_is_long_gone_is_forgotten_unless_an_operator_decided_something_about_it() {
    let mut fixture = Fixture::new();
    fixture.level = Level::THREE;
    fixture.apply(1, create("a"));
    let map = |fixture: &Fixture| fixture.published.latest().state.map("a").unwrap().clone();
    let come_and_die =
        |fixture: &mut Fixture, group: &str, weight: Option<u32>| {
            let attach = v1::AttachRequest { map: "a".into(), group: group.into(), ..Default::default() };
            assert!(fixture.apply(1, Kind::Attach(attach)));
            if weight.is_some() {
                let update = v1::change::Update { group: group.into(), weight, ..Default::default() };
                let changes = vec![v1::Change { kind: Some(v1::change::Kind::Update(update)) }];
                assert!(fixture.apply(
                    1,
                    Kind::Batch(v1::BatchRequest { map: "a".into(), changes, ..Default::default() })
                ));
            }
            let event = lease_events::LeaseEvent {
                group: group.into(),
                session: map(fixture).ledger.group(group).unwrap().record.session,
                liveness: lease_events::Liveness::Expired.into(),
            };
            assert!(fixture.apply(
                1,
                Kind::LeaseEvents(stored::LeaseEvents { map: "a".into(), term: 1, events: vec![event] })
            ));
        };
    let remembered = |fixture: &Fixture| -> Vec<_> {
        former_groups(&fixture.rows, &map(fixture)).map(|it| it.unwrap().0.to_string()).collect()
    };
    fixture.apply(
        1,
        Kind::Attach(v1::AttachRequest { map: "a".into(), group: "stays".into(), ..Default::default() }),
    );
    for (group, weight) in [("drained", Some(0)), ("heavy", Some(5)), ("old", None)] {
        come_and_die(&mut fixture, group, weight);
    }
    fixture.unix_millis += 23 * 3_600_000;
    come_and_die(&mut fixture, "recent", None);
    assert_eq!(remembered(&fixture), ["drained", "heavy", "old", "recent"]);
    fixture.unix_millis += 2 * 3_600_000;
    come_and_die(&mut fixture, "today", None);
    assert_eq!(remembered(&fixture), ["drained", "heavy", "recent", "today"]);
}

fn random_operation(rng: &mut SmallRng) -> Kind {
    use v1::change::{self, Kind as Change};
    let mut text = |choices: &[&str]| choices[rng.random_range(0..choices.len())].to_owned();
    let map = text(&["", "m", "m", "m", "\0"]);
    let group = text(&["a", "a", "b", "b", "", ".."]);
    let servers = vec![text(&["s:1", "s:1", "s:2", "\n"])];
    let mut number = || [0, 1, 1, 2, 2, 3, 7, 7, u64::MAX][rng.random_range(0..9)];
    let n = number();
    let small = number() as u32;
    let flag = number() % 2 == 0;
    let shard = number() as u32;
    let change = |kind| {
        Kind::Batch(v1::BatchRequest {
            map: map.clone(),
            changes: vec![v1::Change { kind }],
            ..Default::default()
        })
    };
    match rng.random_range(0..15) {
        0 => {
            let shards = Some(v1::Assignment { groups: vec![group], shards: vec![shard; 2] });
            let from = flag.then(|| v1::Config { shards, pins: vec![n as u32], ..Default::default() });
            Kind::CreateMap(v1::CreateMapRequest {
                map,
                shards: small,
                mode: n as i32,
                from,
                ..Default::default()
            })
        }
        1 => Kind::DeleteMap(v1::DeleteMapRequest { map, request: None }),
        2 => Kind::Compact(v1::CompactRequest { map, request: None, before: n }),
        3 | 4 => change(Some(Change::Join(change::Join {
            groups: [(group, v1::Group { servers, weight: Some(small), ..Default::default() })].into(),
        }))),
        5 => change(Some(Change::Leave(change::Leave { groups: vec![group] }))),
        6 => change(Some(Change::Move(change::Move { shard, group, pin: flag, ..Default::default() }))),
        7 => change(flag.then_some(Change::Revert(n))),
        8 | 9 => {
            let holdings = vec![v1::Holding { shard, epoch: n, ..Default::default() }];
            Kind::Attach(v1::AttachRequest {
                map,
                group,
                servers,
                weight: Some(small),
                resume: flag,
                holdings,
                ..Default::default()
            })
        }
        10 => {
            let acks = (0..40)
                .map(|epoch| v1::Ack {
                    shard,
                    epoch,
                    step: small as i32,
                    error: flag.then(String::new),
                    shards: None,
                })
                .collect();
            Kind::Ack(v1::AckRequest { map, group, incarnation: n, acks, request: None })
        }
        11 => Kind::Detach(v1::DetachRequest { map, group, incarnation: n, restart: flag }),
        12 => Kind::Abandon(v1::AbandonRequest { map, group, accept_data_loss: flag, ..Default::default() }),
        13 => {
            let settings =
                Some(v1::MapSettings { min_groups: Some(small), paused: Some(flag), ..Default::default() });
            Kind::UpdateMap(v1::UpdateMapRequest { map, request: None, settings })
        }
        _ => Kind::Tick(stored::Tick::default()),
    }
}

#[test]
fn any_command_applies_a_refusal_changes_nothing_and_the_rows_always_reload() {
    let mut carried_out = 0;
    for seed in 0..150 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut fixture = Fixture::new();
        fixture.level = if seed % 2 == 0 { Level::ONE } else { Level::THREE };
        let map = "m".to_owned();
        let mode = seed as i32 % 3;
        fixture
            .apply(1, Kind::CreateMap(v1::CreateMapRequest { map, shards: 3, mode, ..Default::default() }));
        for _ in 0..60 {
            let all_rows = |rows: &MemoryRows| {
                shardwright_replica::Rows::scan(rows, &[0], &[255]).map(Result::unwrap).collect::<Vec<_>>()
            };
            let before = all_rows(&fixture.rows);
            let operation = random_operation(&mut rng);
            let done = fixture.apply(1, operation.clone());
            assert!(done || all_rows(&fixture.rows) == before, "seed {seed}: {operation:?}");
            carried_out += u32::from(done);

            let live = &fixture.published.latest().state;
            let loaded = State::load(&fixture.rows).unwrap();
            let facts = |state: &State| {
                state
                    .maps
                    .values()
                    .map(|it| (it.record(), it.config.clone(), it.ledger.clone()))
                    .collect::<Vec<_>>()
            };
            assert_eq!((live.meta, facts(live)), (loaded.meta, facts(&loaded)), "seed {seed}: {operation:?}");
        }
    }
    assert!(carried_out > 1500, "only {carried_out} commands were carried out");
}

#[test]
fn a_restored_leased_map_cannot_be_deleted_while_old_leases_may_run() {
    let mut fixture = Fixture::new();
    let map = "jobs".to_owned();
    let mode = Mode::Leased.into();
    assert!(fixture.apply(
        1,
        Kind::CreateMap(v1::CreateMapRequest { map: map.clone(), shards: 2, mode, ..Default::default() })
    ));
    fixture.restore();

    fixture.level = Level::TWO;
    let delete = Kind::DeleteMap(v1::DeleteMapRequest { map, ..Default::default() });
    assert!(!fixture.apply(1, delete.clone()));
    fixture.unix_millis += 60_000;
    assert!(fixture.apply(1, delete));
}
