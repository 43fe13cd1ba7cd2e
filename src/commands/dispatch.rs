//! Runs each client command, here or by calling the module that implements it.

use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};
use shardwright_client::{Batch, Config, Group, MapSettings};
use shardwright_proto::v1;

use super::{
    backup,
    change::Intent,
    check,
    context::Context,
    handoffs, history, lone_store, maps, members, permit, rules,
    shards::{self, ShardId},
    upgrade, wait, wanted,
};
use crate::{
    args::{ChangeFlags, ClientCommand as Command, Global, label_changes, labels},
    render::{overview, status, tables},
};

pub async fn run(global: &Global, command: Command) -> Result<()> {
    let cx = &Context::new(global)?;
    let check = if let Command::Status { check, wait, .. } = command { Some(check || wait) } else { None };
    match (dispatch(cx, command).await, check) {
        (Err(error), Some(check)) => lone_store::status(cx, error, check).await,
        (done, _) => done,
    }
}

async fn dispatch(cx: &Context<'_>, command: Command) -> Result<()> {
    let map = &cx.map;
    let batch = Batch::new();
    match command {
        Command::Join { groups, weight, zone, label, flags } => {
            let labels = labels(&label)?;
            let describe = |servers| {
                let mut group = Group::new(servers).with_weight(weight);
                (group.zone, group.labels) = (zone.clone(), labels.clone());
                group
            };
            let joins = groups.into_iter().map(|group| (group.name.to_string(), describe(group.servers)));
            Intent::balancing(joins.fold(batch, |batch, (name, group)| batch.join(name, group)))
                .run(cx, flags)
                .await?;
        }
        Command::Leave { groups, flags } => {
            let groups: Vec<_> = groups.into_iter().flat_map(|list| list.0).collect();
            let batch = groups.iter().fold(batch, |batch, group| batch.leave(group.as_str()));
            Intent::balancing(batch).emptying(groups).run(cx, flags).await?;
        }
        Command::Move { shard, group, pin, flags } => {
            let batch = match ShardId::read(cx, &shard).await? {
                ShardId::Name(name) => batch.move_named(name, group.as_str(), pin),
                ShardId::Number(shard) if pin => batch.pin(shard, group.as_str()),
                ShardId::Number(shard) => batch.move_shard(shard, group.as_str()),
            };
            Intent::exact(batch).run(cx, flags).await?;
        }
        Command::Unpin { shard, flags } => {
            let batch = match ShardId::read(cx, &shard).await? {
                ShardId::Name(name) => batch.unpin_named(name),
                ShardId::Number(shard) => batch.unpin(shard),
            };
            Intent::exact(batch).run(cx, flags).await?;
        }
        Command::Update { group, servers, weight, zone, label, flags } => {
            let zone = zone.map(|zone| zone.trim().to_owned());
            let batch = batch.update_with_zone(group.as_str(), servers.map(|list| list.0), weight, zone);
            let batch = batch.label(group.as_str(), wanted::as_text(label_changes(&label)?));
            Intent::balancing(batch).emptying((weight == Some(0)).then_some(group)).run(cx, flags).await?;
        }
        Command::Drain { group, flags } => {
            Intent::balancing(batch.update(group.as_str(), None, Some(0)))
                .emptying([group])
                .run(cx, flags)
                .await?;
        }
        Command::Rebalance { flags } => Intent::balancing(batch.rebalance()).run(cx, flags).await?,
        Command::Revert { version, flags } => Intent::exact(batch.revert(version)).run(cx, flags).await?,
        Command::Plan { file, prune } => {
            wanted::apply(cx, &file, prune, ChangeFlags { dry_run: true, ..Default::default() }).await?;
        }
        Command::Apply { file, prune, flags } => wanted::apply(cx, &file, prune, flags).await?,
        Command::Query { version } => {
            let config: Config = cx.client.call(v1::QueryRequest { map: cx.map_name(), version }).await?;
            cx.show(&config, |config| tables::config(map.name(), config));
        }
        Command::Watch { after } => history::watch(cx, after).await?,
        Command::History { shard, before, limit } => history::list(cx, shard, before, limit).await?,
        Command::Diff { from, to } => history::diff(cx, from, to).await?,
        Command::Compact { before } => cx.show(&map.compact(before).await?, |info| {
            format!("Map {} keeps versions {} to {}.", info.name, info.oldest_version, info.version)
        }),
        Command::Locate { key } => cx.show(&map.locate(key.as_bytes()).await?, tables::location),
        Command::Status { all: true, check, .. } => {
            let now = cx.client.overview().await?;
            cx.show(&now, overview::overview);
            ensure!(now.healthy || !check, "not everything is healthy");
        }
        Command::Status { wait, check, .. } => {
            let now = if wait { wait::until_settled(cx, None, &[]).await? } else { map.status().await? };
            cx.show(&now, status::status);
            ensure!(now.healthy || !check, "map {} is not healthy", map.name());
        }
        Command::Retry { shard } => handoffs::retry(cx, &shard).await?,
        Command::Permit { group, cancel: true, .. } => {
            cx.show(&map.cancel_permit(group.as_str()).await?, |permit| permit.verdict.clone());
        }
        Command::Permit { group, wait, duration, .. } => permit::ask(cx, &group, duration, wait).await?,
        Command::Shard(command) => shards::run(cx, command).await?,
        Command::Rule(command) => rules::run(cx, command).await?,
        Command::Pause => cx.show(&map.configure(MapSettings::new().paused(true)).await?, |info| {
            format!(
                "Map {} starts no new hand-offs. Those in flight finish, and failover goes on.",
                info.name
            )
        }),
        Command::Resume => cx.show(&map.configure(MapSettings::new().paused(false)).await?, |info| {
            format!("Map {} starts hand-offs again.", info.name)
        }),
        Command::Map(command) => maps::run(cx, command).await?,
        Command::Orders { group, wait } => handoffs::orders(cx, group, wait).await?,
        Command::Ack { shard, step, epoch, group, failed } => {
            handoffs::ack(cx, group, &shard, step, epoch, failed).await?;
        }
        Command::Abandon { group, accept_data_loss, reason } => {
            handoffs::abandon(cx, &group, accept_data_loss, reason).await?
        }
        Command::Member { command, group } => members::run(cx, command, group).await?,
        Command::ResetClock { group } => members::reset_clock(cx, group).await?,
        Command::Backup { file, store, controller_only, keep } => {
            let stores = (controller_only || !store.is_empty())
                .then(|| store.into_iter().flat_map(|maps| maps.0).collect());
            backup::run(cx, &file, stores, keep).await?
        }
        Command::Upgrade(command) => upgrade::run(cx, command).await?,
        Command::Check => check::run(cx).await?,
    }
    Ok(())
}
