//! A connection while it waits in a blocking command.

use std::{io, pin::pin, time::Duration};

use prost::Message;
use shardwright_redis::{commands::table::Spec, resp::Reply};
use tokio::{sync::oneshot, time::sleep};

use super::Connection;
use crate::{
    job::{Access, Job, Outcome},
    server::waiters::Exit,
};

impl Connection<'_> {
    /// `millis` is its timeout, or zero for none.
    pub(super) async fn block(&mut self, spec: &Spec, mut job: Job, millis: u64) -> io::Result<Reply> {
        let mut timed_out = pin!(sleep(Duration::from_millis(millis)));
        if let Err(error) = self.check_route(spec, &job.request.args) {
            return Ok(error);
        }
        if spec.awaited_type() == "stream" {
            // Its first try creates a consumer, or may read a great deal, so it is run as any other command is.
            match self.first_read(&mut job).await {
                Reply::NullArray => job.access = if job.may_write() { Access::Write } else { Access::Read },
                reply => return Ok(reply),
            }
        } else if let Some(outcome) = self.server.waiters.run_at_once(spec, &job).await {
            return Ok(self.answered(&job, outcome));
        } else if self.server.node.settings.standalone && !self.server.node.replica.status().is_leader() {
            // A key of the wrong type is an error only if it was there first, and this node may not have it yet.
            if let error @ Reply::Error(_) =
                self.run_alone(Job { access: Access::DryRun, ..job.clone() }).await
            {
                return Ok(error);
            }
        }

        self.room.release();
        let (server, client) = (self.server, self.session.client.clone());
        let mut place = server.waiters.join(spec, job.clone(), self.session.database);
        let (unblock, mut unblocked) = oneshot::channel();
        self.job_bytes = 2 * job.request.encoded_len();
        self.show_activity();
        client.details.lock().unblock = Some(unblock);
        let ending = loop {
            tokio::select! {
                biased;
                Ok(Exit::Answered(outcome)) = &mut place.exit => break Ending::Answered(outcome),
                Ok(error) = &mut unblocked => break Ending::Unblocked(error),
                () = &mut timed_out, if millis > 0 => break Ending::TimedOut,
                () = client.stop.cancelled() => break Ending::Closed,
                () = client.mailbox.wait(), if self.session.takes_messages() => if self.send_messages().is_err() { break Ending::Closed },
                // Later commands wait in the buffer.
                read = self.socket.read() => if !read? || !self.fits_in_memory() { break Ending::Closed },
            }
        };
        client.details.lock().unblock = None;
        self.session.quit |= matches!(ending, Ending::Closed);
        Ok(match ending {
            Ending::Answered(outcome) => self.answered(&job, *outcome),
            ending => match (place.leave().await, ending) {
                (Exit::Answered(outcome), _) => self.answered(&job, *outcome),
                (_, Ending::Unblocked(error)) => error.unwrap_or(Reply::NullArray),
                (exit, Ending::TimedOut) => self.last_try(job, matches!(exit, Exit::Waited)).await,
                _ => Reply::Several(Vec::new()),
            },
        })
    }

    fn answered(&mut self, job: &Job, Outcome { reply, room, .. }: Outcome) -> Reply {
        self.room.keep_for_reply(room);
        if matches!(&reply, Reply::Error(error) if error.starts_with("MOVED ")) {
            self.session.router.note_refusal(job.slot(), &reply);
        }
        reply
    }

    /// XREAD waits for what comes after the entries that there are now, so this fixes the ids in its arguments.
    async fn first_read(&mut self, job: &mut Job) -> Reply {
        if !job.may_write() && job.request.args.iter().any(|arg| arg == "$" || arg == "+") {
            job.request.args = match self.run_alone(Job { access: Access::StreamIds, ..job.clone() }).await {
                Reply::Array(args) => args
                    .into_iter()
                    .filter_map(|arg| if let Reply::Bulk(arg) = arg { Some(arg) } else { None })
                    .collect(),
                error => return error,
            };
        }
        self.run_alone(job.clone()).await
    }

    /// Only the leader can say that there is nothing to give. It says so without a write.
    async fn last_try(&mut self, job: Job, has_waited: bool) -> Reply {
        let mut reply = self.run_alone(Job { access: Access::DryRun, ..job.clone() }).await;
        if !reply.is_null() && !matches!(reply, Reply::Error(_)) {
            self.room.release();
            reply = match self.server.waiters.run_exactly_once(&job).await {
                Some(outcome) => self.conclude(outcome),
                None => self.run_alone(job).await,
            };
        }
        match reply {
            // A key that got another type during the wait is no error.
            Reply::Error(error) if has_waited && error.starts_with("WRONGTYPE") => Reply::NullArray,
            Reply::Null => Reply::NullArray,
            reply => reply,
        }
    }
}

enum Ending {
    Answered(Box<Outcome>),
    /// By CLIENT UNBLOCK.
    Unblocked(Option<Reply>),
    TimedOut,
    Closed,
}
