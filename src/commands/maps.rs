//! `map create`, `list`, `update`, `grow` and `delete`.

use std::{fs, path::Path};

use anyhow::{Context as _, Result};
use shardwright_client::{Batch, Config, MapSettings, Name, NewMap};
use shardwright_proto::{
    model::{ConfigInput, MapList},
    v1,
};

use super::{change::Intent, context::Context};
use crate::{
    args::{MapCommand, MapFlags},
    render::{tables, text::count},
};

pub async fn run(cx: &Context<'_>, command: MapCommand) -> Result<()> {
    // `update`, `grow` and `delete` do not fall back to the default map, because running them on the wrong one does harm.
    let chosen = |name: Option<Name>| {
        let name = name.or(cx.global.map.clone()).context("name the map, as an argument or with --map")?;
        anyhow::Ok(cx.client.map(name.as_str()))
    };
    match command {
        MapCommand::Create { name, shards, named, mode, from, settings } => {
            let adopted = from.as_deref().map(read_config).transpose()?;
            let shards = shards.or(adopted.as_ref().map(|config| config.shards.len() as u32)).unwrap_or(0);
            let map = if named {
                NewMap::named(name.as_str(), mode)
            } else {
                NewMap::new(name.as_str(), shards, mode)
            };
            let map = adopted.iter().fold(map, NewMap::adopt);
            cx.show(&cx.client.create_map(map.settings(settings.into())).await?, |info| {
                let adopted =
                    if adopted.is_some() { ", and adopted the assignment with no move" } else { "" };
                format!(
                    "Created map {name} with {} in {mode} mode{adopted}.",
                    count(info.shards as usize, if info.named { "named shard" } else { "shard" })
                )
            });
        }
        MapCommand::List => {
            cx.show(&cx.client.call::<_, MapList>(v1::ListMapsRequest {}).await?, |list| {
                tables::maps(&list.maps)
            });
        }
        MapCommand::Update { name, settings } => {
            cx.show(&chosen(name)?.configure(settings.into()).await?, |info| {
                tables::maps(std::slice::from_ref(info))
            });
        }
        MapCommand::Grow { name, shards, flags } => {
            let cx = Context { map: chosen(name)?, client: cx.client.clone(), ..*cx };
            Intent::exact(Batch::new().grow(shards)).run(&cx, flags).await?;
        }
        MapCommand::Delete { name } => {
            cx.show(&chosen(name)?.delete().await?, |info| {
                format!("Deleted map {} and its history.", info.name)
            });
        }
    }
    Ok(())
}

fn read_config(file: &Path) -> Result<Config> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    serde_json::from_str::<ConfigInput>(text.trim_start_matches('\u{feff}'))
        .map(Config::from)
        .with_context(|| format!("{} must hold JSON like that of `shardwright query --json`", file.display()))
}

impl From<MapFlags> for MapSettings {
    fn from(flags: MapFlags) -> Self {
        let settings = flags.lease.into_iter().fold(Self::new(), Self::lease);
        let settings = flags.grace.into_iter().fold(settings, Self::grace);
        let settings = flags.release_timeout.into_iter().fold(settings, Self::release_timeout);
        let settings = flags.min_groups.into_iter().fold(settings, Self::min_groups);
        let settings = flags.keep_serving.into_iter().fold(settings, Self::keep_serving);
        let settings = flags.standbys.into_iter().fold(settings, Self::standbys);
        let settings = flags.balance.into_iter().fold(settings, Self::balance);
        let settings = flags.min_load.into_iter().fold(settings, Self::min_load);
        let settings = flags.load_window.into_iter().fold(settings, Self::load_window);
        flags.max_handoffs.into_iter().fold(settings, Self::max_handoffs)
    }
}
