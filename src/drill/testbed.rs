//! The private controller and the three copies.

use std::{convert::Infallible, env, ffi::OsString, path::Path, time::Duration};

use anyhow::{Context, Result};
use shardwright_client::{Client, Map, MapSettings, Mode, NewMap};
use shardwright_proto::{model::Routes, v1};
use tokio::time::sleep;

use super::{
    judge::{COPIES, SHARDS, copy_name},
    probe::Prober,
    program::{Port, Program},
    relay::Relay,
};
use crate::args::DrillArgs;

const MAP: &str = "drill";
const READING_PAUSE: Duration = Duration::from_millis(15);
const UNPARKING_PAUSE: Duration = Duration::from_millis(200);
const CONTROLLER_PATIENCE: Duration = Duration::from_secs(60);

pub struct Copy {
    pub program: Program,
    pub relay: Relay,
    pub port: Port,
    _spare_port: Port,
}

pub struct Testbed {
    pub controller: Program,
    pub copies: Vec<Copy>,
    pub client: Client,
    pub map: Map,
    _port: Port,
}

impl Testbed {
    /// Starts no program yet. Their files go in `directory`.
    pub async fn new(args: &DrillArgs, directory: &Path) -> Result<Self> {
        let port = Port::find()?;
        let mut copies = Vec::new();
        for name in (0..COPIES).map(copy_name) {
            let (relay, port, spare) = (Relay::start(port.address()).await?, Port::find()?, Port::find()?);
            let variables = vec![
                ("SHARDWRIGHT_ENDPOINTS", relay.address.clone()),
                ("SHARDWRIGHT_MAP", MAP.to_owned()),
                ("SHARDWRIGHT_GROUP", name.clone()),
                ("SHARDWRIGHT_SERVER", port.address()),
                ("SHARDWRIGHT_SPARE_PORT", spare.number.to_string()),
                // A copy that is killed cannot remove its own files.
                ("TMPDIR", directory.display().to_string()),
            ];
            let program = Program::new(args.command.clone(), variables, directory.join(name));
            copies.push(Copy { program, relay, port, _spare_port: spare });
        }
        let words = ["controller", "--listen", &port.address(), "--disk-reserve", "0", "--data-dir"]
            .map(OsString::from);
        let command =
            [env::current_exe()?.into()].into_iter().chain(words).chain([directory.join("data").into()]);
        let controller = Program::new(command.collect(), Vec::new(), directory.join("controller"));
        let client = Client::builder([port.address()]).timeout(CONTROLLER_PATIENCE).build()?;
        Ok(Self { controller, copies, map: client.map(MAP), client, _port: port })
    }

    pub async fn start(&mut self, lease: Duration) -> Result<()> {
        self.controller.start().await?;
        let map = NewMap::new(MAP, SHARDS as u32, Mode::Leased)
            .settings(MapSettings::new().lease(lease).grace(lease / 2));
        let created = self.client.create_map(map).await;
        created.with_context(|| {
            format!("the drill's controller did not start: {}", self.controller.last_lines().join("; "))
        })?;
        for copy in &mut self.copies {
            copy.program.start().await?;
        }
        Ok(())
    }

    pub async fn stop(&mut self) {
        for copy in &mut self.copies {
            copy.program.kill().await;
        }
        self.controller.kill().await;
    }
}

/// Tells the judge who holds each shard, over and over.
pub async fn keep_reading_routes(client: &Client, prober: &Prober<'_>) -> Infallible {
    loop {
        let sent = prober.now();
        if let Ok(Routes { holders, epochs, .. }) =
            client.call(v1::RoutesRequest { map: MAP.to_owned() }).await
        {
            let copies = holders
                .iter()
                .map(|holder| (0..COPIES).find(|&copy| holder.as_deref() == Some(&copy_name(copy))));
            let routes = copies.zip(epochs).map(|(copy, epoch)| Some((copy?, epoch)));
            prober.judge.borrow_mut().observe(sent, prober.now(), routes);
        }
        sleep(READING_PAUSE).await;
    }
}

/// When the drill stops three of a shard's holders just after they got it, the controller blames the shard and parks it.
/// No other copy could then take it, so the third fault would test nothing.
pub async fn keep_unparking(map: Map) -> Infallible {
    loop {
        let failing = map.status().await.map(|it| it.failing).unwrap_or_default();
        for parked in failing.iter().filter(|it| it.parked) {
            map.retry(parked.shard).await.ok();
        }
        sleep(UNPARKING_PAUSE).await;
    }
}
