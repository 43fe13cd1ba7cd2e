//! The settings that hold for a whole group. They go through the log as scripts do, so they outlast an election.

use bytes::Bytes;
use shardwright_redis::{commands::args::word, events::Classes, resp::Reply};
use shardwright_replica::{Level, LevelTooLow};

use super::Scripts;
use crate::pb::{Meta, ScriptChange};

const EVENTS: &str = "notify-keyspace-events";
const IMPORT_MODE: &str = "import-mode";

/// As CONFIG GET shows them.
pub(crate) fn group_settings(meta: &Meta) -> [(&'static str, String); 2] {
    [
        (EVENTS, Classes(meta.events).to_string()),
        (IMPORT_MODE, if meta.is_importing { "yes" } else { "no" }.to_owned()),
    ]
}

impl Scripts {
    /// Gives `None` unless `args` are a CONFIG SET of one of these.
    pub async fn configure(&self, args: &[Bytes]) -> Option<Reply> {
        let [_, subcommand, name, value] = args else { return None };
        let (name, mut change) = (word(name), ScriptChange::default());
        let failed = |why: &str| {
            Some(Reply::Error(format!(
                "ERR CONFIG SET failed (possibly related to argument '{name}') - {why}"
            )))
        };
        match (word(subcommand).as_str(), name.as_str(), word(value).as_str()) {
            ("set", EVENTS, _) => match Classes::parse(value) {
                Some(classes) => change.events = Some(classes.0),
                None => return failed("Invalid event class character. Use 'Ag$lshzxeKEtmdn'."),
            },
            ("set", IMPORT_MODE, answer @ ("yes" | "no")) => change.is_importing = Some(answer == "yes"),
            ("set", IMPORT_MODE, _) => return failed("argument must be 'yes' or 'no'"),
            _ => return None,
        }
        let current = self.node.replica.level();
        if current < Level::THREE {
            return failed(&LevelTooLow { needed: Level::THREE, current }.to_string());
        }
        let is_applied = || {
            let meta = self.node.published.latest().state.meta;
            change.events == Some(meta.events) || change.is_importing == Some(meta.is_importing)
        };
        Some(self.change(change.clone(), is_applied).await.map_or_else(|error| error, |()| Reply::OK))
    }
}
