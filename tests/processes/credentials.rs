//! Each holder of a secret opens only what that secret is for, and only until it is withdrawn.

use std::{fs, io::Read, os::unix::fs::PermissionsExt, thread};

use shardwright_client::{Client, Code};
use shardwright_host::{
    Secret, Secrets, System,
    net::{Security, Tls},
};
use shardwright_testkit::{Authority, Cluster, Connection, bootstrap, dial_tcp, eventually, free_address};
use tokio::{io::AsyncReadExt, net::TcpListener};

use crate::support::{call, cluster, host_of, refused, request, until_logged, until_ready};

/// Whether a caller with this certificate and secret counts as a node.
async fn is_node(address: &str, tls: Option<Tls>, secret: &str) -> bool {
    let security = Security { tls, cluster_secrets: Secrets::new(vec![Secret::new(secret)]) };
    System::host(security).call_peer(address, "R".into(), Default::default()).await.is_ok()
}

fn write(cluster: &Cluster, name: &str, text: &str) {
    fs::write(cluster.path("draft"), text).unwrap();
    fs::rename(cluster.path("draft"), cluster.path(name)).unwrap();
}

#[tokio::test]
async fn one_directory_secures_a_deployment_and_no_secret_opens_another_door() {
    let mut cluster = cluster(1).await;
    let [controller, port, redis] = [(); 3].map(|()| free_address());
    cluster.run(&format!("init keys --hosts Other.Example,{controller},")).await;
    let keys = cluster.path("keys");
    let read = |name| fs::read_to_string(keys.join(name)).unwrap().trim().to_owned();
    let [token, password, secret] = ["token", "password", "cluster-secret"].map(read);
    for file in fs::read_dir(&keys).unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    refused(&cluster, "init keys --hosts h1", 1, "nothing was written").await;
    refused(&cluster, "init other --hosts h/1", 1, "is not a host's name").await;
    cluster.run(&format!("init keys --renew --hosts {}", host_of(&controller))).await;
    assert_eq!(read("token"), token);

    cluster.addresses = vec![controller.clone()];
    let _nodes = [
        cluster.node("c", &format!("controller --listen {controller} --secrets-dir keys")),
        cluster.node(
            "s",
            &format!("store --standalone --group s --listen {port} --redis {redis} --secrets-dir keys"),
        ),
    ];
    let tls = |identity| Some(Tls::load(&keys.join("ca.pem"), identity).unwrap());
    let connect = async || Security::client(tls(None)).connect(&redis).await.ok();
    let mut connection = Connection::new(eventually("the store listens", connect).await);
    for wrong in [&token, &secret] {
        assert!(connection.call(&["AUTH", wrong]).await.unwrap().error().is_some());
    }
    assert_eq!(connection.call(&["AUTH", &password]).await.unwrap(), "+OK");
    assert_eq!(connection.run("SET k v").await, "+OK");
    cluster.run("check --secrets-dir keys").await;
    refused(
        &cluster,
        &format!("map list --secrets-dir keys --token {password}"),
        1,
        "does not know this token",
    )
    .await;
    let (certificate, key) = (keys.join("node.pem"), keys.join("node.key"));
    for (offered, expected) in [(&*secret, true), (&token, false), (&password, false), (Secret::NONE, false)]
    {
        assert_eq!(is_node(&controller, tls(Some((&certificate, &key))), offered).await, expected);
    }

    // An https endpoint is checked against the system's authorities, on the way to a store's nodes too.
    let mut command = cluster.command(&format!("check --token {token} --endpoints HTTPS://{controller}/"));
    assert!(command.env("SSL_CERT_FILE", keys.join("ca.pem")).output().unwrap().status.success());
}

#[tokio::test]
async fn a_server_that_would_share_a_secret_says_what_to_change_and_touches_nothing() {
    let cluster = cluster(1).await;
    Authority::new().issue(&cluster.path(""), &["127.0.0.1"], 2100);
    write(&cluster, "tokens.toml", "[tokens.t]\nrole = 'read'\nsecret = 'r'");
    write(&cluster, "no-role.toml", "[tokens.t]\nsecret = 'r'");
    let tls = "--tls-ca ca.pem --tls-cert node.pem --tls-key node.key";
    for (words, advice) in [
        ("store --group g --token t", "add --password-file"),
        ("store --group g --token t --password p", "add --cluster-secret-file"),
        ("store --group g --token t --password t --cluster-secret c", "the password is also the token admin"),
        (
            "store --group g --token t --password p --cluster-secret p",
            "the cluster secret is also the password",
        ),
        ("controller --tokens-file tokens.toml --cluster-secret r", "the cluster secret is also the token t"),
        ("controller --token t --bootstrap 1=a:1,2=b:1,3=c:1", "add --cluster-secret-file"),
        (&format!("controller --learner --tokens-file tokens.toml {tls}"), "or the word none"),
        ("controller --tokens-file no-role.toml", "token t has no role"),
    ] {
        refused(&cluster, &format!("{words} --data-dir untouched"), 1, advice).await;
        assert!(!cluster.path("untouched").exists(), "{words}");
    }

    // A controller of one node needs no cluster secret, because it takes no caller for a node.
    let address = free_address();
    Authority::new().issue(&cluster.path(""), &[host_of(&address)], 2100);
    let node = cluster.node("alone", &format!("controller --listen {address} --token t {tls}"));
    until_logged(&node, "is listening", 1).await;
    let [ca, certificate, key] = ["ca.pem", "node.pem", "node.key"].map(|name| cluster.path(name));
    for secret in ["t", Secret::NONE] {
        assert!(!is_node(&address, Some(Tls::load(&ca, Some((&certificate, &key))).unwrap()), secret).await);
    }
}

#[tokio::test]
async fn an_https_endpoint_never_gets_plain_text() {
    let cluster = cluster(1).await;
    Authority::new().issue(&cluster.path(""), &["other"], 2100);
    for words in
        ["query", "store --group g --password p --cluster-secret c --listen 127.0.0.1:0 --redis 127.0.0.1:0"]
    {
        let listener = TcpListener::bind(free_address()).await.unwrap();
        let mut command = cluster
            .command(&format!("{words} --token t --endpoints https://{}", listener.local_addr().unwrap()));
        command.env("SSL_CERT_FILE", cluster.path("ca.pem"));
        let _caller = cluster.spawn("caller", command);
        const TLS_HANDSHAKE: u8 = 22;
        assert_eq!(listener.accept().await.unwrap().0.read_u8().await.unwrap(), TLS_HANDSHAKE, "{words}");
    }
    refused(&cluster, "query --endpoints https://a:1,http://b:1", 1, "another endpoint is https").await;
    refused(&cluster, "query --endpoints grpcs://a:1", 2, "neither http nor https").await;
}

#[tokio::test]
async fn a_token_that_is_removed_loses_its_watches_and_polls_and_a_broken_file_shows_in_check() {
    let mut cluster = cluster(1).await;
    let address = free_address();
    write(&cluster, "tokens.toml", "[tokens.t]\nrole = 'admin'\nsecret = 'only'");
    let mut node = cluster.node("n", &format!("controller --listen {address} --tokens-file tokens.toml"));
    cluster.addresses = vec![address.clone()];
    cluster.run("map create jobs --shards 1 --mode leased --token only").await;

    write(&cluster, "tokens.toml", "[tokens.t]\nrol = 'admin'");
    until_logged(&node, "keeping the old tokens", 1).await;
    let checked = cluster.try_run("check --token only").await;
    assert!(
        !checked.status.success() && String::from_utf8_lossy(&checked.stdout).contains("unknown field `rol`")
    );

    let bearer = [("Authorization", "Bearer only")];
    let poll = thread::spawn({
        let address = address.clone();
        move || call(&address, "GET /v1/maps/jobs/reports?cursor=999999999999&wait_ms=60000", &bearer, "").0
    });
    let mut watch =
        Client::builder([&address]).token("only").build().unwrap().map("jobs").watch(None).await.unwrap();
    let mut routes = request("GET", &format!("http://{address}/v1/maps/jobs/routes/watch"), &bearer, "");
    write(&cluster, "tokens.toml", "");
    node.hang_up();
    assert_eq!(watch.next().await.unwrap_err().code, Code::Unauthenticated);
    let mut events = String::new();
    routes.body_mut().as_reader().read_to_string(&mut events).unwrap();
    assert!(events.contains("unauthenticated"), "{events}");
    assert_eq!(poll.join().unwrap(), 401);
    refused(&cluster, "query --token only", 1, "does not know this token").await;
    refused(&cluster, "query", 1, "needs a token").await;
}

#[tokio::test]
async fn a_nodes_own_token_does_not_become_the_admin_token_when_it_is_taken_off_the_list() {
    let (mut cluster, address) = (cluster(1).await, free_address());
    write(&cluster, "tokens.toml", "[tokens.w]\nrole = 'read'\nsecret = 'own'");
    let node =
        cluster.node("n", &format!("controller --listen {address} --token own --tokens-file tokens.toml"));
    cluster.addresses = vec![address];
    cluster.run("query --token own").await;
    write(&cluster, "tokens.toml", "[tokens.w]\nrole = 'admin'\nsecret = 'next'");
    until_logged(&node, "reloaded the tokens", 1).await;
    refused(&cluster, "query --token own", 1, "does not know this token").await;
    refused(&cluster, "check --map typo --token next", 1, "there is no map typo").await;
}

#[tokio::test]
async fn every_call_that_is_in_flight_with_an_old_token_is_sent_again_with_the_new_one() {
    let (cluster, address) = (cluster(1).await, free_address());
    let _node = cluster.node("n", &format!("controller --listen {address} --token new"));
    until_ready(&address).await;
    write(&cluster, "token", "old");
    let map = Client::builder([&address]).token_file(cluster.path("token")).build().unwrap().map("default");
    write(&cluster, "token", "new");
    futures::future::try_join_all((0..4).map(|_| map.info())).await.unwrap();
}

#[tokio::test]
async fn the_password_and_the_cluster_secret_change_node_by_node_while_the_store_serves() {
    let cluster = cluster(1).await;
    let [ports, redis] = [(); 2].map(|()| [(); 3].map(|()| free_address()));
    let give = |id: usize, versions: &[&str]| {
        for name in ["password", "secret"] {
            let end = ["\r\n", "\n", "\r"][id % 3];
            let lines: String = versions.iter().map(|version| format!("{version}-{name}{end}")).collect();
            write(&cluster, &format!("{name}{id}"), &lines);
        }
    };
    let start = |id: usize| {
        give(id, &["old"]);
        let files = format!("--password-file password{id} --cluster-secret-file secret{id}");
        let place = format!("--id {id} --bootstrap {} --redis {}", bootstrap(&ports), redis[id - 1]);
        cluster.node(&format!("s{id}"), &format!("store --standalone --group s {place} {files}"))
    };
    let mut nodes = [1, 2, 3].map(start);
    let log_in = async |id: usize, password: &str| {
        let mut connection = dial_tcp()(redis[id - 1].clone()).await.unwrap();
        connection.call(&["AUTH", password]).await.unwrap().is_ok().then_some(connection)
    };
    for port in &ports {
        until_ready(port).await;
    }
    let mut stale = log_in(1, "old-password").await.unwrap();

    let mut count = 0;
    for (round, (versions, password)) in
        [(&["new", "old"][..], "old-password"), (&["new"], "new-password")].into_iter().enumerate()
    {
        for id in 1..=3 {
            give(id, versions);
            nodes[id - 1].hang_up();
            until_logged(&nodes[id - 1], "reloaded the password", round + 1).await;
            until_logged(&nodes[id - 1], "reloaded the cluster secret", round + 1).await;
            for through in 1..=3 {
                count += 1;
                assert_eq!(
                    log_in(through, password).await.unwrap().run("INCR n").await.integer(),
                    Some(count)
                );
            }
        }
    }
    assert!(stale.receive().await.is_err(), "a connection outlived its password");
    assert!(log_in(2, "old-password").await.is_none() && !is_node(&ports[1], None, "old-secret").await);
    assert!(is_node(&ports[1], None, "new-secret").await);
}
