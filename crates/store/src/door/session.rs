//! What a connection remembers between commands.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::{
    commands::table::Spec,
    pb,
    resp::{Protocol, Reply},
};

pub(super) struct Session {
    pub id: u64,
    pub protocol: Protocol,
    pub authenticated: bool,
    pub name: Option<Bytes>,
    pub queued: Option<Queued>,
    pub watched: Watched,
    /// The slots that a command of the pipeline being read was turned away from, and with what. The pipeline's
    /// later commands for them get the same, or they could run before it.
    pub turned_away: BTreeMap<u16, Reply>,
    pub quit: bool,
}

/// The commands since MULTI.
#[derive(Default)]
pub(super) struct Queued {
    pub commands: Vec<(&'static Spec, Vec<Bytes>)>,
    pub bytes: usize,
    /// One of them was refused, so EXEC must not run the others.
    pub spoilt: bool,
}

#[derive(Default)]
pub(super) struct Watched {
    pub keys: BTreeMap<Bytes, pb::Watch>,
    pub bytes: usize,
}

impl Session {
    pub fn new(id: u64, authenticated: bool) -> Self {
        let (watched, turned_away) = Default::default();
        Self {
            id,
            protocol: Protocol::Resp2,
            authenticated,
            name: None,
            queued: None,
            watched,
            turned_away,
            quit: false,
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.queued.as_ref().map_or(0, |queued| queued.bytes) + self.watched.bytes
    }

    /// Refuses a command before it is run or queued.
    pub fn reject(&mut self, error: Reply) -> Reply {
        self.queued.iter_mut().for_each(|queued| queued.spoilt = true);
        error
    }
}
