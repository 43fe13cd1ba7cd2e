//! One cluster's state as a series of parts, read as they are asked for.

use std::io;

use bytes::Bytes;
use prost::Message;
use shardwright_rows::View;

use crate::{
    chunks::Chunks,
    level::Level,
    pb::{self, backup_part::Kind},
};

/// What starts the note after a purpose. See [`Export::new`].
pub(super) const FORMAT_NOTE: &str = " (in format ";

pub struct Export {
    /// The state that is exported.
    pub view: View,
    /// The lowest feature level that a binary must know to restore it.
    pub format: Level,
    begin: Option<pb::Identity>,
    /// Absent after the last part.
    chunks: Option<Chunks>,
}

impl Export {
    /// `max_format` is the highest that the program which writes the file knows. If that is too low, its header will
    /// understate the format. The purpose then gets a note, so that no older release finds a cluster to restore.
    pub(crate) fn new(identity: pb::Identity, view: View, format: Level, max_format: Level) -> Self {
        let pb::Identity { mut purpose, cluster, lineage, .. } = identity;
        if format > max_format {
            purpose += &format!("{FORMAT_NOTE}{format}, which only a newer release can restore)");
        }
        let begin = Some(pb::Identity { purpose, cluster, lineage, ..Default::default() });
        Self { begin, chunks: Some(Chunks::new(view.clone())), view, format }
    }
}

impl Iterator for Export {
    type Item = io::Result<Bytes>;

    fn next(&mut self) -> Option<io::Result<Bytes>> {
        let kind = match self.begin.take() {
            Some(identity) => Ok(Kind::Begin(identity)),
            None => self.chunks.as_mut()?.read().map(|rows| match rows.is_empty() {
                true => Kind::End(true),
                false => Kind::Rows(pb::backup_part::Rows {
                    rows: rows.into_iter().map(|(key, value)| pb::Row { key, value }).collect(),
                }),
            }),
        };
        self.chunks.take_if(|_| matches!(kind, Ok(Kind::End(_)) | Err(_)));
        Some(kind.map(|kind| pb::BackupPart { kind: Some(kind) }.encode_to_vec().into()))
    }
}
