//! The commands about the connection itself.

use bytes::Bytes;

use super::{
    clients::Clients,
    cluster,
    introspection::{self, Answered, COMPATIBLE_VERSION, unknown_subcommand},
    session::Session,
};
use crate::{
    commands::{
        args::{NOT_AN_INTEGER, SYNTAX, excerpt, word, wrong_arity},
        table::Local,
    },
    node::StoreNode,
    resp::{self, Protocol, Reply},
};

const MAX_NAME_BYTES: usize = 32 << 10;

pub(super) fn run(
    node: &StoreNode,
    clients: &Clients,
    session: &mut Session,
    command: Local,
    args: &[Bytes],
) -> Reply {
    let answered = match (command, &args[1..]) {
        (Local::Ping, []) => Ok(Reply::Status("PONG")),
        (Local::Ping | Local::Echo, [text]) => Ok(text.clone().into()),
        (Local::Ping | Local::Echo, _) => Err(wrong_arity("ping")),
        (Local::Select, rest) => {
            match rest.first().and_then(|index| resp::integer(index)).map(i32::try_from) {
                Some(Ok(0)) => Ok(Reply::OK),
                Some(Ok(_)) => Err("ERR DB index is out of range".to_owned()),
                Some(Err(_)) => Err(format!(
                    "ERR value is out of range, value must between {} and {}",
                    i32::MIN,
                    i32::MAX
                )),
                None => Err(NOT_AN_INTEGER.to_owned()),
            }
        }
        (Local::Time, _) => {
            let now = node.replica.now();
            Ok(Reply::Array(vec![(now / 1000).to_string().into(), (now % 1000 * 1000).to_string().into()]))
        }
        (Local::Auth, [_]) if node.settings.password.is_none() => {
            Err("ERR AUTH <password> called without any \
                password configured for the default user. Are you sure your configuration is correct?"
                .to_owned())
        }
        (Local::Auth, [password]) => authenticate(node, session, b"default", password),
        (Local::Auth, [user, password]) => authenticate(node, session, user, password),
        (Local::Auth, _) => Err(SYNTAX.to_owned()),
        (Local::Hello, rest) => hello(node, session, rest),
        (Local::Client, rest) => client(session, rest),
        (Local::Cluster, rest) => cluster::run(node, rest),
        (Local::Command, rest) => introspection::command(rest),
        (Local::Config, rest) => introspection::config(node, rest),
        (Local::Info, rest) => Ok(introspection::info(node, clients, rest)),
        (Local::NoEffect, _) => Ok(Reply::OK),
        (Local::Unwatch, _) => {
            session.transaction.unwatch();
            Ok(Reply::OK)
        }
        (Local::Quit, _) => {
            session.quit = true;
            Ok(Reply::OK)
        }
        (Local::Reset, _) => {
            *session = Session::new(session.id, node.settings.password.is_none());
            Ok(Reply::Status("RESET"))
        }
    };
    answered.unwrap_or_else(Reply::Error)
}

fn authenticate(node: &StoreNode, session: &mut Session, user: &[u8], password: &[u8]) -> Answered {
    if user != b"default" || node.settings.password.as_ref().is_some_and(|secret| !secret.matches(password)) {
        return Err("WRONGPASS invalid username-password pair or user is disabled.".to_owned());
    }
    session.authenticated = true;
    Ok(Reply::OK)
}

fn hello(node: &StoreNode, session: &mut Session, args: &[Bytes]) -> Answered {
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
            ("auth", [user, password, rest @ ..]) => {
                authenticate(node, session, user, password).map(|_| rest)?
            }
            ("setname", [given, rest @ ..]) => {
                name = Some(given);
                rest
            }
            _ => return Err(format!("ERR Syntax error in HELLO option '{}'", excerpt(option, 128))),
        };
    }
    if !session.authenticated {
        return Err(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO \
                <proto> AUTH <user> <pass> option can be used to authenticate the client and select the RESP \
                protocol version at the same time"
                .to_owned(),
        );
    }
    name.map(|name| set_name(session, name)).transpose()?;
    session.protocol = protocol;
    let facts: [(_, Reply); 7] = [
        ("server", "shardwright".into()),
        ("version", COMPATIBLE_VERSION.into()),
        ("proto", Reply::Integer(if protocol == Protocol::Resp3 { 3 } else { 2 })),
        ("id", session.id.into()),
        ("mode", "cluster".into()),
        ("role", if node.replica.status().is_leader() { "master" } else { "replica" }.into()),
        ("modules", Reply::Array(Vec::new())),
    ];
    Ok(Reply::map(facts))
}

fn is_plain(text: &[u8]) -> bool {
    text.iter().all(u8::is_ascii_graphic)
}

fn set_name(session: &mut Session, name: &Bytes) -> Answered {
    if !is_plain(name) {
        return Err("ERR Client names cannot contain spaces, newlines or special characters.".to_owned());
    }
    if name.len() > MAX_NAME_BYTES {
        return Err("ERR a client name is larger than the limit of 32 KiB".to_owned());
    }
    session.name = (!name.is_empty()).then(|| Bytes::copy_from_slice(name));
    Ok(Reply::OK)
}

fn client(session: &mut Session, args: &[Bytes]) -> Answered {
    match (word(&args[0]).as_str(), &args[1..]) {
        ("id", []) => Ok(session.id.into()),
        ("getname", []) => Ok(session.name.clone().into()),
        ("setname", [name]) => set_name(session, name),
        ("setinfo", [attribute, value]) => match word(attribute).as_str() {
            "lib-name" | "lib-ver" if is_plain(value) => Ok(Reply::OK),
            "lib-name" | "lib-ver" => Err(format!(
                "ERR {} cannot contain spaces, newlines or special characters.",
                excerpt(attribute, 128)
            )),
            _ => Err(format!("ERR Unrecognized option '{}'", excerpt(attribute, 128))),
        },
        (known @ ("id" | "getname" | "setname" | "setinfo"), _) => {
            Err(wrong_arity(&format!("client|{known}")))
        }
        _ => Err(unknown_subcommand("CLIENT", &args[0])),
    }
}
