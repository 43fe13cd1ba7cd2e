//! Secrets as options give them, and the names of the files in `--secrets-dir`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use shardwright_host::Secret;

pub const CA: &str = "ca.pem";
pub const CA_KEY: &str = "ca.key";
pub const CERTIFICATE: &str = "node.pem";
pub const KEY: &str = "node.key";
pub const TOKENS: &str = "tokens.toml";
// Each of these is also the name of its option.
pub const TOKEN: &str = "token";
pub const PASSWORD: &str = "password";
pub const CLUSTER_SECRET: &str = "cluster-secret";

#[derive(Clone)]
pub enum SecretSource {
    /// The value of the option `name`.
    Text { name: &'static str, text: String },
    /// It has a secret on each line.
    File(PathBuf),
}

impl SecretSource {
    /// Gives at least one. Taking an empty secret as absent would leave a server unprotected.
    pub fn read(&self) -> Result<Vec<Secret>> {
        match self {
            Self::Text { name, text } => {
                ensure!(
                    !text.trim().is_empty(),
                    "SHARDWRIGHT_{} (--{name}) is empty. Give it a secret, or leave it unset",
                    name.to_uppercase().replace('-', "_")
                );
                Ok(vec![Secret::new(text.trim())])
            }
            Self::File(file) => {
                let text =
                    fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
                let lines = text.trim_start_matches('\u{feff}').split(['\r', '\n']).map(str::trim);
                let secrets: Vec<_> = lines.filter(|line| !line.is_empty()).map(Secret::new).collect();
                ensure!(
                    !secrets.is_empty(),
                    "{} is empty; it should hold the secret and nothing else",
                    file.display()
                );
                Ok(secrets)
            }
        }
    }
}
