//! Strings. A short one is in its key's record. A long one is in pieces, and a piece that is missing or short reads
//! as zeros.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use shardwright_rows::{Level, Rows};

use super::{
    entry::Entry,
    failure::{Result, refuse, wrong_type},
    keyspace::Keyspace,
    layout::{self, RowKind},
};
use crate::{
    limits::{MAX_VALUE_BYTES, max_string_bytes},
    pb::{Object, record::Value},
};

const MAX_SHORT_BYTES: usize = 4 << 10;
pub(super) const PIECE_BYTES: usize = 16 << 10;
/// A command deletes up to so many pieces itself, and leaves more to the sweeper.
const FEW_PIECES: usize = 16;

impl Entry {
    /// The length of its string, or `None` if the key does not exist.
    pub fn text_len(&self) -> Result<Option<usize>> {
        match self.value() {
            value @ (None | Some(Value::Text(_) | Value::LongText(_))) => {
                Ok(value.map(|value| value.bytes() as usize))
            }
            Some(_) => wrong_type(),
        }
    }
}

/// The pieces that `range` touches: each one's number, the part of it, and where that part is within the range.
fn pieces(range: Range<usize>) -> impl Iterator<Item = (u32, Range<usize>, usize)> {
    (range.start / PIECE_BYTES..range.end.div_ceil(PIECE_BYTES)).map(move |piece| {
        let base = piece * PIECE_BYTES;
        let start = range.start.max(base);
        let end = range.end.min(base + PIECE_BYTES);
        (piece as u32, start - base..end - base, start - range.start)
    })
}

fn overwrite(old: &[u8], offset: usize, data: &[u8]) -> Bytes {
    let mut new = old.to_vec();
    new.resize(old.len().max(offset + data.len()), 0);
    new[offset..offset + data.len()].copy_from_slice(data);
    new.into()
}

impl Keyspace<'_> {
    pub(super) fn piece_key(&self, object: &Object, piece: u32) -> Vec<u8> {
        layout::row(self.area, RowKind::Objects, object.id, &piece.to_be_bytes())
    }

    pub fn text(&mut self, entry: &Entry) -> Result<Option<Bytes>> {
        entry.text_len()?.map(|length| self.text_range(entry, 0..length)).transpose()
    }

    /// `range` must lie within the string.
    pub fn text_range(&mut self, entry: &Entry, range: Range<usize>) -> Result<Bytes> {
        self.count_reply_bytes(range.len() as u64)?;
        let object = match entry.value() {
            Some(Value::Text(text)) => return Ok(text.slice(range)),
            Some(Value::LongText(object)) => object,
            _ => return Ok(Bytes::new()),
        };
        let mut text = BytesMut::zeroed(range.len());
        for (piece, part, at) in pieces(range) {
            let stored = self.txn.get(&self.piece_key(object, piece))?.unwrap_or_default();
            let stored = stored.get(part.start..part.end.min(stored.len())).unwrap_or_default();
            text[at..at + stored.len()].copy_from_slice(stored);
        }
        Ok(text.freeze())
    }

    /// Replaces whatever the key holds.
    pub fn set_text(&mut self, entry: &mut Entry, text: Bytes, expires_at: u64) -> Result<()> {
        let value = match entry.value() {
            _ if text.len() <= MAX_SHORT_BYTES => Value::Text(text),
            // Pieces that are overwritten leave no tombstones, and nothing to sweep.
            Some(Value::LongText(old)) if self.delete_few_pieces(old, text.len()) => {
                Value::LongText(self.write_pieces(Object { bytes: 0, ..*old }, 0, &text)?)
            }
            _ => Value::LongText(self.new_long_text(&text)?),
        };
        Ok(self.store(entry, value, expires_at)?)
    }

    /// Writes into the string at `offset`, keeping its deadline. Gives its new length.
    pub fn write_text(&mut self, entry: &mut Entry, offset: usize, data: &[u8]) -> Result<usize> {
        let length = entry.text_len()?.unwrap_or(0).max(offset.saturating_add(data.len()));
        if length > max_string_bytes(self.level()) {
            return refuse("ERR string exceeds maximum allowed size (proto-max-bulk-len)");
        }
        let short = if let Some(Value::Text(text)) = entry.value() { &text[..] } else { &[] };
        let value = match entry.value() {
            Some(Value::LongText(object)) => Value::LongText(self.write_pieces(*object, offset, data)?),
            _ if length <= MAX_SHORT_BYTES => Value::Text(overwrite(short, offset, data)),
            _ => {
                let object = self.new_long_text(short)?;
                Value::LongText(self.write_pieces(object, offset, data)?)
            }
        };
        self.store(entry, value, entry.expires_at())?;
        Ok(length)
    }

    /// Deletes the pieces that a string of `kept_bytes` would not have, unless they are many. Tells whether it did.
    pub(super) fn delete_few_pieces(&mut self, text: &Object, kept_bytes: usize) -> bool {
        let pieces = kept_bytes.div_ceil(PIECE_BYTES)..(text.bytes as usize).div_ceil(PIECE_BYTES);
        let are_few = pieces.len() <= FEW_PIECES && self.level() >= Level::THREE;
        if are_few {
            pieces.for_each(|piece| self.txn.delete(self.piece_key(text, piece as u32)));
        }
        are_few
    }

    fn new_long_text(&mut self, text: &[u8]) -> Result<Object> {
        let object = Object { id: self.new_object()?, ..Object::default() };
        self.write_pieces(object, 0, text)
    }

    fn write_pieces(&mut self, object: Object, offset: usize, data: &[u8]) -> Result<Object> {
        if offset + data.len() > MAX_VALUE_BYTES {
            self.note_level(Level::THREE)?;
        }
        for (piece, part, at) in pieces(offset..offset + data.len()) {
            let key = self.piece_key(&object, piece);
            let has_other_bytes =
                part.len() < PIECE_BYTES && u64::from(piece) * (PIECE_BYTES as u64) < object.bytes;
            let old = if has_other_bytes { self.txn.get(&key)?.unwrap_or_default() } else { Bytes::new() };
            self.txn.put(key, overwrite(&old, part.start, &data[at..at + part.len()]));
        }
        Ok(Object { bytes: object.bytes.max((offset + data.len()) as u64), ..object })
    }
}
