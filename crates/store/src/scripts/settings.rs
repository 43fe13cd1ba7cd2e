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

/// Whether `args` are a CONFIG SET of one of these.
pub(crate) fn is_group_setting(args: &[Bytes]) -> bool {
    matches!(args, [command, set, name, _] if word(command) == "config" && word(set) == "set" && [EVENTS, IMPORT_MODE].contains(&&*word(name)))
}

impl Scripts {
    pub(super) async fn configure(&self, name: &Bytes, value: &Bytes) -> Result<Reply, Reply> {
        let (name, mut change) = (word(name), ScriptChange::default());
        let failed = |why: &str| {
            Err(Reply::Error(format!(
                "ERR CONFIG SET failed (possibly related to argument '{name}') - {why}"
            )))
        };
        match (name.as_str(), word(value).as_str()) {
            (EVENTS, _) => match Classes::parse(value) {
                Some(classes) => change.events = Some(classes.0),
                None => return failed("Invalid event class character. Use 'Ag$lshzxeKEtmdn'."),
            },
            (_, answer @ ("yes" | "no")) => change.is_importing = Some(answer == "yes"),
            _ => return failed("argument must be 'yes' or 'no'"),
        }
        let current = self.node.replica.level();
        if current < Level::THREE {
            return failed(&LevelTooLow { needed: Level::THREE, current }.to_string());
        }
        let is_applied = || {
            let meta = self.node.published.latest().state.meta;
            change.events == Some(meta.events) || change.is_importing == Some(meta.is_importing)
        };
        self.change(change.clone(), is_applied).await.map(|()| Reply::OK)
    }
}
