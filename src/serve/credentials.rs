//! The secrets that a node accepts: from operators and workers, from Redis clients, and from other nodes.
//!
//! Each of the three has secrets of its own, so that what one holds opens nothing else.

use std::path::PathBuf;

use anyhow::{Result, bail};
use shardwright_host::{Reloadable, Secret, Secrets};
use shardwright_proto::access::{Role, Token, Tokens};

use super::tokens;
use crate::args::{
    Global, NodeArgs,
    secrets::{self, SecretSource},
};

const MAKE_ONE: &str = "`shardwright init` makes every secret, for --secrets-dir";

pub struct Credentials {
    pub tokens: Tokens,
    pub cluster_secrets: Secrets,
    pub passwords: Option<Secrets>,
    /// Of the admin token, the cluster secret and the password, those that can be read again.
    files: [Option<SecretSource>; 3],
    tokens_file: Option<PathBuf>,
    values: Values,
}

#[derive(Clone, Default)]
struct Values {
    admin: Vec<Secret>,
    cluster: Vec<Secret>,
    passwords: Vec<Secret>,
    listed: Vec<Token>,
    /// The node's own tokens that the file has stopped listing.
    revoked: Vec<Secret>,
}

impl Credentials {
    /// `password` is `None` for a controller, and `Some(None)` for a store that was given none.
    pub fn load(global: &Global, args: &NodeArgs, password: Option<Option<SecretSource>>) -> Result<Self> {
        let is_store = password.is_some();
        let sources = [global.token(), args.cluster_secret(global), password.flatten()];
        let [admin, cluster, passwords] =
            sources.each_ref().map(|it| it.as_ref().map_or(Ok(Vec::new()), SecretSource::read));
        let in_directory = || global.in_secrets_dir(secrets::TOKENS).filter(|file| file.exists());
        let tokens_file = args.tokens_file.clone().or_else(in_directory);
        let listed = tokens_file.as_deref().map(tokens::load).transpose()?.unwrap_or_default();
        let values =
            Values { admin: admin?, cluster: cluster?, passwords: passwords?, listed, revoked: Vec::new() };
        let needs_token = !values.admin.is_empty() || tokens_file.is_some();

        let mut missing = Vec::new();
        if is_store && !values.admin.is_empty() && values.passwords.is_empty() {
            missing.push(NEEDS_PASSWORD);
        }
        let has_peers = is_store || args.learner || args.bootstrap.as_ref().is_some_and(|it| it.0.len() > 1);
        if needs_token && has_peers && values.cluster.is_empty() {
            missing.push(NEEDS_CLUSTER_SECRET);
        }
        if !missing.is_empty() {
            bail!("{}. Nothing was changed. {MAKE_ONE}", missing.join(". Also, "));
        }
        values.check_distinct()?;

        let is_open = !needs_token && values.cluster.is_empty();
        // A pipe, as from `--token-file <(…)`, can be read only once.
        let is_file = |it: &SecretSource| matches!(it, SecretSource::File(file) if file.is_file());
        Ok(Self {
            tokens: Tokens::new(needs_token.then(|| values.tokens())),
            cluster_secrets: Secrets::new(if is_open {
                vec![Secret::new(Secret::NONE)]
            } else {
                values.cluster.clone()
            }),
            passwords: (!values.passwords.is_empty()).then(|| Secrets::new(values.passwords.clone())),
            files: sources.map(|source| source.filter(is_file)),
            tokens_file: tokens_file.filter(|file| file.is_file()),
            values,
        })
    }

    /// Fails if this node would be unable to call the other `members` of its cluster.
    pub fn check_can_call(&self, members: usize) -> Result<()> {
        if members > 1 && self.cluster_secrets.get().is_empty() {
            bail!("{NEEDS_CLUSTER_SECRET}. {MAKE_ONE}");
        }
        Ok(())
    }

    /// Reads the files again, and gives what is wrong with them. One that cannot be used changes nothing.
    pub fn reload(&mut self) -> Vec<String> {
        let (mut next, mut problems) = (self.values.clone(), Vec::new());
        let mut keep_old =
            |what, error: anyhow::Error| problems.push(format!("keeping the old {what}: {error:#}"));
        let parts = [
            ("admin token", &mut next.admin),
            ("cluster secret", &mut next.cluster),
            ("password", &mut next.passwords),
        ];
        for ((what, value), file) in parts.into_iter().zip(&self.files) {
            match file.as_ref().map(SecretSource::read) {
                Some(Ok(read)) => *value = read,
                Some(Err(error)) => keep_old(what, error),
                None => {}
            }
        }
        match self.tokens_file.as_deref().map(tokens::load) {
            Some(Ok(read)) => {
                let before = std::mem::replace(&mut next.listed, read).into_iter().map(|it| it.secret);
                let is_gone = |secret: &Secret| next.listed.iter().all(|it| it.secret != *secret);
                next.revoked.extend(before.filter(|it| next.admin.contains(it) && is_gone(it)));
            }
            Some(Err(error)) => keep_old("tokens", error),
            None => {}
        }
        match next.check_distinct() {
            Ok(()) => self.publish(next),
            Err(error) => keep_old("secrets", error),
        }
        problems.extend(self.values.shared().map(|(what, other, _)| {
            format!("a line of the {what} is {other}. Remove it once nothing uses it")
        }));
        problems
    }

    fn publish(&mut self, next: Values) {
        fn replace<T>(what: &str, setting: &Reloadable<T>, value: T) {
            setting.set(value);
            tracing::info!("reloaded the {what}");
        }
        if next.tokens() != self.values.tokens() {
            replace("tokens", &self.tokens, Some(next.tokens()));
        }
        if next.cluster != self.values.cluster {
            replace("cluster secret", &self.cluster_secrets, next.cluster.clone());
        }
        if let Some(passwords) = self.passwords.as_ref().filter(|_| next.passwords != self.values.passwords) {
            replace("password", passwords, next.passwords.clone());
        }
        self.values = next;
    }
}

const NEEDS_PASSWORD: &str = "a store with a token needs a password of its own for Redis clients: add --password-file. \
    If applications send the token as their password now, put it on a second line of that file until they have changed";
const NEEDS_CLUSTER_SECRET: &str = "nodes that have tokens need a secret of their own to call each other: add \
    --cluster-secret-file. If the other nodes run without one now, put their admin token on a second line of that file, or the word none if they have no such token, until all of them have it";

impl Values {
    /// A token that the file lists has the role that it gives, even on a node that was started with that token. Taking it
    /// off the list must not make it the admin token.
    fn tokens(&self) -> Vec<Token> {
        let admin = |secret: &Secret| Token {
            name: "admin".to_owned(),
            role: Role::Admin,
            maps: Default::default(),
            secret: secret.clone(),
        };
        self.listed
            .iter()
            .cloned()
            .chain(self.admin.iter().filter(|it| !self.revoked.contains(it)).map(admin))
            .collect()
    }

    /// Each setting with a secret that others hold too: its name, what that secret also is, and whether it has no other.
    fn shared(&self) -> impl Iterator<Item = (&'static str, String, bool)> {
        let tokens = self.tokens();
        let as_token = |secret: &Secret| {
            tokens.iter().find(|it| it.secret == *secret).map(|it| format!("also the token {}", it.name))
        };
        let of_cluster = |secret: &Secret| match secret.expose() {
            Secret::NONE => Some("the word none, which admits a node with no secret".to_owned()),
            _ if self.passwords.contains(secret) => Some("also the password".to_owned()),
            _ => as_token(secret),
        };
        let cluster: Vec<_> = self.cluster.iter().filter_map(of_cluster).collect();
        let passwords: Vec<_> = self.passwords.iter().filter_map(as_token).collect();
        [("cluster secret", cluster, self.cluster.len()), ("password", passwords, self.passwords.len())]
            .into_iter()
            .filter_map(|(what, shared, all)| Some((what, shared.first()?.clone(), shared.len() == all)))
    }

    /// A secret may be shared only on its way out, beside the one that replaces it.
    fn check_distinct(&self) -> Result<()> {
        match self.shared().find(|&(.., has_no_other)| has_no_other) {
            Some((what, other, _)) => bail!(
                "the {what} is {other}. Put a new one on the first line of its file, and keep this one on the second \
                 until nothing uses it"
            ),
            None => Ok(()),
        }
    }
}
