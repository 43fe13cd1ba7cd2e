//! `history`, `diff` and `watch`.

use anyhow::Result;
use shardwright_client::{HistoryPage, HolderChange, Name};
use shardwright_proto::v1;

use super::{context::Context, shards::ShardId};
use crate::render::{
    changes::{self, event_row},
    text::{or_dash, plain, table, time},
};

pub async fn list(cx: &Context<'_>, shard: Option<Name>, before: Option<u64>, limit: u32) -> Result<()> {
    let (shard, name) = match shard {
        Some(typed) => ShardId::read(cx, &typed).await?.into_fields(),
        None => Default::default(),
    };
    let request =
        |before, limit| v1::HistoryRequest { map: cx.map_name(), before, limit, shard, name: name.clone() };
    let mut page: HistoryPage = cx.client.call(request(before, limit)).await?;
    while page.next.is_some() && page.events.len() < limit as usize {
        let more: HistoryPage = cx.client.call(request(page.next, limit - page.events.len() as u32)).await?;
        page.events.extend(more.events);
        page.next = more.next;
    }
    cx.show(&page, |page| match (&page.events[..], page.next) {
        ([], _) => format!("Map {} has no such changes.", cx.map.name()),
        (events, next) => {
            let more = next.map(|next| format!("\nFor older ones, add --before {next}.")).unwrap_or_default();
            table(["VERSION", "WHEN", "WHO", "CHANGE", "REASON"], events.iter().map(event_row))
                + &more
                + &holders(&page.holders)
        }
    });
    Ok(())
}

fn holders(changes: &[HolderChange]) -> String {
    let row = |it: &HolderChange| {
        let epoch = if it.epoch > 0 { it.epoch.to_string() } else { String::new() };
        [time(it.unix_millis), or_dash(it.group.as_ref()), epoch, it.cause.clone()]
    };
    if changes.is_empty() {
        String::new()
    } else {
        format!("\n\n{}", table(["SINCE", "HOLDER", "EPOCH", "CAUSE"], changes.iter().map(row)))
    }
}

pub async fn diff(cx: &Context<'_>, from: u64, to: u64) -> Result<()> {
    let difference = cx.map.diff(from, to).await?;
    let before = cx.map.query_version(from).await?;
    cx.show(&difference, |difference| {
        let map = cx.map.name();
        let delta = &difference.delta;
        if delta.is_empty() {
            return format!("Versions {from} and {to} of map {map} are the same.");
        }
        let groups = changes::groups(&before, delta);
        let totals = changes::totals(&before, delta, false);
        format!("Map {map}, version {from} -> {to}\n{}\n{totals}", groups.join("\n"))
    });
    Ok(())
}

pub async fn watch(cx: &Context<'_>, after: Option<u64>) -> Result<()> {
    let mut watch = cx.map.watch(after).await?;
    loop {
        cx.show(&watch.next().await?, |event| plain(event_row(event).join("  ").trim_end()));
    }
}
