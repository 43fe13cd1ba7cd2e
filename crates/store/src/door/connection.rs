//! One connection, from its first byte to its last.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, atomic::Ordering},
};

use bytes::Bytes;
use futures::FutureExt;
use prost::Message;
use shardwright_host::{net::Stream, sized};
use tokio_util::sync::CancellationToken;

use super::{
    jobs::{Effect, Job},
    routing::Hold,
    session::{Queued, Session, Watched},
    shared::{Door, Share},
    socket::Socket,
    transaction::{common_slot, once},
};
use crate::{
    commands::table::{self, Control, Local, Run, Spec},
    limits::MAX_COMMAND_BYTES,
    resp::{Frame, Parser, Reply},
};

/// The most commands that are gathered before they are run.
const MAX_LOT: usize = 1024;
/// What a connection may send of one command before it has authenticated.
const MAX_UNAUTHENTICATED_BYTES: usize = 16 << 10;

struct Connection<'a> {
    door: &'a Door,
    socket: Socket,
    parser: Parser,
    session: Session,
    share: Share<'a>,
    jobs: VecDeque<Job>,
    /// The size of the commands that are gathered or running.
    job_bytes: usize,
    /// The replies that are owed, in order. `None` stands for that of the next job.
    owed: VecDeque<Option<Reply>>,
}

pub(crate) async fn serve(door: Arc<Door>, stream: Box<dyn Stream>, stop: CancellationToken) {
    let id = door.last_id.fetch_add(1, Ordering::Relaxed) + 1;
    let mut connection = Connection {
        door: &door,
        socket: Socket::new(stream),
        parser: Parser::default(),
        session: Session::new(id, door.settings.password.is_none()),
        share: Share::new(&door),
        jobs: VecDeque::new(),
        job_bytes: 0,
        owed: VecDeque::new(),
    };
    let served = match door.slots.try_acquire() {
        Ok(_slot) => connection.run(&stop).await,
        Err(_) => Ok(Some("ERR max number of clients reached".to_owned())),
    };
    if let Ok(last_word) = served {
        last_word.into_iter().for_each(|error| connection.send(&Reply::Error(error)));
        connection.socket.close().await.ok();
    }
}

impl Connection<'_> {
    /// Gives the error to close with, if there is one.
    async fn run(&mut self, stop: &CancellationToken) -> io::Result<Option<String>> {
        let mut stopped = std::pin::pin!(stop.cancelled());
        loop {
            let parsed = loop {
                match self.parser.next(&mut self.socket.input) {
                    Ok(Some(frame)) if !self.session.quit => self.take(frame).await?,
                    parsed => break parsed,
                }
            };
            self.settle().await?;
            let pending = self.parser.pending_bytes().max(self.socket.input.len());
            match parsed {
                _ if self.session.quit => return Ok(None),
                Err(error) => return Ok(Some(error.to_string())),
                _ if pending > MAX_UNAUTHENTICATED_BYTES && !self.session.authenticated => {
                    return Ok(Some("ERR Protocol error: unauthenticated bulk length".to_owned()));
                }
                _ if !self.account() => {
                    return Ok(Some("OOM the node's buffers for clients are full; try again".to_owned()));
                }
                _ => {}
            }
            if pending == 0 && !self.socket.is_busy {
                self.session.turned_away.clear();
            }
            let is_open = tokio::select! {
                biased;
                () = &mut stopped => false,
                read = self.socket.read() => read?,
            };
            if !is_open {
                return Ok(None);
            }
        }
    }

    /// Tells whether what this connection holds fits in the node's budget.
    fn account(&mut self) -> bool {
        let requests = self.parser.pending_bytes() + self.job_bytes + self.session.held_bytes();
        self.share.set(requests + self.socket.output.len())
    }

    fn send(&mut self, reply: &Reply) {
        sized(reply.size(), || reply.encode(self.session.protocol, &mut self.socket.output));
    }

    async fn take(&mut self, frame: Frame) -> io::Result<()> {
        self.door.commands.inc();
        let outcome = match self.admit(frame) {
            Ok((spec, args)) => self.dispatch(spec, args).await?,
            Err(error) => Err(self.session.reject(error)),
        };
        self.job_bytes += outcome.as_ref().map_or(0, |job| job.request.encoded_len());
        let is_watch = outcome.as_ref().is_ok_and(|job| job.effect == Effect::Watches);
        self.owed.push_back(outcome.map(|job| self.jobs.push_back(job)).err());
        if is_watch || self.owed.len() >= MAX_LOT { self.settle().await } else { Ok(()) }
    }

    fn admit(&mut self, frame: Frame) -> Result<(&'static Spec, Vec<Bytes>), Reply> {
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
            (self.session.queued, self.session.watched) = Default::default();
            Reply::Error(error.replacen("ERR", "EXECABORT Transaction discarded because of:", 1))
        })?;
        let is_open_to_all =
            matches!(spec.run, Run::Local(Local::Auth | Local::Hello | Local::Quit | Local::Reset));
        if self.session.authenticated || is_open_to_all {
            Ok((spec, args))
        } else {
            Err(Reply::error("NOAUTH Authentication required."))
        }
    }

    /// A job to run, or the reply.
    async fn dispatch(
        &mut self,
        spec: &'static Spec,
        mut args: Vec<Bytes>,
    ) -> io::Result<Result<Job, Reply>> {
        let acts_at_once = matches!(
            spec.run,
            Run::Control(Control::Exec | Control::Discard) | Run::Local(Local::Quit | Local::Reset)
        );
        if self.session.queued.is_some() && !acts_at_once {
            let queued = self.door.queue(&mut self.session, spec, args);
            return Ok(Err(
                queued.map_or_else(|error| self.session.reject(error), |()| Reply::Status("QUEUED"))
            ));
        }
        // These see, or change, what the commands before them did or how they are answered.
        if matches!(spec.run, Run::Group(_) | Run::Local(_) | Run::Control(Control::Watch)) {
            self.settle().await?;
        }
        let session = &mut self.session;
        let keyed = |args: Vec<Bytes>, effect| {
            Ok(Job::new(common_slot(spec.keys.of(&args))?.unwrap_or(0), args, effect))
        };
        Ok(match spec.run {
            Run::Read(_) => keyed(args, Effect::Reads),
            Run::Write(_) => keyed(args, Effect::Writes),
            Run::Group(command) => Err(self.door.group_command(command, &args).await),
            Run::Local(command) => Err(self.door.local(session, command, &args)),
            Run::Control(Control::Once) => once(args),
            Run::Control(Control::Exec) => self.door.exec(session),
            Run::Control(Control::Multi) => {
                session.queued = Some(Queued::default());
                Err(Reply::OK)
            }
            Run::Control(Control::Discard) if session.queued.is_none() => {
                Err(Reply::error("ERR DISCARD without MULTI"))
            }
            Run::Control(Control::Discard) => {
                (session.queued, session.watched) = (None, Watched::default());
                Err(Reply::OK)
            }
            Run::Control(Control::Watch) if session.watched.bytes > MAX_COMMAND_BYTES => {
                Err(Reply::error("ERR the watched keys are past the limit of 64 MiB"))
            }
            Run::Control(Control::Watch) => {
                args.remove(0);
                common_slot(args.iter()).map(|slot| Job::new(slot.unwrap_or(0), args, Effect::Watches))
            }
        })
    }

    /// Runs the gathered jobs, and writes every reply that is owed.
    async fn settle(&mut self) -> io::Result<()> {
        let (mut hold, mut replies) = (Hold::default(), Vec::new().into_iter());
        while let Some(owed) = self.owed.pop_front() {
            if owed.is_none() && replies.len() == 0 {
                self.keep_output_bounded().await?;
                replies = self.door.run_jobs(&mut self.session, &mut self.jobs, &mut hold).await.into_iter();
            }
            owed.or_else(|| replies.next()).iter().for_each(|reply| self.send(reply));
        }
        self.job_bytes = 0;
        self.keep_output_bounded().await
    }

    /// When the node is short of memory, a client that leaves replies unread loses its connection.
    async fn keep_output_bounded(&mut self) -> io::Result<()> {
        if !self.account() && !self.socket.output.is_empty() {
            self.socket.drain(true).now_or_never().ok_or(io::ErrorKind::OutOfMemory)??;
        }
        self.socket.drain(false).await
    }
}
