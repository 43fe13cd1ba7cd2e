//! What a connection remembers between commands.

use std::sync::Arc;

use shardwright_redis::resp::Protocol;
use shardwright_replica::Level;

use super::{
    clients::Client,
    login::{DEFAULT_USER, Login},
    routing::Router,
    tracking::Tracking,
    transaction::Transaction,
};
use crate::{
    job::{Access, Job},
    node::StoreNode,
    pb::Caller,
    pubsub::{Hub, Subscriber},
};

pub(super) struct Session<'a> {
    node: &'a StoreNode,
    pub client: Arc<Client>,
    pub protocol: Protocol,
    /// Absent until it has authenticated.
    pub login: Option<Login>,
    /// Only a standalone store has databases.
    pub database: Option<u8>,
    pub transaction: Transaction,
    pub router: Router,
    pub subscriber: Subscriber<'a>,
    pub tracking: Tracking<'a>,
    /// It has sent CLIENT IMPORT-SOURCE ON.
    pub is_import: bool,
    /// It has said that it wants only an RDB file from SYNC.
    pub wants_file: bool,
    /// It has published since it last waited for other nodes to keep up.
    pub has_published: bool,
    /// The connection closes once its replies are sent.
    pub quit: bool,
}

impl<'a> Session<'a> {
    pub fn new(client: Arc<Client>, node: &'a StoreNode, hub: &'a Hub) -> Self {
        let mut session = Self {
            node,
            protocol: Protocol::Resp2,
            login: None,
            database: node.settings.standalone.then_some(0),
            transaction: Transaction::default(),
            router: Router::default(),
            subscriber: Subscriber::new(hub, client.id, client.mailbox.clone()),
            tracking: Tracking::new(node, client.id),
            is_import: false,
            wants_file: false,
            has_published: false,
            quit: false,
            client,
        };
        session.client.details.lock().login = None;
        session.log_in(DEFAULT_USER.as_bytes(), b"");
        session
    }

    /// If it fails, the connection stays who it was.
    pub fn log_in(&mut self, name: &[u8], password: &[u8]) -> bool {
        // Locked first, so that a reload either refuses this password or finds it here.
        let mut details = self.client.details.lock();
        let Some(login) = Login::attempt(&self.node.settings, name, password) else { return false };
        (details.login, self.login) = (Some(login.clone()), Some(login));
        true
    }

    pub fn caller(&self) -> Caller {
        let (name, user) =
            self.login.as_ref().map(|it| (it.name.clone(), it.user.as_ref())).unwrap_or_default();
        let permissions = user.map(|user| user.permissions()).unwrap_or_default();
        Caller { user: name, address: self.client.endpoints.client.clone(), permissions }
    }

    /// Call this just before a job runs. It gives the job what the leader must know of this connection.
    pub fn prepare(&self, job: &mut Job) {
        self.tracking.note(job);
        job.request.is_import = self.is_import;
        if job.access == Access::Script && self.node.replica.level() >= Level::THREE {
            job.request.caller = Some(self.caller().into());
        }
    }

    /// In RESP2 a reply cannot be told from a message, so a subscriber may send only a few commands.
    pub fn is_only_subscriber(&self) -> bool {
        self.protocol == Protocol::Resp2 && self.subscriber.is_active()
    }

    /// Whether it can be sent what it has not asked for.
    pub fn takes_messages(&self) -> bool {
        self.protocol == Protocol::Resp3 || self.subscriber.is_active()
    }
}
