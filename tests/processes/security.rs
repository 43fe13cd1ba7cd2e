//! Tokens, TLS and web pages.

use std::{fs, sync::Arc};

use shardwright_client::{Client, Code};
use shardwright_host::{
    Secret, Secrets, System,
    net::{Security, Tls},
};
use shardwright_testkit::{
    Authority, ClusterClient, Connection, Dial, bootstrap, dial_tcp, eventually, free_address,
    history::using_keys,
};

use crate::support::{call, cluster, host_of, refused, until_ready};

const TOKENS: &str = "[tokens.viewer]\nrole = 'Read'\nsecret = 'r'\n[tokens.jobs]\nrole = 'worker'\nsecret = 'w'\nmaps = ['kv']\n";

#[tokio::test]
async fn each_role_is_refused_what_it_may_not_do() {
    let mut cluster = cluster(1).await;
    fs::write(cluster.path("tokens.toml"), TOKENS).unwrap();
    fs::write(cluster.path("admin"), "a\r\n").unwrap();
    let address = free_address();
    let redis = free_address();
    let _node = cluster.node(
        "guarded",
        &format!("controller --listen {address} --token-file admin --tokens-file tokens.toml"),
    );
    cluster.addresses = vec![address.clone()];
    cluster.run("join g --token a").await;
    assert!(cluster.run("history --token r").await.contains("admin (tester)"));
    for (words, cause) in [
        ("query", "needs a token"),
        ("query --token x", "does not know"),
        ("leave g --token r", "only read"),
        ("query --token w", "kv"),
    ] {
        refused(&cluster, words, 1, cause).await;
    }
    let status =
        |token: &str, line| call(&address, line, &[("Authorization", &format!("Bearer {token}"))], "").0;
    let lines = [
        "GET /v1/maps/default/config",
        "POST /v1/maps/default/rebalance",
        "POST /v1/maps/default/groups/g/attach",
        "GET /healthz",
        "GET /metrics",
        "GET /",
    ];
    for (token, expected) in [
        ("x", [401, 401, 401, 200, 401, 200]),
        ("r", [200, 403, 403, 200, 200, 200]),
        ("w", [403, 403, 403, 200, 403, 200]),
    ] {
        assert_eq!(lines.map(|line| status(token, line)), expected, "token {token}");
    }
    let as_node = |secret: &str| {
        System::host(Security { tls: None, cluster_secrets: Secrets::new(vec![Secret::new(secret)]) })
    };
    assert!(as_node("w").call_peer(&address, "R".into(), Default::default()).await.is_err());

    let _store = cluster.node(
        "store",
        &format!(
            "store --group s --listen {} --redis {redis} --token w --password p --cluster-secret c",
            free_address()
        ),
    );
    let mut connection = eventually("the store listens", async || dial_tcp()(redis.clone()).await.ok()).await;
    for (command, reply) in
        [("GET k", "-NOAUTH"), ("AUTH w", "-WRONGPASS"), ("AUTH p", "+OK"), ("PING", "+PONG")]
    {
        assert!(format!("{:?}", connection.run(command).await).starts_with(reply), "{command}");
    }
    eventually("the store registers", async || {
        cluster.try_run("status --map kv --token w").await.status.success().then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_web_page_can_neither_change_nor_read_a_loopback_controller() {
    let cluster = cluster(1).await;
    for header in [("Origin", "http://page.example"), ("Host", "page.example:7400")] {
        for line in ["GET /v1/maps/default/config", "POST /v1/maps/default/rebalance"] {
            let (status, body) = call(&cluster.addresses[0], line, &[header], "");
            assert!(status == 403 && body.to_string().contains("--public-origin"), "{body}");
        }
    }
}

#[tokio::test]
async fn the_dashboard_works_behind_a_proxy_that_rewrites_the_host() {
    let cluster = cluster(1).await;
    let address = free_address();
    let _node = cluster
        .node("n", &format!("controller --listen {address} --public-origin HTTPS://Shards.Example:443/ui/,"));
    until_ready(&address).await;
    for (header, expected) in [
        (("Origin", "https://shards.example"), 200),
        (("Host", "shards.example"), 200),
        (("Origin", "http://shards.example"), 403),
        (("Origin", "https://shards.example:8443"), 403),
        (("Origin", "null"), 403),
    ] {
        assert_eq!(
            call(&address, "POST /v1/maps/default/rebalance?dry_run=true", &[header], "").0,
            expected,
            "{header:?}"
        );
    }
    refused(&cluster, "controller --public-origin shards.example", 2, "as the browser shows it").await;
}

#[tokio::test]
async fn a_deployment_with_tls_and_tokens_serves_migrates_and_keeps_each_caller_in_its_place() {
    let mut cluster = cluster(1).await;
    let [controllers, ports, redis_addresses] = [(); 3].map(|()| [(); 3].map(|()| free_address()));
    Authority::new().issue(&cluster.path(""), &[host_of(&controllers[0])], 2100);
    let secrets = [("admin", "admin-secret"), ("password", "redis-secret"), ("cluster", "cluster-secret")];
    secrets
        .iter()
        .chain(&[("tokens.toml", TOKENS)])
        .for_each(|(name, text)| fs::write(cluster.path(name), text).unwrap());
    cluster.addresses = controllers.to_vec();
    let client = "--tls-ca ca.pem --token-file admin";
    let server = format!(
        "{client} --tls-cert node.pem --tls-key node.key --tokens-file tokens.toml --cluster-secret-file cluster"
    );
    let store = format!("store --password-file password {server}");
    let mut nodes = Vec::new();
    for id in 1..=3 {
        nodes.push(cluster.node(
            &format!("t{id}"),
            &format!("controller --id {id} --bootstrap {} {server}", bootstrap(&controllers)),
        ));
    }
    cluster.run(&format!("map create kv --shards 4 --mode durable {client}")).await;
    for (id, redis_address) in (1..).zip(&redis_addresses) {
        let words =
            format!("{store} --group g1 --id {id} --bootstrap {} --redis {redis_address}", bootstrap(&ports));
        nodes.push(cluster.node(&format!("s{id}"), &words));
    }
    nodes.push(cluster.node(
        "spare",
        &format!("{store} --group g2 --listen {} --redis {}", free_address(), free_address()),
    ));
    cluster.run(&format!("join g1 --map kv --wait {client}")).await;

    let ca = cluster.path("ca.pem");
    let pem = cluster.path("node.pem");
    let key = cluster.path("node.key");
    let security = |identity, secret: &str| Security {
        tls: Some(Tls::load(&ca, identity).unwrap()),
        cluster_secrets: Secrets::new(vec![Secret::new(secret)]),
    };
    let plain_client = security(None, "");
    let dial: Dial = Arc::new(move |address| {
        let security = plain_client.clone();
        Box::pin(async move {
            let mut connection = Connection::new(security.connect(&address).await?);
            assert_eq!(connection.call(&["AUTH", "redis-secret"]).await?, "+OK");
            Ok(connection)
        })
    });
    let migration = format!("join g2 --map kv --wait {client}");
    using_keys(ClusterClient::new(dial, redis_addresses.to_vec()), cluster.run(&migration)).await;
    cluster.run(&format!("backup all --store kv {client}")).await;

    assert!(!cluster.try_run("query --token-file admin --timeout 500ms").await.status.success());
    assert!(dial_tcp()(redis_addresses[0].clone()).await.unwrap().call(&["PING"]).await.is_err());
    for token in ["r", "w"] {
        for words in
            ["backup stolen", "member transfer-leader 1", "member remove 1 --group g1", "pause --map kv"]
        {
            refused(&cluster, &format!("{words} --tls-ca ca.pem --token {token}"), 1, "use the admin token")
                .await;
        }
        let group = Client::builder(&ports).tls_ca(&ca).token(token).build().unwrap();
        assert_eq!(group.transport().backup(0).await.unwrap_err().code, Code::Forbidden);
    }
    let certified = Some((&*pem, &*key));
    for (identity, secret, is_node) in [
        (certified, "cluster-secret", true),
        (None, "cluster-secret", false),
        (certified, "admin-secret", false),
    ] {
        for (address, protocol) in [(&controllers[0], "R"), (&ports[0], "S")] {
            let called = System::host(security(identity, secret))
                .call_peer(address, protocol.into(), Default::default())
                .await;
            assert_eq!(called.is_ok(), is_node, "{identity:?} and {secret}");
        }
    }
    assert!(nodes.iter().all(|node| secrets.iter().all(|(_, secret)| !node.log().contains(secret))));
}

#[tokio::test]
async fn a_server_with_no_authentication_stays_on_loopback() {
    let cluster = cluster(1).await;
    for words in ["controller --listen 0.0.0.0:0", "store --group g --redis 0.0.0.0:0"] {
        refused(&cluster, words, 1, "--insecure").await;
    }
}
