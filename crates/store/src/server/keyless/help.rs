//! The HELP subcommands.

use shardwright_redis::{commands::args::word, resp::Reply};

const SUBCOMMANDS: [(&str, &[&str]); 14] = [
    ("acl", &["WHOAMI | USERS | LIST", "CAT [category]", "DRYRUN user command [argument ...]"]),
    (
        "client",
        &[
            "ID | GETNAME | SETNAME name | SETINFO LIB-NAME|LIB-VER text",
            "INFO | LIST [TYPE type] [ID id ...]",
            "KILL address | KILL [ID id] [ADDR address] [LADDR address] [TYPE type] [USER user] [MAXAGE seconds] [SKIPME yes|no]",
            "UNBLOCK id [TIMEOUT|ERROR]",
            "NO-EVICT on|off | NO-TOUCH on|off | IMPORT-SOURCE on|off",
            "TRACKING on|off [REDIRECT id] [BCAST] [PREFIX prefix ...] [OPTIN|OPTOUT] [NOLOOP]",
            "CACHING yes|no | GETREDIR | TRACKINGINFO",
        ],
    ),
    (
        "cluster",
        &[
            "INFO | MYID | NODES | SHARDS | SLOTS",
            "KEYSLOT key",
            "COUNTKEYSINSLOT slot",
            "GETKEYSINSLOT slot count",
        ],
    ),
    ("command", &["COUNT | LIST | INFO [command ...]", "GETKEYS command [argument ...]"]),
    (
        "config",
        &[
            "GET pattern [pattern ...]",
            "SET slowlog-log-slower-than|slowlog-max-len number",
            "SET notify-keyspace-events classes | SET import-mode yes|no",
        ],
    ),
    (
        "function",
        &[
            "LOAD [REPLACE] code | DELETE library | FLUSH [ASYNC|SYNC]",
            "LIST [LIBRARYNAME pattern] [WITHCODE]",
            "DUMP | RESTORE payload [FLUSH|APPEND|REPLACE]",
            "KILL",
        ],
    ),
    ("latency", &["LATEST | HISTORY event | HISTOGRAM [command ...] | RESET [event ...]"]),
    ("memory", &["USAGE key [SAMPLES count]"]),
    ("object", &["ENCODING key", "REFCOUNT key"]),
    (
        "pubsub",
        &[
            "CHANNELS [pattern] | SHARDCHANNELS [pattern]",
            "NUMSUB [channel ...] | SHARDNUMSUB [channel ...]",
            "NUMPAT",
        ],
    ),
    ("script", &["LOAD script", "EXISTS sha1 [sha1 ...]", "SHOW sha1", "FLUSH [ASYNC|SYNC]", "KILL"]),
    ("slowlog", &["GET [count]", "LEN", "RESET"]),
    (
        "xgroup",
        &[
            "CREATE key group id|$ [MKSTREAM] [ENTRIESREAD count]",
            "SETID key group id|$ [ENTRIESREAD count]",
            "DESTROY key group",
            "CREATECONSUMER key group consumer",
            "DELCONSUMER key group consumer",
        ],
    ),
    ("xinfo", &["STREAM key [FULL [COUNT count]]", "GROUPS key", "CONSUMERS key group"]),
];

pub(super) fn of(command: &[u8]) -> Reply {
    let name = word(command);
    let title = format!("{} <subcommand> [<arg> [value] [opt] ...]. Subcommands are:", name.to_uppercase());
    let lines =
        SUBCOMMANDS.iter().filter(|(it, _)| *it == name).flat_map(|(_, lines)| *lines).chain(&["HELP"]);
    Reply::array([Reply::Line(title.into())].into_iter().chain(lines.map(|line| Reply::Status(line))))
}

#[test]
fn every_command_with_subcommands_lists_them() {
    let mut names: Vec<_> = shardwright_redis::commands::table::COMMANDS
        .iter()
        .filter(|spec| spec.has_subcommands())
        .map(|spec| spec.name)
        .collect();
    names.sort_unstable();
    assert_eq!(names, SUBCOMMANDS.map(|(name, _)| name));
}
