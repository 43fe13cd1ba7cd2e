//! The commands about other clients, in a standalone store. Those clients may be on any node, so each node runs the
//! command on its own, and the replies are merged into the one that a single server would give.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use shardwright_redis::{
    commands::args::word,
    resp::{self, Reply},
};
use shardwright_replica::Level;

use super::{RedisServer, keyless};
use crate::{
    pb::{ClientQuery, peer_reply::Answer, peer_request::Call},
    peers::{call_peer, others},
};

const TIMEOUT: Duration = Duration::from_secs(1);
/// For a node that was down a moment ago.
const SHORT_TIMEOUT: Duration = Duration::from_millis(50);
const DEFAULT_SLOWLOG_ENTRIES: i64 = 10;

fn name(args: &[Bytes]) -> [String; 2] {
    [0, 1].map(|place| args.get(place).map(|arg| word(arg)).unwrap_or_default())
}

/// This node's part of a command that the client with id `asker` sent to another.
pub(crate) fn run_here(server: &RedisServer, asker: u64, args: &[Bytes]) -> Reply {
    match name(args).each_ref().map(String::as_str) {
        ["client", "list" | "kill" | "unblock"] => keyless::about_clients(&server.clients, asker, &args[1..]),
        ["slowlog", "get" | "len" | "reset"] => server.slowlog.command(&args[1..]),
        ["config", "set"] => keyless::config(server, &args[1..]),
        ["script" | "function", "kill"] if server.dispatcher.scripts().kill() => Ok(Reply::OK),
        ["info", _] => Ok(Reply::array(server.clients.totals())),
        _ => Err("ERR there is nothing to do here".to_owned()),
    }
    .unwrap_or_else(Reply::Error)
}

/// Adds the other nodes' parts to `own`, which is this node's reply to a command of any kind.
pub(super) async fn complete(server: &RedisServer, asker: u64, args: &[Bytes], own: Reply) -> Reply {
    let node = &server.node;
    if !node.settings.standalone || node.replica.level() < Level::THREE {
        return own;
    }
    let merge: fn(Reply, Reply) -> Reply = match (name(args).each_ref().map(String::as_str), &own) {
        (["client", "list" | "kill" | "unblock"] | ["slowlog", "get" | "len" | "reset"], _) => merged,
        (["config", "set"], _) => merged,
        (["script" | "function", "kill"], _) if args.len() == 2 => merged,
        (["info", _], Reply::Text(text)) if text.contains("# Clients") => with_clients_added,
        _ => return own,
    };
    let topology = node.published.latest().state.topology.clone();
    let asking = others(node, &topology).map(|(group, other)| {
        let call = Call::Clients(ClientQuery { client: asker, args: args.to_vec() });
        call_peer(node, group, &other.address, call, if other.up { TIMEOUT } else { SHORT_TIMEOUT })
    });
    let parts = join_all(asking).await.into_iter().filter_map(|answer| match answer {
        Ok(Ok(Answer::Reply(reply))) => Some(Reply::from(reply)),
        _ => None,
    });
    match parts.fold(own, merge) {
        // Only SLOWLOG GET gives an array.
        Reply::Array(mut entries) => {
            entries.sort_by_key(|entry| match entry {
                Reply::Array(fields) if let [Reply::Integer(id), ..] = fields[..] => -id,
                _ => 0,
            });
            let most = args.get(2).and_then(|count| resp::integer(count)).unwrap_or(DEFAULT_SLOWLOG_ENTRIES);
            entries.truncate(usize::try_from(most).unwrap_or(usize::MAX));
            Reply::Array(entries)
        }
        reply => reply,
    }
}

fn merged(ours: Reply, theirs: Reply) -> Reply {
    match (ours, theirs) {
        (Reply::Integer(ours), Reply::Integer(theirs)) => Reply::Integer(ours + theirs),
        // Text comes from another node in its verbatim form.
        (Reply::Text(ours), Reply::Verbatim(theirs)) => {
            Reply::Text(ours + &String::from_utf8_lossy(theirs.strip_prefix(b"txt:").unwrap_or_default()))
        }
        (Reply::Array(ours), Reply::Array(theirs)) => Reply::Array([ours, theirs].concat()),
        // The client or the script to stop was there.
        (Reply::Error(_), theirs) if !matches!(theirs, Reply::Error(_)) => theirs,
        (ours, _) => ours,
    }
}

/// Adds another node's totals to those in the text of INFO.
fn with_clients_added(info: Reply, totals: Reply) -> Reply {
    let (Reply::Text(text), Reply::Array(totals)) = (&info, totals) else { return info };
    let add = |line: &str| {
        let (field, own) = line.trim_end().split_once(':')?;
        let Reply::Integer(theirs) =
            totals.get(keyless::CLIENT_TOTALS.iter().position(|it| *it == field)?)?
        else {
            return None;
        };
        Some(format!("{field}:{}\r\n", own.parse::<i64>().ok()? + theirs))
    };
    Reply::Text(text.split_inclusive('\n').map(|line| add(line).unwrap_or_else(|| line.to_owned())).collect())
}
