//! `orders`, `ack`, `retry` and `abandon`: driving hand-offs by hand.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use shardwright_client::{Error, Name, Retried, Step};
use shardwright_proto::{
    model::{Abandoned, Acked, Order, Orders},
    v1,
};
use tokio::time::{Instant, sleep};

use super::{context::Context, shards::ShardId};
use crate::render::{namer::Namer, tables, text::count};

const POLL: Duration = Duration::from_millis(100);

fn text(group: Option<Name>) -> String {
    group.as_deref().unwrap_or_default().to_owned()
}

async fn pending(cx: &Context<'_>, group: &str) -> Result<Orders> {
    let request = v1::OrdersRequest { map: cx.map_name(), group: group.to_owned(), ..Default::default() };
    let mut all: Orders = cx.client.call(request.clone()).await?;
    let mut last_page = all.orders.len();
    while last_page == shardwright_proto::MAX_ORDERS {
        let more: Orders =
            cx.client.call(v1::OrdersRequest { cursor: all.cursor, ..request.clone() }).await?;
        all.cursor = more.cursor;
        last_page = more.orders.len();
        all.orders.extend(more.orders);
    }
    Ok(all)
}

pub async fn orders(cx: &Context<'_>, group: Option<Name>, wait: bool) -> Result<()> {
    let group = text(group);
    let started = Instant::now();
    loop {
        let is_transient = |error: &anyhow::Error| error.downcast_ref().is_some_and(Error::is_transient);
        match pending(cx, &group).await {
            Ok(all) if !wait || !all.orders.is_empty() => {
                cx.show(&all, |all| tables::orders(&all.orders));
                return Ok(());
            }
            Err(error) if !wait || !is_transient(&error) => return Err(error),
            _ => ensure!(
                cx.global.timeout.is_none_or(|limit| started.elapsed() < limit),
                "no order came in time"
            ),
        }
        sleep(POLL).await;
    }
}

pub async fn ack(
    cx: &Context<'_>,
    group: Option<Name>,
    shard: &Name,
    step: Step,
    epoch: u64,
    error: Option<String>,
) -> Result<()> {
    ensure!(step != Step::Follow, "only a standby's own worker can say that it follows; nothing was changed");
    let number = match ShardId::read(cx, shard).await? {
        ShardId::Number(number) => number,
        // A shard that was removed has its name only in its last orders.
        ShardId::Name(name) => {
            let is_it = |order: &&Order| order.name.as_ref() == Some(shard) && order.epoch == epoch;
            match pending(cx, "").await?.orders.iter().find(is_it) {
                Some(order) => order.shard,
                None => cx.map.locate(name).await?.shard,
            }
        }
    };
    let ack = v1::Ack { shard: number, epoch, step: step.into(), error, shards: None };
    let request =
        v1::AckRequest { map: cx.map_name(), group: text(group), acks: vec![ack], ..Default::default() };
    let acked: Acked = cx.client.call(request).await?;
    if acked.accepted == 0 {
        let mut orders = pending(cx, "").await?.orders;
        orders.retain(|order| order.shard == number);
        // The controller remembers past orders only in a durable map, but none can come after all those that are pending.
        let is_ahead = |order: &Order| order.step != Step::Drop && (order.epoch, order.step) < (epoch, step);
        if acked.never_ordered > 0 || orders.iter().any(is_ahead) {
            bail!(
                "shard {shard} was never given that order, to {step} at epoch {epoch}; nothing was changed\n{}",
                tables::orders(&orders)
            );
        }
    }
    cx.show(&acked, |acked| match acked.accepted {
        0 => format!("Nothing to do: shard {shard} has no such order pending at epoch {epoch}. See `shardwright orders`."),
        _ => format!("Recorded for shard {shard}."),
    });
    Ok(())
}

pub async fn retry(cx: &Context<'_>, shard: &Name) -> Result<()> {
    let (number, name) = ShardId::read(cx, shard).await?.into_fields();
    let request = v1::RetryRequest { map: cx.map_name(), request: None, shard: number.unwrap_or(0), name };
    cx.show(&cx.client.call::<_, Retried>(request).await?, |retried| match retried.was_parked {
        true => format!("Shard {shard} is no longer parked."),
        false => format!("Shard {shard} was not parked. Its past failures are forgotten."),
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
    let names = cx.map.query().await.ok().and_then(|config| config.names);
    cx.show(&abandoned, |abandoned| {
        let labels = Namer::listed(&names);
        let list = |shards: &[u32]| format!("{} {}", count(shards.len(), "shard"), labels.all(shards));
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
