//! Tests the Helm chart as far as that can be done with no container engine.
//!
//! A real API server has to accept it. Then the pods that the server has stored run as local processes.

mod api_server;
mod monitoring;
mod pods;

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use api_server::ApiServer;
use pods::{Pods, items, text};
use serde_json::Value;
use shardwright_host::net::{Security, Tls};
use shardwright_testkit::{
    Authority, ClusterClient, Connection, Dial, Process, eventually, history::using_keys,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::source;

const NAMESPACE: &str = "secure";
const VALUES: &str = r#"
tls: { existingSecret: tls }
auth:
  tokens: |
    [tokens.jobs]
    role = "worker"
    secret = "jobs-secret"
    maps = ["jobs"]
store:
  groups: [{ name: g1 }, { name: g2, replicas: 1, env: { SHARDWRIGHT_CACHE: 16MiB } }, { name: spare, replicas: 1, join: false }]
  standalone: [{ name: queues }]
backup: { keep: 1 }
"#;

/// A pod of one of the chart's StatefulSets.
struct Node {
    name: String,
    domain_name: String,
    spec: Value,
    ip: String,
    process: Process,
}

struct Release {
    pods: Pods,
    nodes: Vec<Node>,
    security: Security,
}

pub async fn run(built: &Path) -> Result<()> {
    let scratch = tempfile::TempDir::new()?;
    let directory = scratch.path();
    let api = ApiServer::start(&directory.join("api")).await?;
    let domains = ["controller", "store-g1", "store-g2", "store-spare", "redis-queues"]
        .map(|set| format!("*.shardwright-{set}-pods.{NAMESPACE}.svc.cluster.local"));
    let names: Vec<_> = domains.iter().map(String::as_str).chain(["shardwright-controller"]).collect();
    Authority::new().issue(directory, &names, 2100);
    install(&api, directory)?;

    let objects = api.objects(NAMESPACE, "statefulsets,jobs,cronjobs")?;
    let pods = Pods::new(directory.join("pods"), built, &api.objects(NAMESPACE, "secrets")?)?;
    drop(api);
    let named =
        |name: &str| objects.iter().find(|it| it["metadata"]["name"] == name).context("an object is missing");
    let security = Security::client(Some(Tls::load(&directory.join("ca.pem"), None)?));
    let mut release = Release { pods, nodes: Vec::new(), security };
    for set in objects.iter().filter(|it| it["kind"] == "StatefulSet" && it["metadata"]["name"] != "jobs") {
        release.start_set(set)?;
    }
    for place in 0..release.nodes.len() {
        release.until_ready(place).await;
    }
    for _ in ["install", "upgrade"] {
        release.run_job(&named("shardwright-join")?["spec"]).await?;
    }
    release.exec("shardwright status --map kv --wait").await?;
    release.count_through_each_standalone_pod(0).await?;
    using_keys(release.redis()?, release.rolling_restart()).await?;
    release.count_through_each_standalone_pod(3).await?;
    release.exec("shardwright check").await?;

    let backups = release.pods.volume("shardwright-backup");
    fs::create_dir_all(&backups)?;
    let old = backups.join("shardwright-20000101T000000Z.backup");
    fs::write(&old, "")?;
    release.run_job(&named("shardwright-backup")?["spec"]["jobTemplate"]["spec"]).await?;
    ensure!(
        !old.exists() && fs::read_dir(&backups)?.count() == 2,
        "it should keep the new backup, and lost+found"
    );

    release.run_workers(named("jobs")?).await?;
    monitoring::check(&release.metrics().await?, directory)?;
    println!("chart: {} nodes formed, served and were restarted in turn", release.nodes.len());
    Ok(())
}

/// Lints the chart, and has the server accept it: with the defaults, with no store, with no controller, and as the release to be run.
fn install(api: &ApiServer, directory: &Path) -> Result<()> {
    let chart = source("packaging/helm/shardwright").display().to_string();
    let place = directory.display();
    let archive = format!("controller: {{ env: {{ SHARDWRIGHT_ARCHIVE: 'file://{place}/archive' }} }}");
    fs::write(directory.join("secure.yaml"), format!("{VALUES}{archive}"))?;
    fs::write(directory.join("plain.yaml"), "")?;
    fs::write(
        directory.join("bare.yaml"),
        "store: { groups: [] }\nauth: { existingSecret: mine }\nbackup: { existingClaim: mine }",
    )?;
    fs::write(
        directory.join("lone.yaml"),
        "controller: { enabled: false }\nstore: { groups: [], standalone: [{ name: jobs }] }",
    )?;
    for namespace in ["plain", "bare", "lone", NAMESPACE] {
        let values = format!("{chart} -n {namespace} --values {place}/{namespace}.yaml");
        api.run(&format!("helm lint --strict {values}"))?;
        api.run(&format!("kubectl create namespace {namespace}"))?;
        api.run(&format!("kubectl label namespace {namespace} pod-security.kubernetes.io/warn=restricted"))?;
        fs::write(directory.join("all.yaml"), api.run(&format!("helm template shardwright {values}"))?)?;
        for file in [directory.join("all.yaml"), source("packaging/helm/workers.yaml")] {
            api.run(&format!(
                "kubectl apply -n {namespace} --validate=strict --warnings-as-errors -f {}",
                file.display()
            ))?;
        }
    }
    let create = format!("kubectl create secret generic -n {NAMESPACE}");
    api.run(&format!("{create} jobs-token --from-literal token=jobs-secret"))?;
    api.run(&format!(
        "{create} tls --from-file ca.crt={place}/ca.pem --from-file tls.crt={place}/node.pem --from-file tls.key={place}/node.key"
    ))?;

    // The job would never end here, so these go without it.
    let secrets_after = |words: &str| {
        api.run(&format!("helm {words} kept {chart} --no-hooks"))?;
        api.run("kubectl get secret kept-auth -o jsonpath={.data}")
    };
    ensure!(secrets_after("install")? == secrets_after("upgrade")?, "an upgrade changed the secrets");
    Ok(())
}

impl Release {
    /// Each pod gets its name only after it has started, as in Kubernetes.
    fn start_set(&mut self, set: &Value) -> Result<()> {
        for ordinal in 0..set["spec"]["replicas"].as_u64().unwrap_or(0) {
            let name = format!("{}-{ordinal}", text(&set["metadata"]["name"]));
            let domain_name =
                format!("{name}.{}.{NAMESPACE}.svc.cluster.local", text(&set["spec"]["serviceName"]));
            let spec = set["spec"]["template"]["spec"].clone();
            let ip = self.pods.new_ip();
            let process = self.pods.start(&name, &ip, &spec)?;
            self.pods.add_name(&domain_name, &ip)?;
            self.nodes.push(Node { name, domain_name, spec, ip, process });
        }
        Ok(())
    }

    /// The body of a successful reply from a node's own port.
    async fn get(&self, node: &Node, path: &str) -> Result<String> {
        let port = &node.spec["containers"][0]["ports"][0]["containerPort"];
        let token = fs::read_to_string(self.pods.volume("shardwright-auth").join("token"))?;
        let mut stream = self.security.connect_as(&format!("{}:{port}", node.ip), &node.domain_name).await?;
        stream
            .write_all(format!("GET {path} HTTP/1.0\r\nauthorization: Bearer {token}\r\n\r\n").as_bytes())
            .await?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.ok();
        ensure!(reply.starts_with("HTTP/1.0 200"), "{reply}");
        Ok(reply)
    }

    async fn until_ready(&self, place: usize) {
        let node = &self.nodes[place];
        for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
            let path = text(&node.spec["containers"][0][probe]["httpGet"]["path"]);
            eventually(&format!("{} passes its {probe}", node.name), async || {
                self.get(node, path).await.ok()
            })
            .await;
        }
    }

    /// Replaces each pod with one at a new address, and waits for its probes before the next.
    async fn rolling_restart(&mut self) -> Result<()> {
        for place in (0..self.nodes.len()).rev() {
            let node = &mut self.nodes[place];
            ensure!(node.process.terminate().await.success(), "{}", node.process.log());
            node.ip = self.pods.new_ip();
            node.process = self.pods.start(&node.name, &node.ip, &node.spec)?;
            self.pods.add_name(&node.domain_name, &node.ip)?;
            self.until_ready(place).await;
        }
        Ok(())
    }

    async fn run_job(&mut self, job: &Value) -> Result<()> {
        let ip = self.pods.new_ip();
        let mut process = self.pods.start("job", &ip, &job["template"]["spec"])?;
        ensure!(process.exited().await.success(), "{}", process.log());
        Ok(())
    }

    /// Runs a command in the first controller pod.
    async fn exec(&self, words: &str) -> Result<String> {
        let Node { name, ip, spec, .. } = &self.nodes[0];
        let output =
            tokio::process::Command::from(self.pods.command(name, ip, spec, Some(words))?).output().await?;
        ensure!(output.status.success(), "`{words}` failed: {output:?}");
        Ok(String::from_utf8(output.stdout)?)
    }

    fn dial(&self) -> Result<Dial> {
        let password = fs::read_to_string(self.pods.volume("shardwright-auth").join("password"))?;
        let shared = Arc::new((self.pods.clone(), self.security.clone(), password));
        Ok(Arc::new(move |address| {
            let shared = shared.clone();
            Box::pin(async move {
                let (pods, security, password) = &*shared;
                let (name, port) = address.split_once(':').unwrap_or_default();
                let stream = security.connect_as(&format!("{}:{port}", pods.resolve(name)?), name).await?;
                let mut connection = Connection::new(stream);
                connection.call(&["AUTH", password]).await?;
                Ok(connection)
            })
        }))
    }

    fn redis_addresses(&self, component: &str) -> Vec<String> {
        let nodes = self.nodes.iter().filter(|node| node.name.contains(component));
        nodes.map(|node| format!("{}:6379", node.domain_name)).collect()
    }

    fn redis(&self) -> Result<ClusterClient> {
        Ok(ClusterClient::new(self.dial()?, self.redis_addresses("store")))
    }

    /// A Service may send a client to any pod.
    async fn count_through_each_standalone_pod(&self, start: i64) -> Result<()> {
        let mut counts = Vec::new();
        for address in self.redis_addresses("redis-queues") {
            counts.push(self.dial()?(address).await?.call(&["INCR", "n"]).await?.integer());
        }
        ensure!(counts == [1, 2, 3].map(|it| Some(start + it)), "the pods counted {counts:?}");
        Ok(())
    }

    /// The example is for a release with no TLS, so its pods get the authority here.
    async fn run_workers(&mut self, set: &Value) -> Result<()> {
        self.exec("shardwright map create jobs --shards 4 --mode leased").await?;
        self.pods.add_name("shardwright-controller", &self.nodes[0].ip)?;
        let mut spec = set["spec"]["template"]["spec"].clone();
        let ca = serde_json::json!({ "name": "SHARDWRIGHT_TLS_CA", "value": self.pods.volume("tls").join("ca.crt") });
        spec["containers"][0]["env"] =
            items(&spec["containers"][0]["env"]).iter().cloned().chain([ca]).collect();
        let mut workers = Vec::new();
        for name in ["jobs-0", "jobs-1"] {
            let ip = self.pods.new_ip();
            let worker = self.pods.start(name, &ip, &spec)?;
            eventually("a worker runs a shard", async || {
                worker.log().contains("running shard").then_some(())
            })
            .await;
            workers.push(worker);
        }
        for worker in &mut workers {
            ensure!(worker.terminate().await.success(), "{}", worker.log());
        }
        Ok(())
    }

    async fn metrics(&self) -> Result<String> {
        let mut all = String::new();
        for node in &self.nodes {
            all += &self.get(node, "/metrics").await?;
        }
        Ok(all)
    }
}
