//! `plan` and `apply`: the batch that takes a map to the state in a TOML file.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context as _, Result, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use shardwright_client::{Batch, Config, Group, Name};
use shardwright_proto::model::RuleInput;

use super::{change::Intent, context::Context};
use crate::{
    args::ChangeFlags,
    render::{self, namer::Namer},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wanted {
    /// If absent, the map keeps the number that it has.
    standbys: Option<u32>,
    #[serde(default)]
    groups: BTreeMap<Name, WantedGroup>,
    #[serde(default)]
    rules: BTreeMap<Name, RuleInput>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WantedGroup {
    /// If absent, a group keeps the servers that it has or has registered.
    servers: Option<Vec<String>>,
    weight: Option<u32>,
    /// If absent, a group keeps the zone that it has. Empty is no zone.
    zone: Option<String>,
    /// If absent, a group keeps the labels that it has.
    labels: Option<BTreeMap<Name, Name>>,
    #[serde(default)]
    pins: Vec<Pin>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a pin must be a shard's number, or its name in quotes")]
enum Pin {
    Number(u32),
    Name(Name),
}

pub async fn apply(cx: &Context<'_>, file: &Path, prune: bool, mut flags: ChangeFlags) -> Result<()> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let wanted: Wanted = toml::from_str(&text).with_context(|| {
        format!(
            "{} must have a [groups.NAME] table for each group, with servers, weight, zone, labels and pins, and may have a [rules.NAME] table for each rule",
            file.display()
        )
    })?;
    ensure!(
        !wanted.groups.is_empty() || !wanted.rules.is_empty(),
        "{} has no [groups.NAME] or [rules.NAME] table",
        file.display()
    );
    let current = cx.map.query().await?;
    let other_rules: Vec<_> = current.rules.keys().filter(|name| !wanted.rules.contains_key(*name)).collect();
    // A leased map's groups are whoever is alive, so its file may be about rules alone.
    let has_groups = !wanted.groups.is_empty();
    let omitted: Vec<_> = current
        .groups
        .keys()
        .filter(|name| has_groups && !wanted.groups.contains_key(*name))
        .cloned()
        .collect();
    let (leaving, mut kept) = if prune { (omitted, Vec::new()) } else { (Vec::new(), omitted) };
    let drained =
        wanted.groups.iter().filter(|(_, group)| group.weight == Some(0)).map(|(name, _)| name.clone());
    let emptied: Vec<_> = drained.chain(leaving.iter().cloned()).collect();
    let batch = leaving.iter().fold(batch_to(wanted, &current)?, |batch, name| batch.leave(name.as_str()));

    let batch =
        other_rules.iter().filter(|_| prune).fold(batch, |batch, name| batch.remove_rule(name.as_str()));
    kept.extend(other_rules.into_iter().filter(|_| !prune).cloned());
    // The batch is right only for the config that it was worked out from.
    flags.if_version.get_or_insert(current.version);
    Intent::balancing(batch.if_generation(current.generation)).emptying(emptied).run(cx, flags).await?;
    if !kept.is_empty() && !cx.global.json {
        let names = kept.iter().join(", ");
        render::print(&format!("Not in the file, and kept: {names}. With --prune they leave."));
    }
    Ok(())
}

/// Changes to labels, as [`Batch::label`] takes them.
pub fn as_text(changes: BTreeMap<Name, Option<Name>>) -> impl Iterator<Item = (String, String)> {
    changes
        .into_iter()
        .map(|(label, value)| (label.to_string(), value.as_deref().unwrap_or_default().to_owned()))
}

fn batch_to(wanted: Wanted, current: &Config) -> Result<Batch> {
    let mut batch = wanted.standbys.into_iter().fold(Batch::new(), Batch::standbys);
    for (name, rule) in wanted.rules {
        batch = batch.add_rule(name.as_str(), &rule.into());
    }
    let numbers: BTreeMap<_, _> = current
        .names
        .iter()
        .flatten()
        .zip(0..)
        .filter_map(|(it, shard)| Some((it.as_ref()?, shard)))
        .collect();
    let mut pins = BTreeMap::new();
    for (name, group) in &wanted.groups {
        let weight = group.weight.unwrap_or(1);
        let servers = group
            .servers
            .as_ref()
            .map(|servers| servers.iter().map(|it| it.trim().to_owned()).collect::<Vec<_>>());
        let zone = group.zone.as_ref().map(|zone| zone.trim().to_owned());
        batch = if current.groups.contains_key(name) {
            let stale = current.groups[name]
                .labels
                .keys()
                .filter(|_| group.labels.is_some())
                .map(|it| (it.clone(), None));
            let set =
                group.labels.iter().flatten().map(|(label, value)| (label.clone(), Some(value.clone())));
            let batch = batch.label(name.as_str(), as_text(stale.chain(set).collect()));
            batch.update_with_zone(name.as_str(), servers, Some(weight), zone)
        } else {
            let labels = group.labels.clone().unwrap_or_default();
            let mut group = Group::new(servers.unwrap_or_default()).with_weight(weight);
            group.zone = zone.filter(|zone| !zone.is_empty()).map(|zone| Name::new(&zone)).transpose()?;
            group.labels = labels;
            batch.join(name.as_str(), group)
        };
        for pin in &group.pins {
            let shard = match pin {
                Pin::Number(shard) if current.names.is_none() => *shard,
                Pin::Number(shard) => {
                    bail!("the map's shards have names, so pin one by its name in quotes, not as {shard}")
                }
                Pin::Name(shard) => *numbers
                    .get(shard)
                    .with_context(|| format!("the map has no shard called {shard}, to pin to {name}"))?,
            };
            if let Some(other) = pins.insert(shard, name).filter(|&other| other != name) {
                let shard = Namer::listed(&current.names).one(shard);
                bail!("the file pins shard {shard} to both {other} and {name}; keep one of them");
            }
        }
    }
    let is_described =
        |shard: u32| current.shards[shard as usize].as_ref().is_some_and(|it| wanted.groups.contains_key(it));
    let stale =
        current.pins.iter().copied().filter(|&shard| is_described(shard) && !pins.contains_key(&shard));
    let batch = stale.fold(batch, Batch::unpin);
    Ok(pins.iter().fold(batch, |batch, (&shard, name)| batch.pin(shard, name.as_str())))
}
