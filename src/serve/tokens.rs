//! The tokens file.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use shardwright_host::Secret;
use shardwright_placement::Name;
use shardwright_proto::access::{MapPattern, Role, Token};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    tokens: BTreeMap<Name, Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    role: Option<String>,
    secret: Option<toml::Value>,
    #[serde(default)]
    maps: Vec<String>,
}

pub fn load(file: &Path) -> Result<Vec<Token>> {
    let tokens = read(file).with_context(|| format!("cannot use the tokens in {}", file.display()))?;
    let mut names = BTreeMap::new();
    for Token { name, secret, .. } in &tokens {
        if let Some(other) = names.insert(secret.expose(), name) {
            bail!(
                "the tokens {other} and {name} in {} have the same secret; give each its own",
                file.display()
            );
        }
    }
    Ok(tokens)
}

fn read(file: &Path) -> Result<Vec<Token>> {
    let text = fs::read_to_string(file)?;
    // The parser's own messages may quote a secret, but for the one that names a field.
    let parsed: File = toml::from_str(&text).map_err(|error| {
        let line = text[..error.span().map_or(0, |span| span.start)].matches('\n').count() + 1;
        let cause = Some(error.message()).filter(|it| it.starts_with("unknown field")).unwrap_or("it is not as expected");
        anyhow!(
            "line {line} is wrong: {cause}. Each token is a [tokens.NAME] table with a role, a secret and perhaps a list of maps"
        )
    })?;
    let token = |(name, Entry { role, secret, maps }): (Name, Entry)| {
        let role =
            role.with_context(|| format!("token {name} has no role; add one, such as role = \"read\""))?;
        let secret = secret.with_context(|| format!("token {name} has no secret; add secret = \"…\""))?;
        let role = match (role.trim().to_ascii_lowercase().as_str(), maps.is_empty()) {
            ("read", _) => Role::Read,
            ("admin", true) => Role::Admin,
            ("operator" | "admin", false) => Role::Operator,
            ("worker", false) => Role::Worker,
            ("worker" | "operator", true) => {
                bail!("token {name} needs a list of maps, such as maps = [\"jobs\", \"pay-*\"]")
            }
            _ => bail!("the role of token {name} must be read, worker, operator or admin"),
        };
        let maps = maps.iter().map(|pattern| pattern.parse::<MapPattern>()).collect::<Result<_, _>>();
        let maps = maps.with_context(|| {
            format!("each of the maps of token {name} must be a name, or the start of one followed by *")
        })?;
        let secret = secret.as_str().map(str::trim).filter(|secret| !secret.is_empty());
        let secret = secret.with_context(|| format!("the secret of token {name} must be text in quotes"))?;
        Ok(Token { name: name.to_string(), role, maps, secret: Secret::new(secret) })
    };
    parsed.tokens.into_iter().map(token).collect()
}
