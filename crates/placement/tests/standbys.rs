//! The planner for standbys against worked examples, and against a textbook min-cost flow on random histories.

use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use shardwright_placement::{Change, Config, Group, Name, Plan, Refusal, plan};

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

/// "a" is a group with no zone, and "a@x" is one in zone x.
fn join(text: &str, weight: u32) -> Change {
    let (group, zone) = text.split_once('@').map_or((text, None), |(group, zone)| (group, Some(zone)));
    let mut entry = Group::default().with_weight(weight);
    entry.zone = zone.map(name);
    Change::Join(name(group), entry)
}

fn step(config: &mut Config, changes: &[Change]) -> Plan {
    let plan = plan(config, changes).unwrap();
    config.apply(&plan.delta).unwrap();
    assert_eq!(format!("{config:?}"), format!("{:?}", plan.config), "replaying the delta of {changes:?}");
    plan
}

fn map_of(shards: u32, standbys: u32, groups: &[&str]) -> Config {
    let mut config = Config::empty(shards);
    step(&mut config, &[Change::Standbys(standbys)]);
    step(&mut config, &groups.iter().map(|group| join(group, 1)).collect::<Vec<_>>());
    config
}

fn holders(config: &Config, shard: u32) -> Vec<&Name> {
    config.target(shard).into_iter().chain(config.standbys(shard)).collect()
}

fn copies(config: &Config) -> Vec<u32> {
    let count = |group| (0..config.shard_count()).filter(|&it| holders(config, it).contains(&group)).count();
    let counts: Vec<_> = config.groups().map(|(group, _)| count(group) as u32).collect();
    assert!(config.groups().map(|(group, _)| config.copies_on(group)).eq(counts.iter().copied()));
    counts
}

fn primaries(config: &Config) -> Vec<u32> {
    config.groups().map(|(group, _)| config.primaries_on(group)).collect()
}

#[test]
fn a_fourth_group_gets_six_copies() {
    let mut config = map_of(12, 1, &["a", "b", "c"]);
    let plan = step(&mut config, &[join("d", 1)]);
    assert_eq!(plan.delta.copies_made().count(), 6);
    assert_eq!((copies(&config), primaries(&config)), (vec![6; 4], vec![3; 4]));
}

#[test]
fn zones_cap_copies_but_not_primaries() {
    let config = map_of(12, 2, &["a@x", "b@y", "c@y", "d@z", "e@z", "f@z"]);
    assert_eq!((copies(&config), primaries(&config)), (vec![12, 6, 6, 4, 4, 4], vec![2; 6]));
}

#[test]
fn a_heavy_group_has_one_copy_of_each_shard_at_most() {
    let mut config = map_of(12, 1, &[]);
    step(&mut config, &[join("a", 10), join("b", 1), join("c", 1)]);
    assert_eq!((copies(&config), primaries(&config)), (vec![12, 6, 6], vec![10, 1, 1]));
}

#[test]
fn a_map_that_was_short_of_groups_gets_its_last_copies() {
    let mut config = map_of(12, 2, &["a", "b"]);
    let plan = step(&mut config, &[join("c", 1)]);
    assert_eq!((plan.delta.copies_made().count(), plan.delta.moves.len()), (12, 4));
}

#[test]
fn a_leave_can_need_a_chain() {
    let groups = ["a", "b", "c", "d"].map(|group| (name(group), Group::default())).to_vec();
    let config = Config::unpack(groups, &[1, 1, 2, 3, 3, 4], &[]).unwrap();
    let mut config = config.unpack_standbys(1, &[2, 2, 1, 4, 4, 3]).unwrap();
    let plan = step(&mut config, &[Change::Leave(name("d"))]);
    assert_eq!((plan.delta.copies_made().count(), copies(&config)), (4, vec![4; 3]));
}

#[test]
fn a_zone_that_goes_away_and_comes_back_copies_nothing() {
    let mut config = map_of(60, 2, &["a@x", "b@x", "c@y", "d@y", "e@z", "f@z"]);
    for (group, away) in [("a", true), ("b", true), ("a", false), ("b", false)] {
        let before = config.clone();
        let plan = step(&mut config, &[Change::Away(name(group), away)]);
        assert_eq!(plan.delta.copies_made().count(), 0);
        if away {
            assert_eq!(
                (config.primaries_on(group), plan.delta.moves.len() as u32),
                (0, before.primaries_on(group))
            );
        }
    }
    assert_eq!(primaries(&config), [10; 6]);
}

#[test]
fn a_shard_with_every_copy_away_gets_a_new_one() {
    let mut config = map_of(12, 1, &["a", "b", "c"]);
    step(&mut config, &[Change::Away(name("a"), true), Change::Away(name("b"), true)]);
    assert_eq!(primaries(&config), [0, 0, 12]);
    let refusal = plan(&config, &[Change::Move { shard: 0, group: name("a"), pin: false }]).unwrap_err();
    assert_eq!(refusal, Refusal::GroupIsAway(name("a")));
}

#[test]
fn a_move_keeps_the_spread_and_a_move_to_a_standby_copies_nothing() {
    let mut config = map_of(4, 1, &["a@x", "b@x", "c@y", "d@y"]);
    for group in ["a", "c", "b", "d", "c"] {
        let was_a_copy = holders(&config, 0).contains(&&name(group));
        let plan = step(&mut config, &[Change::Move { shard: 0, group: name(group), pin: false }]);
        assert_eq!(plan.delta.copies_made().count(), usize::from(!was_a_copy));
        assert_eq!(config.target(0), Some(&name(group)));
        assert_is_spread(&config);
    }
}

#[test]
fn a_group_shares_its_shards_with_many_others() {
    let groups: Vec<String> = (0..20).map(|i| format!("g{i}")).collect();
    let config = map_of(2000, 1, &groups.iter().map(String::as_str).collect::<Vec<_>>());
    let after = plan(&config, &[Change::Away(name("g0"), true)]).unwrap().config;
    assert!(primaries(&after).iter().all(|&count| count <= 120), "{:?}", primaries(&after));
}

/// The groups with weight, by zone.
fn zones(config: &Config) -> Vec<Vec<&Name>> {
    let mut zones = BTreeMap::<_, Vec<_>>::new();
    for (name, group) in config.groups().filter(|(_, group)| group.weight > 0) {
        zones.entry(group.zone.as_ref().ok_or(name)).or_default().push(name);
    }
    zones.into_values().collect()
}

/// Rules 1 and 2: no copy could go to a zone that has two fewer.
fn assert_is_spread(config: &Config) {
    let zones = zones(config);
    let wanted = zones.concat().len().min(config.standby_count() as usize + 1);
    for shard in 0..config.shard_count() {
        let holders: BTreeSet<_> = holders(config, shard).into_iter().collect();
        let there = |zone: &[&Name]| zone.iter().filter(|&group| holders.contains(group)).count();
        assert_eq!((zones.iter().map(|zone| there(zone)).sum::<usize>(), holders.len()), (wanted, wanted));
        let most = zones.iter().map(|zone| there(zone)).max().unwrap_or(0);
        assert!(zones.iter().all(|zone| there(zone) == zone.len() || there(zone) + 1 >= most), "{config:?}");
    }
}

/// The least and the most copies of one shard that each zone may have.
fn zone_limits(config: &Config) -> Vec<(usize, usize)> {
    let sizes: Vec<_> = zones(config).iter().map(Vec::len).collect();
    let wanted = sizes.iter().sum::<usize>().min(config.standby_count() as usize + 1);
    let total = |level: usize| sizes.iter().map(|&size| size.min(level)).sum::<usize>();
    let high = (0..).find(|&level| total(level) >= wanted).unwrap();
    let low = if total(high) == wanted { high } else { high - 1 };
    sizes.iter().map(|&size| (size.min(low), size.min(high))).collect()
}

/// Rule 3, by bisection in floating point: the floor and the ceiling of each group's share.
fn share_limits(config: &Config) -> BTreeMap<&Name, (i64, i64)> {
    fn solve(goal: f64, total: impl Fn(f64) -> f64) -> f64 {
        let halve = |(low, high): (f64, f64), _| match (low + high) / 2.0 {
            middle if total(middle) < goal - 1e-10 => (middle, high),
            middle => (low, middle),
        };
        (0..60).fold((0.0, 1000.0), halve).1
    }
    let shards = f64::from(config.shard_count());
    let share = |group: &Name, level: f64| {
        let pins = config.pins().filter(|&shard| config.target(shard) == Some(group)).count();
        (level * f64::from(config.group(group).unwrap().weight)).clamp(pins as f64, shards)
    };
    let (zones, limits) = (zones(config), zone_limits(config));
    let sum = |zone: usize, level| zones[zone].iter().map(|group| share(group, level)).sum::<f64>();
    let capped = |zone: usize, level| {
        sum(zone, level).clamp(limits[zone].0 as f64 * shards, limits[zone].1 as f64 * shards)
    };
    let level =
        solve(shards * holders(config, 0).len() as f64, |it| (0..zones.len()).map(|z| capped(z, it)).sum());
    let mut found = BTreeMap::new();
    for (zone, groups) in zones.iter().enumerate() {
        let level = solve(capped(zone, level), |it| sum(zone, it));
        for &group in groups {
            let share = share(group, level);
            found.insert(group, ((share + 1e-6).floor() as i64, (share - 1e-6).ceil() as i64));
        }
    }
    found
}

/// Rule 4, by successive shortest paths on the whole graph. A lower bound is an edge that pays to be used.
fn fewest_copies(before: &Config, after: &Config) -> usize {
    const MUST: i64 = -1000;
    let (source, sink) = (0, 1);
    let mut edges: Vec<(usize, usize, i64, i64)> = Vec::new();
    let mut edge = |from, to, least: i64, most: i64, cost: i64| {
        edges.extend([(from, to, least, cost + MUST), (to, from, 0, -cost - MUST)]);
        edges.extend([(from, to, most - least, cost), (to, from, 0, -cost)]);
    };
    let limits = share_limits(after);
    let node_of: BTreeMap<_, _> = limits.keys().copied().zip(2..).collect();
    limits.iter().for_each(|(group, &(floor, ceiling))| edge(node_of[group], sink, floor, ceiling, 0));
    let mut nodes = 2 + limits.len();
    for shard in 0..after.shard_count() {
        let shard_node = nodes;
        edge(source, shard_node, 0, holders(after, shard).len() as i64, 0);
        for (zone, (least, most)) in zones(after).iter().zip(zone_limits(after)) {
            nodes += 1;
            edge(shard_node, nodes, least as i64, most as i64, 0);
            for &group in zone {
                let is_pin = after.is_pinned(shard) && after.target(shard) == Some(group);
                edge(
                    nodes,
                    node_of[group],
                    is_pin.into(),
                    1,
                    (!holders(before, shard).contains(&group)).into(),
                );
            }
        }
        nodes += 1;
    }
    let mut total = 0i64;
    loop {
        let mut best = vec![(i64::MAX, 0); nodes];
        best[source].0 = 0;
        let mut improved = true;
        while std::mem::take(&mut improved) {
            for (i, &(from, to, room, cost)) in edges.iter().enumerate() {
                if room > 0 && best[from].0 != i64::MAX && best[from].0 + cost < best[to].0 {
                    (best[to], improved) = ((best[from].0 + cost, i), true);
                }
            }
        }
        if best[sink].0 == i64::MAX {
            return total.rem_euclid(-MUST) as usize;
        }
        total += best[sink].0;
        let mut node = sink;
        while node != source {
            let i = best[node].1;
            edges[i].2 -= 1;
            edges[i ^ 1].2 += 1;
            node = edges[i].0;
        }
    }
}

#[test]
fn every_change_makes_as_few_copies_as_a_min_cost_flow() {
    let (mut checked, mut uneven) = (0, 0);
    for seed in 0..400 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut config = map_of(rng.random_range(1..=10), rng.random_range(1..=4), &[]);
        let zone_count = rng.random_range(0..=4);
        for i in 0..14 {
            let groups: Vec<Name> = config.groups().map(|(name, _)| name.clone()).collect();
            let weight = *[1, 1, 1, 2, 3, 10].choose(&mut rng).unwrap();
            let zone = (zone_count > 0).then(|| name(&format!("z{}", rng.random_range(0..zone_count))));
            let change = match (rng.random_range(0..10), groups.choose(&mut rng).cloned()) {
                (0 | 1, Some(group)) => Change::Leave(group),
                (2, Some(group)) => {
                    Change::Update { group, servers: None, weight: Some(weight - 1), zone: None }
                }
                (3, Some(group)) => Change::Update { group, servers: None, weight: None, zone: Some(zone) },
                (4, Some(group)) => {
                    Change::Move { shard: rng.random_range(0..config.shard_count()), group, pin: true }
                }
                (5, _) => Change::Standbys(rng.random_range(1..=4)),
                _ => join(&zone.map_or(format!("g{i}"), |zone| format!("g{i}@{zone}")), weight),
            };
            if matches!(change, Change::Move { .. }) {
                config = plan(&config, &[change]).map_or(config, |plan| plan.config);
                continue;
            }
            let (before, changes) = (config.clone(), [change, Change::Rebalance]);
            if plan(&config, &changes).is_err() {
                continue;
            }
            let made = step(&mut config, &changes).delta.copies_made().count();
            let context = format!("seed {seed}: {changes:?} on {before:?} gave {config:?}");
            assert_is_spread(&config);
            for (group, (floor, ceiling)) in share_limits(&config) {
                assert!((floor..=ceiling).contains(&config.copies_on(group).into()), "{group}, {context}");
            }
            assert_eq!(made, fewest_copies(&before, &config), "{context}");
            assert!(plan(&config, &[Change::Rebalance]).unwrap().delta.is_empty(), "{context}");
            for shard in before
                .pins()
                .filter(|&it| config.group(before.target(it).unwrap()).is_some_and(|g| g.weight > 0))
            {
                assert_eq!(
                    (config.target(shard), config.is_pinned(shard)),
                    (before.target(shard), true),
                    "{context}"
                );
            }

            let total: u32 = config.groups().map(|(_, group)| group.weight).sum();
            let is_even = |(name, group): (&Name, &Group)| {
                (config.primaries_on(name) * total).abs_diff(config.shard_count() * group.weight)
                    < total.max(1)
            };
            uneven += usize::from(config.pins().next().is_none() && !config.groups().all(is_even));
            checked += 1;
        }
    }
    assert!(checked > 4000, "{checked}");
    // Primaries give way to copies, so a tiny map can leave no way to even them.
    assert!(uneven * 100 < checked, "{uneven} of {checked}");
}

#[test]
fn slots_do_not_affect_a_plan() {
    let mut config = map_of(50, 2, &["m@x", "n@y", "o@z"]);
    for change in [join("b@x", 1), Change::Leave(name("n")), join("a@y", 2), join("z@y", 1)] {
        step(&mut config, &[change]);
    }
    let groups = config.groups().map(|(name, group)| (name.clone(), group.clone())).collect();
    let restored = Config::unpack(groups, &config.packed_owners(), &[]).unwrap();
    let restored = restored.unpack_standbys(2, &config.packed_standbys()).unwrap();
    for change in [join("c@z", 3), Change::Leave(name("a")), Change::Standbys(1), Change::Standbys(0)] {
        let [ours, theirs] =
            [&config, &restored].map(|it| plan(it, std::slice::from_ref(&change)).unwrap().delta);
        assert!(ours == theirs && !ours.is_empty());
    }
}

#[test]
fn the_standbys_of_groups_that_joined_one_by_one_are_spread() {
    let groups: Vec<_> = (0..10).map(|number| format!("w{number}")).collect();
    let mut config = map_of(256, 1, &[]);
    groups.iter().for_each(|group| drop(step(&mut config, &[join(group, 1)])));
    for group in &groups {
        let after = plan(&config, &[Change::Away(name(group), true)]).unwrap().config;
        assert!(primaries(&after).iter().all(|&count| count <= 36), "{group}: {:?}", primaries(&after));
    }
}
