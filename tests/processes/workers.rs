//! Workers under kill -9 and SIGSTOP, or dropped.

use std::{fs, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shardwright_client::{BoxError, Contact, Order, Shards, Worker};
use shardwright_proto::v1;
use shardwright_testkit::{Cluster, Process, eventually};

use crate::support::cluster;

const SHARDS: usize = 4;
/// It ignores SIGTERM, and tells on any predecessor that is still alive.
const CHILD: &str = r#"
    trap '' TERM
    file="$SHARDWRIGHT_MAP-$SHARDWRIGHT_SHARD"
    if [ -f "$file" ] && read -r pid epoch _ < "$file"; then
        kill -0 "$pid" 2>/dev/null && echo "overlap on $file" >> violations
        [ "$epoch" -gt "$SHARDWRIGHT_EPOCH" ] && echo "falling epoch on $file" >> violations
    fi
    [ -n "$SHARDWRIGHT_TOKEN" ] && echo "the token leaked" >> violations
    echo "$$ $SHARDWRIGHT_EPOCH $0" > "$file"
    exec sleep 300
"#;

fn worker(cluster: &Cluster, group: &str, flags: &str) -> Process {
    let mut command =
        cluster.command(&format!("worker --map jobs --group {group} --stop-timeout 200ms {flags} -- sh -c"));
    command.args([CHILD, group]).env("SHARDWRIGHT_TOKEN", "secret");
    cluster.spawn(group, command)
}

/// Waits until each shard's child belongs to its holder and runs at its epoch, and gives the children's records.
async fn running_on(cluster: &Cluster, groups: &[&str]) -> Vec<String> {
    let records = eventually("the children match the holders", async || {
        let map = cluster.client.map("jobs");
        let status = map.status().await.ok()?;
        let router = map.router().await.ok()?;
        (status.settled && status.groups.iter().map(|it| it.name.as_str()).eq(groups.iter().copied()))
            .then_some(())?;
        let record = |shard| {
            let record = fs::read_to_string(cluster.path(&format!("jobs-{shard}"))).ok()?;
            let route = router.route_shard(shard as u32);
            record.ends_with(&format!(" {} {}\n", route.epoch, route.holder?)).then_some(record)
        };
        (0..SHARDS).map(record).collect()
    })
    .await;
    assert_eq!(fs::read_to_string(cluster.path("violations")).unwrap_or_default(), "");
    records
}

#[tokio::test]
async fn no_two_children_ever_run_one_shard() {
    let mut cluster = cluster(3).await;
    cluster.run("map create jobs --shards 4 --mode leased --lease 8s").await;
    let [mut a, mut b, _c] = ["a", "b", "c"].map(|group| worker(&cluster, group, ""));
    let before = running_on(&cluster, &["a", "b", "c"]).await;

    let leader = cluster.leader().await;
    cluster.controllers[leader].pause();
    eventually("there is another leader", async || (cluster.leader().await != leader).then_some(())).await;
    cluster.controllers[leader].resume();
    let leader = cluster.leader().await;
    cluster.controllers[leader].restart();
    tokio::time::sleep(std::time::Duration::from_secs(9)).await;
    assert_eq!(running_on(&cluster, &["a", "b", "c"]).await, before, "an election cost a worker its lease");

    a.kill();
    b.pause();
    running_on(&cluster, &["c"]).await;
    b.resume();
    running_on(&cluster, &["b", "c"]).await;
    assert!(b.terminate().await.success());
    running_on(&cluster, &["c"]).await;
}

#[tokio::test]
async fn a_child_that_dies_is_restarted_and_a_restart_moves_nothing() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 4 --mode leased").await;
    let [mut a, mut b] = ["a", "b"].map(|group| worker(&cluster, group, "--on-term restart"));
    let before = running_on(&cluster, &["a", "b"]).await;
    let child =
        rustix::process::Pid::from_raw(before[0].split(' ').next().unwrap().parse().unwrap()).unwrap();
    rustix::process::kill_process(child, rustix::process::Signal::KILL).unwrap();
    eventually("the child is back", async || {
        (running_on(&cluster, &["a", "b"]).await[0] != before[0]).then_some(())
    })
    .await;

    assert!(a.terminate().await.success());
    a.restart();
    running_on(&cluster, &["a", "b"]).await;
    assert_eq!(cluster.client.map("jobs").query().await.unwrap().version, 2);

    assert!(cluster.run("leave b --map jobs --wait").await.contains("safe to stop b"));
    assert!(b.exited().await.success());
    running_on(&cluster, &["a"]).await;
}

/// A store's leader drops its worker whenever its addresses or its level change.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_worker_that_is_dropped_never_takes_its_group_out_of_the_map() {
    struct Idle;
    impl Shards for Idle {
        async fn acquire(&self, _: &Order) -> Result<(), BoxError> {
            Ok(())
        }

        async fn release(&self, _: &Order) -> Result<(), BoxError> {
            Ok(())
        }
    }
    let cluster = cluster(1).await;
    cluster.run("map create dbs --shards 2 --mode durable").await;
    cluster.run("join a b --map dbs").await;
    let map = cluster.client.map("dbs");
    for round in 0..200 {
        let worker = Worker::builder(map.clone(), "a").identity("disk").start(Idle).await.unwrap();
        while !worker.is_attached() {
            map.info().await.unwrap();
        }
        drop(worker);
        assert!(map.query().await.unwrap().groups.contains_key("a"), "it left in round {round}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_restart_releases_a_shard_only_after_a_blocking_acquire_has_returned() {
    struct Blocking(Arc<Mutex<Vec<&'static str>>>);
    impl Shards for Blocking {
        async fn acquire(&self, _: &Order) -> Result<(), BoxError> {
            self.0.lock().push("acquiring");
            tokio::task::block_in_place(|| std::thread::sleep(Duration::from_secs(1)));
            self.0.lock().push("acquired");
            Ok(())
        }

        async fn release(&self, _: &Order) -> Result<(), BoxError> {
            self.0.lock().push("released");
            Ok(())
        }
    }
    let (cluster, calls) = (cluster(1).await, Arc::new(Mutex::new(Vec::new())));
    cluster.run("map create jobs --shards 1 --mode leased").await;
    let worker =
        Worker::builder(cluster.client.map("jobs"), "a").start(Blocking(calls.clone())).await.unwrap();
    eventually("it is acquiring", async || calls.lock().first().copied()).await;
    worker.restart().await.unwrap();
    assert_eq!(*calls.lock(), ["acquiring", "acquired", "released"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_worker_that_is_attaching_is_never_taken_for_one_that_a_new_leader_has_not_heard_from() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 2 --mode leased").await;
    let attach = async {
        for n in 0..100 {
            let request =
                v1::AttachRequest { map: "jobs".to_owned(), group: format!("g{n}"), ..Default::default() };
            cluster.client.transport().call(request).await.unwrap();
        }
    };
    let watch = async || {
        loop {
            let groups = cluster.client.map("jobs").status().await.unwrap().groups;
            assert_eq!(groups.iter().find(|it| it.contact == Contact::Unheard), None);
        }
    };
    tokio::select! {
        () = attach => {}
        _ = futures::future::join_all([(); 4].map(|()| watch())) => {}
    }
}
