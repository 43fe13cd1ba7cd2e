//! Runs a pod's container as a local process, with the command, environment, volumes and names that Kubernetes would give
//! it.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;
use shardwright_testkit::{Process, free_address};

use crate::source;

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[derive(Clone)]
pub struct Pods {
    directory: PathBuf,
    built: PathBuf,
    started: u8,
}

impl Pods {
    pub fn new(directory: PathBuf, built: &Path, secrets: &[Value]) -> Result<Self> {
        fs::create_dir_all(directory.join("names"))?;
        let flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"];
        let mut compiler = Command::new("cc");
        compiler
            .args(flags)
            .arg(directory.join("network.so"))
            .arg(source("crates/xtask/scripts/pod_network.c"));
        ensure!(compiler.status()?.success());
        let pods = Self { directory, built: built.to_owned(), started: 0 };
        for secret in secrets {
            let volume = pods.volume(text(&secret["metadata"]["name"]));
            fs::create_dir_all(&volume)?;
            for (key, value) in secret["data"].as_object().into_iter().flatten() {
                fs::write(volume.join(key), STANDARD.decode(text(value))?)?;
            }
        }
        Ok(pods)
    }

    /// Where a Secret or a claim of this name is kept.
    pub fn volume(&self, name: &str) -> PathBuf {
        self.directory.join("volumes").join(name)
    }

    /// A loopback address that no pod has had.
    pub fn new_ip(&mut self) -> String {
        self.started += 1;
        let own = free_address();
        let process_part = own.split([':', '.']).skip(2).take(2).collect::<Vec<_>>().join(".");
        format!("127.{}.{process_part}", 100 + self.started)
    }

    pub fn add_name(&self, name: &str, ip: &str) -> Result<()> {
        Ok(fs::write(self.directory.join("names").join(name), ip)?)
    }

    pub fn resolve(&self, name: &str) -> std::io::Result<String> {
        fs::read_to_string(self.directory.join("names").join(name))
    }

    pub fn start(&self, name: &str, ip: &str, pod: &Value) -> Result<Process> {
        let command = self.command(name, ip, pod, None)?;
        Ok(Process::start(command, &self.directory.join(format!("{name}.log"))))
    }

    /// The pod's own command, or else `exec`, as `kubectl exec` would run it.
    pub fn command(&self, name: &str, ip: &str, pod: &Value, exec: Option<&str>) -> Result<Command> {
        let container = &pod["containers"][0];
        let mut mounts = Vec::new();
        for mount in items(&container["volumeMounts"]) {
            let volume =
                items(&pod["volumes"]).iter().find(|it| it["name"] == mount["name"]).unwrap_or(&Value::Null);
            let place = match volume["secret"]["secretName"].as_str() {
                Some(secret) => self.volume(secret),
                None => {
                    let own_claim = format!("{}-{name}", text(&mount["name"]));
                    let claim = self
                        .volume(volume["persistentVolumeClaim"]["claimName"].as_str().unwrap_or(&own_claim));
                    fs::create_dir_all(claim.join("lost+found"))?;
                    claim
                }
            };
            ensure!(place.exists(), "pod {name} mounts {volume}, which does not exist");
            mounts.push((text(&mount["mountPath"]), place.display().to_string()));
        }
        let localize =
            |text: &str| mounts.iter().fold(text.to_owned(), |text, (path, place)| text.replace(path, place));

        let own = items(&container["command"]).iter().chain(items(&container["args"])).map(text);
        let words: Vec<_> = exec.map_or_else(|| own.collect(), |words| words.split(' ').collect());
        let (program, args) = words.split_first().context("a container has no command")?;
        let mut command = Command::new(program);
        command.args(args.iter().map(|arg| localize(arg))).env_clear().current_dir(&self.directory);
        command.env("PATH", format!("{}:{}", self.built.display(), env::var("PATH")?));
        command.env("LD_PRELOAD", self.directory.join("network.so"));
        command.env("POD_NAMES", self.directory.join("names")).env("POD_IP", ip);
        for variable in items(&container["env"]) {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                Some("metadata.name") => name.to_owned(),
                _ => localize(
                    variable["value"].as_str().with_context(|| format!("cannot fill in {variable}"))?,
                ),
            };
            command.env(text(&variable["name"]), value);
        }
        Ok(command)
    }
}
