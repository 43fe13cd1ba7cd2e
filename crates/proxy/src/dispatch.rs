//! Takes one request to the process that holds its shard: this worker's upstream, or another group's server.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Request, Response, StatusCode, request::Parts};
use http_body_util::BodyExt;
use hyper::{
    body::{Body as _, Incoming},
    upgrade::OnUpgrade,
};
use parking_lot::RwLock;
use prometheus_client::metrics::gauge::Gauge;
use shardwright_client::{Guard, Name, Route, Router, Worker};
use shardwright_host::net::Security;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout},
};
use tokio_util::task::TaskTracker;

use crate::{
    flights::{CUT_OFF, Direction, Flights, Guarded},
    headers::{self, Client, FORWARDED, Hop, RAN, YES},
    key::Key,
    outcome::{Metrics, Outcome, Refusal},
    pool::{CallError, Connection, Pool, Upstream},
    private_path::PrivatePath,
    relay::relay,
    replay::{Body, Payload, SHORT_BYTES},
};

/// The memory for requests that are held. Each counts for its buffers as well as its body, so about 8,000 fit.
pub(crate) const HELD_BYTES: usize = 128 << 20;
const BYTES_PER_REQUEST: usize = 16 << 10;
/// A shard that has had no holder for this long is not merely between two.
const NO_HOLDER_WAIT: Duration = Duration::from_secs(3);
/// How long a worker waits for a shard that is arriving, before it looks again or turns a forwarded request away.
const ARRIVAL_WAIT: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How often a request that waits for another group's answer checks that the group still holds the shard.
const HOLDER_CHECK: Duration = Duration::from_secs(1);

pub struct Settings {
    pub key: Key,
    pub router: Router,
    /// For this proxy's port, and for its calls to the groups' servers.
    pub security: Security,
    /// The longest that a request waits for its shard's holder.
    pub hold: Duration,
    /// How long a request may go on once its shard, or this proxy, has to go.
    pub stop_timeout: Duration,
    pub metrics: Metrics,
    /// Absent in a proxy that only routes.
    pub local: Option<Local>,
}

/// The shards that a restarted upstream has failed to acquire again, each with the reason. Nothing is sent to it for these.
pub type Unacquired = Arc<RwLock<BTreeMap<u32, String>>>;

/// The worker that a proxy is part of.
pub struct Local {
    pub group: Name,
    pub worker: Worker,
    pub upstream: Upstream,
    /// While this is false, nothing is sent to the upstream.
    pub is_up: Arc<AtomicBool>,
    pub unacquired: Unacquired,
    pub hooks: Option<PrivatePath>,
}

/// Each of the proxy's threads has one.
pub(crate) struct Dispatcher {
    pub settings: Arc<Settings>,
    pub room: Arc<Semaphore>,
    pub tasks: TaskTracker,
    upstream: Arc<Pool>,
    peers: Arc<Pool>,
    flights: Flights,
}

/// A request that has not run.
struct Call {
    head: Parts,
    payload: Payload,
    hop: Hop,
    key: Vec<u8>,
    upgrade: Option<OnUpgrade>,
}

type Answer = Result<(Outcome, Response<Body>), Refusal>;

/// A request's place among those that are held.
struct Held<'a> {
    since: Instant,
    gauge: &'a Gauge,
    _room: SemaphorePermit<'a>,
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.gauge.dec();
    }
}

impl Dispatcher {
    pub fn new(settings: Arc<Settings>, room: Arc<Semaphore>) -> Self {
        let (upstream, peers) = (Pool::new(Security::client(None)), Pool::new(settings.security.clone()));
        Self { settings, room, tasks: TaskTracker::new(), upstream, peers, flights: Flights::default() }
    }

    /// It never returns.
    pub async fn tidy(&self) {
        let stragglers =
            self.flights.cut_off_stragglers(self.settings.stop_timeout, &self.settings.metrics.cut);
        tokio::join!(stragglers, self.upstream.close_idle(), self.peers.close_idle());
    }

    pub async fn answer(&self, request: Request<Incoming>, client: &Client) -> Response<Body> {
        let (outcome, response) =
            self.dispatch(request, client).await.unwrap_or_else(|it| (it.0, it.into_response()));
        self.settings.metrics.count(outcome);
        response
    }

    fn read(&self, request: Request<Incoming>, client: &Client) -> Result<Call, Refusal> {
        let (mut head, body) = request.into_parts();
        let upgrade = head.extensions.remove::<OnUpgrade>();
        let hop =
            headers::accept(&mut head, client).map_err(|it| Refusal(Outcome::Invalid, it.to_owned()))?;
        if let Some(hooks) =
            self.settings.local.as_ref().and_then(|it| it.hooks.as_ref()).filter(|it| it.covers(&head))
        {
            return Err(Refusal(Outcome::Forbidden, format!("only the worker may call {hooks}")));
        }
        let key = self.settings.key.of(&head).map_err(|reason| Refusal(Outcome::Invalid, reason))?;
        Ok(Call {
            head,
            payload: Payload::new(body),
            hop,
            key,
            upgrade: upgrade.filter(|_| hop.is_websocket),
        })
    }

    async fn dispatch(&self, request: Request<Incoming>, client: &Client) -> Answer {
        let call = self.read(request, client)?;
        match self.admit(&call, Duration::ZERO).await {
            Some((guard, connection)) => self.serve(call, guard, connection).await,
            None if call.hop.is_forwarded => Box::pin(self.serve_or_turn_away(call)).await,
            None => Box::pin(self.route(call)).await,
        }
    }

    /// A guard, and a connection to the upstream. It waits for a shard that is arriving.
    async fn admit(&self, call: &Call, wait: Duration) -> Option<(Guard, Connection)> {
        let Local { worker, upstream, is_up, unacquired, .. } = self.settings.local.as_ref()?;
        let guard = if wait.is_zero() {
            worker.guard_key(&call.key)
        } else {
            Box::pin(worker.wait_guard(&call.key, wait)).await
        };
        let guard =
            guard.ok().filter(|it| is_up.load(Relaxed) && !unacquired.read().contains_key(&it.shard()))?;
        let is_http2 = (upstream.is_http2 || call.hop.is_grpc) && !call.hop.is_websocket;
        let connection = self.upstream.connect(&upstream.address, is_http2).await.ok()?;
        guard.is_valid().then_some((guard, connection))
    }

    async fn serve(
        &self,
        Call { mut head, payload, hop, upgrade, .. }: Call,
        guard: Guard,
        mut connection: Connection,
    ) -> Answer {
        headers::set_shard(&mut head.headers, guard.shard(), guard.epoch());
        let (flight, mut body) = (self.flights.start(guard), payload.into_body());
        if !body.is_end_stream() {
            body = Guarded { body, flight: Some(flight.clone()), direction: Direction::Request, _held: () }
                .boxed_unsync();
        }
        let response = match flight.unless_cut(connection.send(Request::from_parts(head, body))).await {
            Some(Ok(response)) => response,
            Some(Err(error @ CallError::NotSent(_))) => {
                return Err(unavailable(format!("the upstream is down: {error}")));
            }
            Some(Err(error)) => {
                return Err(Refusal::unknown(format!("the upstream did not answer: {error}")));
            }
            None => return Err(Refusal::unknown(CUT_OFF)),
        };
        let mut response = relay(response, connection, Some(flight), upgrade, &self.tasks)?;
        if hop.is_forwarded && response.status() == StatusCode::MISDIRECTED_REQUEST {
            response.headers_mut().insert(&RAN, YES);
        }
        Ok((Outcome::Served, response))
    }

    async fn serve_or_turn_away(&self, call: Call) -> Answer {
        if let Some((guard, connection)) = self.admit(&call, ARRIVAL_WAIT).await {
            return self.serve(call, guard, connection).await;
        }
        // Closing a connection with a body unread could destroy the answer on its way.
        if !call.hop.expects_continue && !call.hop.is_grpc {
            let (mut body, mut bytes) = (call.payload.into_body(), 0);
            while bytes <= SHORT_BYTES
                && let Some(Ok(frame)) = body.frame().await
            {
                bytes += frame.data_ref().map_or(0, |data| data.len());
            }
        }
        Err(Refusal(
            Outcome::Misdirected,
            "this worker does not serve the key's shard; the request did not run".to_owned(),
        ))
    }

    /// Tries the shard's holder until one takes the request.
    async fn route(&self, mut call: Call) -> Answer {
        let Settings { router, hold, metrics, local, .. } = &*self.settings;
        let (mut router, mut held, mut pause) = (router.clone(), None::<Held<'_>>, FIRST_PAUSE);
        let mut had_holder_at = Instant::now();
        for attempt in 0.. {
            let route =
                router.try_route(&call.key).map_err(|error| Refusal(Outcome::NotFound, error.message))?;
            let is_own = local.as_ref().is_some_and(|it| route.holder.as_ref() == Some(&it.group));
            // This worker may have heard of its shard before its router has.
            if (is_own || attempt > 0)
                && let Some((guard, connection)) =
                    self.admit(&call, if is_own { ARRIVAL_WAIT } else { Duration::ZERO }).await
            {
                drop(held);
                return self.serve(call, guard, connection).await;
            }
            let obstacle = match (&route.holder, route.servers.get(attempt % route.servers.len().max(1))) {
                (None, _) => "has no holder".to_owned(),
                (Some(holder), _) if is_own => {
                    format!("is with this worker, {holder}, which cannot serve it now")
                }
                (Some(holder), None) => format!("is with {holder}, which has no address"),
                (Some(holder), Some(server)) => match self.forward(&mut call, &route, server).await? {
                    Ok(response) => return Ok((Outcome::Forwarded, response)),
                    Err(cause) => {
                        metrics.resent.inc();
                        format!("is with {holder}, at {server}: {cause}")
                    }
                },
            };
            if route.holder.is_some() {
                had_holder_at = Instant::now();
            }
            let bytes = call.payload.kept_bytes().ok_or_else(|| {
                unavailable("the shard moved, and the body is too long to send again".to_owned())
            })?;
            let since = match &held {
                Some(held) => held.since,
                None => held.insert(self.hold(bytes)?).since,
            };
            if since.elapsed() >= *hold || had_holder_at.elapsed() >= NO_HOLDER_WAIT {
                return Err(unavailable(format!(
                    "shard {} {obstacle}",
                    route.name.map_or(route.shard.to_string(), |it| it.to_string())
                )));
            }
            timeout(pause, router.changed()).await.ok();
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
        unreachable!("it returns in time")
    }

    fn hold(&self, bytes: usize) -> Result<Held<'_>, Refusal> {
        let room = self.room.try_acquire_many((BYTES_PER_REQUEST + bytes) as u32);
        let _room = room.map_err(|_| {
            Refusal(
                Outcome::Overloaded,
                "too many requests are waiting for their shards; this one did not run".to_owned(),
            )
        })?;
        self.settings.metrics.held.inc();
        Ok(Held { since: Instant::now(), gauge: &self.settings.metrics.held, _room })
    }

    /// The inner error says why the request certainly did not run.
    async fn forward(
        &self,
        call: &mut Call,
        route: &Route,
        server: &str,
    ) -> Result<Result<Response<Body>, String>, Refusal> {
        let mut connection = match self.peers.connect(&server.into(), call.hop.is_grpc).await {
            Ok(connection) => connection,
            Err(error) => return Ok(Err(error.to_string())),
        };
        let mut head = call.head.clone();
        head.headers.insert(&FORWARDED, YES);
        headers::set_shard(&mut head.headers, route.shard, route.epoch);
        let sent = {
            let mut sending = pin!(connection.send(call.payload.lend(head, call.hop.is_grpc)));
            // A holder that hands the shard on answers first. One that has lost it without answering is suspended, or cut off.
            let mut has_lost_it = false;
            loop {
                match timeout(HOLDER_CHECK, &mut sending).await {
                    Ok(sent) => break sent,
                    Err(_) if has_lost_it => {
                        return Err(Refusal::unknown(format!("{server} lost the shard without answering")));
                    }
                    Err(_) => {
                        has_lost_it =
                            route.epoch > 0 && self.settings.router.route(&call.key).holder != route.holder
                    }
                }
            }
        };
        match sent {
            Ok(response)
                if response.status() == StatusCode::MISDIRECTED_REQUEST
                    && !response.headers().contains_key(&RAN) =>
            {
                Ok(Err("it does not serve it now".to_owned()))
            }
            Ok(response) => relay(response, connection, None, call.upgrade.take(), &self.tasks).map(Ok),
            Err(error @ CallError::NotSent(_)) => Ok(Err(error.to_string())),
            Err(error) => Err(Refusal::unknown(format!("{server} did not answer: {error}"))),
        }
    }
}

fn unavailable(cause: String) -> Refusal {
    Refusal(Outcome::Unavailable, format!("{cause}; the request did not run"))
}
