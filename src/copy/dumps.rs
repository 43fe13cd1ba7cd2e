//! Reads many whole keys at once, with DUMP.

use std::{cell::RefCell, rc::Rc};

use anyhow::Result;
use redis::{Cmd, Value, cmd};
use shardwright_redis::{
    hyperloglog::HyperLogLog,
    rdb::{Part, Payload},
};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{lanes::Lanes, read::Reader, sinks::Blob};

/// A larger key is not read whole, if there is another way.
pub const SMALL_BYTES: u64 = 256 << 10;
const CHUNK_BYTES: u64 = 2 << 20;

pub struct Dumper {
    pub reader: Reader,
    /// Absent until they are needed, and after a failure.
    lanes: RefCell<Option<Rc<Lanes>>>,
}

pub struct Dump {
    pub payload: Blob,
    /// In Unix milliseconds.
    pub deadline: Option<i64>,
}

impl Dumper {
    pub fn new(reader: Reader) -> Self {
        Self { reader, lanes: RefCell::default() }
    }

    /// Sends the commands for each key, and gives their replies.
    pub async fn ask<'a>(
        &self,
        runs: impl IntoIterator<Item = (&'a [u8], Vec<Cmd>)>,
    ) -> Result<Vec<Vec<Value>>> {
        let known = self.lanes.borrow().clone();
        let lanes = match known {
            Some(lanes) => lanes,
            None => Rc::new(Lanes::open(&self.reader.server).await?),
        };
        let replies = lanes.ask(runs).await;
        let has_moved = |reply: &Value| matches!(reply, Value::ServerError(error) if error.code() == "MOVED");
        *self.lanes.borrow_mut() =
            replies.as_ref().is_ok_and(|it| !it.iter().flatten().any(has_moved)).then_some(lanes);
        Ok(replies?)
    }

    /// Divides the keys into chunks that are safe to read at once, and those that are large or of unknown size.
    pub async fn by_size(&self, keys: &[Blob]) -> Result<(Vec<Vec<Blob>>, Vec<Blob>)> {
        let sizes = self
            .ask(keys.iter().map(|key| (&key[..], vec![cmd("MEMORY").arg("USAGE").arg(key).take()])))
            .await?;
        let (mut chunks, mut others, mut room) = (Vec::<Vec<_>>::new(), Vec::new(), 0);
        for (key, size) in keys.iter().cloned().zip(sizes) {
            match (&size[..], chunks.last_mut()) {
                ([Value::Int(size)], _) if *size as u64 > SMALL_BYTES => others.push(key),
                ([Value::Int(size)], Some(chunk)) if *size as u64 <= room => {
                    room -= *size as u64;
                    chunk.push(key);
                }
                ([Value::Int(size)], _) => {
                    room = CHUNK_BYTES - *size as u64;
                    chunks.push(vec![key]);
                }
                _ => others.push(key),
            }
        }
        Ok((chunks, others))
    }

    /// For each key: its value, `None` if it does not exist, or the server's error.
    pub async fn dump(&self, keys: &[Blob]) -> Result<Vec<Result<Option<Dump>>>> {
        let both = |key: &Blob| vec![cmd("DUMP").arg(key).take(), self.reader.deadline_command(key)];
        let replies = self.ask(keys.iter().map(|key| (&key[..], both(key)))).await?;
        let read = |replies| {
            let (payload, time): (Option<Blob>, i64) =
                redis::from_redis_value(Value::Array(replies).extract_error()?)?;
            Ok(payload
                .filter(|_| time >= -1)
                .map(|payload| Dump { payload, deadline: self.reader.deadline(time) }))
        };
        Ok(replies.into_iter().map(read).collect())
    }
}

impl Dump {
    /// It is the same for equal values, however they are encoded. The idle times of a stream's consumers do not count.
    pub fn fingerprint(&self) -> u64 {
        let (mut sum, mut place) = (0u64, 0);
        let mut add = |part: Part| {
            place += u64::from(matches!(part, Part::Element(_)));
            let mut hash = Xxh3::with_seed(place);
            let mut put =
                |bytes: &[u8]| [&bytes.len().to_le_bytes(), bytes].into_iter().for_each(|it| hash.update(it));
            match part {
                // Its header has a cached count, which reading it may change.
                Part::Text(text) => {
                    put(HyperLogLog::decode(&text).as_ref().map_or(&text, |it| &it.registers))
                }
                Part::Element(text) => [&b"element"[..], &text].into_iter().for_each(put),
                Part::Member(text) => [&b"member"[..], &text].into_iter().for_each(put),
                Part::Scored(member, score) => {
                    [&b"scored"[..], &member, &(score + 0.0).to_le_bytes()].into_iter().for_each(put)
                }
                Part::Field(field, value, deadline) => {
                    [&b"field"[..], &field, &value, &deadline.to_le_bytes()].into_iter().for_each(put)
                }
                Part::Entry(id, fields) => [id.key()].iter().chain(&fields).for_each(|it| put(it)),
                Part::Counters { .. } => put(format!("{part:?}").as_bytes()),
                Part::Group(mut group) => {
                    for consumer in &mut group.consumers {
                        (consumer.seen_at, consumer.active_at) = (0, 0);
                        consumer.pending.iter_mut().for_each(|pending| pending.delivered_at = 0);
                    }
                    put(format!("{group:?}").as_bytes());
                }
            }
            sum = sum.wrapping_add(hash.digest());
            Ok(())
        };
        let is_read = Payload::open(&self.payload).is_some_and(|payload| payload.read(&mut add).is_ok());
        if is_read { sum } else { xxh3_64(&self.payload) }
    }
}
