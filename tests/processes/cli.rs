//! What a user types, and what comes back.

use std::fs;

use serde_json::json;
use shardwright_testkit::{eventually, free_address};

use crate::support::{cluster, json, refused};

#[tokio::test]
async fn a_tour() {
    let cluster = cluster(1).await;
    let script = [
        (
            "join 100=s1:80,s2:80,",
            "Map default, version 0 -> 1\n  + 100    0 -> 10   takes 0-9\n10 of 10 shards move, the fewest possible.",
        ),
        (
            "join 200=s3:80 --wait",
            "Map default, version 1 -> 2\n    100   10 -> 5\n  + 200    0 -> 5    takes 5-9\n5 of 10 shards move, the fewest possible.\nSettled.",
        ),
        (
            "join 300=s7:80 --dry-run",
            "Plan for map default, version 2 -> 3\n    100   5 -> 4\n    200   5 -> 3\n  + 300   0 -> 3   takes 4, 8-9\n\
             3 of 10 shards move, the fewest possible.\nApply with: shardwright join 300=s7:80 --if-version 2",
        ),
        ("rebalance", "Nothing to do: map default stays at version 2."),
        (
            "move 3 200 --pin --reason hot",
            "Map default, version 2 -> 3\n    100   5 -> 4\n    200   5 -> 6   takes 3\n    pins 3\n1 of 10 shards moves.",
        ),
        (
            "query -1",
            "Map default, version 3: 10 shards, 2 groups\nGROUP  WEIGHT  COUNT  SHARDS  SERVERS\n\
             100    1       4      0-2, 4  s1:80,s2:80\n200    1       6      3, 5-9  s3:80\nPinned: 3",
        ),
        ("locate foo", "Shard 7, held by 200: s3:80"),
        (
            "revert 2",
            "Map default, version 3 -> 4\n    100   4 -> 5   takes 3\n    200   6 -> 5\n    unpins 3\n1 of 10 shards moves.",
        ),
        ("diff 2 4", "Versions 2 and 4 of map default are the same."),
        ("compact --before 3", "Map default keeps versions 3 to 4."),
    ];
    for (typed, shown) in script {
        assert_eq!(cluster.run(typed).await.trim_end(), shown, "{typed}");
    }
    let event = &json(&cluster, "history --shard 3").await["events"][1];
    assert_eq!(
        (&event["version"], &event["actor"], &event["reason"]),
        (&json!(3), &json!("tester"), &json!("hot"))
    );
    assert!(cluster.run("status").await.starts_with("Settled"));
    assert!(cluster.run("member list").await.contains("leader"));
    assert_eq!(json(&cluster, "check").await["ok"], true);

    let watch = cluster.spawn("watch", cluster.command("watch --after 3"));
    let mut reason = cluster.command("leave 100 --reason");
    assert!(reason.arg("\x1b[2Jgone").output().unwrap().status.success());
    eventually("the watch prints", async || {
        watch.log().contains("leave 100; 5 moves  \\u{1b}[2Jgone").then_some(())
    })
    .await;
}

#[tokio::test]
async fn plan_and_apply_follow_a_file() {
    let cluster = cluster(1).await;
    cluster.run("join old=s:1 a=s:2").await;
    let file =
        "\u{feff}[groups.a]\r\nweight = 3\r\npins = [9,]\r\n\r\n[groups.100]\r\nservers = [\" s:3 \"]\r\n";
    fs::write(cluster.path("wanted.toml"), file).unwrap();
    assert!(cluster.run("plan wanted.toml").await.contains("kept: old"));
    assert!(
        cluster
            .run("plan wanted.toml --prune")
            .await
            .contains("Apply with: shardwright apply wanted.toml --prune --if-version 1")
    );
    cluster.run("apply wanted.toml --prune --if-version 1").await;
    let config = json(&cluster, "query").await;
    assert_eq!(
        config["groups"],
        json!({"a": {"servers": ["s:2"], "weight": 3}, "100": {"servers": ["s:3"], "weight": 1}})
    );
    assert_eq!(
        (&config["version"], &config["pins"], &config["shards"][9]),
        (&json!(2), &json!([9]), &json!("a"))
    );
    assert!(cluster.run("apply wanted.toml --prune").await.starts_with("Nothing to do"));
    refused(&cluster, "apply wanted.toml --if-version 1", 1, "is at version 2, not 1").await;
}

#[tokio::test]
async fn bad_input_names_its_cause_and_changes_nothing() {
    let cluster = cluster(1).await;
    cluster.run("join 100=s:1").await;
    cluster.run("map create jobs --shards 4 --mode Durable").await;
    cluster.run("join g1 --map jobs").await;
    fs::create_dir(cluster.path("future")).unwrap();
    let files = [
        ("future/format", "99\n"),
        ("broken.toml", "[groups.a\n"),
        ("typo.toml", "[groups.a]\nwieght = 2"),
        ("broken.json", "{"),
    ];
    files.iter().for_each(|(name, text)| fs::write(cluster.path(name), text).unwrap());
    let taken = &cluster.addresses[0];
    let free = free_address();
    let cases = [
        ("query --map nope", 1, "there is no map nope (the controller has default, jobs)"),
        ("move 3 400", 1, "has no group 400 (it has 100). Nothing was changed."),
        ("move 10 100", 1, "has no shard 10 (its shards are 0 to 9)"),
        ("join 100=other:1", 1, "shardwright update 100"),
        ("join a=s:1,b=s:2", 2, "put a space between groups"),
        ("join a/b", 2, "not a valid name"),
        ("drain 100", 1, "no group with any weight"),
        ("leave g1 --wait", 1, "but map jobs does"),
        ("drain g1", 1, "but map jobs does"),
        ("leave typo 100", 1, "has no group typo"),
        ("join b --if-generation 1", 1, "was restored or recreated"),
        ("revert 9", 1, "has no version 9"),
        ("apply broken.toml", 1, "line 1"),
        ("apply typo.toml", 1, "unknown field `wieght`"),
        ("apply missing.toml", 1, "cannot read missing.toml"),
        ("map create x --from broken.json", 1, "EOF while parsing"),
        ("map create x --shards 1048577", 1, "from 1 to 1048576"),
        ("map create jobs --shards 4", 1, "already exists"),
        ("map delete", 1, "name the map"),
        ("worker --group w -- true", 1, "is a table map"),
        ("worker --map jobs --group w -- no-such-program", 1, "not a program"),
        (&format!("query --endpoints {free} --timeout 300ms"), 1, "start a controller"),
        (&format!("controller --listen {taken} --data-dir other"), 1, "in use"),
        (&format!("controller --listen {free} --data-dir c1"), 1, "in use by another process"),
        (&format!("controller --listen {free} --data-dir future"), 1, "is in format 99"),
        (&format!("controller --id 4 --bootstrap 1={free}"), 1, "does not list this node"),
    ];
    for (words, status, cause) in cases {
        refused(&cluster, words, status, cause).await;
    }
    assert_eq!(json(&cluster, "query").await["version"], 1);
}

#[tokio::test]
async fn a_script_drives_an_adopted_durable_map() {
    let cluster = cluster(1).await;
    let shards: Vec<_> = (0..4096).map(|shard| format!("db{}", shard / 512)).collect();
    fs::write(cluster.path("today.json"), json!({ "shards": shards }).to_string()).unwrap();
    cluster.run("map create dbs --mode durable --from today.json --max-handoffs 1000").await;
    let map = cluster.client.map("dbs");
    assert!(map.status().await.unwrap().settled);
    assert_eq!(
        json(&cluster, "join new1=n:1 new2=n:2 --map dbs").await["moves"].as_array().unwrap().len(),
        818
    );

    // The first shard by hand, through each step.
    let first = json(&cluster, "orders --map dbs").await["orders"][0].clone();
    let shard = first["shard"].as_u64().unwrap() as usize;
    let epoch = &first["epoch"];
    let target = first["group"].as_str().unwrap();
    let mut expected = shards;
    for step in ["prepare", "release", "acquire", "drop"] {
        cluster.run(&format!("ack {shard} {step} --epoch {epoch} --map dbs")).await;
        if step == "release" {
            expected[shard] = target.to_owned();
        }
        assert_eq!(json(&cluster, "status --map dbs").await["holders"], json!(expected), "after {step}");
    }
    // The rest over HTTP, a group and a step at a time.
    let call = |line: &str, body: &str| crate::support::call(&cluster.addresses[0], line, &[], body).1;
    while let Some(order) = call("GET /v1/maps/dbs/orders", "")["orders"].get(0) {
        let path = format!("/v1/maps/dbs/groups/{}", order["group"].as_str().unwrap());
        let orders = call(&format!("GET {path}/orders"), "")["orders"].as_array().unwrap().clone();
        let acks: Vec<_> = orders
            .iter()
            .map(|it| json!({"shard": it["shard"], "epoch": it["epoch"], "step": it["step"]}))
            .collect();
        assert_eq!(
            call(&format!("POST {path}/ack"), &json!({ "acks": acks }).to_string())["accepted"],
            acks.len()
        );
        for released in orders.iter().filter(|it| it["step"] == "release") {
            expected[released["shard"].as_u64().unwrap() as usize] =
                released["peer"].as_str().unwrap().to_owned();
        }
        assert_eq!(call("GET /v1/maps/dbs/routes", "")["holders"], json!(expected));
    }
    assert_eq!(json(&cluster, "query --map dbs").await["shards"], json!(expected));
    refused(&cluster, "map delete dbs", 1, "hold its data").await;
    refused(&cluster, "abandon db0 --map dbs", 1, "--accept-data-loss").await;
}

#[test]
fn the_documented_hash_vectors_hold() {
    let rows = include_str!("../../docs/api.md")
        .lines()
        .skip_while(|line| !line.starts_with("| Key | Slot"))
        .skip(2);
    let rows: Vec<Vec<_>> = rows
        .map_while(|row| Some(row.strip_prefix('|')?.split('|').map(|cell| cell.trim()).collect()))
        .collect();
    assert!(rows.len() >= 5);
    for row in rows {
        let key = row[0].trim_matches('`').as_bytes();
        let shards = [16_384, 10, 256, 1_000_000]
            .map(|shards| shardwright_client::shard_of_key(key, shards).to_string());
        assert_eq!(shards, row[1..5]);
    }
}
