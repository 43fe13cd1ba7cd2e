//! `orders`, `ack` and `abandon`: driving a durable map by hand.

use anyhow::{Result, bail};
use shardwright_client::Name;
use shardwright_proto::{
    model::{Abandoned, Acked, Orders},
    v1,
};

use super::context::Context;
use crate::render::{
    tables,
    text::{all_ranges, count},
};

fn text(group: Option<Name>) -> String {
    group.as_deref().unwrap_or_default().to_owned()
}

pub async fn orders(cx: &Context<'_>, group: Option<Name>) -> Result<()> {
    let request = v1::OrdersRequest { map: cx.map_name(), group: text(group), ..Default::default() };
    let mut all: Orders = cx.client.call(request.clone()).await?;
    let mut last_page = all.orders.len();
    while last_page == shardwright_proto::MAX_ORDERS {
        let more: Orders =
            cx.client.call(v1::OrdersRequest { cursor: all.cursor, ..request.clone() }).await?;
        all.cursor = more.cursor;
        last_page = more.orders.len();
        all.orders.extend(more.orders);
    }
    cx.show(&all, |all| tables::orders(&all.orders));
    Ok(())
}

pub async fn ack(cx: &Context<'_>, group: Option<Name>, ack: v1::Ack) -> Result<()> {
    let shard = ack.shard;
    let epoch = ack.epoch;
    let request =
        v1::AckRequest { map: cx.map_name(), group: text(group), acks: vec![ack], ..Default::default() };
    cx.show(&cx.client.call::<_, Acked>(request).await?, |acked| match acked.accepted {
        0 => format!("Nothing to do: shard {shard} has no such order pending at epoch {epoch}. See `shardwright orders`."),
        _ => format!("Recorded for shard {shard}."),
    });
    Ok(())
}

pub async fn abandon(cx: &Context<'_>, group: &Name, accept_data_loss: bool, reason: String) -> Result<()> {
    let request = v1::AbandonRequest {
        map: cx.map_name(),
        group: group.to_string(),
        request: None,
        accept_data_loss,
        reason,
    };
    let abandoned: Abandoned = cx.client.call(request).await?;
    cx.show(&abandoned, |abandoned| {
        let list =
            |shards: &[u32]| format!("{} {}", count(shards.len(), "shard"), all_ranges(shards).join(", "));
        format!(
            "{} group {group}.\nBack to a group with a frozen copy: {}\nLost, and starting again empty: {}",
            if abandoned.done { "Abandoned" } else { "Plan to abandon" },
            list(&abandoned.recovered).trim_end(),
            list(&abandoned.lost).trim_end(),
        )
    });
    if !abandoned.done {
        bail!(
            "nothing was changed. Make sure that the group is stopped for good, then add --accept-data-loss"
        );
    }
    Ok(())
}
