//! What every client command starts from.

use anyhow::Result;
use serde::Serialize;
use shardwright_client::{Client, Map};

use crate::{args::Global, render};

pub struct Context<'a> {
    pub global: &'a Global,
    pub client: Client,
    pub map: Map,
}

impl<'a> Context<'a> {
    pub fn new(global: &'a Global) -> Result<Self> {
        let client = global.client()?;
        Ok(Self { global, map: client.map(global.map_or("default")), client })
    }

    pub fn map_name(&self) -> String {
        self.map.name().to_owned()
    }

    pub fn show<T: Serialize>(&self, result: &T, for_people: impl FnOnce(&T) -> String) {
        render::show(self.global.json, result, for_people);
    }
}
