//! SYNC, for `valkey-cli --rdb`: the keys that this group serves at one moment, as an RDB file.

use std::io;

use shardwright_host::blocking;
use shardwright_redis::{
    data::{DATABASES, Keyspace, Result, layout, records},
    rdb::{self, CHECKSUM, COMMON_VERSION, Payload, VALKEY_VERSION, Writer},
    resp::Reply,
};
use shardwright_replica::Txn;

use super::Connection;
use crate::{
    machine::{Moment, Snapshot},
    peers::current_snapshot,
};

const PIECE_BYTES: usize = 256 << 10;

/// The header comes first, and must be Valkey's if any field has a deadline.
fn version(snapshot: &Snapshot) -> io::Result<u16> {
    for (shard, areas) in snapshot.state.served() {
        for record in records(&*snapshot.rows, areas.keys, layout::positions(&snapshot.state.slots_of(shard)))
        {
            if record?.2.hash().is_some_and(|hash| hash.deadlines.is_some()) {
                return Ok(VALKEY_VERSION);
            }
        }
    }
    Ok(COMMON_VERSION)
}

/// Writes some keys from position `from` on, and gives the position to go on from if there are more.
fn write_piece(space: &mut Keyspace<'_>, from: u64, writer: &mut Writer) -> Result<Option<u64>> {
    let mut next = Some(from);
    while let Some(from) = next.filter(|_| writer.bytes.len() < PIECE_BYTES) {
        let mut keys = Vec::new();
        next = space.scan_keys(from, &mut 8, |key, _| {
            keys.push(key);
            0
        })?;
        for key in keys {
            space.forget_objects();
            space.reply_bytes = 0;
            let entry = space.entry(&key)?;
            let payload = rdb::payload(&space.parts(&entry)?);
            let payload = Payload::open(&payload).ok_or("a payload is malformed")?;
            writer.key(space.database.unwrap_or(0).into(), &key, entry.expires_at(), payload);
        }
    }
    Ok(next)
}

impl Connection<'_> {
    /// The file ends with a mark, so a client can tell one that was cut short.
    pub(super) async fn export(&mut self) -> io::Result<Reply> {
        let node = &*self.server.node;
        if !self.session.wants_file {
            return Ok(Reply::error("ERR this store takes no replicas. SYNC is only for `valkey-cli --rdb`"));
        }
        let Some(snapshot) = current_snapshot(node).await.filter(|it| it.state.served().next().is_some())
        else {
            return Ok(Reply::error(
                "ERR this node has no current copy of the data; try again, or ask another",
            ));
        };
        let (state, moment) = (&snapshot.state, Moment::at(snapshot.unix_millis.max(node.replica.now()), 0));
        let mark = format!("{:040x}", node.host.random());
        self.socket.output.extend(format!("$EOF:{mark}\r\n").bytes());
        let (mut writer, mut checksum) = (Writer::default(), CHECKSUM.digest());
        writer.bytes.extend(Writer::header(blocking(|| version(&snapshot))?).bytes());
        state.libraries.values().for_each(|library| writer.library(&library.source));
        for (shard, areas) in state.served() {
            for database in 0..if state.is_standalone() { DATABASES } else { 1 } {
                let mut next = Some(0);
                while let Some(from) = next {
                    let mut txn = Txn::at_level(snapshot.rows.clone(), node.replica.level());
                    let mut space = state.keyspace(&mut txn, areas, database.into(), moment);
                    space.slots = state.slots_of(shard);
                    next = blocking(|| write_piece(&mut space, from, &mut writer))
                        .map_err(io::Error::from)
                        .inspect_err(
                        |error| tracing::warn!(%error, "an RDB file was cut short; use `shardwright backup`"),
                    )?;
                    checksum.update(&writer.bytes);
                    self.socket.output.extend_from_slice(&std::mem::take(&mut writer.bytes));
                    self.socket.drain(true).await?;
                }
            }
        }
        writer.end();
        checksum.update(&writer.bytes);
        self.socket
            .output
            .extend([&writer.bytes[..], &checksum.finalize().to_le_bytes(), mark.as_bytes()].concat());
        self.session.quit = true;
        Ok(Reply::Several(Vec::new()))
    }
}
