//! The planner against worked examples, and against brute force on random histories.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::SliceRandom};
use shardwright_placement::{Change, Config, Group, Name, Plan, Refusal, limits, plan};

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

fn join(group: &str) -> Change {
    Change::Join(name(group), Group::default())
}

fn leave(group: &str) -> Change {
    Change::Leave(name(group))
}

fn weigh(group: &str, weight: u32) -> Change {
    Change::Update { group: name(group), servers: None, weight: Some(weight), zone: None }
}

fn put(shard: u32, group: &str, pin: bool) -> Change {
    Change::Move { shard, group: name(group), pin }
}

/// Applies a batch, and checks that replaying its delta gives the same config.
fn step(config: &mut Config, changes: &[Change]) -> Plan {
    let plan = plan(config, changes).unwrap();
    config.apply(&plan.delta).unwrap();
    assert!(config.targets().eq(plan.config.targets()) && config.pins().eq(plan.config.pins()));
    assert!(config.groups().eq(plan.config.groups()));
    plan
}

fn map_of(shards: u32, groups: &[&str]) -> Config {
    let mut config = Config::empty(shards);
    step(&mut config, &groups.iter().map(|group| join(group)).collect::<Vec<_>>());
    config
}

fn layout(config: &Config) -> String {
    config.targets().map(|group| group.map_or("-", |group| group.as_str())).collect::<Vec<_>>().join(" ")
}

fn counts(config: &Config) -> Vec<usize> {
    config.groups().map(|(name, _)| config.targets().filter(|&group| group == Some(name)).count()).collect()
}

#[test]
fn three_joins() {
    let mut config = map_of(10, &["100"]);
    assert_eq!(counts(&config), [10]);
    step(&mut config, &[join("200")]);
    assert_eq!(layout(&config), "100 100 100 100 100 200 200 200 200 200");
    assert_eq!(step(&mut config, &[join("300")]).delta.moves.len(), 3);
    assert_eq!(layout(&config), "100 100 100 100 300 200 200 200 300 300");
}

#[test]
fn a_newcomer_with_the_lowest_name_gets_no_ceiling() {
    let mut config = map_of(10, &["2"]);
    step(&mut config, &[join("3")]);
    assert_eq!(step(&mut config, &[join("1")]).delta.moves.len(), 3);
}

#[test]
fn more_groups_than_shards_move_nothing() {
    let mut config = map_of(10, &["k", "l", "m", "n", "o", "p", "q", "r", "s", "t"]);
    let extra = ["a", "b", "c", "y", "z"];
    assert_eq!(step(&mut config, &extra.map(join)).delta.moves, []);
    assert_eq!(step(&mut config, &extra.map(leave)).delta.moves, []);
}

#[test]
fn a_join_moves_shards_only_to_the_newcomer() {
    let moves = step(&mut map_of(12, &["a", "b", "c"]), &[join("d")]).delta.moves;
    assert_eq!(moves.iter().map(|m| m.to.as_deref()).collect::<Vec<_>>(), [Some("d"); 3]);
}

#[test]
fn rebalancing_a_balanced_map_is_a_no_op() {
    let mut config = map_of(2, &["a", "b", "c"]);
    for _ in 0..100 {
        assert!(step(&mut config, &[Change::Rebalance]).delta.is_empty());
    }
}

#[test]
fn weight_zero_drains() {
    let mut config = map_of(16_384, &["a", "b", "c", "d"]);
    assert_eq!(step(&mut config, &[weigh("b", 0)]).delta.moves.len(), 4096);
    assert_eq!(counts(&config)[1], 0);
}

#[test]
fn a_leave_moves_only_the_leavers_shards() {
    let moves = step(&mut map_of(10, &["a", "b", "c", "d", "e"]), &[leave("b"), leave("d")]).delta.moves;
    let donors: Vec<_> = moves.iter().map(|m| m.from.as_deref().unwrap()).collect();
    assert_eq!(donors, ["b", "b", "d", "d"]);
}

#[test]
fn a_move_changes_one_shard_and_a_later_join_balances() {
    let mut config = map_of(10, &["a", "b"]);
    step(&mut config, &[put(0, "b", false)]);
    assert_eq!(layout(&config), "b a a a a b b b b b");
    assert_eq!(step(&mut config, &[join("c")]).delta.moves.len(), 3);
    assert_eq!(counts(&config), [4, 3, 3]);
}

#[test]
fn a_pin_holds_until_its_group_drains_or_leaves() {
    let mut config = map_of(10, &["a"]);
    step(&mut config, &[put(9, "a", true)]);
    step(&mut config, &[join("d")]);
    assert_eq!(layout(&config), "a a a a d d d d d a");
    for end in [weigh("a", 0), leave("a"), Change::Unpin(9)] {
        assert_eq!(step(&mut config.clone(), &[end]).delta.unpinned, [9]);
    }
}

#[test]
fn groups_pinned_beyond_their_share_keep_just_their_pins() {
    let mut config = map_of(10, &["a", "b", "c"]);
    (0..9).for_each(|shard| drop(step(&mut config, &[put(shard, if shard < 6 { "a" } else { "b" }, true)])));
    step(&mut config, &[Change::Rebalance]);
    assert_eq!(counts(&config), [6, 3, 1]);

    step(&mut config, &[put(9, "a", false)]);
    let again = step(&mut config, &[join("a"), leave("nobody")]);
    assert!(again.delta.is_empty(), "a batch that is wholly ignored does not rebalance");
    assert_eq!(again.ignored, [name("a"), name("nobody")]);
}

#[test]
fn a_batch_keeps_its_own_moves() {
    let mut config = map_of(10, &["a", "b"]);
    step(&mut config, &[put(0, "c", false), join("c")]);
    assert_eq!(config.target(0), Some(&name("c")));
    assert_eq!((counts(&config), config.pins().count()), (vec![4, 3, 3], 0));
}

#[test]
fn the_last_leave_unassigns_everything_and_revert_brings_it_back() {
    let before = map_of(3, &["a"]);
    let mut config = before.clone();
    step(&mut config, &[leave("a")]);
    assert_eq!(layout(&config), "- - -");
    step(&mut config, &[join("b")]);
    assert_eq!(step(&mut config, &[Change::Revert(before.clone())]).delta.moves.len(), 3);
    assert_eq!(config, before);
}

#[test]
fn refusals() {
    let mut config = map_of(10, &["a", "idle"]);
    step(&mut config, &[weigh("idle", 0)]);
    let heavier = Change::Join(name("a"), Group::default().with_weight(2));
    let crowd: Vec<_> = (0..limits::MAX_GROUPS).map(|n| join(&n.to_string())).collect();
    let cases = [
        (vec![put(10, "a", false)], Refusal::UnknownShard { shard: 10, shards: 10 }),
        (vec![put(1, "x", false)], Refusal::UnknownGroup(name("x"))),
        (vec![weigh("x", 1)], Refusal::UnknownGroup(name("x"))),
        (vec![join("b"), heavier], Refusal::JoinedOtherwise(name("a"))),
        (vec![weigh("a", 0)], Refusal::DrainsLastGroup(name("a"))),
        (vec![put(1, "idle", true)], Refusal::PinsToDrainedGroup { shard: 1, group: name("idle") }),
        (vec![join("b"), leave("b")], Refusal::GroupChangedTwice(name("b"))),
        (vec![put(1, "a", true), Change::Unpin(1)], Refusal::ShardChangedTwice(1)),
        (crowd, Refusal::TooManyGroups),
    ];
    for (changes, refusal) in cases {
        assert_eq!(plan(&config, &changes).unwrap_err(), refusal);
    }
}

#[test]
fn the_largest_map_with_the_largest_weights() {
    let heavy = |n: usize| Change::Join(name(&format!("g{n}")), Group::default().with_weight(u32::MAX));
    let joins: Vec<_> = (0..limits::MAX_GROUPS).map(heavy).collect();
    let full = plan(&Config::empty(limits::MAX_SHARDS), &joins).unwrap().config;
    let pinned = plan(&full, &[put(7, "g9", true)]).unwrap().config;
    assert_eq!(plan(&pinned, &[leave("g1")]).unwrap().delta.moves.len(), 16);
}

/// Whether `after` gives each group the floor or ceiling of its share, by the rule for pins taken literally.
fn is_balanced(config: &Config, pins: &[u32], after: &[&Name]) -> bool {
    let held = |group: &Name| after.iter().filter(|&&owner| owner == group).count() as u64;
    let pinned = |group: &Name| pins.iter().filter(|&&shard| after[shard as usize] == group).count() as u64;
    let mut sharing: BTreeMap<_, _> = config.groups().map(|(name, g)| (name, u64::from(g.weight))).collect();
    let mut shards = after.len() as u64;
    loop {
        let total: u64 = sharing.values().sum();
        let over: Vec<_> =
            sharing.iter().filter(|&(g, w)| pinned(g) * total > shards * w).map(|(g, _)| *g).collect();
        if over.is_empty() {
            let fair = |g, w: u64| (shards * w / total..=(shards * w).div_ceil(total)).contains(&held(g));
            return sharing.iter().all(|(g, w)| fair(g, *w));
        }
        for group in over {
            if held(group) != pinned(group) {
                return false;
            }
            shards -= pinned(group);
            sharing.remove(group);
        }
    }
}

/// The fewest moves from `before` to any balanced assignment with the groups and pins of `after`.
fn brute_force(before: &Config, after: &Config) -> usize {
    let groups: Vec<_> = after.groups().map(|(name, _)| name).collect();
    let pins: Vec<_> = after.pins().collect();
    let assignment = |code: usize| -> Vec<&Name> {
        (0..before.shard_count()).map(|shard| groups[code / groups.len().pow(shard) % groups.len()]).collect()
    };
    (0..groups.len().pow(before.shard_count()))
        .map(assignment)
        .filter(|owners| pins.iter().all(|&shard| before.target(shard) == Some(owners[shard as usize])))
        .filter(|owners| is_balanced(after, &pins, owners))
        .map(|owners| before.targets().zip(owners).filter(|&(old, new)| old != Some(new)).count())
        .min()
        .unwrap()
}

fn random_batch(rng: &mut SmallRng, shards: u32) -> Vec<Change> {
    let mut names = ["10", "9", "a", "B"];
    names.shuffle(rng);
    match rng.random_range(0..8) {
        0 | 1 => vec![put(rng.random_range(0..shards), names[0], rng.random())],
        2 => vec![Change::Unpin(rng.random_range(0..shards))],
        _ => {
            let touched = &names[..rng.random_range(0..3)];
            let edits = touched.iter().map(|group| match rng.random_range(0..4) {
                0 => leave(group),
                1 => weigh(group, rng.random_range(0..4)),
                _ => Change::Join(name(group), Group::default().with_weight(rng.random_range(0..4))),
            });
            edits.chain([Change::Rebalance]).collect()
        }
    }
}

#[test]
fn random_histories_match_brute_force() {
    let mut compared = 0;
    for seed in 0..120 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut config = Config::empty(rng.random_range(1..=5));
        for _ in 0..25 {
            let batch = random_batch(&mut rng, config.shard_count());
            if plan(&config, &batch).is_err() {
                continue;
            }
            let before = config.clone();
            let moves = step(&mut config, &batch).delta.moves.len();
            if batch.contains(&Change::Rebalance) && config.groups().any(|(_, group)| group.weight > 0) {
                let owners: Vec<_> = config.targets().map(Option::unwrap).collect();
                assert!(is_balanced(&config, &config.pins().collect::<Vec<_>>(), &owners), "seed {seed}");
                assert_eq!(moves, brute_force(&before, &config), "seed {seed}: {before:?} {batch:?}");
                compared += 1;
            }
        }
    }
    assert!(compared > 500, "only {compared} rebalances were compared");
}

#[test]
fn neither_batch_order_nor_a_reload_changes_the_result() {
    for seed in 0..200 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut straight = Config::empty(23);
        let mut shuffled = Config::empty(23);
        for _ in 0..25 {
            let mut batch = [random_batch(&mut rng, 23), random_batch(&mut rng, 23)].concat();
            let groups = shuffled.groups().map(|(name, group)| (name.clone(), group.clone())).collect();
            let pins: Vec<_> = shuffled.pins().collect();
            shuffled = Config::unpack(groups, &shuffled.packed_owners(), &pins).unwrap();
            let accepted = plan(&straight, &batch).is_ok();
            if accepted {
                step(&mut straight, &batch);
            }
            batch.shuffle(&mut rng);
            assert_eq!(plan(&shuffled, &batch).is_ok(), accepted, "seed {seed}");
            if accepted {
                step(&mut shuffled, &batch);
            }
            assert_eq!(format!("{straight:?}"), format!("{shuffled:?}"), "seed {seed}");
        }
    }
}

/// Replicas replay logged changes, so these results may never differ between releases.
#[test]
fn results_are_frozen() {
    let weighted = |group: &str, weight| Change::Join(name(group), Group::default().with_weight(weight));
    let script = [
        (vec![weighted("c", 3), weighted("a", 2), join("b")], "a a a a b b c c c c c c c"),
        (vec![put(12, "b", true), weighted("D", 2)], "a a a D b D c c c c c D b"),
        (vec![weigh("c", 1), leave("a")], "D D D D b D c c c c b D b"),
        (vec![weighted("e", 7), put(0, "c", false)], "c D D D e e e e e e e e b"),
    ];
    let mut config = Config::empty(13);
    let layouts = script.clone().map(|(batch, _)| layout(&step(&mut config, &batch).config));
    assert_eq!(layouts, script.map(|(_, expected)| expected));
}
