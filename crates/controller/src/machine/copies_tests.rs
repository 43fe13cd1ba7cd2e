//! Named, leased maps with standbys, through random changes, deaths and restarts, with workers that obey their orders.

use std::{collections::BTreeMap, sync::Arc};

use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use shardwright_placement::{Name, Shard};
use shardwright_proto::{
    model::{Health, Mode, Step},
    stored::{self, lease_events, operation::Kind},
    v1::{self, change},
};
use shardwright_replica::Level;

use super::tests::Fixture;
use crate::state::{Map, State};

const GROUPS: [&str; 5] = ["a", "b", "c", "d", "e"];

struct Scene {
    fixture: Fixture,
    /// For each number: the group that serves it, and the epoch of its last acquire.
    served: BTreeMap<Shard, (Option<Name>, u64)>,
}

impl Scene {
    fn new(standbys: u32) -> Self {
        let mut fixture = Fixture::new();
        fixture.level = Level::THREE;
        let settings =
            Some(v1::MapSettings { standbys: Some(standbys), max_handoffs: Some(2), ..Default::default() });
        let mode = Mode::Leased.into();
        let request =
            v1::CreateMapRequest { map: "m".into(), named: true, mode, settings, ..Default::default() };
        assert!(fixture.apply(1, Kind::CreateMap(request)));
        Self { fixture, served: BTreeMap::new() }
    }

    fn map(&self) -> Arc<Map> {
        self.fixture.published.latest().state.map("m").unwrap().clone()
    }

    fn change(&mut self, kind: change::Kind) {
        let changes = vec![v1::Change { kind: Some(kind) }];
        self.fixture
            .apply(1, Kind::Batch(v1::BatchRequest { map: "m".into(), changes, ..Default::default() }));
    }

    fn attach(&mut self, group: &str, follows: bool) {
        let features =
            ["names", "follow"][..1 + usize::from(follows)].iter().map(|it| it.to_string()).collect();
        let zone = format!("z{}", group.as_bytes()[0] % 3);
        let request =
            v1::AttachRequest { map: "m".into(), group: group.into(), zone, features, ..Default::default() };
        self.fixture.apply(1, Kind::Attach(request));
    }

    fn stop_serving(&mut self, group: &str) {
        self.served.values_mut().for_each(|(server, _)| _ = server.take_if(|it| **it == *group));
    }

    fn expire(&mut self, group: &str) {
        let Some(session) = self.map().ledger.group(group).map(|it| it.record.session) else { return };
        self.stop_serving(group);
        let events = vec![lease_events::LeaseEvent { group: group.into(), session, liveness: 0 }];
        self.fixture.apply(1, Kind::LeaseEvents(stored::LeaseEvents { map: "m".into(), term: 1, events }));
    }

    fn detach(&mut self, group: &str, restart: bool) {
        restart.then(|| self.stop_serving(group));
        let request = v1::DetachRequest { map: "m".into(), group: group.into(), incarnation: 7, restart };
        self.fixture.apply(1, Kind::Detach(request));
    }

    /// Carries out one of the group's orders, and tells whether it had any.
    fn obey(&mut self, group: &str, choice: usize, error: Option<&str>) -> bool {
        let map = self.map();
        let orders: Vec<_> = map.ledger.orders_of(group, 0).collect();
        let mut shards: Vec<_> = orders.iter().map(|(shard, _)| shard).collect();
        shards.sort();
        assert!(shards.windows(2).all(|pair| pair[0] != pair[1]), "{group} has two orders for a shard");
        let Some(&(shard, order)) = orders.get(choice % orders.len().max(1)) else { return false };
        assert!(map.shard_name(shard).is_some(), "{order:?} has no name");
        let (server, epoch) = self.served.entry(shard).or_default();
        match order.step {
            Step::Acquire if error.is_none() => {
                assert!(server.as_ref().is_none_or(|it| it == order.group), "shard {shard} has two servers");
                assert!(order.epoch > *epoch, "number {shard} has an epoch again");
                (*server, *epoch) = (Some(order.group.clone()), order.epoch);
            }
            Step::Release => _ = server.take_if(|it| it == order.group),
            _ => assert!(order.step == Step::Acquire || server.as_ref() != Some(order.group), "{order:?}"),
        }
        let step = order.step.into();
        let acks =
            vec![v1::Ack { shard, epoch: order.epoch, step, error: error.map(str::to_owned), shards: None }];
        let request =
            v1::AckRequest { map: "m".into(), group: group.into(), incarnation: 7, acks, request: None };
        assert!(self.fixture.apply(1, Kind::Ack(request)));
        true
    }

    fn ready(&self) -> BTreeMap<Name, usize> {
        let map = self.map();
        let count = |(shard, entry): (Shard, &crate::ledger::Entry)| {
            Some((map.config.shard_name(shard)?.clone(), entry.ready().count()))
        };
        map.ledger.entries().filter_map(count).collect()
    }
}

#[test]
fn planned_changes_keep_their_ready_copies_and_everything_settles() {
    for seed in 0..60 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut scene = Scene::new(rng.random_range(0..3));
        let follows = |group: &str| seed % 4 != 0 || group != "c";
        for step in 0..300 {
            let group = *GROUPS.choose(&mut rng).unwrap();
            let name = format!("t{}", rng.random_range(0..7));
            let before = scene.ready();
            let action = rng.random_range(0..60);
            match action {
                0 => scene.expire(group),
                1 => scene.detach(group, true),
                2 => _ = scene.obey(group, rng.random_range(0..9), Some("failed")),
                3..7 => scene.attach(group, follows(group)),
                7 => scene.detach(group, false),
                8..11 => scene
                    .change(change::Kind::Shards(change::Shards { add: vec![name], ..Default::default() })),
                11 => scene.change(change::Kind::Shards(change::Shards {
                    remove: vec![name],
                    ..Default::default()
                })),
                12 | 13 => scene.change(change::Kind::Move(change::Move {
                    name,
                    group: group.into(),
                    ..Default::default()
                })),
                14 if step % 3 == 0 => scene.change(change::Kind::Standbys(rng.random_range(0..3))),
                15 => {
                    let request =
                        v1::PermitRequest { map: "m".into(), group: group.into(), ..Default::default() };
                    scene.fixture.apply(1, Kind::Permit(request));
                }
                _ => _ = scene.obey(group, rng.random_range(0..9), None),
            }
            let map = scene.map();
            let groups = map.config.groups().filter(|(_, group)| group.weight > 0).count();
            let enough = groups.min(map.info.standbys as usize + 1);
            for (name, ready) in scene.ready().into_iter().filter(|_| action > 2 && seed % 4 != 0) {
                let had = before.get(&name).copied().unwrap_or(0);
                assert!(
                    ready >= had.min(enough),
                    "seed {seed}, step {step}: {name} went from {had} to {ready}"
                );
            }
            if step % 20 == 0 {
                let loaded = State::load(&scene.fixture.rows).unwrap();
                let loaded = loaded.map("m").unwrap();
                assert_eq!(
                    (&loaded.config, &loaded.ledger),
                    (&map.config, &map.ledger),
                    "seed {seed}, step {step}"
                );
            }
        }

        GROUPS.iter().for_each(|group| scene.attach(group, follows(group)));
        for _ in 0..3 {
            while GROUPS.iter().any(|group| scene.obey(group, 0, None)) {}
            scene.fixture.unix_millis += 3_600_000;
            scene.fixture.apply(1, Kind::Tick(stored::Tick { map: "m".into() }));
        }
        let map = scene.map();
        assert_eq!(Vec::from_iter(map.ledger.unsettled().map(|it| map.ledger.entry(it))), [], "seed {seed}");
        assert!(map.ledger.groups().all(|(_, it)| it.health() == Health::Up && !it.has_permit()));
        assert!(seed % 4 == 0 || map.ledger.incomplete().next().is_none(), "seed {seed}");
        for shard in 0..map.config.shard_count() {
            let server = scene.served.get(&shard).and_then(|(server, _)| server.as_ref());
            assert_eq!(server, map.config.target(shard), "seed {seed}");
            assert!(map.config.has_shard(shard) || map.ledger.entry(shard).is_none(), "seed {seed}");
        }
    }
}
