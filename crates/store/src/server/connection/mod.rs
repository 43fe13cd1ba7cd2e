//! One connection, from its first byte to its last.
//!
//! The loop parses every command that has arrived, queues those that name keys as jobs, runs the jobs, and writes all
//! the replies in the order of their commands. Only then does it read again.

mod admission;
mod blocking;
mod dispatch;
mod export;
mod memory;
mod monitor;
mod room;
mod subscriptions;

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use prost::Message;
use shardwright_host::{net::Stream, offload_if_large};
use shardwright_redis::{
    commands::table::{Spec, Topic},
    resp::{Parser, Protocol, Reply},
};
use tokio_util::sync::CancellationToken;

use self::room::Room;
use super::{
    RedisServer,
    clients::{Activity, Endpoints, Seat},
    routing::{RouteWait, without_clusterdown},
    session::Session,
    socket::Socket,
};
use crate::{
    client_memory::Share,
    job::{Job, Outcome},
};

/// The most commands that are queued before they are run.
const MAX_QUEUED: usize = 1024;
/// What a connection may send of one command before it has authenticated.
const MAX_UNAUTHENTICATED_BYTES: usize = 16 << 10;

/// A reply that has not been written yet.
enum PendingReply {
    Ready(Reply),
    /// It comes from the next job in the queue, which is a call of this command.
    FromJob(&'static Spec),
}

struct Connection<'a> {
    server: &'a RedisServer,
    socket: Socket,
    parser: Parser,
    session: Session<'a>,
    _seat: Seat<'a>,
    memory: Share<'a>,
    room: Room,
    jobs: VecDeque<Job>,
    /// The size of the jobs that are queued or running.
    job_bytes: usize,
    /// One for each command that has been parsed and not answered, in order.
    pending: VecDeque<PendingReply>,
    last_command: &'static str,
    commands: u64,
}

/// Serves one client until it goes, or until it is idle after `stop`.
pub(crate) async fn serve(
    server: Arc<RedisServer>,
    stream: Box<dyn Stream>,
    endpoints: Endpoints,
    stop: CancellationToken,
) {
    let stop = stop.child_token();
    let seat = Seat::new(&server.clients, endpoints, stop.clone());
    let mut connection = Connection {
        server: &server,
        socket: Socket::new(stream),
        parser: Parser::default(),
        session: Session::new(seat.client.clone(), &server.node, &server.hub),
        _seat: seat,
        memory: server.node.client_memory.share(),
        room: Room::default(),
        jobs: VecDeque::new(),
        job_bytes: 0,
        pending: VecDeque::new(),
        last_command: "NULL",
        commands: 0,
    };
    if let Ok(closing_error) = connection.run(&stop).await {
        connection.room.release();
        closing_error.into_iter().for_each(|error| connection.send(&Reply::Error(error)));
        connection.socket.close().await.ok();
    }
    let client = connection.session.client.id;
    drop(connection);
    server.node.published.tracked.note_gone(client);
}

impl Connection<'_> {
    /// Returns when the connection should be closed, with the error to send first if there is one.
    async fn run(&mut self, stop: &CancellationToken) -> io::Result<Option<String>> {
        let mut stopped = std::pin::pin!(stop.cancelled());
        let mut routing = self.server.node.published.routing.subscribe();
        loop {
            let parsed = loop {
                match self.parser.next(&mut self.socket.input) {
                    Ok(Some(frame)) if !self.session.quit => self.accept(frame).await?,
                    parsed => break parsed,
                }
            };
            self.answer_pending().await?;
            if std::mem::take(&mut self.session.has_published) {
                self.server.hub.links.wait_for_room().await;
            }
            let unparsed_bytes = self.unparsed_bytes();
            match parsed {
                _ if self.session.quit => return Ok(None),
                Err(error) => return Ok(Some(error.to_string())),
                _ if unparsed_bytes > MAX_UNAUTHENTICATED_BYTES && self.session.login.is_none() => {
                    return Ok(Some("ERR Protocol error: unauthenticated bulk length".to_owned()));
                }
                _ => {}
            }
            if self.room.is_needed_for(&self.parser, &self.server.node.client_memory) {
                let waiting = Box::pin(stop.run_until_cancelled(self.wait_for_room()));
                let Some(()) = waiting.await.transpose()? else { return Ok(None) };
            }
            if !self.fits_in_memory() {
                return Ok(Some("OOM the node's buffers for clients are full; try again".to_owned()));
            }
            if unparsed_bytes == 0 && !self.socket.is_busy {
                self.session.router.end_pipeline();
            }
            self.show_activity();
            loop {
                let subscriber = &self.session.subscriber;
                tokio::select! {
                    biased;
                    () = &mut stopped => return Ok(None),
                    read = self.socket.read() => if read? { break } else { return Ok(None) },
                    () = self.session.client.mailbox.wait(), if self.session.takes_messages() => self.send_messages()?,
                    () = self.room.lapse() => {}
                    _ = routing.changed(), if !subscriber.names(Topic::ShardChannel).is_empty() => self.end_moved_subscriptions()?,
                }
            }
            if self.session.takes_messages() {
                self.send_messages()?;
            }
        }
    }

    fn queue_job(&mut self, spec: &'static Spec, mut job: Job) {
        self.session.prepare(&mut job);
        self.job_bytes += job.request.encoded_len();
        self.jobs.push_back(job);
        self.pending.push_back(PendingReply::FromJob(spec));
    }

    /// Runs the queued jobs, and writes every pending reply to the output buffer.
    async fn answer_pending(&mut self) -> io::Result<()> {
        let mut wait = RouteWait::new(&self.server.node);
        let mut outcomes = Vec::new().into_iter();
        while let Some(pending) = self.pending.pop_front() {
            let (mut reply, slot) = match pending {
                PendingReply::Ready(reply) => (reply, None),
                PendingReply::FromJob(spec) => {
                    if outcomes.len() == 0 {
                        self.prepare_for_replies().await?;
                        outcomes = self
                            .server
                            .dispatcher
                            .run_batch(&mut self.jobs, &mut self.session.router, &mut wait)
                            .await
                            .into_iter();
                    }
                    let (job, outcome) =
                        self.jobs.pop_front().zip(outcomes.next()).expect("a batch has at least one outcome");
                    self.note_call(spec, &job.request.args, outcome.took);
                    (self.conclude(outcome), Some(job.slot()))
                }
            };
            if let Reply::Error(error) = &mut reply {
                without_clusterdown(&self.server.node, &self.session.client, slot, error);
                self.server.node.counters.error_replies.inc();
                self.server.statistics.count_error(error);
            }
            self.send(&reply);
        }
        self.job_bytes = 0;
        self.room.note_answered(self.socket.output.is_empty());
        self.keep_output_bounded().await
    }

    /// Runs a job now, for a command that needs its reply to go on. Nothing may be pending.
    async fn run_alone(&mut self, job: Job) -> Reply {
        self.run_timed(job).await.0
    }

    /// The same, with the time that it took.
    async fn run_timed(&mut self, mut job: Job) -> (Reply, Duration) {
        self.room.release();
        self.session.prepare(&mut job);
        let (mut jobs, mut wait) = ([job].into(), RouteWait::new(&self.server.node));
        let outcome = self
            .server
            .dispatcher
            .run_batch(&mut jobs, &mut self.session.router, &mut wait)
            .await
            .swap_remove(0);
        let took = outcome.took;
        (self.conclude(outcome), took)
    }

    fn conclude(
        &mut self,
        Outcome { reply, watches, publications, has_published, room, .. }: Outcome,
    ) -> Reply {
        self.room.keep_for_reply(room);
        self.session.transaction.add_watches(watches);
        self.session.has_published |= has_published || !publications.is_empty();
        publications.into_iter().for_each(|publication| _ = self.server.hub.publish(publication));
        reply
    }

    fn note_call(&self, spec: &Spec, args: &[bytes::Bytes], took: Duration) {
        self.server.clients.count_call(spec, took);
        self.server.slowlog.note(&self.session.client, spec, args, took, || self.server.node.replica.now());
    }

    /// For CLIENT LIST.
    fn show_activity(&self) {
        let Session { client, database, protocol, subscriber, transaction, .. } = &self.session;
        let (queued, watched) = transaction.counts();
        client.details.lock().activity = Activity {
            last_active: client.connected.elapsed(),
            last_command: self.last_command,
            commands: self.commands,
            database: database.unwrap_or(0),
            is_resp3: *protocol == Protocol::Resp3,
            subscriptions: [Topic::Channel, Topic::Pattern, Topic::ShardChannel]
                .map(|topic| subscriber.names(topic).len()),
            queued,
            watched,
            input_bytes: self.unparsed_bytes(),
            output_bytes: self.socket.output.len(),
        };
    }

    fn send(&mut self, reply: &Reply) {
        offload_if_large(reply.size(), || reply.encode(self.session.protocol, &mut self.socket.output));
    }
}
