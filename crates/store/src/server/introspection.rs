//! COMMAND, INFO and CONFIG GET: what clients and tools ask when they connect.

use bytes::Bytes;

use super::clients::Clients;
use crate::{
    commands::{
        args::{excerpt, word, wrong_arity},
        glob,
        table::{self, Action, COMMANDS, Control, GroupCommand, Keys, Spec},
    },
    limits::MAX_VALUE_BYTES,
    node::StoreNode,
    resp::Reply,
};

/// The Redis version that clients should assume.
pub(super) const COMPATIBLE_VERSION: &str = "7.2.4";

/// A reply, or the text of an error.
pub(super) type Answered = Result<Reply, String>;

pub(super) fn unknown_subcommand(command: &str, given: &[u8]) -> String {
    format!("ERR unknown subcommand '{}'. Try {command} HELP.", excerpt(given, 128))
}

fn describe(spec: &Spec) -> Reply {
    let flags: &[_] = match spec.action {
        Action::Write(_) | Action::Group(GroupCommand::Flush) | Action::Control(Control::Once) => &["write"],
        Action::Read(_) | Action::Group(_) => &["readonly"],
        Action::Control(_) | Action::Local(_) => &["loading", "stale", "fast"],
    };
    let Keys(first, last, step) = spec.keys;
    let number = |number: i32| Reply::Integer(number.into());
    let flags = Reply::Set(flags.iter().map(|flag| Reply::Status(flag)).collect());
    let described = [spec.name.into(), number(spec.arity), flags, number(first), number(last), number(step)];
    // No ACL categories, tips, key specifications or subcommands.
    Reply::Array(described.into_iter().chain(std::iter::repeat_n(Reply::Set(Vec::new()), 4)).collect())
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
                _ if spec.keys.0 == 0 => Err("ERR The command has no key arguments".to_owned()),
                keys if table::resolve(rest).is_ok() => Ok(Reply::Array(keys)),
                _ => Err("ERR Invalid number of arguments specified for command".to_owned()),
            }
        }
        (known @ ("count" | "list" | "getkeys"), _) => Err(wrong_arity(&format!("command|{known}"))),
        _ => Err(unknown_subcommand("COMMAND", subcommand)),
    }
}

pub(super) fn config(node: &StoreNode, args: &[Bytes]) -> Answered {
    let patterns = match (word(&args[0]).as_str(), &args[1..]) {
        ("get", []) => return Err(wrong_arity("config|get")),
        ("get", patterns) => patterns,
        _ => return Err(unknown_subcommand("CONFIG", &args[0])),
    };
    let clients = node.settings.max_connections.to_string();
    let bulk = MAX_VALUE_BYTES.to_string();
    let settings = [
        ("appendfsync", "always"),
        ("appendonly", "yes"),
        ("cluster-enabled", "yes"),
        ("cluster-require-full-coverage", "no"),
        ("databases", "1"),
        ("maxclients", &clients),
        ("maxmemory", "0"),
        ("maxmemory-policy", "noeviction"),
        ("proto-max-bulk-len", &bulk),
        ("save", ""),
    ];
    let is_asked =
        |name: &str| patterns.iter().any(|it| glob::matches(&it.to_ascii_lowercase(), name.as_bytes()));
    Ok(Reply::map(
        settings
            .into_iter()
            .filter(|(name, _)| is_asked(name))
            .map(|(name, value)| (name, value.to_owned().into())),
    ))
}

pub(super) fn info(node: &StoreNode, clients: &Clients, wanted: &[Bytes]) -> Reply {
    let wanted: Vec<_> = wanted.iter().map(|section| word(section)).collect();
    let is_wanted = |title: &str| {
        wanted.is_empty()
            || wanted
                .iter()
                .any(|it| it.eq_ignore_ascii_case(title) || ["all", "default", "everything"].contains(&&**it))
    };
    let version = env!("CARGO_PKG_VERSION");
    let uptime = clients.uptime().as_secs();
    let role = if node.replica.status().is_leader() { "master" } else { "slave" };
    let keys = is_wanted("Keyspace").then(|| node.or_fail(node.published.latest().totals())).flatten();
    let sections = [
        (
            "Server",
            format!(
                "redis_version:{COMPATIBLE_VERSION}\nserver_name:shardwright\nshardwright_version:{version}\n\
                     redis_mode:cluster\nuptime_in_seconds:{uptime}\n"
            ),
        ),
        (
            "Clients",
            format!(
                "connected_clients:{}\nmaxclients:{}\n",
                clients.connections(),
                node.settings.max_connections
            ),
        ),
        ("Persistence", "loading:0\n".to_owned()),
        ("Stats", format!("total_commands_processed:{}\n", clients.commands.get())),
        ("Replication", format!("role:{role}\n")),
        ("Cluster", "cluster_enabled:1\n".to_owned()),
        (
            "Keyspace",
            keys.filter(|(keys, _)| *keys > 0)
                .map(|(keys, _)| format!("db0:keys={keys}\n"))
                .unwrap_or_default(),
        ),
    ];
    let sections = sections
        .into_iter()
        .filter(|(title, _)| is_wanted(title))
        .map(|(title, text)| format!("# {title}\n{text}"));
    Reply::Text(sections.collect::<Vec<_>>().join("\n").replace('\n', "\r\n"))
}
