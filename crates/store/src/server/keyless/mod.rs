//! The commands that are answered from what the connection and its node know.

mod client;
mod cluster;
mod handshake;
mod help;
mod info;
mod introspection;
mod replication;
mod users;

use bytes::Bytes;
pub(super) use client::about_clients;
pub(super) use info::CLIENT_TOTALS;
pub(super) use introspection::config;
use shardwright_redis::{
    commands::{
        args::{SYNTAX, excerpt, unknown_subcommand, word, wrong_arity},
        keys,
        table::{Local, Topic},
    },
    data::Failure,
    resp::Reply,
};

use super::{RedisServer, session::Session};
use crate::{pb::publications::Publication, pubsub::Hub};

/// A reply, or the text of an error.
type Answered = Result<Reply, String>;

pub(super) fn run<'a>(
    server: &'a RedisServer,
    session: &mut Session<'a>,
    command: Local,
    args: &[Bytes],
) -> Reply {
    let node = &*server.node;
    let answered = match (command, &args[1..]) {
        (Local::Ping, text @ ([] | [_])) if session.is_only_subscriber() => {
            Ok(Reply::array(["pong".into(), text.first().cloned().unwrap_or_default()]))
        }
        (Local::Ping, []) => Ok(Reply::Status("PONG")),
        (Local::Ping | Local::Echo, [text]) => Ok(text.clone().into()),
        (Local::Ping | Local::Echo, _) => Err(wrong_arity("ping")),
        (Local::Select, _) => match keys::database(&args[1], node.settings.standalone) {
            Err(Failure::Refused(error)) => Err(error),
            database => {
                session.database = database.unwrap_or_default();
                Ok(Reply::OK)
            }
        },
        (Local::Time, _) => Ok(Reply::time(node.replica.now())),
        (Local::Auth, [_]) if node.settings.passwords.is_none() && node.settings.users.is_none() => {
            Err("ERR AUTH <password> called without any \
                password configured for the default user. Are you sure your configuration is correct?"
                .to_owned())
        }
        (Local::Auth, [password]) => handshake::authenticate(session, b"default", password),
        (Local::Auth, [user, password]) => handshake::authenticate(session, user, password),
        (Local::Auth, _) => Err(SYNTAX.to_owned()),
        (Local::Hello, rest) => handshake::hello(node, session, rest),
        (Local::Help, _) => Ok(help::of(&args[0])),
        (Local::Client, [subcommand, setting]) if word(subcommand) == "import-source" => {
            match word(setting).as_str() {
                "on" if !node.published.latest().state.meta.is_importing => {
                    Err("ERR Server is not in import mode".to_owned())
                }
                setting @ ("on" | "off") => {
                    session.is_import = setting == "on";
                    Ok(Reply::OK)
                }
                _ => Err(SYNTAX.to_owned()),
            }
        }
        (Local::Client, rest) => {
            let of_tracking = session.tracking.command(server, &session.client, rest);
            of_tracking.unwrap_or_else(|| client::run(&server.clients, &session.client, rest))
        }
        (Local::Acl, rest) => users::run(&node.settings, &session.caller().user, rest),
        (Local::Monitor, _) => {
            session.subscriber.monitor();
            Ok(Reply::OK)
        }
        (Local::Replconf, options) => {
            session.wants_file |= options.iter().any(|option| word(option) == "rdb-only");
            Ok(Reply::OK)
        }
        (Local::Cluster, rest) => cluster::run(server, rest),
        (Local::Command, rest) => introspection::command(rest),
        (Local::Config, rest) => introspection::config(server, rest),
        (Local::Info, rest) => Ok(info::run(server, rest)),
        (Local::Slowlog, rest) => server.slowlog.command(rest),
        (Local::Latency, rest) => latency(rest),
        (Local::Role, _) => Ok(replication::role(node)),
        (Local::Wait, rest) => replication::wait(node, rest).map(Reply::from),
        (Local::WaitAof, rest) => replication::wait_aof(node, rest),
        (Local::Publish(topic), _) => {
            session.has_published = true;
            Ok(server
                .hub
                .publish(Publication {
                    channel: args[1].clone(),
                    payload: args[2].clone(),
                    sharded: topic == Topic::ShardChannel,
                    ..Default::default()
                })
                .into())
        }
        (Local::Pubsub, rest) => pubsub(&server.hub, rest),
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
            session.client.details.lock().name.clear();
            *session = Session::new(session.client.clone(), node, &server.hub);
            Ok(Reply::Status("RESET"))
        }
    };
    answered.unwrap_or_else(Reply::Error)
}

/// No latencies are recorded, as CONFIG GET says. Exporters ask regardless, so an empty list is not an error.
fn latency(args: &[Bytes]) -> Answered {
    match (word(&args[0]).as_str(), &args[1..]) {
        ("latest", []) | ("history", [_]) => Ok(Reply::Array(Vec::new())),
        ("histogram", _) => Ok(Reply::Map(Vec::new())),
        ("reset", _) => Ok(Reply::Integer(0)),
        (known @ ("latest" | "history"), _) => Err(wrong_arity(&format!("latency|{known}"))),
        _ => Err(unknown_subcommand("LATENCY", &args[0])),
    }
}

fn pubsub(hub: &Hub, args: &[Bytes]) -> Answered {
    let subcommand = word(&args[0]);
    let topic = if subcommand.starts_with("shard") { Topic::ShardChannel } else { Topic::Channel };
    match (subcommand.as_str(), &args[1..]) {
        ("channels" | "shardchannels", pattern @ ([] | [_])) => {
            Ok(Reply::array(hub.names(topic, pattern.first())))
        }
        ("channels" | "shardchannels", _) => Err(format!(
            "ERR unknown subcommand or wrong number of arguments for '{}'. Try PUBSUB HELP.",
            excerpt(&args[0], 128)
        )),
        ("numsub" | "shardnumsub", names) => Ok(Reply::array(
            names
                .iter()
                .flat_map(|name| [Reply::from(name.clone()), hub.subscriber_count(topic, name).into()]),
        )),
        ("numpat", []) => Ok(hub.names(Topic::Pattern, None).len().into()),
        ("numpat", _) => Err(wrong_arity("pubsub|numpat")),
        _ => Err(unknown_subcommand("PUBSUB", &args[0])),
    }
}
