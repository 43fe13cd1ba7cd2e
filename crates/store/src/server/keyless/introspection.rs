//! COMMAND and CONFIG: what clients and tools ask when they connect.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use shardwright_redis::{
    commands::{
        args::{excerpt, unknown_subcommand, word, wrong_arity},
        flags::CATEGORIES,
        glob,
        key_specs::Keys,
        table::{self, Action, COMMANDS, Control, GroupCommand, Local, Spec},
    },
    data::DATABASES,
    limits::MAX_VALUE_BYTES,
    resp::{self, Reply},
};

use super::Answered;
use crate::{scripts::group_settings, server::RedisServer};

fn describe(spec: &Spec) -> Reply {
    let kind: &[_] = match spec.action {
        Action::Write(_)
        | Action::Group(GroupCommand::Flush | GroupCommand::Swap)
        | Action::Control(Control::Once) => &["write"],
        Action::Read(_) | Action::Group(_) => &["readonly"],
        Action::Eval(eval) if eval.may_write => &["noscript"],
        Action::Eval(_) => &["readonly", "noscript"],
        Action::Subscription(_) | Action::Local(Local::Publish(_)) => &["pubsub", "loading", "stale"],
        Action::Control(_) | Action::Local(_) => &["loading", "stale", "fast"],
    };
    let others = [
        spec.blocks().then_some("blocking"),
        (!matches!(spec.keys, Keys::Fixed(..))).then_some("movablekeys"),
    ];
    let flags =
        Reply::Set(kind.iter().copied().chain(others.into_iter().flatten()).map(Reply::Status).collect());
    let number = |number: i32| Reply::Integer(number.into());
    let described =
        [spec.name.into(), number(spec.arity), flags].into_iter().chain(spec.keys.fixed_part().map(number));
    let categories = CATEGORIES.iter().filter(|(name, _)| spec.is_in_category("", name));
    let categories = Reply::Set(categories.map(|(name, _)| Reply::Line(format!("@{name}").into())).collect());
    // No tips, key specifications or subcommands.
    Reply::array(described.chain([categories]).chain(std::iter::repeat_n(Reply::Set(Vec::new()), 3)))
}

pub(super) fn command(args: &[Bytes]) -> Answered {
    let all = |each: fn(&Spec) -> Reply| Ok(Reply::Array(COMMANDS.iter().map(each).collect()));
    let Some((subcommand, rest)) = args.split_first() else { return all(describe) };
    match (word(subcommand).as_str(), rest) {
        ("count", []) => Ok(COMMANDS.len().into()),
        ("list", []) => all(|spec| spec.name.into()),
        ("info", []) => all(describe),
        ("info", names) => Ok(Reply::Array(
            names.iter().take(1024).map(|it| table::find(it).map_or(Reply::Null, describe)).collect(),
        )),
        ("getkeys", [name, ..]) => {
            let spec = table::find(name).ok_or("ERR Invalid command specified")?;
            match spec.keys.of(rest).map(|key| key.clone().into()).collect::<Vec<_>>() {
                _ if spec.keys == Keys::Fixed(0, 0, 0) => {
                    Err("ERR The command has no key arguments".to_owned())
                }
                _ if table::resolve(rest).is_err() => {
                    Err("ERR Invalid number of arguments specified for command".to_owned())
                }
                keys if keys.is_empty() && !matches!(spec.action, Action::Eval(_)) => {
                    Err("ERR Invalid arguments specified for command".to_owned())
                }
                keys => Ok(Reply::Array(keys)),
            }
        }
        (known @ ("count" | "list" | "getkeys"), _) => Err(wrong_arity(&format!("command|{known}"))),
        _ => Err(unknown_subcommand("COMMAND", subcommand)),
    }
}

pub(in crate::server) fn config(server: &RedisServer, args: &[Bytes]) -> Answered {
    let slowlog = [
        ("slowlog-log-slower-than", &server.slowlog.threshold_micros),
        ("slowlog-max-len", &server.slowlog.max_len),
    ];
    match (word(&args[0]).as_str(), &args[1..]) {
        ("get", patterns @ [_, ..]) => {
            let settings = fixed_settings(server)
                .into_iter()
                .chain(group_settings(&server.node.published.latest().state.meta))
                .chain(slowlog.map(|(name, value)| (name, value.load(Relaxed).to_string())));
            let is_asked = |name: &str| {
                patterns.iter().any(|it| glob::matches(&it.to_ascii_lowercase(), name.as_bytes()))
            };
            Ok(Reply::map(
                settings.filter(|(name, _)| is_asked(name)).map(|(name, value)| (name, value.into())),
            ))
        }
        ("set", [name, value]) => {
            let failed = |why| {
                format!(
                    "ERR CONFIG SET failed (possibly related to argument '{}') - {why}",
                    excerpt(name, 128)
                )
            };
            let (_, setting) = slowlog.iter().find(|(it, _)| *it == word(name)).ok_or_else(|| {
                failed(
                    "only the slow log, notify-keyspace-events and import-mode can be set while a node runs",
                )
            })?;
            setting.store(
                resp::integer(value).ok_or_else(|| failed("argument couldn't be parsed into an integer"))?,
                Relaxed,
            );
            Ok(Reply::OK)
        }
        (known @ ("get" | "set"), _) => Err(wrong_arity(&format!("config|{known}"))),
        _ => Err(unknown_subcommand("CONFIG", &args[0])),
    }
}

fn fixed_settings(server: &RedisServer) -> [(&'static str, String); 12] {
    let settings = &server.node.settings;
    [
        ("appendfsync", "always".to_owned()),
        ("appendonly", "yes".to_owned()),
        ("cluster-enabled", if settings.standalone { "no" } else { "yes" }.to_owned()),
        ("cluster-require-full-coverage", "no".to_owned()),
        ("databases", if settings.standalone { DATABASES } else { 1 }.to_string()),
        ("latency-monitor-threshold", "0".to_owned()),
        ("latency-tracking", "no".to_owned()),
        ("maxclients", settings.max_connections.to_string()),
        ("maxmemory", "0".to_owned()),
        ("maxmemory-policy", "noeviction".to_owned()),
        ("proto-max-bulk-len", MAX_VALUE_BYTES.to_string()),
        ("save", String::new()),
    ]
}
