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
    pub(crate) fn new(
        pb::Identity { purpose, cluster, lineage, .. }: pb::Identity,
        view: View,
        format: Level,
    ) -> Self {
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
                false => {
                    Kind::Rows(pb::backup_part::Rows { rows: rows.into_iter().map(pb::Row::from).collect() })
                }
            }),
        };
        self.chunks.take_if(|_| matches!(kind, Ok(Kind::End(_)) | Err(_)));
        Some(kind.map(|kind| pb::BackupPart { kind: Some(kind) }.encode_to_vec().into()))
    }
}
