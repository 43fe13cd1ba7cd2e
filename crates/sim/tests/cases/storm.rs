//! Clients append to keys while groups come and go and everything fails.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures::future::{join, join_all};
use shardwright_client::Group;
use shardwright_sim::{
    Cluster, Faults, World,
    linearizability::{Call, Timed, is_linearizable},
    simulate,
};

use crate::{sleep_ms, store::until_no_leftovers};

const GROUPS: [&str; 3] = ["a", "b", "d"];
const SHARDS: u32 = 8;
const KEYS: usize = 8;

#[derive(Default)]
struct History {
    clock: Cell<i64>,
    keys: [RefCell<Vec<Timed>>; KEYS],
    is_over: Cell<bool>,
}

impl History {
    fn tick(&self) -> i64 {
        self.clock.replace(self.clock.get() + 1)
    }

    fn add(&self, key: usize, began: i64, call: Call) {
        self.keys[key].borrow_mut().push(Timed { call, began, ended: self.tick() });
    }
}

async fn client(cluster: &Cluster, history: &History, id: u32) {
    let mut redis = cluster.redis();
    for number in (1..).take_while(|_| !history.is_over.get()) {
        let (key, began) = (cluster.world.pick(0..KEYS), history.tick());
        let (name, token) = (format!("key{key}"), format!("<{id}.{number}>"));
        let (is_read, is_once) = (cluster.world.chance(0.4), id.is_multiple_of(2));
        let reply = match (is_read, is_once) {
            (true, _) => redis.try_call(name.as_bytes(), &["GET", &name]).await,
            (false, true) => Some(redis.run(&format!("ONCE {id} {number} APPEND {name} {token}")).await),
            (false, false) => redis.try_call(name.as_bytes(), &["APPEND", &name, &token]).await,
        };
        match reply {
            Some(reply) if reply == "-CLUSTERDOWN" => {}
            Some(reply) if is_read => {
                history.add(key, began, Call::Get(reply.bytes().unwrap_or_default().to_vec()))
            }
            None if is_read => {}
            reply => history.add(
                key,
                began,
                Call::Append(token.into(), reply.map(|it| format!("{it:?}")[1..].parse().unwrap())),
            ),
        }
        sleep_ms(cluster.world.pick(1..60)).await;
    }
}

/// One fault, for a while, and then its repair.
async fn disturb(cluster: &Cluster) {
    let (world, names) = (&cluster.world, cluster.names(""));
    let [victim, other] = [(); 2].map(|()| &names[world.pick(0..names.len())]);
    let (process, kind) = (cluster.machine(victim).process, world.pick(0..6));
    match kind {
        0 => cluster.crash(victim),
        1 => process.pause(),
        2 => world.separate(victim, "*"),
        3 => world.cut(victim, other),
        4 => process.step_clock(world.pick(-5000..5000)),
        _ => cluster.names(&victim[..1]).iter().for_each(|name| cluster.crash(name)),
    }
    sleep_ms(world.pick(10..1500)).await;
    world.heal();
    process.resume();
    for name in names.iter().filter(|name| cluster.machine(name).process.is_dead()) {
        cluster.restart(name).await;
    }
}

async fn storm(world: World) {
    let cluster = Cluster::with_store(&world, SHARDS, &GROUPS.map(|group| (group, 3)), 2).await;
    let (map, history) = (cluster.client.map("kv"), History::default());
    let delay = Duration::from_millis(world.pick(0..10));
    world.set_faults(Faults { loss: world.pick(0.0..0.05), duplication: world.pick(0.0..0.05), delay });
    let faults = async {
        for _ in 0..15 {
            disturb(&cluster).await;
        }
        world.set_faults(Faults::default());
        history.is_over.set(true);
    };
    let changes = async {
        while !history.is_over.get() {
            let group = GROUPS[world.pick(0..GROUPS.len())];
            // Some of these are refused, such as the last group's leaving.
            drop(match world.pick(0..3) {
                0 => map.join([(group, Group::default())]).await,
                1 => map.leave([group]).await,
                _ => map.move_shard(world.pick(0..SHARDS), group).await,
            });
            sleep_ms(world.pick(10..700)).await;
        }
    };
    join(join(faults, changes), join_all((0..4).map(|id| client(&cluster, &history, id)))).await;

    map.settled().await.unwrap();
    until_no_leftovers(&cluster, &GROUPS).await;
    let mut served: Vec<_> =
        GROUPS.iter().flat_map(|it| cluster.machine(&format!("{it}1")).census().served.into_keys()).collect();
    served.sort_unstable();
    assert_eq!(served, (0..SHARDS).collect::<Vec<_>>());
    for group in GROUPS.into_iter().chain(["c"]) {
        cluster.assert_replicas_agree(group).await;
    }
    for key in 0..KEYS {
        let (began, text) = (history.tick(), cluster.redis().run(&format!("GET key{key}")).await);
        history.add(key, began, Call::Get(text.bytes().unwrap_or_default().to_vec()));
        assert!(is_linearizable(&history.keys[key].borrow()), "key{key}: {:?}", history.keys[key]);
    }
    assert!(history.clock.get() > 60, "the clients got almost nothing done");
}

/// `SEEDS=100..200` runs others.
#[test]
fn appends_are_linearizable_through_a_storm() {
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| "0..3".to_owned());
    let (first, end) = seeds.split_once("..").expect("SEEDS is FIRST..END");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        println!("SEEDS={seed}..{}", seed + 1);
        simulate(seed, storm);
    }
}

#[cfg(tokio_unstable)]
#[test]
fn a_seed_replays_exactly() {
    assert_eq!(simulate(100, storm), simulate(100, storm));
}
