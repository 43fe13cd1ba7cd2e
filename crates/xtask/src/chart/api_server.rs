//! A real kube-apiserver, with its etcd, on loopback. Nothing runs what it stores.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use shardwright_testkit::{Authority, Process, eventually, free_address};

pub struct ApiServer {
    config: PathBuf,
    _processes: [Process; 2],
}

impl ApiServer {
    pub async fn start(directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory)?;
        let [clients, peers, address] = [(); 3].map(|()| free_address());
        let (host, port) = address.split_once(':').expect("an address has a port");
        Authority::new().issue(directory, &[host], 2100);
        fs::write(directory.join("tokens.csv"), "secret,admin,admin,system:masters\n")?;
        let start = |program: &str, words: String| {
            let mut command = Command::new(program);
            command.args(words.split_whitespace()).current_dir(directory);
            Process::start(command, &directory.join(format!("{program}.log")))
        };
        let etcd = format!(
            "--data-dir etcd --listen-client-urls http://{clients} --advertise-client-urls http://{clients} \
             --listen-peer-urls http://{peers}"
        );
        let api_server = format!(
            "--etcd-servers http://{clients} --bind-address {host} --advertise-address {host} --secure-port {port} \
             --endpoint-reconciler-type none --tls-cert-file node.pem --tls-private-key-file node.key \
             --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.0.0.0/24 \
             --service-account-issuer https://{address} --service-account-key-file node.pem \
             --service-account-signing-key-file node.key"
        );
        let config = json!({
            "current-context": "test",
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "admin" } }],
            "clusters": [{ "name": "test", "cluster": { "server": format!("https://{address}"), "certificate-authority": "ca.pem" } }],
            "users": [{ "name": "admin", "user": { "token": "secret" } }],
        });
        let server = Self {
            config: directory.join("config"),
            _processes: [start("etcd", etcd), start("kube-apiserver", api_server)],
        };
        fs::write(&server.config, config.to_string())?;
        eventually("the API server is ready", async || server.run("kubectl get namespace default").ok())
            .await;
        Ok(server)
    }

    /// Runs `kubectl` or `helm` against this server, and gives its output.
    pub fn run(&self, words: &str) -> Result<String> {
        let (program, args) = words.split_once(' ').expect("a command has arguments");
        let output = Command::new(program)
            .args(args.split_whitespace())
            .env("KUBECONFIG", &self.config)
            .env("HOME", self.config.with_file_name("home"))
            .output()?;
        ensure!(output.status.success(), "`{words}` failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The objects of these kinds, as the server has stored them.
    pub fn objects(&self, namespace: &str, kinds: &str) -> Result<Vec<Value>> {
        let list: Value =
            serde_json::from_str(&self.run(&format!("kubectl get {kinds} -n {namespace} -o json"))?)?;
        Ok(list["items"].as_array().cloned().unwrap_or_default())
    }
}
