//! A client of the store, of Valkey or of Kvrocks, with a connection to each primary.

use std::sync::Arc;

use anyhow::{Result, ensure};
use shardwright_client::shard_of_key;
use shardwright_testkit::{Connection, Value, dial_tcp};

use super::driver::{Driver, VALUE_BYTES, Work, key};

/// The primaries, and for each shard the place of its own among them.
#[derive(Clone)]
pub struct Primaries {
    pub addresses: Vec<String>,
    pub places: Arc<[usize]>,
    pub wait: Wait,
}

/// What makes a server's write as durable as the store's: synced there, and on one replica.
#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    Never,
    AppendOnlyFile,
    Replica,
}

pub struct RespDriver {
    primaries: Primaries,
    connections: Vec<Connection>,
    work: Work,
    /// How many commands it sends at a time.
    pub pipeline: u32,
}

impl Primaries {
    pub async fn connect(&self, work: Work) -> Result<RespDriver> {
        let mut connections = Vec::new();
        for address in &self.addresses {
            connections.push(dial_tcp()(address.clone()).await?);
        }
        Ok(RespDriver { primaries: self.clone(), connections, work, pipeline: 1 })
    }

    /// Writes the first `keys` keys.
    pub async fn fill(&self, keys: u32) -> Result<()> {
        // A pipeline needs a store of one group.
        let pipeline = if self.addresses.len() == 1 { 50 } else { 1 };
        let writer = async |client: u32| {
            let mut driver = RespDriver { pipeline, ..self.connect(Work::Write).await? };
            let mut value = [0; VALUE_BYTES];
            for last in (pipeline - 1..keys).step_by(pipeline as usize).skip(client as usize).step_by(64) {
                rand::fill(&mut value);
                driver.request(last, &value).await?;
            }
            anyhow::Ok(())
        };
        futures::future::try_join_all((0..64).map(writer)).await.map(drop)
    }
}

/// Sends a pipeline, and gives its replies. The command that waits follows it in the same write.
pub async fn durably<A: AsRef<[u8]>>(
    connection: &mut Connection,
    commands: &[impl AsRef<[A]>],
    wait: Wait,
) -> Result<Vec<Value>> {
    let waiting: Option<Vec<&[u8]>> = match wait {
        Wait::Never => None,
        Wait::AppendOnlyFile => Some(vec![b"WAITAOF", b"1", b"1", b"0"]),
        Wait::Replica => Some(vec![b"WAIT", b"1", b"0"]),
    };
    let commands =
        commands.iter().map(|args| args.as_ref().iter().map(AsRef::as_ref).collect()).chain(waiting);
    let commands: Vec<Vec<&[u8]>> = commands.collect();
    connection.send(&commands).await?;
    let mut replies = Vec::with_capacity(commands.len());
    for _ in &commands {
        replies.push(connection.receive().await?);
    }
    if let Some(synced) = replies.pop_if(|_| wait != Wait::Never) {
        let count = synced.integer().or_else(|| synced.items().iter().filter_map(Value::integer).min());
        ensure!(count >= Some(1), "waiting for a replica gave {synced:?}");
    }
    Ok(replies)
}

impl Driver for RespDriver {
    fn may_lack_last_reply(&self) -> bool {
        self.primaries.wait == Wait::Replica
    }

    /// A pipeline is about the keys from `number` down, so it needs a store of one group.
    async fn request(&mut self, number: u32, value: &[u8]) -> Result<()> {
        let keys: Vec<_> = (0..self.pipeline).map(|back| key(number.abs_diff(back))).collect();
        let Primaries { places, wait, .. } = &self.primaries;
        let connection =
            &mut self.connections[places[shard_of_key(keys[0].as_bytes(), places.len() as u32) as usize]];
        if self.work == Work::Read {
            let replies =
                durably(connection, &keys.iter().map(|key| ["GET", key]).collect::<Vec<_>>(), Wait::Never)
                    .await?;
            ensure!(
                replies.iter().all(|it| it.bytes().map(<[u8]>::len) == Some(VALUE_BYTES)),
                "GET gave {replies:?}"
            );
        } else {
            let replies = durably(
                connection,
                &keys.iter().map(|key| [b"SET", key.as_bytes(), value]).collect::<Vec<_>>(),
                *wait,
            )
            .await?;
            ensure!(replies.iter().all(Value::is_ok), "SET gave {replies:?}");
        }
        Ok(())
    }
}
