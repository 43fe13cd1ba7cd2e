//! `backup`, and `restore` from its file.

use std::{cell::Cell, fs};

use futures::{future::join_all, join};
use serde_json::json;
use shardwright_client::{Code, Group, Status, Step};
use shardwright_testkit::{ClusterClient, bootstrap, dial_tcp, eventually, free_address};

use crate::support::{call, cluster, refused, with_store};

#[tokio::test]
async fn a_backup_of_a_store_whose_shards_are_moving_has_every_acknowledged_write() {
    let mut cluster = with_store(3, &[("g1", 1), ("g2", 1)]).await;
    cluster.run("map update kv --lease 2s").await;
    cluster.add_store("retired", 1, "").await;
    cluster.run("join retired --map kv --weight 0").await;
    cluster.stores.remove("retired");
    let map = cluster.client.map("kv");
    let counts = [(); 4].map(|()| Cell::new(0));
    let is_over = Cell::new(false);
    let writer = async |key: usize| {
        let mut redis = cluster.redis();
        while !is_over.get() {
            let next = counts[key].get() + 1;
            assert_eq!(redis.run(&format!("ONCE c {next} INCR key{key}")).await.integer(), Some(next));
            counts[key].set(next);
        }
    };
    let mover = async {
        for turn in (0..).take_while(|_| !is_over.get()) {
            map.move_shard(turn % 4, ["g2", "g1"][turn as usize / 4 % 2]).await.unwrap();
            map.settled().await.unwrap();
        }
    };
    let operator = async {
        eventually("every key is written", async || counts.iter().all(|it| it.get() > 20).then_some(()))
            .await;
        let before = counts.clone();
        assert!(cluster.run("backup all.backup --store kv").await.contains("store group g2"));
        is_over.set(true);
        before
    };
    let (_, (), before) = join!(join_all((0..4).map(writer)), mover, operator);
    assert!(!map.info().await.unwrap().paused);

    cluster.store_node("g1", 0).kill();
    let saved = fs::read(cluster.path("all.backup")).unwrap();
    let words = "backup all.backup --store kv --timeout 1s";
    refused(&cluster, words, 1, "No backup was written").await;
    assert!(fs::read(cluster.path("all.backup")).unwrap() == saved, "a failed backup replaced a good one");
    cluster.controllers.clear();
    cluster.stores.clear();

    let founders = bootstrap(&cluster.addresses);
    let mut nodes = Vec::new();
    let mut redis_addresses = Vec::new();
    for id in 1..=3 {
        cluster.run(&format!("restore all.backup --data-dir r{id} --id {id} --bootstrap {founders}")).await;
        nodes.push(cluster.node(&format!("r{id}"), &format!("controller --id {id} --bootstrap {founders}")));
    }
    for group in ["g1", "g2"] {
        cluster.run(&format!("restore all.backup --data-dir {group} --group {group}")).await;
        redis_addresses.push(free_address());
        let words = format!(
            "store --group {group} --listen {} --redis {}",
            free_address(),
            redis_addresses[redis_addresses.len() - 1]
        );
        nodes.push(cluster.node(group, &words));
    }
    cluster.run("status --map kv --wait").await;
    let mut redis = ClusterClient::new(dial_tcp(), redis_addresses);
    for key in 0..4 {
        let restored = redis.run(&format!("ONCE restored 1 INCRBY key{key} 0")).await.integer().unwrap();
        assert!((before[key].get()..=counts[key].get()).contains(&restored), "key{key} is {restored}");
        assert_eq!(redis.run(&format!("ONCE c {restored} INCR key{key}")).await.integer(), Some(restored));
    }
    cluster.run("check").await;
}

#[tokio::test]
async fn after_a_restore_clients_resynchronise_no_epoch_is_reissued_and_old_leases_are_waited_out() {
    let mut cluster = cluster(1).await;
    let map = cluster.client.map("default");
    let address = cluster.addresses[0].clone();
    let grow_to = async |version| {
        for number in map.info().await.unwrap().version..version {
            map.join([(format!("g{number}"), Group::default())]).await.unwrap();
        }
    };
    let attach = |map: &str| call(&address, &format!("POST /v1/maps/{map}/groups/w/attach"), &[], "").0;
    let orders =
        |map: &str| call(&address, &format!("GET /v1/maps/{map}/orders"), &[], "").1["orders"].clone();
    cluster.run("map create short --shards 1 --mode leased --lease 3s").await;
    cluster.run("map create long --shards 1 --mode leased --lease 1h").await;
    grow_to(40).await;
    cluster.run("backup controller.backup").await;
    grow_to(55).await;
    assert_eq!(["short", "long"].map(attach), [200, 200]);
    let lost_epoch = orders("long")[0]["epoch"].as_u64().unwrap();
    let mut watch = map.watch(None).await.unwrap();
    let router = map.router().await.unwrap();

    cluster.controllers[0].kill();
    cluster.run("restore controller.backup --data-dir new").await;
    let _controller = cluster.node("new", &format!("controller --listen {address}"));
    assert_eq!(watch.next().await.unwrap_err().code, Code::VersionConflict);
    eventually("the router goes back", async || (router.version() == 40).then_some(())).await;
    let epoch = eventually("the short lease is waited out", async || {
        attach("short");
        orders("short")[0]["epoch"].as_u64()
    });
    assert!(epoch.await > lost_epoch);
    assert_eq!((attach("long"), orders("long")), (200, json!([])));
    assert!(cluster.run("status --map long").await.contains("leases from before the restore"));
}

#[tokio::test]
async fn a_damaged_backup_is_refused_before_anything_is_written() {
    let cluster = cluster(1).await;
    cluster.run("join a").await;
    cluster.run("backup good").await;
    let good = fs::read(cluster.path("good")).unwrap();
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    let cases: [(&[u8], _); 4] = [
        (&flipped, "is damaged"),
        (&good[..good.len() - 8], "cut short"),
        (b"Shardwright backup, format 99\n", "is in format 99"),
        (b"", "not a file that `shardwright backup` wrote"),
    ];
    for (bytes, cause) in cases {
        fs::write(cluster.path("bad"), bytes).unwrap();
        refused(&cluster, "restore bad --data-dir parent/new", 1, cause).await;
    }
    refused(&cluster, "restore good --data-dir parent/new --group g1", 1, "holds only the controller").await;
    assert!(!cluster.path("parent").exists());
}

#[tokio::test]
async fn a_backup_that_is_killed_holds_nothing_back_and_the_next_one_cleans_up() {
    let mut cluster = with_store(1, &[("g1", 1), ("g2", 1)]).await;
    fs::create_dir(cluster.path("backups")).unwrap();
    let folder = cluster.path("backups");
    let names = || {
        let mut names: Vec<_> =
            fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    };
    cluster.store_node("g2", 0).pause();
    let mut killed = cluster.spawn("backup", cluster.command("backup backups/all.backup"));
    eventually("it has a draft", async || names().pop()).await;
    killed.kill();
    cluster.store_node("g2", 0).resume();
    cluster.run("leave g2 --map kv --wait").await;

    for name in ["all-20000101T000000Z.backup", "all-20010101T000000Z.backup", "all-mine.backup"] {
        fs::write(folder.join(name), "").unwrap();
    }
    cluster.run("backup backups/all.backup --keep 2").await;
    let [older, newest, unrelated] = &names()[..] else { panic!("{:?}", names()) };
    assert_eq!([older, unrelated], ["all-20010101T000000Z.backup", "all-mine.backup"]);
    cluster.run(&format!("restore backups/{newest} --data-dir new --group g1")).await;
}

#[tokio::test]
async fn a_controller_that_is_restored_from_before_a_rebalance_leaves_no_copy_behind() {
    let mut cluster = cluster(1).await;
    cluster.run("map create kv --shards 64 --mode durable").await;
    for group in ["g1", "g2"] {
        cluster.add_store(group, 1, "").await;
    }
    cluster.join_stores(&["g1", "g2"]).await;
    let mut redis = cluster.redis();
    for key in 0..200 {
        assert_eq!(redis.run(&format!("SET key{key} v")).await, "+OK");
    }
    cluster.run("backup before --controller-only").await;
    let (map, primaries) = (cluster.client.map("kv"), cluster.redis_addresses());
    let ask = async |place: usize, words: &str| {
        dial_tcp()(primaries[place].clone()).await.unwrap().run(words).await
    };

    // Shards go to and fro until the controller is caught with one that has been released and not yet dropped.
    let mut weights = [9, 0].into_iter().cycle();
    let sources = loop {
        map.settled().await.unwrap();
        let weight = weights.next().unwrap();
        let sources = map.query().await.unwrap();
        cluster.run(&format!("update g2 --weight {weight} --map kv")).await;
        let is_dropping = |it: &Status| it.handoffs.iter().any(|it| it.step == Some(Step::Drop));
        let mut status = map.status().await.unwrap();
        while !status.settled && !is_dropping(&status) {
            status = map.status().await.unwrap();
        }
        cluster.controllers[0].pause();
        if !status.settled
            && (ask(0, "KEYS *").await.error().is_some() || ask(1, "KEYS *").await.error().is_some())
        {
            break sources;
        }
        cluster.controllers[0].resume();
    };
    cluster.controllers[0].kill();
    cluster.run("restore before --data-dir new").await;
    let _controller = cluster.node("new", &format!("controller --listen {}", cluster.addresses[0]));
    let has_heard = |it: &Status| it.groups.iter().all(|group| group.last_heard_ms.is_some());
    let status = eventually("both groups are back", async || map.status().await.ok().filter(has_heard)).await;
    for shard in (0..64).filter(|&shard| status.holders[shard].is_none()) {
        // Only the group that released it has a copy that can be served.
        cluster
            .run(&format!(
                "ack {shard} acquire --epoch 0 --map kv --group {}",
                sources.shards[shard].as_ref().unwrap()
            ))
            .await;
    }
    cluster.run("status --map kv --wait").await;
    for key in 0..200 {
        assert_eq!(redis.run(&format!("GET key{key}")).await, "$v");
    }
    for place in 0..2 {
        assert_eq!(ask(place, "FLUSHALL").await, "+OK");
        assert_eq!(ask(place, "DBSIZE").await, ":0");
    }
}
