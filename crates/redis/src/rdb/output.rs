//! Writes payloads and files, in the plainest encoding of each type.

use bytes::{BufMut, Bytes};

use super::{
    CHECKSUM, COMMON_VERSION, Group, Part, Payload, VALKEY_VERSION,
    compact::NewListpack,
    file::{DATABASE, DEADLINE, END, LIBRARY},
    values::{HASH, LIST, SET, SORTED_SET, STREAM_3, STRING, VALKEY_EXPIRING_HASH},
};
use crate::stream_id::Id;

const ENTRIES_PER_LISTPACK: usize = 100;

fn length(out: &mut Vec<u8>, length: u64) {
    match length {
        ..0x40 => out.put_u8(length as u8),
        0x40..0x4000 => out.put_u16(0x4000 | length as u16),
        _ => out.extend([0x81].into_iter().chain(length.to_be_bytes())),
    }
}

fn string(out: &mut Vec<u8>, text: &[u8]) {
    length(out, text.len() as u64);
    out.put_slice(text);
}

fn id(out: &mut Vec<u8>, id: Id) {
    length(out, id.millis());
    length(out, id.0 as u64);
}

/// Zero, for none, is written as -1.
fn time(out: &mut Vec<u8>, millis: u64) {
    out.put_u64_le(if millis == 0 { u64::MAX } else { millis });
}

fn sealed(mut body: Vec<u8>, version: u16) -> Bytes {
    body.put_u16_le(version);
    body.put_u64_le(CHECKSUM.checksum(&body));
    body.into()
}

/// What DUMP gives for the value that has these parts.
pub fn payload(parts: &[Part]) -> Bytes {
    let kind = match parts.first() {
        None | Some(Part::Text(_)) => STRING,
        Some(Part::Element(_)) => LIST,
        Some(Part::Member(_)) => SET,
        Some(Part::Scored(..)) => SORTED_SET,
        Some(Part::Field(..)) if parts.iter().any(|it| matches!(it, Part::Field(_, _, 1..))) => {
            VALKEY_EXPIRING_HASH
        }
        Some(Part::Field(..)) => HASH,
        Some(_) => STREAM_3,
    };
    let mut body = vec![kind];
    let out = &mut body;
    let entries: Vec<_> = parts
        .iter()
        .map_while(|it| if let Part::Entry(id, fields) = it { Some((*id, &fields[..])) } else { None })
        .collect();
    match kind {
        STRING => {}
        STREAM_3 => listpacks(out, &entries),
        _ => length(out, parts.len() as u64),
    }
    for part in parts {
        match part {
            Part::Text(text) | Part::Element(text) | Part::Member(text) => string(out, text),
            Part::Scored(member, score) => {
                string(out, member);
                out.put_f64_le(*score);
            }
            Part::Field(field, value, deadline) => {
                string(out, field);
                string(out, value);
                if kind == VALKEY_EXPIRING_HASH {
                    time(out, *deadline);
                }
            }
            Part::Entry(..) => {}
            Part::Counters { last_id, max_deleted_id, entries_added } => {
                length(out, entries.len() as u64);
                let first_id = entries.first().map_or(Id(0), |(id, _)| *id);
                [*last_id, first_id, *max_deleted_id].into_iter().for_each(|it| id(out, it));
                length(out, *entries_added);
                length(out, (parts.len() - entries.len() - 1) as u64);
            }
            Part::Group(it) => group(out, it),
        }
    }
    sealed(body, if kind == VALKEY_EXPIRING_HASH { VALKEY_VERSION } else { COMMON_VERSION })
}

fn listpacks(out: &mut Vec<u8>, entries: &[(Id, &[Bytes])]) {
    length(out, entries.len().div_ceil(ENTRIES_PER_LISTPACK) as u64);
    for entries in entries.chunks(ENTRIES_PER_LISTPACK) {
        let (base, mut pack) = (entries[0].0, NewListpack::default());
        // None is deleted, and they share no fields.
        [entries.len() as i64, 0, 0, 0].into_iter().for_each(|number| pack.number(number));
        for (id, fields) in entries {
            let (millis, sequence) = (id.millis().wrapping_sub(base.millis()), id.0.wrapping_sub(base.0));
            [0, millis as i64, sequence as i64, fields.len() as i64 / 2]
                .into_iter()
                .for_each(|it| pack.number(it));
            fields.iter().for_each(|text| pack.text(text));
            pack.number(fields.len() as i64 + 4);
        }
        string(out, &base.key());
        string(out, &pack.finish());
    }
}

fn group(out: &mut Vec<u8>, group: &Group) {
    string(out, &group.name);
    id(out, group.last_delivered);
    length(out, group.entries_read.unwrap_or(u64::MAX));
    let mut all: Vec<_> = group.consumers.iter().flat_map(|consumer| &consumer.pending).collect();
    all.sort_by_key(|pending| pending.id);
    length(out, all.len() as u64);
    for pending in all {
        out.put_u128(pending.id.0);
        out.put_u64_le(pending.delivered_at);
        length(out, pending.deliveries);
    }
    length(out, group.consumers.len() as u64);
    for consumer in &group.consumers {
        string(out, &consumer.name);
        out.put_u64_le(consumer.seen_at);
        time(out, consumer.active_at);
        length(out, consumer.pending.len() as u64);
        consumer.pending.iter().for_each(|pending| out.put_u128(pending.id.0));
    }
}

/// What FUNCTION DUMP gives.
pub fn libraries_payload<'a>(sources: impl Iterator<Item = &'a Bytes>) -> Bytes {
    let mut writer = Writer::default();
    sources.for_each(|source| writer.library(source));
    sealed(writer.bytes, COMMON_VERSION)
}

/// Makes the bytes of a file, between its header and its checksum. The caller takes them as they come.
#[derive(Default)]
pub struct Writer {
    pub bytes: Vec<u8>,
    database: Option<u64>,
}

impl Writer {
    /// It must be of the highest version of any payload in the file.
    pub fn header(version: u16) -> String {
        if version == VALKEY_VERSION { format!("VALKEY{version:03}") } else { format!("REDIS{version:04}") }
    }

    pub fn library(&mut self, source: &[u8]) {
        self.bytes.push(LIBRARY);
        string(&mut self.bytes, source);
    }

    /// `deadline` is zero if it has none.
    pub fn key(&mut self, database: u64, key: &[u8], deadline: u64, value: Payload<'_>) {
        let (out, (kind, value)) = (&mut self.bytes, value.body.split_at(value.body.len().min(1)));
        if self.database.replace(database) != Some(database) {
            out.push(DATABASE);
            length(out, database);
        }
        if deadline != 0 {
            out.push(DEADLINE);
            time(out, deadline);
        }
        out.put_slice(kind);
        string(out, key);
        out.put_slice(value);
    }

    /// The checksum of the whole file follows this.
    pub fn end(&mut self) {
        self.bytes.push(END);
    }
}
