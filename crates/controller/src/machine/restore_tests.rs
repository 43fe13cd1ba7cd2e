//! Durable maps whose groups have gone on since the controller's backup.

use shardwright_proto::{
    model::{Mode, Step},
    stored::operation::Kind,
    v1::{self, change},
};
use shardwright_replica::Level;

use super::tests::Fixture;
use crate::view::waiting::handoff;

/// Groups a and b are attached to it, and have not joined.
fn durable_map(shards: u32) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.level = Level::THREE;
    let (map, mode, named) = ("m".into(), Mode::Durable.into(), shards == 0);
    assert!(
        fixture.apply(
            1,
            Kind::CreateMap(v1::CreateMapRequest { map, mode, shards, named, ..Default::default() })
        )
    );
    ["a", "b"].into_iter().for_each(|group| attach(&mut fixture, group, None));
    fixture
}

/// It claims shard 0 if it is given a `name` for that.
fn attach(fixture: &mut Fixture, group: &str, name: Option<&str>) {
    let holdings =
        name.map(|name| v1::Holding { shard: 0, epoch: 90, name: name.into() }).into_iter().collect();
    let (map, group, features) = ("m".into(), group.into(), vec!["names".into()]);
    assert!(
        fixture.apply(
            1,
            Kind::Attach(v1::AttachRequest { map, group, holdings, features, ..Default::default() })
        )
    );
}

fn change(fixture: &mut Fixture, kind: change::Kind) {
    let changes = vec![v1::Change { kind: Some(kind) }];
    assert!(
        fixture.apply(1, Kind::Batch(v1::BatchRequest { map: "m".into(), changes, ..Default::default() }))
    );
}

fn join_a(fixture: &mut Fixture) {
    change(fixture, change::Kind::Join(change::Join { groups: [("a".into(), Default::default())].into() }));
}

/// Carries out a group's order for shard 0, and gives its step and its peer.
fn obey(fixture: &mut Fixture, group: &str) -> Option<(Step, Option<String>)> {
    let map = fixture.published.latest().state.map("m").unwrap().clone();
    let (_, order) = map.ledger.orders_of(group, 0).next()?;
    let acks = vec![v1::Ack { epoch: order.epoch, step: order.step.into(), ..Default::default() }];
    let request =
        v1::AckRequest { map: "m".into(), group: group.into(), incarnation: 7, acks, request: None };
    assert!(fixture.apply(1, Kind::Ack(request)));
    Some((order.step, order.peer.map(ToString::to_string)))
}

#[test]
fn a_shard_that_had_no_target_at_the_backup_stays_with_its_data_until_it_has_one() {
    let mut fixture = durable_map(1);
    fixture.restore();
    attach(&mut fixture, "a", None);
    attach(&mut fixture, "b", Some(""));
    assert_eq!([(); 2].map(|()| obey(&mut fixture, "b")), [Some((Step::Acquire, None)), None]);
    let map = fixture.published.latest().state.map("m").unwrap().clone();
    let waiting = handoff(&map, 0, map.ledger.entry(0).unwrap(), 0);
    assert_eq!(waiting.waits_for, "a group that can take it to join");
    join_a(&mut fixture);
    assert_eq!(obey(&mut fixture, "a"), Some((Step::Prepare, Some("b".into()))));
}

#[test]
fn a_claim_counts_only_for_the_name_that_the_number_had_at_the_backup() {
    for (name, order) in [("acme", Some((Step::Acquire, None))), ("globex", None)] {
        let mut fixture = durable_map(0);
        join_a(&mut fixture);
        change(
            &mut fixture,
            change::Kind::Shards(change::Shards { add: vec!["acme".into()], ..Default::default() }),
        );
        while obey(&mut fixture, "a").is_some() {}
        fixture.restore();
        attach(&mut fixture, "a", None);
        attach(&mut fixture, "b", Some(name));
        assert_eq!(obey(&mut fixture, "b"), order, "{name}");
    }
}
