//! Tokens, TLS and web pages.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use shardwright_host::{
    Secret, System,
    net::{Security, Tls},
};
use shardwright_testkit::{dial_tcp, eventually, free_address};

use crate::support::{call, cluster, refused};

const TOKENS: &str = "[tokens.viewer]\nrole = 'Read'\nsecret = 'r'\n[tokens.jobs]\nrole = 'worker'\nsecret = 'w'\nmaps = ['kv']\n";

#[tokio::test]
async fn each_role_is_refused_what_it_may_not_do() {
    let mut cluster = cluster(1).await;
    fs::write(cluster.path("tokens.toml"), TOKENS).unwrap();
    fs::write(cluster.path("admin"), "a\r\n").unwrap();
    let (address, redis) = (free_address(), free_address());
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
    ];
    for (token, expected) in
        [("x", [401, 401, 401, 200]), ("r", [200, 403, 403, 200]), ("w", [403, 403, 403, 200])]
    {
        assert_eq!(lines.map(|line| status(token, line)), expected, "token {token}");
    }
    let as_node =
        |secret: &str| System::host(Security { tls: None, cluster_secret: Some(Secret::new(secret)) });
    assert!(as_node("w").call_peer(&address, "R".into()).await.is_err());

    let _store = cluster.node(
        "store",
        &format!("store --group s --listen {} --redis {redis} --token w --password p", free_address()),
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
            assert_eq!(call(&cluster.addresses[0], line, &[header], "").0, 403);
        }
    }
}

#[tokio::test]
async fn with_tls_only_a_certified_caller_counts_as_a_node() {
    let mut cluster = cluster(1).await;
    let addresses = [free_address(), free_address()];
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let (authority, key) = (
        CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap(),
        KeyPair::generate().unwrap(),
    );
    let host = addresses[0].split(':').next().unwrap().to_owned();
    let certificate = CertificateParams::new([host]).unwrap().signed_by(&key, &authority).unwrap();
    for (name, pem) in
        [("ca.pem", authority.pem()), ("node.pem", certificate.pem()), ("node.key", key.serialize_pem())]
    {
        fs::write(cluster.path(name), pem).unwrap();
    }
    let flags = format!(
        "--bootstrap 1={},2={} --tls-ca ca.pem --tls-cert node.pem --tls-key node.key",
        addresses[0], addresses[1]
    );
    let _nodes = [1, 2].map(|id| cluster.node(&format!("tls{id}"), &format!("controller --id {id} {flags}")));
    cluster.addresses = addresses.to_vec();
    cluster.run("join a --tls-ca ca.pem").await;
    assert!(!cluster.try_run("query --timeout 500ms").await.status.success());

    let (ca, pem, key) = (cluster.path("ca.pem"), cluster.path("node.pem"), cluster.path("node.key"));
    for identity in [None, Some((&*pem, &*key))] {
        let host =
            System::host(Security { tls: Some(Tls::load(&ca, identity).unwrap()), cluster_secret: None });
        assert_eq!(host.call_peer(&addresses[0], "R".into()).await.is_ok(), identity.is_some());
    }
}
