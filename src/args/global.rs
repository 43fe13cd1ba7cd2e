//! The options that every command takes, and the client that they describe.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, builder::FalseyValueParser};
use shardwright_client::{Client, ClientBuilder};
use shardwright_host::net::Endpoint;
use shardwright_placement::Name;

use super::{
    secrets::{self, SecretSource},
    values::{List, name},
};

#[derive(Args, Clone)]
pub struct Global {
    /// Controller nodes to ask; https:// before one means TLS
    #[arg(
        long,
        global = true,
        env = "SHARDWRIGHT_ENDPOINTS",
        default_value = "127.0.0.1:7400",
        value_name = "HOST:PORT,…"
    )]
    pub endpoints: List<Endpoint>,
    /// The map to work on [default: default, and kv for a store]
    #[arg(long, global = true, env = "SHARDWRIGHT_MAP", value_parser = name)]
    pub map: Option<Name>,
    /// Print results as the HTTP API's JSON, and a server's log as JSON lines
    #[arg(long, global = true, env = "SHARDWRIGHT_JSON", value_parser = FalseyValueParser::new())]
    pub json: bool,
    /// How long to keep trying [default: 10s, and no limit on --wait]
    #[arg(long, global = true, env = "SHARDWRIGHT_TIMEOUT", value_parser = humantime::parse_duration)]
    pub timeout: Option<Duration>,
    /// A directory from `shardwright init`, for every certificate and secret that no other option gives
    #[arg(long, global = true, env = "SHARDWRIGHT_SECRETS_DIR", value_name = "DIR")]
    secrets_dir: Option<PathBuf>,
    /// The token to send; for a server, also the admin token
    #[arg(long, global = true, env = "SHARDWRIGHT_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Read the token from a file
    #[arg(long, global = true, env = "SHARDWRIGHT_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust the certificates in this PEM file
    #[arg(long, global = true, env = "SHARDWRIGHT_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

impl Global {
    /// The file of this name in `--secrets-dir`, if that was given.
    pub fn in_secrets_dir(&self, name: &str) -> Option<PathBuf> {
        self.secrets_dir.as_ref().map(|directory| directory.join(name))
    }

    pub fn tls_ca(&self) -> Option<PathBuf> {
        self.tls_ca.clone().or_else(|| self.in_secrets_dir(secrets::CA))
    }

    /// Where a secret comes from: its file, or else its text, or else `--secrets-dir`.
    pub(super) fn secret_source(
        &self,
        name: &'static str,
        text: &Option<String>,
        file: &Option<PathBuf>,
    ) -> Option<SecretSource> {
        let text = || text.clone().map(|text| SecretSource::Text { name, text });
        let in_directory = || self.in_secrets_dir(name).map(SecretSource::File);
        file.clone().map(SecretSource::File).or_else(text).or_else(in_directory)
    }

    pub fn token(&self) -> Option<SecretSource> {
        self.secret_source(secrets::TOKEN, &self.token, &self.token_file)
    }

    /// The options that give another process of this program the same client.
    pub fn client_options(&self) -> Vec<String> {
        let file = |name, path: &PathBuf| format!("--{name}={}", path.display());
        let endpoints: Vec<_> = self.endpoints.0.iter().map(Endpoint::to_string).collect();
        let token = self.token().map(|source| match source {
            SecretSource::File(path) => file("token-file", &path),
            SecretSource::Text { text, .. } => format!("--token={text}"),
        });
        [format!("--endpoints={}", endpoints.join(","))]
            .into_iter()
            .chain(token)
            .chain(self.tls_ca().map(|it| file("tls-ca", &it)))
            .collect()
    }

    pub fn map_or(&self, default: &str) -> String {
        self.map.as_deref().unwrap_or(default).to_owned()
    }

    pub fn client(&self) -> Result<Client> {
        Ok(self.client_builder()?.build()?)
    }

    pub fn client_builder(&self) -> Result<ClientBuilder> {
        self.client_of(self.endpoints.0.iter().map(Endpoint::to_string).collect())
    }

    /// A client with these options, for other nodes than `--endpoints`. It uses TLS if those do.
    pub fn client_of(&self, mut endpoints: Vec<String>) -> Result<ClientBuilder> {
        if let Some(directory) = &self.secrets_dir {
            ensure!(
                directory.is_dir(),
                "there is no directory {}; `shardwright init` makes one",
                directory.display()
            );
        }
        if Endpoint::want_tls(&self.endpoints.0)? {
            endpoints.iter_mut().filter(|it| !it.contains("://")).for_each(|it| it.insert_str(0, "https://"));
        }
        let builder = Client::builder(endpoints);
        let builder = self.timeout.into_iter().fold(builder, ClientBuilder::timeout);
        let builder = match self.token() {
            Some(SecretSource::File(file)) if file.is_file() => builder.token_file(file),
            // To a client, an empty variable means that it has no token.
            Some(SecretSource::Text { text, .. }) if text.trim().is_empty() => builder,
            Some(source) => builder.token(source.read()?[0].expose()),
            None => builder,
        };
        let builder = env::var("USER").into_iter().fold(builder, ClientBuilder::user);
        Ok(self.tls_ca().into_iter().fold(builder, ClientBuilder::tls_ca))
    }
}
