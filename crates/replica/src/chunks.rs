//! A whole state on its way to or from another node or a file.

use std::io;

use shardwright_rows::{Row, View, successor};

use crate::pb;

impl From<Row> for pb::Row {
    fn from((key, value): Row) -> Self {
        Self { key, value }
    }
}

/// Rows from outside this node. The storage engine would panic on a key of the wrong length.
pub(crate) fn checked_rows(rows: Vec<pb::Row>) -> io::Result<Vec<Row>> {
    let check = |pb::Row { key, value }| match key.first().is_some_and(|&first| first < u8::MAX)
        && key.len() <= u16::MAX.into()
    {
        true => Ok((key, value)),
        false => Err(io::Error::other("a row has a key that no node could store")),
    };
    rows.into_iter().map(check).collect()
}

/// Walks all the rows of a view, about a megabyte at a time, holding no iterator in between.
pub(crate) struct Chunks {
    view: View,
    next: Vec<u8>,
}

impl Chunks {
    pub fn new(view: View) -> Self {
        Self::starting_at(view, &[])
    }

    pub fn starting_at(view: View, key: &[u8]) -> Self {
        Self { view, next: key.max(&[0]).to_vec() }
    }

    /// Empty at the end.
    pub fn read(&mut self) -> io::Result<Vec<Row>> {
        let rows = shardwright_host::blocking(|| self.view.chunk(&self.next, &[u8::MAX], 1 << 20))?;
        if let Some((last, _)) = rows.last() {
            self.next = successor(last);
        }
        Ok(rows)
    }
}
