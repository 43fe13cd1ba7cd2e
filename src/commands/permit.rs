//! `permit`: whether a group may restart now.

use std::time::Duration;

use anyhow::{Result, bail};
use shardwright_client::Name;
use tokio::time::{Instant, sleep};

use super::context::Context;
use crate::render::{self, text::plain};

const POLL: Duration = Duration::from_millis(200);

pub async fn ask(cx: &Context<'_>, group: &Name, duration: Duration, wait: bool) -> Result<()> {
    let started = Instant::now();
    let mut last_note = String::new();
    loop {
        let is_last = !wait || cx.global.timeout.is_some_and(|limit| started.elapsed() >= limit);
        let note = match cx.map.permit(group.as_str(), duration).await {
            Ok(permit) if permit.granted => {
                cx.show(&permit, |permit| plain(&permit.verdict));
                return Ok(());
            }
            Ok(permit) if wait && cx.map.info().await.is_ok_and(|info| info.standbys == 0) => bail!(
                "{} Waiting cannot change that. Give it some with `shardwright map update {} --standbys 1`, or drain {group}",
                permit.verdict,
                cx.map.name()
            ),
            Ok(permit) if is_last => {
                if cx.global.json {
                    cx.show(&permit, |_| String::new());
                }
                bail!("{}{}", permit.verdict, if wait { "" } else { " With --wait, this asks until it may" });
            }
            Ok(permit) => permit.verdict,
            Err(error) if error.is_transient() && !is_last => error.message,
            Err(error) => return Err(error.into()),
        };
        if note != last_note {
            render::warn(&note);
            last_note = note;
        }
        sleep(POLL).await;
    }
}
