use std::{path::PathBuf, process::Command};

use serde_json::Value;
use shardwright_testkit::{Cluster, Process, eventually};

pub const BINARY: &str = env!("CARGO_BIN_EXE_shardwright");

pub async fn cluster(nodes: usize) -> Cluster {
    Cluster::start(BINARY, nodes).await
}

/// A controller, and store groups of these sizes that share four shards.
pub async fn with_store(controllers: usize, groups: &[(&str, usize)]) -> Cluster {
    let mut cluster = cluster(controllers).await;
    cluster.run("map create kv --shards 4 --mode durable").await;
    for (group, nodes) in groups {
        cluster.add_store(group, *nodes, "").await;
    }
    cluster.join_stores(&groups.iter().map(|(group, _)| *group).collect::<Vec<_>>()).await;
    cluster
}

/// Runs `script`, in which `$0` is the binary. It must end with `exec`, so that the process is the node.
pub fn under_shell(cluster: &Cluster, script: &str) -> Process {
    let mut command = Command::new("sh");
    command.args(["-c", script, BINARY]).current_dir(cluster.path(""));
    command.env("SHARDWRIGHT_ENDPOINTS", &cluster.addresses[0]);
    cluster.spawn("shell", command)
}

pub async fn json(cluster: &Cluster, words: &str) -> Value {
    serde_json::from_str(&cluster.run(&format!("{words} --json")).await).unwrap()
}

/// Runs a command that must fail with `status`, and say `cause`.
pub async fn refused(cluster: &Cluster, words: &str, status: i32, cause: &str) {
    let output = cluster.try_run(words).await;
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(status) && said.contains(cause),
        "`{words}` gave {}: {said}",
        output.status
    );
}

pub fn request(
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> ureq::http::Response<ureq::Body> {
    let request = headers
        .iter()
        .fold(ureq::http::Request::builder(), |request, (name, value)| request.header(*name, *value));
    let agent: ureq::Agent =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    agent.run(request.method(method).uri(url).body(body).unwrap()).unwrap()
}

/// `line` is a method and a path.
pub fn call(address: &str, line: &str, headers: &[(&str, &str)], body: &str) -> (u16, Value) {
    let (method, path) = line.split_once(' ').unwrap();
    let mut response = request(method, &format!("http://{address}{path}"), headers, body);
    let text = response.body_mut().read_to_string().unwrap();
    (response.status().as_u16(), serde_json::from_str(&text).unwrap_or(Value::String(text)))
}

pub async fn until_ready(address: &str) {
    let is_ready = async || {
        tokio::net::TcpStream::connect(address).await.ok()?;
        (call(address, "GET /readyz", &[], "").0 == 200).then_some(())
    };
    eventually("a node is ready", is_ready).await;
}

pub fn host_of(address: &str) -> &str {
    address.split(':').next().unwrap()
}

/// The value of a metric, named without its prefix.
pub fn metric(address: &str, headers: &[(&str, &str)], name: &str) -> Option<f64> {
    let (_, text) = call(address, "GET /metrics", headers, "");
    text.as_str()?.lines().find_map(|line| line.strip_prefix(&format!("shardwright_{name} "))?.parse().ok())
}

/// Waits until `process` has logged `words` this many times.
pub async fn until_logged(process: &Process, words: &str, times: usize) {
    eventually(words, async || (process.log().matches(words).count() >= times).then_some(())).await;
}

/// Compiles one of the C files here into a library, to be preloaded.
pub fn library(cluster: &Cluster, name: &str) -> PathBuf {
    let source = format!("{}/tests/processes/{name}.c", env!("CARGO_MANIFEST_DIR"));
    let library = cluster.path(&format!("{name}.so"));
    let flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", &source, "-o"];
    assert!(Command::new("cc").args(flags).arg(&library).status().unwrap().success());
    library
}
