//! Rules and growth, against worked examples and against brute force on random histories.

use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_placement::{Change, Config, Group, Name, Plan, Rule, keys::shard_of_key, plan};

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

/// A group's size is the first letter of its name.
fn join(group: &str) -> Change {
    Change::Join(name(group), Group::default().with_label(name("size"), name(&group[..1])))
}

fn needs(shards: &str, size: &str) -> Rule {
    Rule::on(shards.split(',')).require(name("size"), name(size))
}

fn add(rule_name: &str, rule: Rule) -> Change {
    Change::Rule(name(rule_name), Some(rule))
}

fn put(shard: u32, group: &str, pin: bool) -> Change {
    Change::Move { shard, group: name(group), pin }
}

/// Applies a batch, and checks that replaying its delta gives the same config.
fn step(config: &mut Config, changes: &[Change]) -> Plan {
    let plan = plan(config, changes).unwrap();
    config.apply(&plan.delta).unwrap();
    assert_eq!(*config, plan.config);
    plan
}

fn refusal(config: &Config, changes: &[Change]) -> String {
    plan(config, changes).unwrap_err().to_string()
}

fn map_of(shards: u32, groups: &[&str]) -> Config {
    let mut config = Config::empty(shards);
    step(&mut config, &groups.iter().map(|group| join(group)).collect::<Vec<_>>());
    config
}

fn copies(config: &Config, shard: u32) -> Vec<&str> {
    config.target(shard).into_iter().chain(config.standbys(shard)).map(Name::as_str).collect()
}

/// How many times each kind of rule is broken: those that must hold, and those that may give way.
fn broken(config: &Config, copies: &[Vec<&str>]) -> [usize; 2] {
    let mut counts = [0, 0];
    for (_, rule) in config.rules() {
        let all: Vec<_> = rule.shards.iter().flat_map(|it| &copies[it.parse::<usize>().unwrap()]).collect();
        let unsuitable =
            all.iter().filter(|group| rule.require.values().any(|it| **it != group[..1])).count();
        let crowded = if rule.apart { all.len() - BTreeSet::from_iter(&all).len() } else { 0 };
        counts[usize::from(rule.prefer)] += unsuitable + crowded;
    }
    counts
}

/// What the planner minimises, most important first: shards with no primary, missing copies, rules that give way,
/// unevenness, and new copies. `None` if it breaks a rule or a pin.
fn cost(before: &Config, after: &Config, assignment: &[Vec<&str>]) -> Option<[usize; 5]> {
    let [forbidden, giving_way] = broken(after, assignment);
    let keeps_pins = after.pins().all(|it| assignment[it as usize].contains(&&**after.target(it).unwrap()));
    let all = || (0..).zip(assignment).flat_map(|(shard, groups)| groups.iter().map(move |&it| (shard, it)));
    (forbidden == 0 && keeps_pins).then(|| {
        [
            assignment.iter().filter(|it| it.is_empty()).count(),
            100 - all().count(),
            giving_way,
            after.groups().map(|(group, _)| all().filter(|it| it.1 == group.as_str()).count().pow(2)).sum(),
            all().filter(|(shard, group)| !copies(before, *shard).contains(group)).count(),
        ]
    })
}

fn least_cost(before: &Config, after: &Config) -> [usize; 5] {
    let groups: Vec<_> = after.groups().map(|(name, _)| name.as_str()).collect();
    let subsets = (0..1u32 << groups.len()).filter(|bits| bits.count_ones() <= after.standby_count() + 1);
    let options: Vec<Vec<_>> = subsets
        .map(|bits| (0..groups.len()).filter(|i| bits >> i & 1 == 1).map(|i| groups[i]).collect())
        .collect();
    let assignment = |number: usize| -> Vec<_> {
        (0..after.shard_count())
            .map(|it| options[number / options.len().pow(it) % options.len()].clone())
            .collect()
    };
    (0..options.len().pow(after.shard_count()))
        .filter_map(|it| cost(before, after, &assignment(it)))
        .min()
        .unwrap()
}

/// Checks every rebalance of some random histories.
fn check_histories(seeds: u64, shards: u32, standbys: u32) {
    const GROUPS: [&str; 4] = ["b1", "b2", "s1", "s2"];
    let mut checked = 0;
    for seed in 0..seeds {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut config = map_of(shards, &GROUPS[1..]);
        step(&mut config, &[Change::Standbys(standbys), add("r0", needs("0", "b"))]);
        for _ in 0..8 {
            let (group, shard) = (GROUPS[rng.random_range(0..4)], rng.random_range(0..shards));
            let mut rule = Rule::on((0..shards).filter(|_| rng.random_bool(0.6)).map(|it| it.to_string()));
            (rule.apart, rule.prefer) = (rng.random_bool(0.5), rng.random_bool(0.3));
            rule.require.extend(rng.random_bool(0.6).then(|| (name("size"), name(&group[..1]))));
            let change = match rng.random_range(0..7) {
                0 | 1 => join(group),
                2 => Change::Leave(name(group)),
                3 => put(shard, group, rng.random_bool(0.5)),
                _ => add(&format!("r{}", shard % 3), rule),
            };
            let Ok(Plan { config: after, delta, .. }) = plan(&config, std::slice::from_ref(&change)) else {
                continue;
            };
            let assignment: Vec<_> = (0..shards).map(|shard| copies(&after, shard)).collect();
            let found =
                cost(&config, &after, &assignment).unwrap_or_else(|| panic!("seed {seed}: {after:?}"));
            if !matches!(change, Change::Move { .. })
                && !delta.is_empty()
                && after.pins().count() == config.pins().count()
            {
                assert_eq!(
                    found,
                    least_cost(&config, &after),
                    "seed {seed}: {change:?} on {config:?} gave {after:?}"
                );
                checked += 1;
            }
            config = after;
        }
    }
    assert!(checked > seeds * 2, "only {checked} plans were checked");
}

#[test]
fn within_the_rules_the_balance_is_the_best_and_the_moves_are_the_fewest() {
    check_histories(60, 5, 0);
}

#[test]
fn so_are_the_copies_in_a_map_with_standbys() {
    check_histories(60, 3, 1);
}

#[test]
fn a_rule_that_binds_nothing_moves_nothing_whatever_the_weights() {
    let mut config = Config::empty(1000);
    let weighted = |weight| Change::Join(name(&format!("b{weight}")), Group::default().with_weight(weight));
    step(&mut config, &[1, 2, 3, 5, 8, 13].map(weighted));
    let change = add("anywhere", needs("0-499", "b").preferred());
    assert_eq!(step(&mut config, &[change]).delta.moves, []);
}

#[test]
fn what_cannot_be_met_is_refused_with_the_reason() {
    let mut config = map_of(6, &["b1", "b2", "s1"]);
    step(&mut config, &[add("big", needs("0-1", "b").apart()), put(5, "s1", true)]);
    let rival = config.target(1).unwrap().to_string();
    for (change, reason) in [
        (put(0, "s1", false), "cannot put shard 0 on group s1, because rule big needs size=b"),
        (put(0, &rival, false), "keeps its shards apart"),
        (add("huge", needs("2", "h")), "no group that has weight has that"),
        (add("pinned", needs("5", "b")), "shard 5 is pinned to s1"),
        (add("many", Rule::on(["2-5"]).apart()), "no group is left"),
        (add("twice", Rule::on(["1-2"]).apart()), "shard 1 in rules big and twice"),
        (add("typo", needs("6", "b")), "there is no shard 6"),
        (add("word", needs("acme", "b")), "no number or range"),
        (add("idle", Rule::on(["1"])), "must require a label"),
    ] {
        let given = refusal(&config, &[change]);
        assert!(given.contains(reason), "{given}");
    }
    let own = config.target(0).unwrap().to_string();
    assert_eq!(step(&mut config, &[put(0, &rival, false), put(1, &own, false)]).delta.moves.len(), 2);
}

#[test]
fn a_shard_with_no_lawful_group_has_none_until_one_comes() {
    let mut config = map_of(4, &["b1", "s1"]);
    step(&mut config, &[add("big", needs("0", "b")), add("rather", needs("1", "b").preferred())]);
    assert_eq!(config.breaches(), []);
    step(&mut config, &[Change::Leave(name("b1"))]);
    assert_eq!([0, 1].map(|shard| copies(&config, shard)), [vec![], vec!["s1"]]);
    let breaches: Vec<_> = config.breaches().into_iter().map(|it| (it.name.to_string(), it.shards)).collect();
    assert_eq!(breaches, [("big".to_owned(), vec![0]), ("rather".to_owned(), vec![1])]);
    step(&mut config, &[Change::Label(name("s1"), [(name("size"), Some(name("b")))].into())]);
    assert_eq!((copies(&config, 0), config.breaches()), (vec!["s1"], vec![]));
}

#[test]
fn a_failover_goes_only_to_a_lawful_group() {
    let mut config = map_of(8, &["b1", "b2", "s1", "s2"]);
    step(&mut config, &[Change::Standbys(1), add("big", needs("0-3", "b"))]);
    step(&mut config, &[Change::Away(name("b1"), true)]);
    assert!((0..4).all(|shard| copies(&config, shard) == ["b2", "b1"]));
    step(&mut config, &[Change::Away(name("b2"), true)]);
    assert!((0..4).all(|shard| copies(&config, shard).iter().all(|group| group.starts_with('b'))));
    assert_eq!(config.breaches()[0].shards, [0, 1, 2, 3]);
    step(&mut config, &[join("b3")]);
    assert!((0..4).all(|shard| copies(&config, shard)[0] == "b3"), "{config:?}");
}

#[test]
fn a_new_name_obeys_the_rule_of_its_prefix_and_moves_no_other() {
    let mut config = Config::named();
    let new = |shard: &str| Change::AddShard { name: name(shard), group: None };
    step(&mut config, &[join("b1"), join("b2"), join("s1"), add("eu", needs("eu-*", "b").apart())]);
    for shard in ["eu-1", "us-1", "eu-2", "eu-3"] {
        assert!(step(&mut config, &[new(shard)]).delta.moves.len() <= 1);
    }
    assert_eq!([0, 2, 3].map(|shard| copies(&config, shard)), [vec!["b1"], vec!["b2"], vec![]]);
    step(&mut config, &[Change::RemoveShard(name("eu-1"))]);
    assert_eq!(copies(&config, 3), ["b1"]);
}

#[test]
fn growth_moves_no_key_and_children_have_all_that_their_parent_had() {
    let mut config = map_of(6, &["b1", "b2", "b3", "b4", "s1"]);
    step(&mut config, &[Change::Standbys(1), add("big", needs("1,2", "b").apart()), put(5, "s1", true)]);
    let before = config.clone();
    assert_eq!(step(&mut config, &[Change::Grow(24)]).delta.moves, []);
    for key in (0..2000).map(|number| format!("key{number}")) {
        let [parent, child] = [6, 24].map(|shards| shard_of_key(key.as_bytes(), shards));
        assert_eq!((child / 4, copies(&config, child)), (parent, copies(&before, parent)));
        assert_eq!(config.is_pinned(child), before.is_pinned(parent));
    }
    assert_eq!(config.rules().next().unwrap().1.shards, ["4-7", "8-11"]);
    assert!(refusal(&config, &[Change::Revert(before.clone())]).contains("has grown since"));
    assert_eq!(config.delta_to(&before).growth.map(|it| (it.from, it.to)), Some((24, 6)));

    let lost = config.target(4).unwrap().clone();
    step(&mut config, &[Change::Leave(lost), join("b5")]);
    let [ours, theirs] =
        [4..8, 8..12].map(|family| BTreeSet::from_iter(family.flat_map(|it| copies(&config, it))));
    assert!(ours.is_disjoint(&theirs) && ours.len() == 2 && config.breaches().is_empty(), "{config:?}");
}

#[test]
fn children_give_up_a_copy_before_their_rivals_go_without_any() {
    let mut config = map_of(2, &["p", "q", "r", "s"]);
    step(&mut config, &[Change::Standbys(1), add("x", Rule::on(["0", "1"]).apart())]);
    step(&mut config, &[Change::Grow(4)]);
    for group in copies(&config, 2).into_iter().map(name).collect::<Vec<_>>() {
        step(&mut config, &[Change::Leave(group)]);
    }
    let [a, b, c, d] = [0, 1, 2, 3].map(|shard| copies(&config, shard));
    assert!(a.len() == 1 && a == b && c.len() == 1 && c == d && a != c, "{config:?}");
}

#[test]
fn a_count_that_does_not_work_is_refused_with_the_nearest_that_do() {
    for (from, to, reason) in [
        (10, 25, "not a multiple of 10. The nearest counts that work are 20, 30"),
        (10, 15, "The nearest count that works is 20"),
        (10, 0, "never shrinks. The nearest count that works is 20"),
        (10, 20_000, "another hash. The nearest count that works is 16380"),
        (10_000, 20_000, "No larger count works"),
        (20_000, u32::MAX, "the limit is 1048576. The nearest count that works is 1040000"),
    ] {
        let given = refusal(&Config::empty(from), &[Change::Grow(to)]);
        assert!(given.contains(reason), "{given}");
    }
    assert!(plan(&Config::empty(10), &[Change::Grow(10)]).unwrap().delta.is_empty());
}
