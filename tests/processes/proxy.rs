//! Servers that know nothing of shards, behind `worker --proxy` and `proxy`.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
};

use axum::{body::Body, http::Request};
use futures::{StreamExt, future::join_all};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use shardwright_client::{GroupStatus, Place, Status, shard_of_key};
use shardwright_testkit::{Authority, Cluster, Process, eventually, free_address};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    support::{BINARY, cluster, host_of, json, metric, refused},
    upstream::{Journal, post, send, serve},
};

const USER: &[(&str, &str)] = &[("x-user", "ann")];

struct Worker {
    process: Process,
    port: String,
    upstream: String,
    server: Option<AbortOnDropHandle<()>>,
}

async fn worker(cluster: &Cluster, group: &str, journal: &Journal, flags: &str) -> Worker {
    let (port, upstream) = (free_address(), free_address());
    let words = format!(
        "worker --map m --group {group} --proxy {port} --upstream http://{upstream} --key header:X-User {flags}"
    );
    let server = Some(serve(group, &upstream, journal).await);
    Worker { process: cluster.spawn(group, cluster.command(&words)), port, upstream, server }
}

async fn until(cluster: &Cluster, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
    eventually(what, async || cluster.client.map("m").status().await.ok().filter(&holds)).await
}

/// A map of one shard, which the first of the two workers holds.
async fn pair(settings: &str, flags: &str) -> (Cluster, Journal, [Worker; 2]) {
    let (cluster, journal) = (cluster(1).await, Journal::default());
    cluster.run(&format!("map create m --shards 1 --mode leased {settings}")).await;
    let a = worker(&cluster, "a", &journal, flags).await;
    cluster.until_shared_by("m", 1).await;
    let b = worker(&cluster, "b", &journal, flags).await;
    until(&cluster, "both have joined", |it| it.groups.len() == 2).await;
    (cluster, journal, [a, b])
}

#[tokio::test]
async fn no_request_fails_or_runs_twice_while_workers_come_and_go() {
    let (cluster, journal) = (cluster(1).await, Journal::default());
    cluster.run("map create m --shards 16 --mode leased").await;
    let mut workers = vec![worker(&cluster, "w0", &journal, "--hooks /hooks").await];
    cluster.until_shared_by("m", 1).await;
    let (ports, sent, is_done) =
        (std::cell::RefCell::new(vec![workers[0].port.clone()]), Cell::new(0), Cell::new(false));
    let client = async |client: usize| {
        while !is_done.get() {
            let number = sent.replace(sent.get() + 1);
            let port = ports.borrow()[number % ports.borrow().len()].clone();
            // Short, long, of no stated length, and by HTTP/2.
            let text = format!("{number} {}", "x".repeat(if client == 1 { 700_000 } else { 0 }));
            let body = if client == 2 {
                Body::from_stream(futures::stream::iter([Ok::<_, Infallible>(text.clone())]))
            } else {
                text.clone().into()
            };
            let target = if client == 3 { "http://service/count" } else { "/count" };
            if let Some((status, _, echo)) =
                post(&port, target, &[("x-user", &format!("user{}", number % 37))], body).await
            {
                assert!(status == 200 && echo == text, "{status} {echo:.200}");
            }
        }
    };
    let operate = async {
        for count in 1..4 {
            workers.push(worker(&cluster, &format!("w{count}"), &journal, "--hooks /hooks").await);
            ports.borrow_mut().push(workers[count].port.clone());
            cluster.until_shared_by("m", count + 1).await;
        }
        cluster.run("drain w1 --map m --wait").await;
        for (number, worker) in workers.iter_mut().enumerate().skip(1) {
            // As a load balancer would, because the kernel resets a connection that comes just as the port closes.
            let deregister = async {
                let is_there =
                    |it: &GroupStatus| *it.name == *format!("w{number}") && it.place != Place::Left;
                until(&cluster, "it has left", |it| !it.groups.iter().any(is_there)).await;
                ports.borrow_mut().retain(|port| *port != worker.port);
            };
            assert!(futures::join!(worker.process.terminate(), deregister).0.success());
        }
        is_done.set(true);
    };
    futures::join!(join_all((0..6).map(client)), operate);

    let (mut numbers, mut latest, mut held) = (BTreeSet::new(), BTreeMap::new(), BTreeMap::new());
    for seen in journal.lock().iter() {
        let order = serde_json::from_slice::<Value>(&seen.body).unwrap_or_default();
        match &*seen.path {
            "/hooks/acquire" => {
                assert_eq!(held.insert(order["shard"].to_string(), seen.upstream.clone()), None)
            }
            "/hooks/release" => {
                assert_eq!(held.remove(&order["shard"].to_string()).as_ref(), Some(&seen.upstream))
            }
            "/count" => {
                assert_eq!(held[seen.header("shardwright-shard")], seen.upstream);
                assert!(numbers.insert(seen.body.split(|&byte| byte == b' ').next().unwrap().to_vec()));
                let epoch: u64 = seen.header("shardwright-epoch").parse().unwrap();
                assert!(latest.insert(seen.header("x-user").to_owned(), epoch) <= Some(epoch));
            }
            _ => {}
        }
    }
    assert!(numbers.len() > 100);
}

#[tokio::test]
async fn a_caller_cannot_forge_a_shard_reach_a_hook_or_have_a_request_repeated() {
    let (cluster, journal, [a, b]) = pair("", "--hooks /hooks").await;
    journal.lock().clear();
    for (target, headers, status, cause) in [
        ("/", &[][..], 400, "it needs the header x-user"),
        ("/", &[("x-user", "ann"), ("x-user", "bob")], 400, "two keys"),
        ("/", &[("x-user", "ann"), ("connection", "x-user")], 400, "no key"),
        ("//x/../%48ooks/drop", USER, 403, "only the worker"),
        ("/", &[("x-user", "ann"), ("shardwright-forwarded", "1")], 421, "did not run"),
    ] {
        let answer = post(&b.port, target, headers, "").await.unwrap();
        assert!(answer.0 == status && answer.2.contains(cause), "{answer:?}");
    }
    let forged = [
        ("x-user", "ann"),
        ("shardwright-epoch", "999"),
        ("shardwright_shard", "9"),
        ("connection", "x-hop"),
        ("x-hop", "1"),
    ];
    for port in [&a.port, &b.port] {
        let (status, headers, _) = post(port, "/elsewhere", &forged, "once").await.unwrap();
        assert!(
            status == 421 && !headers.contains_key("keep-alive") && !headers.contains_key("shardwright-ran")
        );
    }
    let epoch = cluster.client.map("m").locate("ann").await.unwrap().epoch.to_string();
    let names = [
        "shardwright-epoch",
        "shardwright-shard",
        "shardwright_shard",
        "shardwright-forwarded",
        "x-hop",
        "host",
    ];
    let seen: Vec<_> = journal.lock().iter().map(|it| names.map(|name| it.header(name).to_owned())).collect();
    assert_eq!(seen, [[&epoch, "0", "", "", "", "service"]; 2]);
    refused(&cluster, "worker --group c --upstream 127.0.0.1:1", 2, "--proxy").await;
}

#[tokio::test]
async fn streams_pass_through_two_workers_and_are_closed_so_that_a_move_can_end() {
    let (cluster, _, [_a, b]) = pair("", "--stop-timeout 300ms").await;
    let request = |target: &str| Request::get(target).header("x-user", "ann");
    let (messages, mut outgoing) = tokio::sync::mpsc::unbounded_channel::<&'static str>();
    let body = Body::from_stream(
        futures::stream::poll_fn(move |cx| outgoing.poll_recv(cx)).map(Ok::<_, Infallible>),
    );
    let call = request("http://service/echo.Echo/Chat")
        .method("POST")
        .header("content-type", "application/grpc")
        .header("te", "trailers");
    let mut chat = send(&b.port, call.body(body).unwrap()).await.unwrap().into_body();
    for message in ["one", "two"] {
        messages.send(message).unwrap();
        assert_eq!(chat.frame().await.unwrap().unwrap().into_data().unwrap(), message);
    }
    drop(messages);
    assert_eq!(chat.collect().await.unwrap().trailers().unwrap()["grpc-status"], "7");

    let upgrade = request("/socket").header("connection", "Upgrade").header("upgrade", "websocket");
    let mut socket = TokioIo::new(
        hyper::upgrade::on(send(&b.port, upgrade.body(Body::empty()).unwrap()).await.unwrap()).await.unwrap(),
    );
    socket.write_u8(7).await.unwrap();
    assert_eq!(socket.read_u8().await.unwrap(), 7);
    let mut events =
        send(&b.port, request("/events").body(Body::empty()).unwrap()).await.unwrap().into_body();
    assert!(events.frame().await.unwrap().unwrap().is_data());

    cluster.run("move 0 b --map m --wait").await;
    assert!(events.collect().await.is_err() && socket.read_u8().await.is_err());
}

#[tokio::test]
async fn a_killed_workers_lease_is_ended_and_a_suspended_one_answers_nothing_more() {
    let (cluster, journal, [mut a, mut b]) = pair("--lease 1h", "").await;
    a.process.kill();
    assert_eq!(post(&b.port, "/", USER, "").await.unwrap().1["x-upstream"], "b");

    cluster.run("map update m --lease 6s").await;
    let mut c = worker(&cluster, "c", &journal, "").await;
    until(&cluster, "it has joined", |it| it.groups.len() == 2).await;
    cluster.run("move 0 c --map m --wait").await;
    // Or the shard would go back to c once that has woken.
    cluster.run("pause --map m").await;
    c.process.pause();
    let port = c.port.clone();
    let queued = tokio::spawn(async move { post(&port, "/", USER, "").await });
    assert_eq!(post(&b.port, "/", USER, "").await.unwrap().0, 502);
    c.process.resume();
    let (status, headers, body) = queued.await.unwrap().unwrap();
    assert!(status == 200 && headers["x-upstream"] == "b", "{status} {body}");
    assert!(journal.lock().iter().all(|it| it.upstream == "b"));
    cluster.run("resume --map m").await;
    assert!(b.process.terminate().await.success());
}

#[tokio::test]
async fn an_upstream_that_dies_shows_and_is_told_its_shards_again_and_a_failed_hook_shows_its_body() {
    let (cluster, journal, probes) = (cluster(1).await, Journal::default(), free_address());
    cluster.run("map create m --shards 2 --mode leased").await;
    let mut a =
        worker(&cluster, "a", &journal, &format!("--hooks /hooks --hold 100ms --listen {probes}")).await;
    cluster.until_shared_by("m", 1).await;
    a.server = None;
    let status = until(&cluster, "its shards fail", |it| it.failing.len() == 2).await;
    assert!(status.verdict.contains("is down") && metric(&probes, &[], "worker_upstream_up") == Some(0.0));
    let (status, headers, _) = post(&a.port, "/", USER, "").await.unwrap();
    assert!(status == 503 && headers["retry-after"] == "1");
    assert_eq!(metric(&probes, &[], "proxy_requests_total{outcome=\"unavailable\"}"), Some(1.0));

    journal.lock().clear();
    a.server = Some(serve("a", &a.upstream, &journal).await);
    until(&cluster, "it is healthy", |it| it.healthy).await;
    assert!(journal.lock().iter().map(|it| &it.path).eq(["/hooks/acquire"; 2]));
    let _broken = worker(&cluster, "broken", &journal, "--hooks /hooks").await;
    until(&cluster, "its hook fails", |it| it.verdict.contains("could not prepare: no room")).await;
}

#[tokio::test]
async fn a_shard_that_a_restarted_upstream_cannot_acquire_fails_alone_until_it_can() {
    let (cluster, journal) = (cluster(1).await, Journal::default());
    cluster.run("map create m --shards 2 --mode leased").await;
    let mut a = worker(&cluster, "a", &journal, "--hooks /hooks --hold 100ms").await;
    cluster.until_shared_by("m", 1).await;
    a.server = None;
    until(&cluster, "its shards fail", |it| it.failing.len() == 2).await;
    a.server = Some(serve("torn", &a.upstream, &journal).await);
    until(&cluster, "one shard fails", |it| it.failing.len() == 1 && it.verdict.contains("torn file")).await;

    let user_of = |shard| {
        (0..).map(|it: u32| it.to_string()).find(|it| shard_of_key(it.as_bytes(), 2) == shard).unwrap()
    };
    let status_of =
        async |shard, path| post(&a.port, path, &[("x-user", &user_of(shard))], "").await.unwrap().0;
    assert_eq!(status_of(0, "/").await, 503);
    assert_eq!(status_of(1, "/mend").await, 200);
    until(&cluster, "it is healthy", |it| it.healthy).await;
    assert_eq!(status_of(0, "/").await, 200);
}

#[tokio::test]
async fn an_upstream_that_restarts_is_not_given_a_lost_shard_that_it_failed_to_release() {
    let (cluster, journal, probes) = (cluster(1).await, Journal::default(), free_address());
    cluster.run("map create m --shards 1 --mode leased --lease 2s").await;
    let mut a = worker(&cluster, "fenced", &journal, &format!("--hooks /hooks --listen {probes}")).await;
    cluster.until_shared_by("m", 1).await;
    a.process.pause();
    until(&cluster, "its lease has ended", |it| it.groups.is_empty()).await;
    cluster.run("map update m --lease 1h").await;
    let _b = worker(&cluster, "b", &journal, "").await;
    cluster.until_shared_by("m", 1).await;
    cluster.run("pause --map m").await;
    a.process.resume();
    until(&cluster, "it has attached again", |it| it.groups.len() == 2).await;

    let is_up = async |value| (metric(&probes, &[], "worker_upstream_up") == Some(value)).then_some(());
    a.server = None;
    eventually("the upstream is down", async || is_up(0.0).await).await;
    journal.lock().clear();
    a.server = Some(serve("fenced", &a.upstream, &journal).await);
    eventually("the upstream is back", async || is_up(1.0).await).await;
    assert!(journal.lock().is_empty());
}

#[tokio::test]
async fn a_suspended_upstream_loses_its_shards_and_a_command_is_started_and_stopped() {
    let (cluster, journal, [port, address]) =
        (cluster(1).await, Journal::default(), [(); 2].map(|()| free_address()));
    cluster.run("map create m --shards 2 --mode leased").await;
    let flags = format!(
        "--map m --group a --proxy {port} --upstream {address} --key header:x-user --health /healthz --hooks /hooks"
    );
    let mut command = cluster.command(&format!("worker {flags} --stop-timeout 300ms -- sh -c"));
    command.args([
        &format!("echo $$ > pid; exec \"$0\" controller --listen {address} --data-dir upstream"),
        BINARY,
    ]);
    let mut a = cluster.spawn("a", command);
    cluster.until_shared_by("m", 1).await;
    let _b = worker(&cluster, "b", &journal, "").await;
    cluster.until_shared_by("m", 2).await;
    let pid = rustix::process::Pid::from_raw(
        std::fs::read_to_string(cluster.path("pid")).unwrap().trim().parse().unwrap(),
    )
    .unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::STOP).unwrap();
    until(&cluster, "b has both", |it| it.settled && it.groups[1].held == 2).await;
    assert!(a.terminate().await.success() && rustix::process::test_kill_process(pid).is_err());
}

#[tokio::test]
async fn an_edge_proxy_routes_by_name_and_serves_on_without_the_controller() {
    let (mut cluster, journal, [edge, server]) =
        (cluster(1).await, Journal::default(), [(); 2].map(|()| free_address()));
    let _server = serve("a", &server, &journal).await;
    for words in ["map create m --named", "shard add acme --map m"] {
        cluster.run(words).await;
    }
    let _proxy =
        cluster.spawn("edge", cluster.command(&format!("proxy --map m --listen {edge} --key path:2")));
    let ask = async |target| eventually("it listens", async || post(&edge, target, &[], "").await).await;
    let (status, _, text) = ask("/tenants/acme").await;
    assert!(status == 503 && text.contains("shard acme has no holder"), "{text}");
    cluster.run(&format!("join a={server} --map m")).await;
    assert_eq!(
        (ask("/tenants/%61cme").await.0.as_u16(), ask("/tenants/globex").await.0.as_u16()),
        (200, 404)
    );
    cluster.controllers[0].kill();
    assert_eq!(ask("/tenants/acme/x").await.0, 200);
}

#[tokio::test]
async fn workers_with_certificates_forward_by_tls() {
    let (mut cluster, journal, address) = (cluster(1).await, Journal::default(), free_address());
    Authority::new().issue(&cluster.path(""), &[host_of(&address)], 2100);
    let tls = format!("--endpoints {address} --tls-ca ca.pem --tls-cert node.pem --tls-key node.key");
    cluster.controllers[0] = cluster.node("secure", &format!("controller --listen {address} {tls}"));
    let client = format!("--endpoints {address} --tls-ca ca.pem");
    cluster.run(&format!("map create m --shards 1 --mode leased {client}")).await;
    let workers = [worker(&cluster, "a", &journal, &tls).await, worker(&cluster, "b", &journal, &tls).await];
    let security = shardwright_host::net::Security::client(
        shardwright_host::net::Tls::load(&cluster.path("ca.pem"), None).ok(),
    );
    let is_served = async || {
        let status = json(&cluster, &format!("status --map m {client}")).await;
        (status["settled"] == true && status["groups"].as_array()?.len() == 2).then_some(())
    };
    eventually("both have joined", is_served).await;
    for Worker { port, .. } in &workers {
        let mut stream = eventually("it listens", async || security.connect(port).await.ok()).await;
        stream
            .write_all(b"GET / HTTP/1.1\r\nhost: s\r\nx-user: ann\r\nconnection: close\r\n\r\n")
            .await
            .unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    }
    assert!(journal.lock().iter().map(|it| it.header("x-forwarded-proto")).eq(["https"; 2]));
}
