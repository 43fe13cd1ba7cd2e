//! Who is calling, and what they may do.

use std::{future::pending, pin::pin, str::FromStr, sync::Arc};

use futures::{Stream, StreamExt, future::Either, stream};
use http::{HeaderMap, header::AUTHORIZATION};
use shardwright_host::{Reloadable, Secret};
use shardwright_placement::{InvalidName, Name, some_of};
use tokio::sync::watch;

use crate::{
    error::{Code, Error},
    rpc::{headers, map_name},
};

const MAX_USER_CHARS: usize = 64;

/// What a token may do in its maps. Each role may do all that the one before it may.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Changes nothing.
    Read,
    /// Creates maps, and speaks the worker protocol in them.
    Worker,
    /// Changes and deletes maps. It may do nothing with the cluster itself, not even list its nodes.
    Operator,
    /// Runs the cluster, and is never limited to some maps.
    Admin,
}

/// A map's name, or the start of one followed by `*`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MapPattern(String);

impl FromStr for MapPattern {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let text = text.trim();
        // Any letter can stand for the rest of the name.
        Name::new(&text.strip_suffix('*').map_or(text.to_owned(), |prefix| format!("{prefix}x")))?;
        Ok(Self(text.to_owned()))
    }
}

impl MapPattern {
    fn matches(&self, map: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == map, |prefix| map.starts_with(prefix))
    }
}

/// A bearer token that a server accepts.
#[derive(Debug, Clone, PartialEq)]
pub struct Token {
    /// What the history calls its user.
    pub name: String,
    pub role: Role,
    /// Empty for every map.
    pub maps: Arc<[MapPattern]>,
    pub secret: Secret,
}

/// The tokens of a running server. `None` makes every caller an administrator, and an empty list admits nobody.
pub type Tokens = Reloadable<Option<Vec<Token>>>;

/// What a request needs.
#[derive(Debug, Clone, Copy)]
pub enum Need<'a> {
    /// The answer leaves out the maps that the caller may not read.
    AnyToken,
    /// To see the cluster's nodes.
    ReadCluster,
    /// To see every map.
    ReadAll,
    Read(&'a str),
    Work(&'a str),
    Operate(&'a str),
    Admin,
}

impl<'a> Need<'a> {
    /// The map that the request is about, if it is about one.
    pub fn map(self) -> Option<&'a str> {
        match self {
            Self::Read(map) | Self::Work(map) | Self::Operate(map) => Some(map_name(map)),
            Self::AnyToken | Self::ReadCluster | Self::ReadAll | Self::Admin => None,
        }
    }
}

/// The sender of one request.
#[derive(Debug, Clone)]
pub struct Caller {
    role: Role,
    maps: Arc<[MapPattern]>,
    /// For the history: the token's name, and who its user says they are.
    pub actor: String,
    pub forwarded: bool,
    /// The headers that a follower passes on to the leader.
    pub credentials: HeaderMap,
    /// Signals when the server's tokens change. Absent if it needs none.
    tokens: Option<watch::Receiver<Arc<Option<Vec<Token>>>>>,
}

impl Caller {
    pub fn authenticate(tokens: &Tokens, request: &HeaderMap) -> Result<Self, Error> {
        let mut tokens = tokens.subscribe();
        let known = tokens.borrow_and_update().clone();
        Ok(Self { tokens: known.is_some().then_some(tokens), ..Self::among(known.as_deref(), request)? })
    }

    fn among(tokens: Option<&[Token]>, request: &HeaderMap) -> Result<Self, Error> {
        let bearer = request.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.trim().split_once(' '));
        let offered =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, text)| text.trim());
        let token =
            offered.and_then(|offered| tokens?.iter().find(|token| token.secret.matches(offered.as_bytes())));
        if token.is_none() && tokens.is_some() {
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
        Ok(Self {
            role: token.map_or(Role::Admin, |token| token.role),
            maps: token.map(|token| token.maps.clone()).unwrap_or_default(),
            actor,
            forwarded: request.contains_key(headers::FORWARDED),
            credentials,
            tokens: None,
        })
    }

    /// Resolves once the caller's token is removed, or no longer allows `need`.
    pub async fn revoked(&self, need: Need<'_>) -> Error {
        let Some(mut tokens) = self.tokens.clone() else { return pending().await };
        while tokens.changed().await.is_ok() {
            let now = Self::among(tokens.borrow_and_update().as_deref(), &self.credentials);
            if let Err(error) = now.and_then(|caller| caller.authorize(need)) {
                return error;
            }
        }
        pending().await
    }

    /// Gives `items` while the token may read `map` or, with no map, is an administrator's. Then it ends with an error.
    pub fn while_allowed<T, S: Stream<Item = Result<T, Error>>>(
        &self,
        map: Option<String>,
        items: S,
    ) -> impl Stream<Item = Result<T, Error>> + use<T, S> {
        let caller = self.clone();
        let revoked = async move { caller.revoked(map.as_deref().map_or(Need::Admin, Need::Read)).await };
        stream::unfold(Some((Box::pin(items), Box::pin(revoked))), |state| async move {
            let (mut items, mut revoked) = state?;
            let next = match futures::future::select(&mut revoked, pin!(items.next())).await {
                Either::Left((error, _)) => return Some((Err(error), None)),
                Either::Right((next, _)) => next?,
            };
            Some((next, Some((items, revoked))))
        })
    }

    pub fn may_read_all(&self) -> bool {
        self.maps.is_empty()
    }

    pub fn may_read(&self, map: &str) -> bool {
        self.may_read_all() || self.maps.iter().any(|pattern| pattern.matches(map))
    }

    pub fn authorize(&self, need: Need<'_>) -> Result<(), Error> {
        let role_allows = match need {
            Need::AnyToken | Need::Read(_) => true,
            Need::ReadCluster => self.role != Role::Operator,
            Need::ReadAll => self.may_read_all(),
            Need::Work(_) => self.role >= Role::Worker,
            Need::Operate(_) => self.role >= Role::Operator,
            Need::Admin => self.role == Role::Admin,
        };
        if role_allows && need.map().is_none_or(|map| self.may_read(map)) {
            return Ok(());
        }
        let maps = some_of(self.maps.iter().map(|pattern| &pattern.0));
        let limit = match self.role {
            Role::Read if self.may_read_all() => "may only read".to_owned(),
            Role::Read => format!("may only read these maps: {maps}"),
            Role::Worker => format!("is for the workers of these maps: {maps}"),
            Role::Operator | Role::Admin => format!("is for the operators of these maps: {maps}"),
        };
        let is_other_map = need.map().is_some_and(|map| !self.may_read(map));
        let help = if is_other_map { "check --map, or use the admin token" } else { "use the admin token" };
        Err(Error::new(Code::Forbidden, format!("this token {limit}")).with_help(help))
    }
}
