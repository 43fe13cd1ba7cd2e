//! One connection, from its first byte to its last.
//!
//! The loop parses every command that has arrived, queues those that name keys as jobs, runs the jobs, and writes all
//! the replies in the order of their commands. Only then does it read again.

use std::{collections::VecDeque, io, sync::Arc};

use bytes::Bytes;
use futures::FutureExt;
use prost::Message;
use shardwright_host::{net::Stream, offload_if_large};
use shardwright_replica::LevelTooLow;
use tokio_util::sync::CancellationToken;

use super::{
    clients::{Clients, MemoryUse},
    executor::{Access, Executor, Job, Outcome, common_slot},
    group_commands::GroupCommands,
    local,
    routing::{RouteWait, Routing},
    session::Session,
    socket::Socket,
    transaction::{Step, Transaction, once},
};
use crate::{
    commands::table::{self, Action, Control, Local, Spec},
    node::StoreNode,
    resp::{Frame, Parser, Reply},
};

/// The most commands that are queued before they are run.
const MAX_QUEUED: usize = 1024;
/// What a connection may send of one command before it has authenticated.
const MAX_UNAUTHENTICATED_BYTES: usize = 16 << 10;

/// What all of a node's connections share.
pub(crate) struct RedisServer {
    node: Arc<StoreNode>,
    pub clients: Clients,
    pub executor: Executor,
    group_commands: GroupCommands,
}

impl RedisServer {
    pub fn new(node: Arc<StoreNode>) -> Self {
        Self {
            clients: Clients::new(),
            executor: Executor::new(node.clone()),
            group_commands: GroupCommands::new(node.clone()),
            node,
        }
    }
}

/// A reply that has not been written yet.
enum PendingReply {
    Ready(Reply),
    /// It comes from the next job in the queue.
    FromJob,
}

struct Connection<'a> {
    server: &'a RedisServer,
    socket: Socket,
    parser: Parser,
    session: Session,
    memory: MemoryUse<'a>,
    jobs: VecDeque<Job>,
    /// The size of the jobs that are queued or running.
    job_bytes: usize,
    /// One for each command that has been parsed and not answered, in order.
    pending: VecDeque<PendingReply>,
}

/// Serves one client until it goes, or until it is idle after `stop`.
pub(crate) async fn serve(server: Arc<RedisServer>, stream: Box<dyn Stream>, stop: CancellationToken) {
    let mut connection = Connection {
        server: &server,
        socket: Socket::new(stream),
        parser: Parser::default(),
        session: Session::new(server.clients.next_id(), server.node.settings.password.is_none()),
        memory: MemoryUse::new(&server.clients),
        jobs: VecDeque::new(),
        job_bytes: 0,
        pending: VecDeque::new(),
    };
    if let Ok(closing_error) = connection.run(&stop).await {
        closing_error.into_iter().for_each(|error| connection.send(&Reply::Error(error)));
        connection.socket.close().await.ok();
    }
}

impl Connection<'_> {
    /// Returns when the connection should be closed, with the error to send first if there is one.
    async fn run(&mut self, stop: &CancellationToken) -> io::Result<Option<String>> {
        let mut stopped = std::pin::pin!(stop.cancelled());
        loop {
            let parsed = loop {
                match self.parser.next(&mut self.socket.input) {
                    Ok(Some(frame)) if !self.session.quit => self.accept(frame).await?,
                    parsed => break parsed,
                }
            };
            self.answer_pending().await?;
            let unparsed_bytes = self.parser.pending_bytes().max(self.socket.input.len());
            match parsed {
                _ if self.session.quit => return Ok(None),
                Err(error) => return Ok(Some(error.to_string())),
                _ if unparsed_bytes > MAX_UNAUTHENTICATED_BYTES && !self.session.authenticated => {
                    return Ok(Some("ERR Protocol error: unauthenticated bulk length".to_owned()));
                }
                _ if !self.fits_in_memory() => {
                    return Ok(Some("OOM the node's buffers for clients are full; try again".to_owned()));
                }
                _ => {}
            }
            if unparsed_bytes == 0 && !self.socket.is_busy {
                self.session.router.end_pipeline();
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

    /// Takes in one command: queues its job, or its reply if it needs no job.
    async fn accept(&mut self, frame: Frame) -> io::Result<()> {
        self.server.clients.commands.inc();
        let step = match self.check(frame) {
            Ok((spec, args)) => {
                if self.depends_on_earlier_commands(spec) {
                    self.answer_pending().await?;
                }
                self.dispatch(spec, args).await
            }
            Err(error) => Err(error),
        };
        let mut is_watch = false;
        let reply = match step {
            Ok(Step::Run(job)) => {
                is_watch = job.access == Access::Watch;
                self.job_bytes += job.request.encoded_len();
                self.jobs.push_back(job);
                PendingReply::FromJob
            }
            Ok(Step::Reply(reply)) => PendingReply::Ready(reply),
            Err(error) => {
                self.session.transaction.abort();
                PendingReply::Ready(error)
            }
        };
        self.pending.push_back(reply);
        if is_watch || self.pending.len() >= MAX_QUEUED { self.answer_pending().await } else { Ok(()) }
    }

    /// Looks the command up, and checks that this client may run it.
    fn check(&mut self, frame: Frame) -> Result<(&'static Spec, Vec<Bytes>), Reply> {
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
        let is_open_to_all =
            matches!(spec.action, Action::Local(Local::Auth | Local::Hello | Local::Quit | Local::Reset));
        if !self.session.authenticated && !is_open_to_all {
            return Err(Reply::error("NOAUTH Authentication required."));
        }
        self.check_level(spec, &args)?;
        if let Err(full) = self.server.node.replica.require_room()
            && spec.adds_data()
        {
            self.check_route(spec, &args)?;
            return Err(Reply::Error(format!("OOM {full}")));
        }
        Ok((spec, args))
    }

    /// The log would refuse such a command too, but with it the rest of its batch. A command for another group is
    /// redirected instead, because that group may be at a higher level.
    fn check_level(&mut self, spec: &Spec, args: &[Bytes]) -> Result<(), Reply> {
        let needed = spec.level_with(args);
        let current = self.server.node.replica.level();
        if needed <= current {
            return Ok(());
        }
        self.check_route(spec, args)?;
        Err(Reply::Error(format!("ERR {}", LevelTooLow { needed, current })))
    }

    /// Fails with a redirect if the command's keys are known to be served elsewhere.
    fn check_route(&mut self, spec: &Spec, args: &[Bytes]) -> Result<(), Reply> {
        let node = &self.server.node;
        if let Some(slot) = common_slot(spec.keys.of(args))?
            && let Routing::Refuse(error) =
                self.session.router.route(node, &node.published.latest().state, slot)
        {
            self.session.router.note_refusal(slot, &error);
            return Err(error);
        }
        Ok(())
    }

    /// Whether the command goes into the open transaction instead of running now.
    fn is_queued(&self, spec: &Spec) -> bool {
        let ends_transaction = matches!(
            spec.action,
            Action::Control(Control::Exec | Control::Discard) | Action::Local(Local::Quit | Local::Reset)
        );
        self.session.transaction.is_open() && !ends_transaction
    }

    /// Such a command sees what the jobs before it did, or changes how their replies are written.
    fn depends_on_earlier_commands(&self, spec: &Spec) -> bool {
        matches!(spec.action, Action::Group(_) | Action::Local(_) | Action::Control(Control::Watch))
            && !self.is_queued(spec)
    }

    async fn dispatch(&mut self, spec: &'static Spec, mut args: Vec<Bytes>) -> Result<Step, Reply> {
        if self.is_queued(spec) {
            return self.queue_in_transaction(spec, args).map(|()| Step::Reply(Reply::Status("QUEUED")));
        }
        let RedisServer { node, clients, group_commands, .. } = self.server;
        let session = &mut self.session;
        let job = |args: Vec<Bytes>, access| {
            let slot = common_slot(spec.keys.of(&args))?.unwrap_or(0);
            Ok(Step::Run(Job::new(slot, args, access)))
        };
        match spec.action {
            Action::Read(_) if spec.scans() => job(args, Access::Scan),
            Action::Read(_) => job(args, Access::Read),
            Action::Write(_) => job(args, Access::Write),
            Action::Group(command) => Ok(Step::Reply(group_commands.run(command, args).await)),
            Action::Local(command) => Ok(Step::Reply(local::run(node, clients, session, command, &args))),
            Action::Control(Control::Once) => once(args).map(Step::Run),
            Action::Control(Control::Watch) => session.transaction.watch(args.split_off(1)).map(Step::Run),
            Action::Control(Control::Multi) => {
                session.transaction.begin();
                Ok(Step::Reply(Reply::OK))
            }
            Action::Control(Control::Discard) => {
                session.transaction.discard().map(|()| Step::Reply(Reply::OK))
            }
            Action::Control(Control::Exec) => session
                .transaction
                .take()?
                .exec(|command, args| local::run(node, clients, session, command, args)),
        }
    }

    /// As in Redis Cluster, a command for another node is redirected when it is queued, and not only at EXEC.
    fn queue_in_transaction(&mut self, spec: &'static Spec, args: Vec<Bytes>) -> Result<(), Reply> {
        if matches!(spec.action, Action::Read(_) | Action::Write(_)) {
            self.check_route(spec, &args)?;
        }
        self.session.transaction.queue(spec, args)
    }

    /// Runs the queued jobs, and writes every pending reply to the output buffer.
    async fn answer_pending(&mut self) -> io::Result<()> {
        let mut wait = RouteWait::default();
        let mut outcomes = Vec::new().into_iter();
        while let Some(pending) = self.pending.pop_front() {
            if matches!(pending, PendingReply::FromJob) && outcomes.len() == 0 {
                self.keep_output_bounded().await?;
                let batch =
                    self.server.executor.run_batch(&mut self.jobs, &mut self.session.router, &mut wait);
                outcomes = batch.await.into_iter();
            }
            let reply = match pending {
                PendingReply::Ready(reply) => reply,
                PendingReply::FromJob => match outcomes.next().expect("a batch has at least one outcome") {
                    Outcome::Reply(reply) => reply,
                    Outcome::Watched(watches) => {
                        self.session.transaction.add_watches(watches);
                        Reply::OK
                    }
                },
            };
            self.send(&reply);
        }
        self.job_bytes = 0;
        self.keep_output_bounded().await
    }

    fn send(&mut self, reply: &Reply) {
        offload_if_large(reply.size(), || reply.encode(self.session.protocol, &mut self.socket.output));
    }

    /// Records the memory that this connection holds, and tells whether that fits in the node's budget.
    fn fits_in_memory(&mut self) -> bool {
        let request_bytes = self.parser.pending_bytes() + self.job_bytes + self.session.transaction.bytes();
        self.memory.set(request_bytes + self.socket.output.len())
    }

    /// When the node is short of memory, a client that leaves replies unread loses its connection.
    async fn keep_output_bounded(&mut self) -> io::Result<()> {
        if !self.fits_in_memory() && !self.socket.output.is_empty() {
            self.socket.drain(true).now_or_never().ok_or(io::ErrorKind::OutOfMemory)??;
        }
        self.socket.drain(false).await
    }
}
