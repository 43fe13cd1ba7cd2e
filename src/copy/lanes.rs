//! A connection to each of one end's primaries, for sending many commands at once.

use anyhow::{Context, Result};
use futures::future::try_join_all;
use redis::{Cmd, RedisResult, Value, aio::MultiplexedConnection, pipe};
use shardwright_placement::keys::{SLOTS, slot_of_key};

use super::{primaries::Primaries, server::Server};

/// They are not opened again if they break, and follow no redirect.
pub struct Lanes {
    pub connections: Vec<MultiplexedConnection>,
    /// For each slot, its connection's place.
    places: Vec<usize>,
}

impl Lanes {
    pub async fn open(server: &Server) -> Result<Self> {
        let mut lanes = Self { connections: Vec::new(), places: vec![0; SLOTS as usize] };
        for (place, primary) in Primaries::find(server).await?.nodes.iter().enumerate() {
            lanes.connections.push(server.open_node(&primary.address).await?);
            primary.slots.iter().cloned().flatten().for_each(|slot| lanes.places[usize::from(slot)] = place);
        }
        Ok(lanes)
    }

    /// Sends each run of commands to the primary of its key. Gives each run's replies, with errors among them.
    pub async fn ask<'a>(
        &self,
        runs: impl IntoIterator<Item = (&'a [u8], Vec<Cmd>)>,
    ) -> RedisResult<Vec<Vec<Value>>> {
        let (mut pipelines, mut order) = (vec![pipe(); self.connections.len()], Vec::new());
        for (key, commands) in runs {
            let place = self.places[usize::from(slot_of_key(key))];
            order.push((place, commands.len()));
            commands.into_iter().for_each(|command| _ = pipelines[place].add_command(command));
        }
        let sending =
            pipelines.iter_mut().zip(self.connections.clone()).map(async |(pipeline, mut connection)| {
                let replies: Vec<Value> = if pipeline.is_empty() {
                    Vec::new()
                } else {
                    pipeline.ignore_errors().query_async(&mut connection).await?
                };
                RedisResult::Ok(replies.into_iter())
            });
        let mut replies = try_join_all(sending).await?;
        Ok(order.into_iter().map(|(place, count)| replies[place].by_ref().take(count).collect()).collect())
    }

    pub async fn tell_all(&self, command: &Cmd) -> Result<()> {
        for mut connection in self.connections.clone() {
            let name = command.args_iter().next().and_then(|name| match name {
                redis::Arg::Simple(name) => Some(name.escape_ascii().to_string()),
                _ => None,
            });
            match command.exec_async(&mut connection).await {
                // It has been deleted here already.
                Err(error) if error.detail() == Some("Library not found") => {}
                done => done.with_context(|| format!("{} failed", name.unwrap_or_default()))?,
            }
        }
        Ok(())
    }
}
