//! Ordered rows: the form of every machine's state.

use std::{cmp::Ordering, io, iter, sync::Arc};

use bytes::Bytes;

use crate::Direction;

/// A key and its value.
pub type Row = (Bytes, Bytes);
/// Rows in key order, or in its reverse. Only those that are asked for are read.
pub type Scan<'a> = Box<dyn Iterator<Item = io::Result<Row>> + 'a>;
/// The state as of one log index. It never changes, however long it is held.
pub type View = Arc<dyn Rows>;

/// Read access to rows. Keys are 1 to 65,535 bytes long. A machine's keys start with a byte from 1 to 254.
pub trait Rows: Send + Sync {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>>;

    /// What [`get`](Self::get) would give, if that is known without reading the disk.
    fn get_from_memory(&self, _key: &[u8]) -> Option<Option<Bytes>> {
        None
    }

    /// The same, but only for a row that was written lately, which other replicas are likely to have in memory too.
    fn get_if_recent(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.get_from_memory(key)
    }

    /// A reader calls this before it computes for as long as reading so many rows takes. It fails on a thread that cannot be spared.
    fn admit_work(&self, _rows: u64) -> io::Result<()> {
        Ok(())
    }

    /// The rows from `start` up to, and not including, `end`.
    fn scan_in(&self, direction: Direction, start: &[u8], end: &[u8]) -> Scan<'_>;

    fn scan(&self, start: &[u8], end: &[u8]) -> Scan<'_> {
        self.scan_in(Direction::Forward, start, end)
    }

    /// The rows whose keys start with `prefix`.
    fn scan_prefix(&self, prefix: &[u8]) -> Scan<'_> {
        self.scan(prefix, &prefix_end(prefix))
    }

    /// The first rows of a range: at least one if there is one, and no more once they reach `bytes`.
    fn chunk(&self, start: &[u8], end: &[u8], bytes: usize) -> io::Result<Vec<Row>> {
        let mut rows = Vec::new();
        let mut total = 0;
        for row in self.scan(start, end) {
            let (key, value) = row?;
            total += key.len() + value.len();
            rows.push((key, value));
            if total >= bytes {
                break;
            }
        }
        Ok(rows)
    }
}

/// The rows of `base` once `changes`, which are in the same order, have been made.
pub fn overlay<'a>(
    direction: Direction,
    base: Scan<'a>,
    changes: impl Iterator<Item = (Bytes, Option<Bytes>)> + 'a,
) -> Scan<'a> {
    let mut base = base.peekable();
    let mut changes = changes.fuse().peekable();
    Box::new(iter::from_fn(move || {
        loop {
            let order = match (base.peek(), changes.peek()) {
                (Some(Ok((stored, _))), Some((changed, _))) => match direction {
                    Direction::Forward => stored.cmp(changed),
                    Direction::Backward => changed.cmp(stored),
                },
                (None, Some(_)) => Ordering::Greater,
                _ => Ordering::Less,
            };
            match order {
                Ordering::Less => return base.next(),
                Ordering::Equal => drop(base.next()),
                Ordering::Greater => {}
            }
            if let (key, Some(value)) = changes.next()? {
                return Some(Ok((key, value)));
            }
        }
    }))
}

/// The first key after all that start with `prefix`.
pub fn prefix_end(prefix: &[u8]) -> Vec<u8> {
    match prefix.iter().rposition(|&byte| byte < u8::MAX) {
        Some(last) => [&prefix[..last], &[prefix[last] + 1]].concat(),
        None => vec![u8::MAX],
    }
}

/// The first key after `key`.
pub fn successor(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// Decodes what a node wrote itself, where failure means damage.
pub fn decode<M: prost::Message + Default>(bytes: Bytes) -> io::Result<M> {
    M::decode(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
