//! A reply in no particular protocol, to be stored or sent to another node. The kinds' numbers never change.

use bytes::Bytes;

use super::Reply;
use crate::pb::{FlatReply, flat_reply::Part};

impl From<&Reply> for FlatReply {
    fn from(reply: &Reply) -> Self {
        let mut parts = Vec::new();
        flatten(reply, &mut parts);
        Self { parts }
    }
}

impl From<FlatReply> for Reply {
    fn from(flat: FlatReply) -> Self {
        rebuild(&mut flat.parts.into_iter())
    }
}

fn flatten(reply: &Reply, parts: &mut Vec<Part>) {
    let text = |kind, text: Bytes| Part { kind, number: 0, text };
    let number = |kind, number| Part { kind, number, text: Bytes::new() };
    let within = reply.items().len() as i64;
    parts.push(match reply {
        Reply::Null => number(0, 0),
        Reply::NullArray => number(1, 0),
        Reply::Status(line) => text(2, Bytes::from_static(line.as_bytes())),
        Reply::Line(line) => text(2, line.clone()),
        Reply::Error(error) => text(3, error.clone().into()),
        Reply::Bulk(bytes) => text(4, bytes.clone()),
        Reply::Text(lines) => text(5, format!("txt:{lines}").into()),
        Reply::Verbatim(bytes) => text(5, bytes.clone()),
        Reply::BigNumber(digits) => text(6, digits.clone()),
        Reply::Integer(integer) => number(7, *integer),
        Reply::Double(double) => number(8, double.to_bits().cast_signed()),
        Reply::Boolean(flag) => number(9, (*flag).into()),
        Reply::Array(_) => number(10, within),
        Reply::Set(_) => number(11, within),
        Reply::Map(_) => number(12, within),
        Reply::Pairs(_) => number(13, within),
        Reply::Keyed(_) => number(14, within),
        Reply::Push(_) => number(15, within),
        Reply::Several(_) => number(16, within),
        Reply::Encoded(both) => Part { kind: 17, number: both[0].len() as i64, text: both.concat().into() },
    });
    reply.items().iter().for_each(|item| flatten(item, parts));
}

fn rebuild(parts: &mut std::vec::IntoIter<Part>) -> Reply {
    let Part { kind, number, mut text } = parts.next().unwrap_or_default();
    let mut items = || (0..number.min(parts.len() as i64)).map(|_| rebuild(parts)).collect();
    match kind {
        1 => Reply::NullArray,
        2 => Reply::Line(text),
        3 => Reply::Error(String::from_utf8_lossy(&text).into_owned()),
        4 => Reply::Bulk(text),
        5 => Reply::Verbatim(text),
        6 => Reply::BigNumber(text),
        7 => Reply::Integer(number),
        8 => Reply::Double(f64::from_bits(number.cast_unsigned())),
        9 => Reply::Boolean(number != 0),
        10 => Reply::Array(items()),
        11 => Reply::Set(items()),
        12 => Reply::Map(items()),
        13 => Reply::Pairs(items()),
        14 => Reply::Keyed(items()),
        15 => Reply::Push(items()),
        16 => Reply::Several(items()),
        17 => Reply::Encoded(Box::new([text.split_to(text.len().min(number as usize)), text])),
        _ => Reply::Null,
    }
}
