//! The rows as of one commit: up to two buffers over the tables.

use std::{io, iter, ops::Range, sync::Arc};

use bytes::Bytes;
use parking_lot::RwLock;
use shardwright_host::{Bulk, blocking};
use shardwright_rows::{Direction, Rows, Scan, overlay};

use super::{buffer::Layer, tables::TableView};

#[derive(Clone)]
pub(super) struct Layers {
    pub active: Arc<Layer>,
    /// The buffer that is being flushed.
    pub frozen: Option<Arc<Layer>>,
    pub tables: Arc<TableView>,
}

/// Its rows never change. But while it is the latest view, its layers are swapped after each flush and merge. Otherwise
/// the view that an idle node holds would keep old files on the disk for ever.
pub(super) struct StateView(pub RwLock<Layers>);

impl Layers {
    fn get_from_buffers(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.active.get(key).or_else(|| self.frozen.as_ref()?.get(key))
    }
}

/// Scans `layer` over what `below` gives, without reading the ranges that it has dropped.
fn scan_over(
    layer: Arc<Layer>,
    direction: Direction,
    range: Range<Bytes>,
    below: impl Fn(Range<Bytes>) -> Scan<'static> + 'static,
) -> Scan<'static> {
    let gaps = layer.dropped.gaps(direction, &range.start, &range.end);
    Box::new(gaps.flat_map(move |gap| {
        let changes = layer.clone().changes(direction, gap.clone());
        overlay(direction, below(gap), changes.map(|(key, row)| (key, row.into_value())))
    }))
}

/// Whatever may touch the disk is [`blocking`] work, whoever asks for it.
impl Rows for StateView {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        if let Some(known) = self.get_from_memory(key) {
            return Ok(known);
        }
        // A swap since then has only moved rows of the buffers into the tables, and this row is in no buffer.
        let layers = self.0.read();
        let (tables, is_flushing) = (layers.tables.clone(), layers.frozen.is_some());
        drop(layers);
        blocking(|| tables.get(key, is_flushing))
    }

    fn get_from_memory(&self, key: &[u8]) -> Option<Option<Bytes>> {
        let layers = self.0.read();
        layers.get_from_buffers(key).or_else(|| layers.tables.get_from_memory(key))
    }

    fn get_if_recent(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.0.read().get_from_buffers(key)
    }

    fn scan_in(&self, direction: Direction, start: &[u8], end: &[u8]) -> Scan<'_> {
        let Layers { active, frozen, tables } = self.0.read().clone();
        let below = move |range| {
            let tables = tables.clone();
            let on_disk = move |range| tables.clone().scan(direction, range);
            match frozen.clone() {
                Some(frozen) => scan_over(frozen, direction, range, on_disk),
                None => on_disk(range),
            }
        };
        let range = Bytes::copy_from_slice(start)..Bytes::copy_from_slice(end.min(&[u8::MAX]));
        let mut bulk = Bulk::default();
        let mut rows = scan_over(active, direction, range, below)
            .inspect(move |row| bulk.after_row(row.as_ref().map_or(0, |(_, value)| value.len())));
        Box::new(iter::from_fn(move || blocking(|| rows.next())))
    }
}
