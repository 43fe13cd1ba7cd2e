//! A client of the store or of Valkey, with a connection to each primary.

use std::sync::Arc;

use anyhow::{Result, ensure};
use shardwright_client::shard_of_key;
use shardwright_testkit::{Connection, dial_tcp};

use super::driver::{Driver, VALUE_BYTES, Work, key};

/// The primaries, and for each shard the place of its own among them.
#[derive(Clone)]
pub struct Primaries {
    pub addresses: Vec<String>,
    pub places: Arc<[usize]>,
    /// Valkey acknowledges before a replica has synced, unless it is asked to wait.
    pub must_wait: bool,
}

pub struct RespDriver {
    primaries: Primaries,
    connections: Vec<Connection>,
    work: Work,
}

impl Primaries {
    pub async fn connect(&self, work: Work) -> Result<RespDriver> {
        let mut connections = Vec::new();
        for address in &self.addresses {
            connections.push(dial_tcp()(address.clone()).await?);
        }
        Ok(RespDriver { primaries: self.clone(), connections, work })
    }

    /// Writes the first `keys` keys.
    pub async fn fill(&self, keys: u32) -> Result<()> {
        let writer = async |first: u32| {
            let mut driver = self.connect(Work::Write).await?;
            let mut value = [0; VALUE_BYTES];
            for number in (first..keys).step_by(256) {
                rand::fill(&mut value);
                driver.request(number, &value).await?;
            }
            anyhow::Ok(())
        };
        futures::future::try_join_all((0..256).map(writer)).await.map(drop)
    }
}

impl Driver for RespDriver {
    async fn request(&mut self, number: u32, value: &[u8]) -> Result<()> {
        let key = key(number);
        let Primaries { places, must_wait, .. } = &self.primaries;
        let connection =
            &mut self.connections[places[shard_of_key(key.as_bytes(), places.len() as u32) as usize]];
        if self.work == Work::Read {
            let reply = connection.call(&["GET", &key]).await?;
            ensure!(reply.bytes().map(<[u8]>::len) == Some(VALUE_BYTES), "GET gave {reply:?}");
            return Ok(());
        }
        let commands: [&[&[u8]]; 2] = [&[b"SET", key.as_bytes(), value], &[b"WAITAOF", b"1", b"1", b"0"]];
        connection.send(&commands[..1 + usize::from(*must_wait)]).await?;
        let reply = connection.receive().await?;
        ensure!(reply.is_ok(), "SET gave {reply:?}");
        if *must_wait {
            let synced = connection.receive().await?;
            ensure!(
                synced.items().iter().filter(|it| it.integer() >= Some(1)).count() == 2,
                "WAITAOF gave {synced:?}"
            );
        }
        Ok(())
    }
}
