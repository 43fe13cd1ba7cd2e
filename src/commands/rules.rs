//! `rule add`, `remove` and `list`.

use anyhow::Result;
use serde_json::json;
use shardwright_client::{Batch, Rule};

use super::{change::Intent, context::Context};
use crate::{
    args::{RuleCommand, labels},
    render::tables,
};

pub async fn run(cx: &Context<'_>, command: RuleCommand) -> Result<()> {
    match command {
        RuleCommand::Add { name, shards, require, apart, prefer, flags } => {
            let mut rule = Rule::on(shards.into_iter().flat_map(|list| list.0));
            (rule.require, rule.apart, rule.prefer) = (labels(&require)?, apart, prefer);
            Intent::balancing(Batch::new().add_rule(name.as_str(), &rule)).run(cx, flags).await
        }
        RuleCommand::Remove { name, flags } => {
            Intent::balancing(Batch::new().remove_rule(name.as_str())).run(cx, flags).await
        }
        RuleCommand::List => {
            let config = cx.map.query().await?;
            cx.show(&json!({ "version": config.version, "rules": config.rules }), |_| {
                tables::rules(&config).unwrap_or_else(|| format!("Map {} has no rules.", cx.map.name()))
            });
            Ok(())
        }
    }
}
