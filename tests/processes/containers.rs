//! What a container finds when it starts: its environment, its name and its volume.

use std::fs;

use shardwright_testkit::{bootstrap, free_address};

use crate::support::{cluster, json, refused, until_logged, until_ready};

/// Every variable that a command's help names.
fn variables(help: &str) -> Vec<&str> {
    help.split(|c: char| !c.is_ascii_uppercase() && c != '_')
        .filter(|word| word.starts_with("SHARDWRIGHT_"))
        .collect()
}

const SECRETS: [&str; 3] = ["SHARDWRIGHT_TOKEN", "SHARDWRIGHT_CLUSTER_SECRET", "SHARDWRIGHT_PASSWORD"];

#[tokio::test]
async fn an_empty_variable_counts_as_unset_unless_it_is_a_servers_secret() {
    let cluster = cluster(1).await;
    let help = cluster.run("store --help").await + &cluster.run("controller --help").await;
    let names = variables(&help);
    assert!(names.len() > 30 && SECRETS.iter().all(|name| names.contains(name)), "{names:?}");
    let [controller, store] = [(); 2].map(|()| free_address());
    let lines = [
        format!("controller --listen {controller}"),
        format!("store --group g --listen {store} --redis {} --endpoints {controller}", free_address()),
    ];
    let nodes = [("", &lines[0]), (" ", &lines[1])].map(|(blank, words)| {
        let mut command = cluster.command(words);
        command.envs(names.iter().filter(|name| !SECRETS.contains(name)).map(|name| (name, blank)));
        command.env("SHARDWRIGHT_LOG", blank);
        cluster.spawn("blank", command)
    });
    until_ready(&store).await;
    until_logged(&nodes[0], "the controller is listening", 1).await;
    let mut client = cluster.command(&format!("query --endpoints {controller}"));
    assert!(client.envs(names.iter().map(|name| (name, ""))).output().unwrap().status.success());

    for name in SECRETS {
        let words = format!("store --group g --listen {} --redis {}", free_address(), free_address());
        let output = cluster.command(&words).env(name, "").output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(&format!("{name} (")), "{said}");
    }

    // Kubernetes sets this for a Service that is named shardwright-redis. The run gets as far as its directory.
    let output = cluster
        .command("dev --data-dir /dev/null/x --port 23400")
        .env("SHARDWRIGHT_REDIS_PORT", "tcp://10.0.0.1:6379")
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
}

#[tokio::test]
async fn a_new_volume_counts_as_empty() {
    let mut cluster = cluster(1).await;
    cluster.run("join g").await;
    cluster.run("backup saved").await;
    for folder in ["restored/lost+found", "restored/.snapshot", "new/lost+found", "used/data"] {
        fs::create_dir_all(cluster.path(folder)).unwrap();
    }
    refused(&cluster, "restore saved --data-dir used", 1, "not empty").await;
    cluster.run("restore saved --data-dir restored --id pod-0").await;
    for (name, version) in [("restored", 1), ("new", 0)] {
        cluster.addresses = vec![free_address()];
        let _node = cluster.node(name, &format!("controller --listen {}", cluster.addresses[0]));
        assert_eq!(json(&cluster, "query").await["version"], version);
    }
}

#[tokio::test]
async fn pods_share_one_command_line_and_an_empty_one_waits_to_be_added() {
    let mut cluster = cluster(1).await;
    cluster.addresses = (0..3).map(|_| free_address()).collect();
    let founders = bootstrap(&cluster.addresses);
    let start = |pod: &str| {
        cluster.node(pod, &format!("controller --id {pod} --bootstrap {founders} --join-if-formed"))
    };
    let mut pods = ["my-set-0", "my-set-1", "my-set-2.svc"].map(start);
    cluster.run("join g").await;

    pods[1].kill();
    fs::remove_dir_all(cluster.path("my-set-1")).unwrap();
    pods[1].restart();
    let add = format!("member add 2={}", cluster.addresses[1]);
    until_logged(&pods[1], &add, 1).await;
    for words in ["member remove 2", &add, "check"] {
        cluster.run(words).await;
    }
    until_ready(&cluster.addresses[1]).await;
    refused(&cluster, "controller --id my-set", 2, "a pod's name").await;
}

#[tokio::test]
async fn a_store_on_every_interface_must_know_its_own_address() {
    let cluster = cluster(1).await;
    let words = format!("store --group g --insecure --listen {} --redis 0.0.0.0:0", free_address());
    refused(&cluster, &words, 1, "--advertise-redis").await;
}
