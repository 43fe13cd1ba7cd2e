//! Whether a connection may run a command here and now.

use bytes::Bytes;
use shardwright_redis::{
    commands::table::{self, Action, Control, GroupCommand, Local, Spec},
    resp::{Frame, Reply},
};

use shardwright_replica::{Level, LevelTooLow};

use super::Connection;
use crate::{
    job::{check_level, common_slot},
    server::transaction::Transaction,
};

impl Connection<'_> {
    /// Looks the command up, and checks that this client may run it.
    pub(super) fn admit(&mut self, frame: Frame) -> Result<(&'static Spec, Vec<Bytes>), Reply> {
        let args = match frame {
            Frame::Command(args) => args,
            Frame::TooLarge(error) => return Err(Reply::error(error)),
        };
        let spec = table::resolve(&args).map_err(|error| {
            // A web page can make a browser send HTTP here, with commands in the body.
            self.session.quit |=
                [&b"post"[..], b"host:"].iter().any(|word| args[0].eq_ignore_ascii_case(word));
            if !args[0].eq_ignore_ascii_case(b"exec") {
                return Reply::Error(error);
            }
            self.session.transaction = Transaction::default();
            Reply::Error(error.replacen("ERR", "EXECABORT Transaction discarded because of:", 1))
        })?;
        if self.session.login.is_none()
            && !matches!(spec.action, Action::Local(Local::Auth | Local::Hello | Local::Quit | Local::Reset))
        {
            return Err(Reply::error("NOAUTH Authentication required."));
        }
        self.check_allowed(spec, &args)?;
        if self.session.is_only_subscriber()
            && !matches!(
                spec.action,
                Action::Subscription(_) | Action::Local(Local::Ping | Local::Quit | Local::Reset)
            )
        {
            return Err(Reply::Error(format!(
                "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context",
                spec.name
            )));
        }
        if let Err(full) = self.server.node.replica.require_room()
            && spec.adds_data()
        {
            self.check_route(spec, &args)?;
            return Err(Reply::Error(format!("OOM {full}")));
        }
        Ok((spec, args))
    }

    /// Fails if the user may not send the command, or if this store does not take it.
    fn check_allowed(&self, spec: &Spec, args: &[Bytes]) -> Result<(), Reply> {
        let (node, user) = (&self.server.node, self.session.login.as_ref().and_then(|it| it.user.as_ref()));
        if let Some(Err(error)) = user.map(|user| user.check(spec, args)) {
            node.counters.denied_commands.inc();
            return Err(Reply::Error(error));
        }
        let is_once = matches!(spec.action, Action::Control(Control::Once));
        let spec = if is_once { table::find(&args[3]).unwrap_or(spec) } else { spec };
        match (spec.action, node.replica.level()) {
            (Action::Group(GroupCommand::Swap), _) if !node.settings.standalone => {
                Err(Reply::error("ERR SWAPDB is not allowed in cluster mode"))
            }
            // An older leader would not hold the script to its user's rules.
            (Action::Eval(_), current) if user.is_some() && current < Level::THREE => Err(Reply::Error(
                format!("ERR for a user with rules, {}", LevelTooLow { needed: Level::THREE, current }),
            )),
            (_, current) => check_level(spec, current),
        }
    }

    /// Fails with a redirect if the command's keys are known to be served elsewhere in the cluster.
    pub(super) fn check_route(&mut self, spec: &Spec, args: &[Bytes]) -> Result<(), Reply> {
        let node = &self.server.node;
        if let Some(slot) = common_slot(self.session.database, spec.keys.of(args))?
            && !node.settings.standalone
            && let Some(error) =
                self.session.router.route(node, &node.published.latest().state, slot).refusal(slot)
        {
            self.session.router.note_refusal(slot, &error);
            return Err(error);
        }
        Ok(())
    }
}
