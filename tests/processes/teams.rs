//! One controller that several teams share.

use std::fs;

use futures::future::join_all;
use prost::Message;
use shardwright_client::{Client, Group, Mode, NewMap};
use shardwright_host::System;
use shardwright_proto::{CallError, Code, Connection, v1};
use shardwright_testkit::{Cluster, Process, free_address};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::support::{call, cluster, json, metric, refused, until_ready};

const TOKENS: &str = "
[tokens.pay]
role = ' Operator '
secret = 'pay'
maps = ['pay-*', 'ledger', ]
[tokens.viewer]
role = 'read'
secret = 'viewer'
maps = ['pay-a*']
[tokens.worker]
role = 'worker'
secret = 'worker'
maps = ['pay-*']
";
const AS_PAY: [(&str, &str); 1] = [("Authorization", "Bearer pay")];

/// The map `other` belongs to another team, and has the group `theirs`.
async fn shared_controller() -> (Cluster, Process) {
    let mut cluster = cluster(1).await;
    fs::write(cluster.path("tokens.toml"), TOKENS).unwrap();
    cluster.addresses = vec![free_address()];
    let words =
        format!("controller --listen {} --token admin --tokens-file tokens.toml", cluster.addresses[0]);
    let node = cluster.node("shared", &words);
    cluster.run("map create other --shards 4 --mode durable --token admin").await;
    cluster.run("join theirs=s:1 --map other --token admin").await;
    (cluster, node)
}

#[tokio::test]
async fn an_operator_runs_its_own_maps_and_learns_nothing_of_others() {
    let (cluster, _node) = shared_controller().await;
    for words in [
        "map create pay-a --shards 4",
        "map create pay-b --shards 4 --mode leased",
        "map create ledger --shards 4",
        "join g h --map pay-a",
        "move 0 h --map pay-a",
        "compact --before 1 --map pay-a",
        "status --map pay-a",
        "map update pay-b --lease 5s",
        "pause --map pay-b",
        "map delete ledger",
    ] {
        cluster.run(&format!("{words} --token pay")).await;
    }
    for (token, expected) in [("pay", "pay-a pay-b"), ("viewer", "pay-a"), ("worker", "pay-a pay-b")] {
        let listed = json(&cluster, &format!("map list --token {token}")).await;
        let names: Vec<_> =
            listed["maps"].as_array().unwrap().iter().map(|map| map["name"].as_str().unwrap()).collect();
        assert_eq!(names.join(" "), expected);
    }
    for words in [
        "map create ledger2 --shards 1 --token pay",
        "map create pay --shards 1 --token pay",
        "query --map pay-b --token viewer",
        "rebalance --map pay-a --token viewer",
        "map delete pay-b --token worker",
    ] {
        refused(&cluster, words, 1, "these maps").await;
    }

    let attach = "POST /v1/maps/other/groups/busy/attach";
    assert_eq!(call(&cluster.addresses[0], attach, &[("Authorization", "Bearer admin")], "").0, 200);
    for words in
        ["query --map pay-x", "rebalance --map pay-x", "drain theirs --map pay-a", "join busy --map pay-a"]
    {
        for (token, names_it) in [("admin", true), ("pay", false)] {
            let output = cluster.try_run(&format!("{words} --token {token}")).await;
            let said = String::from_utf8_lossy(&output.stderr).replace("another", "");
            assert!(!output.status.success() && said.contains("other") == names_it, "{said}");
        }
    }
}

#[tokio::test]
async fn an_operator_is_refused_on_every_route_of_another_map_and_of_the_cluster() {
    let (cluster, _node) = shared_controller().await;
    let address = &cluster.addresses[0];
    let mut lines = vec!["GET /metrics".to_owned()];
    for (path, methods) in call(address, "GET /openapi.json", &[], "").1["paths"].as_object().unwrap() {
        let path = path.replace("{map}", "other").replace("{group}", "theirs");
        lines.extend(
            methods.as_object().unwrap().keys().map(|method| format!("{} {path}", method.to_uppercase())),
        );
    }
    assert!(lines.len() > 30);
    for line in lines {
        let body = if line == "POST /v1/maps" { r#"{"name": "other-2", "shards": 1}"# } else { "" };
        match call(address, &line, &AS_PAY, body) {
            (200, listed) if line == "GET /v1/maps" => assert_eq!(listed["maps"], serde_json::json!([])),
            (200, overview) if line == "GET /v1/overview" => {
                assert_eq!(
                    overview,
                    serde_json::json!({ "healthy": true, "controller": null, "maps": [], "problems": [] })
                );
            }
            (status, reply) => assert_eq!(status, 403, "{line}: {reply}"),
        }
    }

    let files = prost_types::FileDescriptorSet::decode(v1::REFLECTION).unwrap().file;
    let methods: Vec<_> =
        files.iter().flat_map(|file| &file.service).flat_map(|service| &service.method).collect();
    assert!(methods.len() > 30);
    let connection = Connection::new(System::host(Default::default()).channel(address));
    let mut metadata = tonic::metadata::MetadataMap::new();
    metadata.insert("authorization", "Bearer pay".parse().unwrap());
    for method in methods.into_iter().filter(|method| !["ListMaps", "GetOverview"].contains(&method.name())) {
        let mut messages = files.iter().flat_map(|file| &file.message_type);
        let input = messages.find(|it| method.input_type().ends_with(&format!(".{}", it.name()))).unwrap();
        let map_field = input.field.iter().find(|field| field.name() == "map");
        assert!(map_field.is_none_or(|field| field.number() == 1), "{}", input.name());
        let request = v1::GetMapRequest { map: map_field.map(|_| "other".to_owned()).unwrap_or_default() };
        let path = format!("/shardwright.v1.Controller/{}", method.name()).leak();
        let refusal = match connection.open::<_, ()>(path, request, metadata.clone()).await {
            Ok(mut replies) => CallError::from(replies.message().await.expect_err(path)),
            Err(refusal) => refusal,
        };
        assert_eq!(refusal.into_error(false).code, Code::Forbidden, "{path}");
    }
}

#[tokio::test]
async fn a_tokens_file_that_is_wrong_names_the_token() {
    let cluster = cluster(1).await;
    for (entry, cause) in [
        ("role = 'operator'", "token t needs a list of maps"),
        ("role = 'owner'", "read, worker, operator or admin"),
        ("role = 'read'\nmaps = ['*-pay']", "followed by *"),
    ] {
        fs::write(cluster.path("tokens.toml"), format!("[tokens.t]\nsecret = 's'\n{entry}")).unwrap();
        refused(&cluster, "controller --token a --tokens-file tokens.toml", 1, cause).await;
    }
}

#[tokio::test]
async fn what_is_malformed_never_enters_the_log() {
    let cluster = cluster(1).await;
    let address = &cluster.addresses[0];
    until_ready(address).await;
    let proposed = metric(address, &[], "raft_commands_total");
    let many = |item: &str, count| vec![item; count].join(",");
    let groups =
        |count, value: &str| (0..count).map(|n| format!(r#""g{n}":{value}"#)).collect::<Vec<_>>().join(",");
    let move_to = |shard| format!(r#"{{"move":{{"shard":{shard},"group":"g"}}}}"#);
    for (route, body, status, cause) in [
        ("join", r#"{"groups":{"g":{"servers":[""]}}}"#.to_owned(), 400, "is empty"),
        (
            "join",
            format!(r#"{{"groups":{{"g":{{"servers":[{}]}}}}}}"#, many(r#""s""#, 100_000)),
            400,
            "64 servers",
        ),
        ("join", format!(r#"{{"groups":{{{}}}}}"#, groups(65_537, "{}")), 413, "65536 groups"),
        ("leave", format!(r#"{{"groups":[{}]}}"#, many(r#""g""#, 2_100_000)), 413, "items in a list"),
        ("leave", r#"{"groups":["a b"]}"#.to_owned(), 400, "not a valid name"),
        ("batch", format!(r#"{{"changes":[{}]}}"#, many(&move_to(10), 50_000)), 400, "has no shard 10"),
    ] {
        let (got, reply) = call(address, &format!("POST /v1/maps/default/{route}"), &[], &body);
        assert!(got == status && reply.to_string().contains(cause), "{route}: {got} {reply}");
    }
    assert_eq!(metric(address, &[], "raft_commands_total"), proposed);
}

#[tokio::test]
async fn a_crowd_that_reads_one_large_map_costs_no_worker_of_another_its_lease() {
    let cluster = cluster(1).await;
    let address = &cluster.addresses[0];
    let client: &Client = &cluster.client;
    client.create_map(NewMap::new("large", 100_000, Mode::Table)).await.unwrap();
    client.map("large").join([("a", Group::default()), ("b", Group::default())]).await.unwrap();
    cluster.run("map create jobs --shards 1 --mode leased --lease 5s").await;
    let worker = cluster.spawn("worker", cluster.command("worker --map jobs --group w -- sleep 1000"));
    cluster.until_shared_by("jobs", 1).await;

    let read = async |route: &str| {
        let mut stream = BufReader::new(TcpStream::connect(address).await.unwrap());
        stream.write_all(format!("GET /v1/maps/large/{route} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        let mut lines = stream.lines();
        while !lines.next_line().await.unwrap().unwrap().is_empty() {}
        loop {
            match lines.next_line().await.unwrap().unwrap() {
                keep_alive if keep_alive.is_empty() || keep_alive == ":" => {}
                body => break body,
            }
        }
    };
    let routes = read("routes").await;
    let crowd = ["routes/watch"; 200].into_iter().chain(["routes"; 20]);
    for reply in join_all(crowd.map(read)).await {
        assert!(reply.trim_start_matches("data: ") == routes);
    }
    assert_eq!(metric(address, &[], "lease_expiries_total"), Some(0.0));
    assert!(!worker.log().contains("lost its shards"));
}
