//! The keys of one area: their records, versions and deadlines.

use std::{io, ops::Range};

use bytes::Bytes;
use prost::Message;
use shardwright_placement::keys::SLOTS;
use shardwright_rows::{Level, Rows, Txn, decode};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    entry::{Entry, earlier},
    failure::{Result, refuse},
    layout::{self, RowKind},
    packed::Packed,
    replaced::{Replaced, Summary, Tally, summary},
};
use crate::{
    limits::{MAX_KEY_BYTES, MAX_REPLY_BYTES, max_member_bytes},
    pb::{Record, Stats, record::Value},
};

pub struct Keyspace<'a> {
    pub(super) txn: &'a mut Txn,
    pub(super) area: u64,
    /// The log's time. It alone decides whether a key has expired.
    pub now: u64,
    /// For a read outside the log, this node's clock if that is later. Otherwise `now`.
    pub local_now: u64,
    /// A key was read that has expired by `local_now` but not by `now`.
    pub needs_later_time: bool,
    /// In a standalone store, the database that keys are looked up in.
    pub database: Option<u8>,
    /// In a cluster, the slots that a scan covers. Shards that were one share their area.
    pub slots: Range<u16>,
    /// For random picks.
    pub seed: u64,
    /// How many low bits of a position its SCAN cursors lack.
    pub cursor_shift: u32,
    /// The first deadline of the live keys that were looked up.
    pub earliest_deadline: u64,
    /// It runs a command from the log of feature level 1 or 2, which has to do what it did then.
    pub is_replay: bool,
    /// A command failed after it had begun to write. The transaction must be thrown away, with this error.
    pub spoilt: Option<&'static str>,
    /// It applies another server's changes, so only that server decides when a key has expired.
    pub is_import: bool,
    /// Present if the caller wants to know which records are replaced.
    pub replaced: Option<Vec<Replaced>>,
    pub tally: Tally,
    pub(super) packed: Packed,
    /// Read when first needed, and written back by [`Keyspace::finish`].
    stats: Option<(Stats, Stats)>,
    /// What the reply holds so far, and what is read into memory to make it.
    pub reply_bytes: usize,
    /// The memory that the caller has set aside for that. Past it a command fails with [`io::ErrorKind::OutOfMemory`], and
    /// the caller tries again with more.
    pub reply_room: usize,
}

pub fn read_stats(rows: &dyn Rows, area: u64) -> io::Result<Stats> {
    decode(rows.get(&layout::row(area, RowKind::Stats, 0, &[]))?.unwrap_or_default())
}

pub fn check_length(name: &[u8]) -> Result<()> {
    if name.len() <= MAX_KEY_BYTES {
        Ok(())
    } else {
        refuse("ERR a key or field is larger than the limit of 16 KiB")
    }
}

impl<'a> Keyspace<'a> {
    pub fn new(txn: &'a mut Txn, area: u64, now: u64) -> Self {
        Self {
            txn,
            area,
            now,
            local_now: now,
            needs_later_time: false,
            database: None,
            slots: 0..SLOTS as u16,
            seed: 0,
            cursor_shift: 0,
            earliest_deadline: u64::MAX,
            is_replay: false,
            spoilt: None,
            is_import: false,
            replaced: None,
            tally: Tally::default(),
            packed: Packed::default(),
            stats: None,
            reply_bytes: 0,
            reply_room: MAX_REPLY_BYTES,
        }
    }

    pub fn finish(self) {
        if let Some((_, stats)) = self.stats.filter(|(before, after)| before != after) {
            self.txn.put(layout::row(self.area, RowKind::Stats, 0, &[]), stats.encode_to_vec());
        }
    }

    pub fn stats(&mut self) -> io::Result<&mut Stats> {
        let both = match self.stats {
            Some(both) => both,
            None => read_stats(self.txn, self.area).map(|stats| (stats, stats))?,
        };
        Ok(&mut self.stats.insert(both).1)
    }

    /// Records that a command of `level` has written here, which keeps the shard from moving to a group below it.
    pub fn note_level(&mut self, level: Level) -> io::Result<()> {
        // A stored reply can be longer than any string of its level.
        if level > Level::ONE && level <= self.level() {
            let stats = self.stats()?;
            stats.level = stats.level.max(level.number());
        }
        Ok(())
    }

    pub fn level(&self) -> Level {
        self.txn.level()
    }

    /// For a hash's field, or a member of a set or a sorted set.
    pub fn check_member(&self, member: &[u8]) -> Result<()> {
        match member.len() <= max_member_bytes(self.level()) {
            true => Ok(()),
            false if self.level() < Level::THREE => check_length(member),
            false => refuse("ERR a field or member is larger than the limit of 4 MiB"),
        }
    }

    /// Call this when storing one.
    pub fn note_member(&mut self, member: &[u8]) -> io::Result<()> {
        if member.len() > MAX_KEY_BYTES { self.note_level(Level::THREE) } else { Ok(()) }
    }

    /// Counts bytes that are about to go into the reply.
    pub fn count_reply_bytes(&mut self, bytes: u64) -> Result<()> {
        self.reply_bytes = self.reply_bytes.saturating_add(bytes as usize);
        match self.reply_bytes {
            bytes if bytes <= self.reply_room => Ok(()),
            _ if self.reply_room < MAX_REPLY_BYTES => Err(io::Error::from(io::ErrorKind::OutOfMemory).into()),
            _ => refuse("ERR the reply would be larger than the limit of 256 MiB"),
        }
    }

    /// How many rows the transaction has written so far.
    pub fn writes(&self) -> u64 {
        self.txn.writes()
    }

    /// Counts work that reads no rows toward the transaction's limits.
    pub fn spend(&self, work: u64) -> io::Result<()> {
        self.txn.admit_work(work)
    }

    /// What is due at this time or before has expired.
    pub fn expiry_time(&self) -> u64 {
        if self.is_import { 0 } else { self.now }
    }

    /// `deadline` is zero for never.
    pub(super) fn has_passed(&self, deadline: u64) -> bool {
        (1..self.expiry_time()).contains(&deadline)
    }

    /// The same, for a deadline that the command's result depends on.
    fn is_live(&mut self, deadline: u64) -> bool {
        if deadline != 0 && !self.has_passed(deadline) {
            self.needs_later_time |= !self.is_import && deadline < self.local_now;
            self.earliest_deadline = self.earliest_deadline.min(deadline.max(self.now));
        }
        !self.has_passed(deadline)
    }

    pub fn entry(&mut self, key: &Bytes) -> Result<Entry> {
        check_length(key)?;
        let entry = self.stored_entry(layout::stored_key(self.database, key))?;
        entry.record().map(|record| self.packed.look_up(record)).transpose()?;
        if let Some(hash) = entry.record().and_then(Record::hash) {
            self.is_live(self.next_field_deadline(hash)?);
        }
        *if entry.exists() { &mut self.tally.hits } else { &mut self.tally.misses } += 1;
        Ok(entry)
    }

    /// For a caller that does not read or change what is inside the value.
    pub fn stored_entry(&mut self, key: Bytes) -> Result<Entry> {
        let position =
            if self.database.is_some() { layout::position_in_database } else { layout::key_position };
        let row = Bytes::from(layout::row(self.area, RowKind::Keys, position(&key), &key));
        let stored = self.txn.get(&row)?.map(decode::<Record>).transpose()?;
        let is_live = stored.as_ref().is_some_and(|record| self.is_live(record.end()));
        Ok(Entry { is_live, key, row, stored })
    }

    /// A number below `limit`, which is not zero.
    pub fn random(&mut self, limit: u64) -> u64 {
        self.seed = xxh3_64_with_seed(b"pick", self.seed);
        ((u128::from(self.seed) * u128::from(limit)) >> 64) as u64
    }

    /// Sets the key's value and deadline, unlinking any other object that it had.
    pub fn store(&mut self, entry: &mut Entry, value: Value, expires_at: u64) -> io::Result<()> {
        self.store_as_version(entry, value, expires_at, self.version(entry)? + 1)
    }

    pub(super) fn store_as_version(
        &mut self,
        entry: &mut Entry,
        value: Value,
        expires_at: u64,
        version: u64,
    ) -> io::Result<()> {
        let packed = self.packed.pack(self.txn, self.area, &value);
        let packed = packed.map_or(Ok(Bytes::new()), |rows| self.note_level(Level::THREE).map(|()| rows))?;
        let mut record = Record { version, expires_at, value: Some(value), packed, indexed_at: 0 };
        entry.stored.iter().try_for_each(|old| self.keep_index_row(old, &mut record))?;
        self.txn.put(entry.row.clone(), record.encode_to_vec());
        self.replace(entry, Some(record), false)
    }

    /// Tells whether the key existed.
    pub fn remove(&mut self, entry: &mut Entry) -> io::Result<bool> {
        let existed = entry.is_live;
        self.take(entry, false)?;
        Ok(existed)
    }

    /// Moves a value and its deadline to another key, without touching the value's rows.
    pub fn rename(&mut self, from: &mut Entry, to: &mut Entry) -> io::Result<()> {
        let (Some(value), expires_at) = (from.value().cloned(), from.expires_at()) else { return Ok(()) };
        self.store(to, value, expires_at)?;
        self.take(from, true)
    }

    pub(super) fn take(&mut self, entry: &mut Entry, keep_object: bool) -> io::Result<()> {
        if entry.stored.is_none() {
            return Ok(());
        }
        entry.is_live = false;
        self.note_deletion(entry)?;
        self.txn.delete(entry.row.clone());
        self.replace(entry, None, keep_object)
    }

    /// Brings the totals, the deadlines and the objects into line with a key's new record.
    pub(super) fn replace(
        &mut self,
        entry: &mut Entry,
        new: Option<Record>,
        keep_object: bool,
    ) -> io::Result<()> {
        self.note_replacement(entry, new.as_ref());
        let facts = |record: &Option<Record>| {
            let value = record.as_ref().and_then(|record| record.value.as_ref());
            let bytes = value.map_or(0, |value| entry.key.len() as u64 + value.bytes());
            (u64::from(record.is_some()), bytes, value.and_then(Value::object))
        };
        let (old_keys, old_bytes, old_object) = facts(&entry.stored);
        let (keys, bytes, object) = facts(&new);
        if (keys, bytes) != (old_keys, old_bytes) {
            let stats = self.stats()?;
            stats.keys = stats.keys + keys - old_keys;
            stats.bytes = stats.bytes + bytes - old_bytes;
        }
        if keys != old_keys && self.database.is_some() {
            self.count_key(entry.key[0], keys > old_keys)?;
        }
        self.update_index(entry, new.as_ref())?;
        let unlinked = old_object.filter(|_| old_object != object && !keep_object).zip(entry.stored.as_ref());
        if let Some((id, record)) = unlinked
            && self.packed.release(id, record)
        {
            self.delete_object(id, record.value.as_ref())?;
        }
        entry.is_live = new.is_some();
        entry.stored = new;
        Ok(())
    }

    fn note_replacement(&mut self, entry: &Entry, new: Option<&Record>) {
        let has_expired = entry.stored.as_ref().is_some_and(|old| self.has_passed(old.end()));
        let before = entry.stored.as_ref().and_then(summary);
        match before.filter(|_| has_expired) {
            Some(Summary { is_emptied: true, len, .. }) => self.tally.expired_fields += len,
            expired => self.tally.expired_keys += u64::from(expired.is_some()),
        }
        if let Some(replaced) = &mut self.replaced {
            let mut key = entry.key.clone();
            let database = self.database.map_or(0, |_| key.split_to(1)[0]);
            replaced.push(Replaced { database, key, before, has_expired, after: new.and_then(summary) });
        }
    }

    /// The first position that a key can have, and one past the last.
    pub(super) fn positions(&self) -> (u64, u64) {
        let slots = self.database.map_or(self.slots.clone(), |it| it.into()..u16::from(it) + 1);
        let Range { start, end } = layout::positions(&slots);
        (start, end)
    }

    fn count_key(&mut self, database: u8, is_added: bool) -> io::Result<()> {
        let row = layout::database_keys(self.area, database);
        let keys: u64 = decode(self.txn.get(&row)?.unwrap_or_default())?;
        self.txn.put(row, if is_added { keys + 1 } else { keys - 1 }.encode_to_vec());
        Ok(())
    }

    /// Visits the live keys from position `from` on, until `budget` keys have been looked at. Gives the position to
    /// go on from, unless the area has no more.
    pub fn scan_keys(
        &mut self,
        from: u64,
        budget: &mut usize,
        mut visit: impl FnMut(Bytes, &Value) -> usize,
    ) -> Result<Option<u64>> {
        let (first, last) = self.positions();
        let start = layout::row(self.area, RowKind::Keys, from.clamp(first, last), &[]);
        let end = layout::row(self.area, RowKind::Keys, last, &[]);
        let mut last = None;
        let mut next = None;
        let mut bytes = 0;
        let mut soonest = 0;
        for row in self.txn.scan(&start, &end) {
            let (row, record) = row?;
            let (position, key) = layout::parts(&row);
            // Keys that share a position go in one step, because a cursor cannot point between them.
            if (*budget == 0 && last != Some(position >> self.cursor_shift)) || bytes > self.reply_room {
                next = Some(position);
                break;
            }
            last = Some(position >> self.cursor_shift);
            *budget = budget.saturating_sub(1);
            let record: Record = decode(record)?;
            let end = record.end();
            if let Some(value) = record.value.filter(|_| !self.has_passed(end)) {
                soonest = earlier(soonest, end);
                bytes += visit(key.slice(usize::from(self.database.is_some())..), &value);
            }
        }
        self.is_live(soonest);
        self.count_reply_bytes(bytes as u64)?;
        Ok(next)
    }
}
