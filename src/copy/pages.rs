//! Reads a collection in pages of about a megabyte, however the sizes of its elements vary.

use anyhow::Result;
use redis::{Cmd, FromRedisValue, Value};

use super::server::Server;

pub const PAGE_BYTES: u64 = 1 << 20;
const MAX_ELEMENTS: u64 = 500;

pub struct Pages<'a> {
    server: &'a Server,
    /// How many elements to ask for next.
    count: u64,
}

fn bytes(value: &Value) -> u64 {
    match value {
        Value::BulkString(text) => text.len() as u64,
        Value::Array(items) => items.iter().map(bytes).sum(),
        _ => 0,
    }
}

impl<'a> Pages<'a> {
    /// `total_bytes` is a guess at the collection's size.
    pub fn new(server: &'a Server, total_bytes: u64) -> Self {
        Self { server, count: if total_bytes > PAGE_BYTES { 1 } else { MAX_ELEMENTS } }
    }

    /// `ask` makes the command for so many elements. Gives its reply, and that number.
    pub async fn next<T: FromRedisValue>(&mut self, ask: impl Fn(u64) -> Cmd) -> Result<(T, u64)> {
        loop {
            let count = self.count;
            match self.server.query::<Value>(&ask(count)).await {
                Err(error) if count > 1 && error.to_string().contains("larger than the limit") => {
                    self.count = 1
                }
                reply => {
                    let reply = reply?;
                    self.count =
                        (count * PAGE_BYTES / bytes(&reply).max(1)).clamp(1, MAX_ELEMENTS.min(4 * count));
                    return Ok((redis::from_redis_value(reply)?, count));
                }
            }
        }
    }
}
