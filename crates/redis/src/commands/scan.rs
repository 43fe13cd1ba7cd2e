//! What SCAN, KEYS and the scans of one key have in common.

use bytes::Bytes;
use shardwright_rows::Level;

use super::{
    args::{SYNTAX, excerpt, integer, word},
    glob,
};
use crate::{
    data::{Keyspace, Result, refuse},
    resp::Reply,
};

/// As in Redis, a scan gives a collection this small all at once.
pub const SMALL: u64 = 128;
const SMALL_BYTES: u64 = 1 << 20;
const REDIS_TYPES: [&str; 6] = ["string", "hash", "list", "set", "zset", "stream"];

pub struct ScanOptions {
    pub count: usize,
    pub pattern: Option<Bytes>,
    pub kind: Option<String>,
    pub values: bool,
}

impl ScanOptions {
    /// `of` is the type of the key that is scanned, or `None` for the keys themselves.
    pub fn parse(args: &[Bytes], of: Option<&str>) -> Result<Self> {
        let mut options = Self { count: 10, pattern: None, kind: None, values: true };
        let mut args = args.iter();
        while let Some(arg) = args.next() {
            let mut value = || args.next().ok_or(SYNTAX);
            match word(arg).as_str() {
                "count" => {
                    options.count =
                        usize::try_from(integer(value()?)?).ok().filter(|&n| n > 0).ok_or(SYNTAX)?
                }
                "match" => options.pattern = Some(value()?.clone()),
                "type" if of.is_none() => match value()? {
                    kind if REDIS_TYPES.contains(&word(kind).as_str()) => options.kind = Some(word(kind)),
                    kind => return refuse(format!("ERR unknown type name '{}'", excerpt(kind, 128))),
                },
                "novalues" if of == Some("hash") => options.values = false,
                "novalues" => return refuse("ERR NOVALUES option can only be used in HSCAN"),
                "noscores" if of == Some("zset") => options.values = false,
                // HSCAN keeps the error that it has always had, because ONCE stores it.
                "noscores" if of != Some("hash") => {
                    return refuse("ERR NOSCORES option can only be used in ZSCAN");
                }
                _ => return refuse(SYNTAX),
            }
        }
        Ok(options)
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        self.pattern.as_ref().is_none_or(|pattern| **pattern == *b"*" || glob::matches(pattern, name))
    }
}

/// Whether a scan gives a collection all at once. Release 0.2 does so however large its elements are.
pub fn is_one_page(space: &Keyspace<'_>, len: u64, bytes: u64) -> bool {
    len <= SMALL && (bytes <= SMALL_BYTES || space.level() < Level::THREE)
}

pub fn cursor(arg: &[u8]) -> Result<u64> {
    Ok(std::str::from_utf8(arg).ok().and_then(|text| text.parse().ok()).ok_or("ERR invalid cursor")?)
}

pub fn page(next: Option<u64>, items: Vec<Reply>) -> Reply {
    Reply::Array(vec![next.unwrap_or(0).to_string().into(), Reply::Array(items)])
}
