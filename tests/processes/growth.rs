//! Growth and rules, from the command line and over HTTP.

use std::{fs, process::Command};

use shardwright_testkit::{eventually, history::using_keys};

use crate::support::{call, cluster, json, refused, with_store};

#[tokio::test]
async fn a_worker_runs_its_command_for_each_child_and_tells_it_its_parent() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 2 --mode leased").await;
    let mut command = cluster.command("worker --map jobs --group a --label size=big,disk=ssd, -- sh -c");
    command
        .arg("echo $SHARDWRIGHT_SHARD/$SHARDWRIGHT_SHARD_COUNT:$SHARDWRIGHT_PARENT >> runs; exec sleep 600");
    let _worker = cluster.spawn("a", command);
    let runs = async |count: usize| {
        let mut lines: Vec<_> =
            fs::read_to_string(cluster.path("runs")).ok()?.lines().map(str::to_owned).collect();
        lines.sort();
        (lines.len() == count).then(|| lines.join(" "))
    };
    eventually("both shards run", async || runs(2).await).await;
    assert_eq!(json(&cluster, "query --map jobs").await["groups"]["a"]["labels"]["disk"], "ssd");

    refused(&cluster, "map grow jobs --shards 5", 1, "The nearest counts that work are 4, 6").await;
    assert!(cluster.run("map grow jobs --shards 4 --dry-run").await.contains("no key changes group"));
    cluster.run("map grow jobs --shards 4 --wait").await;
    assert_eq!(
        eventually("the children run", async || runs(6).await).await,
        "0/2: 0/4:0 1/2: 1/4:0 2/4:1 3/4:1"
    );
    assert!(cluster.run("history --map jobs --shard 3").await.contains("divided from shard 1 of 2"));
}

#[tokio::test]
async fn a_script_is_told_each_childs_parent_and_a_durable_worker_must_say_that_it_can_grow() {
    let cluster = cluster(1).await;
    fs::write(cluster.path("old.json"), r#"{"shards": ["x", "y"]}"#).unwrap();
    cluster.run("map create db --mode durable --from old.json").await;
    let worker = cluster.spawn("y", cluster.command("worker --map db --group y -- sleep 600"));
    let is_attached = async || cluster.run("status --map db").await.contains(" up").then_some(());
    eventually("y attaches", is_attached).await;
    let (status, body) = call(&cluster.addresses[0], "POST /v1/maps/db/grow", &[], r#"{"shards": 4}"#);
    assert!(status == 409 && body.to_string().contains("cannot divide a shard: y"), "{body}");
    drop(worker);

    let _worker = cluster.spawn("y2", cluster.command("worker --map db --group y --can-grow -- sleep 600"));
    let grows = async || cluster.try_run("map grow db --shards 4").await.status.success().then_some(());
    eventually("the map grows", grows).await;
    refused(&cluster, "map grow db --shards 8", 1, "have finished the last growth: x").await;
    let orders = json(&cluster, "orders --map db --group x").await;
    for (child, order) in orders["orders"].as_array().unwrap().iter().enumerate() {
        assert!(order["shard"] == child && order["parent"] == 0 && order["shards"] == 4, "{order}");
        cluster.run(&format!("ack {child} acquire --epoch {} --map db", order["epoch"])).await;
    }
    cluster.run("status --map db --wait").await;
}

#[tokio::test]
async fn a_controller_that_is_restored_from_before_a_growth_grows_again_and_finds_every_key() {
    let mut cluster = with_store(1, &[("g1", 1), ("g2", 1)]).await;
    let redis = cluster.redis();
    let procedure = async {
        cluster.controllers[0].kill();
        let copying = Command::new("cp").arg("-R").args([cluster.path("c1"), cluster.path("old")]).status();
        assert!(copying.unwrap().success());
        cluster.controllers[0].restart();
        cluster.run("map grow kv --shards 16 --wait").await;
        cluster.run("move 1 g2 --map kv --wait").await;
        cluster.controllers[0].kill();

        cluster.run("restore old --data-dir new").await;
        let controller = cluster.node("new", &format!("controller --listen {}", cluster.addresses[0]));
        let map = cluster.client.map("kv");
        eventually("it has grown", async || map.info().await.ok().filter(|it| it.shards == 16)).await;
        cluster.run("status --map kv --wait").await;
        cluster.run("check").await;
        controller
    };
    using_keys(redis, procedure).await;
}

#[tokio::test]
async fn rules_and_labels_come_from_flags_and_from_a_file() {
    let cluster = cluster(1).await;
    cluster.run("map create m --named").await;
    cluster.run("join s1 s2 --map m").await;
    cluster.run("shard add acme,coke,pepsi,eu-1,eu-2 --map m").await;
    refused(&cluster, "rule add big --map m --shards acme --require size=big", 1, "no group that has weight")
        .await;
    cluster.run("join b1 --label size=big --map m").await;
    refused(&cluster, "rule add big --map m --shards acmee --require size=big", 1, "there is no shard acmee")
        .await;
    cluster.run("rule add big --map m --shards acme,eu-*, --require size=big").await;
    for shard in ["acme", "eu-1", "eu-2"] {
        assert_eq!(json(&cluster, &format!("locate {shard} --map m")).await["holder"], "b1");
    }
    refused(&cluster, "move acme s1 --map m", 1, "because rule big needs size=big").await;
    refused(&cluster, "rule remove bog --map m", 1, "it has big").await;
    cluster.run("update b1 --label size= --map m").await;
    refused(&cluster, "status --map m --check", 1, "not healthy").await;

    let file = "[groups.b1]\nlabels = { size = \"big\" }\n[groups.s1]\n[groups.s2]\n\
                [rules.rivals]\nshards = [\"coke\", \"pepsi\"]\napart = true\n";
    fs::write(cluster.path("m.toml"), file).unwrap();
    assert!(cluster.run("plan m.toml --prune --map m").await.contains("removes rule big"));
    cluster.run("apply m.toml --map m").await;
    cluster.run("status --map m --check").await;
    assert!(cluster.run("apply m.toml --map m").await.contains("Nothing to do"));
    let listed = cluster.run("rule list --map m").await;
    assert!(listed.contains("needs size=big") && listed.contains("keeps its shards apart"), "{listed}");
}
