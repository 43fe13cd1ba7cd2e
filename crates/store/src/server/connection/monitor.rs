//! Shows a connection's commands to whoever has sent MONITOR, and logs its flushes.

use std::fmt::Write;

use bytes::Bytes;
use shardwright_redis::commands::{
    args::word,
    table::{Action, GroupCommand, Local, Spec},
};

use super::Connection;
use crate::{job::log_flush, pb::publications::Publication};

/// A line is cut short after this.
const MAX_LINE_BYTES: usize = 16 << 10;

impl Connection<'_> {
    pub(super) fn announce(&self, spec: &Spec, args: &[Bytes]) {
        let (server, client) = (self.server, &self.session.client);
        if matches!(spec.action, Action::Group(GroupCommand::Flush | GroupCommand::Swap)) {
            log_flush(spec, self.session.database, &self.session.caller());
        }
        let is_shown = || !spec.is_in_category(&args.get(1).map(|it| word(it)).unwrap_or_default(), "admin");
        if !server.hub.is_monitored() || !is_shown() {
            return;
        }
        let (now, database) = (server.node.replica.now(), self.session.database.unwrap_or(0));
        let mut line =
            format!("{}.{:06} [{database} {}]", now / 1000, now % 1000 * 1000, client.endpoints.client);
        let has_password = matches!(spec.action, Action::Local(Local::Auth | Local::Hello));
        for (place, arg) in args.iter().enumerate() {
            let Some(room) = MAX_LINE_BYTES.checked_sub(line.len()) else {
                line += " \"...\"";
                break;
            };
            let shown = if has_password && place > 0 { b"(redacted)" } else { &arg[..arg.len().min(room)] };
            write!(line, " \"{}\"", shown.escape_ascii().to_string().replace("\\'", "'")).ok();
        }
        server.hub.publish(Publication { payload: line.into(), is_for_monitors: true, ..Default::default() });
    }
}
