//! Balancing by load, against worked examples and on random loads.

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use shardwright_placement::{
    Change, Config, Group, Name, Window,
    load::{Balance, ROUNDS},
    plan,
};

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

struct Map {
    config: Config,
    loads: Vec<u32>,
    window: Window,
}

impl Map {
    /// Groups a, b, c and so on, with shards of these loads.
    fn new(groups: &[&[u32]]) -> Self {
        let listed =
            (b'a'..).take(groups.len()).map(|it| (name(&char::from(it).to_string()), Group::default()));
        let owners: Vec<u32> =
            (1..).zip(groups).flat_map(|(place, loads)| vec![place; loads.len()]).collect();
        let config = Config::unpack(listed.collect(), &owners, &[]).unwrap();
        Self { config, loads: groups.concat(), window: Window::default() }
    }

    fn apply(&mut self, moves: &[(u32, Name)]) -> u32 {
        let changes = moves.iter().map(|(shard, group)| Change::Move {
            shard: *shard,
            group: group.clone(),
            pin: false,
        });
        self.config = plan(&self.config, &changes.collect::<Vec<_>>()).unwrap().config;
        moves.iter().map(|&(shard, _)| self.loads[shard as usize]).sum()
    }

    /// Gives the load that was moved.
    fn run(&mut self, rounds: usize) -> u32 {
        let mut moved = 0;
        for _ in 0..rounds {
            (0..).zip(&self.loads).for_each(|(shard, &load)| self.window.report(shard, load));
            self.window.end_round();
            if let Some(decision) = self.window.decide(&self.config, 500, |_| false) {
                self.window.note_moves(decision.moves.len());
                moved += self.apply(&decision.moves);
            }
        }
        moved
    }

    fn change(&mut self, change: Change) {
        let plan = plan(&self.config, &[change, Change::KeepPrimaries]).unwrap();
        let orphans: Vec<_> = plan.delta.moves.iter().map(|step| step.shard).collect();
        let moves = Balance::new(&plan.config, &self.loads, |_| false).plan(&orphans, usize::MAX);
        let moves: Vec<_> = moves.into_iter().map(|(shard, group)| (shard, group.clone())).collect();
        self.config = plan.config;
        self.apply(&moves);
    }

    fn sums(&self) -> Vec<u64> {
        Balance::new(&self.config, &self.loads, |_| false).groups().iter().map(|group| group.load).collect()
    }
}

#[test]
fn a_skewed_map_is_evened_after_a_whole_window_and_a_join_keeps_it_even() {
    let mut map = Map::new(&[&[400, 300, 200, 100], &[50; 4]]);
    assert_eq!(map.run(ROUNDS - 1), 0);
    assert_eq!((map.run(1), map.sums()), (400, vec![600; 2]));
    map.change(Change::Join(name("c"), Group::default()));
    assert_eq!((map.sums(), map.run(30)), (vec![400; 3], 0));
}

#[test]
fn a_small_difference_moves_nothing() {
    assert_eq!(Map::new(&[&[500, 500, 90], &[455, 455, 0]]).run(40), 0);
}

#[test]
fn a_quiet_map_moves_nothing() {
    assert_eq!(Map::new(&[&[200, 200, 100], &[1, 1, 1]]).run(40), 0);
}

#[test]
fn a_hot_shard_ends_up_alone() {
    let mut map = Map::new(&[&[1000, 100, 100], &[100; 3], &[100; 3]]);
    map.run(40);
    assert_eq!(map.sums(), [1000, 400, 400]);
    let balance = Balance::new(&map.config, &map.loads, |_| false);
    assert!((0..9).filter(|&shard| balance.is_hot(shard)).eq([0]));
}

#[test]
fn a_burst_that_is_shorter_than_the_window_moves_nothing() {
    let mut map = Map::new(&[&[300; 4], &[300; 4]]);
    map.run(ROUNDS);
    map.loads[0] = 1100;
    assert_eq!(map.run(ROUNDS - 1), 0);
    map.loads[0] = 300;
    assert_eq!(map.run(ROUNDS), 0);
    map.loads[0] = 1100;
    assert!(map.run(ROUNDS) > 0);
}

#[test]
fn a_burst_moves_nothing_even_if_it_makes_its_shard_hot() {
    for rounds in 1..ROUNDS {
        let mut map = Map::new(&[&[300; 4], &[300; 4], &[300; 4]]);
        map.run(ROUNDS);
        map.loads[0] = 30_000;
        assert_eq!(map.run(rounds), 0);
        map.loads[0] = 300;
        assert_eq!(map.run(ROUNDS), 0);
    }
}

#[test]
fn a_shard_that_does_not_fit_displaces_smaller_ones() {
    let mut map = Map::new(&[&[600, 600], &[200; 4]]);
    map.run(40);
    assert_eq!(map.sums(), [1000; 2]);
}

#[test]
fn a_leave_places_its_shards_by_load() {
    let mut map = Map::new(&[&[600], &[100; 3], &[300, 200, 100]]);
    map.change(Change::Leave(name("c")));
    assert!([[800, 700], [700, 800]].map(Vec::from).contains(&map.sums()), "{:?}", map.sums());
}

#[test]
fn steady_loads_come_to_rest_within_the_budget_and_pins_hold() {
    for seed in 0..150 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let (groups, each) = (rng.random_range(2..8), rng.random_range(1..20));
        let loads: Vec<Vec<u32>> =
            (0..groups).map(|_| (0..each).map(|_| 20_000 / rng.random_range(1..200)).collect()).collect();
        let mut map = Map::new(&loads.iter().map(Vec::as_slice).collect::<Vec<_>>());
        map.config =
            plan(&map.config, &[Change::Move { shard: 0, group: name("a"), pin: true }]).unwrap().config;
        let peak = map.sums().into_iter().max();
        for _ in 0..30 {
            let before = map.config.clone();
            map.run(3);
            assert!(before.delta_to(&map.config).moves.len() <= (groups * each / 20).max(4), "seed {seed}");
        }
        assert_eq!(map.run(2 * ROUNDS), 0, "seed {seed}");
        assert!(map.sums().into_iter().max() <= peak, "seed {seed}");
        assert_eq!(map.config.target(0), Some(&name("a")));
        assert!(map.config.groups().all(|(group, _)| map.config.primaries_on(group) as usize <= 2 * each));
    }
}
