//! Checks the alert rules and the Grafana dashboard against the metrics that nodes really export.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::pods::{items, text};
use crate::source;

pub fn check(exported: &str, scratch: &Path) -> Result<()> {
    let dashboard = fs::read_to_string(source("packaging/grafana.json"))?;
    let alerts = fs::read_to_string(source("packaging/alerts.yml"))?;
    let words =
        [&dashboard, &alerts].into_iter().flat_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_'));
    for metric in words.filter(|word| word.starts_with("shardwright_")) {
        let is_exported = |line: &str| line.split([' ', '{']).next() == Some(metric);
        ensure!(exported.lines().any(is_exported), "no node exports {metric}");
    }

    // promtool parses queries only as rules.
    let dashboard: Value = serde_json::from_str(&dashboard)?;
    let queries = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    let rule = |query: &Value| json!({ "record": "query", "expr": text(&query["expr"]).replace("$__rate_interval", "1m") });
    let rules: Vec<_> = queries.map(rule).collect();
    ensure!(rules.len() > 20, "the dashboard's queries were not found");
    let file = scratch.join("queries.yml");
    fs::write(&file, json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string())?;
    let output = Command::new("promtool").args(["check", "rules", "--lint=none"]).arg(file).output()?;
    ensure!(output.status.success(), "{output:?}");
    Ok(())
}
