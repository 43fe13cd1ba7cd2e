//! Named maps: shards that come and go.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_placement::{Change, Config, Group, Name, Refusal, plan, plan_around};

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

fn add(text: &str) -> Change {
    Change::AddShard { name: name(text), group: None }
}

fn map_of(groups: &[&str]) -> Config {
    let joins: Vec<_> = groups.iter().map(|group| Change::Join(name(group), Group::default())).collect();
    plan(&Config::named(), &joins).unwrap().config
}

fn by_name(config: &Config) -> BTreeMap<&Name, (u32, Option<&Name>, Vec<&Name>)> {
    let seats = |shard| {
        Some((config.shard_name(shard)?, (shard, config.target(shard), config.standbys(shard).collect())))
    };
    (0..config.shard_count()).filter_map(seats).collect()
}

#[test]
fn twelve_tenants_land_evenly_on_four_groups() {
    let mut config = map_of(&["a", "b", "c", "d"]);
    for tenant in 0..12 {
        config = plan(&config, &[add(&format!("t{tenant}"))]).unwrap().config;
    }
    assert!(config.groups().all(|(group, _)| config.primaries_on(group) == 3));
    let again = plan(&config, &[add("t3"), Change::RemoveShard(name("nobody"))]).unwrap();
    assert!(again.delta.is_empty() && again.ignored == [name("nobody"), name("t3")]);
    assert_eq!(plan(&Config::empty(4), &[add("t")]).unwrap_err(), Refusal::NotNamed);
}

#[test]
fn a_number_is_used_again_only_when_it_is_idle() {
    let config = plan(&map_of(&["a"]), &[add("x"), add("y")]).unwrap().config;
    let swapped = plan(&config, &[Change::RemoveShard(name("x")), add("z")]).unwrap().config;
    assert_eq!(swapped.shard_named("z"), Some(2));
    assert_eq!(
        plan_around(&swapped, &[add("w")], |shard| shard == 0).unwrap().config.shard_named("w"),
        Some(3)
    );
    assert_eq!(plan(&swapped, &[add("w")]).unwrap().config.shard_named("w"), Some(0));
    let step = Change::Move { shard: 0, group: name("a"), pin: false };
    assert_eq!(plan(&swapped, &[step]).unwrap_err(), Refusal::UnusedNumber(0));
}

#[test]
fn adding_and_removing_names_moves_no_other_shard() {
    for seed in 0..100 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let standbys = rng.random_range(0..3);
        let mut config = plan(&Config::named(), &[Change::Standbys(standbys)]).unwrap().config;
        let mut versions = vec![config.clone()];
        for _ in 0..60 {
            let (tenant, group) =
                (format!("t{}", rng.random_range(0..25)), format!("g{}", rng.random_range(0..6)));
            let zone = name(&format!("z{}", rng.random_range(0..3)));
            let change = match rng.random_range(0..12) {
                0 | 1 if config.group(&group).is_none() => {
                    Change::Join(name(&group), Group::default().in_zone(zone))
                }
                2 => Change::Leave(name(&group)),
                3 => Change::Revert(versions[rng.random_range(0..versions.len())].clone()),
                4..=6 => Change::RemoveShard(name(&tenant)),
                _ => add(&tenant),
            };
            let next = plan(&config, std::slice::from_ref(&change)).unwrap().config;
            let (mut before, mut after) = (by_name(&config), by_name(&next));
            let copies = next.group_count().min(standbys as usize + 1);
            assert!(
                after.values().all(|(_, primary, rest)| primary.iter().len() + rest.len() == copies),
                "seed {seed}"
            );
            if matches!(change, Change::AddShard { .. } | Change::RemoveShard(_)) {
                before.remove(&name(&tenant));
                assert_eq!(after.remove(&name(&tenant)).is_some(), matches!(change, Change::AddShard { .. }));
                assert_eq!(before, after, "seed {seed}");
            } else {
                assert!(
                    before
                        .iter()
                        .map(|(name, it)| (name, it.0))
                        .eq(after.iter().map(|(name, it)| (name, it.0)))
                );
            }
            for mut older in [config, versions[rng.random_range(0..versions.len())].clone()] {
                older.apply(&older.delta_to(&next)).unwrap();
                assert_eq!(by_name(&older), by_name(&next), "seed {seed}");
                assert_eq!(older.shards_in_use() as usize, by_name(&next).len());
            }
            versions.push(next.clone());
            config = next;
        }
    }
}
