//! `shard add`, `remove` and `list`, and how other commands find the shard that was typed.

use std::{fs, io};

use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use shardwright_client::{Batch, Name};

use super::{change::Intent, context::Context};
use crate::{
    args::{ShardCommand, ShardNames},
    render::text::{or_dash, table},
};

/// A shard as a request names it.
pub enum ShardId {
    Number(u32),
    Name(String),
}

impl ShardId {
    /// In a named map every text is a name, even one made of digits.
    pub async fn read(cx: &Context<'_>, typed: &Name) -> Result<Self> {
        if cx.map.info().await?.named {
            return Ok(Self::Name(typed.to_string()));
        }
        let map = cx.map.name();
        typed
            .parse()
            .map(Self::Number)
            .with_context(|| format!("map {map} has numbered shards, and {typed} is not the number of one"))
    }

    pub fn into_fields(self) -> (Option<u32>, String) {
        match self {
            Self::Number(number) => (Some(number), String::new()),
            Self::Name(name) => (None, name),
        }
    }
}

pub async fn run(cx: &Context<'_>, command: ShardCommand) -> Result<()> {
    match command {
        ShardCommand::Add { names, group, flags } => {
            Intent::naming(Batch::new().add_shards(read(names)?, group.as_deref())).run(cx, flags).await
        }
        ShardCommand::Remove { names, accept_data_loss, flags } => {
            let batch = Batch::new().remove_shards(read(names)?);
            Intent::naming(if accept_data_loss { batch.accept_data_loss() } else { batch })
                .run(cx, flags)
                .await
        }
        ShardCommand::List => list(cx).await,
    }
}

/// Names are parted by commas or lines. In a file, a `#` starts a comment.
fn read(ShardNames { names, file }: ShardNames) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for name in names {
        texts.push(match name.as_str() {
            "-" => (
                "standard input".to_owned(),
                io::read_to_string(io::stdin()).context("cannot read standard input")?,
            ),
            _ => (String::new(), name),
        });
    }
    if let Some(file) = file {
        let text = fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
        texts.push((file.display().to_string(), text));
    }
    let mut names = Vec::new();
    for (source, text) in texts {
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let words: Vec<_> = match source.is_empty() {
                true => line.split(',').collect(),
                false => line.split('#').take(1).flat_map(|line| line.split([',', '\r'])).collect(),
            };
            for word in words.into_iter().map(str::trim).filter(|word| !word.is_empty()) {
                match Name::new(word) {
                    Err(error) if !source.is_empty() => {
                        return Err(error).context(format!("line {number} of {source}"));
                    }
                    name => names.push(name?.to_string()),
                }
            }
        }
    }
    ensure!(!names.is_empty(), "no names were given; put one on each line");
    Ok(names)
}

async fn list(cx: &Context<'_>) -> Result<()> {
    let config = cx.map.query().await?;
    let name = |shard: usize| config.names.as_ref().map(|names| names[shard].as_ref());
    let standbys = |shard: usize| config.standbys.get(shard).map_or(&[][..], Vec::as_slice);
    let mut shards: Vec<_> = (0..config.shards.len()).filter(|&shard| name(shard) != Some(None)).collect();
    shards.sort_by_key(|&shard| name(shard));
    let listed = shards.iter().map(|&shard| {
        json!({ "shard": shard, "name": name(shard), "group": config.shards[shard], "standbys": standbys(shard) })
    });
    cx.show(&json!({ "version": config.version, "shards": listed.collect::<Vec<_>>() }), |_| {
        let row = |&shard: &usize| {
            let standbys: Vec<_> = standbys(shard).iter().map(Name::as_str).collect();
            let name = name(shard).flatten().map(Name::to_string).unwrap_or_default();
            [name, shard.to_string(), or_dash(config.shards[shard].as_ref()), standbys.join(", ")]
        };
        match shards.is_empty() {
            true => format!("Map {} has no shards.", cx.map.name()),
            false => table(["NAME", "NUMBER", "GROUP", "STANDBYS"], shards.iter().map(row)),
        }
    });
    Ok(())
}
