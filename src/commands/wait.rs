//! `--wait`. The controller runs the hand-offs, so interrupting this only stops watching.

use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use shardwright_client::{Name, Status};
use tokio::time::{Instant, sleep};

use super::context::Context;
use crate::render::{
    self,
    text::{count, plain},
};

const POLL: Duration = Duration::from_millis(50);
/// With no progress bar, the first note on what the wait is for comes after this long. The time doubles for each note.
const FIRST_NOTE: Duration = Duration::from_secs(5);

/// Waits until `shards` (or else all shards) are settled, and nothing is held by or coming from `emptied`.
pub async fn until_settled(cx: &Context<'_>, shards: Option<&Vec<u32>>, emptied: &[Name]) -> Result<Status> {
    let bar = ProgressBar::new(0)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}")?);
    let started = Instant::now();
    let mut next_note = FIRST_NOTE;
    loop {
        let asked = Instant::now();
        let waiting_for = match cx.map.status().await {
            Ok(status) => {
                let left = remaining(&status, shards, emptied);
                if left == 0 {
                    bar.finish_and_clear();
                    return Ok(status);
                }
                let total = bar.length().unwrap_or(0).max(left.max(shards.map_or(0, Vec::len)) as u64);
                bar.set_length(total);
                bar.set_position(total - left as u64);
                let cause = status.handoffs.first().map(|first| format!(", waiting for {}", first.waits_for));
                format!("{} to go{}", count(left, "shard"), cause.unwrap_or_default())
            }
            Err(error) if error.is_transient() => error.message,
            Err(error) => return Err(error.into()),
        };
        if cx.global.timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
            bar.finish_and_clear();
            bail!(
                "not settled in time ({waiting_for}). The hand-offs go on: follow them with `shardwright status`"
            );
        }
        bar.set_message(plain(&waiting_for));
        if bar.is_hidden() && started.elapsed() >= next_note {
            render::warn(&waiting_for);
            next_note *= 2;
        }
        // A large map's status is slow to make, and is asked for less often.
        sleep(POLL.max(asked.elapsed().min(POLL * 10) * 4)).await;
    }
}

fn remaining(status: &Status, shards: Option<&Vec<u32>>, emptied: &[Name]) -> usize {
    let ours = status
        .unsettled
        .iter()
        .filter(|shard| shards.is_none_or(|shards| shards.binary_search(shard).is_ok()));
    let groups = status.groups.iter().filter(|group| emptied.contains(&group.name));
    let awaited =
        status.handoffs.iter().filter(|it| it.waits_on.as_ref().is_some_and(|group| emptied.contains(group)));
    ours.count().max(awaited.count()).max(groups.map(|group| group.unfinished as usize).sum())
}
