//! The options that every command takes, and the client that they describe.

use std::{env, fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, builder::FalseyValueParser};
use shardwright_client::{Client, ClientBuilder};
use shardwright_host::net::Address;
use shardwright_placement::Name;

use super::values::{List, name};

#[derive(Args, Clone)]
pub struct Global {
    /// Controller nodes to ask
    #[arg(
        long,
        global = true,
        env = "SHARDWRIGHT_ENDPOINTS",
        default_value = "127.0.0.1:7400",
        value_name = "HOST:PORT,…"
    )]
    pub endpoints: List<Address>,
    /// The map to work on [default: default, and kv for a store]
    #[arg(long, global = true, env = "SHARDWRIGHT_MAP", value_parser = name)]
    pub map: Option<Name>,
    /// Print results as the HTTP API's JSON, and a server's log as JSON lines
    #[arg(long, global = true, env = "SHARDWRIGHT_JSON", value_parser = FalseyValueParser::new())]
    pub json: bool,
    /// How long to keep trying [default: 10s, and no limit on --wait]
    #[arg(long, global = true, env = "SHARDWRIGHT_TIMEOUT", value_parser = humantime::parse_duration)]
    pub timeout: Option<Duration>,
    /// The token to send; for a server, also the admin token
    #[arg(long, global = true, env = "SHARDWRIGHT_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Read the token from a file
    #[arg(long, global = true, env = "SHARDWRIGHT_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust the certificates in this PEM file
    #[arg(long, global = true, env = "SHARDWRIGHT_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
}

/// A secret that was given in a file, or else as text.
fn secret(text: Option<&String>, file: Option<&PathBuf>) -> Result<Option<String>> {
    let Some(file) = file else {
        return Ok(text.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()));
    };
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let text = text.trim_start_matches('\u{feff}').trim();
    ensure!(!text.is_empty(), "{} is empty; it should hold the secret and nothing else", file.display());
    Ok(Some(text.to_owned()))
}

/// The same for a server, where an empty secret is refused: taking it as absent would leave the server unprotected.
pub(super) fn server_secret(
    name: &str,
    text: Option<&String>,
    file: Option<&PathBuf>,
) -> Result<Option<String>> {
    let found = secret(text, file)?;
    ensure!(
        found.is_some() || text.is_none(),
        "SHARDWRIGHT_{} (--{name}) is empty. Give it a secret, or leave it unset",
        name.to_uppercase().replace('-', "_")
    );
    Ok(found)
}

impl Global {
    pub fn admin_token(&self) -> Result<Option<String>> {
        server_secret("token", self.token.as_ref(), self.token_file.as_ref())
    }

    fn token(&self) -> Result<Option<String>> {
        secret(self.token.as_ref(), self.token_file.as_ref())
    }

    pub fn map_or(&self, default: &str) -> String {
        self.map.as_deref().unwrap_or(default).to_owned()
    }

    pub fn client(&self) -> Result<Client> {
        Ok(self.client_builder()?.build()?)
    }

    pub fn client_builder(&self) -> Result<ClientBuilder> {
        self.client_of(self.endpoints.0.iter().map(Address::to_string).collect())
    }

    /// A client with these options, for other nodes than `--endpoints`.
    pub fn client_of(&self, endpoints: Vec<String>) -> Result<ClientBuilder> {
        let builder = Client::builder(endpoints);
        let builder = self.timeout.into_iter().fold(builder, ClientBuilder::timeout);
        let builder = self.token()?.into_iter().fold(builder, ClientBuilder::token);
        // A pipe, as from `--token-file <(…)`, can be read only once.
        let builder =
            self.token_file.iter().filter(|file| file.is_file()).fold(builder, ClientBuilder::token_file);
        let builder = env::var("USER").into_iter().fold(builder, ClientBuilder::user);
        Ok(self.tls_ca.iter().fold(builder, ClientBuilder::tls_ca))
    }
}
