//! Continuous backups, through crashes, partitions and failing storage, and restores from them.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    time::Duration,
};

use futures::{future::join_all, join};
use shardwright_archive::{Timeline, choose, common_moment, verify};
use shardwright_client::{Code, Group};
use shardwright_replica::disk::{Disk, MemoryDisk};
use shardwright_sim::{Cluster, Hardware, World, simulate};
use shardwright_testkit::eventually;

use crate::sleep_ms;

const KEYS: usize = 8;
const GROUPS: [&str; 2] = ["a", "b"];

async fn archiving(world: &World, keep_seconds: u64, nodes: u64) -> Cluster {
    let archive_keep = Some(Duration::from_secs(keep_seconds));
    let cluster =
        Cluster::start_on(world, 1, Hardware { archive_keep, log_bytes: 256 << 10, ..Hardware::default() })
            .await;
    cluster.add_store(4, &GROUPS.map(|group| (group, nodes)), 2).await;
    sleep_ms(2000).await;
    cluster
}

/// For each key: when each of its increments was sent, and when it was acknowledged.
#[derive(Default)]
struct Counters([RefCell<Vec<(u64, u64)>>; KEYS]);

impl Counters {
    /// Counts, and moves shards to and fro, until `meanwhile` ends.
    async fn run(&self, cluster: &Cluster, meanwhile: impl Future<Output = ()>) {
        let (is_over, map) = (Cell::new(false), cluster.client.map("kv"));
        let count = async |key: usize| {
            let mut redis = cluster.redis();
            while !is_over.get() {
                let (next, sent) = (self.0[key].borrow().len() + 1, cluster.world.unix_millis());
                assert_eq!(
                    redis.run(&format!("ONCE c{key} {next} INCR key{key}")).await.integer(),
                    Some(next as i64)
                );
                self.0[key].borrow_mut().push((sent, cluster.world.unix_millis()));
                sleep_ms(150).await;
            }
        };
        let moving = async {
            for turn in (0..).take_while(|_| !is_over.get()) {
                map.move_shard(turn % 4, GROUPS[turn as usize / 4 % 2]).await.unwrap();
                sleep_ms(120).await;
            }
        };
        let ending = async {
            meanwhile.await;
            is_over.set(true);
        };
        join!(join_all((0..KEYS).map(count)), moving, ending);
    }

    /// Starts the restored groups. They must have every key once, with all that was acknowledged by `earliest`, and
    /// nothing that was sent after `latest`.
    async fn check(&self, cluster: &Cluster, earliest: u64, latest: u64) {
        let map = cluster.client.map("kv");
        let before = map.locate("key0").await.unwrap().epoch;
        for group in GROUPS {
            cluster.restart(&format!("{group}1")).await;
        }
        eventually("the shards are granted again", async || {
            (map.locate("key0").await.ok()?.epoch > before).then_some(())
        })
        .await;
        eventually("the map settles", async || map.status().await.ok().filter(|it| it.settled && it.healthy))
            .await;
        cluster.until_no_leftovers(&GROUPS).await;
        let mut served: Vec<_> = GROUPS
            .iter()
            .flat_map(|it| cluster.machine(&format!("{it}1")).inventory().served.into_keys())
            .collect();
        served.sort_unstable();
        assert_eq!(served, [0, 1, 2, 3]);
        let mut redis = cluster.redis();
        for (key, calls) in self.0.iter().enumerate() {
            let restored =
                redis.run(&format!("ONCE check{key} 1 INCRBY key{key} 0")).await.integer().unwrap() as usize;
            let least = calls.borrow().iter().filter(|(_, acknowledged)| *acknowledged <= earliest).count();
            let most = calls.borrow().iter().filter(|(sent, _)| *sent <= latest).count();
            assert!(
                least > 0 && (least..=most).contains(&restored),
                "key{key} is {restored}, not {least} to {most}"
            );
        }
    }
}

fn noise(world: &World, bytes: usize) -> String {
    (0..bytes / 16).map(|_| format!("{:016x}", world.pick(0..u64::MAX))).collect()
}

fn first_of<'a>(all: &'a [Timeline], purpose: &str) -> &'a Timeline {
    all.iter().find(|it| it.provenance.purpose == purpose).unwrap()
}

fn stop_stores(cluster: &Cluster) {
    GROUPS.iter().flat_map(|group| cluster.names(group)).for_each(|name| cluster.crash(&name));
}

/// It restores under the running controller, whose maps have long moved on.
async fn restore_stores(cluster: &Cluster, all: &[Timeline], time: Option<u64>) {
    stop_stores(cluster);
    for group in GROUPS {
        cluster.restore(group, &choose(&[first_of(all, &format!("store {group}"))], Ok(time)).unwrap()).await;
    }
}

async fn assert_whole(timeline: &Timeline) {
    let rebuild = if timeline.provenance.purpose == "controller" {
        shardwright_controller::rebuild
    } else {
        shardwright_store::rebuild
    };
    let verified = verify(timeline, || rebuild(Arc::new(MemoryDisk::default()))).await.unwrap();
    assert!(verified.problems.is_empty() && verified.bases > 0, "{verified:?}");
}

#[test]
fn any_moment_of_a_store_whose_shards_move_comes_back_with_each_key_once() {
    // The second group's clocks are ahead by this much.
    for (seed, skew_ms) in [(1, 0), (2, 400)] {
        simulate(seed, async |world| {
            let (cluster, counters) = (archiving(&world, 3600, 1).await, Counters::default());
            cluster.step_clock("b1", skew_ms as i64);
            let began = world.unix_millis();
            counters.run(&cluster, sleep_ms(6000)).await;
            sleep_ms(2000).await;
            let all = Timeline::all(&cluster.bucket()).await.unwrap();
            cluster
                .client
                .map("kv")
                .configure(shardwright_client::MapSettings::new().lease(Duration::from_secs(1)))
                .await
                .unwrap();
            for _ in 0..12 {
                let time = began + world.pick(1500..6000);
                restore_stores(&cluster, &all, Some(time)).await;
                counters.check(&cluster, time - skew_ms - 1, time + 1).await;
            }
        });
    }
}

#[test]
fn no_crash_partition_or_late_request_damages_the_window_and_a_lost_site_loses_seconds() {
    for seed in 0..2 {
        simulate(seed, async |world| {
            let (cluster, counters) = (archiving(&world, 12, 3).await, Counters::default());
            let (began, lost) = (world.unix_millis(), Cell::new(0));
            let faults = async {
                cluster.storage.set_failures(0.15);
                let old = cluster.storage.objects().await;
                for round in 0.. {
                    // The first base can expire only if a later one was taken under the faults.
                    let objects = cluster.storage.objects().await;
                    let new_bases = objects.iter().filter(|it| it.0.contains("/base/") && !old.contains(it));
                    let has_one =
                        |group| new_bases.clone().any(|it| it.0.starts_with(&format!("store-{group}.")));
                    if round >= 6 && GROUPS.into_iter().all(has_one) {
                        break;
                    }
                    assert!(round < 30, "seed {seed}: no base is taken under faults");
                    let leader = cluster.leader(world.choose(&GROUPS)).await;
                    match world.pick(0..3) {
                        0 => cluster.crash(&leader),
                        1 => world.separate(&leader, "*"),
                        _ => cluster.machine(&leader).process.pause(),
                    }
                    sleep_ms(world.pick(1000..3000)).await;
                    world.heal();
                    match cluster.machine(&leader).is_running() {
                        true => cluster.machine(&leader).process.resume(),
                        false => cluster.restart(&leader).await,
                    }
                    sleep_ms(world.pick(500..2000)).await;
                }
                cluster.storage.set_failures(0.0);
                // The first base is needed until a later one is 12 s old, and goes at the next survey, within 3 s.
                sleep_ms(15_000 + world.pick(500..1500)).await;
                cluster.storage.set_away(true);
                lost.set(world.unix_millis());
            };
            counters.run(&cluster, faults).await;
            stop_stores(&cluster);
            cluster.storage.set_away(false);

            let all = Timeline::all(&cluster.bucket()).await.unwrap();
            let groups = GROUPS.map(|group| first_of(&all, &format!("store {group}")));
            for timeline in groups {
                let [span] = timeline.window()[..] else { panic!("seed {seed}: {:?}", timeline.window()) };
                assert!(
                    (began..=lost.get() - 12_000).contains(&span.from_ms) && span.to_ms + 2000 > lost.get(),
                    "seed {seed}: {span:?}"
                );
                assert_whole(timeline).await;
            }
            restore_stores(&cluster, &all, common_moment(&groups).unwrap()).await;
            counters.check(&cluster, lost.get() - 2000, lost.get()).await;
        });
    }
}

#[test]
fn an_archive_that_is_away_stops_nothing_holds_the_log_only_so_far_and_shows_its_gap() {
    simulate(1, async |world| {
        let archive_keep = Some(Duration::from_secs(3600));
        let cluster = Cluster::start_on(&world, 1, Hardware { archive_keep, ..Hardware::default() }).await;
        cluster.add_store(1, &[("a", 1)], 1).await;
        let mut redis = cluster.redis();
        let archive = || cluster.machine("a1").node().archive().unwrap();
        // The log's usual size is 4 writes, and it may be held for 128.
        for (writes, spans) in [(60, 1), (400, 2)] {
            sleep_ms(2000).await;
            cluster.storage.set_away(true);
            sleep_ms(2000).await;
            for _ in 0..writes {
                assert_eq!(redis.run(&format!("SET k {}", noise(&world, 4000))).await, "+OK");
                sleep_ms(60).await;
            }
            assert!(cluster.machine("a1").disk.usage().log_bytes < 1_200_000);
            let overview = cluster.client.overview().await.unwrap();
            let is_of = |what| {
                overview
                    .problems
                    .iter()
                    .any(|it| it.text.starts_with(&format!("The archive of {what} is failing")))
            };
            assert!(!overview.healthy && is_of("the controller") && is_of("store group a"), "{overview:?}");
            cluster.storage.set_away(false);
            eventually("all is well", async || cluster.client.overview().await.ok().filter(|it| it.healthy))
                .await;
            eventually("the window is open", async || {
                (archive().window.last()?.to_ms + 1500 > world.unix_millis()).then_some(())
            })
            .await;
            assert_eq!(archive().window.len(), spans);
        }
        let all = Timeline::all(&cluster.bucket()).await.unwrap();
        let (timeline, in_gap) = (first_of(&all, "store a"), archive().window[1].from_ms - 1000);
        assert!(
            choose(&[timeline], Ok(Some(in_gap))).err().unwrap().to_string().contains("then a gap, then")
        );
        assert_whole(timeline).await;
    });
}

#[test]
fn a_later_base_uploads_only_the_chunks_that_changed() {
    simulate(1, async |world| {
        let cluster = archiving(&world, 40, 1).await;
        let mut redis = cluster.redis();
        for key in 0..300 {
            redis.run(&format!("SET {{a}}{key} {}", noise(&world, 32_000))).await;
        }
        let bytes = async |kind: &str| {
            cluster
                .storage
                .objects()
                .await
                .iter()
                .filter(|it| it.0.contains(kind))
                .map(|it| it.1)
                .sum::<u64>()
        };
        sleep_ms(15_000).await;
        let (chunks, bases) = (bytes("/chunk/").await, bytes("/base/").await);
        redis.run("SET {a}7 changed").await;
        sleep_ms(12_000).await;
        assert!(
            bytes("/base/").await > bases && chunks > 9_000_000 && bytes("/chunk/").await < chunks * 3 / 2
        );
    });
}

#[test]
fn a_controller_that_went_back_repeats_no_version_and_keeps_its_history() {
    simulate(1, async |world| {
        let archive_keep = Some(Duration::from_secs(3600));
        let cluster = Cluster::start_on(&world, 3, Hardware { archive_keep, ..Hardware::default() }).await;
        let map = cluster.client.map("default");
        let join = async |group: &str| map.join([(group, Group::default())]).await.unwrap().version;
        let [_, kept] = [join("a").await, join("b").await];
        sleep_ms(3000).await;
        let time = world.unix_millis();
        sleep_ms(10).await;
        let [_, lost] = [join("c").await, join("d").await];
        sleep_ms(2000).await;
        let all = Timeline::all(&cluster.bucket()).await.unwrap();
        cluster.restore("c", &choose(&[&all[0]], Ok(Some(time))).unwrap()).await;
        cluster.restart("c1").await;

        assert_eq!(map.query().await.unwrap().version, kept);
        let mut watch = map.watch(None).await.unwrap();
        let [next, last] = [join("e").await, join("f").await];
        assert!(next > lost && last == next + 1);
        assert_eq!([watch.next().await.unwrap().version, watch.next().await.unwrap().version], [next, last]);
        cluster.restart("c1").await;
        let history = map.history(None, None).await.unwrap();
        assert!(history.events.iter().map(|it| it.version).eq([last, next, kept, 1]));
        assert_eq!(map.query_version(lost).await.unwrap().version, kept);
        assert_eq!(map.query_version(next).await.unwrap().groups.len(), 3);
        assert_eq!(map.diff(lost, next).await.unwrap_err().code, Code::NotFound);
        assert_eq!(map.compact(lost).await.unwrap().oldest_version, kept);
    });
}

#[test]
fn the_archive_recovers_from_a_wrong_clock_a_damaged_chunk_and_a_purged_log() {
    simulate(1, async |world| {
        let archive_keep = Some(Duration::from_secs(40));
        let hardware = Hardware { archive_keep, standalone: true, ..Hardware::default() };
        let cluster = Cluster::start_on(&world, 1, hardware).await;
        cluster.found("a", 1).await;
        sleep_ms(2000).await;
        let run = async |words: &str| cluster.connect("a1").unwrap().run(words).await;
        let window = || cluster.machine("a1").node().archive().unwrap().window;
        for key in 0..100 {
            run(&format!("SET {key} {}", noise(&world, 16_000))).await;
            sleep_ms(50).await;
        }
        sleep_ms(30_000).await;
        cluster.restart("a1").await;
        sleep_ms(3000).await;
        assert_eq!(window().len(), 1);

        cluster.storage.damage("/chunk/").await;
        for step_ms in [3_600_000, -3_600_000] {
            cluster.step_clock("a1", step_ms);
            cluster.restart("a1").await;
            sleep_ms(3000).await;
            run("INCR n").await;
        }
        cluster.machine("a1").node().reset_clock().await.unwrap();
        run("INCR n").await;
        sleep_ms(3000).await;
        let all = Timeline::all(&cluster.bucket()).await.unwrap();
        for time in [None, Some(world.unix_millis() - 2000)] {
            cluster.restore("a", &choose(&[first_of(&all, "store a")], Ok(time)).unwrap()).await;
            cluster.restart("a1").await;
            assert_eq!(cluster.redis().run("GET n").await, "$3");
        }
    });
}
