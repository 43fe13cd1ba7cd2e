//! The keys that this node's clients have in their caches.
//!
//! Every node applies every change, so each tells its own clients. A key is noted before its read starts, and a
//! connection sends its invalidations only after its replies. So no client keeps a value whose change it will not hear of.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::Mutex;
use shardwright_redis::resp::Reply;

use crate::mailbox::Mailbox;

/// Beyond this, every cache is flushed and the table starts afresh.
const MAX_TABLE_BYTES: usize = 64 << 20;
/// What each client's interest in a key counts for, beside the key.
const ENTRY_BYTES: usize = 128;
pub(crate) const INVALIDATE: &str = "invalidate";
pub(crate) const REDIRECT_BROKEN: &str = "tracking-redir-broken";

#[derive(Default)]
pub(crate) struct TrackedKeys(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// By id: where its invalidations go.
    clients: BTreeMap<u64, Arc<Mailbox>>,
    /// By the id of a client whose invalidations go to another: that one's id, and its own mailbox.
    redirects: BTreeMap<u64, (u64, Arc<Mailbox>)>,
    /// Of the clients in broadcast mode. Only these cost anything when a key that nobody has read changes.
    prefixes: BTreeMap<u64, Vec<Bytes>>,
    readers: BTreeMap<Bytes, BTreeSet<u64>>,
    bytes: usize,
    /// This node may be missing changes.
    is_out_of_touch: bool,
}

fn message(keys: Reply) -> Reply {
    Reply::Push(vec![INVALIDATE.into(), keys])
}

fn has_any(key: &[u8], prefixes: &[Bytes]) -> bool {
    prefixes.iter().any(|it| key.starts_with(it))
}

impl Table {
    fn tell(&self, client: u64, keys: Vec<Bytes>) {
        if let Some(mailbox) = self.clients.get(&client).filter(|_| !keys.is_empty()) {
            mailbox.put(&message(Reply::array(keys)));
        }
    }

    fn flush(&mut self) {
        (self.readers, self.bytes) = Default::default();
        self.clients.values().for_each(|mailbox| mailbox.put(&message(Reply::Null)));
    }
}

impl TrackedKeys {
    /// `redirect` is the id and the mailbox of another client that gets its invalidations.
    pub fn start(
        &self,
        client: u64,
        own: Arc<Mailbox>,
        redirect: Option<(u64, Arc<Mailbox>)>,
        prefixes: Vec<Bytes>,
    ) {
        let table = &mut *self.0.lock();
        table.redirects.remove(&client);
        table.redirects.extend(redirect.as_ref().map(|(id, _)| (client, (*id, own.clone()))));
        table.clients.insert(client, redirect.map_or(own, |(_, mailbox)| mailbox));
        table.prefixes.extend((!prefixes.is_empty()).then_some((client, prefixes)));
    }

    pub fn stop(&self, client: u64) {
        let table = &mut *self.0.lock();
        table.prefixes.remove(&client);
        table.redirects.remove(&client);
        if table.clients.remove(&client).is_some() && table.clients.is_empty() {
            table.flush();
        }
    }

    /// Warns those whose invalidations went to a client that has disconnected.
    pub fn note_gone(&self, client: u64) {
        for (_, (_, mailbox)) in self.0.lock().redirects.extract_if(.., |_, (target, _)| *target == client) {
            mailbox.put(&Reply::Push(vec![REDIRECT_BROKEN.into(), Reply::Integer(client as i64)]));
        }
    }

    /// How many clients track keys, and how many keys they do.
    pub fn totals(&self) -> (usize, usize) {
        let table = self.0.lock();
        (table.clients.len(), table.readers.len())
    }

    /// Call this before the read starts.
    pub fn note_read(&self, client: u64, key: &[u8]) {
        let (table, key) = (&mut *self.0.lock(), Bytes::copy_from_slice(key));
        if table.is_out_of_touch || table.bytes > MAX_TABLE_BYTES {
            table.tell(client, vec![key]);
            if table.bytes > 0 {
                table.flush();
            }
        } else if table.clients.contains_key(&client) && !table.prefixes.contains_key(&client) {
            let cost = key.len() + ENTRY_BYTES;
            table.bytes += if table.readers.entry(key).or_default().insert(client) { cost } else { 0 };
        }
    }

    /// A follower hears of a write only after its client has, and the client must not read its old value meanwhile.
    pub fn note_own_write(&self, client: u64, key: &[u8]) {
        let table = self.0.lock();
        if table.readers.get(key).is_some_and(|it| it.contains(&client))
            || table.prefixes.get(&client).is_some_and(|it| has_any(key, it))
        {
            table.tell(client, vec![Bytes::copy_from_slice(key)]);
        }
    }

    pub fn note_changes<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) {
        let table = &mut *self.0.lock();
        if table.clients.is_empty() {
            return;
        }
        let mut changed = BTreeMap::<u64, Vec<Bytes>>::new();
        for key in keys {
            let readers = table.readers.remove(key).unwrap_or_default();
            table.bytes -= readers.len() * (key.len() + ENTRY_BYTES);
            let listeners = table.prefixes.iter().filter(|(_, it)| has_any(key, it));
            for client in readers.into_iter().chain(listeners.map(|(client, _)| *client)) {
                changed.entry(client).or_default().push(Bytes::copy_from_slice(key));
            }
        }
        changed.into_iter().for_each(|(client, keys)| table.tell(client, keys));
    }

    /// Any key may have changed.
    pub fn flush(&self) {
        self.0.lock().flush();
    }

    /// While it is so, a key is invalidated as soon as it is read.
    pub fn set_out_of_touch(&self, is_out_of_touch: bool) {
        let table = &mut *self.0.lock();
        if std::mem::replace(&mut table.is_out_of_touch, is_out_of_touch) != is_out_of_touch {
            table.flush();
        }
    }
}
