//! Counts what is in a JSON body before it is parsed.
//!
//! A value takes two bytes in a body and some tens in memory. So a body within the limit on bytes could take gigabytes,
//! only to be refused for having too many groups or servers.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use shardwright_placement::limits::{MAX_GROUPS, MAX_SERVERS, MAX_SHARDS};
use shardwright_proto::{Code, Error};

/// A smaller body takes little memory, whatever is in it.
const UNCHECKED_BYTES: usize = 64 << 10;
/// What the largest requests have: an acknowledgement, or a move, for every shard; or every group with every server.
const MAX_VALUES: usize = 6 * MAX_SHARDS as usize;
const MAX_OBJECTS: usize = 2 * MAX_SHARDS as usize + MAX_GROUPS;
const MAX_ITEMS: usize = 2 * MAX_SHARDS as usize;

/// Malformed JSON passes, and is left for the parser to describe.
pub(super) fn check(json: &[u8]) -> Result<(), Error> {
    if json.len() <= UNCHECKED_BYTES {
        return Ok(());
    }
    let mut counts = Counts::default();
    Counter { counts: &mut counts, max_items: MAX_ITEMS, max_fields: MAX_GROUPS }
        .deserialize(&mut serde_json::Deserializer::from_slice(json))
        .ok();
    counts.problem.map_or(Ok(()), |(code, problem)| {
        Err(Error::new(code, format!("{problem}; nothing was changed")).with_help("see the API's limits"))
    })
}

#[derive(Default)]
struct Counts {
    values: usize,
    objects: usize,
    problem: Option<(Code, String)>,
}

impl Counts {
    fn at_most<E: de::Error>(&mut self, count: usize, limit: usize, code: Code, what: &str) -> Result<(), E> {
        if count <= limit {
            return Ok(());
        }
        self.problem = Some((code, format!("the body has more than {limit} {what}, which is the limit")));
        Err(E::custom("too large"))
    }
}

/// Counts one value.
struct Counter<'a> {
    counts: &'a mut Counts,
    max_items: usize,
    max_fields: usize,
}

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        let counts = &mut *self.counts;
        counts.values += 1;
        counts.at_most(counts.values, MAX_VALUES, Code::TooLarge, "values")?;
        json.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident($($kind:ty)?),)*) => {$(
        fn $method<E>(self $(, _: $kind)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    scalars! { visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str), }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let (code, what) = match self.max_items {
            MAX_SERVERS => (Code::Invalid, "servers in a group"),
            _ => (Code::TooLarge, "items in a list"),
        };
        let mut items = 0;
        while list
            .next_element_seed(Counter { counts: self.counts, max_items: MAX_ITEMS, max_fields: MAX_GROUPS })?
            .is_some()
        {
            items += 1;
            self.counts.at_most(items, self.max_items, code, what)?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let counts = self.counts;
        counts.objects += 1;
        counts.at_most(counts.objects, MAX_OBJECTS, Code::TooLarge, "objects")?;
        let is_top = counts.objects == 1;
        let mut fields = 0;
        while let Some(key) = object.next_key::<String>()? {
            fields += 1;
            counts.at_most(fields, self.max_fields, Code::TooLarge, "groups or other fields in an object")?;
            if is_top && key == "report" {
                // It may be any JSON, and is not parsed if it is large.
                object.next_value::<de::IgnoredAny>()?;
                continue;
            }
            let max_items = if key == "servers" { MAX_SERVERS } else { MAX_ITEMS };
            let max_fields = if is_top && key == "loads" { MAX_SHARDS as usize } else { MAX_GROUPS };
            object.next_value_seed(Counter { counts, max_items, max_fields })?;
        }
        Ok(())
    }
}
