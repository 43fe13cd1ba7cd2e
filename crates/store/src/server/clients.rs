//! A node's Redis connections: who they are, and what they have done.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use shardwright_host::Reloadable;
use shardwright_redis::{
    commands::table::{COMMANDS, Spec},
    resp::Reply,
};
use tokio::{
    sync::{oneshot, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::login::Login;
use crate::{mailbox::Mailbox, node::StoreSettings};

pub(crate) struct Clients {
    by_id: Mutex<BTreeMap<u64, Arc<Client>>>,
    id_base: u64,
    last_id: AtomicU64,
    started: Instant,
    /// For each command of the table: its calls, and the microseconds spent running them.
    calls: Box<[[AtomicU64; 2]]>,
}

/// The two addresses of a connection.
#[derive(Default)]
pub(crate) struct Endpoints {
    pub client: String,
    pub server: String,
}

/// One connection, as the others see it.
pub(super) struct Client {
    pub id: u64,
    pub endpoints: Endpoints,
    pub connected: Instant,
    /// Cancelling it closes the connection, once the commands in flight are answered.
    pub stop: CancellationToken,
    pub mailbox: Arc<Mailbox>,
    pub details: Mutex<Details>,
}

#[derive(Default)]
pub(super) struct Details {
    pub name: String,
    /// Absent until it has authenticated.
    pub login: Option<Login>,
    pub library: String,
    pub library_version: String,
    /// While it waits in a blocking command, this ends the wait with an error, or with none as a timeout would.
    pub unblock: Option<oneshot::Sender<Option<Reply>>>,
    pub activity: Activity,
}

/// What a connection says of itself whenever it has caught up with its client.
#[derive(Default, Clone, Copy)]
pub(super) struct Activity {
    /// Since it connected.
    pub last_active: Duration,
    pub last_command: &'static str,
    pub commands: u64,
    pub database: u8,
    pub is_resp3: bool,
    /// Channels, patterns and shard channels.
    pub subscriptions: [usize; 3],
    pub queued: Option<usize>,
    pub watched: usize,
    pub input_bytes: usize,
    pub output_bytes: usize,
}

impl Client {
    pub fn is_subscriber(&self) -> bool {
        self.details.lock().activity.subscriptions != [0; 3]
    }
}

impl Clients {
    /// Ids count up from `id_base`.
    pub fn new(id_base: u64) -> Self {
        Self {
            id_base,
            by_id: Mutex::default(),
            last_id: AtomicU64::new(0),
            started: Instant::now(),
            calls: COMMANDS.iter().map(|_| Default::default()).collect(),
        }
    }

    pub fn connections(&self) -> usize {
        self.by_id.lock().len()
    }

    pub fn blocked(&self) -> usize {
        self.all().iter().filter(|client| client.details.lock().unblock.is_some()).count()
    }

    /// How many are connected, blocked and subscribed.
    pub(super) fn totals(&self) -> [usize; 3] {
        [self.connections(), self.blocked(), self.all().iter().filter(|it| it.is_subscriber()).count()]
    }

    /// How many there have ever been.
    pub(super) fn total_connections(&self) -> u64 {
        self.last_id.load(Relaxed)
    }

    pub(super) fn all(&self) -> Vec<Arc<Client>> {
        self.by_id.lock().values().cloned().collect()
    }

    pub(super) fn get(&self, id: u64) -> Option<Arc<Client>> {
        self.by_id.lock().get(&id).cloned()
    }

    /// Whenever passwords or users change, closes the connections whose password is gone or whose permissions differ.
    pub async fn close_revoked(&self, settings: &StoreSettings) -> Infallible {
        async fn changed<T>(setting: &mut Option<watch::Receiver<T>>) {
            match setting {
                Some(setting) => drop(setting.changed().await),
                None => pending().await,
            }
        }
        let mut passwords = settings.passwords.as_ref().map(Reloadable::subscribe);
        let mut users = settings.users.as_ref().map(Reloadable::subscribe);
        loop {
            tokio::select! {
                biased;
                () = changed(&mut passwords) => {}
                () = changed(&mut users) => {}
            }
            let is_revoked =
                |it: &Client| it.details.lock().login.as_ref().is_some_and(|it| !it.is_current(settings));
            self.all().iter().filter(|it| is_revoked(it)).for_each(|it| it.stop.cancel());
        }
    }

    /// How long clients have been served.
    pub fn uptime(&self) -> Duration {
        self.started.elapsed()
    }

    pub(super) fn count_call(&self, spec: &Spec, took: Duration) {
        if let Some([calls, micros]) = COMMANDS.element_offset(spec).map(|place| &self.calls[place]) {
            calls.fetch_add(1, Relaxed);
            micros.fetch_add(took.as_micros() as u64, Relaxed);
        }
    }

    /// Each command that has been called, how often, and the microseconds that this took.
    pub(super) fn calls(&self) -> impl Iterator<Item = (&'static str, u64, u64)> {
        let all = COMMANDS
            .iter()
            .zip(&self.calls)
            .map(|(spec, [calls, micros])| (spec.name, calls.load(Relaxed), micros.load(Relaxed)));
        all.filter(|(_, calls, _)| *calls > 0)
    }
}

/// A connection's place in the list.
pub(super) struct Seat<'a> {
    pub client: Arc<Client>,
    clients: &'a Clients,
}

impl<'a> Seat<'a> {
    pub fn new(clients: &'a Clients, endpoints: Endpoints, stop: CancellationToken) -> Self {
        let id = clients.id_base + clients.last_id.fetch_add(1, Relaxed) + 1;
        let client = Arc::new(Client {
            id,
            endpoints,
            connected: Instant::now(),
            stop,
            mailbox: Arc::default(),
            details: Mutex::default(),
        });
        clients.by_id.lock().insert(id, client.clone());
        Self { client, clients }
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.clients.by_id.lock().remove(&self.client.id);
    }
}
