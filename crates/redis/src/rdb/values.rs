//! Reads a value in any of its type's encodings.

use std::io::{self, Read};

use bytes::Bytes;

use super::{
    Part, VALKEY_VERSION, Visit,
    compact::{Items, intset, listpack, ziplist},
    ensure,
    input::Input,
    invalid,
};
use crate::resp::double;

pub(super) const STRING: u8 = 0;
pub(super) const LIST: u8 = 1;
pub(super) const SET: u8 = 2;
const SORTED_SET_WITH_TEXT_SCORES: u8 = 3;
pub(super) const HASH: u8 = 4;
pub(super) const SORTED_SET: u8 = 5;
const MODULE: u8 = 7;
const LIST_ZIPLIST: u8 = 10;
const SET_INTSET: u8 = 11;
const SORTED_SET_ZIPLIST: u8 = 12;
const HASH_ZIPLIST: u8 = 13;
const LIST_ZIPLISTS: u8 = 14;
pub(super) const STREAM_1: u8 = 15;
const HASH_LISTPACK: u8 = 16;
const SORTED_SET_LISTPACK: u8 = 17;
const LIST_LISTPACKS: u8 = 18;
pub(super) const STREAM_2: u8 = 19;
const SET_LISTPACK: u8 = 20;
pub(super) const STREAM_3: u8 = 21;
// From here on the two projects give the numbers different meanings.
pub(super) const VALKEY_EXPIRING_HASH: u8 = 22;
const REDIS_EXPIRING_HASH: u8 = 24;
const REDIS_EXPIRING_HASH_LISTPACK: u8 = 25;
pub(super) const REDIS_STREAM_4: u8 = 26;
pub(super) const REDIS_STREAM_5: u8 = 27;

/// A node of a list that is one large element, and not a listpack.
const PLAIN_NODE: u64 = 1;

fn each(items: impl Items, part: fn(Bytes) -> Part, visit: &mut Visit<'_>) -> io::Result<()> {
    items.into_iter().try_for_each(|item| visit(part(item?)))
}

fn fields(mut items: impl Items, has_deadlines: bool, visit: &mut Visit<'_>) -> io::Result<()> {
    while let Some(field) = items.next() {
        let (field, value) = (field?, items.text()?);
        visit(Part::Field(field, value, if has_deadlines { items.number()?.max(0) as u64 } else { 0 }))?;
    }
    Ok(())
}

fn scored(member: Bytes, score: Option<f64>) -> io::Result<Part> {
    let score = score.filter(|score| !score.is_nan()).ok_or_else(|| invalid("a score is not a number"))?;
    Ok(Part::Scored(member, score))
}

fn members(mut items: impl Items, visit: &mut Visit<'_>) -> io::Result<()> {
    while let Some(member) = items.next() {
        visit(scored(member?, double::parse(&items.text()?))?)?;
    }
    Ok(())
}

impl<R: Read> Input<R> {
    pub fn value(&mut self, kind: u8, visit: &mut Visit<'_>) -> io::Result<()> {
        let is_valkey = self.version == VALKEY_VERSION;
        let mut counted = |input: &mut Self, part: &dyn Fn(&mut Self) -> io::Result<Part>| {
            (0..input.length()?).try_for_each(|_| visit(part(input)?))
        };
        match kind {
            STRING => visit(Part::Text(self.string()?)),
            LIST => counted(self, &|it| it.string().map(Part::Element)),
            SET => counted(self, &|it| it.string().map(Part::Member)),
            HASH => counted(self, &|it| Ok(Part::Field(it.string()?, it.string()?, 0))),
            SORTED_SET => counted(self, &|it| scored(it.string()?, Some(f64::from_le_bytes(it.array()?)))),
            SORTED_SET_WITH_TEXT_SCORES => counted(self, &|it| scored(it.string()?, it.text_score()?)),
            VALKEY_EXPIRING_HASH if is_valkey => {
                counted(self, &|it| Ok(Part::Field(it.string()?, it.string()?, it.time()?)))
            }
            REDIS_EXPIRING_HASH if !is_valkey => {
                let first = self.time()?;
                counted(self, &|it| {
                    let deadline = it.length()?.checked_sub(1).map_or(0, |later| first.saturating_add(later));
                    Ok(Part::Field(it.string()?, it.string()?, deadline.min(i64::MAX as u64)))
                })
            }
            REDIS_EXPIRING_HASH_LISTPACK if !is_valkey => {
                self.time()?;
                fields(listpack(self.string()?), true, visit)
            }
            LIST_ZIPLIST => each(ziplist(self.string()?), Part::Element, visit),
            LIST_ZIPLISTS => (0..self.length()?).try_for_each(|_| self.value(LIST_ZIPLIST, visit)),
            LIST_LISTPACKS => (0..self.length()?).try_for_each(|_| match self.length()? {
                PLAIN_NODE => visit(Part::Element(self.string()?)),
                _ => each(listpack(self.string()?), Part::Element, visit),
            }),
            SET_INTSET => each(intset(self.string()?)?, Part::Member, visit),
            SET_LISTPACK => each(listpack(self.string()?), Part::Member, visit),
            HASH_ZIPLIST => fields(ziplist(self.string()?), false, visit),
            HASH_LISTPACK => fields(listpack(self.string()?), false, visit),
            SORTED_SET_ZIPLIST => members(ziplist(self.string()?), visit),
            SORTED_SET_LISTPACK => members(listpack(self.string()?), visit),
            STREAM_1 | STREAM_2 | STREAM_3 => self.stream(kind, visit),
            REDIS_STREAM_4 | REDIS_STREAM_5 if !is_valkey => self.stream(kind, visit),
            _ => {
                ensure(kind != MODULE, "its type is a module's")?;
                Err(invalid(format!("its type is number {kind}, which this release does not know")))
            }
        }
    }

    fn text_score(&mut self) -> io::Result<Option<f64>> {
        Ok(match self.byte()? {
            253 => None,
            254 => Some(f64::INFINITY),
            255 => Some(f64::NEG_INFINITY),
            length => double::parse(&self.bytes(length.into())?),
        })
    }
}
