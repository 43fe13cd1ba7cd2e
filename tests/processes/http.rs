//! The HTTP contract, and what a stranger can send to the port.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpStream},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::{Value, json};

use crate::support::{call, cluster, refused, request};

fn events(address: &str, path: &str) -> impl Iterator<Item = Value> + use<> {
    let body = request("GET", &format!("http://{address}{path}"), &[], "").into_body().into_reader();
    BufReader::new(body)
        .lines()
        .filter_map(|line| serde_json::from_str(line.unwrap().strip_prefix("data: ")?).ok())
}

#[tokio::test]
async fn any_node_takes_any_request() {
    let cluster = cluster(3).await;
    let mut nodes = cluster.addresses.iter().cycle();
    let mut key = 0;
    // The contract: retry under one key until the answer is neither of the two that an election can give.
    let mut ask = |line: &str, body: Value| {
        key += 1;
        let mut attempts = nodes
            .by_ref()
            .take(30)
            .map(|node| call(node, line, &[("Idempotency-Key", &key.to_string())], &body.to_string()));
        let (status, reply) = attempts.find(|(status, _)| ![503, 504].contains(status)).unwrap();
        assert_eq!(status, 200, "{line}: {reply}");
        reply
    };
    assert_eq!(ask("POST /v1/maps", json!({"name": "m", "shards": 3}))["mode"], "table");
    ask("POST /v1/maps/m/join", json!({"groups": {"100": {"servers": ["s1:80"]}}}));
    let batch = json!({"changes": [{"join": {"groups": {"200": {"weight": 2}}}}, {"move": {"shard": 0, "group": "100", "pin": true}}]});
    let planned = ask("POST /v1/maps/m/batch?dry_run=true", batch.clone());
    assert_eq!(
        planned["moves"],
        json!([{"shard": 1, "from": "100", "to": "200"}, {"shard": 2, "from": "100", "to": "200"}])
    );
    assert_eq!(ask("POST /v1/maps/m/batch?if_version=1&reason=grow", batch), planned);
    assert_eq!(ask("POST /v1/maps/m/rebalance", json!({}))["changed"], false);
    ask("POST /v1/maps/m/update", json!({"group": "200", "servers": ["s2:80"]}));
    assert_eq!(
        ask("POST /v1/maps/m/leave", json!({"groups": ["100", "nobody"]}))["ignored"],
        json!(["nobody"])
    );
    ask("POST /v1/maps/m/revert", json!({"version": 3}));

    let config = ask("GET /v1/maps/m/config", json!({}));
    let groups =
        json!({"100": {"servers": ["s1:80"], "weight": 1}, "200": {"servers": ["s2:80"], "weight": 2}});
    let expected = json!({"version": 5, "generation": config["generation"], "shards": ["100", "200", "200"], "groups": groups, "pins": [0]});
    assert_eq!(config, expected);
    assert_eq!(ask("GET /v1/maps/m/config?version=0", json!({}))["shards"], json!([null, null, null]));
    assert_eq!(ask("GET /v1/maps/m/status", json!({}))["holders"], config["shards"]);
    for (id, address) in (1..).zip(&cluster.addresses) {
        assert_eq!(call(address, "GET /v1/cluster", &[], "").1["id"], id);
    }
}

#[tokio::test]
async fn watches_are_server_sent_events() {
    let cluster = cluster(1).await;
    let address = &cluster.addresses[0];
    cluster.run("join a=s:1").await;
    let versions = events(address, "/v1/maps/default/watch?after=0");
    let mut routes = events(address, "/v1/maps/default/routes/watch");
    assert_eq!(routes.next().unwrap()["servers"], json!({"a": ["s:1"]}));
    cluster.run("join b=s:2 --weight 0").await;
    cluster.run("move 4 b").await;
    assert!(versions.take(3).map(|event| event["version"].clone()).eq([1, 2, 3]));
    assert_eq!(
        routes.find(|event| event["version"] == 3).unwrap()["changes"],
        json!([{"shard": 4, "holder": "b", "epoch": 0}])
    );
}

#[tokio::test]
async fn every_failure_is_a_json_error_that_names_its_cause() {
    let cluster = cluster(1).await;
    let address = &cluster.addresses[0];
    let join = || {
        call(address, "POST /v1/maps/default/join", &[("Idempotency-Key", "k")], r#"{"groups": {"a": {}}}"#)
    };
    assert_eq!(join(), join());
    cluster.run("compact --before 1").await;
    let cases = [
        ("POST /v1/maps/default/join", r#"{"groups": {"b": {"wieght": 1}}}"#, 400, "invalid", "wieght"),
        ("POST /v1/maps/default/join", r#"{"groups": "#, 400, "invalid", "EOF"),
        (
            "POST /v1/maps/default/join",
            r#"{"groups": {"b": {"weight": 4294967296}}}"#,
            400,
            "invalid",
            "groups.b.weight",
        ),
        ("POST /v1/maps/default/move", r#"{"group": "a"}"#, 400, "invalid", "missing field `shard`"),
        ("POST /v1/maps/default/move", r#"{"shard": 1, "group": "x"}"#, 404, "not_found", "no group x"),
        ("POST /v1/maps/default/rebalance?dryrun=true", "", 400, "invalid", "dryrun"),
        (
            "POST /v1/maps/default/rebalance?if_version=7",
            "",
            409,
            "version_conflict",
            "at version 1, not 7; nothing was changed",
        ),
        ("POST /v1/maps/default/compact?dry_run=true", r#"{"before": 1}"#, 400, "invalid", "dry_run"),
        ("POST /v1/maps", r#"{"name": "default", "shards": 1}"#, 409, "conflict", "already exists"),
        ("GET /v1/maps/default/config?version=0", "", 410, "compacted", "were compacted"),
        ("GET /v1/maps/nope/watch", "", 404, "not_found", "no map nope"),
        ("GET /v1/maps/default/join", "", 405, "invalid", "GET"),
        ("GET /v2", "", 404, "not_found", "no route"),
    ];
    for (line, body, status, code, cause) in cases {
        let (got, reply) = call(address, line, &[], body);
        assert_eq!((got, &reply["error"]["code"]), (status, &json!(code)), "{line}: {reply}");
        assert!(reply["error"]["message"].as_str().unwrap().contains(cause), "{line}: {reply}");
    }
    assert_eq!(call(address, "GET /v1/maps/default/config", &[], "").1["version"], 1);

    let document = call(address, "GET /openapi.json", &[], "").1;
    assert!(document["paths"]["/v1/maps/{map}/join"]["post"]["requestBody"].is_object());
    for name in document
        .to_string()
        .split("#/components/schemas/")
        .skip(1)
        .map(|rest| rest.split('"').next().unwrap())
    {
        assert!(
            document["components"]["schemas"][name].is_object(),
            "the document refers to {name}, and lacks it"
        );
    }
}

#[tokio::test]
async fn metrics_count_pending_orders_by_step() {
    let cluster = cluster(1).await;
    cluster.run("map create dbs --shards 2 --mode durable").await;
    cluster.run("join db --map dbs").await;
    cluster.run("map create warm --shards 1 --mode leased --standbys 1 --lease 10m").await;
    let ask = |line: &str, body: Value| call(&cluster.addresses[0], line, &[], &body.to_string()).1;
    let attach =
        |group| ask(&format!("POST /v1/maps/warm/groups/{group}/attach"), json!({"features": ["follow"]}));
    let incarnation = &attach("a")["incarnation"];
    for step in ["prepare", "acquire"] {
        let epoch = &call(&cluster.addresses[0], "GET /v1/maps/warm/orders", &[], "").1["orders"][0]["epoch"];
        let acks = json!({"incarnation": incarnation, "acks": [{"shard": 0, "epoch": epoch, "step": step}]});
        assert_eq!(ask("POST /v1/maps/warm/groups/a/ack", acks)["accepted"], 1);
    }
    attach("b");
    let metrics = call(&cluster.addresses[0], "GET /metrics", &[], "").1;
    for (map, step, count) in [("dbs", "prepare", 2), ("warm", "prepare", 0), ("warm", "follow", 1)] {
        let line = format!("shardwright_handoffs{{map=\"{map}\",step=\"{step}\"}} {count}\n");
        assert!(metrics.as_str().unwrap().contains(&line), "{line}");
    }
}

#[tokio::test]
async fn nothing_sent_to_the_port_harms_the_node() {
    let cluster = cluster(1).await;
    let send = |bytes: &[u8]| {
        let mut socket = TcpStream::connect(&cluster.addresses[0]).unwrap();
        let mut reply = Vec::new();
        socket
            .write_all(bytes)
            .and_then(|()| socket.shutdown(Shutdown::Write))
            .and_then(|()| socket.read_to_end(&mut reply))
            .ok();
        String::from_utf8_lossy(&reply).into_owned()
    };
    let mut socket = TcpStream::connect(&cluster.addresses[0]).unwrap();
    socket
        .write_all(
            b"POST /v1/maps/default/join HTTP/1.1\r\nhost: localhost\r\ncontent-length: 70000000\r\n\r\n",
        )
        .unwrap();
    assert!(
        BufReader::new(socket).lines().next().unwrap().unwrap().contains("413"),
        "it is refused before its body is sent"
    );

    let mut rng = SmallRng::seed_from_u64(0);
    for round in 0..600 {
        let noise: Vec<u8> = (0..rng.random_range(0..40))
            .map(|_| rng.random_range(0..if round % 2 == 0 { 64 } else { 255 }))
            .collect();
        let framed =
            |prefix: &[u8]| [&((prefix.len() + noise.len()) as u32).to_be_bytes(), prefix, &noise].concat();
        let grpc = "POST /shardwright.v1.Controller/Batch HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/grpc";
        send(&match round % 3 {
            0 => [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &noise[..]].concat(),
            1 => [vec![0; 33], framed(b"R")].concat(),
            _ => {
                [format!("{grpc}\r\ncontent-length: {}\r\n\r\n\0", noise.len() + 4).into_bytes(), framed(b"")]
                    .concat()
            }
        });
    }
    assert!(cluster.run("join a").await.contains("version 0 -> 1"));
    assert!(!cluster.controllers[0].log().contains("panicked"));
}

#[tokio::test]
async fn an_attach_that_had_to_wait_succeeds_with_the_same_key_once_the_lease_has_ended() {
    let cluster = cluster(1).await;
    cluster.run("map create jobs --shards 1 --mode leased --lease 1h").await;
    let post = |route, key, body: &str| {
        call(
            &cluster.addresses[0],
            &format!("POST /v1/maps/jobs/groups/a/{route}"),
            &[("Idempotency-Key", key)],
            body,
        )
    };
    let (_, first) = post("attach", "first", "");
    assert_eq!(post("attach", "second", "").1["error"]["code"], "conflict");
    post("detach", "end", &json!({ "incarnation": first["incarnation"], "mode": "restart" }).to_string());
    let (status, second) = post("attach", "second", "");
    assert_eq!((status, post("attach", "second", "").1), (200, second));
}

#[tokio::test]
async fn a_misspelt_owner_and_a_hopeless_wait_are_refused_and_a_large_load_report_is_not() {
    let cluster = cluster(1).await;
    let post = |route, body: Value| {
        call(&cluster.addresses[0], &format!("POST /v1/maps{route}"), &[], &body.to_string())
    };
    for from in [
        json!({ "shards": ["east", "eats"], "groups": { "east": {} } }),
        json!({ "shards": ["east", "east"], "standbys": [["eats"], []], "groups": { "east": {} } }),
    ] {
        let (status, reply) = post("", json!({ "name": "typo", "shards": 2, "from": from }));
        assert!(status == 400 && reply.to_string().contains("eats"), "{reply}");
    }

    cluster.run("map create big --shards 100000 --balance load").await;
    let loads: serde_json::Map<_, _> = (0..100_000).map(|shard| (shard.to_string(), json!(1))).collect();
    assert_eq!(post("/big/loads", json!({ "loads": loads })).1["accepted"], 100_000);

    cluster.run("map create jobs --shards 1 --mode leased --lease 1h").await;
    let _worker = cluster.spawn("a", cluster.command("worker --map jobs --group a -- sleep 300"));
    cluster.until_shared_by("jobs", 1).await;
    refused(&cluster, "permit a --map jobs --wait", 1, "--standbys 1").await;
}
