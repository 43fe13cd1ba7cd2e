//! Who is calling, and what they may do.

use http::{HeaderMap, header::AUTHORIZATION};
use shardwright_host::Secret;
use shardwright_placement::{Name, some_of};

use crate::{
    error::{Code, Error},
    rpc::{headers, map_name},
};

const MAX_USER_CHARS: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Role {
    /// Reads everything, and changes nothing.
    Read,
    /// Reads these maps, creates them, and speaks the worker protocol in them.
    Worker(Vec<Name>),
    Admin,
}

/// A bearer token that a server accepts.
#[derive(Debug, Clone)]
pub struct Token {
    /// What the history calls its user.
    pub name: String,
    pub role: Role,
    pub secret: Secret,
}

/// What a request needs.
#[derive(Debug, Clone, Copy)]
pub enum Need<'a> {
    AnyToken,
    ReadAll,
    Read(&'a str),
    Work(&'a str),
    Admin,
}

/// The sender of one request.
#[derive(Debug, Clone)]
pub struct Caller {
    role: Role,
    /// For the history: the token's name, and who its user says they are.
    pub actor: String,
    pub forwarded: bool,
    /// The headers that a follower passes on to the leader.
    pub credentials: HeaderMap,
}

impl Caller {
    /// With no tokens configured, everyone is an administrator.
    pub fn authenticate(tokens: &[Token], request: &HeaderMap) -> Result<Self, Error> {
        let bearer = request.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.trim().split_once(' '));
        let offered =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, text)| text.trim());
        let token =
            offered.and_then(|offered| tokens.iter().find(|token| token.secret.matches(offered.as_bytes())));
        if token.is_none() && !tokens.is_empty() {
            let problem = if offered.is_some() { "does not know this token" } else { "needs a token" };
            return Err(Error::new(Code::Unauthenticated, format!("the server {problem}"))
                .with_help("set SHARDWRIGHT_TOKEN, or send `Authorization: Bearer TOKEN`"));
        }
        let user = request.get(headers::USER).and_then(|value| value.to_str().ok());
        let user = user.map(|user| user.chars().take(MAX_USER_CHARS).collect::<String>());
        let actor = match (token, user) {
            (Some(token), Some(user)) => format!("{} ({user})", token.name),
            (Some(token), None) => token.name.clone(),
            (None, user) => user.unwrap_or_else(|| "anonymous".to_owned()),
        };
        let mut credentials = HeaderMap::new();
        for name in ["authorization", headers::USER] {
            if let Some(value) = request.get(name).cloned() {
                credentials.insert(name, value);
            }
        }
        let role = token.map_or(Role::Admin, |token| token.role.clone());
        Ok(Self { role, actor, forwarded: request.contains_key(headers::FORWARDED), credentials })
    }

    pub fn authorize(&self, need: Need<'_>) -> Result<(), Error> {
        let limit = match (&self.role, need) {
            (Role::Admin, _) | (_, Need::AnyToken) | (Role::Read, Need::Read(_) | Need::ReadAll) => {
                return Ok(());
            }
            (Role::Worker(maps), Need::Read(map) | Need::Work(map))
                if maps.iter().any(|it| **it == *map_name(map)) =>
            {
                return Ok(());
            }
            (Role::Worker(maps), _) => format!("is for the workers of these maps: {}", some_of(maps.iter())),
            (Role::Read, _) => "may only read".to_owned(),
        };
        Err(Error::new(Code::Forbidden, format!("this token {limit}")).with_help("use the admin token"))
    }
}
