//! AUTH and HELLO.

use bytes::Bytes;
use shardwright_redis::{
    commands::args::{excerpt, word},
    resp::{self, COMPATIBLE_VERSION, Protocol, Reply},
};

use super::{Answered, client::set_name, replication::is_primary};
use crate::{node::StoreNode, server::session::Session};

pub(super) fn authenticate(session: &mut Session<'_>, user: &[u8], password: &[u8]) -> Answered {
    match session.log_in(user, password) {
        true => Ok(Reply::OK),
        false => Err("WRONGPASS invalid username-password pair or user is disabled.".to_owned()),
    }
}

pub(super) fn hello(node: &StoreNode, session: &mut Session<'_>, args: &[Bytes]) -> Answered {
    let protocol = match args.first().map(|version| resp::integer(version)) {
        None => session.protocol,
        Some(Some(2)) => Protocol::Resp2,
        Some(Some(3)) => Protocol::Resp3,
        Some(Some(_)) => return Err("NOPROTO unsupported protocol version".to_owned()),
        Some(None) => return Err("ERR Protocol version is not an integer or out of range".to_owned()),
    };
    let mut options = args.get(1..).unwrap_or_default();
    let mut name = None;
    while let [option, rest @ ..] = options {
        options = match (word(option).as_str(), rest) {
            ("auth", [user, password, rest @ ..]) => authenticate(session, user, password).map(|_| rest)?,
            ("setname", [given, rest @ ..]) => {
                name = Some(given);
                rest
            }
            _ => return Err(format!("ERR Syntax error in HELLO option '{}'", excerpt(option, 128))),
        };
    }
    if session.login.is_none() {
        return Err(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO \
                <proto> AUTH <user> <pass> option can be used to authenticate the client and select the RESP \
                protocol version at the same time"
                .to_owned(),
        );
    }
    name.map(|name| set_name(&session.client, name)).transpose()?;
    session.protocol = protocol;
    let facts: [(_, Reply); 7] = [
        ("server", "shardwright".into()),
        ("version", COMPATIBLE_VERSION.into()),
        ("proto", Reply::Integer(if protocol == Protocol::Resp3 { 3 } else { 2 })),
        ("id", session.client.id.into()),
        ("mode", if node.settings.standalone { "standalone" } else { "cluster" }.into()),
        ("role", if is_primary(node) { "master" } else { "replica" }.into()),
        ("modules", Reply::Array(Vec::new())),
    ];
    Ok(Reply::map(facts))
}
