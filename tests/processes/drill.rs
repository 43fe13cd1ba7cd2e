//! What `drill` does with a service that is no use to it. `cargo xtask drill` gives it real ones.

use std::fs;

use shardwright_testkit::eventually;

use crate::support::{cluster, refused};

#[tokio::test]
async fn a_drill_that_tests_nothing_does_not_pass_and_says_why() {
    let cluster = cluster(1).await;
    for (probe, cause) in [
        ("http://localhost/{key}", "must start with http://{server}"),
        ("http://{server}.example/{key}", "must start with http://{server}"),
        ("http://{server}/", "must have {key}"),
        ("http://{server}/{key} --header user", "NAME: VALUE"),
    ] {
        refused(&cluster, &format!("drill --probe {probe} -- true"), 1, cause).await;
    }
    let output = cluster.try_run("drill --probe HTTP://{server}?k={key} -- ./missing").await;
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.code() == Some(3) && said.contains("copy-2: error: cannot run ./missing"),
        "{said}"
    );
}

#[tokio::test]
async fn an_interrupted_drill_leaves_no_process_or_file() {
    let cluster = cluster(1).await;
    fs::create_dir(cluster.path("tmp")).unwrap();
    let mut command = cluster.command("drill --probe http://{server}/{key} -- sh -c");
    // Each copy leaves a daemon, which is in no process group of the drill's.
    command.arg("(setsid sleep 600 & echo $! >> daemons); sleep 600").env("TMPDIR", cluster.path("tmp"));
    let mut drill = cluster.spawn("drill", command);
    let started =
        async || fs::read_to_string(cluster.path("daemons")).ok().filter(|it| it.lines().count() == 3);
    let daemons = eventually("the copies have started", started).await;
    assert!(!drill.terminate().await.success());
    assert!(daemons.lines().all(|id| !fs::exists(format!("/proc/{id}")).unwrap()));
    assert_eq!(fs::read_dir(cluster.path("tmp")).unwrap().count(), 0);
}
