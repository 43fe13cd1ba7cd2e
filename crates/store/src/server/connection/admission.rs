//! Whether a connection may run a command here and now.

use bytes::Bytes;

use super::Connection;
use crate::{
    commands::table::{self, Action, Local, Spec},
    job::common_slot,
    resp::{Frame, Reply},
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
        if !self.session.authenticated
            && !matches!(spec.action, Action::Local(Local::Auth | Local::Hello | Local::Quit | Local::Reset))
        {
            return Err(Reply::error("NOAUTH Authentication required."));
        }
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
