//! `shardwright worker` with real programs: ones that fail, wander, warm up, or outlive their worker.

use std::{fs, process::Command};

use serde_json::json;
use shardwright_client::Status;
use shardwright_testkit::{Cluster, Process, eventually, free_address};

use crate::support::{BINARY, call, cluster, json, metric, refused, until_logged, until_ready, with_store};

fn worker(cluster: &Cluster, group: &str, flags: &[&str], script: &str) -> Process {
    let mut command = cluster.command(&format!("worker --map jobs --group {group} --stop-timeout 300ms"));
    command.args(flags).args(["--", "sh", "-c", script]);
    cluster.spawn(group, command)
}

async fn until(cluster: &Cluster, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
    eventually(what, async || cluster.client.map("jobs").status().await.ok().filter(&holds)).await
}

async fn lines(cluster: &Cluster, file: &str, count: usize) -> Vec<String> {
    let read = async || {
        let lines: Vec<_> = fs::read_to_string(cluster.path(file)).ok()?.lines().map(str::to_owned).collect();
        (lines.len() >= count).then_some(lines)
    };
    eventually(&format!("{file} has {count} lines"), read).await
}

#[tokio::test]
async fn a_child_that_keeps_exiting_shows_everywhere_until_it_is_mended() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 2 --mode leased").await;
    let port = free_address();
    let script = r#"[ "$SHARDWRIGHT_SHARD" = 0 ] || [ -e mended ] && exec sleep 300; printf 'one\n\033[31mno table\n\n' >&2; exit 3"#;
    let worker = worker(&cluster, "a", &["--listen", &port], script);
    until(&cluster, "it fails", |it| !it.healthy).await;
    let error = "the command ended with exit status: 3: one | no table";
    let failing = json!([{ "shard": 1, "group": "a", "error": error, "parked": false, "retry_in_ms": null }]);
    assert_eq!(json(&cluster, "status --map jobs").await["failing"], failing);
    let shown = cluster.run("status --map jobs").await;
    assert!(
        shown.starts_with("Failing: 1 of 2 shards. Shard 1 on a") && !shown.contains('\u{1b}'),
        "{shown}"
    );
    for words in ["status --map jobs --check", "status --all --check"] {
        refused(&cluster, words, 1, "healthy").await;
    }
    refused(&cluster, "check", 1, "1 check failed").await;
    assert_eq!(metric(&cluster.addresses[0], &[], "failing_shards{map=\"jobs\"}"), Some(1.0));
    assert_eq!(call(&port, "GET /readyz", &[], "").0, 503);
    assert_eq!(metric(&port, &[], "worker_failing_children"), Some(1.0));
    assert!(worker.log().contains("one\n"));

    fs::write(cluster.path("mended"), "").unwrap();
    until(&cluster, "it recovers", |it| it.healthy).await;
    until_ready(&port).await;
    cluster.run("status --all --check").await;
}

#[tokio::test]
async fn the_overview_shows_a_node_that_is_down_in_any_cluster() {
    let mut cluster = with_store(3, &[("a", 3)]).await;
    let overview = async |cluster: &Cluster, healthy| {
        eventually("its health changes", async || {
            cluster.client.overview().await.ok().filter(|it| it.healthy == healthy)
        })
        .await
    };
    overview(&cluster, true).await;
    cluster.store_node("a", 2).kill();
    let shows_it = async || cluster.run("status --all").await.contains("down").then_some(());
    eventually("the store's node is down", shows_it).await;
    let problem = overview(&cluster, false).await.problems.remove(0);
    assert!(problem.text.starts_with("Node 3 of store group a, at "), "{problem:?}");
    assert_eq!(problem.command, "shardwright member list --group a --map kv");
    let ages =
        async || cluster.client.overview().await.ok().filter(|it| it.problems[0].age_ms > problem.age_ms);
    eventually("the problem grows older", ages).await;
    cluster.store_node("a", 2).restart();
    assert_eq!(overview(&cluster, true).await.problems, []);
    cluster.controllers[2].kill();
    overview(&cluster, false).await;
    cluster.controllers[1].kill();
    let says_so =
        async || cluster.run("status --all").await.contains("the controller has no leader").then_some(());
    eventually("there is no leader", says_so).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn every_descendant_is_gone_before_the_release_and_a_child_has_the_first_limit_on_files() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 1 --mode leased").await;
    // Each leaves the process group and ignores SIGTERM, and the second is an orphan from the start.
    let script = r#"
        for pid in $(cat pids); do [ -e "/proc/$pid" ] && echo "$pid runs" >> log; done
        echo "$SHARDWRIGHT_GROUP $(ulimit -Sn)" >> log
        stubborn='trap "" TERM; echo $$ >> pids; exec sleep 300'
        (setsid env -i sh -c "$stubborn" &)
        timeout 300 sh -c "$stubborn"
    "#;
    let mut command = Command::new("sh");
    let words =
        "ulimit -Sn 321; exec \"$0\" worker --map jobs --group a --stop-timeout 300ms -- sh -c \"$1\"";
    command.args(["-c", words, BINARY, script]).current_dir(cluster.path(""));
    command.env("SHARDWRIGHT_ENDPOINTS", &cluster.addresses[0]);
    let mut first = cluster.spawn("a", command);
    lines(&cluster, "pids", 2).await;
    let mut second = worker(&cluster, "b", &[], script);
    cluster.until_shared_by("jobs", 2).await;
    assert!(first.terminate().await.success());
    let pids = lines(&cluster, "pids", 4).await;
    let log = lines(&cluster, "log", 2).await;
    assert!(log.len() == 2 && log[0] == "a 321" && log[1].starts_with("b "), "{log:?}");
    assert!(second.terminate().await.success());
    assert!(pids.iter().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap()));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn orphans_leave_no_zombies_and_end_with_their_own_shard_alone() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 2 --mode leased").await;
    // `sleep` waits for no child.
    let script = r#"
        for orphan in 1 2 3; do (sh -c 'echo $$ >> brief; exec sleep 0.2' &); done
        (setsid env -i sh -c 'echo $$ > "$0"; exec sleep 300' "daemon$SHARDWRIGHT_SHARD" &)
        exec sleep 300
    "#;
    let mut a = worker(&cluster, "a", &[], script);
    let exists = |id: &String| fs::exists(format!("/proc/{id}")).unwrap();
    let brief = lines(&cluster, "brief", 6).await;
    eventually("the brief ones are reaped", async || (!brief.iter().any(exists)).then_some(())).await;

    let daemons =
        [lines(&cluster, "daemon0", 1).await.remove(0), lines(&cluster, "daemon1", 1).await.remove(0)];
    let _b = worker(&cluster, "b", &[], "exec sleep 300");
    let is_shared = |it: &Status| it.settled && it.holders[0] != it.holders[1];
    let stays = until(&cluster, "one has moved", is_shared)
        .await
        .holders
        .into_iter()
        .map(|it| it.as_deref() == Some("a"));
    assert_eq!(daemons.iter().map(exists).collect::<Vec<_>>(), stays.collect::<Vec<_>>());
    assert!(a.terminate().await.success());
    assert!(!daemons.iter().any(exists));
}

#[tokio::test]
async fn a_hand_off_waits_for_prepare_and_for_ready() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 1 --mode leased").await;
    let script = r#"echo "$SHARDWRIGHT_GROUP runs" >> log; exec sleep 300"#;
    let _a = worker(&cluster, "a", &["--servers", "here:1"], script);
    lines(&cluster, "log", 1).await;
    let prepare = r#"[ -e warm ] || { echo cold >&2; exit 1; }; echo "$SHARDWRIGHT_SHARD from $SHARDWRIGHT_PEER_SERVERS" >> log"#;
    let _b =
        worker(&cluster, "b", &["--prepare", prepare, "--ready", "echo >> asked; test -e ready"], script);
    cluster.until_shared_by("jobs", 2).await;
    cluster.run("move 0 b --map jobs").await;
    let status = until(&cluster, "the prepare fails", |it| !it.failing.is_empty()).await;
    assert!(
        status.failing[0].error.ends_with("exit status: 1: cold")
            && status.holders[0].as_deref() == Some("a")
    );

    fs::write(cluster.path("warm"), "").unwrap();
    assert_eq!(lines(&cluster, "log", 3).await, ["a runs", "0 from here:1", "b runs"]);
    lines(&cluster, "asked", 3).await;
    assert_eq!(cluster.client.map("jobs").status().await.unwrap().unserved, 1);
    fs::write(cluster.path("ready"), "").unwrap();
    until(&cluster, "it is served", |it| it.settled && it.healthy).await;
}

#[tokio::test]
async fn with_a_state_dir_a_killed_worker_takes_its_shards_back_without_waiting_for_its_lease() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 8 --mode leased --lease 1h").await;
    // A process that has exited has no command line, though it keeps its id until it is reaped.
    let script = r#"
        trap '' TERM
        [ -e "pid$SHARDWRIGHT_SHARD" ] && grep -qs . "/proc/$(cat "pid$SHARDWRIGHT_SHARD")/cmdline" && echo overlap >> started
        echo $$ > "pid$SHARDWRIGHT_SHARD"; echo "$SHARDWRIGHT_SHARD" >> started; exec sleep 300
    "#;
    let mut a = worker(&cluster, "a", &["--state-dir", "state"], script);
    for round in 1..=4 {
        assert!(!lines(&cluster, "started", 8 * round).await.contains(&"overlap".to_owned()));
        if round < 4 {
            a.restart();
        }
    }
    assert_eq!(cluster.client.map("jobs").query().await.unwrap().version, 1);
    refused(&cluster, "worker --map jobs --group a --state-dir state -- true", 1, "in use by another worker")
        .await;
    assert!(a.terminate().await.success());
}

#[tokio::test]
async fn a_worker_outlives_the_rotation_of_its_token() {
    let mut cluster = cluster(1).await;
    let allow = |cluster: &Cluster, secret| {
        let tokens = format!("[tokens.w]\nrole = 'worker'\nsecret = '{secret}'\nmaps = ['jobs']");
        fs::write(cluster.path("tokens.toml"), tokens).unwrap();
    };
    allow(&cluster, "old");
    fs::write(cluster.path("token"), "old\n").unwrap();
    cluster.addresses = vec![free_address()];
    let words = format!("controller --listen {} --token a --tokens-file tokens.toml", cluster.addresses[0]);
    let mut node = cluster.node("guarded", &words);
    cluster.run("map create jobs --shards 1 --mode leased --lease 2s --token a").await;
    let mut worker = worker(&cluster, "a", &["--token-file", "token"], "echo >> started; exec sleep 300");
    lines(&cluster, "started", 1).await;

    allow(&cluster, "new");
    node.hang_up();
    crate::support::until_logged(&worker, "lost its shards", 1).await;
    fs::write(cluster.path("token"), "new\n").unwrap();
    lines(&cluster, "started", 2).await;
    assert!(worker.terminate().await.success());
}

#[tokio::test]
async fn the_protocol_drops_a_large_report_names_the_held_epoch_and_refuses_a_mistyped_ack() {
    let cluster = cluster(1).await;
    let post = |route: &str, body: &str| {
        call(&cluster.addresses[0], &format!("POST /v1/maps/dbs/groups/{route}"), &[], body)
    };
    fs::write(cluster.path("today.json"), r#"{"shards": ["a"]}"#).unwrap();
    cluster.run("map create dbs --mode durable --from today.json").await;
    let held = call(&cluster.addresses[0], "GET /v1/maps/dbs/routes", &[], "").1["epochs"][0].clone();

    let incarnation = &post("spare/attach", "").1["incarnation"];
    for (report, is_dropped) in
        [(format!("[1,{}2]", " ".repeat(5000)), false), (format!("[{}0]", "0,".repeat(3_000_000)), true)]
    {
        let (status, reply) =
            post("spare/renew", &format!(r#"{{"incarnation": {incarnation}, "report": {report}}}"#));
        assert_eq!((status, &reply["report_dropped"]), (200, &json!(is_dropped)));
    }
    assert_eq!(json(&cluster, "status --map dbs").await["groups"][1]["report"], json!([1, 2]));

    refused(&cluster, "orders --map dbs --wait --timeout 200ms", 1, "no order came").await;
    let change = async {
        cluster.run("join b --map dbs").await;
        cluster.run("move 0 b --map dbs").await
    };
    let (orders, _) = tokio::join!(json(&cluster, "orders --map dbs --wait"), change);
    let epoch = orders["orders"][0]["epoch"].as_u64().unwrap();
    for (step, epoch) in [("release", epoch), ("prepare", epoch + 1), ("prepare", epoch - 1)] {
        refused(
            &cluster,
            &format!("ack 0 {step} --epoch {epoch} --map dbs"),
            1,
            &format!("0      prepare  {}", orders["orders"][0]["epoch"]),
        )
        .await;
    }
    for _ in ["first", "repeated"] {
        cluster.run(&format!("ack 0 prepare --epoch {epoch} --map dbs")).await;
    }
    assert_eq!(json(&cluster, "orders --map dbs").await["orders"][0]["held_epoch"], held);
}

#[tokio::test]
async fn everything_that_a_hook_started_ends_when_its_worker_is_killed() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 2 --mode leased").await;
    let _holder = worker(&cluster, "a", &[], "exec sleep 300");
    cluster.until_shared_by("jobs", 1).await;
    let escapes =
        "(env -i setsid sleep 300 & echo $! >> pids); sleep 300 & echo $! >> pids; echo $$ >> pids; wait";
    let mut joiner = worker(&cluster, "b", &["--prepare", escapes], "exec sleep 300");
    let processes = lines(&cluster, "pids", 3).await;
    let runs =
        |id: &String| fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    assert!(processes.iter().all(runs));
    joiner.kill();
    eventually("they have all ended", async || (!processes.iter().any(runs)).then_some(())).await;
}

#[tokio::test]
async fn a_copy_of_a_state_directory_takes_nothing_from_the_worker_that_has_the_original() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 1 --mode leased").await;
    let script = "echo $$ >> started; exec sleep 300";
    let _original = worker(&cluster, "a", &["--state-dir", "original"], script);
    let started = lines(&cluster, "started", 1).await;
    assert!(
        Command::new("cp")
            .args(["-a", "original", "copy"])
            .current_dir(cluster.path(""))
            .status()
            .unwrap()
            .success()
    );
    let twin = worker(&cluster, "a", &["--state-dir", "copy"], script);
    until_logged(&twin, "already has a process attached", 1).await;
    assert_eq!(lines(&cluster, "started", 1).await, started);
    assert!(fs::exists(format!("/proc/{}", started[0])).unwrap());
}

#[tokio::test]
async fn a_child_fails_for_as_long_as_its_check_of_life_does() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 1 --mode leased").await;
    let _worker =
        worker(&cluster, "a", &["--alive", "[ -e well ] || { echo hung >&2; exit 1; }"], "exec sleep 300");
    until(&cluster, "it fails", |it| it.verdict.contains("--alive ended with exit status: 1: hung")).await;
    fs::write(cluster.path("well"), "").unwrap();
    until(&cluster, "it recovers", |it| it.healthy).await;
}
